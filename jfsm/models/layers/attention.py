"""Attention among a prompt's tokens, and from a new token to a cache."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm.models.config import Attention
from jfsm.models.layers import cudnn
from jfsm.models.layers.cache import KeysValues
from jfsm.models.layers.chunks import in_chunks
from jfsm.models.layers.products import contract

_SHORTEST = 64
_CPU_GROWTH, _ACCELERATOR_GROWTH = 2, 3  # from one length of cache that can be read to the next
# An accelerator waits for the choice of a branch, which takes as long as reading this much.
_ACCELERATOR_BRANCH_BYTES = 128 << 20


def attend_causally(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    attention: Attention,
    cap: float | None,
) -> Float[Array, "batch kv_heads group time head_width"]:
    """Each token sees itself and those before it, so padding on the right needs no mask."""

    def plain(queries: Array, seen: KeysValues) -> Array:
        def from_chunk(chunk: Array, first: Int[Array, ""] | int) -> Array:
            distance = first + jnp.arange(chunk.shape[3])[:, None] - jnp.arange(seen.slots)[None]
            visible = (distance >= 0) & (distance < (attention.window or seen.slots))
            return _attend(chunk, seen, visible[None], attention.scale, cap)

        return in_chunks(from_chunk, queries, bytes_per_token=4 * queries.size // queries.shape[-1])

    if seen.slots == 1 or not cudnn.can_attend(queries, cap):
        return plain(queries, seen)
    return cudnn.in_place_of(plain, functools.partial(cudnn.attend_causally, attention=attention))(
        queries, seen
    )


def attend_to_filled(
    queries: Float[Array, "batch kv_heads group 1 head_width"],
    seen: KeysValues,
    filled: Int[Array, "batch"],
    scale: float,
    cap: float | None,
    negligible_bytes: int,
) -> Float[Array, "batch kv_heads group 1 head_width"]:
    """Over each row's first `filled` slots. It reads little more of the cache than those."""
    plain = functools.partial(_attend_to_prefix, scale=scale, cap=cap, negligible_bytes=negligible_bytes)
    if seen.slots == 1 or not cudnn.can_attend(queries, cap):
        return plain(queries, seen, filled)
    return cudnn.in_place_of(plain, functools.partial(cudnn.attend_to_filled, scale=scale))(
        queries, seen, filled
    )


def _attend_to_prefix(
    queries: Float[Array, "batch kv_heads group 1 head_width"],
    seen: KeysValues,
    filled: Int[Array, "batch"],
    *,
    scale: float,
    cap: float | None,
    negligible_bytes: int,
) -> Float[Array, "batch kv_heads group 1 head_width"]:
    """Reads the shortest of a few prefixes of the cache that holds every row.

    Each prefix is a branch to compile, so none is made to save fewer than `negligible_bytes`.
    """
    bytes_per_slot = sum(array.nbytes for array in seen) // seen.slots

    def over(length: int) -> Array:
        prefix = jax.tree.map(lambda array: array[:, :, :length], seen)
        return _attend(queries, prefix, jnp.arange(length)[None, None] < filled[:, None, None], scale, cap)

    def choose(growth: int, negligible_bytes: int) -> Array:
        lengths = [seen.slots]
        while lengths[0] * bytes_per_slot > negligible_bytes and lengths[0] > 2 * _SHORTEST:
            lengths.insert(0, max(lengths[0] // growth, _SHORTEST))
        too_short = (jnp.array(lengths[:-1], jnp.int32) < filled.max()).sum()
        return lax.switch(too_short, [functools.partial(over, length) for length in lengths])

    return lax.platform_dependent(
        cpu=functools.partial(choose, _CPU_GROWTH, negligible_bytes),
        default=functools.partial(
            choose, _ACCELERATOR_GROWTH, max(negligible_bytes, _ACCELERATOR_BRANCH_BYTES)
        ),
    )


def _attend(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    visible: Bool[Array, "#batch time slots"],
    scale: float,
    cap: float | None,
) -> Float[Array, "batch kv_heads group time head_width"]:
    """The query heads that share keys and values are rows of one product, so nothing is repeated."""
    scores = capped(_scores(queries, seen.keys) * scale, cap)
    # A finite floor, because padding may see nothing, and a row of -inf would give NaN.
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    shares = jax.nn.softmax(scores, axis=-1).astype(seen.values.dtype)
    return contract("bkgts,bksh->bkgth", shares, seen.values).astype(queries.dtype)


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
