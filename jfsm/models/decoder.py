"""One transformer decoder for every family. `Config` says where they differ.

Products take their operands in the weights' dtype. Everything between them (the residual stream, norms,
rotations, softmax and logits) is float32.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm._errors import Error
from jfsm.models.config import ACTIVATIONS, Config
from jfsm.models.products import contract, linear
from jfsm.models.weights import Layer, Part, Weights
from jfsm.tokens import Vocabulary


class KeysValues(NamedTuple):
    keys: Float[Array, "batch kv_heads slots head_width"]
    values: Float[Array, "batch kv_heads slots head_width"]


class Cache(NamedTuple):
    # Arrays of its own for each layer: XLA copies a slice of a stacked one before a product reads it.
    layers: list[KeysValues]
    real: Bool[Array, "batch slots"]  # False on the prompt's padding.
    position: Int[Array, "batch"]  # The next token's position in its row, which leaves padding out.
    slot: Int[Array, ""]  # Where the next token goes, in every row.


class Rotation(NamedTuple):
    cos: Float[Array, "batch time half_head"]
    sin: Float[Array, "batch time half_head"]


class Decoder(nnx.Module):
    """A language model as a pytree whose leaves are its weights. It follows the `Model` protocol."""

    def __init__(self, config: Config, weights: Weights, vocabulary: Vocabulary) -> None:
        self._config = config
        self.vocabulary = vocabulary
        # Equal vocabularies may encode prompts differently, and jit must not swap one for the other.
        self._encoder_digest = vocabulary._encoder_digest
        # One variable for all: every jitted call flattens the model, and NNX does so in Python, per node.
        self._weights = nnx.Param(weights)

    @property
    def tokenizer(self) -> Any:
        return self.vocabulary._tokenizer

    @property
    def context_length(self) -> int:
        return self._config.context_length

    @property
    def _embeddings(self) -> int:
        return self._config.vocab_size

    def forward(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> Float[Array, "batch time vocab"]:
        """The logits after each token. `mask` is false on padding, which may be on either side."""
        return self._head(self._features(tokens, mask))

    def _features(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> Float[Array, "batch time width"]:
        return _features(self._config, self._weights.get_value(), *_checked(tokens, mask))

    def _head(self, features: Float[Array, "batch time width"]) -> Float[Array, "batch time vocab"]:
        return _logits(self._config, self._weights.get_value(), features)

    def prefill(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"], max_len: int
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        """The logits after left-padded prompts, and a cache of `max_len` slots, the prompts' included."""
        tokens, mask = _checked(tokens, mask)
        if max_len < tokens.shape[1]:
            raise Error(f"max_len={max_len} must include the prompt's width, {tokens.shape[1]}.")
        return _prefill(self._config, self._weights.get_value(), tokens, mask, max_len)

    def step(self, token: Int[Array, "batch"], cache: Cache) -> tuple[Float[Array, "batch vocab"], Cache]:
        """The logits after one more token in each row. They are NaN if the cache was already full."""
        token = jnp.asarray(token)
        if token.shape != cache.position.shape:
            raise Error(f"step takes one token per row, of shape {cache.position.shape}, not {token.shape}.")
        return _step(self._config, self._weights.get_value(), token, cache)

    def __repr__(self) -> str:
        config, leaves = self._config, jax.tree.leaves(self)
        size = sum(getattr(leaf, "size", 0) for leaf in leaves)
        dtypes = "/".join(sorted({str(leaf.dtype) for leaf in leaves if hasattr(leaf, "dtype")}))
        return (
            f"Decoder({config.family}, {config.layers} layers, {size:,} {dtypes} weights, "
            f"{config.vocab_size:,} tokens, context {config.context_length:,})"
        )

    __str__ = __repr__


def _checked(tokens: Any, mask: Any) -> tuple[Int[Array, "batch time"], Bool[Array, "batch time"]]:
    tokens, mask = jnp.asarray(tokens), jnp.asarray(mask, bool)
    if tokens.ndim != 2 or tokens.shape != mask.shape or not tokens.size:
        raise Error(
            f"tokens and mask must share one shape [batch, time] that is not empty, "
            f"but have {tokens.shape} and {mask.shape}."
        )
    return tokens, mask


@functools.partial(jax.jit, static_argnames="config")
def _features(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
) -> Float[Array, "batch time width"]:
    return _read(config, weights, tokens, mask)[0]


@functools.partial(jax.jit, static_argnames=("config", "max_len"))
def _prefill(
    config: Config,
    weights: Weights,
    tokens: Int[Array, "batch time"],
    mask: Bool[Array, "batch time"],
    max_len: int,
) -> tuple[Float[Array, "batch vocab"], Cache]:
    x, layers = _read(config, weights, tokens, mask)
    spare = (0, max_len - tokens.shape[1])
    cache = Cache(
        layers=jax.tree.map(lambda filled: jnp.pad(filled, ((0, 0), (0, 0), spare, (0, 0))), layers),
        real=jnp.pad(mask, ((0, 0), spare), constant_values=True),
        position=mask.sum(1, dtype=jnp.int32),
        slot=jnp.int32(tokens.shape[1]),
    )
    return _logits(config, weights, x[:, -1:])[:, 0], cache


@functools.partial(jax.jit, static_argnames="config")
def _step(
    config: Config, weights: Weights, token: Int[Array, "batch"], cache: Cache
) -> tuple[Float[Array, "batch vocab"], Cache]:
    slots = cache.real.shape[1]
    visible = (cache.real & (jnp.arange(slots) <= cache.slot)[None])[:, None]
    x, rotation = _embed(config, weights, token[:, None], cache.position[:, None])
    x = jnp.where(cache.slot < slots, x, jnp.nan)
    layers = []
    for layer, scale, past in zip(weights["layers"], config.attention_scales, cache.layers, strict=True):
        x, seen = _layer(config, layer, scale, x, rotation, visible, past, cache.slot)
        layers.append(seen)
    return _logits(config, weights, x)[:, 0], Cache(layers, cache.real, cache.position + 1, cache.slot + 1)


def _read(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
) -> tuple[Float[Array, "batch time width"], list[KeysValues]]:
    """Runs whole rows through the layers."""
    visible = mask[:, None, :] & jnp.tri(tokens.shape[1], dtype=bool)[None]
    x, rotation = _embed(config, weights, tokens, jnp.maximum(jnp.cumsum(mask, 1) - 1, 0))
    layers = []
    for layer, scale in zip(weights["layers"], config.attention_scales, strict=True):
        x, seen = _layer(config, layer, scale, x, rotation, visible)
        layers.append(seen)
    return x, layers


def _embed(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], positions: Int[Array, "batch time"]
) -> tuple[Float[Array, "batch time width"], Rotation | None]:
    # Padding may hold any id, so ids are clipped. A position that was never learned gives NaN.
    x = jnp.take(weights["embedding"]["weight"], tokens, axis=0, mode="clip").astype(jnp.float32)
    if config.rope_frequencies is None:
        learned = jnp.take(weights["positions"]["weight"], positions, axis=0, mode="fill")
        return x + learned.astype(jnp.float32), None
    frequencies = np.array(config.rope_frequencies, np.float32)
    angles = positions[:, :, None].astype(jnp.float32) * frequencies[None, None]
    return x, Rotation(jnp.cos(angles), jnp.sin(angles))


@functools.partial(jax.jit, static_argnames=("config", "scale"))  # So that all layers share one trace.
def _layer(
    config: Config,
    layer: Layer,
    scale: float,
    x: Float[Array, "batch time width"],
    rotation: Rotation | None,
    visible: Bool[Array, "batch time slots"],
    past: KeysValues | None = None,
    slot: Int[Array, ""] | int = 0,
) -> tuple[Float[Array, "batch time width"], KeysValues]:
    batch, time, _ = x.shape
    dtype = layer["qkv"]["weight"].dtype

    qkv = linear(layer["qkv"], _norm(config, layer["attention_norm"], x))
    qkv = qkv.reshape(batch, time, config.kv_heads, -1, config.head_width).transpose(0, 2, 3, 1, 4)
    queries = _rotate(qkv[:, :, :-2], rotation).astype(dtype)
    seen = KeysValues(_rotate(qkv[:, :, -2:-1], rotation)[:, :, 0].astype(dtype), qkv[:, :, -1].astype(dtype))
    if past is not None:
        write = functools.partial(
            lax.dynamic_update_slice_in_dim, start_index=slot, axis=2, allow_negative_indices=False
        )
        seen = jax.tree.map(write, past, seen)
    attended = _attend(queries, seen, visible, scale).transpose(0, 3, 1, 2, 4)
    x += linear(layer["out"], attended.reshape(batch, time, -1))

    hidden = linear(layer["up"], _norm(config, layer["mlp_norm"], x))
    activate = ACTIVATIONS[config.activation]
    if config.gated_mlp:
        pairs = hidden.reshape(batch, time, -1, 2)
        hidden = activate(pairs[..., 0]) * pairs[..., 1]
    else:
        hidden = activate(hidden)
    return x + linear(layer["down"], hidden), seen


def _rotate(
    x: Float[Array, "batch kv_heads group time head_width"], rotation: Rotation | None
) -> Float[Array, "batch kv_heads group time head_width"]:
    if rotation is None:
        return x
    cos, sin = (table[:, None, None] for table in rotation)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _attend(
    queries: Float[Array, "batch kv_heads group time head_width"],
    seen: KeysValues,
    visible: Bool[Array, "batch time slots"],
    scale: float,
) -> Float[Array, "batch kv_heads group time head_width"]:
    """The query heads that share keys and values are rows of one product, so nothing is repeated."""
    scores = contract("bkgth,bksh->bkgts", queries, seen.keys) * scale
    # A finite floor, because padding may see nothing, and a row of -inf would give NaN.
    scores = jnp.where(visible[:, None, None], scores, jnp.finfo(jnp.float32).min)
    shares = jax.nn.softmax(scores, axis=-1).astype(seen.values.dtype)
    return contract("bkgts,bksh->bkgth", shares, seen.values)


def _norm(
    config: Config, part: Part, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time width"]:
    if config.norm == "layer":
        x -= x.mean(-1, keepdims=True)
    x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_epsilon)
    x *= part["weight"][None, None].astype(jnp.float32)
    return x + part["bias"][None, None].astype(jnp.float32) if "bias" in part else x


@functools.partial(jax.jit, static_argnames="config")
def _logits(
    config: Config, weights: Weights, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time vocab"]:
    return linear(weights["embedding" if config.tied_head else "head"], _norm(config, weights["norm"], x))
