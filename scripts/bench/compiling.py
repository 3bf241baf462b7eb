"""From a pattern to tables on the device, on 131,072 tokens, with caches cleared."""

import functools
from collections.abc import Iterator

import outlines_core

import jfsm
from bench import peers, subjects
from bench.timing import Comparison, compare, timer


def run(rounds: int) -> Iterator[Comparison]:
    vocabulary = subjects.tekken()
    outlines, xgrammar = peers.outlines_vocabulary(vocabulary), peers.xgrammar_compiler(vocabulary)

    def compile_afresh(pattern: str) -> jfsm.TokenFSM:
        peers.clear_caches()
        return jfsm.compile(jfsm.regex(pattern), vocabulary)

    for pattern in (r'"[^"\\]{0,200}"', r"\w{1,30}"):
        sides = {
            "jfsm": timer(functools.partial(compile_afresh, pattern)),
            "XGrammar": timer(functools.partial(xgrammar.compile_regex, pattern)),
            "outlines-core": timer(functools.partial(outlines_core.Index, pattern, outlines)),
        }
        megabytes = compile_afresh(pattern).nbytes / 1e6
        yield compare(f"{pattern}, a table of {megabytes:.1f} MB", "ms", sides, min(rounds, 3), warm=False)
