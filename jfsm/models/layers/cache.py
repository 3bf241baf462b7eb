"""What a decoder keeps of the tokens that it has read, with a cursor for each row.

A row holds no padding: the token at position p lies in slot p. A layer with a sliding window has no more
slots than its window, and uses them as a ring. A recurrent layer has a memory of a fixed size.

A row that was forked from another cache holds only its later tokens, so its slots count from its `start`.
The keys and values before that stay in the other cache, its prefix, which many rows may share.
"""

import functools
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jfsm.models.config import Attention, Config, Mixer
from jfsm.models.layers.recurrence import Memory, Writes, empty_memory, memory_after
from jfsm.models.sharding import hint

_MOVED_AT_ONCE = 4  # tokens of each row


class KeysValues(NamedTuple):
    """Latent attention has one head here: the latents as values, and the part that RoPE turns as keys."""

    keys: Float[Array, "batch kv_heads slots head_width"]
    values: Float[Array, "batch kv_heads slots value_width"]

    @property
    def slots(self) -> int:
        return self.keys.shape[2]


class Cache(NamedTuple):
    # Arrays of its own for each layer: XLA copies a slice of a stacked one before a product reads it.
    layers: list[KeysValues | Memory | None]  # None in a layer that reads another's, or has only an MLP.
    position: Int[Array, "batch"]  # That of each row's next token.
    start: Int[Array, "batch"]  # The position of its first slot.
    tokens: Int[Array, "batch max_len"] | None = None  # For LongRoPE, which reads them again.

    @property
    def filled(self) -> Int[Array, "batch"]:
        """How many tokens each row has read into its own slots."""
        return self.position - self.start


# A cache, and which rows continue each of its own. None stands for equal groups of rows, in order.
Prefix: TypeAlias = tuple[Cache, Int[Array, "prefixes group"] | None]


class Extended(NamedTuple):
    """A cache that has read some tokens, of which it does not yet know how many will stay."""

    cache: Cache  # Its positions have not moved, and its rings and memories are as they were.
    waiting: list[KeysValues | Writes | None]  # For those: new tokens, which would overwrite what is needed.
    tokens: Int[Array, "batch time"]


def slots_for(mixer: Mixer | None, max_len: int) -> int:
    return min(max_len, mixer.window or max_len) if isinstance(mixer, Attention) else 0


def is_ring(mixer: Mixer | None, layer: KeysValues) -> bool:
    return isinstance(mixer, Attention) and layer.slots == mixer.window


def empty_cache(config: Config, batch_size: int, max_len: int, dtype: DTypeLike) -> Cache:
    def empty(mixer: Mixer | None) -> KeysValues | Memory | None:
        if not isinstance(mixer, Attention):
            return None if mixer is None else empty_memory(config, mixer, batch_size)
        if mixer.latent:
            widths = mixer.latent.rope_width, mixer.latent.width
            return KeysValues(*(jnp.zeros((batch_size, 1, max_len, width), dtype) for width in widths))
        zeros = jnp.zeros((batch_size, mixer.kv_heads, slots_for(mixer, max_len), mixer.head_width), dtype)
        return KeysValues(zeros, zeros) if mixer.source is None else None

    tokens = jnp.zeros((batch_size, max_len), jnp.int32) if config.short_length else None
    position = jnp.zeros(batch_size, jnp.int32)
    return Cache([empty(block.mixer) for block in config.layers], position, position, tokens)


def forked(empty: Cache, parent: Cache, rows: Int[Array, "batch"]) -> Cache:
    """Each row of `empty` goes on from one of `parent`. Tokens overwrite a memory, so that is copied."""
    layers = [
        jax.tree.map(lambda leaf: leaf[rows], theirs) if isinstance(theirs, Memory) else own
        for own, theirs in zip(empty.layers, parent.layers, strict=True)
    ]
    return empty._replace(layers=layers, position=parent.position[rows], start=parent.position[rows])


def with_hints(cache: Cache) -> Cache:
    return cache._replace(layers=jax.tree.map(functools.partial(hint, "heads"), cache.layers))


def with_rows(cache: Cache, rows: Int[Array, "rows"], source: Cache) -> Cache:
    """With these rows replaced by those of `source`, whose `max_len` may be another."""

    def replaced(old: Array, new: Array) -> Array:
        new = new[:, *map(slice, old.shape[1:])]
        spare = [
            (0, 0),
            *((0, size - filled) for size, filled in zip(old.shape[1:], new.shape[1:], strict=True)),
        ]
        return old.at[rows].set(jnp.pad(new, spare))

    return jax.tree.map(replaced, cache, source)


def reordered(cache: Cache, rows: Int[Array, "batch"], count: Int[Array, ""], most: int) -> Cache:
    """The cache of these rows, which stand where those that they replace do. Only `count` tokens move."""

    def moved(layer: KeysValues, first: Int[Array, ""] | int, size: int) -> KeysValues:
        age = first + jnp.arange(min(size, layer.slots), dtype=jnp.int32)[None]
        slots = (cache.filled[:, None] - 1 - age) % layer.slots
        places = rows[:, None, None], jnp.arange(layer.keys.shape[1])[None, :, None], slots[:, None]
        new = jax.tree.map(lambda array: array[places], layer)
        return written_at(layer, new, jnp.where(age < jnp.minimum(count, layer.slots), slots, layer.slots))

    def at_once(layers: list[KeysValues]) -> list[KeysValues]:
        return [moved(layer, 0, most) for layer in layers]

    def in_blocks(layers: list[KeysValues]) -> list[KeysValues]:
        """A loop of unknown length would make an accelerator wait for the host."""

        def block(index: Int[Array, ""], layers: list[KeysValues]) -> list[KeysValues]:
            return [moved(layer, index * _MOVED_AT_ONCE, _MOVED_AT_ONCE) for layer in layers]

        return lax.fori_loop(0, -(-count // _MOVED_AT_ONCE), block, layers)

    slotted = [layer for layer in cache.layers if isinstance(layer, KeysValues)]
    results = iter(lax.platform_dependent(slotted, cpu=in_blocks, default=at_once))

    def taken(node: Any) -> Any:
        return next(results) if isinstance(node, KeysValues) else node[rows]

    return jax.tree.map(taken, cache, is_leaf=lambda node: isinstance(node, KeysValues))


def with_tokens(cache: Cache, tokens: Int[Array, "batch time"]) -> Int[Array, "batch max_len"] | None:
    """The cache's own, and these from each row's position on."""
    if cache.tokens is None:
        return None
    places = cache.position[:, None] + jnp.arange(tokens.shape[1])[None]
    return cache.tokens.at[jnp.arange(len(tokens))[:, None], places].set(
        tokens.astype(jnp.int32), mode="drop"
    )


def from_prompts(seen: KeysValues, lengths: Int[Array, "batch"], slots: int) -> KeysValues:
    """A layer's slots, given the keys and values of prompts that are padded on the right."""
    if seen.slots <= slots:
        spare = ((0, 0), (0, 0), (0, slots - seen.slots), (0, 0))
        return jax.tree.map(lambda array: jnp.pad(array, spare), seen)  # A share of 0 would not hide a NaN.
    latest = jnp.maximum(ring_positions(lengths, slots), 0)
    return jax.tree.map(lambda array: jax.vmap(lambda row, kept: row[:, kept])(array, latest), seen)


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
    for_keys = finite if finite.shape == new.keys.shape else finite.all(-1, keepdims=True)
    return KeysValues(jnp.where(for_keys, new.keys, jnp.nan), jnp.where(finite, new.values, 0))


def committed(extended: Extended, counts: Int[Array, "batch"]) -> Cache:
    """With the first `counts` of each row's new tokens. The others lie past its cursor, unseen."""
    cache, waiting, _ = extended

    def turned(ring: Any, new: KeysValues | Writes) -> KeysValues | Memory:
        if isinstance(new, Writes):
            return memory_after(ring, new, counts)
        offset = jnp.arange(new.slots, dtype=jnp.int32)[None]
        stays = (offset < counts[:, None]) & (offset >= counts[:, None] - ring.slots)
        return written_at(
            ring, new, jnp.where(stays, (cache.filled[:, None] + offset) % ring.slots, ring.slots)
        )

    layers = [
        layer if new is None else turned(layer, new) for layer, new in zip(cache.layers, waiting, strict=True)
    ]
    return cache._replace(layers=layers, position=cache.position + counts)


def room(config: Config, cache: Cache) -> int:
    """How many tokens a row can hold before one would overwrite another that it must see."""
    layers = zip(config.layers, cache.layers, strict=True)
    bounds = [
        own.slots for block, own in layers if isinstance(own, KeysValues) and not is_ring(block.mixer, own)
    ]
    return min(bounds, default=jnp.iinfo(jnp.int32).max)
