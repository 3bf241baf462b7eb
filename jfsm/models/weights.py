"""Which weights a decoder has, and how they are laid out.

Every matrix is `[out, in]`, so a tied head is the embedding as it stands. Experts are stacked on a first
axis. Products that share an input are fused into one matrix:

- `qkv` holds, for each key-value head in turn, its query heads, its key and its value.
- `up`, in a gated MLP, alternates between a gate's row and the row that it gates.
- `recurrence_in` holds, for each key head in turn, its query and key, and its values with their gates.

A quantized matrix is int8, and has a `scale` for each row, in the model's dtype.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jfsm.models.config import Attention, Block, Config, Experts, Recurrence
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

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(filter(None, (self.experts, sum(self.outputs.sections), self.inputs)))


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
        tree["positions"] = _plain(config.context_length, config.width, exact=True)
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
    mixer = block.mixer
    layer = _attention(config, mixer) if isinstance(mixer, Attention) else _recurrence(config, mixer)
    if block.mlp_width:
        layer["up"] = PartLayout(_hidden(config, block.mlp_width), config.width, config.mlp_bias)
        layer["down"] = _plain(config.width, block.mlp_width, bias=config.mlp_bias)
    if block.experts:
        layer |= _experts(config, block.experts)
    if config.input_norms:
        layer["attention_norm"] = layer["mlp_norm"] = _norm(config)
    if config.output_norms:
        layer["attention_output_norm"] = layer["mlp_output_norm"] = _norm(config)
    if config.layer_input_width:
        layer["input_gate"] = _plain(config.layer_input_width, config.width)
        layer["input_out"] = _plain(config.width, config.layer_input_width)
        layer["input_output_norm"] = _norm(config)
    if config.layer_scalars:
        layer["scalar"] = _plain(1)
    return layer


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
    return parts


def _recurrence(config: Config, recurrence: Recurrence) -> dict[str, PartLayout]:
    heads, groups = recurrence.value_heads, recurrence.key_heads
    keys, values = groups * recurrence.key_width, heads * recurrence.value_width
    return {
        "recurrence_in": PartLayout(Fusion((keys, keys, values, values, heads, heads), groups), config.width),
        "convolution": PartLayout(Fusion((keys, keys, values), groups), recurrence.taps, exact=True),
        "log_rate": _plain(heads),
        "interval": _plain(heads),
        "recurrence_norm": _plain(recurrence.value_width),
        "recurrence_out": _plain(config.width, values),
    }


def _experts(config: Config, experts: Experts) -> dict[str, PartLayout]:
    parts = {
        "router": _plain(experts.count, config.width, exact=True),
        "experts_up": PartLayout(_hidden(config, experts.width), config.width, experts=experts.count),
        "experts_down": _plain(config.width, experts.width, experts=experts.count),
    }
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
        likes = {"weight": jax.ShapeDtypeStruct(layout.shape, dtype)}
        if layout.bias:
            likes["bias"] = jax.ShapeDtypeStruct(layout.shape[:1], dtype)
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
        if like.ndim == 1 or path[-1].key == "scale":
            return jnp.full(like.shape, constants[path[-1].key], dtype, device=like.sharding)
        program = jax.jit(_random_matrix, static_argnums=(2, 3), out_shardings=like.sharding)
        return program(key, index, like.shape, like.dtype)

    return jax.tree.unflatten(tree, [make(index, *leaf) for index, leaf in enumerate(leaves)])


def _random_matrix(key: jax.Array, index: int, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    bound = 127 if dtype == jnp.int8 else (3 / shape[-1]) ** 0.5
    return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -bound, bound).astype(dtype)
