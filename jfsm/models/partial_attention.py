"""Attention to some of the keys, and how several such parts join into one softmax."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

# The score of a key that is hidden. It is finite, since a query may see nothing, and all -inf would give NaN.
FLOOR = np.finfo(np.float32).min


class Span(NamedTuple):
    """Each query sees the slots from `first` up to, but not including, `end`."""

    first: Int[Array, "#batch #time"] | None
    end: Int[Array, "#batch #time"]

    def mask(self, slots: int) -> Bool[Array, "#batch #time slots"]:
        each = jnp.arange(slots)[None, None]
        is_early_enough = each < self.end[..., None]
        return is_early_enough if self.first is None else is_early_enough & (each >= self.first[..., None])


class Attended(NamedTuple):
    """The weighted mean of some values. Their softmax's denominator is `total * exp(peak)`."""

    mean: Float[Array, "batch kv_heads group time value_width"]
    peak: Float[Array, "batch kv_heads group time 1"]  # It has no gradient.
    total: Float[Array, "batch kv_heads group time 1"]


def joined(parts: Sequence[Attended]) -> Attended:
    """Attention to the keys of all the parts."""
    if len(parts) == 1:
        return parts[0]
    peak = functools.reduce(jnp.maximum, (part.peak for part in parts))
    weights = [part.total * jnp.exp(part.peak - peak) for part in parts]
    total = functools.reduce(jnp.add, weights)
    weighted = (part.mean.astype(jnp.float32) * weight for part, weight in zip(parts, weights, strict=True))
    return Attended(functools.reduce(jnp.add, weighted) / total, peak, total)


def with_sinks(
    attended: Attended, sinks: Float[Array, "heads"] | None
) -> Float[Array, "batch kv_heads group time value_width"]:
    """The mean, once each head's softmax has given a share to its sink, a score whose value is zero."""
    if sinks is None:
        return attended.mean
    by_head = sinks.astype(jnp.float32).reshape(1, *attended.mean.shape[1:3], 1, 1)
    return attended.mean * jax.nn.sigmoid(attended.peak + jnp.log(attended.total) - by_head)
