"""From masked logits to a token, without sorting and with two random numbers a row."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, UInt32

from jfsm._programs import program
from jfsm._trees import for_rows
from jfsm.decode.engine.cutoff import cutoff

# A token is found in two levels, first its block and then its place there, because reductions over
# plain values vectorise and those that track an index do not.
_BLOCK = 256
THREEFRY = "threefry2x32"  # Under `vmap`, the other kinds of key use the first one for all.


class Sampler(NamedTuple):
    """The options that shape the distribution: scalars, or one value for each prompt or row.

    Values are traced. Only their shapes and being `None` are static.
    """

    temperature: Float[Array | np.ndarray, "*#batch"] | None = None  # None is greedy, and so is 0
    top_k: Int[Array | np.ndarray, "*#batch"] | None = None
    top_p: Float[Array | np.ndarray, "*#batch"] | None = None
    min_p: Float[Array | np.ndarray, "*#batch"] | None = None


NO_FILTERS = Sampler(None, np.array(2**31 - 1, np.int32), np.ones((), np.float32), np.zeros((), np.float32))


class Draw(NamedTuple):
    token: Int[Array, "batch"]
    logprob: Float[Array, "batch"]  # not finite if the logits were all -inf, or held NaN or +inf
    top_tokens: Int[Array, "batch top"] | None = None
    top_logprobs: Float[Array, "batch top"] | None = None


@program()
def sample_keys(
    keys: UInt32[Array, "batch 2"] | None, sample: Int[Array, "batch"]
) -> UInt32[Array, "batch 2"] | None:
    """From the key of each row's prompt, and which of its samples the row is."""
    if keys is None:
        return None
    return jax.random.key_data(
        jax.vmap(jax.random.fold_in)(jax.random.wrap_key_data(keys, impl=THREEFRY), sample)
    )


def draw_uniforms(
    keys: UInt32[Array, "batch 2"] | None, rows: int, steps: int
) -> Float[Array, "batch steps 2"]:
    """Every random number of a row, at once. Each depends only on its row's key and its token's index."""

    def draw(key: UInt32[Array, "2"], step: Int[Array, ""]) -> Float[Array, "2"]:
        own = jax.random.fold_in(jax.random.wrap_key_data(key, impl=THREEFRY), step)
        return jax.random.uniform(own, (2,), jnp.float32)

    if keys is None:
        return jnp.zeros((rows, steps, 2), jnp.float32)
    return jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(keys, jnp.arange(steps))


def pick(
    logits: Float[Array, "batch vocab"], sampler: Sampler, uniforms: Float[Array, "batch 2"], top: int
) -> Draw:
    """A token for each row, and its `top` likeliest. Forbidden tokens come with a logit of -inf."""
    if sampler.temperature is None:
        return greedy(logits, top)
    return sample(logits, for_rows(sampler, len(logits)), uniforms, top)


def greedy(logits: Float[Array, "batch vocab"], top: int = 0) -> Draw:
    token, peak = _likeliest(logits)
    shifted = logits - peak[:, None]
    total = jnp.log(jnp.exp(shifted).sum(axis=1))
    return Draw(token, -total, *likeliest_few(shifted, total, top))


def sample(
    logits: Float[Array, "batch vocab"], sampler: Sampler, uniforms: Float[Array, "batch 2"], top: int = 0
) -> Draw:
    assert sampler.temperature is not None
    rows = jnp.arange(len(logits))
    likeliest, peak = _likeliest(logits)
    filtered = log_weights(logits, peak, sampler)
    weights = jnp.exp(_in_blocks(filtered))
    block_weights = weights.sum(axis=2)
    block = inverse_cdf(block_weights, uniforms[:, 0])
    drawn = block * _BLOCK + inverse_cdf(weights[rows, block], uniforms[:, 1])
    token = jnp.where(sampler.temperature > 0, drawn, likeliest)
    # No filter drops a token that was drawn, and scaling it again spares XLA from storing all the others.
    scaled = log_weights(logits[rows, token][:, None], peak, Sampler(sampler.temperature))[:, 0]
    total = jnp.log(block_weights.sum(axis=1))
    return Draw(token, scaled - total, *likeliest_few(filtered, total, top))


def log_weights(
    logits: Float[Array, "batch vocab"],
    peak: Float[Array, "batch"],
    sampler: Sampler,
    spared: Int[Array, "batch"] | None = None,
) -> Float[Array, "batch vocab"]:
    """Applies the temperature, then top-k, top-p and min-p. Gives 0 at the peak and -inf where filtered.

    No filter drops a row's `spared` token.
    """
    temperature, top_k, top_p, min_p = (x if x is None else jnp.reshape(x, (-1, 1)) for x in sampler)
    assert temperature is not None
    sampling = temperature > 0
    scaled = (logits - peak[:, None]) / jnp.where(sampling, temperature, 1.0)
    dropped = jnp.zeros(logits.shape, bool)
    if top_k is not None:
        needed = top_k[:, 0].astype(jnp.float32)
        dropped |= logits < cutoff(
            lax.stop_gradient(logits), needed, (needed < logits.shape[1]).any(), count=True
        )
    if top_p is not None:
        # The barrier keeps XLA from working the weights out a second time, with other rounding.
        weights = lax.optimization_barrier(lax.stop_gradient(jnp.where(dropped, 0.0, jnp.exp(scaled))))
        least = cutoff(weights, top_p[:, 0] * weights.sum(axis=1), (top_p < 1).any(), count=False)
        # At 1 nothing may go, though rounding lets a sum reach the total without the tail.
        dropped |= (weights < least) & (top_p < 1)
    if min_p is not None:
        dropped |= scaled < jnp.log(min_p)
    if spared is not None:
        dropped &= jnp.arange(logits.shape[1], dtype=jnp.int32)[None] != spared[:, None]
    return jnp.where(dropped & sampling, -jnp.inf, scaled)


def likeliest_few(
    weights: Float[Array, "batch vocab"], total: Float[Array, "batch"], count: int
) -> tuple[Int[Array, "batch top"], Float[Array, "batch top"]] | tuple[None, None]:
    """The likeliest tokens and their log-probabilities, from log-weights and the log of their sum.

    Places past the possible tokens hold -1 and -inf.
    """
    if not count:
        return None, None
    best, tokens = largest(weights, count)
    possible = best > -jnp.inf
    return jnp.where(possible, tokens, -1), jnp.where(possible, best - total[:, None], -jnp.inf)


def largest(
    values: Float[Array, "batch n"], count: int
) -> tuple[Float[Array, "batch top"], Int[Array, "batch top"]]:
    """`lax.top_k`, ties included, which here sees only the blocks with the highest peaks."""
    if 4 * count * _BLOCK > values.shape[1]:
        best, index = lax.top_k(values, count)
        return best, index
    blocks, rows = _in_blocks(values), jnp.arange(len(values))[:, None]
    chosen = jnp.sort(lax.top_k(blocks.max(axis=2), count)[1], axis=1)
    best, index = lax.top_k(blocks[rows, chosen].reshape(len(values), -1), count)
    return best, chosen[rows, index // _BLOCK] * _BLOCK + index % _BLOCK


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
