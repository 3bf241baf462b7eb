"""One transformer decoder for every family. `Config` says where they differ.

Products take their operands in the weights' dtype. Everything between them (the residual stream, norms,
rotations, softmax and logits) is float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jfsm._errors import Error
from jfsm.models.config import Attention, Config
from jfsm.models.layers.attention import capped
from jfsm.models.layers.cache import (
    Cache,
    Extended,
    KeysValues,
    committed,
    from_prompts,
    is_ring,
    resized,
    room,
    slots_for,
)
from jfsm.models.layers.layer import apply_layer, norm, rotations
from jfsm.models.layers.products import GPU_ROWS, is_slow_on_gpu, linear
from jfsm.models.sharding import hint, keeps_shards
from jfsm.models.weights import Part, Weights, operand_dtype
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

    def new_cache(self, batch_size: int, max_len: int) -> Cache:
        """One that has read nothing."""
        return _new_cache(self._config, self._weights.get_value(), batch_size, max_len)

    def extend(
        self, tokens: Int[Array, "batch time"], cache: Cache
    ) -> tuple[Float[Array, "batch time width"], Extended]:
        """The features after each of several more tokens in each row. They are NaN past the cache's end."""
        tokens = jnp.asarray(tokens)
        if tokens.shape[:-1] != cache.position.shape:
            raise Error(f"extend takes tokens of shape [{len(cache.position)}, time], not {tokens.shape}.")
        return _extend(self._config, self._weights.get_value(), tokens, cache)

    def commit(self, extended: Extended, counts: Int[Array, "batch"]) -> Cache:
        """The cache with the first `counts` of the tokens that `extend` gave each row."""
        return _commit(extended, counts)

    def put(self, cache: Cache, rows: Int[Array, "rows"], source: Cache) -> Cache:
        """The cache with these rows replaced by those of `source`, whose `max_len` may be another."""
        return _put(cache, rows, source)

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
        from_prompts(seen, lengths, slots_for(attention, max_len))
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
    x = jnp.where((positions < room(config, cache))[:, :, None], x, jnp.nan)

    def run(x: Float[Array, "batch copies width"]) -> tuple[Float[Array, "batch vocab"], Cache]:
        layers = []
        for layer, attention, past in zip(weights["layers"], config.attention, cache.layers, strict=True):
            x, seen = apply_layer(config, attention, layer, x, rotation[attention], past, cache.position)
            layers.append(seen)
        return _logits(config, weights, x)[:, 0], Cache(layers, cache.position + 1)

    def repeated(x: Float[Array, "1 1 width"]) -> tuple[Float[Array, "1 vocab"], Cache]:
        """Copies made once here save five kernels in each layer, beside copies made for each product."""
        return run(lax.optimization_barrier(x.repeat(GPU_ROWS, axis=1)))

    if is_slow_on_gpu(len(x), operand_dtype(weights["embedding"])):
        return lax.platform_dependent(x, cuda=repeated, default=run)
    return run(x)


@functools.partial(jax.jit, static_argnames=("config", "batch_size", "max_len"))
@keeps_shards
def _new_cache(config: Config, weights: Weights, batch_size: int, max_len: int) -> Cache:
    def empty(attention: Attention) -> KeysValues:
        shape = (batch_size, config.kv_heads, slots_for(attention, max_len), config.head_width)
        zeros = hint("heads", jnp.zeros(shape, operand_dtype(weights["layers"][0]["qkv"])))
        return KeysValues(zeros, zeros)

    return Cache([empty(attention) for attention in config.attention], jnp.zeros(batch_size, jnp.int32))


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def _extend(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], cache: Cache
) -> tuple[Float[Array, "batch time width"], Extended]:
    positions = cache.position[:, None] + jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    rotation = rotations(config, positions)
    x = _embed(config, weights, tokens, positions)
    layers, waiting = [], []
    for layer, attention, past in zip(weights["layers"], config.attention, cache.layers, strict=True):
        x, seen = apply_layer(config, attention, layer, x, rotation[attention], past, cache.position, True)
        layers.append(past if is_ring(attention, past) else seen)
        waiting.append(seen if is_ring(attention, past) else None)
    x = jnp.where((positions < room(config, cache))[:, :, None], x, jnp.nan)
    return x, Extended(Cache(layers, cache.position), waiting)


@jax.jit
@keeps_shards
def _commit(extended: Extended, counts: Int[Array, "batch"]) -> Cache:
    layers, position = committed(extended, counts.astype(jnp.int32))
    return Cache(jax.tree.map(functools.partial(hint, "heads"), layers), position)


@jax.jit
@keeps_shards
def _put(cache: Cache, rows: Int[Array, "rows"], source: Cache) -> Cache:
    fitted = [resized(new, old.slots) for old, new in zip(cache.layers, source.layers, strict=True)]
    layers = jax.tree.map(lambda old, new: hint("heads", old.at[rows].set(new)), cache.layers, fitted)
    return Cache(layers, cache.position.at[rows].set(source.position))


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
    x = _rows(weights["embedding"], tokens, "clip")
    if config.learned_positions:
        x += _rows(weights["positions"], positions, "fill")
    return hint("stream", x) * config.embedding_scale


def _rows(part: Part, ids: Int[Array, "batch time"], mode: str) -> Float[Array, "batch time width"]:
    rows = {name: jnp.take(array, ids, axis=0, mode=mode).astype(jnp.float32) for name, array in part.items()}
    return rows["weight"] * rows["scale"][:, :, None] if "scale" in rows else rows["weight"]


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def _logits(
    config: Config, weights: Weights, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time vocab"]:
    head = weights["embedding" if config.tied_head else "head"]
    logits = linear(head, norm(config, weights["norm"], hint("stream", x)))
    return capped(hint("logits", hint("outputs", logits)), config.logit_cap)
