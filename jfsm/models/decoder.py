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
from jfsm.models.attention import KeysValues, attend, attend_to_filled, capped, written
from jfsm.models.config import ACTIVATIONS, Attention, Config
from jfsm.models.products import linear
from jfsm.models.sharding import hint, keeps_shards
from jfsm.models.weights import Layer, Part, Weights
from jfsm.tokens import Vocabulary, encoder_digest, tokenizer_of


class Cache(NamedTuple):
    # Arrays of its own for each layer: XLA copies a slice of a stacked one before a product reads it.
    layers: list[KeysValues]
    real: Bool[Array, "batch slots"]  # False on the prompt's padding.
    position: Int[Array, "batch"]  # The next token's position in its row, which leaves padding out.
    slot: Int[Array, ""]  # Where the next token goes, in every row.


class Rotation(NamedTuple):
    cos: Float[Array, "batch time half_head"]
    sin: Float[Array, "batch time half_head"]


class View(NamedTuple):
    """Where tokens stand and what they see. Layers of one kind share it."""

    rotation: Rotation | None
    visible: Bool[Array, "batch time slots"]


class Decoder(nnx.Module):
    """A language model as a pytree whose leaves are its weights. It follows the `Model` protocol."""

    def __init__(self, config: Config, weights: Weights, vocabulary: Vocabulary) -> None:
        self._config = config
        self.vocabulary = vocabulary
        # Equal vocabularies may encode prompts differently, and jit must not swap one for the other.
        self._encoder_digest = encoder_digest(vocabulary)
        # One variable for all: every jitted call flattens the model, and NNX does so in Python, per node.
        self._weights = nnx.Param(weights)

    @property
    def tokenizer(self) -> Any:
        return tokenizer_of(self.vocabulary)

    @property
    def context_length(self) -> int:
        return self._config.context_length

    @property
    def num_input_ids(self) -> int:
        return self._config.vocab_size

    def forward(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> Float[Array, "batch time vocab"]:
        """The logits after each token. `mask` is false on padding, which may be on either side."""
        return self.hidden_to_logits(self.forward_hidden(tokens, mask))

    def forward_hidden(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> Float[Array, "batch time width"]:
        return _features(self._config, self._weights.get_value(), *_checked(tokens, mask))

    def hidden_to_logits(
        self, features: Float[Array, "batch time width"]
    ) -> Float[Array, "batch time vocab"]:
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

    def take(self, cache: Cache, rows: Int[Array, "rows"]) -> Cache:
        """The cache of these rows."""
        return _take(cache, rows)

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
@keeps_shards
def _features(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
) -> Float[Array, "batch time width"]:
    return _read(config, weights, tokens, mask)[0]


@functools.partial(jax.jit, static_argnames=("config", "max_len"))
@keeps_shards
def _prefill(
    config: Config,
    weights: Weights,
    tokens: Int[Array, "batch time"],
    mask: Bool[Array, "batch time"],
    max_len: int,
) -> tuple[Float[Array, "batch vocab"], Cache]:
    x, layers = _read(config, weights, tokens, mask)
    spare = (0, max_len - tokens.shape[1])
    padding = ((0, 0), (0, 0), spare, (0, 0))
    cache = Cache(
        layers=jax.tree.map(lambda filled: hint("heads", jnp.pad(filled, padding)), layers),
        real=jnp.pad(mask, ((0, 0), spare), constant_values=True),
        position=mask.sum(1, dtype=jnp.int32),
        slot=jnp.int32(tokens.shape[1]),
    )
    return _logits(config, weights, x[:, -1:])[:, 0], cache


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def _step(
    config: Config, weights: Weights, token: Int[Array, "batch"], cache: Cache
) -> tuple[Float[Array, "batch vocab"], Cache]:
    slots = cache.real.shape[1]
    positions = cache.position[:, None]
    views = _views(config, positions, cache.real, (cache.slot - jnp.arange(slots))[None, None])
    x = jnp.where(cache.slot < slots, _embed(config, weights, token[:, None], positions), jnp.nan)
    layers = []
    for layer, attention, past in zip(weights["layers"], config.attention, cache.layers, strict=True):
        x, seen = _layer(config, layer, attention.scale, x, views[attention], past, cache.slot)
        layers.append(seen)
    return _logits(config, weights, x)[:, 0], Cache(layers, cache.real, cache.position + 1, cache.slot + 1)


@jax.jit
@keeps_shards
def _take(cache: Cache, rows: Int[Array, "rows"]) -> Cache:
    layers = jax.tree.map(lambda leaf: hint("heads", leaf[rows]), cache.layers)
    return Cache(layers, cache.real[rows], cache.position[rows], cache.slot)


def _read(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
) -> tuple[Float[Array, "batch time width"], list[KeysValues]]:
    """Runs whole rows through the layers."""
    positions, slots = jnp.maximum(jnp.cumsum(mask, 1) - 1, 0), jnp.arange(tokens.shape[1])
    views = _views(config, positions, mask, slots[None, :, None] - slots[None, None, :])
    x = _embed(config, weights, tokens, positions)
    layers = []
    for layer, attention in zip(weights["layers"], config.attention, strict=True):
        x, seen = _layer(config, layer, attention.scale, x, views[attention])
        layers.append(seen)
    return x, layers


def _embed(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], positions: Int[Array, "batch time"]
) -> Float[Array, "batch time width"]:
    # Padding may hold any id, so ids are clipped. A position that was never learned gives NaN.
    x = jnp.take(weights["embedding"]["weight"], tokens, axis=0, mode="clip").astype(jnp.float32)
    if config.learned_positions:
        x += jnp.take(weights["positions"]["weight"], positions, axis=0, mode="fill").astype(jnp.float32)
    return hint("stream", x) * config.embedding_scale


def _views(
    config: Config,
    positions: Int[Array, "batch time"],
    real: Bool[Array, "batch slots"],
    distance: Int[Array, "1 time slots"],  # How far back from each token each slot lies.
) -> dict[Attention, View]:
    def view(attention: Attention) -> View:
        visible = real[:, None] & (distance >= 0)
        if attention.window is not None:
            visible &= distance < attention.window
        if attention.rope_frequencies is None:
            return View(None, visible)
        frequencies = np.array(attention.rope_frequencies, np.float32)
        angles = positions[:, :, None].astype(jnp.float32) * frequencies[None, None]
        return View(Rotation(jnp.cos(angles), jnp.sin(angles)), visible)

    return {attention: view(attention) for attention in dict.fromkeys(config.attention)}


@functools.partial(jax.jit, static_argnames=("config", "scale"))  # So that all layers share one trace.
def _layer(
    config: Config,
    layer: Layer,
    scale: float,
    x: Float[Array, "batch time width"],
    view: View,
    past: KeysValues | None = None,
    slot: Int[Array, ""] | int = 0,
) -> tuple[Float[Array, "batch time width"], KeysValues]:
    batch, time, _ = x.shape
    x = hint("stream", x)
    dtype = layer["qkv"]["weight"].dtype

    qkv = linear(layer["qkv"], _norm(config, layer["attention_norm"], x))
    qkv = qkv.reshape(batch, time, config.kv_heads, -1, config.head_width).transpose(0, 2, 3, 1, 4)
    qkv = hint("heads", qkv)
    queries, keys, values = qkv[:, :, :-2], qkv[:, :, -2:-1], qkv[:, :, -1]
    if config.head_norms:
        queries, keys = _norm(config, layer["query_norm"], queries), _norm(config, layer["key_norm"], keys)
    queries, keys = (_rotate(heads, view.rotation).astype(dtype) for heads in (queries, keys))
    seen = KeysValues(keys[:, :, 0], values.astype(dtype))
    if past is None:
        attended = attend(queries, seen, view.visible, scale, config.score_cap)
    else:
        seen = jax.tree.map(lambda old, new: hint("heads", written(old, new, slot)), past, seen)
        small = sum(weight.nbytes for weight in jax.tree.leaves(layer)) // 8
        attended = attend_to_filled(
            queries, seen, view.visible, scale, config.score_cap, filled=slot + 1, negligible_bytes=small
        )
    update = linear(layer["out"], attended.transpose(0, 3, 1, 2, 4).reshape(batch, time, -1))
    x += _norm(config, layer["attention_output_norm"], update) if config.output_norms else update

    x = hint("stream", x)
    hidden = linear(layer["up"], _norm(config, layer["mlp_norm"], x))
    activate = ACTIVATIONS[config.activation]
    if config.gated_mlp:
        pairs = hidden.reshape(batch, time, -1, 2)
        hidden = activate(pairs[..., 0]) * pairs[..., 1]
    else:
        hidden = activate(hidden)
    update = linear(layer["down"], hidden)
    x += _norm(config, layer["mlp_output_norm"], update) if config.output_norms else update
    return x, seen


def _rotate(
    x: Float[Array, "batch kv_heads group time head_width"], rotation: Rotation | None
) -> Float[Array, "batch kv_heads group time head_width"]:
    if rotation is None:
        return x
    cos, sin = (table[:, None, None] for table in rotation)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _norm(config: Config, part: Part, x: Float[Array, "*leading width"]) -> Float[Array, "*leading width"]:
    if config.norm == "layer":
        x -= x.mean(-1, keepdims=True)
    x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_epsilon)
    x *= jnp.broadcast_to(part["weight"].astype(jnp.float32) + config.norm_offset, x.shape)
    return x + jnp.broadcast_to(part["bias"].astype(jnp.float32), x.shape) if "bias" in part else x


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def _logits(
    config: Config, weights: Weights, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time vocab"]:
    head = weights["embedding" if config.tied_head else "head"]
    logits = linear(head, _norm(config, weights["norm"], hint("stream", x)))
    return capped(hint("logits", hint("outputs", logits)), config.logit_cap)
