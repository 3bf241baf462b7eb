"""Prefill: reads the prompts into caches. Text that several rows share is read only once.

The prompts of a call form a tree. For example, a system prompt is shared by all of them, each document by its
questions, and each question by its samples. Each `Level` of the tree is read into a cache of its own. The
next level either *forks* from that cache, which means that it attends to it in place, or starts from a copy.
"""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, PyTree

from jfsm._programs import in_place, program
from jfsm._progress import report
from jfsm._tracing import arrays_for, is_traced, on_host
from jfsm.decode.model import AdaptedModel, Prefix


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Past:
    """A cache that holds the start of each prompt. Rows fork from it if it `is_shared`, or else copy it."""

    cache: PyTree
    row: Int[Array | np.ndarray, "prompts"]  # each prompt's row of the cache
    is_shared: bool = dataclasses.field(default=False, metadata={"static": True})
    # The prompts that continue each row of a shared cache, as in a `Prefix`.
    members: Int[Array | np.ndarray, "rows group"] | None = None

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Past":
        """Keeps these prompts. If `members` is set, they must be all the prompts."""
        return dataclasses.replace(self, row=self.row[prompts])

    def repeated(self, copies: int) -> "Past":
        """Returns the past of a batch in which each prompt has `copies` adjacent rows."""
        members = self.members
        if members is not None:
            members = (members[..., None] * copies + np.arange(copies)[None, None]).reshape(len(members), -1)
        return dataclasses.replace(self, row=self.row.repeat(copies), members=members)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Level:
    """One level of the tree of prompts: texts that are read as a batch, and the `Past` for their cache."""

    tokens: Int[Array | np.ndarray, "texts width"]
    unread: Int[Array | np.ndarray, "texts"]  # how many tokens at the end of each are not cached yet
    first: Int[Array | np.ndarray, "texts"]  # for each text, one prompt that begins with it
    past: Past
    max_len: int = dataclasses.field(metadata={"static": True})
    # The tokens of each text that one pass reads. With 0, the model's `prefill` reads the texts whole.
    chunk: int = dataclasses.field(metadata={"static": True})
    mask: Any = None  # for `prefill`


class LastChunk(NamedTuple):
    """What the pass over the last chunk of some texts does, beyond reading it."""

    guesses: Int[Array | np.ndarray, "texts guesses"] | None  # tokens to read after the texts
    # Takes the logits after each text and each guess. Returns a result, and how many of the last tokens to
    # leave out of the cache.
    finish: Callable[[Float[Array, "texts *nodes logits"]], tuple[Any, Any]]


def leaving_out_last(count: Any) -> LastChunk:
    """Makes a `LastChunk` that returns the logits, and leaves the last `count` tokens out of the cache."""
    return LastChunk(None, lambda logits: (logits, count))


_WHOLE = leaving_out_last(0)


def prefixes_of(pasts: Sequence[Past]) -> tuple[Prefix, ...]:
    return tuple((past.cache, past.members) for past in pasts if past.is_shared)


def members_of(
    row: Int[Array | np.ndarray, "batch"], rows: int, group: int
) -> Int[Array | np.ndarray, "rows group"]:
    """Inverts `row`: lists the rows of the batch that continue each row of a cache.

    Lists are padded with the batch's size. For example, `row=[1, 0, 1]` gives `[[1, 3], [0, 2]]`.
    """
    xp = arrays_for(row)
    order, each = xp.argsort(row, stable=True), np.arange(rows)[:, None]
    places = (row[None] < each).sum(axis=1, keepdims=True) + np.arange(group)[None]
    found = order[places.clip(max=len(row) - 1)]
    return xp.where((places < len(row)) & (row[found] == each), found, len(row)).astype(np.int32)


def read_levels(
    model: AdaptedModel, levels: Sequence[Level], pasts: Sequence[Past], last_chunk: LastChunk = _WHOLE
) -> tuple[Any, tuple[Past, ...]]:
    """Reads the levels in order. Returns the result of `last_chunk`, by default logits, and the new pasts."""
    result = None
    for level in levels:
        if level.chunk:
            before = [past.take(level.first) for past in pasts]
            cache = cache_after(model, before, len(level.first), level.max_len)
            last = last_chunk if level is levels[-1] else _WHOLE
            result, cache = read(model, level.tokens, level.unread, cache, before, level.chunk, last)
        else:
            result, cache = _prefill(model, level.tokens, level.mask, max_len=level.max_len)
        pasts = [*(past for past in pasts if past.is_shared), dataclasses.replace(level.past, cache=cache)]
    return result, tuple(pasts)


def cache_after(model: AdaptedModel, pasts: Sequence[Past], rows: int, max_len: int) -> PyTree:
    """Makes the cache of rows that continue their pasts: a fork or a copy of the last, or an empty cache."""
    return _cache_after(model, pasts[-1] if pasts else None, rows=rows, max_len=max_len)


def read(
    model: AdaptedModel,
    tokens: Int[Array | np.ndarray, "rows width"],
    unread: Int[Array | np.ndarray, "rows"],
    cache: PyTree,
    pasts: Sequence[Past],
    chunk: int,
    last_chunk: LastChunk = _WHOLE,
) -> tuple[Any, PyTree]:
    """Reads each row's last `unread` tokens into the cache, a chunk at a time.

    The cost follows the longest row, and not the padded width. Every row ends in the last chunk, so only that
    chunk's logits are used. The guesses of `last_chunk` must fit in it too.
    """
    guesses = 0 if last_chunk.guesses is None else last_chunk.guesses.shape[1]
    if guesses:
        tokens, unread = (
            arrays_for((tokens, last_chunk.guesses)).hstack([tokens, last_chunk.guesses]),
            unread + guesses,
        )
    width, prefixes = tokens.shape[1], prefixes_of(pasts)

    def read_chunk(later: Any, cache: PyTree, size: int = chunk) -> tuple[Any, PyTree]:
        """`later` tokens come after this chunk."""
        xp = arrays_for((tokens, unread, later))
        counts = xp.clip(unread - later, 0, size).astype(np.int32)
        places = width - later - counts[:, None] + np.arange(size)[None]
        ids = xp.take_along_axis(tokens, places.clip(0, width - 1), axis=1)
        logits, extended = _extend(model, cache, prefixes, ids, counts, guesses=guesses)
        result, left_out = last_chunk.finish(logits) if is_traced(later) or not later else (logits, 0)
        kept = counts - on_host(left_out) * (later == 0)
        return result, _commit(model, extended, kept.astype(np.int32))[0]

    if chunk >= width:
        return read_chunk(0, cache)
    passes = (unread.max() + chunk - 1) // chunk
    if is_traced(cache):
        result = jax.tree.map(jnp.zeros_like, jax.eval_shape(read_chunk, 0, cache)[0])
        return lax.fori_loop(-passes, 0, lambda n, last: read_chunk(~n * chunk, last[1]), (result, cache))
    later, short = max(passes - 1, 0) * chunk, max(chunk // 4, min(chunk, 16))
    # A second size is one more program, so it is only for a remainder that would be mostly padding.
    result, cache = read_chunk(later, cache, short if later and unread.max() - later <= short else chunk)
    for done in range(1, passes):
        report("reading prompts", done * chunk, int(passes * chunk))
        before, (result, cache) = result, read_chunk((passes - 1 - done) * chunk, cache)
        before.block_until_ready()  # An interrupt then finds no more than one pass under way.
    return result, cache


@program(large=True, place=in_place)
def _prefill(model: AdaptedModel, tokens: Array, mask: Array, *, max_len: int) -> tuple[Array, PyTree]:
    return model.params.prefill(tokens, mask, max_len)


@program(large=True, place=in_place, donates=1)
def _extend(
    model: AdaptedModel,
    cache: PyTree,
    prefixes: Sequence[Prefix],
    tokens: Array,
    counts: Array,
    *,
    guesses: int,
) -> tuple[Float[Array, "rows *nodes logits"], PyTree]:
    hidden, extended = model.extend(tokens, cache, prefixes)
    last = (counts[:, None] + np.arange(-guesses - 1, 0, dtype=np.int32)[None]).clip(0)
    logits = model.logits(hidden[jnp.arange(len(tokens))[:, None], last])
    return logits if guesses else logits[:, 0], extended


@program(place=in_place, donates=1)
def _commit(model: AdaptedModel, extended: PyTree, counts: Int[Array, "rows"]) -> tuple[PyTree, list[Array]]:
    """Commits the tokens that were read. Also returns the donated arrays that the cache cannot reuse.

    JAX would warn of an unused donation if those were not among the results.
    """
    cache, spare = model.commit(extended, counts), []
    wanted = collections.Counter((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(cache))
    for leaf in jax.tree.leaves(extended):
        wanted[leaf.shape, leaf.dtype] -= 1
        spare += [leaf] * (wanted[leaf.shape, leaf.dtype] < 0)
    return cache, spare


@program(place=in_place)
def _cache_after(model: AdaptedModel, past: Past | None, *, rows: int, max_len: int) -> PyTree:
    if past is None:
        return model.new_cache(rows, max_len)
    if past.is_shared:
        return model.fork(past.cache, past.row, max_len)
    return model.resized(model.take(past.cache, past.row), rows, max_len)
