"""From grammars to the device, on 131,072 tokens with caches cleared."""

import functools
import statistics
import warnings
from collections.abc import Iterator
from typing import Any

import jfsm
from bench import peers, subjects
from bench.timing import Comparison, compare, seconds, timer

Case = dict[str, Any]


def read(case: Case) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return (jfsm.from_gbnf if case["syntax"] == "gbnf" else jfsm.from_lark)(case["grammar"])


def compile_afresh(case: Case) -> jfsm.TokenFSM:
    peers.clear_caches()
    return jfsm.compile(read(case), subjects.tekken())


def xgrammar(case: Case) -> Any:
    if case["syntax"] != "gbnf":
        raise ValueError("XGrammar is given only GBNF.")
    return peers.xgrammar_grammar(subjects.tekken(), case["grammar"])


def llguidance(case: Case) -> bytes:
    """It builds no tables ahead, so this is the time to its first mask."""
    from llguidance import LLMatcher, grammar_from

    grammar = grammar_from(case["syntax"], case["grammar"])
    matcher = LLMatcher(peers.llguidance_tokenizer(subjects.tekken()), grammar, log_level=0)
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher.compute_bitmask()


ENGINES = {"jfsm": compile_afresh, "XGrammar": xgrammar, "llguidance, first mask": llguidance}


def takes(engine: Any, case: Case) -> bool:
    try:
        engine(case)
    except Exception:  # Each peer has errors of its own.
        return False
    return True


def run(rounds: int, cases: list[Case]) -> Iterator[Comparison]:
    def median(engine: Any, chosen: list[Case]) -> float:
        return 1e3 * statistics.median(seconds(functools.partial(engine, case)) for case in chosen)

    taken = {name: [case for case in cases if takes(engine, case)] for name, engine in ENGINES.items()}
    print("Of", len(cases), "grammars, each takes:", {name: len(own) for name, own in taken.items()})
    shared = [case for case in cases if all(case in own for own in taken.values())]
    sides = {name: functools.partial(median, engine, shared) for name, engine in ENGINES.items()}
    yield compare(
        f"The median of the {len(shared)} grammars that all take", "ms", sides, min(rounds, 3), warm=False
    )

    for case in (
        case for case in taken["jfsm"] if case["id"].endswith(("/json.gbnf", "/geo_query.ebnf", "/sql.lark"))
    ):
        name = case["id"].rpartition("/")[2]
        sides = {
            who: timer(functools.partial(ENGINES[who], case)) for who, own in taken.items() if case in own
        }
        size = compile_afresh(case).nbytes
        yield compare(f"{name}, a table of {size / 1e6:.0f} MB", "ms", sides, min(rounds, 3), warm=False)
