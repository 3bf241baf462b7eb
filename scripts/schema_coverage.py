"""Runs `jfsm.json_schema` over a file of schemas with labelled instances, and prints how many pass.

    python scripts/schema_coverage.py maskbench-sample.jsonl.gz --additional-properties

The file has one `{"id", "schema", "tests": [{"valid", "data"}]}` a line, and may be gzipped. A schema passes
when it compiles to a device table in time, and the table accepts just the valid instances.
"""

import argparse
import collections
import dataclasses
import gzip
import json
import re
import signal
import sys
import time
import warnings
from typing import Any

import jax
import numpy as np

import jfsm
from bench.subjects import tekken


@dataclasses.dataclass
class Result:
    outcome: str
    cause: str = ""
    detail: str = ""
    seconds: float | None = None
    nbytes: int | None = None
    warnings: tuple[str, ...] = ()


def on_alarm(*_: object) -> None:
    raise TimeoutError


@jax.jit
def walk(table: jfsm.TokenFSM, state: Any, tokens: jax.Array) -> Any:
    """Advances over a block of tokens, which -1 pads."""

    def step(state: Any, token: jax.Array) -> tuple[Any, None]:
        moved = table.advance(state, token[None])
        return jax.tree.map(lambda new, old: jax.numpy.where(token < 0, old, new), moved, state), None

    return jax.lax.scan(step, state, tokens)[0]


class Speller:
    """Spells text in a vocabulary, longest token first, and asks a table about it."""

    def __init__(self, vocabulary: jfsm.Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.ids = {token: index for index, token in enumerate(vocabulary.tokens) if token}

    def accepts(self, table: jfsm.TokenFSM, text: bytes) -> bool:
        tokens, at = [], 0
        while at < len(text):
            piece = next(
                text[at : at + size] for size in range(16, 0, -1) if text[at : at + size] in self.ids
            )
            tokens.append(self.ids[piece])
            at += len(piece)
        state = table.init(1)
        for block in np.array(tokens + [-1] * (-len(tokens) % 256), np.int32).reshape(-1, 256):
            state = walk(table, state, block)
        return bool(table.accepting(state)[0])


def check(case: dict[str, Any], speller: Speller | None, arguments: argparse.Namespace) -> Result:
    table, start = None, time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, arguments.timeout)
    try:
        automaton = jfsm.json_schema(case["schema"], additional_properties=arguments.additional_properties)
        if speller:
            table = jax.block_until_ready(jfsm.compile(automaton, speller.vocabulary))
    except jfsm.Error as error:
        named = re.search(r"`([$\w]+)`|max_\w+", str(error))
        return Result("refused", f"{type(error).__name__} {named[0] if named else ''}", str(error))
    except TimeoutError:
        return Result("timed out")
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    result = Result("passed", seconds=time.perf_counter() - start, nbytes=table.nbytes if table else None)
    for test in case["tests"]:
        text = json.dumps(test["data"], ensure_ascii=False).encode("utf-8", "surrogatepass")
        accepted = speller.accepts(table, text) if speller and table else automaton.accepts(text)
        if accepted != test["valid"] and result.outcome != "invalid accepted":
            result.outcome = "invalid accepted" if accepted else "valid rejected"
            result.detail = text.decode(errors="replace")
    return result


def summarize(results: list[Result]) -> None:
    outcomes = collections.Counter(result.outcome for result in results)
    for outcome in ("passed", "valid rejected", "invalid accepted", "timed out", "refused"):
        print(f"{outcome:18}{outcomes[outcome]:6} {outcomes[outcome] / len(results):7.1%}")
    for cause, count in collections.Counter(result.cause for result in results if result.cause).most_common():
        print(f"{count:24}  {cause}")
    # A warning's first words say which kind it is.
    kinds = [{re.split("[.,]", text)[0] for text in result.warnings} for result in results]
    for kind, count in collections.Counter(kind for each in kinds for kind in each).most_common():
        print(f"{'warned':18}{count:6} {count / len(results):7.1%}  {kind}")
    times = [1e3 * result.seconds for result in results if result.seconds]
    sizes = [result.nbytes / 1e6 for result in results if result.nbytes]
    for name, values in ("compile time, ms", times), ("table size, MB", sizes):
        if values:
            print(f"{name:18}", *(f"p{q} {np.percentile(values, q):,.1f} " for q in (50, 90, 99, 100)))


def select_cases(path: str, ids: str) -> list[dict[str, Any]]:
    with (gzip.open if path.endswith(".gz") else open)(path, "rb") as file:
        return [case for case in map(json.loads, file) if re.search(ids, case["id"])]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file")
    parser.add_argument("--additional-properties", action="store_true")
    parser.add_argument("--ids", default="", help="only ids in which this pattern is found")
    parser.add_argument("--skip", type=int, default=0, help="leave out this many schemas at the start")
    parser.add_argument("--limit", type=int, help="stop after this many schemas")
    parser.add_argument("--timeout", type=float, default=10, help="seconds for each schema")
    parser.add_argument("--automaton-only", action="store_true", help="build no token tables")
    parser.add_argument("--verbose", action="store_true", help="print each schema that does not pass")
    parser.add_argument("--warnings", action="store_true", help="print each warning")
    arguments = parser.parse_args()

    cases = select_cases(arguments.file, arguments.ids)[arguments.skip :][: arguments.limit]
    if not cases:
        parser.error("no schema is selected")
    speller = None if arguments.automaton_only else Speller(tekken())
    if speller:  # the vocabulary's trie is built once, on first use
        jfsm.compile(jfsm.regex("a"), speller.vocabulary)
    signal.signal(signal.SIGALRM, on_alarm)
    results = []
    for case in cases:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            results.append(result := check(case, speller, arguments))
        result.warnings = tuple(str(each.message) for each in caught if each.category is UserWarning)
        for text in result.warnings if arguments.warnings else ():
            print(f"{case['id']}: warned: {text}", flush=True)
        if result.outcome == "invalid accepted" or (arguments.verbose and result.outcome != "passed"):
            print(f"{case['id']}: {result.outcome}: {result.detail[:200]}", flush=True)
    summarize(results)
    return any(result.outcome == "invalid accepted" for result in results)


if __name__ == "__main__":
    sys.exit(main())
