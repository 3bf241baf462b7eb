"""The keys and values that a decoder keeps, with a cursor for each row.

A row holds no padding: the token at position p lies in slot p. A layer with a sliding window has no more
slots than its window, and uses them as a ring.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jfsm.models.config import Attention, Config


class KeysValues(NamedTuple):
    keys: Float[Array, "batch kv_heads slots head_width"]
    values: Float[Array, "batch kv_heads slots head_width"]

    @property
    def slots(self) -> int:
        return self.keys.shape[2]


class Cache(NamedTuple):
    # Arrays of its own for each layer: XLA copies a slice of a stacked one before a product reads it.
    layers: list[KeysValues]
    position: Int[Array, "batch"]  # That of each row's next token.


class Extended(NamedTuple):
    """A cache that has read some tokens, of which it does not yet know how many will stay."""

    cache: Cache  # Its positions have not moved, and its rings are as they were.
    waiting: list[KeysValues | None]  # For each ring: the new tokens, which would overwrite what is needed.


def slots_for(attention: Attention, max_len: int) -> int:
    return min(max_len, attention.window or max_len)


def is_ring(attention: Attention, layer: KeysValues) -> bool:
    return layer.slots == attention.window


def from_prompts(seen: KeysValues, lengths: Int[Array, "batch"], slots: int) -> KeysValues:
    """A layer's slots, given the keys and values of prompts that are padded on the right."""
    if seen.slots <= slots:
        return resized(seen, slots)
    latest = jnp.maximum(ring_positions(lengths, slots), 0)
    return jax.tree.map(lambda array: jax.vmap(lambda row, kept: row[:, kept])(array, latest), seen)


def resized(seen: KeysValues, slots: int) -> KeysValues:
    """Cut, or padded with zeros. Empty slots get a share of 0, so they must not hold NaN."""
    spare = ((0, 0), (0, 0), (0, max(slots - seen.slots, 0)), (0, 0))
    return jax.tree.map(lambda array: jnp.pad(array[:, :, :slots], spare), seen)


def ring_positions(lengths: Int[Array, "batch"], slots: int) -> Int[Array, "batch slots"]:
    """That of the token in each slot. It is negative in an empty one."""
    last = lengths[:, None] - 1
    return last - (last - jnp.arange(slots)[None]) % slots


def written(past: KeysValues, new: KeysValues, position: Int[Array, "batch"]) -> KeysValues:
    """With one more token in each row."""

    def write(
        head: Float[Array, "slots head_width"], token: Float[Array, "1 head_width"], slot: Int[Array, ""]
    ) -> Float[Array, "slots head_width"]:
        return head.at[slot].set(token[0], mode="promise_in_bounds", wrap_negative_indices=False)

    # Mapped axes tell the compiler that each shard of a mesh writes only to itself.
    slots = jnp.broadcast_to((position % past.slots)[:, None], past.keys.shape[:2])
    return jax.tree.map(lambda old, token: jax.vmap(jax.vmap(write))(old, token, slots), past, new)


def written_at(past: KeysValues, new: KeysValues, slots: Int[Array, "batch time"]) -> KeysValues:
    """With several more tokens in each row. Those for a slot past the last are dropped."""

    def write(
        head: Float[Array, "slots head_width"],
        tokens: Float[Array, "time head_width"],
        at: Int[Array, "time"],
    ) -> Float[Array, "slots head_width"]:
        return head.at[at].set(tokens, mode="drop", wrap_negative_indices=False)

    slots = jnp.broadcast_to(slots[:, None], new.keys.shape[:3])
    return jax.tree.map(lambda old, tokens: jax.vmap(jax.vmap(write))(old, tokens, slots), past, new)


def with_finite_values(new: KeysValues) -> KeysValues:
    """Moves any NaN or infinity to the keys, where it reaches only the tokens that see it."""
    finite = jnp.isfinite(new.values)
    return KeysValues(jnp.where(finite, new.keys, jnp.nan), jnp.where(finite, new.values, 0))


def committed(extended: Extended, counts: Int[Array, "batch"]) -> Cache:
    """With the first `counts` of each row's new tokens. The others lie past its cursor, unseen."""
    (layers, position), waiting = extended

    def turned(ring: KeysValues, new: KeysValues) -> KeysValues:
        offset = jnp.arange(new.slots, dtype=jnp.int32)[None]
        stays = (offset < counts[:, None]) & (offset >= counts[:, None] - ring.slots)
        return written_at(ring, new, jnp.where(stays, (position[:, None] + offset) % ring.slots, ring.slots))

    layers = [
        layer if new is None else turned(layer, new) for layer, new in zip(layers, waiting, strict=True)
    ]
    return Cache(layers, position + counts)


def room(config: Config, cache: Cache) -> int:
    """The first position at which a token would overwrite one that it must see."""
    layers = zip(config.attention, cache.layers, strict=True)
    bounds = [layer.slots for attention, layer in layers if not is_ring(attention, layer)]
    return min(bounds, default=jnp.iinfo(jnp.int32).max)
