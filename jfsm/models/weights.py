"""Which weights a decoder has, and how they are laid out.

Every matrix is `[out, in]`, so a tied head is the embedding as it stands. Experts are stacked on a first
axis. Products that share an input are fused into one matrix:

- `qkv` holds, for each key-value head in turn, its query heads, its key and its value.
- `up`, in a gated MLP, alternates between a gate's row and the row that it gates.
- `recurrence_in` holds, for each key head in turn, its query and key, and its values with their gates.
  In Mamba-2 it holds, for each group in turn, its gates, values, key, query and time steps.

A quantized matrix is int8, and has a `scale` for each row, in the model's dtype.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jfsm.models.config import (
    Attention,
    Block,
    Config,
    Experts,
    Latent,
    Recurrence,
    ShortConvolution,
    StateSpace,
)
from jfsm.models.fusion import Fusion
from jfsm.models.sharding import weight_sharding

Part = dict[str, Any]  # "weight", and "bias", "scale" and "lora" if it has them.
Layer = dict[str, Part]
Weights = dict[str, Any]  # Parts by name, and under "layers" a list of Layer.


@dataclasses.dataclass(frozen=True)
class PartLayout:
    """The shape of one part, and how it is stored."""

    outputs: Fusion
    inputs: int | None = None  # A vector has none.
    bias: bool = False
    exact: bool = False  # It is never quantized.
    experts: int | None = None
    float32: bool = False  # Whatever the model's dtype.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(filter(None, (self.experts, sum(self.outputs.sections), self.inputs)))

    @property
    def of_bias(self) -> "PartLayout":
        return PartLayout(self.outputs, experts=self.experts)


def is_part(node: Any) -> bool:
    return isinstance(node, dict) and "weight" in node


def operand_dtype(part: Part) -> np.dtype:
    """That in which a product takes its operands."""
    return part["scale" if "scale" in part else "weight"].dtype


def layouts(config: Config) -> Weights:
    """The tree of weights, with a `PartLayout` for each part."""
    for_tokens = _plain(config.vocab_size, config.width, exact=config.exact_embedding)
    tree = {
        "embedding": for_tokens,
        "layers": [_layer(config, block) for block in config.layers],
        "norm": _norm(config),
    }
    if config.learned_positions:
        tree["positions"] = _plain(config.position_offset + config.context_length, config.width, exact=True)
    if config.layer_input_width:
        for_layers = len(config.layers) * config.layer_input_width
        tree["layer_embedding"] = _plain(config.vocab_size, for_layers)
        tree["layer_projection"] = _plain(for_layers, config.width)
        tree["layer_projection_norm"] = _plain(config.layer_input_width)
    if not config.tied_head:
        tree["head"] = for_tokens
    return tree


def _plain(outputs: int, inputs: int | None = None, **options: Any) -> PartLayout:
    return PartLayout(Fusion((outputs,)), inputs, **options)


def _norm(config: Config) -> PartLayout:
    return _plain(config.width, bias=config.norm == "layer")


def _layer(config: Config, block: Block) -> dict[str, PartLayout]:
    layer = _mixer(config, block)
    if block.mlp_width:
        layer["up"] = PartLayout(_hidden(config, block.mlp_width), config.width, config.mlp_bias)
        layer["down"] = _plain(config.width, block.mlp_width, bias=config.mlp_bias)
    if block.experts:
        layer |= _experts(config, block.experts)
    if config.input_norms and block.mixer:
        layer["attention_norm"] = _norm(config)
    if config.input_norms and (block.mlp_width or block.experts):
        layer["mlp_norm"] = _norm(config)
    if config.output_norms:
        layer["attention_output_norm"] = layer["mlp_output_norm"] = _norm(config)
    if config.layer_input_width:
        layer["input_gate"] = _plain(config.layer_input_width, config.width)
        layer["input_out"] = _plain(config.width, config.layer_input_width)
        layer["input_output_norm"] = _norm(config)
    if config.layer_scalars:
        layer["scalar"] = _plain(1)
    return layer


def _mixer(config: Config, block: Block) -> dict[str, PartLayout]:
    match mixer := block.mixer:
        case Attention():
            return _latent(config, mixer, mixer.latent) if mixer.latent else _attention(config, mixer)
        case Recurrence():
            return _recurrence(config, mixer)
        case StateSpace():
            return _state_space(config, mixer)
        case ShortConvolution():
            return _short_convolution(config, mixer)
    return {}


def _hidden(config: Config, width: int) -> Fusion:
    return Fusion((width, width), width) if config.gated_mlp else Fusion((width,))


def _attention(config: Config, attention: Attention) -> dict[str, PartLayout]:
    queries, keys = attention.heads * attention.head_width, attention.kv_heads * attention.head_width
    own = 0 if attention.source is not None else 1 if attention.values_are_keys else 2
    fusion = Fusion((queries * (1 + config.gated_attention), *[keys] * own), attention.kv_heads)
    parts = {
        "qkv": PartLayout(
            Fusion((sum(fusion.sections),)) if config.qkv_by_head else fusion, config.width, config.qkv_bias
        ),
        "out": _plain(config.width, queries, bias=config.out_bias),
    }
    if config.head_norms:
        parts["query_norm"] = _plain(queries if config.head_norms == "all" else attention.head_width)
    if config.head_norms and own:
        parts["key_norm"] = _plain(keys if config.head_norms == "all" else attention.head_width)
    if attention.sinks:
        parts["sinks"] = _plain(attention.heads)
    return parts


def _latent(config: Config, attention: Attention, latent: Latent) -> dict[str, PartLayout]:
    queries, values = attention.heads * attention.head_width, attention.heads * latent.value_width
    parts = {
        "latent_down": _plain(latent.width + latent.rope_width, config.width, bias=config.qkv_bias),
        "latent_norm": _plain(latent.width),
        "latent_up": _plain(queries - attention.heads * latent.rope_width + values, latent.width),
        "out": _plain(config.width, values, bias=config.out_bias),
    }
    if latent.query_rank is None:
        return parts | {"query": _plain(queries, config.width)}
    parts["query_down"] = _plain(latent.query_rank, config.width, bias=config.qkv_bias)
    parts["query_down_norm"] = _plain(latent.query_rank)
    parts["query_up"] = _plain(queries, latent.query_rank)
    if indexer := latent.indexer:
        parts["index_query"] = _plain(indexer.heads * indexer.head_width, latent.query_rank)
        parts["index_key"] = _plain(indexer.head_width, config.width)
        parts["index_key_norm"] = _plain(indexer.head_width, bias=True)
        parts["index_heads"] = _plain(indexer.heads, config.width)
    return parts


def _recurrence(config: Config, recurrence: Recurrence) -> dict[str, PartLayout]:
    heads, groups = recurrence.value_heads, recurrence.key_heads
    keys, values = groups * recurrence.key_width, heads * recurrence.value_width
    sections: tuple[int, ...] = keys, keys, values, values, heads, heads
    if recurrence.stored_by_head:
        sections = sum(sections[:4]), sum(sections[4:])
    return {
        "recurrence_in": PartLayout(Fusion(sections, groups), config.width),
        "convolution": PartLayout(Fusion((keys, keys, values), groups), recurrence.taps, exact=True),
        "log_rate": _plain(heads),
        "interval": _plain(heads),
        "recurrence_norm": _plain(recurrence.value_width),
        "recurrence_out": _plain(config.width, values),
    }


def _state_space(config: Config, mamba: StateSpace) -> dict[str, PartLayout]:
    keys, values = mamba.key_heads * mamba.key_width, mamba.value_heads * mamba.value_width
    inputs = Fusion((values, values, keys, keys, mamba.value_heads), mamba.key_heads)
    convolved = Fusion((values, keys, keys), mamba.key_heads)
    return {
        "recurrence_in": PartLayout(inputs, config.width),
        "convolution": PartLayout(convolved, mamba.taps, mamba.convolution_bias, exact=True),
        **dict.fromkeys(["log_rate", "interval", "skip"], _plain(mamba.value_heads)),
        "recurrence_norm": _plain(values),
        "recurrence_out": _plain(config.width, values),
    }


def _short_convolution(config: Config, convolution: ShortConvolution) -> dict[str, PartLayout]:
    return {
        "recurrence_in": PartLayout(Fusion((config.width,) * 3, config.width), config.width),
        "convolution": _plain(config.width, convolution.taps, exact=True),
        "recurrence_out": _plain(config.width, config.width),
    }


def _experts(config: Config, experts: Experts) -> dict[str, PartLayout]:
    width, bias = experts.latent_width or config.width, experts.biased
    # gpt-oss's checkpoints already alternate between a gate and what it gates.
    hidden = Fusion((2 * experts.width,)) if experts.clamp else _hidden(config, experts.width)
    parts = {
        # These routers were trained in float32. Their choices rest on differences that 16 bits would lose.
        "router": _plain(experts.count, config.width, bias=bias, exact=True, float32=bool(experts.routing)),
        "experts_up": PartLayout(hidden, width, bias, experts=experts.count),
        "experts_down": _plain(width, experts.width, bias=bias, experts=experts.count),
    }
    if experts.routing and experts.routing.sigmoid:
        parts["choice_bias"] = _plain(experts.count, float32=True)
    if experts.latent_width:
        parts["to_experts"], parts["from_experts"] = _plain(width, config.width), _plain(config.width, width)
    if experts.gates_mlp:
        parts["mlp_gate"] = _plain(1, config.width, exact=True)
    if experts.own_norms:
        norms = ("router_norm", "experts_norm", "experts_output_norm", "dense_output_norm")
        parts |= dict.fromkeys(norms, _norm(config)) | {"experts_scalar": _plain(experts.count)}
    return parts


def weight_shapes(
    config: Config, dtype: DTypeLike, mesh: Mesh | None = None, quantized: bool = False
) -> Weights:
    """The tree of weights, with a `jax.ShapeDtypeStruct` for each. On a mesh, they have shardings."""

    def part(layout: PartLayout) -> Part:
        likes = {"weight": jax.ShapeDtypeStruct(layout.shape, jnp.float32 if layout.float32 else dtype)}
        if layout.bias:
            likes["bias"] = jax.ShapeDtypeStruct(layout.of_bias.shape, dtype)
        if quantized and layout.inputs and not layout.exact:
            likes["weight"] = jax.ShapeDtypeStruct(layout.shape, jnp.int8)
            likes["scale"] = jax.ShapeDtypeStruct(layout.shape[:-1], dtype)
        return likes

    shapes = jax.tree.map(part, layouts(config))
    if mesh is None:
        return shapes
    return jax.tree.map_with_path(
        lambda path, like: like.update(sharding=weight_sharding(mesh, path, like.shape)), shapes
    )


def random_weights(
    config: Config, key: jax.Array, dtype: DTypeLike, mesh: Mesh | None = None, quantized: bool = False
) -> Weights:
    """Weights that keep activations and logits near unit size, each made on the device in `dtype`."""
    leaves, tree = jax.tree.flatten_with_path(weight_shapes(config, dtype, mesh, quantized))
    constants = {"weight": 1 - config.norm_offset, "bias": 0, "scale": (3 / config.width) ** 0.5 / 127}

    def make(index: int, path: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
        if like.ndim == 1 or path[-1].key != "weight":
            return jnp.full(like.shape, constants[path[-1].key], like.dtype, device=like.sharding)
        program = jax.jit(_random_matrix, static_argnums=(2, 3), out_shardings=like.sharding)
        return program(key, index, like.shape, like.dtype)

    return jax.tree.unflatten(tree, [make(index, *leaf) for index, leaf in enumerate(leaves)])


def _random_matrix(key: jax.Array, index: int, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    bound = 127 if dtype == jnp.int8 else (3 / shape[-1]) ** 0.5
    return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -bound, bound).astype(dtype)
