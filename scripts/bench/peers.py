"""The peers' compilers, each with its vocabulary already built and its cache off."""

import functools
import re
from typing import Any

import jfsm
from jfsm.automata import automaton
from jfsm.grammars import reading
from jfsm.schema import build
from jfsm.tokens import compiler
from jfsm.tools import turn


def clear_caches() -> None:
    """All but those of JSON's strings, numbers, formats and patterns, which every schema shares."""
    compiler.cache.clear()
    build._constraint.cache_clear()
    build._documents.cache_clear()
    reading._gbnf.cache_clear()
    turn._skeleton.cache_clear()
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


def xgrammar_grammar(vocabulary: jfsm.Vocabulary, gbnf: str) -> Any:
    """XGrammar wants an empty alternative written out."""
    return xgrammar_compiler(vocabulary).compile_grammar(re.sub(r"::=[ \t]*\|", '::= "" |', gbnf))


@functools.cache
def llguidance_tokenizer(vocabulary: jfsm.Vocabulary) -> Any:
    import llguidance

    return llguidance.LLTokenizer.from_tiktoken(
        encoder={token: id_ for id_, token in enumerate(vocabulary.tokens) if token},
        special_tokens={f"<{id_}>": id_ for id_, token in enumerate(vocabulary.tokens) if not token},
        pattern=r"\s?\S+|\s+",
        eos_token=vocabulary.eos_ids[0],
    )


def llguidance_first_mask(vocabulary: jfsm.Vocabulary, schema: str) -> bytes:
    """llguidance builds no tables ahead: it computes each mask when it is asked for."""
    from llguidance import LLMatcher

    grammar = LLMatcher.grammar_from_json_schema(schema)
    matcher = LLMatcher(llguidance_tokenizer(vocabulary), grammar, log_level=0)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher.compute_bitmask()
