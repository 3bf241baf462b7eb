"""Attention over keys and values, which reads little more of a cache than has been filled."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm.models.products import contract

_SHORTEST = 64
_CPU_GROWTH, _ACCELERATOR_GROWTH = 2, 3  # from one length of cache that can be read to the next
# An accelerator waits for the choice of a branch, which takes as long as reading this much.
_ACCELERATOR_BRANCH_BYTES = 128 << 20


class KeysValues(NamedTuple):
    keys: Float[Array, "batch kv_heads slots head_width"]
    values: Float[Array, "batch kv_heads slots head_width"]


def written(
    cache: Float[Array, "batch kv_heads slots head_width"],
    new: Float[Array, "batch kv_heads 1 head_width"],
    slot: Int[Array, ""] | int,
) -> Float[Array, "batch kv_heads slots head_width"]:
    def by_slice() -> Array:
        return lax.dynamic_update_slice_in_dim(cache, new, slot, axis=2, allow_negative_indices=False)

    def by_scatter() -> Array:
        rows, heads = np.indices(cache.shape[:2])
        return cache.at[rows, heads, slot].set(new[:, :, 0], unique_indices=True, mode="clip")

    # On a CPU, XLA fuses the dropping of an axis of 1 with a slice's update, and must then copy the cache.
    return lax.platform_dependent(cpu=by_scatter, default=by_slice) if 1 in cache.shape[:2] else by_slice()


def attend(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    visible: Bool[Array, "batch time slots"],
    scale: float,
    cap: float | None,
) -> Float[Array, "batch kv_heads group time head_width"]:
    """The query heads that share keys and values are rows of one product, so nothing is repeated."""
    scores = capped(_scores(queries, seen.keys) * scale, cap)
    # A finite floor, because padding may see nothing, and a row of -inf would give NaN.
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    shares = jax.nn.softmax(scores, axis=-1).astype(seen.values.dtype)
    return contract("bkgts,bksh->bkgth", shares, seen.values)


def _scores(
    queries: Float[Array, "batch kv_heads group time head_width"],
    keys: Float[Array, "batch kv_heads slots head_width"],
) -> Float[Array, "batch kv_heads group time slots"]:
    def queries_first() -> Array:
        return contract("bkgth,bksh->bkgts", queries, keys)

    def keys_first() -> Array:
        """On a CPU, XLA copies the right operand into another order, so in a step the keys go on the left."""
        return jnp.moveaxis(lax.optimization_barrier(contract("bksh,bkgth->bksgt", keys, queries)), 2, -1)

    is_step = queries.shape[3] == 1
    return lax.platform_dependent(cpu=keys_first, default=queries_first) if is_step else queries_first()


def capped(x: Float[Array, "*shape"], cap: float | None) -> Float[Array, "*shape"]:
    return x if cap is None else cap * jnp.tanh(x / cap)


def attend_to_filled(
    queries: Float[Array, "batch kv_heads group 1 head_width"],
    seen: KeysValues,
    visible: Bool[Array, "batch 1 slots"],
    scale: float,
    cap: float | None,
    *,
    filled: Int[Array, ""] | int,
    negligible_bytes: int,
) -> Float[Array, "batch kv_heads group 1 head_width"]:
    """As `attend`, over the shortest of a few prefixes of the cache that holds its `filled` slots.

    Each prefix is a branch to compile, so none is made to save fewer than `negligible_bytes`.
    """
    slots = visible.shape[2]
    bytes_per_slot = sum(array.nbytes for array in seen) // slots

    def over(length: int) -> Array:
        prefix = jax.tree.map(lambda array: array[:, :, :length], seen)
        return attend(queries, prefix, visible[:, :, :length], scale, cap)

    def choose(growth: int, negligible_bytes: int) -> Array:
        lengths = [slots]
        while lengths[0] * bytes_per_slot > negligible_bytes and lengths[0] > 2 * _SHORTEST:
            lengths.insert(0, max(lengths[0] // growth, _SHORTEST))
        too_short = (jnp.array(lengths[:-1], jnp.int32) < filled).sum()
        return lax.switch(too_short, [functools.partial(over, length) for length in lengths])

    return lax.platform_dependent(
        cpu=functools.partial(choose, _CPU_GROWTH, negligible_bytes),
        default=functools.partial(
            choose, _ACCELERATOR_GROWTH, max(negligible_bytes, _ACCELERATOR_BRANCH_BYTES)
        ),
    )
