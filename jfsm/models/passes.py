"""A decoder's passes over tokens, as functions of its config and weights.

Products take their operands in the weights' dtype. Everything between them (the residual stream, norms,
rotations, softmax and logits) is float32.
"""

import functools
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jfsm.models.config import Attention, Block, Config
from jfsm.models.kernels import flash
from jfsm.models.layers.attention import SharedKeys, capped, groups_of
from jfsm.models.layers.cache import (
    Cache,
    Extended,
    KeysValues,
    Prefix,
    committed,
    empty_cache,
    forked,
    from_prompts,
    is_ring,
    reordered,
    room,
    slots_for,
    with_hints,
    with_rows,
    with_tokens,
)
from jfsm.models.layers.layer import LayerInputs, apply_layer
from jfsm.models.layers.norms import norm
from jfsm.models.layers.products import GPU_ROWS, contract, is_slow_on_gpu, linear
from jfsm.models.layers.recurrence import Writes
from jfsm.models.layers.rotation import rotation_at
from jfsm.models.sharding import hint, keeps_shards, with_split_gradients
from jfsm.models.weights import Part, Weights, operand_dtype


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def features(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
) -> Float[Array, "batch time width"]:
    tokens, lengths = _padded_on_right(tokens, mask)
    x = _read(config, weights, jnp.pad(tokens, ((0, 0), (0, flash.padding(tokens.shape[1])))), lengths)[0]
    if (short := config.short_length) and tokens.shape[1] > short:  # as they were before the row outgrew it
        x = x.at[:, :short].set(_read(config, weights, tokens[:, :short], jnp.minimum(lengths, short))[0])
    return _at(x, jnp.maximum(jnp.cumsum(mask, 1) - 1, 0))


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def logits(
    config: Config, weights: Weights, x: Float[Array, "batch time width"]
) -> Float[Array, "batch time vocab"]:
    head = _part(weights, "embedding" if config.tied_head else "head")
    outputs = linear(head, norm(config, weights["norm"], hint("stream", x)))
    if config.logit_scale != 1:
        outputs *= config.logit_scale
    return capped(hint("logits", hint("outputs", outputs)), config.logit_cap)


@functools.partial(jax.jit, static_argnames=("config", "max_len"))
@keeps_shards
def prefill(
    config: Config,
    weights: Weights,
    tokens: Int[Array, "batch time"],
    mask: Bool[Array, "batch time"],
    max_len: int,
) -> tuple[Float[Array, "batch vocab"], Cache]:
    tokens, lengths = _padded_on_right(tokens, mask)
    x, cache = _read_into_cache(config, weights, tokens, lengths, max_len)
    return logits(config, weights, _at(x, jnp.maximum(lengths - 1, 0)[:, None]))[:, 0], cache


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def step(
    config: Config, weights: Weights, token: Int[Array, "batch"], cache: Cache, prefixes: Sequence[Prefix]
) -> tuple[Float[Array, "batch vocab"], Cache]:
    tokens, positions = token[:, None], cache.position[:, None]
    x = _embed(config, weights, tokens, positions)
    x = jnp.where((positions - cache.start[:, None] < room(config, cache))[:, :, None], x, jnp.nan)

    def run(x: Float[Array, "batch copies width"]) -> tuple[Float[Array, "batch vocab"], Cache]:
        x, layers = _through_layers(config, weights, x, tokens, positions, cache.position, cache, prefixes)
        after = Cache(layers, cache.position + 1, cache.start, with_tokens(cache, tokens))
        x, after = _reread(config, weights, x, after, cache.position, 1)
        return logits(config, weights, x)[:, 0], after

    def repeated(x: Float[Array, "1 1 width"]) -> tuple[Float[Array, "1 vocab"], Cache]:
        """Copies made once here save five kernels in each layer, beside copies made for each product."""
        return run(lax.optimization_barrier(x.repeat(GPU_ROWS, axis=1)))

    if is_slow_on_gpu(len(x), operand_dtype(weights["embedding"])) and all(map(_takes_copies, config.layers)):
        return lax.platform_dependent(x, cuda=repeated, default=run)
    return run(x)


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def extend(
    config: Config,
    weights: Weights,
    tokens: Int[Array, "batch time"],
    cache: Cache,
    prefixes: Sequence[Prefix],
    depths: Int[Array, "batch time"] | None = None,
) -> tuple[Float[Array, "batch time width"], Extended]:
    start, time = cache.position, tokens.shape[1]
    positions = start[:, None] + (jnp.arange(time, dtype=jnp.int32)[None] if depths is None else depths)
    # Filler may lie past the positions that `_embed` takes, and a NaN there would reach the gradient.
    is_bounded = config.learned_positions or config.has_indexer
    known = jnp.minimum(positions, config.context_length - 1) if is_bounded else positions
    x = _embed(config, weights, tokens, known)
    x, given = _through_layers(config, weights, x, tokens, positions, start, cache, prefixes, True, depths)
    layers, waiting = [], []
    for block, past, new in zip(config.layers, cache.layers, given, strict=True):
        waits = isinstance(new, Writes) or (isinstance(past, KeysValues) and is_ring(block.mixer, past))
        layers.append(past if waits else new)
        waiting.append(new if waits else None)
    cache = Cache(layers, start, cache.start, with_tokens(cache, tokens))
    x, _ = _reread(config, weights, x, cache._replace(position=start + time), start, time)
    is_held = (positions == known) & (positions - cache.start[:, None] < room(config, cache))
    return jnp.where(is_held[:, :, None], x, jnp.nan), Extended(cache, waiting, tokens)


@functools.partial(jax.jit, static_argnames="config")
@keeps_shards
def commit(config: Config, weights: Weights, extended: Extended, counts: Int[Array, "batch"]) -> Cache:
    cache, start = committed(extended, counts.astype(jnp.int32)), extended.cache.position
    unused = jnp.zeros((len(counts), 1, config.width), jnp.float32)
    return with_hints(_reread(config, weights, unused, cache, start, extended.tokens.shape[1])[1])


@functools.partial(jax.jit, static_argnames=("config", "batch_size", "max_len"))
@keeps_shards
def new_cache(config: Config, weights: Weights, batch_size: int, max_len: int) -> Cache:
    dtype = operand_dtype(
        next((layer["qkv"] for layer in weights["layers"] if "qkv" in layer), weights["norm"])
    )
    return with_hints(empty_cache(config, batch_size, max_len, dtype))


@functools.partial(jax.jit, static_argnames=("config", "max_len"))
@keeps_shards
def fork(config: Config, weights: Weights, cache: Cache, rows: Int[Array, "rows"], max_len: int) -> Cache:
    return with_hints(forked(new_cache(config, weights, len(rows), max_len), cache, rows))


@jax.jit
@keeps_shards
def put(cache: Cache, rows: Int[Array, "rows"], source: Cache) -> Cache:
    return with_hints(with_rows(cache, rows, source))


@jax.jit
@keeps_shards
def take(cache: Cache, rows: Int[Array, "rows"]) -> Cache:
    return with_hints(jax.tree.map(lambda leaf: leaf[rows], cache))


@functools.partial(jax.jit, static_argnames="most")
@keeps_shards
def reorder(cache: Cache, rows: Int[Array, "batch"], count: Int[Array, ""], most: int) -> Cache:
    return with_hints(reordered(cache, rows, count, most))


def _takes_copies(block: Block) -> bool:
    return isinstance(block.mixer, Attention) and not block.experts


def _reread(
    config: Config,
    weights: Weights,
    x: Float[Array, "batch time width"],
    cache: Cache,
    start: Int[Array, "batch"],
    most: int,
) -> tuple[Float[Array, "batch time width"], Cache]:
    """Reads again each row that has just outgrown LongRoPE's short length, with up to `most` more tokens.

    Gives its new cache, and the new features of those tokens from `start` on that lie past that length.
    """
    short = config.short_length
    if short is None or cache.tokens is None or (max_len := cache.tokens.shape[1]) <= short:
        return x, cache
    tokens, lengths = cache.tokens[:, : short + most], cache.position

    def reread_one(state: tuple[Array, Cache, Array]) -> tuple[Array, Cache, Array]:
        x, cache, pending = state
        row = pending.argmax(keepdims=True)
        again, source = _read_into_cache(config, weights, tokens[row], lengths[row], max_len, tentative=True)
        places = jnp.minimum(start[row][:, None] + jnp.arange(x.shape[1])[None], tokens.shape[1] - 1)
        x = x.at[row].set(jnp.where((short <= places)[:, :, None], _at(again, places), x[row]))
        return x, with_hints(with_rows(cache, row, source)), pending.at[row].set(False)

    crossing = (start <= short) & (short < lengths)
    return lax.while_loop(lambda state: state[2].any(), reread_one, (x, cache, crossing))[:2]


def _padded_on_right(
    tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
) -> tuple[Int[Array, "batch time"], Int[Array, "batch"]]:
    return _at(tokens, jnp.argsort(~mask, axis=1, stable=True)), mask.sum(1, dtype=jnp.int32)


def _read(
    config: Config,
    weights: Weights,
    tokens: Int[Array, "batch time"],
    lengths: Int[Array, "batch"],
    tentative: bool = False,
) -> tuple[Float[Array, "batch time width"], list[Any]]:
    """Runs whole rows, padded on the right, through the layers. `tentative` rows may end in wrong guesses."""
    positions = jnp.minimum(jnp.arange(tokens.shape[1])[None], jnp.maximum(lengths[:, None] - 1, 0))
    x = _embed(config, weights, tokens, positions)
    return _through_layers(config, weights, x, tokens, positions, lengths, tentative=tentative)


def _read_into_cache(
    config: Config,
    weights: Weights,
    tokens: Int[Array, "batch time"],
    lengths: Int[Array, "batch"],
    max_len: int,
    tentative: bool = False,
) -> tuple[Float[Array, "batch time width"], Cache]:
    x, given = _read(config, weights, tokens, lengths, tentative)
    layers = [
        from_prompts(new, lengths, slots_for(block.mixer, max_len)) if isinstance(new, KeysValues) else new
        for new, block in zip(given, config.layers, strict=True)
    ]
    kept = jnp.pad(tokens.astype(jnp.int32), ((0, 0), (0, max_len - tokens.shape[1])))
    return x, with_hints(
        Cache(layers, lengths, jnp.zeros_like(lengths), kept if config.short_length else None)
    )


def _through_layers(
    config: Config,
    weights: Weights,
    x: Float[Array, "batch copies_or_time width"],
    tokens: Int[Array, "batch time"],
    positions: Int[Array, "batch time"],
    lengths: Int[Array, "batch"],
    cache: Cache | None = None,
    prefixes: Sequence[Prefix] = (),
    tentative: bool = False,
    depths: Int[Array, "batch time"] | None = None,
) -> tuple[Float[Array, "batch copies_or_time width"], list[Any]]:
    rotations = {rope: rotation_at(rope, positions, lengths) for rope in config.ropes}
    own_inputs = _layer_inputs(config, weights, x, tokens)
    pasts: list[Any] = [None] * len(config.layers) if cache is None else cache.layers
    groups = [] if cache is None else [(prefix[0].layers, groups_of(cache, prefix)) for prefix in prefixes]
    filled = lengths if cache is None else cache.filled
    kept: list[Any] = []
    for index, (block, layer) in enumerate(zip(config.layers, weights["layers"], strict=True)):
        own_input = None if own_inputs is None else own_inputs[:, :, index]
        given = LayerInputs(filled, None, pasts[index], None, own_input, depths=depths)
        if isinstance(mixer := block.mixer, Attention):
            source = index if mixer.source is None else mixer.source
            given = given._replace(
                rotation=rotations[mixer.rope] if mixer.rope else None,
                past=pasts[source],
                lent=None if mixer.source is None else kept[source],
                shared=tuple(SharedKeys(cast(KeysValues, layers[source]), each) for layers, each in groups),
            )
        x, new = apply_layer(config, block, layer, x, given, tentative)
        kept.append(new)
    return x, kept


def _layer_inputs(
    config: Config, weights: Weights, x: Float[Array, "batch time width"], tokens: Int[Array, "batch #time"]
) -> Float[Array, "batch time layers layer_input_width"] | None:
    if not (width := config.layer_input_width):
        return None
    projected = linear(weights["layer_projection"], x).reshape(*x.shape[:2], -1, width) * config.width**-0.5
    embedded = (
        _rows(_part(weights, "layer_embedding"), tokens, "clip").reshape(*tokens.shape, -1, width)
        * width**0.5
    )
    return (norm(config, weights["layer_projection_norm"], projected) + embedded) * 2**-0.5


def _embed(
    config: Config, weights: Weights, tokens: Int[Array, "batch time"], positions: Int[Array, "batch time"]
) -> Float[Array, "batch time width"]:
    # Padding may hold any id, so ids are clipped. A position that was never learned gives NaN.
    x = _rows(_part(weights, "embedding"), tokens, "clip")
    if config.learned_positions:
        rows = positions + config.position_offset if config.position_offset else positions
        x += _rows(weights["positions"], rows, "fill")
    if config.has_indexer:  # So does one at which sparse attention would start to leave keys out.
        x = jnp.where((positions < config.context_length)[:, :, None], x, jnp.nan)
    return hint("stream", x) * config.embedding_scale


def _part(weights: Weights, name: str) -> Part:
    return with_split_gradients({name: weights[name]})[name]


def _rows(part: Part, ids: Int[Array, "batch time"], mode: str) -> Float[Array, "batch time width"]:
    if ids.size == 1 and jax.sharding.get_abstract_mesh().size > 1:
        # One id is a slice to XLA, which would gather the whole embedding to take it.
        return lax.optimization_barrier(_rows(part, lax.optimization_barrier(ids.repeat(2, 1)), mode))[:, :1]

    def take(array: Array) -> Array:
        return jnp.take(array, ids, axis=0, mode=mode).astype(jnp.float32)

    rows = take(part["weight"]) * take(part["scale"])[:, :, None] if "scale" in part else take(part["weight"])
    for adapter in part.get("lora", {}).values():
        rows += contract("btr,rw->btw", take(adapter["b"]), adapter["a"]) * adapter["slot"].scale
    return rows


def _at(
    rows: Shaped[Array, "batch time *rest"], places: Int[Array, "batch n"]
) -> Shaped[Array, "batch n *rest"]:
    return jax.vmap(lambda row, at: row.at[at].get(mode="promise_in_bounds"))(rows, places)
