"""Rotary positions."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jfsm.models.config import Rope


class Rotation(NamedTuple):
    cos: Float[Array, "batch time pairs"]
    sin: Float[Array, "batch time pairs"]
    query_gain: Float[Array, "batch time"] | None


def rotation_at(rope: Rope, positions: Int[Array, "batch time"], lengths: Int[Array, "batch"]) -> Rotation:
    """A row's length picks its frequencies in LongRoPE."""
    frequencies = jnp.asarray(np.array(rope.frequencies, np.float32))[None, None]
    if rope.long_frequencies:
        long = np.array(rope.long_frequencies, np.float32)[None, None]
        frequencies = jnp.where(lengths[:, None, None] > rope.original_length, long, frequencies)
    angles = positions[:, :, None].astype(jnp.float32) * frequencies
    query_gain = None
    if rope.query_growth:
        query_gain = 1 + rope.query_growth * jnp.log1p(
            (positions // rope.original_length).astype(jnp.float32)
        )
    return Rotation(jnp.cos(angles) * rope.gain, jnp.sin(angles) * rope.gain, query_gain)


def rotate(
    x: Float[Array, "batch kv_heads group time head_width"], rotation: Rotation | None, rope: Rope | None
) -> Float[Array, "batch kv_heads group time head_width"]:
    """Interleaved pairs come out as two halves. Queries and keys both do, so no score changes."""
    if rotation is None or rope is None:
        return x
    cos, sin, pairs = rotation.cos[:, None, None], rotation.sin[:, None, None], rotation.cos.shape[-1]
    if rope.interleaved:
        first, second, rest = x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2], x[..., 2 * pairs :]
    else:
        first, second, rest = jnp.split(x, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)
