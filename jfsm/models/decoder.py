"""One transformer decoder for every family. `Config` says where they differ.

Products take their operands in the weights' dtype. Everything between them (the residual stream, norms,
rotations, softmax and logits) is float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int, Shaped

from jfsm._errors import Error
from jfsm.models.config import Config
from jfsm.models.layers.attention import capped
from jfsm.models.layers.cache import Cache, KeysValues, from_prompts, has_room
from jfsm.models.layers.layer import apply_layer, norm, rotations
from jfsm.models.layers.products import linear
from jfsm.models.sharding import hint, keeps_shards
from jfsm.models.weights import Weights
from jfsm.tokens import Vocabulary, encoder_digest, tokenizer_of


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
        """The logits after one more token in each row. They are NaN in a row whose cache was full."""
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
    places = jnp.maximum(jnp.cumsum(mask, 1) - 1, 0)
    return _at(_read(config, weights, tokens, mask)[0], places)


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
    lengths = mask.sum(1, dtype=jnp.int32)
    layers = [
        from_prompts(seen, lengths, max_len, attention.window)
        for seen, attention in zip(layers, config.attention, strict=True)
    ]
    cache = Cache(jax.tree.map(functools.partial(hint, "heads"), layers), lengths)
    return _logits(config, weights, _at(x, jnp.maximum(lengths - 1, 0)[:, None]))[:, 0], cache


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def _step(
    config: Config, weights: Weights, token: Int[Array, "batch"], cache: Cache
) -> tuple[Float[Array, "batch vocab"], Cache]:
    positions = cache.position[:, None]
    rotation = rotations(config, positions)
    x = _embed(config, weights, token[:, None], positions)
    x = jnp.where(has_room(config, cache)[:, None, None], x, jnp.nan)
    layers = []
    for layer, attention, past in zip(weights["layers"], config.attention, cache.layers, strict=True):
        x, seen = apply_layer(config, attention, layer, x, rotation[attention], past, cache.position)
        layers.append(seen)
    return _logits(config, weights, x)[:, 0], Cache(layers, cache.position + 1)


@jax.jit
@keeps_shards
def _take(cache: Cache, rows: Int[Array, "rows"]) -> Cache:
    layers = jax.tree.map(lambda leaf: hint("heads", leaf[rows]), cache.layers)
    return Cache(layers, cache.position[rows])


def _read(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
) -> tuple[Float[Array, "batch time width"], list[KeysValues]]:
    """Runs whole rows through the layers, with their padding moved to the right."""
    tokens = _at(tokens, jnp.argsort(~mask, axis=1, stable=True))
    positions = jnp.minimum(jnp.arange(mask.shape[1])[None], jnp.maximum(mask.sum(1, keepdims=True) - 1, 0))
    rotation = rotations(config, positions)
    x = _embed(config, weights, tokens, positions)
    layers = []
    for layer, attention in zip(weights["layers"], config.attention, strict=True):
        x, seen = apply_layer(config, attention, layer, x, rotation[attention])
        layers.append(seen)
    return x, layers


def _at(
    rows: Shaped[Array, "batch time *rest"], places: Int[Array, "batch n"]
) -> Shaped[Array, "batch n *rest"]:
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(rows, places)


def _embed(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], positions: Int[Array, "batch time"]
) -> Float[Array, "batch time width"]:
    # Padding may hold any id, so ids are clipped. A position that was never learned gives NaN.
    x = jnp.take(weights["embedding"]["weight"], tokens, axis=0, mode="clip").astype(jnp.float32)
    if config.learned_positions:
        x += jnp.take(weights["positions"]["weight"], positions, axis=0, mode="fill").astype(jnp.float32)
    return hint("stream", x) * config.embedding_scale


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def _logits(
    config: Config, weights: Weights, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time vocab"]:
    head = weights["embedding" if config.tied_head else "head"]
    logits = linear(head, norm(config, weights["norm"], hint("stream", x)))
    return capped(hint("logits", hint("outputs", logits)), config.logit_cap)
