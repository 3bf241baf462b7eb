"""Mixers whose memory has a fixed size. Each begins with a short convolution, and LFM2's has no more.

In Mamba-2, each head also keeps a matrix from keys to values, which every token fades and then adds to.
Gated DeltaNet adds only the difference between the token's value and what its key already finds there.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm.models.config import ACTIVATIONS, Config, Recurrence, Recurrent, ShortConvolution, StateSpace
from jfsm.models.layers.norms import unit
from jfsm.models.layers.products import contract, linear
from jfsm.models.sharding import hint
from jfsm.models.weights import Layer, Part

_CHUNK = 64  # tokens that are solved for at once


class Memory(NamedTuple):
    recent: Float[Array, "batch key_heads earlier_taps channels"]  # The convolution's last inputs.
    matrix: Float[Array, "batch heads key_width value_width"] | None = None


class Writes(NamedTuple):
    """What some tokens do to a memory."""

    inputs: Float[Array, "batch key_heads time channels"]
    keys: Float[Array, "batch heads time key_width"] | None = None
    values: Float[Array, "batch heads time value_width"] | None = None
    strength: Float[Array, "batch heads time 1"] | None = None  # Of the delta rule. Mamba-2 has none.
    log_decay: Float[Array, "batch heads time 1"] | None = None


def empty_memory(config: Config, mixer: Recurrent, batch_size: int) -> Memory:
    if isinstance(mixer, ShortConvolution):
        return Memory(jnp.zeros((batch_size, 1, mixer.taps - 1, config.width), jnp.float32))
    heads, groups = mixer.value_heads, mixer.key_heads
    channels = 2 * mixer.key_width + heads // groups * mixer.value_width
    return Memory(
        jnp.zeros((batch_size, groups, mixer.taps - 1, channels), jnp.float32),
        jnp.zeros((batch_size, heads, mixer.key_width, mixer.value_width), jnp.float32),
    )


def recur(
    config: Config,
    mixer: Recurrent,
    layer: Layer,
    x: Float[Array, "batch time width"],
    memory: Memory,
    counts: Int[Array, "batch"] | None,
) -> tuple[Float[Array, "batch time width"], Writes, Memory]:
    """The update, the tokens' writes, and the memory after the first `counts` of them, or after all."""
    projected = linear(layer["recurrence_in"], x)
    if isinstance(mixer, ShortConvolution):
        found, writes, memory = _gated_convolution(layer, projected, memory, counts)
    else:
        by_group = hint("heads", projected.reshape(*x.shape[:2], mixer.key_heads, -1).swapaxes(1, 2))
        rule = _mamba if isinstance(mixer, StateSpace) else _delta_rule
        found, writes, memory = rule(config, mixer, layer, by_group, memory, counts)
    return linear(layer["recurrence_out"], found.swapaxes(1, 2).reshape(*x.shape[:2], -1)), writes, memory


def _delta_rule(
    config: Config,
    mixer: Recurrence | StateSpace,
    layer: Layer,
    projected: Float[Array, "batch key_heads time projected"],
    memory: Memory,
    counts: Int[Array, "batch"] | None,
) -> tuple[Float[Array, "batch heads time value_width"], Writes, Memory]:
    share, key_width = mixer.value_heads // mixer.key_heads, mixer.key_width
    by_head = functools.partial(_by_head, share=share)
    inputs, rest = jnp.split(projected, [memory.recent.shape[3]], -1)
    gate, strength, interval = map(
        by_head, (rest[..., : -2 * share], *jnp.split(rest[..., -2 * share :], 2, -1))
    )
    mixed = ACTIVATIONS[config.activation](_convolved(layer["convolution"], memory, inputs))
    *both, values = jnp.split(mixed, [key_width, 2 * key_width], -1)
    queries, keys = ((v * lax.rsqrt((v * v).sum(-1, keepdims=True) + 1e-6)).repeat(share, 1) for v in both)
    _, log_decay = _time_steps(layer, interval)
    writes = Writes(inputs, keys, by_head(values), jax.nn.sigmoid(strength), log_decay)
    found, memory = recall(memory, writes, queries * key_width**-0.5, counts)
    found = unit(config, found) * _weight(layer["recurrence_norm"], 1, 1, 1, -1) * jax.nn.silu(gate)
    return found, writes, memory


def _mamba(
    config: Config,
    mixer: Recurrence | StateSpace,
    layer: Layer,
    projected: Float[Array, "batch key_heads time projected"],
    memory: Memory,
    counts: Int[Array, "batch"] | None,
) -> tuple[Float[Array, "batch key_heads time shared"], Writes, Memory]:
    (batch, groups, time, _), share = projected.shape, mixer.value_heads // mixer.key_heads
    shared = share * mixer.value_width
    gate, inputs, interval = jnp.split(projected, [shared, shared + memory.recent.shape[3]], -1)
    mixed = jax.nn.silu(_convolved(layer["convolution"], memory, inputs))
    values, keys, queries = jnp.split(mixed, [shared, shared + mixer.key_width], -1)
    values = _by_head(values, share)
    interval, log_decay = _time_steps(layer, _by_head(interval, share))
    writes = Writes(inputs, keys.repeat(share, 1), values * interval, None, log_decay)
    found, memory = recall(memory, writes, queries.repeat(share, 1), counts)
    found += values * _weight(layer["skip"], 1, -1, 1, 1)
    found = found.reshape(batch, groups, share, time, -1).swapaxes(2, 3).reshape(gate.shape)
    found = unit(config, found * jax.nn.silu(gate)) * _weight(layer["recurrence_norm"], 1, groups, 1, -1)
    return found, writes, memory


def _gated_convolution(
    layer: Layer,
    projected: Float[Array, "batch time projected"],
    memory: Memory,
    counts: Int[Array, "batch"] | None,
) -> tuple[Float[Array, "batch 1 time width"], Writes, Memory]:
    triples = projected.reshape(len(projected), 1, projected.shape[1], -1, 3)
    writes = Writes(triples[..., 0] * triples[..., 2])
    found = triples[..., 1] * _convolved(layer["convolution"], memory, writes.inputs)
    return found, writes, memory_after(memory, writes, counts)


def _weight(part: Part, *shape: int) -> Array:
    return part["weight"].astype(jnp.float32).reshape(shape)


def _by_head(
    features: Float[Array, "batch key_heads time shared"], share: int
) -> Float[Array, "batch heads time own"]:
    batch, groups, time, _ = features.shape
    return (
        features.reshape(batch, groups, time, share, -1)
        .swapaxes(2, 3)
        .reshape(batch, groups * share, time, -1)
    )


def _time_steps(
    layer: Layer, interval: Float[Array, "batch heads time 1"]
) -> tuple[Float[Array, "batch heads time 1"], Float[Array, "batch heads time 1"]]:
    """The length of each token's step, and the log of how much the matrix fades in it."""
    interval = jax.nn.softplus(interval + _weight(layer["interval"], 1, -1, 1, 1))
    return interval, -jnp.exp(_weight(layer["log_rate"], 1, -1, 1, 1)) * interval


def _convolved(
    part: Part, memory: Memory, inputs: Float[Array, "batch key_heads time channels"]
) -> Float[Array, "batch key_heads time channels"]:
    _, groups, time, channels = inputs.shape
    window, taps = jnp.concatenate([memory.recent, inputs], 2), _weight(part, 1, groups, 1, channels, -1)
    mixed = jnp.asarray(sum(window[:, :, tap : tap + time] * taps[..., tap] for tap in range(taps.shape[-1])))
    return mixed + part["bias"].astype(jnp.float32).reshape(taps.shape[:-1]) if "bias" in part else mixed


def memory_after(memory: Memory, writes: Writes, counts: Int[Array, "batch"] | None) -> Memory:
    """After the first `counts` of these writes, or after all."""
    if writes.keys is not None:
        return recall(memory, writes, writes.keys, counts)[1]
    window = jnp.concatenate([memory.recent, writes.inputs], 2)
    return Memory(
        window[:, :, writes.inputs.shape[2] :] if counts is None else _recent(memory, window, counts)
    )


def _recent(
    memory: Memory,
    window: Float[Array, "batch key_heads taps_and_time channels"],
    counts: Int[Array, "batch"],
) -> Float[Array, "batch key_heads earlier_taps channels"]:
    last = functools.partial(lax.dynamic_slice_in_dim, slice_size=memory.recent.shape[2], axis=1)
    return jax.vmap(last)(window, counts)


def recall(
    memory: Memory,
    writes: Writes,
    queries: Float[Array, "batch heads time key_width"],
    counts: Int[Array, "batch"] | None,
) -> tuple[Float[Array, "batch heads time value_width"], Memory]:
    """What each query finds after its own token's write. Tokens past `counts` write nothing."""
    (batch, _, time, _), (inputs, keys, values, strength, log_decay) = queries.shape, writes
    if memory.matrix is None or keys is None or values is None or log_decay is None:
        raise TypeError("A convolution's memory has no matrix to recall from.")
    window = jnp.concatenate([memory.recent, inputs], 2)
    if counts is None and time == 1:
        matrix, key = memory.matrix * jnp.exp(log_decay), keys.swapaxes(2, 3)
        if strength is None:
            matrix += key * values
        else:
            matrix += key * strength * (values - (matrix * key).sum(2, keepdims=True))
        return (matrix * queries.swapaxes(2, 3)).sum(2, keepdims=True), Memory(window[:, :, 1:], matrix)
    counts = jnp.full(batch, time) if counts is None else counts
    counted = jnp.arange(time)[None, None, :, None] < counts[:, None, None, None]
    # Within a chunk, a NaN would reach earlier tokens too. So it is taken out, and put back after them.
    finite = jnp.isfinite(jnp.concatenate(jax.tree.leaves(writes[1:]), -1)).all(-1, keepdims=True)
    broken = jnp.cumsum(counted & ~finite, 2) > 0
    arrays = [queries, *jax.tree.map(lambda array: jnp.where(counted & finite, array, 0), writes[1:])]
    size = min(time, _CHUNK)

    def in_chunks(array: Array) -> Array:
        padded = jnp.pad(array, ((0, 0), (0, 0), (0, -time % size), (0, 0)))
        return jnp.moveaxis(padded.reshape(batch, array.shape[1], -1, size, array.shape[3]), 2, 0)

    matrix, found = lax.scan(jax.checkpoint(_chunk), memory.matrix, jax.tree.map(in_chunks, arrays))
    found = jnp.moveaxis(found, 0, 2).reshape(*queries.shape[:2], -1, found.shape[-1])[:, :, :time]
    memory = Memory(_recent(memory, window, counts), jnp.where(broken[:, :, -1:], jnp.nan, matrix))
    return jnp.where(broken, jnp.nan, found), memory


def _chunk(
    matrix: Float[Array, "batch heads key_width value_width"], tokens: list[Array]
) -> tuple[Float[Array, "batch heads key_width value_width"], Float[Array, "batch heads time value_width"]]:
    """In the delta rule, each correction is linear in those before it, so all are one triangular system."""
    queries, keys, values, strength, log_decay = tokens
    faded = jnp.cumsum(log_decay, 2)
    is_earlier = jnp.tri(keys.shape[2], dtype=bool)[None, None]
    between = jnp.exp(jnp.where(is_earlier, faded - faded.swapaxes(2, 3), -jnp.inf))

    def from_before(vectors: Array) -> Array:
        return jnp.exp(faded) * contract("bhtk,bhkv->bhtv", vectors, matrix)

    def from_within(vectors: Array) -> Array:
        return between * contract("bhtk,bhsk->bhts", vectors, keys)

    corrections = values
    if strength is not None:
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
