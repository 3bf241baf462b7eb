"""Where top-k and top-p cut a row, found without sorting it."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, UInt32

_SIGN = 1 << 31
_GPU_BITS = 4
_GPU_BLOCK, _GPU_ROWS = 4096, 16


def cutoff(
    values: Float[Array, "batch vocab"],
    needed: Float[Array, "#batch"],
    is_wanted: Bool[Array, ""],
    *,
    count: bool,
) -> Float[Array, "batch 1"]:
    """The highest value such that those at or above it have the `needed` sum, or with `count`, number.

    It is found from its highest bit down. If no value will do, the result is NaN, which no value is below.
    A CPU gives that at once unless the result `is_wanted`.
    """
    # A GPU pays for each kernel that it launches, and a CPU for each comparison.
    wide, narrow = (functools.partial(search, count=count) for search in (_in_wide_rounds, _bit_by_bit))

    def if_wanted(*given: Array) -> UInt32[Array, "batch"]:
        return lax.cond(is_wanted, narrow, lambda *_: jnp.zeros(len(values), jnp.uint32), *given)

    return _float_of_rank(lax.platform_dependent(values, needed, cuda=wide, cpu=if_wanted, default=narrow))[
        :, None
    ]


def _bit_by_bit(
    values: Float[Array, "batch vocab"], needed: Float[Array, "#batch"], count: bool
) -> UInt32[Array, "batch"]:
    def try_bit(rank: UInt32[Array, "batch"], bit: UInt32[Array, ""]) -> tuple[UInt32[Array, "batch"], None]:
        kept = _kept(values, _float_of_rank(rank | bit), count).sum(axis=1)
        return jnp.where((kept >= needed) & (kept > 0), rank | bit, rank), None

    bits = jnp.uint32(_SIGN) >> jnp.arange(32, dtype=jnp.uint32)
    return lax.scan(try_bit, jnp.zeros(len(values), jnp.uint32), bits)[0]


def _in_wide_rounds(
    values: Float[Array, "batch vocab"], needed: Float[Array, "#batch"], count: bool
) -> UInt32[Array, "batch"]:
    """Each round tries every value of the next few bits in one pass. Blocks let a lone row fill the card."""
    # With too few blocks for the card, XLA stores what each digit keeps, and only then sums it.
    block = _GPU_BLOCK if len(values) >= _GPU_ROWS else _GPU_BLOCK // _GPU_ROWS
    padded = jnp.pad(values, ((0, 0), (0, -values.shape[1] % block)), constant_values=jnp.nan)
    blocks = padded.reshape(len(values), -1, block)
    rank = jnp.zeros(len(values), jnp.uint32)
    for shift in reversed(range(0, 32, _GPU_BITS)):
        tried = [rank | jnp.uint32(digit << shift) for digit in range(1, 1 << _GPU_BITS)]
        in_blocks = _sums([_kept(blocks, _float_of_rank(each)[:, None], count) for each in tried])
        for each, kept in zip(tried, _sums(lax.optimization_barrier(in_blocks)), strict=True):
            rank = jnp.where((kept >= needed) & (kept > 0), each, rank)
        rank = lax.optimization_barrier(rank)
    return rank


def _kept(values: Float[Array, "..."], least: Float[Array, "..."], count: bool) -> Float[Array, "..."]:
    return jnp.where(values >= least[..., None], jnp.float32(1) if count else values, 0.0)


def _sums(arrays: Sequence[Array]) -> Sequence[Array]:
    """Along their last axis, as one reduction, so that what they share is read once."""
    zeros = tuple(jnp.float32(0) for _ in arrays)
    return lax.reduce(tuple(arrays), zeros, lambda a, b: tuple(map(jnp.add, a, b)), [arrays[0].ndim - 1])


def _float_of_rank(rank: UInt32[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The float32 that stands at this place when all of them are put in order."""
    sign = jnp.uint32(_SIGN)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
