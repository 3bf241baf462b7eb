"""The keys and values that a decoder keeps, with a cursor for each row.

A row holds no padding: the token at position p lies in slot p. A layer with a sliding window has no more
slots than its window, and uses them as a ring.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jfsm.models.config import Config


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


def from_prompts(
    seen: KeysValues, lengths: Int[Array, "batch"], max_len: int, window: int | None
) -> KeysValues:
    """A layer's slots, given the keys and values of prompts that are padded on the right."""
    slots = min(max_len, window or max_len)
    if seen.slots <= slots:
        spare = ((0, 0), (0, 0), (0, slots - seen.slots), (0, 0))
        return jax.tree.map(lambda array: jnp.pad(array, spare), seen)
    last, slot = lengths[:, None] - 1, jnp.arange(slots)[None]
    latest = jnp.maximum(last - (last - slot) % slots, 0)
    return jax.tree.map(lambda array: jax.vmap(lambda row, kept: row[:, kept])(array, latest), seen)


def written(past: KeysValues, new: KeysValues, position: Int[Array, "batch"]) -> KeysValues:
    """With one more token in each row."""

    def write(
        head: Float[Array, "slots head_width"], token: Float[Array, "1 head_width"], slot: Int[Array, ""]
    ) -> Float[Array, "slots head_width"]:
        return head.at[slot].set(token[0], mode="promise_in_bounds", wrap_negative_indices=False)

    # Mapped axes tell the compiler that each shard of a mesh writes only to itself.
    slots = jnp.broadcast_to((position % past.slots)[:, None], past.keys.shape[:2])
    return jax.tree.map(lambda old, token: jax.vmap(jax.vmap(write))(old, token, slots), past, new)


def has_room(config: Config, cache: Cache) -> Bool[Array, "batch"]:
    """Whether a row's next token would overwrite nothing that it must see."""
    layers = zip(config.attention, cache.layers, strict=True)
    bounds = [layer.slots for attention, layer in layers if layer.slots != attention.window]
    return cache.position < min(bounds, default=jnp.iinfo(jnp.int32).max)
