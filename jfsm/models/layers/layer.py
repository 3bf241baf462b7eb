"""One layer of a decoder: attention, then an MLP, each added to the residual stream."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm.models.config import ACTIVATIONS, Attention, Config
from jfsm.models.layers.attention import attend_causally, attend_from, attend_to_filled
from jfsm.models.layers.cache import KeysValues, is_ring, with_finite_values, written, written_at
from jfsm.models.layers.chunks import in_chunks
from jfsm.models.layers.products import linear
from jfsm.models.sharding import hint
from jfsm.models.weights import Layer, Part, operand_dtype


class Rotation(NamedTuple):
    cos: Float[Array, "batch time half_head"]
    sin: Float[Array, "batch time half_head"]


def rotations(config: Config, positions: Int[Array, "batch time"]) -> dict[Attention, Rotation | None]:
    """Layers of one kind share theirs."""

    def rotation(attention: Attention) -> Rotation | None:
        if attention.rope_frequencies is None:
            return None
        frequencies = np.array(attention.rope_frequencies, np.float32)
        angles = positions[:, :, None].astype(jnp.float32) * frequencies[None, None]
        return Rotation(jnp.cos(angles), jnp.sin(angles))

    return {attention: rotation(attention) for attention in dict.fromkeys(config.attention)}


@functools.partial(
    jax.jit, static_argnames=("config", "attention", "tentative")
)  # Like layers share a trace.
def apply_layer(
    config: Config,
    attention: Attention,
    layer: Layer,
    x: Float[Array, "batch time width"],
    rotation: Rotation | None,
    past: KeysValues | None = None,
    position: Int[Array, "batch"] | None = None,
    tentative: bool = False,
) -> tuple[Float[Array, "batch time width"], KeysValues]:
    """Reads whole rows, or with a `past`, one token at each row's `position`. Gives the layer's cache.

    That one token may come in several copies, of which only the first attends.
    `tentative` tokens may be many, and may be taken back. For a ring it gives just those, yet to be written.
    """
    batch, time, _ = x.shape
    x = hint("stream", x)
    queries, seen = _project(config, layer, x, rotation)
    small = sum(weight.nbytes for weight in jax.tree.leaves(layer)) // 8
    if past is None or position is None:
        attended = attend_causally(queries, seen, attention, config.score_cap)
    elif tentative and is_ring(attention, past):
        seen = with_finite_values(seen)
        attended = attend_from(queries, past, seen, position, attention, config.score_cap, small)
    elif tentative:
        slots = position[:, None] + jnp.arange(time, dtype=jnp.int32)[None]
        seen = jax.tree.map(
            functools.partial(hint, "heads"), written_at(past, with_finite_values(seen), slots)
        )
        attended = attend_from(queries, seen, None, position, attention, config.score_cap, small)
    else:
        queries, seen = jax.tree.map(lambda heads: heads[..., :1, :], (queries, seen))
        seen = jax.tree.map(functools.partial(hint, "heads"), written(past, seen, position))
        filled = jnp.minimum(position + 1, seen.slots)
        attended = attend_to_filled(queries, seen, filled, attention.scale, config.score_cap, small)
        attended = attended.repeat(time, axis=3)
    update = linear(layer["out"], attended.transpose(0, 3, 1, 2, 4).reshape(batch, time, -1))
    x += norm(config, layer["attention_output_norm"], update) if config.output_norms else update
    hidden_bytes = 4 * batch * len(layer["up"]["weight"])
    return in_chunks(lambda chunk, _: _add_mlp(config, layer, chunk), x, hidden_bytes), seen


def _project(
    config: Config, layer: Layer, x: Float[Array, "batch time width"], rotation: Rotation | None
) -> tuple[Float[Array, "batch kv_heads group time head_width"], KeysValues]:
    dtype = operand_dtype(layer["qkv"])
    qkv = linear(layer["qkv"], norm(config, layer["attention_norm"], x))
    qkv = qkv.reshape(*x.shape[:2], config.kv_heads, -1, config.head_width).transpose(0, 2, 3, 1, 4)
    qkv = hint("heads", qkv)
    queries, keys, values = qkv[:, :, :-2], qkv[:, :, -2:-1], qkv[:, :, -1]
    if config.head_norms:
        queries, keys = norm(config, layer["query_norm"], queries), norm(config, layer["key_norm"], keys)
    queries, keys = (_rotate(heads, rotation).astype(dtype) for heads in (queries, keys))
    return queries, KeysValues(keys[:, :, 0], values.astype(dtype))


def _add_mlp(
    config: Config, layer: Layer, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time width"]:
    x = hint("stream", x)
    hidden = linear(layer["up"], norm(config, layer["mlp_norm"], x))
    activate = ACTIVATIONS[config.activation]
    if config.gated_mlp:
        pairs = hidden.reshape(*x.shape[:2], -1, 2)
        hidden = activate(pairs[..., 0]) * pairs[..., 1]
    else:
        hidden = activate(hidden)
    update = linear(layer["down"], hidden)
    return x + (norm(config, layer["mlp_output_norm"], update) if config.output_norms else update)


def _rotate(
    x: Float[Array, "batch kv_heads group time head_width"], rotation: Rotation | None
) -> Float[Array, "batch kv_heads group time head_width"]:
    if rotation is None:
        return x
    cos, sin = (table[:, None, None] for table in rotation)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def norm(config: Config, part: Part, x: Float[Array, "*leading width"]) -> Float[Array, "*leading width"]:
    if config.norm == "layer":
        x -= x.mean(-1, keepdims=True)
    x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_epsilon)
    x *= jnp.broadcast_to(part["weight"].astype(jnp.float32) + config.norm_offset, x.shape)
    return x + jnp.broadcast_to(part["bias"].astype(jnp.float32), x.shape) if "bias" in part else x
