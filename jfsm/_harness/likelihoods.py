"""Computes the likelihoods of continuations, reading each shared token once.

The requests form a tree: a few-shot prefix, then each question, then each choice. `score` reads each level of
such a tree in one pass, so that gradients reach it. The harness needs no gradient, so this module reads in
chunks of a few fixed shapes, and a whole run needs few compiled programs.

A stem is a context without its last token. A tail is that last token followed by all but the last token of a
continuation, so its logits predict the continuation. Choices that differ only in their last token share one
tail.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jfsm._errors import UnsupportedError
from jfsm._harness.prefixes import Ids, by_prefix
from jfsm._programs import in_place, program
from jfsm._sizes import round_up
from jfsm.decode.engine.reading import Level, Past, cache_after, prefixes_of, read_levels
from jfsm.decode.inputs import tuning
from jfsm.decode.model import AdaptedModel, Model, Prefix, adapt

_HEAD_ROWS = 32, 256  # the fewest and the most positions whose logits are computed at once

_Asked: TypeAlias = list[tuple[int, Ids]]  # the index of each pair, with its continuation


class _Tail(NamedTuple):
    row: int  # the row of the cache that this tail continues
    ids: Ids
    asked: _Asked  # the pairs whose continuations this tail's last positions predict


def likelihoods(
    params: Model, pairs: Sequence[tuple[Ids, Ids]], batch_size: int
) -> Iterator[tuple[int, float, bool]]:
    """Yields each pair's index, its log-probability and whether it is the greedy text, in any order."""
    if not (model := adapt(params)).has_cursors:
        raise UnsupportedError(
            "Likelihoods need a model with `new_cache`, `extend`, `commit` and `put`, as those from "
            "`jfsm.load` and `jfsm.bind` have."
        )
    if not pairs:
        return
    tree: dict[Ids, dict[Ids, _Asked]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for index, (context, continuation) in enumerate(pairs):
        tree[context[:-1]][context[-1:] + continuation[:-1]].append((index, continuation))
    stems = list(tree)
    longest = max(len(context) + len(rest) - 1 for context, rest in pairs)
    rows = min(batch_size, round_up(sum(map(len, tree.values()))))
    # The chunk sizes are fixed for the whole run, because each new size would compile a program.
    sizes = max(1, *map(len, stems)), max(len(continuation) for _, continuation in pairs)
    stem_chunk, tail_chunk = (min(tuning.chunk(model, rows, n), round_up(n)) for n in sizes)
    for prefix, members in by_prefix(stems, batch_size):
        prefix = prefix if tuning.is_worth_reading_once(len(prefix) * (len(members) - 1)) else ()
        forks = model.can_fork(longest) and tuning.is_worth_forking(len(prefix), rows - 1)
        max_len = round_up(longest - len(prefix) * forks, 64, per_doubling=2)
        max_len = min(max_len, model.kind.context_length or max_len)
        root: tuple[Past, ...] = ()
        if prefix:
            length = tuning.cache_length(model, 1, len(prefix), is_tight=True) if forks else max_len
            past = Past(None, np.zeros(rows, np.int32), is_shared=forks)
            root = _after(model, (), [prefix], past, length, tuning.chunk(model, 1, len(prefix)))
        branching, direct = [], []
        for stem in (stems[member] for member in members):
            if len(tree[stem]) > 1 and stem != prefix:
                branching.append(stem)
            else:  # Only one tail follows this stem, or it is the prefix, so both are read together.
                direct += [_Tail(0, stem[len(prefix) :] + ids, asked) for ids, asked in tree[stem].items()]
        yield from _answers(model, root, direct, rows, max_len, max(stem_chunk, tail_chunk))
        for batch in _batches(branching, rows):
            own = [stem[len(prefix) :] for stem in batch] + [()] * (rows - len(batch))
            pasts = _after(model, root, own, Past(None, np.arange(rows, dtype=np.int32)), max_len, stem_chunk)
            tails = [_Tail(row, *each) for row, stem in enumerate(batch) for each in tree[stem].items()]
            yield from _answers(model, pasts, tails, rows, max_len, tail_chunk)


def _after(
    model: AdaptedModel, pasts: Sequence[Past], texts: list[Ids], past: Past, max_len: int, chunk: int
) -> tuple[Past, ...]:
    lengths = np.array(list(map(len, texts)), np.int32)
    tokens = np.array([(0,) * (lengths.max() + 1 - len(text)) + text for text in texts], np.int32)
    return read_levels(model, [Level(tokens, lengths, np.arange(len(texts)), past, max_len, chunk)], pasts)[1]


def _answers(
    model: AdaptedModel, pasts: Sequence[Past], tails: list[_Tail], rows: int, max_len: int, size: int
) -> Iterator[tuple[int, float, bool]]:
    for batch in _batches(sorted(tails, key=lambda tail: -len(tail.ids)), rows):
        stems = np.resize([tail.row for tail in batch], rows)
        cache = cache_after(model, [past.take(stems) for past in pasts], rows, max_len)
        asked = [(row, index, ids) for row, tail in enumerate(batch) for index, ids in tail.asked]
        wanted = collections.defaultdict(list)  # by chunk
        for owner, (row, _, continuation) in enumerate(asked):
            for place, token in enumerate(continuation, len(batch[row].ids) - len(continuation)):
                wanted[place // size].append((owner, row, place % size, token))
        head_rows, found = int(np.clip(rows * size // 2, *_HEAD_ROWS)), []
        for first in range(0, len(batch[0].ids), size):
            parts = [tail.ids[first : first + size] for tail in batch] + [()] * (rows - len(batch))
            tokens = np.array([part + (0,) * (size - len(part)) for part in parts], np.int32)
            hidden, cache = _read(
                model, cache, prefixes_of(pasts), tokens, np.array(list(map(len, parts)), np.int32)
            )
            for some in _batches(wanted[first // size], head_rows):
                owners, *where = np.resize(np.array(some, np.int32), (head_rows, 4)).T
                found.append((owners[: len(some)], _measure(model, hidden, *where)))
        totals, greedy = np.zeros(len(asked)), np.ones(len(asked), bool)
        for owners, (logprobs, is_best) in jax.device_get(found):
            np.add.at(totals, owners, logprobs[: len(owners)])
            np.logical_and.at(greedy, owners, is_best[: len(owners)])
        yield from zip((index for _, index, _ in asked), totals.tolist(), greedy.tolist(), strict=True)


def _batches(items: list, size: int) -> Iterator[list]:
    return (items[first : first + size] for first in range(0, len(items), size))


@program(large=True, place=in_place, donates=1)
def _read(
    model: AdaptedModel,
    cache: PyTree,
    prefixes: Sequence[Prefix],
    tokens: Int[ArrayLike, "rows size"],
    counts: Int[ArrayLike, "rows"],
) -> tuple[Float[Array, "rows size outputs"], PyTree]:
    hidden, extended = model.extend(jnp.asarray(tokens), cache, prefixes)
    return hidden, model.commit(extended, jnp.asarray(counts))


@program()
def _measure(
    model: AdaptedModel,
    hidden: Float[Array, "rows size outputs"],
    rows: Int[ArrayLike, "n"],
    places: Int[ArrayLike, "n"],
    tokens: Int[ArrayLike, "n"],
) -> tuple[Float[Array, "n"], Bool[Array, "n"]]:
    logits = model.logits(hidden[rows, places][:, None])[:, 0].astype(jnp.float32)
    chosen = logits[jnp.arange(len(logits)), tokens]
    return chosen - jax.nn.logsumexp(logits, axis=1), logits.argmax(axis=1) == tokens
