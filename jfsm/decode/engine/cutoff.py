"""Finds the threshold of top-k or top-p in each row, without sorting the row.

A float32 has 32 bits, so a search over those bits finds the exact threshold in a fixed number of rounds. Each
round sums what a candidate threshold would keep. A CPU tries one bit in a round, and a GPU many candidates.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, UInt32

_SIGN = 1 << 31
_GPU_BLOCK, _GPU_ROWS = 4096, 16


class _Rounds(NamedTuple):
    """A search over `ways ** depth` integers from `lowest` up: `depth` rounds, each of `ways` parts."""

    lowest: int
    ways: int
    depth: int


# Weights below this are too small in total for any `top_p` below 1 to keep them, so the search starts here.
_LEAST_WEIGHT = int(np.float32(2.0**-47).view(np.uint32))
_OF_RANKS, _OF_WEIGHTS = _Rounds(0, 16, 8), _Rounds(_LEAST_WEIGHT, 17, 7)
# With few rows, a round's two launches cost more than its comparisons.
_OF_FEW_WEIGHTS, _FEW_ROWS = _Rounds(_LEAST_WEIGHT, 28, 6), 8

# The GPU's search has thousands of operations, and JAX traces it on every platform. This decorator lets the
# rounds and the programs share their traces, and leaves the compiled program as it is.
_traced_once = functools.partial(jax.jit, static_argnames="count", inline=True)


def cutoff(
    values: Float[Array, "batch vocab"],
    needed: Float[Array, "#batch"],
    is_wanted: Bool[Array, ""],
    *,
    count: bool,
) -> Float[Array, "batch 1"]:
    """Returns each row's highest threshold such that the values at or above it are enough.

    With `count`, enough means `needed` values, as for top-k. If the row has too few, no value compares below
    the result, which may be NaN. Without `count`, enough means the share `needed` of the row's sum, as for
    top-p. That share must be below 1, and the values must be weights whose greatest is 1.

    Unless `is_wanted`, a CPU skips the search and returns NaN.
    """
    # A GPU pays for each kernel that it launches, and a CPU for each comparison.
    wide, narrow = (functools.partial(search, count=count) for search in (_in_wide_rounds, _bit_by_bit))

    def if_wanted(*given: Array) -> Float[Array, "batch"]:
        return lax.cond(is_wanted, narrow, lambda *_: jnp.full(len(values), jnp.nan, jnp.float32), *given)

    return lax.platform_dependent(values, needed, cuda=wide, cpu=if_wanted, default=narrow)[:, None]


def _bit_by_bit(
    values: Float[Array, "batch vocab"], needed: Float[Array, "#batch"], count: bool
) -> Float[Array, "batch"]:
    enough = needed if count else needed * values.sum(axis=1)

    def try_bit(rank: UInt32[Array, "batch"], bit: UInt32[Array, ""]) -> tuple[UInt32[Array, "batch"], None]:
        kept = _kept(values, values >= _float_of_rank(rank | bit)[:, None], count).sum(axis=1)
        return jnp.where(_suffices(kept, enough), rank | bit, rank), None

    bits = jnp.uint32(_SIGN) >> jnp.arange(32, dtype=jnp.uint32)
    return _float_of_rank(lax.scan(try_bit, jnp.zeros(len(values), jnp.uint32), bits)[0])


@_traced_once
def _in_wide_rounds(
    values: Float[Array, "batch vocab"], needed: Float[Array, "#batch"], count: bool
) -> Float[Array, "batch"]:
    """Tries several evenly spaced thresholds in each pass over the values.

    Rows are cut into blocks, so that even a single row keeps the whole GPU busy.
    """
    # With too few blocks for the card, XLA stores what each rank keeps, and only then sums it.
    block = _GPU_BLOCK if len(values) >= _GPU_ROWS else _GPU_BLOCK // _GPU_ROWS
    padding = max(-values.shape[1] % block, 2 * block - values.shape[1])  # `_highest` needs two blocks.
    padded = jnp.pad(values, ((0, 0), (0, padding)), constant_values=-jnp.inf if count else 0)
    blocks = padded.reshape(len(values), -1, block)
    # Weights have no sign, so their bits are in order as they are.
    ranks = _rank_of(blocks) if count else blocks.view(jnp.uint32)
    rounds = _OF_RANKS if count else _OF_FEW_WEIGHTS if len(values) < _FEW_ROWS else _OF_WEIGHTS
    rank = jnp.full(len(values), rounds.lowest, jnp.uint32)
    for stride in (rounds.ways**power for power in reversed(range(rounds.depth))):
        tried = [rank + np.uint32(way * stride) for way in range(1, rounds.ways)]
        rank = _highest(_kept_by_block(blocks, ranks, tried, count), rank, stride, needed, count)
    return _float_of_rank(rank) if count else rank.view(jnp.float32)


@_traced_once
def _kept_by_block(
    blocks: Float[Array, "batch blocks block"],
    ranks: UInt32[Array, "batch blocks block"],
    tried: Sequence[UInt32[Array, "batch"]],
    count: bool,
) -> Sequence[Float[Array, "batch blocks"]]:
    """For each candidate rank, what it keeps of each block. For top-p, one more array has their totals."""
    kept = [_kept(blocks, ranks >= each[:, None, None], count) for each in tried]
    return lax.optimization_barrier(_sums(kept if count else [*kept, blocks]))


def _highest(
    sums: Sequence[Float[Array, "batch blocks"]],
    start: UInt32[Array, "batch"],
    stride: int,
    needed: Float[Array, "#batch"],
    count: bool,
) -> UInt32[Array, "batch"]:
    """Returns the highest of one round's candidate ranks that keeps enough, given `_kept_by_block`.

    XLA would launch another kernel for a choice that follows a reduction. So the reduction itself makes the
    choice whenever it joins two parts. The last join has the sums of the whole row, and its choice is the
    result.
    """

    def join(one: tuple[Array, ...], other: tuple[Array, ...]) -> tuple[Array, ...]:
        start, needed = map(jnp.maximum, one[1:3], other[1:3])
        sums, ways = _joined(one[3:], other[3:], needed, count)
        return start + ways * np.uint32(stride), start, needed, *sums

    start, needed = (jnp.broadcast_to(each[:, None], sums[0].shape) for each in (start, needed))
    parts = start, start, needed, *sums
    return lax.reduce(parts, tuple(each.dtype.type(0) for each in parts), join, [1])[0]


@_traced_once
def _joined(
    one: Sequence[Array], other: Sequence[Array], needed: Float[Array, ""], count: bool
) -> tuple[list[Array], Array]:
    """Adds the sums of two parts of a row, and counts the candidates that then keep enough."""
    sums = list(map(jnp.add, one, other))
    kept, enough = (sums, needed) if count else (sums[:-1], needed * sums[-1])
    return sums, jnp.asarray(sum(_suffices(each, enough).astype(jnp.uint32) for each in kept))


def _kept(
    values: Float[Array, "*shape"], stays: Bool[Array, "*shape"], count: bool
) -> Float[Array, "*shape"]:
    return jnp.where(stays, jnp.float32(1) if count else values, 0.0)


def _suffices(kept: Float[Array, "*batch"], enough: Float[Array, "*#batch"]) -> Bool[Array, "*batch"]:
    return kept >= jnp.maximum(enough, np.finfo(np.float32).tiny)  # Even a share of 0 keeps the greatest.


def _sums(arrays: Sequence[Array]) -> Sequence[Array]:
    """Sums each array over its last axis, in one reduction, so that their common inputs are read once."""
    zeros = tuple(jnp.float32(0) for _ in arrays)
    return lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(jnp.add, a, b)), [arrays[0].ndim - 1])


def _rank_of(values: Float[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Maps floats to unsigned integers in the same order: each one's rank among all float32 values."""
    bits, sign = lax.bitcast_convert_type(values, jnp.uint32), jnp.uint32(_SIGN)
    return jnp.where(bits >= sign, ~bits, bits ^ sign)


def _float_of_rank(rank: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    sign = jnp.uint32(_SIGN)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
