"""Joins a call's prompts to the `Context` that they follow, and builds the context that a call returns."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree, UInt32

from jfsm._errors import Error, LimitError
from jfsm._programs import program
from jfsm._tracing import arrays_for, is_traced, is_under_jit
from jfsm._values import read_count
from jfsm.decode.engine.reading import Past
from jfsm.decode.inputs.checksums import checksums
from jfsm.decode.inputs.options import Options, Prompt, read_stops
from jfsm.decode.inputs.prompts import read_prompts
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.context import Context, shared_out
from jfsm.decode.results.generation import Finish, Generation
from jfsm.matchers import StopLists
from jfsm.tokens import have_same_tokens

USUAL_TOKENS = 256  # without `max_tokens`


class Given(NamedTuple):
    """A call's inputs that have a value for each prompt, once they are read and checked."""

    prompts: Prompts  # with their context's tokens before them
    single: bool
    width: int  # without the context
    is_traced: bool
    max_len: int | None  # of the context, if it has one
    bound: int | None  # the most tokens in a row: `max_len`, or else the model's context length
    unread: Int[Array | np.ndarray, "prompts"]  # the tokens at each one's end that no cache holds
    max_tokens: Any  # None until it is known
    stops: StopLists
    chats: Int[np.ndarray, "prompts 3"]  # each one's `ChatDigest`
    # One for each of the original prompts. `take` does not slice these.
    chat_options: Sequence[Mapping[str, Any]]
    context_lengths: Int[Array | np.ndarray, "prompts"] | None = None
    past: Past | None = None
    taken: Any = None  # the tokens that healing took from `prompts`, if any

    def take(self, rows: Int[np.ndarray, "rows"]) -> "Given":
        each = {
            name: getattr(self, name)
            for name in ("unread", "max_tokens", "chats", "context_lengths", "taken")
        }
        return self._replace(
            prompts=self.prompts.take(rows),
            past=self.past and self.past.take(rows),
            stops=self.stops._replace(chosen=self.stops.chosen[rows]),
            **{name: value[rows] for name, value in each.items() if value is not None},
        )


def read_given(
    model: AdaptedModel,
    prompt: Prompt,
    options: Options,
    fsm: Any,
    scores: bool = False,
    may_be_empty: bool = False,
) -> Given:
    """Reads the prompts and joins them to their context. With `scores`, the context's cache is not used."""
    context = read_context(model, options["context"], not scores) if "context" in options else None
    prompts, single, chats, chat_options = read_prompts(model, prompt, options, context, may_be_empty, fsm)
    (count, width), own = prompts.tokens.shape, prompts.mask.sum(axis=1, dtype=np.int32)
    max_tokens = _read_max_tokens(options["max_tokens"], count) if "max_tokens" in options else None
    others = [value for name, value in options.items() if name != "chat_options"]
    traced, bound = is_under_jit() or is_traced((model, prompts, fsm, others)), model.kind.context_length
    stops = read_stops(options.get("stop_at"), count)
    given = Given(prompts, single, width, traced, None, bound, own, max_tokens, stops, chats, chat_options)
    if context is None:
        return given
    max_len = None if context._grows else context.tokens.shape[1]
    most = 0 if scores else USUAL_TOKENS if max_tokens is None else int(max_tokens.max())
    prompts = _after(context, prompts, (max_len or bound), most)
    xp, row = arrays_for((prompts, context._unread)), np.arange(count, dtype=np.int32) % len(context.lengths)
    unread, lengths = (xp.asarray(field)[row] for field in (context._unread, context.lengths))
    past = None if context._cache is None else Past(context._cache, row)
    given = given._replace(prompts=prompts, unread=own + unread, context_lengths=lengths, past=past)
    return given._replace(max_len=max_len, bound=max_len or bound)


def _read_max_tokens(value: Any, count: int) -> Int[np.ndarray, "prompts"]:
    if is_traced(value) or not (isinstance(value, list | tuple) or np.ndim(value) == 1):
        return np.full(count, read_count("max_tokens", value), np.int32)
    if len(value) != count:
        raise Error(f"`max_tokens` has {len(value)} values for {count} prompts. Give one, or one for each.")
    return np.array([read_count("max_tokens", each) for each in jax.device_get(value)], np.int32)


def read_context(model: AdaptedModel, given: Any, uses_cache: bool = True) -> Context:
    """Checks a context, or a list of them, which it joins into one.

    Without `uses_cache` only the tokens are needed, so the context may come from other weights.
    """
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
        if not have_same_tokens(context._vocabulary, model.vocabulary):
            raise Error("`context` was made by another model: its ids are those of another vocabulary.")
        if uses_cache and context._model != _structure(model):
            raise Error("`context` was made by another model: the two differ in checkpoint, shape or dtype.")
    if not uses_cache:
        bare = {"_cache": None, "_weights": None, "_model": None, "_grows": True}
        return joined(model, [dataclasses.replace(context, **bare) for context in each])  # type: ignore[arg-type]
    context = joined(model, each)
    kept, now = context._weights, checksums(model)
    is_stale = (arrays_for((kept, now)).asarray(kept) != now[None]).any(axis=1)
    if is_traced(is_stale):
        return dataclasses.replace(context, _failed=context._failed | is_stale)
    if is_stale.any():
        raise Error("`context` was made by another model: the weights differ, so its cache would be wrong.")
    return context


def _after(context: Context, prompts: Prompts, bound: int | None, max_tokens: int) -> Prompts:
    """Puts each prompt after its context's tokens. A traced one is invalid unless `max_tokens` more fit."""
    (rows, size), (count, width) = context.tokens.shape, prompts.tokens.shape
    if rows not in (1, count):
        raise Error(
            f"`context` has {rows} rows for {count} prompts. Give one for all the prompts, or one for each: "
            "`context[rows]` picks them."
        )
    xp: Any = np if prompts.on_host and not is_traced((context.tokens, context.lengths)) else jnp
    row, own = np.arange(count, dtype=np.int32) % rows, xp.asarray(prompts.mask).sum(axis=1, dtype=np.int32)
    held, lengths = (xp.asarray(field)[row] for field in (context.tokens, context.lengths))
    most = size + width if bound is None or not max_tokens else min(size + width, bound - max_tokens)
    if (whole := int((lengths + own).max()) if xp is np else most) < 1:
        raise LimitError(
            f"The context is full: max_tokens={max_tokens} leaves none of its {bound} tokens for it."
        )
    back = np.arange(whole, 0, -1, dtype=np.int32)[None]  # 1 for the last token
    in_prompt, mask = back <= own[:, None], back <= (own + lengths)[:, None]
    places = xp.where(in_prompt, size + width - back, (lengths + own)[:, None] - back)
    tokens = xp.take_along_axis(xp.hstack([held, prompts.tokens]), xp.where(mask, places, 0), axis=1)
    failed = arrays_for(context._failed).asarray(context._failed)[row]
    return Prompts(xp.where(mask, tokens, 0), mask, prompts.invalid).requiring(
        lengths + own <= whole, ~failed
    )


def context_of(
    model: AdaptedModel,
    prompts: Prompts,
    written: Generation | None,
    cache: PyTree,
    max_len: int,
    grows: bool,
) -> Context:
    """Builds the context that holds the prompts, each followed by what its rows have written."""
    *fields, weights = _rows_of(prompts, written, checksums(model), max_len=max_len)
    return Context(*fields, cache, weights, _structure(model), model.vocabulary, grows)  # type: ignore[call-arg]


def with_chats(context: Context, chats: Int[np.ndarray, "prompts 3"], written: Generation | None) -> Context:
    """Records in the context which chat each row has read, and where the text of its answer lies."""
    turn = (
        [np.zeros(len(chats), np.int32)] * 3
        if written is None
        else [written.lengths, written._text_start, written._cut]
    )
    rows: Any = arrays_for(turn).column_stack([chats.repeat(len(turn[0]) // len(chats), axis=0), *turn])
    return dataclasses.replace(
        context,
        _chat=jnp.asarray(rows) if is_traced(context) else jax.device_put(rows, context._chat.sharding),
    )


def joined(model: AdaptedModel, contexts: Sequence[Context]) -> Context:
    """Concatenates the contexts' rows, padded to the largest `max_len`."""
    return contexts[0] if len(contexts) == 1 else _joined(model, contexts)


@program(place=shared_out)
def _joined(model: AdaptedModel, contexts: Sequence[Context]) -> Context:
    max_len = max(each.tokens.shape[1] for each in contexts)
    grows = any(each._grows for each in contexts)

    def widened(context: Context) -> Context:
        (rows, size), cache = context.tokens.shape, context._cache
        cache = None if cache is None else model.resized(cache, rows, max_len)
        tokens = jnp.pad(context.tokens, ((0, 0), (0, max_len - size)))
        return dataclasses.replace(context, tokens=tokens, _cache=cache, _grows=grows)

    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *map(widened, contexts))


@program()
def _rows_of(
    prompts: Prompts, written: Generation | None, weights: UInt32[Array, "arrays"], *, max_len: int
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
    return (
        tokens,
        lengths,
        failed,
        unread,
        jnp.zeros((len(rows), 6), jnp.int32),
        jnp.tile(weights[None], (len(rows), 1)),
    )


def _structure(model: AdaptedModel) -> Hashable:
    return model.kind.structure, tuple((np.shape(leaf), jax.typeof(leaf).dtype) for leaf in model.weights)
