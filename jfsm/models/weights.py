"""Which weights a decoder has, and how they are laid out.

Every matrix is `[out, in]`, so a tied head is the embedding as it stands. Products that share an input
are fused into one matrix, in an order that keeps any even split of its rows usable on its own:

- `qkv` holds, for each key-value head in turn, its query heads, its key and its value.
- `up`, in a gated MLP, alternates between a gate's row and the row that it gates.

A quantized matrix is int8, and has a `scale` for each row, in the model's dtype.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jfsm.models.config import Config
from jfsm.models.sharding import weight_sharding

Part = dict[str, Any]  # "weight", and "bias" and "scale" if it has them.
Layer = dict[str, Part]
Weights = dict[str, Any]  # Parts by name, and under "layers" a list of Layer.


def operand_dtype(part: Part) -> np.dtype:
    """That in which a product takes its operands."""
    return part["scale" if "scale" in part else "weight"].dtype


def weight_shapes(
    config: Config, dtype: DTypeLike, mesh: Mesh | None = None, quantized: bool = False
) -> Weights:
    """The tree of weights, with a `jax.ShapeDtypeStruct` for each. On a mesh, they have shardings."""

    def part(*shape: int, bias: bool = False, exact: bool = False) -> Part:
        shapes = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
        likes = {name: jax.ShapeDtypeStruct(size, dtype) for name, size in shapes.items()}
        if quantized and not exact and len(shape) == 2:
            likes |= {
                "weight": jax.ShapeDtypeStruct(shape, jnp.int8),
                "scale": jax.ShapeDtypeStruct(shape[:1], dtype),
            }
        return likes

    width = config.width
    norm = part(width, bias=config.norm == "layer")
    qkv_width = (config.heads + 2 * config.kv_heads) * config.head_width
    layer = {
        "attention_norm": norm,
        "qkv": part(qkv_width, width, bias=config.qkv_bias),
        "out": part(width, config.heads * config.head_width, bias=config.out_bias),
        "mlp_norm": norm,
        "up": part(config.mlp_width * (2 if config.gated_mlp else 1), width, bias=config.mlp_bias),
        "down": part(width, config.mlp_width, bias=config.mlp_bias),
    }
    if config.head_norms:
        layer |= {"query_norm": part(config.head_width), "key_norm": part(config.head_width)}
    if config.output_norms:
        layer |= {"attention_output_norm": norm, "mlp_output_norm": norm}
    # A few of GPT-2's last features are huge, so 8 bits in its head would cost 50 times all the other error.
    for_tokens = part(config.vocab_size, width, exact=config.family == "gpt2")
    shapes = {"embedding": for_tokens, "layers": [layer] * config.layers, "norm": norm}
    if config.learned_positions:
        shapes["positions"] = part(config.context_length, width, exact=True)
    if not config.tied_head:
        shapes["head"] = for_tokens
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

    def make(index: int, path: tuple[Any, ...], like: jax.ShapeDtypeStruct) -> jax.Array:
        if like.ndim == 1:
            value = {"weight": 1 - config.norm_offset, "bias": 0, "scale": (3 / config.width) ** 0.5 / 127}[
                path[-1].key
            ]
            return jnp.full(like.shape, value, dtype, device=like.sharding)
        program = jax.jit(_random_matrix, static_argnums=(2, 3), out_shardings=like.sharding)
        return program(key, index, like.shape, like.dtype)

    return jax.tree.unflatten(tree, [make(index, *leaf) for index, leaf in enumerate(leaves)])


def _random_matrix(key: jax.Array, index: int, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    bound = 127 if dtype == jnp.int8 else (3 / shape[1]) ** 0.5
    return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -bound, bound).astype(dtype)
