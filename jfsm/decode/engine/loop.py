"""The sampling loop over one batch, with nothing left to the host."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import repeat_rows
from jfsm.decode.engine.drafts import Draft, next_draft, no_draft
from jfsm.decode.engine.picks import write_many, write_one
from jfsm.decode.engine.randomness import draw_uniforms
from jfsm.decode.engine.reading import read_copies
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import Rows, as_generation, first_rows
from jfsm.decode.engine.stages import grown_cache, holds_a_pass
from jfsm.decode.model import Model, cursors_of
from jfsm.decode.results.generation import RUNNING, Generation


class Batch(NamedTuple):
    """Every leaf has a leading axis of rows."""

    token: Int[Array, "batch"]  # the next that the model reads
    rows: Rows
    uniforms: Float[Array, "batch capacity 2"]
    draft: Draft | None


class Carry(NamedTuple):
    step: Int[Array, ""]  # passes of the model so far; no row's place depends on it
    cache: PyTree
    batch: Batch

    @property
    def running(self) -> Bool[Array, "batch"]:
        return self.batch.rows.finish == RUNNING

    @property
    def kept(self) -> PyTree:
        return self.cache


def begin(params: Model, request: Request, sizes: Sizes) -> Carry:
    """The first token comes from the prefill, so the model never runs after the last one."""
    rows, copies = first_rows(request, sizes), sizes.samples or 1
    spare_last = rows.finish[::copies] != RUNNING if sizes.keep_cache else None
    logits, cache = read_copies(params, request.prompts, request.past, sizes, spare_last)
    keys, count = repeat_rows(request.with_row_keys().key, copies), len(rows.finish)
    sample = None if sizes.samples is None else jnp.arange(count) % copies
    uniforms = draw_uniforms(keys, sample, count, sizes.capacity)
    return Carry(jnp.int32(1), cache, first_batch(request, sizes, rows, uniforms, logits))


def first_batch(
    request: Request,
    sizes: Sizes,
    rows: Rows,
    uniforms: Float[Array, "batch capacity 2"],
    logits: Float[Array, "batch logits"],
) -> Batch:
    token, rows = write_one(request, rows, uniforms, logits)
    if not sizes.drafting.tokens:
        return Batch(token, rows, uniforms, None)
    return Batch(
        token, rows, uniforms, next_draft(request, rows, no_draft(rows, sizes.drafting), sizes.drafting)
    )


def run(params: Model, request: Request, sizes: Sizes, carry: Carry, until: Int[Array, ""]) -> Carry:
    def goes_on(carry: Carry) -> Bool[Array, ""]:
        return carry.running.any() & (carry.step < until) & fits(request, sizes, carry)

    return run_while(params, request, sizes, carry, goes_on)


def fits(request: Request, sizes: Sizes, carry: Carry) -> Bool[Array, ""] | bool:
    """Whether this stage's cache holds another pass."""
    longest = jnp.where(carry.running, carry.batch.rows.cursor.length, 0).max()
    return holds_a_pass(sizes, request.prompts, longest)


def grow(params: Model, request: Request, sizes: Sizes, carry: Carry) -> Carry:
    return carry._replace(cache=grown_cache(params, sizes, request.prompts, carry.cache, len(carry.running)))


def results(request: Request, carry: Carry) -> Generation:
    return as_generation(request.rules, carry.batch.rows)


def run_while(
    params: Model, request: Request, sizes: Sizes, carry: Carry, goes_on: Callable[[Carry], Bool[Array, ""]]
) -> Carry:
    guesses, cost, _ = sizes.drafting

    def passes(guesses: int, holds: Callable[[Carry], Bool[Array, ""]], carry: Carry) -> Carry:
        return lax.while_loop(holds, lambda carry: _pass(params, request, sizes, carry, guesses), carry)

    if cost is None:
        return passes(guesses, goes_on, carry)

    def pays(carry: Carry) -> Bool[Array, ""]:
        assert carry.batch.draft is not None
        return carry.batch.draft.pays(carry.running, cost)

    def plain_then_drafted(carry: Carry) -> Carry:
        """Two loops in turn, since a branch between the two kinds of pass would copy the cache."""
        carry = passes(0, lambda carry: goes_on(carry) & ~pays(carry), carry)
        return passes(guesses, lambda carry: goes_on(carry) & pays(carry), carry)

    return lax.while_loop(goes_on, plain_then_drafted, carry)


@jax.named_scope("pass")
def _pass(params: Model, request: Request, sizes: Sizes, carry: Carry, guesses: int) -> Carry:
    token, before, uniforms, draft = carry.batch
    # `step` moves the cursors of finished rows too, which would spoil a cache that is kept.
    if not guesses and not sizes.keep_cache:
        logits, cache = params.step(token, carry.cache)
        token, rows = write_one(request, before, uniforms, logits)
    else:
        cursors = cursors_of(params)
        assert cursors is not None
        tokens = jnp.column_stack([token, draft.tokens]) if guesses and draft else token[:, None]
        hidden, extended = cursors.extend(tokens, carry.cache)
        logits = cursors.hidden_to_logits(hidden)
        if guesses:
            token, rows = write_many(request, before, uniforms, logits, tokens[:, 1:], sizes.drafting.unroll)
        else:
            token, rows = write_one(request, before, uniforms, logits[:, 0])
        cache = cursors.commit(extended, rows.cursor.length - before.cursor.length)
    draft = draft and next_draft(request, rows, draft, sizes.drafting)
    return Carry(carry.step + 1, cache, Batch(token, rows, uniforms, draft))
