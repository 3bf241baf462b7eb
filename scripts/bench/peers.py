"""The peers' compilers, each with its vocabulary already built and its cache off."""

import functools
from typing import Any

import jfsm
from jfsm.automata import automaton
from jfsm.tokens import compiler


def clear_caches() -> None:
    compiler.cache.clear()
    automaton._cached_regex.cache_clear()


@functools.cache
def outlines_vocabulary(vocabulary: jfsm.Vocabulary) -> Any:
    import outlines_core

    ids: dict[bytes, list[int]] = {}
    for id_, token in enumerate(vocabulary.tokens):
        if token:
            ids.setdefault(token, []).append(id_)
    return outlines_core.Vocabulary(vocabulary.eos_ids[0], ids)


@functools.cache
def xgrammar_compiler(vocabulary: jfsm.Vocabulary) -> Any:
    import xgrammar

    tokens = [token or b"" for token in vocabulary.tokens]
    info = xgrammar.TokenizerInfo(tokens, stop_token_ids=list(vocabulary.eos_ids))
    return xgrammar.GrammarCompiler(info, cache_enabled=False)
