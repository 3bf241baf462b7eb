"""One layer of a decoder: attention or a recurrence, then an MLP, each added to the residual stream."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm.models.config import ACTIVATIONS, Attention, Block, Config, Latent, Recurrent
from jfsm.models.layers import latent as latent_attention
from jfsm.models.layers.attention import SharedKeys, attend_causally, attend_from
from jfsm.models.layers.cache import KeysValues, is_ring, with_finite_values, written, written_at
from jfsm.models.layers.chunks import in_chunks
from jfsm.models.layers.mlp import feed_forward, hidden_bytes
from jfsm.models.layers.norms import norm, unit
from jfsm.models.layers.products import linear
from jfsm.models.layers.recurrence import Memory, Writes, empty_memory, recur
from jfsm.models.layers.rotation import Rotation, rotate
from jfsm.models.sharding import gathers_weights, hint, whole_heads, with_split_gradients
from jfsm.models.weights import Layer, operand_dtype

_MOST_KEPT_BYTES = 8 << 30  # of a pass's activations, on each device
_KEPT_STREAMS = 4  # Beside the MLP's hidden values, a layer keeps about so many float32 copies of the stream.


class LayerInputs(NamedTuple):
    """What a layer reads beside the stream."""

    lengths: Int[Array, "batch"]  # Of its own past, or without one, of the rows that it reads whole.
    rotation: Rotation | None
    past: KeysValues | Memory | None  # Its own, or its source's.
    lent: KeysValues | None  # What its source gave in this pass.
    own_input: Float[Array, "batch time layer_input_width"] | None
    shared: tuple[SharedKeys, ...] = ()  # What comes before its past.
    depths: Int[Array, "batch time"] | None = None  # in a tree, how many of the first tokens each follows


@functools.partial(jax.jit, static_argnames=("config", "block", "tentative"))  # Like layers share a trace.
def apply_layer(
    config: Config,
    block: Block,
    layer: Layer,
    x: Float[Array, "batch time width"],
    given: LayerInputs,
    tentative: bool,
) -> tuple[Float[Array, "batch time width"], KeysValues | Memory | Writes | None]:
    """Reads whole rows, or with a past, one more token in each row. Gives the layer's cache.

    That one token may come in several copies, of which only the first attends. `tentative` tokens may be
    many, and may be taken back. For a ring or a memory it gives just those, yet to be written.
    """
    run = functools.partial(_apply_layer, config, block, tentative=tentative)
    layer = with_split_gradients(layer)
    if gathers_weights(x):
        # A gradient gathers the weights again, or every device would end up with the whole model. The barrier
        # makes it finish the weights' gradient in its turn, where XLA would put that off and keep its inputs.
        return jax.checkpoint(run)(*lax.optimization_barrier((layer, x)), given)
    return (jax.checkpoint(run) if _is_too_much_to_keep(config, x) else run)(layer, x, given)


def _is_too_much_to_keep(config: Config, x: Float[Array, "batch time width"]) -> bool:
    """Whether a gradient is to keep only each layer's inputs, at the cost of running the layer again."""
    per_token = sum(hidden_bytes(config, block) + 4 * _KEPT_STREAMS * config.width for block in config.layers)
    mesh = jax.sharding.get_abstract_mesh()
    # In a caller's `shard_map`, the rows are already those of one device.
    devices = math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    return len(x) * x.shape[1] * per_token > _MOST_KEPT_BYTES * devices


def _apply_layer(
    config: Config,
    block: Block,
    layer: Layer,
    x: Float[Array, "batch time width"],
    given: LayerInputs,
    tentative: bool,
) -> tuple[Float[Array, "batch time width"], KeysValues | Memory | Writes | None]:
    x = before = hint("stream", x)
    normed = norm(config, layer.get("attention_norm"), x)

    def scaled(update: Array) -> Array:
        return update if config.residual_scale == 1 else update * config.residual_scale

    kept: KeysValues | Memory | Writes | None = None
    if (mixer := block.mixer) is not None:
        if not isinstance(mixer, Attention):
            update, kept = _recur(config, mixer, layer, normed, given, tentative)
        elif mixer.latent:
            update, kept = _attend_to_latents(config, mixer, mixer.latent, layer, normed, given, tentative)
        else:
            update, kept = _attend(config, mixer, layer, normed, given, tentative)
        x += scaled(norm(config, layer.get("attention_output_norm"), update))
    if block.mlp_width or block.experts:
        x += in_chunks(
            lambda chunk, _: scaled(feed_forward(config, block, layer, chunk)),
            before if config.parallel else x,
            len(x) * hidden_bytes(config, block),
        )
    if given.own_input is not None:
        gated = ACTIVATIONS[config.activation](linear(layer["input_gate"], x)) * given.own_input
        x += norm(config, layer["input_output_norm"], linear(layer["input_out"], gated))
    return x * layer["scalar"]["weight"][0] if config.layer_scalars else x, kept


def _recur(
    config: Config,
    mixer: Recurrent,
    layer: Layer,
    x: Float[Array, "batch time width"],
    given: LayerInputs,
    tentative: bool,
) -> tuple[Float[Array, "batch time width"], Memory | Writes]:
    if not isinstance(given.past, Memory):
        update, _, memory = recur(config, mixer, layer, x, empty_memory(config, mixer, len(x)), given.lengths)
        return update, memory
    update, writes, memory = recur(config, mixer, layer, x, given.past, None)
    return update, writes if tentative else memory


def _attend(
    config: Config,
    attention: Attention,
    layer: Layer,
    x: Float[Array, "batch time width"],
    given: LayerInputs,
    tentative: bool,
) -> tuple[Float[Array, "batch time width"], KeysValues | None]:
    assert not isinstance(given.past, Memory)
    queries, gates, new = _project(config, attention, layer, x, given.rotation)
    seen = given.lent if new is None else _kept(attention, new, given.past, given.lengths, tentative)
    assert seen is not None
    attended = _look_up(config, attention, layer, queries, seen, given, tentative)
    return _output(layer, attended if gates is None else attended * jax.nn.sigmoid(gates)), new and seen


def _attend_to_latents(
    config: Config,
    attention: Attention,
    latent: Latent,
    layer: Layer,
    x: Float[Array, "batch time width"],
    given: LayerInputs,
    tentative: bool,
) -> tuple[Float[Array, "batch time width"], KeysValues]:
    assert not isinstance(given.past, Memory)
    queries, new = latent_attention.project(config, attention, latent, layer, x, given.rotation)
    seen = _kept(attention, new, given.past, given.lengths, tentative)
    look_up = functools.partial(_look_up, config, attention, layer, given=given, tentative=tentative)
    if given.past is None:
        attended = look_up(queries, latent_attention.expanded(attention, latent, layer, seen))
    else:
        found = look_up(latent_attention.queries_for_latents(latent, layer, queries), seen)
        attended = latent_attention.values_of(latent, layer, found)
    return _output(layer, attended), seen


def _look_up(
    config: Config,
    attention: Attention,
    layer: Layer,
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    given: LayerInputs,
    tentative: bool,
) -> Float[Array, "batch kv_heads group time value_width"]:
    """What the queries find in the tokens of this pass, the layer's cache and the prefixes before it."""
    past, sinks = given.past, layer["sinks"]["weight"] if attention.sinks else None
    if not isinstance(past, KeysValues):
        return attend_causally(queries, seen, attention, config.score_cap, sinks)
    small = sum(weight.nbytes for weight in jax.tree.leaves(layer)) // 8
    rest = given.lengths, attention, config.score_cap, small, given.shared
    if tentative:
        held, waiting = (past, seen) if is_ring(attention, past) else (seen, None)
        return attend_from(queries, held, waiting, *rest, given.depths, sinks)
    return attend_from(queries[..., :1, :], seen, None, *rest, None, sinks).repeat(queries.shape[3], axis=3)


def _output(
    layer: Layer, attended: Float[Array, "batch kv_heads group time value_width"]
) -> Float[Array, "batch time width"]:
    by_token = whole_heads(hint("heads", attended)).transpose(0, 3, 1, 2, 4)
    return linear(layer["out"], by_token.reshape(*by_token.shape[:2], -1))


def _kept(
    attention: Attention,
    new: KeysValues,
    past: KeysValues | None,
    position: Int[Array, "batch"],
    tentative: bool,
) -> KeysValues:
    if past is None:
        return with_finite_values(new) if tentative else new
    if not tentative:
        seen = written(past, jax.tree.map(lambda heads: heads[:, :, :1], new), position)
    elif is_ring(attention, past):
        return with_finite_values(new)
    else:
        slots = position[:, None] + jnp.arange(new.slots, dtype=jnp.int32)[None]
        seen = written_at(past, with_finite_values(new), slots)
    return jax.tree.map(functools.partial(hint, "heads"), seen)


def _project(
    config: Config,
    attention: Attention,
    layer: Layer,
    x: Float[Array, "batch time width"],
    rotation: Rotation | None,
) -> tuple[Float[Array, "batch kv_heads group time head_width"], Array | None, KeysValues | None]:
    """Queries, their gates, and the keys and values, unless those are another layer's."""

    def normed(name: str, heads: Array) -> Array:
        if config.head_norms != "all":
            return norm(config, layer.get(name), heads)
        by_token = jnp.moveaxis(heads, 3, 1)
        together = norm(config, layer[name], by_token.reshape(*x.shape[:2], -1))
        return jnp.moveaxis(together.reshape(by_token.shape), 1, 3)

    dtype, group = operand_dtype(layer["qkv"]), attention.heads // attention.kv_heads
    qkv = linear(layer["qkv"], x).reshape(*x.shape[:2], attention.kv_heads, -1, attention.head_width)
    queries, rest = jnp.split(
        hint("heads", whole_heads(qkv.transpose(0, 2, 3, 1, 4))), [group * (1 + config.gated_attention)], 2
    )
    queries, gates = (queries[:, :, ::2], queries[:, :, 1::2]) if config.gated_attention else (queries, None)
    queries = rotate(normed("query_norm", queries), rotation, attention.rope)
    if rotation is not None and rotation.query_gain is not None:
        queries *= rotation.query_gain[:, None, None, :, None]
    queries = hint("heads", queries.astype(dtype))
    if attention.source is not None:
        return queries, gates, None
    keys = rotate(normed("key_norm", rest[:, :, :1]), rotation, attention.rope)[:, :, 0]
    values = unit(config, rest[:, :, -1]) if config.value_norm else rest[:, :, -1]
    return queries, gates, KeysValues(keys.astype(dtype), values.astype(dtype))
