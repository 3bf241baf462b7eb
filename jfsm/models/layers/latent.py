"""DeepSeek's latent attention, which caches one short vector for each token in place of keys and values.

The matrix `latent_up` turns a token's latent into each head's key and value. A pass over whole rows does just
that. A pass over a cache would have to do it for every slot, so it multiplies the queries by the keys' half
of the matrix instead, attends to the latents themselves, and multiplies the result by the values' half.
"""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from jfsm.models.config import Attention, Config, Latent
from jfsm.models.layers.cache import KeysValues
from jfsm.models.layers.norms import norm
from jfsm.models.layers.products import adapted, contract, linear
from jfsm.models.layers.rotation import Rotation, rotate
from jfsm.models.sharding import hint, whole_heads
from jfsm.models.weights import Layer, operand_dtype

_NORM_EPSILON = 1e-6  # transformers gives the two inner norms this, whatever config.json says.


def project(
    config: Config,
    attention: Attention,
    latent: Latent,
    layer: Layer,
    x: Float[Array, "batch time width"],
    rotation: Rotation | None,
) -> tuple[Float[Array, "batch heads 1 time head_width"], KeysValues]:
    """The queries, and what is cached of these tokens."""
    config, dtype = dataclasses.replace(config, norm_epsilon=_NORM_EPSILON), operand_dtype(layer["latent_up"])
    if latent.query_rank:
        short = norm(config, layer["query_down_norm"], linear(layer["query_down"], x))
        queries = _by_head(linear(layer["query_up"], short), attention.heads)
    else:
        queries = _by_head(linear(layer["query"], x), attention.heads)
    still, turned = jnp.split(queries[:, :, None], [attention.head_width - latent.rope_width], -1)
    queries = jnp.concatenate([still, rotate(turned, rotation, attention.rope)], -1)
    latents, keys = jnp.split(linear(layer["latent_down"], x)[:, None], [latent.width], -1)
    keys = rotate(keys[:, :, None], rotation, attention.rope)[:, :, 0]
    new = KeysValues(keys.astype(dtype), norm(config, layer["latent_norm"], latents).astype(dtype))
    return hint("heads", queries.astype(dtype)), new


def expanded(attention: Attention, latent: Latent, layer: Layer, seen: KeysValues) -> KeysValues:
    """Each head's own keys and values."""
    both = _by_head(linear(layer["latent_up"], seen.values[:, 0]), attention.heads).astype(seen.keys.dtype)
    keys = jnp.concatenate([both[..., : -latent.value_width], seen.keys.repeat(attention.heads, 1)], -1)
    return KeysValues(keys, both[..., -latent.value_width :])


def queries_for_latents(
    latent: Latent, layer: Layer, queries: Float[Array, "batch heads 1 time head_width"]
) -> Float[Array, "batch 1 heads time latent_and_rope_width"]:
    """Their products with a latent and its turned part equal those of `queries` with its keys."""
    matrix = _matrix_by_head(layer, queries.shape[1])[:, : -latent.value_width]
    still, turned = jnp.split(queries[:, :, 0], [matrix.shape[1]], -1)
    absorbed = contract("bhtk,hkl->bhtl", still.astype(matrix.dtype), matrix).astype(queries.dtype)
    return hint("heads", _gathered(jnp.concatenate([absorbed, turned], -1))[:, None])


def values_of(
    latent: Latent, layer: Layer, found: Float[Array, "batch 1 heads time latent_width"]
) -> Float[Array, "batch heads 1 time value_width"]:
    """The mean of each head's values, given that of the latents."""
    matrix = _matrix_by_head(layer, found.shape[2])[:, -latent.value_width :]
    return contract("bhtl,hvl->bhtv", _gathered(found[:, 0]).astype(matrix.dtype), matrix)[:, :, None]


def _gathered(x: Float[Array, "batch heads time width"]) -> Float[Array, "batch heads time width"]:
    """On a mesh, the weights are split by heads, but the cache has only one and is split by rows."""
    return hint("stream", x)


def _by_head(x: Float[Array, "batch time features"], heads: int) -> Float[Array, "batch heads time own"]:
    return hint("heads", whole_heads(x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2)))


def _matrix_by_head(layer: Layer, heads: int) -> Float[Array, "heads key_and_value_width latent_width"]:
    part = layer["latent_up"]
    matrix = part["weight"]
    if "scale" in part:
        matrix = matrix.astype(jnp.float32) * part["scale"][:, None].astype(jnp.float32)
    if "lora" in part:  # 16 bits would round a small adapter away.
        matrix = matrix.astype(jnp.float32) + adapted(part["lora"], None).T
    return matrix.reshape(heads, -1, matrix.shape[1])
