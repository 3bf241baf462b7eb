"""The reductions over a row of logits that every pick needs: argmax, maximum and log-sum-exp."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

# A token is found in two stages, first its block and then its position in the block. On a CPU, reductions
# over plain values are vectorised, and those that track an index are not.
BLOCK = 256


class LogitStats(NamedTuple):
    token: Int[Array, "batch"]  # the argmax, or the first of several
    peak: Float[Array, "batch"]  # its logit
    total: Float[Array, "batch"]  # `logsumexp(logits - peak)`, or NaN if the peak is not finite
    raw_total: Float[Array, "batch"] | Any  # the log-sum-exp of the raw logits, or None without them


def logit_stats(
    logits: Float[Array, "batch vocab"], raw: Float[Array, "batch logits"] | None = None
) -> LogitStats:
    # A GPU pays for each kernel that it launches, so there one reduction does all the work.
    return lax.platform_dependent(logits, raw, cuda=_in_one_pass, default=_peak_first)


def likeliest(logits: Float[Array, "batch vocab"]) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    """Returns each row's argmax, which is the first in a tie, and its logit."""
    # An accelerator tracks an index cheaply, and pays for cutting rows into blocks.
    at_once = dict.fromkeys(("cuda", "tpu"), _likeliest_at_once)
    return lax.platform_dependent(logits, **at_once, default=_likeliest_by_blocks)


def in_blocks(logits: Float[Array, "batch vocab"]) -> Float[Array, "batch blocks block"]:
    return in_whole_blocks(logits).reshape(len(logits), -1, BLOCK)


def in_whole_blocks(logits: Float[Array, "batch vocab"]) -> Float[Array, "batch padded"]:
    return _widened(logits, -logits.shape[1] % BLOCK)


def _widened(logits: Float[Array, "batch vocab"], by: int) -> Float[Array, "batch padded"]:
    return jnp.pad(logits, ((0, 0), (0, by)), constant_values=-jnp.inf)


def _peak_first(logits: Float[Array, "batch vocab"], raw: Float[Array, "batch logits"] | None) -> LogitStats:
    token, peak = likeliest(logits)
    total = jnp.log(jnp.exp(logits - peak[:, None]).sum(axis=1))
    return LogitStats(token, peak, total, None if raw is None else jax.nn.logsumexp(raw, axis=1))


def _likeliest_at_once(
    logits: Float[Array, "batch vocab"],
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    return lax.argmax(logits, 1, jnp.int32), logits.max(axis=1)


def _likeliest_by_blocks(
    logits: Float[Array, "batch vocab"],
) -> tuple[Int[Array, "batch"], Float[Array, "batch"]]:
    blocks = in_blocks(logits)
    peaks = blocks.max(axis=2)
    block = peaks.argmax(axis=1)
    token = block * BLOCK + blocks[jnp.arange(len(blocks)), block].argmax(axis=1)
    return token.astype(jnp.int32), peaks.max(axis=1)


class _ExpSum(NamedTuple):
    """A sum of exponentials, held as `scale * exp(peak)` so that it cannot overflow."""

    peak: Array | np.float32
    scale: Array | np.float32

    def plus(self, other: "_ExpSum") -> "_ExpSum":
        ratio = jnp.where(self.peak == other.peak, 1.0, jnp.exp(-jnp.abs(self.peak - other.peak)))
        scale = jnp.where(
            self.peak > other.peak, self.scale + ratio * other.scale, other.scale + ratio * self.scale
        )
        return _ExpSum(jnp.maximum(self.peak, other.peak), scale)


def _in_one_pass(logits: Float[Array, "batch vocab"], raw: Float[Array, "batch logits"] | None) -> LogitStats:
    """Finds everything in one reduction, as online softmax does: sums are rescaled at each new peak."""

    def join(
        one: tuple[Array, list[_ExpSum]], other: tuple[Array, list[_ExpSum]]
    ) -> tuple[Array, list[_ExpSum]]:
        (token, sums), (other_token, others) = one, other
        peak, other_peak = sums[0].peak, others[0].peak
        wins = (peak > other_peak) | jnp.isnan(peak) | ((peak == other_peak) & (token < other_token))
        return jnp.where(wins, token, other_token), list(map(_ExpSum.plus, sums, others))

    given = [logits] if raw is None else [_widened(logits, raw.shape[1] - logits.shape[1]), raw]
    tokens = lax.broadcasted_iota(jnp.int32, given[0].shape, 1)
    sums = [_ExpSum(each, jnp.ones_like(each)) for each in given]
    nothing = np.int32(logits.shape[1] - 1), [_ExpSum(np.float32(-np.inf), np.float32(0))] * len(given)
    token, ((peak, scale), *of_raw) = lax.reduce((tokens, sums), nothing, join, [1])
    total = jnp.where(jnp.isfinite(peak), jnp.log(scale), jnp.nan)
    return LogitStats(token, peak, total, of_raw[0].peak + jnp.log(of_raw[0].scale) if of_raw else None)
