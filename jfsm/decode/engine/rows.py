"""The rows of a result while the loop writes them. Each row has its own length."""

import dataclasses
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm._trees import repeat_rows, where_rows
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.sampling import draw_uniforms
from jfsm.decode.engine.step import Cursor, Rules
from jfsm.decode.results.generation import RUNNING, Finish, Generation
from jfsm.tokens import NO_ITEM


class Record(NamedTuple):
    """A token and its log-probabilities: one for each row, or with an axis of places, each row's history."""

    token: Int[Array, "batch *places"]
    logprob: Float[Array, "batch *places"]
    model_logprob: Float[Array, "batch *places"]
    top_tokens: Int[Array, "batch *places top"] | None = None
    top_logprobs: Float[Array, "batch *places top"] | None = None


class Rows(NamedTuple):
    cursor: Cursor
    finish: Int[Array, "batch"]
    forced: Bool[Array, "batch"]
    steps: Int[Array, "batch"]
    history: Record


class Batch(NamedTuple):
    """The rows that run together, with their random numbers. Every leaf has a leading axis of rows."""

    token: Int[Array, "batch"]  # the next that the model reads
    rows: Rows
    uniforms: Float[Array, "batch capacity 2"]

    @property
    def running(self) -> Bool[Array, "batch"]:
        return self.rows.finish == RUNNING

    @property
    def longest(self) -> Int[Array, ""]:
        return jnp.where(self.running, self.rows.cursor.length, 0).max()


def blank_batch(request: Request, sizes: Sizes, keys: Any, count: int) -> Batch:
    """Makes a batch in which no row has picked a token yet."""
    uniforms = draw_uniforms(keys, count, sizes.capacity)
    return Batch(jnp.zeros(count, jnp.int32), first_rows(request, sizes, count), uniforms)


def text_of(request: Request, rows: Rows) -> Int[Array, "batch places"]:
    """Each row's prompt and output, with -1 for padding."""
    prompts, length, written = request.prompts, rows.cursor.length, rows.history.token
    prompt = repeat_rows(jnp.where(prompts.mask, prompts.tokens, -1), len(length) // len(prompts.tokens))
    return jnp.hstack([prompt, jnp.where(jnp.arange(written.shape[1])[None] < length[:, None], written, -1)])


def first_rows(request: Request, sizes: Sizes, count: int) -> Rows:
    """Makes the rows at the start of a loop: empty, or holding `request.written` if they are resumed."""
    rules, written = request.rules, request.written
    cursor, failed = rules.start(request.prompts, count // len(request.unread))

    def blank(*axes: int) -> tuple[Array, Array]:
        shape = (count, sizes.capacity, *axes)
        return jnp.full(shape, rules.filler, jnp.int32), jnp.zeros(shape, jnp.float32)

    tokens, zeros = blank()
    history = Record(tokens, zeros, zeros, *(blank(sizes.top) if sizes.top else ()))
    forced, steps = jnp.zeros_like(failed), jnp.zeros_like(cursor.length)
    if written is not None:
        so_far = Record(
            written.tokens, written.logprobs, written.model_logprobs, written.top_tokens, written.top_logprobs
        )
        history = jax.tree.map(lambda new, old: new.at[:, : old.shape[1]].set(old), history, so_far)
        cursor, _ = lax.scan(
            lambda at, token: (rules.advance(at, token, ~failed), None), cursor, so_far.token.T
        )
        forced, steps = written.forced, cast(Array, written.steps)
    return Rows(cursor, rules.finish(cursor, failed), forced, steps, history)


def append(
    rules: Rules, rows: Rows, record: Record, writes: Bool[Array, "batch"], fails: Bool[Array, "batch"]
) -> Rows:
    """Adds a token to the rows in `writes`, and ends those in `fails`. The others stay as they were."""
    places = jnp.arange(rows.history.token.shape[1], dtype=jnp.int32)
    # A select fuses with its neighbours, where a scatter is a kernel of its own, or on a TPU a loop.
    here = writes[:, None] & (places[None] == rows.cursor.length[:, None])

    def write(old: Array, new: Array) -> Array:
        return jnp.where(jnp.expand_dims(here, range(2, old.ndim)), new[:, None], old)

    cursor = rules.advance(rows.cursor, record.token, writes)
    finish = rules.finish(cursor, failed=fails | (rows.finish == Finish.ERROR))
    return rows._replace(cursor=cursor, finish=finish, history=jax.tree.map(write, rows.history, record))


def as_generation(rules: Rules, rows: Rows) -> Generation:
    status, history = rules.status(rows.cursor), rows.history
    return Generation(
        tokens=history.token,
        lengths=rows.cursor.length,
        finish_reason=rows.finish,
        matched=status.matched,
        forced=rows.forced,
        item=status.item,
        logprobs=history.logprob,
        model_logprobs=history.model_logprob,
        top_tokens=history.top_tokens,
        top_logprobs=history.top_logprobs,
        steps=jnp.maximum(rows.steps, 1),  # Even a row that ends at once has been read.
        _cut=status.cut_bytes,
        _taken=status.taken,
        _closed=status.matched & status.constrained & rules.close_in_budget,
        _text_start=status.text_start,
        _marker_size=status.marker_bytes,
        _vocabulary=rules.vocabulary,
    )


def with_scores(request: Request, sizes: Sizes, rows: Rows, scores: Float[Array, "rows"]) -> Generation:
    """Makes the result of beams or particles. A row whose score is -inf becomes an empty, failed row."""
    filled, blank = scores > -jnp.inf, first_rows(request, sizes, len(scores))
    blank = blank._replace(finish=jnp.full_like(blank.finish, Finish.ERROR))
    results = as_generation(request.rules, where_rows(filled, rows, blank))
    item = jnp.where(filled, results.item, NO_ITEM)
    return dataclasses.replace(results, matched=results.matched & filled, item=item, scores=scores)
