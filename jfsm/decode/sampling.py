"""From masked logits to a token, without sorting and with two random numbers a row."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jfsm.decode.cutoff import cutoff

# A token is found in two levels, first its block and then its place there, because reductions over
# plain values vectorise and those that track an index do not.
_BLOCK = 256


class Sampler(NamedTuple):
    """The options that shape the distribution. Values are traced; only being `None` is static."""

    temperature: Float[Array, ""] | None = None  # None is greedy, and so is 0
    top_k: Int[Array, ""] | None = None
    top_p: Float[Array, ""] | None = None
    min_p: Float[Array, ""] | None = None


class Draw(NamedTuple):
    token: Int[Array, "batch"]
    logprob: Float[Array, "batch"]  # not finite if the logits were all -inf, or held NaN or +inf


def greedy(logits: Float[Array, "batch vocab"]) -> Draw:
    """The likeliest token in each row. Forbidden tokens come with a logit of -inf."""
    token, peak = _likeliest(logits)
    return Draw(token, -jnp.log(jnp.exp(logits - peak[:, None]).sum(axis=1)))


def sample(logits: Float[Array, "batch vocab"], sampler: Sampler, uniforms: Float[Array, "batch 2"]) -> Draw:
    """Draws a token in each row. Forbidden tokens come with a logit of -inf."""
    assert sampler.temperature is not None
    rows = jnp.arange(len(logits))
    likeliest, peak = _likeliest(logits)
    weights = jnp.exp(_in_blocks(log_weights(logits, peak, sampler)))
    block_weights = weights.sum(axis=2)
    block = inverse_cdf(block_weights, uniforms[:, 0])
    drawn = block * _BLOCK + inverse_cdf(weights[rows, block], uniforms[:, 1])
    token = jnp.where(sampler.temperature > 0, drawn, likeliest)
    # No filter drops a token that was drawn, and scaling it again spares XLA from storing all the others.
    scaled = log_weights(logits[rows, token][:, None], peak, Sampler(sampler.temperature))[:, 0]
    return Draw(token, scaled - jnp.log(block_weights.sum(axis=1)))


def log_weights(
    logits: Float[Array, "batch vocab"], peak: Float[Array, "batch"], sampler: Sampler
) -> Float[Array, "batch vocab"]:
    """Applies the temperature, then top-k, top-p and min-p. Gives 0 at the peak and -inf where filtered."""
    assert sampler.temperature is not None
    sampling = sampler.temperature > 0
    scaled = (logits - peak[:, None]) / jnp.where(sampling, sampler.temperature, 1.0)
    dropped = jnp.zeros(logits.shape, bool)
    if sampler.top_k is not None:
        dropped |= logits < cutoff(lax.stop_gradient(logits), sampler.top_k.astype(jnp.float32), count=True)
    if sampler.top_p is not None:
        # The barrier keeps XLA from working the weights out a second time, with other rounding.
        weights = lax.optimization_barrier(lax.stop_gradient(jnp.where(dropped, 0.0, jnp.exp(scaled))))
        least = cutoff(weights, sampler.top_p * weights.sum(axis=1), count=False)
        # At 1 nothing may go, though rounding lets a sum reach the total without the tail.
        dropped |= (weights < least) & (sampler.top_p < 1)
    if sampler.min_p is not None:
        dropped |= scaled < jnp.log(sampler.min_p)
    return jnp.where(dropped & sampling, -jnp.inf, scaled)


def inverse_cdf(weights: Float[Array, "batch n"], uniform: Float[Array, "batch"]) -> Int[Array, "batch"]:
    """The index at which the running sum passes `uniform` of the total. Never one of weight 0."""
    ends = jnp.cumsum(weights, axis=1)
    possible = weights > 0
    # A parallel cumsum is not monotonic in float32, so a weight of 0 can get a sliver, and the target can
    # round up to the total.
    passed = possible & (ends > uniform[:, None] * ends[:, -1:])
    index = jnp.arange(weights.shape[1], dtype=jnp.int32)[None]
    last_possible = jnp.where(possible, index, 0).max(axis=1, keepdims=True)
    return jnp.where(passed, index, last_possible).min(axis=1)


def _in_blocks(logits: Float[Array, "batch vocab"]) -> Float[Array, "batch blocks block"]:
    padded = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK)), constant_values=-jnp.inf)
    return padded.reshape(len(logits), -1, _BLOCK)


def _likeliest(logits: Float[Array, "batch vocab"]) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    # A TPU tracks an index cheaply, and pays for cutting rows into blocks.
    return lax.platform_dependent(logits, tpu=_likeliest_at_once, default=_likeliest_by_blocks)


def _likeliest_at_once(
    logits: Float[Array, "batch vocab"],
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    return lax.argmax(logits, 1, jnp.int32), logits.max(axis=1)


def _likeliest_by_blocks(
    logits: Float[Array, "batch vocab"],
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    blocks = _in_blocks(logits)
    peaks = blocks.max(axis=2)
    block = peaks.argmax(axis=1)
    token = block * _BLOCK + blocks[jnp.arange(len(blocks)), block].argmax(axis=1)
    return token.astype(jnp.int32), peaks.max(axis=1)
