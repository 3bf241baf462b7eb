"""Holds the tables of `from_lark(dialect="llguidance")` against llguidance, on llguidance's own grammars.

    python scripts/llguidance_agreement.py path/to/llguidance

It takes the `.lark` files of that checkout, the examples in its docs and the grammars in its tests. Both
engines get a token for each byte. Each samples texts, and both judge those and a changed copy of each.
It needs the `test` extra, and exits with 1 if they disagree.
"""

import argparse
import collections
import functools
import pathlib
import random
import re
import sys
import warnings
from collections.abc import Iterator, Sequence

import jax
import llguidance
import numpy as np
import tokenizers

import jfsm

EOS = 256
_FEW_SPECIALS, _MANY_SPECIALS = 16, 35_000  # the second for a grammar that names large ids
_LONGEST = 400  # tokens of a text

Ids = Sequence[int]


class Peer:
    """llguidance under one grammar. Raises `ValueError` if it refuses that."""

    def __init__(self, grammar: str, names: tuple[str, ...] = ()) -> None:
        """`names` are those of the special tokens that follow `EOS`."""
        compiled = llguidance.LLMatcher.grammar_from_lark(grammar)
        self._start = llguidance.LLMatcher(_peer_tokenizer(names), compiled, log_level=0)
        self._size = EOS + 1 + len(names)
        if self._start.is_error():
            raise ValueError(self._start.get_error())

    def accepts(self, ids: Ids) -> bool:
        matcher = self._start.deep_copy()
        verdict = matcher.try_consume_tokens(list(ids)) == len(ids) and matcher.is_accepting()
        if matcher.is_error():  # After a panic, it would reject every text.
            raise RuntimeError(f"llguidance failed on {list(ids)}: {matcher.get_error()}")
        return verdict

    def sample(self, rng: np.random.Generator) -> list[int] | None:
        matcher, ids = self._start.deep_copy(), list[int]()
        while len(ids) < _LONGEST:
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            if (token := int(_drawn(bits[: self._size], rng))) == EOS or not matcher.consume_token(token):
                return ids if self.accepts(ids) else None
            ids.append(token)
        return None


@functools.cache
def _peer_tokenizer(names: tuple[str, ...]) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer.from_tiktoken(
        encoder={bytes([byte]): byte for byte in range(EOS)},
        special_tokens={name: id_ for id_, name in enumerate(("<eos>", *names), EOS)},
        pattern="(?s).",
        eos_token=EOS,
    )


@functools.cache
def byte_vocabulary(names: tuple[str, ...] = ()) -> jfsm.Vocabulary:
    """With the same ids as a `Peer` has."""
    model = tokenizers.models.BPE({f"<0x{byte:02X}>": byte for byte in range(EOS)}, [], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    tokenizer.add_special_tokens(["<eos>", *names])
    return jfsm.Vocabulary.from_tokenizer(tokenizer, eos_ids=[EOS])


def _drawn(allowed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Closers and special tokens are favoured, or few texts would end."""
    weights = np.where(np.arange(allowed.shape[-1]) < 128, 1.0, 0.1)
    weights[list(b'\n"]}),')], weights[EOS:], weights[EOS] = 4, 128 / (len(weights) - EOS), 8
    return np.where(allowed, np.log(weights) + rng.gumbel(size=allowed.shape), -np.inf).argmax(-1)


@jax.jit
def _step(table: jfsm.TokenFSM, state: object, tokens: jax.Array, left: int) -> tuple[object, jax.Array]:
    state = table.advance(state, tokens)
    return state, table.allowed(state, tokens_left=left)


def table_samples(table: jfsm.TokenFSM, count: int, rng: np.random.Generator) -> list[list[int]]:
    state, columns = table.init(count), list[np.ndarray]()
    allowed = table.allowed(state)
    for left in reversed(range(_LONGEST)):
        columns.append(_drawn(np.asarray(allowed), rng))
        if (columns[-1] == EOS).all():
            break
        state, allowed = _step(table, state, columns[-1], left)
    return [row[: row.index(EOS)] for row in np.transpose(columns).tolist() if EOS in row]


def table_accepts(table: jfsm.TokenFSM, texts: Sequence[Ids], rows: int) -> list[bool]:
    """Padded to `rows`, so that all grammars share a few programs."""
    padded = np.full((rows, 1 + max(map(len, texts))), EOS)
    for row, ids in zip(padded, texts, strict=False):
        row[: len(ids)] = ids
    state = table.init(rows)
    allowed, is_allowed = table.allowed(state), np.ones(rows, bool)
    for column in padded.T:
        is_allowed &= np.asarray(allowed)[np.arange(rows), column]
        state, allowed = _step(table, state, column, 1 << 20)
    return is_allowed[: len(texts)].tolist()


def changed(ids: Ids, rng: random.Random) -> list[int]:
    at = rng.randint(0, len(ids))
    return [
        *ids[:at],
        *rng.choice([[], [ord(" ")], *([each] for each in ids)]),
        *ids[at + rng.randint(0, 1) :],
    ]


def grammars_in(root: pathlib.Path) -> Iterator[tuple[str, str, str]]:
    """The kind of source, the place and the text. An example without `start` starts at its first name."""
    for file in sorted(root.rglob("*.lark")):
        yield "samples", file.name, file.read_text("utf-8")
    for kind, files, pattern in (
        ("docs", "docs/*.md", r"```lark\n(.*?)```"),
        ("tests", "parser/tests/*.rs", r'r#"((?:(?!"#).)*?\bstart *:.*?)"#'),
    ):
        for file in sorted(root.glob(files)):
            for found in re.finditer(pattern, source := file.read_text("utf-8"), re.DOTALL):
                text, first = found[1], re.search(r"^\w+", found[1], re.MULTILINE)
                start = f"start: {first[0]}\n" if first and not re.search(r"\bstart\b", text) else ""
                yield kind, f"{file.name}:{source.count(chr(10), 0, found.start()) + 1}", start + text


def compare(grammar: str, count: int) -> tuple[str, int, list[str]]:
    """The outcome, how many texts were tried, and the details."""
    names = tuple(sorted(set(re.findall(r"<[^<>\s\[\]]+>", grammar)) - {"<eos>"}))
    ids = [int(id_) for listed in re.findall(r"<\[(.*?)\]>", grammar) for id_ in re.findall("[0-9]+", listed)]
    more = _MANY_SPECIALS if max(ids, default=0) > EOS + _FEW_SPECIALS else _FEW_SPECIALS
    names += tuple(f"<unused{n}>" for n in range(more - len(names)))
    try:
        peer = Peer(grammar, names)
    except ValueError:
        return "llguidance refuses", 0, []
    try:
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
            table = jfsm.compile(jfsm.from_lark(grammar, dialect="llguidance"), byte_vocabulary(names))
    except jfsm.Error as error:
        return f"refused, {type(error).__name__}", 0, [str(error)[:150]]
    rng, choices = np.random.default_rng(0), random.Random(0)
    texts = table_samples(table, count, rng) + [
        ids for _ in range(count) if (ids := peer.sample(rng)) is not None
    ]
    texts = list(dict.fromkeys(map(tuple, [[], *texts, *(changed(ids, choices) for ids in texts)])))
    faults = [
        f"only {'jfsm' if accepts else 'llguidance'}: {bytes(min(each, 255) for each in ids)!r:.200}"
        for ids, accepts in zip(texts, table_accepts(table, texts, 4 * count + 1), strict=True)
        if accepts != peer.accepts(ids)
    ]
    outcome = ("disagreed" if faults else "agreed") + " with a warning" * bool(caught)
    return (
        outcome,
        len(texts),
        [f"{len(faults)} of {len(texts)}", *sorted(faults, key=len)[:3]] * bool(faults),
    )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=pathlib.Path)
    parser.add_argument("--ids", default="", help="only places in which this pattern is found")
    parser.add_argument("--texts", type=int, default=50, help="for each engine to sample from each grammar")
    arguments = parser.parse_args()

    counts, seen = collections.Counter[tuple[str, str]](), set[str]()
    for kind, place, grammar in grammars_in(arguments.checkout):
        if grammar not in seen and re.search(arguments.ids, place):
            seen.add(grammar)
            outcome, tried, details = compare(grammar, arguments.texts)
            counts.update({(kind, outcome): 1, (kind, "texts"): tried})
            if details:
                print(f"{place}: {outcome}", *details, sep="\n    ", flush=True)
    for (kind, what), count in sorted(counts.items()):
        print(f"{kind:8}{what:32}{count:7}")
    return int(any(what.startswith("disagreed") for _, what in counts))


if __name__ == "__main__":
    sys.exit(main())
