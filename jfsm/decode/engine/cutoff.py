"""Where top-k and top-p cut a row, found without sorting it."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

_SIGN = 1 << 31


def cutoff(
    values: Float[Array, "batch vocab"], needed: Float[Array, "#batch"], *, count: bool
) -> Float[Array, "batch 1"]:
    """The highest value such that those at or above it have the `needed` sum, or with `count`, number.

    It is found one bit at a time. If no value will do, the result is NaN, which no value is below.
    """

    def try_bit(index: Int[Array, ""], rank: UInt32[Array, "batch"]) -> UInt32[Array, "batch"]:
        raised = rank | (jnp.uint32(_SIGN) >> index.astype(jnp.uint32))
        kept = jnp.where(values >= _float_of_rank(raised)[:, None], 1.0 if count else values, 0.0).sum(axis=1)
        return jnp.where((kept >= needed) & (kept > 0), raised, rank)

    return _float_of_rank(lax.fori_loop(0, 32, try_bit, jnp.zeros(len(values), jnp.uint32)))[:, None]


def _float_of_rank(rank: UInt32[Array, "batch"]) -> Float[Array, "batch"]:
    """The float32 that stands at this place when all of them are put in order."""
    sign = jnp.uint32(_SIGN)
    return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)
