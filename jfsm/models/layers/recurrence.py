"""Gated DeltaNet: each head keeps a matrix from keys to values, which every token fades and corrects."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm.models.config import ACTIVATIONS, Config, Recurrence
from jfsm.models.layers.norms import unit
from jfsm.models.layers.products import contract, linear
from jfsm.models.sharding import hint
from jfsm.models.weights import Layer

_CHUNK = 64  # tokens that are solved for at once


class Memory(NamedTuple):
    recent: Float[Array, "batch key_heads earlier_taps channels"]  # The convolution's last inputs.
    matrix: Float[Array, "batch heads key_width value_width"]


class Writes(NamedTuple):
    """What some tokens do to a memory."""

    inputs: Float[Array, "batch key_heads time channels"]
    keys: Float[Array, "batch heads time key_width"]
    values: Float[Array, "batch heads time value_width"]
    strength: Float[Array, "batch heads time 1"]
    log_decay: Float[Array, "batch heads time 1"]


def empty_memory(recurrence: Recurrence, batch_size: int) -> Memory:
    heads, groups = recurrence.value_heads, recurrence.key_heads
    channels = 2 * recurrence.key_width + heads // groups * recurrence.value_width
    return Memory(
        jnp.zeros((batch_size, groups, recurrence.taps - 1, channels), jnp.float32),
        jnp.zeros((batch_size, heads, recurrence.key_width, recurrence.value_width), jnp.float32),
    )


def recur(
    config: Config,
    layer: Layer,
    x: Float[Array, "batch time width"],
    memory: Memory,
    counts: Int[Array, "batch"] | None,
) -> tuple[Float[Array, "batch time width"], Writes, Memory]:
    """The update, the tokens' writes, and the memory after the first `counts` of them, or after all."""
    (batch, time, _), (_, groups, _, channels) = x.shape, memory.recent.shape
    _, heads, key_width, _ = memory.matrix.shape
    share = heads // groups

    def by_head(
        features: Float[Array, "batch key_heads time shared"],
    ) -> Float[Array, "batch heads time own"]:
        return features.reshape(batch, groups, time, share, -1).swapaxes(2, 3).reshape(batch, heads, time, -1)

    def weight(name: str, *shape: int) -> Array:
        return layer[name]["weight"].astype(jnp.float32).reshape(shape)

    projected = hint(
        "heads", linear(layer["recurrence_in"], x).reshape(batch, time, groups, -1).swapaxes(1, 2)
    )
    inputs, rest = jnp.split(projected, [channels], -1)
    gate, strength, interval = map(
        by_head, (rest[..., : -2 * share], *jnp.split(rest[..., -2 * share :], 2, -1))
    )
    window, taps = (
        jnp.concatenate([memory.recent, inputs], 2),
        weight("convolution", 1, groups, 1, channels, -1),
    )
    mixed = sum(window[:, :, tap : tap + time] * taps[..., tap] for tap in range(taps.shape[-1]))
    *both, values = jnp.split(
        ACTIVATIONS[config.activation](jnp.asarray(mixed)), [key_width, 2 * key_width], -1
    )
    queries, keys = ((v * lax.rsqrt((v * v).sum(-1, keepdims=True) + 1e-6)).repeat(share, 1) for v in both)
    interval = jax.nn.softplus(interval + weight("interval", 1, heads, 1, 1))
    log_decay = -jnp.exp(weight("log_rate", 1, heads, 1, 1)) * interval
    writes = Writes(inputs, keys, by_head(values), jax.nn.sigmoid(strength), log_decay)
    found, memory = recall(memory, writes, queries * key_width**-0.5, counts)
    found = unit(config, found) * weight("recurrence_norm", 1, 1, 1, -1) * jax.nn.silu(gate)
    return linear(layer["recurrence_out"], found.swapaxes(1, 2).reshape(batch, time, -1)), writes, memory


def recall(
    memory: Memory,
    writes: Writes,
    queries: Float[Array, "batch heads time key_width"],
    counts: Int[Array, "batch"] | None,
) -> tuple[Float[Array, "batch heads time value_width"], Memory]:
    """What each query finds after its own token's write. Tokens past `counts` write nothing."""
    batch, _, time, _ = queries.shape
    window = jnp.concatenate([memory.recent, writes.inputs], 2)
    if counts is None and time == 1:
        matrix = memory.matrix * jnp.exp(writes.log_decay)
        key = writes.keys.swapaxes(2, 3)
        matrix += key * writes.strength * (writes.values - (matrix * key).sum(2, keepdims=True))
        return (matrix * queries.swapaxes(2, 3)).sum(2, keepdims=True), Memory(window[:, :, 1:], matrix)
    counts = jnp.full(batch, time) if counts is None else counts
    counted = jnp.arange(time)[None, None, :, None] < counts[:, None, None, None]
    # Within a chunk, a NaN would reach earlier tokens too. So it is taken out, and put back after them.
    finite = jnp.isfinite(jnp.concatenate(writes[1:], -1)).all(-1, keepdims=True)
    broken = jnp.cumsum(counted & ~finite, 2) > 0
    arrays = [queries, *(jnp.where(counted & finite, array, 0) for array in writes[1:])]
    size = min(time, _CHUNK)
    padded = (jnp.pad(array, ((0, 0), (0, 0), (0, -time % size), (0, 0))) for array in arrays)
    chunks = [
        jnp.moveaxis(array.reshape(batch, array.shape[1], -1, size, array.shape[3]), 2, 0) for array in padded
    ]
    matrix, found = lax.scan(jax.checkpoint(_chunk), memory.matrix, chunks)
    found = jnp.moveaxis(found, 0, 2).reshape(*queries.shape[:2], -1, found.shape[-1])[:, :, :time]
    last = functools.partial(lax.dynamic_slice_in_dim, slice_size=memory.recent.shape[2], axis=1)
    memory = Memory(jax.vmap(last)(window, counts), jnp.where(broken[:, :, -1:], jnp.nan, matrix))
    return jnp.where(broken, jnp.nan, found), memory


def _chunk(
    matrix: Float[Array, "batch heads key_width value_width"], tokens: list[Array]
) -> tuple[Float[Array, "batch heads key_width value_width"], Float[Array, "batch heads time value_width"]]:
    """Each correction depends linearly on those before it, so all are one triangular system."""
    queries, keys, values, strength, log_decay = tokens
    faded = jnp.cumsum(log_decay, 2)
    is_earlier = jnp.tri(keys.shape[2], dtype=bool)[None, None]
    between = jnp.exp(jnp.where(is_earlier, faded - faded.swapaxes(2, 3), -jnp.inf))

    def from_before(vectors: Array) -> Array:
        return jnp.exp(faded) * contract("bhtk,bhkv->bhtv", vectors, matrix)

    def from_within(vectors: Array) -> Array:
        return between * contract("bhtk,bhsk->bhts", vectors, keys)

    corrections = lax.linalg.triangular_solve(
        strength * from_within(keys),
        strength * (values - from_before(keys)),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    found = from_before(queries) + contract("bhts,bhsv->bhtv", from_within(queries), corrections)
    added = contract("bhtk,bhtv->bhkv", keys * jnp.exp(faded[:, :, -1:] - faded), corrections)
    return matrix * jnp.exp(faded[:, :, -1:]) + added, found
