"""The likelihoods of continuations, read as a tree: a shared prefix, then each context, then each choice.

`score` takes text, and reads a context again for each choice so that gradients reach it. Here the ids are
given and there is no gradient, so the host feeds chunks of a few fixed shapes to the model's cursors.
"""

import collections
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jfsm._errors import UnsupportedError
from jfsm._harness.prefixes import Ids, by_prefix
from jfsm._meshes import on_mesh
from jfsm.decode.inputs.shapes import bucket
from jfsm.decode.inputs.tuning import chunk_sizes, is_worth_sharing
from jfsm.decode.model import Model, cursors_of, optional_members, take_rows

_MIN_CACHE = 64
_HEAD_ROWS = 32, 256  # the fewest and the most places whose logits exist at once

_Asked: TypeAlias = list[tuple[int, Ids]]  # each as the index of a pair, and its continuation


class _Tail(NamedTuple):
    row: int  # of the cache that it follows
    ids: Ids
    asked: _Asked  # Their continuations are predicted from its last places.


def likelihoods(
    params: Model, pairs: Sequence[tuple[Ids, Ids]], batch_size: int
) -> Iterator[tuple[int, float, bool]]:
    """Each pair's index, its log-probability and whether it is the greedy text, as they become known."""
    if cursors_of(params) is None:
        raise UnsupportedError(
            "Likelihoods need a model with `new_cache`, `extend`, `commit` and `put`, as those from "
            "`jfsm.load` and `jfsm.bind` have."
        )
    if not pairs:
        return
    # A tail is the tokens whose logits are wanted. Choices that differ only in their last token share one.
    tree: dict[Ids, dict[Ids, _Asked]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for index, (context, continuation) in enumerate(pairs):
        tree[context[:-1]][context[-1:] + continuation[:-1]].append((index, continuation))
    stems = list(tree)
    max_len = bucket(max(len(context) + len(rest) - 1 for context, rest in pairs), _MIN_CACHE)
    max_len = min(max_len, optional_members(params).context_length or max_len)
    rows = min(batch_size, bucket(sum(map(len, tree.values())), 1))

    def chunk(count: int, longest: int) -> int:
        return chunk_sizes(params, count, bucket(max(longest, 1), 1))[-1]

    # One size for the whole run, since each is a program to compile.
    stem_chunk = chunk(rows, max(map(len, stems)))
    tail_chunk = chunk(rows, max(len(continuation) for _, continuation in pairs))
    for prefix, members in by_prefix(stems, batch_size):
        prefix = prefix if is_worth_sharing(len(prefix), len(members)) else ()
        root = _after(params, _empty(params, max_len), [prefix], chunk(1, max_len))
        forks, direct = [], []
        for stem in (stems[member] for member in members):
            if len(tree[stem]) > 1 and stem != prefix:
                forks.append(stem)
            else:  # It has nothing to share, so it is read with its tail.
                direct += [_Tail(0, stem[len(prefix) :] + ids, asked) for ids, asked in tree[stem].items()]
        yield from _answers(params, root, direct, rows, max(stem_chunk, tail_chunk))
        for batch in _batches(forks, rows):
            own = _filled([stem[len(prefix) :] for stem in batch], rows)
            cache = _after(params, _take(params, root, np.zeros(rows, np.int32)), own, stem_chunk)
            tails = [_Tail(row, *each) for row, stem in enumerate(batch) for each in tree[stem].items()]
            yield from _answers(params, cache, tails, rows, tail_chunk)


def _answers(
    params: Model, stems: PyTree, tails: list[_Tail], rows: int, size: int
) -> Iterator[tuple[int, float, bool]]:
    """Each tail goes on from a copy of its row of `stems`."""
    for batch in _batches(sorted(tails, key=lambda tail: -len(tail.ids)), rows):
        cache = _take(params, stems, np.resize(np.array([tail.row for tail in batch], np.int32), rows))
        yield from _batch_answers(params, cache, batch, rows, size)


def _batch_answers(
    params: Model, cache: PyTree, tails: list[_Tail], rows: int, size: int
) -> Iterator[tuple[int, float, bool]]:
    asked = [(row, *each) for row, tail in enumerate(tails) for each in tail.asked]
    wanted = collections.defaultdict(list)  # by chunk
    for owner, (row, _, continuation) in enumerate(asked):
        for place, token in enumerate(continuation, len(tails[row].ids) - len(continuation)):
            wanted[place // size].append((owner, row, place % size, token))
    head_rows, found = int(np.clip(rows * size // 2, *_HEAD_ROWS)), []
    for number, (tokens, counts) in enumerate(_chunks(_filled([tail.ids for tail in tails], rows), size)):
        hidden, cache = _read(params, cache, tokens, counts)
        for some in _batches(wanted[number], head_rows):
            owners, *where = np.resize(np.array(some, np.int32), (head_rows, 4)).T
            found.append((owners[: len(some)], _measure(params, hidden, *where)))
    totals, greedy = np.zeros(len(asked)), np.ones(len(asked), bool)
    for owners, (logprobs, is_best) in jax.device_get(found):
        np.add.at(totals, owners, logprobs[: len(owners)])
        np.logical_and.at(greedy, owners, is_best[: len(owners)])
    yield from zip((index for _, index, _ in asked), totals.tolist(), greedy.tolist(), strict=True)


def _after(params: Model, cache: PyTree, rows: Sequence[Ids], size: int) -> PyTree:
    for tokens, counts in _chunks(rows, size):
        _, cache = _read(params, cache, tokens, counts)
    return cache


def _chunks(rows: Sequence[Ids], size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The next `size` tokens of each row, and how many of them are real."""
    for first in range(0, max(map(len, rows)), size):
        parts = [row[first : first + size] for row in rows]
        tokens = [part + (0,) * (size - len(part)) for part in parts]
        yield np.array(tokens, np.int32), np.array(list(map(len, parts)), np.int32)


def _batches(items: list, size: int) -> Iterator[list]:
    return (items[first : first + size] for first in range(0, len(items), size))


def _filled(rows: list[Ids], count: int) -> list[Ids]:
    return rows + [()] * (count - len(rows))


_stays_sharded = functools.partial(on_mesh, place=lambda results, _: results)


@functools.partial(jax.jit, static_argnames="max_len")
@_stays_sharded
def _empty(params: Model, max_len: int) -> PyTree:
    cursors = cursors_of(params)
    return cursors and cursors.new_cache(1, max_len)


@jax.jit
@_stays_sharded
def _take(params: Model, cache: PyTree, rows: Int[Array, "rows"]) -> PyTree:
    return take_rows(params, cache, rows)


@functools.partial(jax.jit, donate_argnames="cache")
@_stays_sharded
def _read(
    params: Model, cache: PyTree, tokens: Int[Array, "rows size"], counts: Int[Array, "rows"]
) -> tuple[Float[Array, "rows size outputs"], PyTree]:
    cursors = cursors_of(params)
    assert cursors is not None
    hidden, extended = cursors.extend(tokens, cache)
    return hidden, cursors.commit(extended, counts)


@jax.jit
@on_mesh
def _measure(
    params: Model,
    hidden: Float[Array, "rows size outputs"],
    rows: Int[ArrayLike, "n"],
    places: Int[ArrayLike, "n"],
    tokens: Int[ArrayLike, "n"],
) -> tuple[Float[Array, "n"], Bool[Array, "n"]]:
    cursors = cursors_of(params)
    assert cursors is not None
    logits = cursors.hidden_to_logits(hidden[rows, places][:, None])[:, 0].astype(jnp.float32)
    chosen = logits[jnp.arange(len(logits)), tokens]
    return chosen - jax.nn.logsumexp(logits, axis=1), logits.argmax(axis=1) == tokens
