"""Attention as one cuDNN kernel, which never stores its scores and skips the slots that are empty.

It has been compiled for a GPU but never run on one, so it waits for `JFSM_CUDNN=1`.
"""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm.models.config import Attention
from jfsm.models.layers.cache import KeysValues

_IMPLEMENTATION: Any = "cudnn"
_WIDEST_HEAD = {8: 128, 9: 256}  # By compute capability, from Ampere on.


def can_attend(queries: Float[Array, "*leading head_width"], cap: float | None) -> bool:
    """JAX looks for cuDNN while it traces, so this cannot wait until the platform is known."""
    width = queries.shape[-1]
    return (
        os.environ.get("JFSM_CUDNN") == "1"
        and cap is None
        and queries.dtype in (jnp.bfloat16, jnp.float16)
        and width % 8 == 0
        and jax.sharding.get_abstract_mesh().size <= 1
        and width <= _widest_head()
    )


def _widest_head() -> int:
    device = jax.local_devices()[0]
    if "cuda" not in device.client.platform_version:
        return 0
    return _WIDEST_HEAD.get(min(int(float(device.compute_capability)), max(_WIDEST_HEAD)), 0)


def in_place_of(plain: Callable[..., Array], kernel: Callable[..., Array]) -> Callable[..., Array]:
    """The kernel on a GPU. Derivatives are those of the plain form, since cuDNN has no forward mode."""

    @jax.custom_jvp
    def attend(*arrays: Any) -> Array:
        return lax.platform_dependent(*arrays, cuda=kernel, default=plain)

    attend.defjvp(lambda arrays, tangents: jax.jvp(plain, arrays, tangents))
    return attend


def attend_causally(
    queries: Float[Array, "batch kv_heads group time head_width"], seen: KeysValues, attention: Attention
) -> Float[Array, "batch kv_heads group time head_width"]:
    batch, kv_heads, group, time, width = queries.shape
    slides = attention.window is not None and attention.window < time
    attended = jax.nn.dot_product_attention(
        *(array.swapaxes(1, 2) for array in (queries.reshape(batch, -1, time, width), *seen)),
        scale=attention.scale,
        is_causal=True,
        local_window_size=(attention.window - 1, 0) if attention.window and slides else None,
        implementation=_IMPLEMENTATION,
    )
    return attended.swapaxes(1, 2).reshape(batch, kv_heads, group, time, width)


def attend_to_filled(
    queries: Float[Array, "batch kv_heads group 1 head_width"],
    seen: KeysValues,
    filled: Int[Array, "batch"],
    scale: float,
) -> Float[Array, "batch kv_heads group 1 head_width"]:
    """Each key-value head is a row of its own, so that the cache is read as it lies."""
    batch, kv_heads, group, _, width = queries.shape
    rows = batch * kv_heads
    attended = jax.nn.dot_product_attention(
        queries.reshape(rows, 1, group, width),
        *(array.reshape(rows, seen.slots, 1, width) for array in seen),
        scale=scale,
        query_seq_lengths=jnp.ones(rows, jnp.int32),
        key_value_seq_lengths=filled.repeat(kv_heads),
        implementation=_IMPLEMENTATION,
    )
    return attended.reshape(queries.shape)
