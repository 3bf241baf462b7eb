"""Prompts into a cache: in chunks, so that the cost follows their true length and not their padded width."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jfsm._trees import where_rows
from jfsm.decode.engine.request import Sizes
from jfsm.decode.model import Model, Past, Prompts, cursors_of, take_rows


class _Progress(NamedTuple):
    left: Int[Array, "prompts"]  # tokens
    last: Float[Array, "prompts 1 outputs"]  # what the model gave for the last one
    cache: PyTree


def read_copies(
    params: Model,
    prompts: Prompts,
    past: Past | None,
    sizes: Sizes,
    spare_last: Bool[Array, "prompts"] | None = None,
) -> tuple[Shaped[Array, "*given"], PyTree]:
    """Reads each prompt once, and gives the logits and the cache of its samples."""
    logits, cache = read(params, prompts, past, sizes.stage_length(prompts), sizes.chunks, spare_last)
    if sizes.samples is None or sizes.samples == 1:
        return logits, cache
    rows = jnp.arange(len(prompts.tokens)).repeat(sizes.samples)
    return logits[rows], take_rows(params, cache, rows)


def read(
    params: Model,
    prompts: Prompts,
    past: Past | None,
    max_len: int,
    chunks: tuple[int, ...],
    spare_last: Bool[Array, "prompts"] | None = None,
) -> tuple[Shaped[Array, "*given"], PyTree]:
    """The logits after the prompts, and their cache. In the rows of `spare_last`, it lacks the last token."""
    tokens, mask, cursors = jnp.asarray(prompts.tokens), jnp.asarray(prompts.mask), cursors_of(params)
    if not chunks:
        return params.prefill(tokens, mask, max_len)
    assert cursors is not None
    (count, width), each_row = tokens.shape, jnp.arange(len(tokens))
    cache, left = cursors.new_cache(count, max_len), mask.sum(axis=1, dtype=jnp.int32)
    if past is not None:
        cache = cursors.put(cache, each_row, take_rows(params, past.cache, jnp.asarray(past.row)))
        left = jnp.maximum(left - past.length, 0)

    def next_tokens(left: Int[Array, "prompts"], size: int) -> Int[Array, "prompts size"]:
        places = width - left[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        return tokens[each_row[:, None], jnp.minimum(places, width - 1)]

    def read_chunk(size: int, progress: _Progress) -> _Progress:
        left, last, cache = progress
        hidden, extended = cursors.extend(next_tokens(left, size), cache)
        counts, ends = jnp.minimum(left, size), (left > 0) & (left <= size)
        cache = cursors.commit(extended, counts if spare_last is None else counts - (spare_last & ends))
        return _Progress(left - counts, where_rows(ends, hidden[each_row, counts - 1][:, None], last), cache)

    def has_more(least: int, progress: _Progress) -> Bool[Array, ""]:
        return progress.left.max() > least

    hidden, _ = jax.eval_shape(cursors.extend, next_tokens(left, chunks[-1]), cache)
    progress = _Progress(left, jnp.zeros((count, 1, hidden.shape[2]), hidden.dtype), cache)
    for size in chunks:  # A long chunk runs only where it pads no more than the shortest would.
        progress = lax.while_loop(partial(has_more, size - chunks[-1]), partial(read_chunk, size), progress)
    return cursors.hidden_to_logits(progress.last)[:, 0], progress.cache
