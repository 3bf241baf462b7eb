"""Samples a token from masked logits, under a temperature, top-k, top-p and min-p.

Nothing is sorted. Each row uses two uniform random numbers: one picks a block of the vocabulary by inverse
CDF, and the other a token in that block.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jfsm._programs import program
from jfsm._trees import for_rows
from jfsm.decode.engine.cutoff import cutoff
from jfsm.decode.engine.logit_stats import BLOCK, LogitStats, in_blocks, in_whole_blocks, logit_stats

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
    """Derives each row's key from its prompt's key and the row's index among that prompt's samples."""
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
    logits: Float[Array, "batch vocab"],
    found: LogitStats,
    sampler: Sampler,
    uniforms: Float[Array, "batch 2"],
    top: int,
) -> Draw:
    """Picks a token for each row, and reports its `top` likeliest. Forbidden tokens must have -inf."""
    if sampler.temperature is None:
        return Draw(found.token, -found.total, *likeliest_few(logits - found.peak[:, None], found.total, top))
    rows, sampling = jnp.arange(len(logits)), for_rows(sampler.temperature, len(logits)) > 0
    scaled, weights, dropped = _filter(in_whole_blocks(logits), found.peak, for_rows(sampler, len(logits)))
    filtered = jnp.where(dropped, -jnp.inf, scaled)
    # A GPU reads only the weights that top-p has stored. A CPU is quicker when it works them out afresh.
    blocks = in_blocks(
        lax.platform_dependent(
            cuda=lambda: jnp.where(dropped, 0.0, weights), default=lambda: jnp.exp(filtered)
        )
    )
    block, total = inverse_cdf(blocks.sum(axis=2), uniforms[:, 0])
    chosen = blocks[rows, block]
    place, _ = inverse_cdf(chosen, uniforms[:, 1])
    token = jnp.where(sampling, block * BLOCK + place, found.token)
    logprob = jnp.where(sampling, jnp.log(chosen[rows, place]), 0.0) - jnp.log(total)
    return Draw(token, logprob, *likeliest_few(filtered, jnp.log(total), top))


def sample(logits: Float[Array, "batch vocab"], sampler: Sampler, uniforms: Float[Array, "batch 2"]) -> Draw:
    return pick(logits, logit_stats(logits), sampler, uniforms, 0)


def log_weights(
    logits: Float[Array, "batch vocab"],
    peak: Float[Array, "batch"],
    sampler: Sampler,
    spared: Int[Array, "batch"] | None = None,
) -> Float[Array, "batch vocab"]:
    """Applies the temperature, then top-k, top-p and min-p. Gives 0 at the peak and -inf where filtered.

    No filter drops a row's `spared` token.
    """
    scaled, _, dropped = _filter(logits, peak, sampler)
    if spared is not None:
        dropped &= jnp.arange(logits.shape[1], dtype=jnp.int32)[None] != spared[:, None]
    return jnp.where(dropped, -jnp.inf, scaled)


def _filter(
    logits: Float[Array, "batch vocab"], peak: Float[Array, "batch"], sampler: Sampler
) -> tuple[Float[Array, "batch vocab"], Float[Array, "batch vocab"], Bool[Array, "batch vocab"]]:
    """The scaled logits, their exponentials, and which tokens the filters drop."""
    temperature, top_k, top_p, min_p = (x if x is None else jnp.reshape(x, (-1, 1)) for x in sampler)
    assert temperature is not None
    sampling = temperature > 0
    scaled = (logits - peak[:, None]) / jnp.where(sampling, temperature, 1.0)
    weights, dropped = jnp.exp(scaled), jnp.zeros(logits.shape, bool)
    if top_k is not None:
        needed = top_k[:, 0].astype(jnp.float32)
        least = cutoff(lax.stop_gradient(logits), needed, (needed < logits.shape[1]).any(), count=True)
        dropped |= sampling & (logits < least)
    if top_p is not None:
        # The barrier keeps XLA from working the weights out a second time, with other rounding.
        weights = lax.optimization_barrier(lax.stop_gradient(jnp.where(dropped, 0.0, weights)))
        least = cutoff(weights, top_p[:, 0], (top_p < 1).any(), count=False)
        # At 1 nothing may go, though rounding lets a sum reach the total without the tail.
        dropped |= (weights < least) & sampling & (top_p < 1)
    if min_p is not None:
        dropped |= sampling & (scaled < jnp.log(min_p))
    return scaled, weights, dropped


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
    """Equals `lax.top_k`, also in ties, but searches only the blocks that have the highest maxima."""
    if 4 * count * BLOCK > values.shape[1]:
        best, index = lax.top_k(values, count)
        return best, index
    blocks, rows = in_blocks(values), jnp.arange(len(values))[:, None]
    chosen = jnp.sort(lax.top_k(blocks.max(axis=2), count)[1], axis=1)
    best, index = lax.top_k(blocks[rows, chosen].reshape(len(values), -1), count)
    return best, chosen[rows, index // BLOCK] * BLOCK + index % BLOCK


def inverse_cdf(
    weights: Float[Array, "batch n"], uniform: Float[Array, "batch"]
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    """Returns the index at which the running sum passes `uniform` times the total, and the total.

    An index whose weight is 0 is never returned.
    """
    ends = lax.platform_dependent(weights, cuda=_masked_sums, default=functools.partial(jnp.cumsum, axis=1))
    index = jnp.arange(weights.shape[1], dtype=jnp.int32)[None]
    # A parallel cumsum is not monotonic in float32, so a weight of 0 can get a sliver, and the target can
    # round up to the total. If none passes it, the last that is possible wins.
    sort_key = jnp.where(ends > uniform[:, None] * ends[:, -1:], weights.shape[1], index)
    return lax.argmax(jnp.where(weights > 0, sort_key, -1), 1, jnp.int32), ends[:, -1]


def _masked_sums(weights: Float[Array, "batch n"]) -> Float[Array, "batch n"]:
    """A running sum in one kernel. Its work grows as the square, but these rows are short."""
    index = jnp.arange(weights.shape[1], dtype=jnp.int32)
    return jnp.where((index[:, None] >= index[None])[None], weights[:, None], 0.0).sum(axis=2)
