"""Contexts on their way into a call, and out of it."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree, UInt32

from jfsm._errors import Error, LimitError
from jfsm._meshes import on_mesh
from jfsm._tracing import arrays_for, is_traced
from jfsm.decode.inputs.checksums import checksums
from jfsm.decode.model import Model, Past, Prompts, cursors_of, optional_members
from jfsm.decode.results.context import Context, shared_out
from jfsm.decode.results.generation import Finish, Generation
from jfsm.tokens import have_same_tokens


def read_context(params: Model, given: Any, uses_cache: bool = True) -> Context:
    """A list becomes one. Without `uses_cache` only its tokens are wanted, so other weights will do."""
    each = given if isinstance(given, list | tuple) and given else [given]
    for context in each:
        if not isinstance(context, Context):
            raise Error(
                f"`context` must be a Context, or a list of them, not a {type(context).__name__}. Get one "
                "from `jfsm.prefill`, or from `.context` of a call with `keep_context=True`."
            )
        if np.ndim(context.lengths) != 1:
            raise Error(
                f"`context` must have one axis of rows, not {np.shape(context.lengths)}. Use `context[rows]`."
            )
        if not have_same_tokens(context._vocabulary, params.vocabulary):
            raise Error("`context` was made by another model: its ids are those of another vocabulary.")
        if uses_cache and context._model != _structure(params):
            raise Error("`context` was made by another model: the two differ in checkpoint, shape or dtype.")
    if not uses_cache:
        bare = {"_cache": None, "_weights": None, "_model": None, "_grows": True}
        return joined(params, [dataclasses.replace(context, **bare) for context in each])  # type: ignore[arg-type]
    context = joined(params, each)
    kept, now = context._weights, checksums(params)
    is_stale = (arrays_for((kept, now)).asarray(kept) != now[None]).any(axis=1)
    if is_traced(is_stale):
        return dataclasses.replace(context, _failed=context._failed | is_stale)
    if is_stale.any():
        raise Error("`context` was made by another model: the weights differ, so its cache would be wrong.")
    return context


def after(params: Model, context: Context, prompts: Prompts, max_tokens: int) -> tuple[Prompts, Past | None]:
    """The prompts with their context's tokens before them, and how much of that the model has read."""
    (rows, size), (count, width) = context.tokens.shape, prompts.tokens.shape
    if rows not in (1, count):
        raise Error(
            f"`context` has {rows} rows for {count} prompts. Give one for all the prompts, or one for each: "
            "`context[rows]` picks them."
        )
    fields = context.tokens, context.lengths, context._unread
    xp: Any = np if prompts.on_host and not is_traced(fields) else jnp
    row = np.arange(count, dtype=np.int32) % rows
    held, lengths, unread = (xp.asarray(field)[row] for field in fields)
    own = xp.asarray(prompts.mask).sum(axis=1, dtype=np.int32)
    limit = size + width + max_tokens if context._grows else size
    if context._grows:
        limit = min(limit, optional_members(params).context_length or limit)
    fits = lengths + own + max_tokens <= limit
    if limit <= max_tokens or (xp is np and not fits.all()):
        worst = None if xp is jnp else (lengths + own).argmax()
        used = (
            "its tokens, the prompt's"
            if worst is None
            else f"its {lengths[worst]} tokens, the prompt's {own[worst]}"
        )
        bound, advice = (
            ("the model's context_length", "Shorten the prompt")
            if context._grows
            else ("its max_len", "Give `prefill` a larger max_len")
        )
        raise LimitError(
            f"The context is full: {used} and max_tokens={max_tokens} are past {bound} of {limit}. "
            f"{advice}, or lower max_tokens."
        )
    whole = int((lengths + own).max()) if xp is np else limit - max_tokens
    back = np.arange(whole, 0, -1, dtype=np.int32)[None]  # 1 for the last token
    in_prompt, mask = back <= own[:, None], back <= (own + lengths)[:, None]
    places = xp.where(in_prompt, size + width - back, (lengths + own)[:, None] - back)
    tokens = xp.take_along_axis(xp.hstack([held, prompts.tokens]), xp.where(mask, places, 0), axis=1)
    failed = arrays_for(context._failed).asarray(context._failed)[row]
    prompts = Prompts(xp.where(mask, tokens, 0), mask, prompts.invalid).requiring(fits, ~failed)
    return prompts, None if context._cache is None else Past(context._cache, row, lengths - unread)


def context_of(
    params: Model, prompts: Prompts, written: Generation | None, cache: PyTree, max_len: int, grows: bool
) -> Context:
    """Of the prompts, with what the rows of each went on to write."""
    tokens, lengths, failed, unread, weights = _rows_of(prompts, written, checksums(params), max_len)
    return Context(
        tokens, lengths, failed, unread, cache, weights, _structure(params), params.vocabulary, grows
    )


def joined(params: Model, contexts: Sequence[Context]) -> Context:
    """Their rows, in order, in the longest one's `max_len`."""
    return contexts[0] if len(contexts) == 1 else _joined(params, contexts)


@jax.jit
@functools.partial(on_mesh, place=shared_out)
def _joined(params: Model, contexts: Sequence[Context]) -> Context:
    max_len, cursors = max(each.tokens.shape[1] for each in contexts), cursors_of(params)
    grows = any(each._grows for each in contexts)

    def widened(context: Context) -> Context:
        (rows, size), cache = context.tokens.shape, context._cache
        if cursors and cache is not None:
            cache = cursors.put(cursors.new_cache(rows, max_len), jnp.arange(rows), cache)
        tokens = jnp.pad(context.tokens, ((0, 0), (0, max_len - size)))
        return dataclasses.replace(context, tokens=tokens, _cache=cache, _grows=grows)

    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(widened, contexts))


@functools.partial(jax.jit, static_argnames="max_len")
@on_mesh
def _rows_of(
    prompts: Prompts, written: Generation | None, weights: UInt32[Array, "arrays"], max_len: int
) -> tuple[Any, ...]:
    tokens, width, failed = prompts.tokens, prompts.tokens.shape[1], prompts.invalid
    lengths = prompts.mask.sum(axis=1, dtype=jnp.int32)
    first = width - lengths
    if written is not None:
        copies = len(written.lengths) // len(lengths)
        tokens, first = jnp.hstack([tokens.repeat(copies, axis=0), written.tokens]), first.repeat(copies)
        lengths, failed = lengths.repeat(copies) + written.lengths, written.finish_reason == Finish.ERROR
    places, rows = jnp.arange(max_len, dtype=jnp.int32)[None], jnp.arange(len(tokens), dtype=jnp.int32)
    tokens = jnp.where(places < lengths[:, None], tokens[rows[:, None], first[:, None] + places], 0)
    unread = jnp.clip(lengths, 1, 2 if written is None else 1)
    return tokens, lengths, failed, unread, jnp.tile(weights[None], (len(rows), 1))


def _structure(params: Model) -> Hashable:
    leaves, structure = jax.tree.flatten(params)
    return structure, tuple((np.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)
