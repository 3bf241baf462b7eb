"""Attention among a prompt's tokens, and from new tokens to a cache."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm._sizes import round_up
from jfsm.models.config import Attention
from jfsm.models.layers import cudnn
from jfsm.models.layers.cache import KeysValues, ring_positions
from jfsm.models.layers.chunks import in_chunks
from jfsm.models.layers.products import contract

_SHORTEST = 64
_LONG_PASS = 32  # tokens of each row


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
            return _attend(chunk, [seen], visible[None], attention.scale, cap)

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
    """Over each row's first `filled` slots."""

    def plain(queries: Array, seen: KeysValues, filled: Int[Array, "batch"]) -> Array:
        def over(prefix: KeysValues) -> Array:
            visible = jnp.arange(prefix.slots)[None, None] < filled[:, None, None]
            return _attend(queries, [prefix], visible, scale, cap)

        return _on_prefix(over, seen, filled.max(), 1, negligible_bytes)

    if seen.slots == 1 or not cudnn.can_attend(queries, cap):
        return plain(queries, seen, filled)
    return cudnn.in_place_of(plain, functools.partial(cudnn.attend_to_filled, scale=scale))(
        queries, seen, filled
    )


def attend_from(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    waiting: KeysValues | None,
    position: Int[Array, "batch"],
    attention: Attention,
    cap: float | None,
    negligible_bytes: int,
) -> Float[Array, "batch kv_heads group time head_width"]:
    """For tokens from each row's `position` on. They are in `seen`, or if that is a ring, in `waiting`."""
    time = queries.shape[3]

    def over(prefix: KeysValues) -> Array:
        parts, held = [prefix], jnp.arange(prefix.slots)[None]
        if waiting is not None:
            in_ring = ring_positions(position, seen.slots)[:, : prefix.slots]
            parts, held = [prefix, waiting], jnp.hstack([in_ring, position[:, None] + jnp.arange(time)[None]])

        def from_chunk(chunk: Array, first: Int[Array, ""] | int) -> Array:
            own = position[:, None, None] + first + jnp.arange(chunk.shape[3])[None, :, None]
            oldest = 0 if attention.window is None else jnp.maximum(own - attention.window + 1, 0)
            visible = (oldest <= held[:, None]) & (held[:, None] <= own)
            return _attend(chunk, parts, visible, attention.scale, cap)

        return in_chunks(from_chunk, queries, 4 * math.prod(queries.shape[:3]) * held.shape[1])

    return _on_prefix(over, seen, position.max() + (time if waiting is None else 0), time, negligible_bytes)


def _on_prefix(
    attend: Callable[[KeysValues], Array],
    seen: KeysValues,
    filled: Int[Array, ""],
    time: int,
    negligible_bytes: int,
) -> Float[Array, "batch kv_heads group time head_width"]:
    """Attends to the shortest of a few prefixes of the cache that has `filled` slots.

    Each prefix is a branch to compile, so none is made to save fewer than `negligible_bytes`. An accelerator
    waits for the host at a branch, so it reads the whole cache unless the pass is a long chunk of a prompt.
    """
    bytes_per_slot = sum(array.nbytes for array in seen) // seen.slots
    negligible_bytes //= min(-(-time // 2), 8)  # The more tokens read a slot, the more it saves to skip it.

    def over(length: int) -> Array:
        return attend(jax.tree.map(lambda array: array[:, :, :length], seen))

    def choose() -> Array:
        lengths = [seen.slots]
        while lengths[0] * bytes_per_slot > negligible_bytes and lengths[0] > 2 * _SHORTEST:
            lengths.insert(0, max(lengths[0] // 2, _SHORTEST))
        if time > 1:  # Chunks of a prompt end on powers of two.
            rounded = {round_up(max(length, time)) for length in lengths[:-1]}
            lengths = [*sorted(length for length in rounded if length < seen.slots), seen.slots]
        too_short = (jnp.array(lengths[:-1], jnp.int32) < filled).sum()
        return lax.switch(too_short, [functools.partial(over, length) for length in lengths])

    if time >= _LONG_PASS:
        return choose()
    return lax.platform_dependent(cpu=choose, default=functools.partial(over, seen.slots))


def _attend(
    queries: Float[Array, "batch kv_heads group time head_width"],
    parts: list[KeysValues],
    visible: Bool[Array, "#batch time slots"],
    scale: float,
    cap: float | None,
) -> Float[Array, "batch kv_heads group time head_width"]:
    """The query heads that share keys and values are rows of one product, so nothing is repeated."""
    scores = capped(jnp.concatenate([_scores(queries, part.keys) for part in parts], axis=-1) * scale, cap)
    # A finite floor, because padding may see nothing, and a row of -inf would give NaN.
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    shares = jax.nn.softmax(scores, axis=-1).astype(parts[0].values.dtype)
    each = jnp.split(shares, [part.slots for part in parts[:-1]], axis=-1)
    sums = (contract("bkgts,bksh->bkgth", own, part.values) for own, part in zip(each, parts, strict=True))
    return functools.reduce(jnp.add, sums).astype(queries.dtype)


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
