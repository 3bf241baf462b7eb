"""Compiles a file of grammars for 131,072 tokens, and holds each table against Lark or XGrammar.

    python scripts/grammar_coverage.py grammars.jsonl.gz

The file has one `{"id", "syntax", "grammar", "tests": [{"valid", "text"}]}` a line, and may be gzipped. It
needs the `bench` extra. Beside those tests, the oracle judges texts derived from the rules, the same with one
character changed, and samples from a random model. It exits with 1 if a table allows an invalid text.
"""

import argparse
import collections
import random
import re
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import lark
from schema_coverage import Speller, select_cases

import jfsm
from bench import peers, subjects
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.tree import Chars, Either, Node, Repeat
from jfsm.grammars.frontends import gbnf, lark_syntax
from jfsm.grammars.rules.syntax import Symbol, children

_LONGEST = 300  # characters of a derived text


class TooLong(Exception):
    pass


def oracle(case: dict[str, Any]) -> Callable[[str], bool]:
    if case["syntax"] == "lark":
        parser = lark.Lark(case["grammar"], ambiguity="forest")

        def parses(text: str) -> bool:
            try:
                parser.parse(text)
            except lark.UnexpectedInput:
                return False
            except RuntimeError as error:  # Lark fails so after finding two parses of some texts.
                if "multiple start symbol" not in str(error):
                    raise
            return True

        return parses
    import xgrammar

    compiled = peers.xgrammar_grammar(subjects.made_up(257), case["grammar"])

    def matches(text: str) -> bool:
        matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
        return matcher.accept_string(text.encode()) and matcher.is_terminated()

    return matches


def derived(case: dict[str, Any], count: int, rng: random.Random) -> list[str]:
    """Random derivations. They need not be valid, since a terminal may take more than it was given."""
    if case["syntax"] == "lark":
        syntax, start = lark_syntax.read(case["grammar"], "start", [], Budget())
    else:
        start = (syntax := gbnf.read(case["grammar"], Budget())[0]).symbol("root")

    def write(node: Node, out: list[str], depth: int) -> None:
        if len(out) > _LONGEST or depth > 200:
            raise TooLong
        parts = children(node)
        if isinstance(node, str):
            out += node
        elif isinstance(node, Symbol):
            parts = ((syntax.rules | syntax.terminals)[node.number],)
        elif isinstance(node, Chars):
            low, high = min(node.chars) if rng.random() < 0.5 else rng.choice(sorted(node.chars))
            out.append(chr(rng.randint(low, high if rng.random() < 0.2 else min(high, low + 127))))
        elif isinstance(node, Either):
            parts = parts and (rng.choice(parts[: rng.choice([2, len(parts)])]),)
        elif isinstance(node, Repeat):
            parts *= min(node.least + rng.choice([0, 0, 0, 1, 1, 2]), node.most or _LONGEST)
            if any(getattr(each, "number", None) in syntax.ignored for each in children(node.item)):
                # Grammars list white space first. A comment would mostly swallow the rest of the text.
                parts = children(node.item)[:1] if rng.random() < 0.98 else parts
        for part in parts:
            write(part, out, depth + 1)

    texts: dict[str, None] = {}
    for _ in range(200 * count):
        try:
            write(start, out := [], 0)
        except TooLong:
            continue
        texts["".join(out)] = None
        if len(texts) == count:
            break
    return list(texts)


def changed(text: str, rng: random.Random) -> str:
    at = rng.randint(0, len(text))
    return text[:at] + rng.choice(["", *text]) + text[at + rng.randint(0, 1) :]


def sampled(params: Any, table: jfsm.TokenFSM, count: int) -> list[str]:
    """Short tokens and brackets are favoured, or rows would spend their budget inside one name."""
    tokens = enumerate(params.vocabulary.tokens)
    bias = {
        id_: 6.0 + 2 * len(re.findall(rb"[][(){}]", t))
        for id_, t in tokens
        if t and len(t) < 4 and not t.strip().isalpha() and t.isascii()
    }
    out = jfsm.generate(
        params,
        table,
        [[1]] * count,
        key=jax.random.key(0),
        max_tokens=96,
        close_in_budget=True,
        draft_tokens=0,
        processors=[jfsm.processors.logit_bias(bias)],
    )
    return list(out.text)


def check(
    case: dict[str, Any], speller: Speller, params: Any, arguments: argparse.Namespace
) -> collections.Counter:
    peers.clear_caches()
    counts: collections.Counter = collections.Counter()
    name, start = "/".join(case["id"].split("/")[-2:]), time.perf_counter()
    try:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            constraint = (jfsm.from_gbnf if case["syntax"] == "gbnf" else jfsm.from_lark)(case["grammar"])
            table = jax.block_until_ready(jfsm.compile(constraint, speller.vocabulary))
    except jfsm.Error as error:
        print(f"{name:40} refused {time.perf_counter() - start:7.2f} s  {error!r:.100}", flush=True)
        return collections.Counter(refused=1)
    counts["seconds"] = time.perf_counter() - start
    outcome = "bounded" if any("allow less" in str(each.message) for each in caught) else "exact"
    counts[outcome] = 1

    is_valid, rng = oracle(case), random.Random(0)
    texts = derived(case, arguments.texts, rng)
    texts += [changed(text, rng) for text in texts]
    labelled = [("given", test["text"], test["valid"]) for test in case["tests"]]
    faults = []
    for kind, text, valid in labelled + [("derived", text, is_valid(text)) for text in texts]:
        counts[f"{kind} {'valid' if valid else 'invalid'}"] += 1
        if speller.accepts(table, text.encode()) != valid:
            faults.append((f"{kind} valid, masked" if valid else "invalid allowed", text))
    samples = sampled(params, table, arguments.samples)
    counts["samples"] += len(samples)
    faults += [("invalid allowed", text) for text in samples if not is_valid(text)]
    counts.update(fault for fault, _ in faults)
    size = f"{table.nbytes / 1e6:6.1f} MB  {type(constraint).__name__:9}"
    judged = f"{len(faults)} disagreements, {counts['given valid'] + counts['derived valid']} valid texts"
    print(f"{name:40} {outcome:7} {counts['seconds']:7.2f} s {size} {judged}", flush=True)
    for fault, text in faults:
        if arguments.verbose or fault == "invalid allowed":
            print(f"    {fault}: {text!r}")
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file")
    parser.add_argument("--ids", default="", help="only ids in which this pattern is found")
    parser.add_argument("--texts", type=int, default=100, help="to derive from each grammar")
    parser.add_argument("--samples", type=int, default=16, help="to draw from each table")
    parser.add_argument("--verbose", action="store_true", help="print each valid text that is masked")
    arguments = parser.parse_args()

    cases = select_cases(arguments.file, arguments.ids)
    speller = Speller(subjects.tekken())
    params = subjects.random_params(
        {**subjects.TOY, "vocab_size": len(speller.vocabulary)}, speller.vocabulary
    )
    jfsm.compile(jfsm.regex("a"), speller.vocabulary)  # The vocabulary's trie is built once, on first use.
    results = [check(case, speller, params, arguments) for case in cases]
    times = [result.pop("seconds") for result in results if "seconds" in result]
    total = sum(results, collections.Counter())
    for what, count in sorted(total.items()):
        print(f"{what:24}{count:6}")
    if times:
        print(f"The median grammar took {statistics.median(times):.3f} s.")
    return int(total["invalid allowed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
