"""The sampling loop over one batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm.decode.engine.drafts import Draft, next_draft, no_draft
from jfsm.decode.engine.driver import Progress, Until, repeat_while
from jfsm.decode.engine.picks import write_many, write_one
from jfsm.decode.engine.reading import prefixes_of
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import Rows, as_generation, first_rows
from jfsm.decode.engine.sampling import draw_uniforms, sample_keys
from jfsm.decode.model import AdaptedModel
from jfsm.decode.results.generation import RUNNING, Generation


class Batch(NamedTuple):
    """Every leaf has a leading axis of rows."""

    token: Int[Array, "batch"]  # the next that the model reads
    rows: Rows
    uniforms: Float[Array, "batch capacity 2"]
    draft: Draft | None

    @property
    def running(self) -> Bool[Array, "batch"]:
        return self.rows.finish == RUNNING

    @property
    def longest(self) -> Int[Array, ""]:
        return jnp.where(self.running, self.rows.cursor.length, 0).max()


class Carry(NamedTuple):
    step: Int[Array, ""]  # passes of the model so far
    cache: PyTree
    batch: Batch

    @property
    def kept(self) -> PyTree:
        return self.cache


class Sampling(NamedTuple):
    """A `Loop`. The first token comes from the prompt's logits, so no pass follows the last one."""

    def begin(self, model: AdaptedModel, request: Request, sizes: Sizes, logits: Array) -> Carry:
        prompt, sample = jnp.divmod(jnp.arange(len(logits)), sizes.copies)
        keys = None if request.keys is None else request.keys[prompt]
        keys = keys if sizes.samples is None else sample_keys(keys, sample)
        return Carry(jnp.int32(1), None, first_batch(request, sizes, keys, logits))

    def run(self, model: AdaptedModel, request: Request, sizes: Sizes, carry: Carry, until: Until) -> Carry:
        return run_while(model, request, sizes, carry, lambda c: until.allows(self.progress(sizes, c)))

    def progress(self, sizes: Sizes, carry: Carry) -> Progress:
        batch = carry.batch
        return Progress(batch.running.any(), carry.step, batch.longest, drafts_pay=_drafts_pay(sizes, batch))

    def results(self, request: Request, sizes: Sizes, carry: Carry) -> Generation:
        return as_generation(request.rules, carry.batch.rows)


def run_while(
    model: AdaptedModel, request: Request, sizes: Sizes, carry: Carry, goes_on: Callable[[Carry], Array]
) -> Carry:
    def passes(drafts: bool, carry: Carry) -> Carry:
        def holds(carry: Carry) -> Bool[Array, ""]:
            pays = _drafts_pay(sizes, carry.batch)
            return goes_on(carry) if pays is None else goes_on(carry) & (pays == drafts)

        return repeat_while(holds, lambda carry: _pass(model, request, sizes, carry, drafts), carry)

    if sizes.drafting.cost is None or sizes.drafts is not None:
        return passes(sizes.drafting.tokens > 0 if sizes.drafts is None else sizes.drafts, carry)
    # Two loops in turn, since a branch between the two kinds of pass would copy the cache.
    return lax.while_loop(goes_on, lambda carry: passes(True, passes(False, carry)), carry)


def _drafts_pay(sizes: Sizes, batch: Batch) -> Bool[Array, ""] | None:
    cost = sizes.drafting.cost
    return batch.draft.pays(batch.running, cost) if batch.draft and cost else None


def first_batch(request: Request, sizes: Sizes, keys: Any, logits: Array) -> Batch:
    """With a row for each of the logits."""
    rows, uniforms = first_rows(request, sizes, len(logits)), draw_uniforms(keys, len(logits), sizes.capacity)
    token, rows = write_one(request, rows, uniforms, logits)
    drafting = sizes.drafting
    draft = next_draft(request, rows, no_draft(rows, drafting), drafting) if drafting.tokens else None
    return Batch(token, rows, uniforms, draft)


@jax.named_scope("pass")
def _pass(model: AdaptedModel, request: Request, sizes: Sizes, carry: Carry, drafts: bool) -> Carry:
    (token, before, uniforms, draft), prefixes = carry.batch, prefixes_of(request.pasts)
    # `step` moves the cursors of finished rows too, which would spoil a cache that is kept.
    if not drafts and not sizes.keep_cache:
        logits, cache = model.step(token, carry.cache, prefixes)
        token, rows = write_one(request, before, uniforms, logits)
    else:
        tokens = jnp.column_stack([token, draft.tokens]) if drafts and draft else token[:, None]
        hidden, extended = model.extend(tokens, carry.cache, prefixes)
        logits = model.logits(hidden)
        if drafts:
            token, rows = write_many(request, before, uniforms, logits, tokens[:, 1:], sizes.drafting.unroll)
        else:
            token, rows = write_one(request, before, uniforms, logits[:, 0])
        cache = model.commit(extended, rows.cursor.length - before.cursor.length)
    draft = draft and next_draft(request, rows, draft, sizes.drafting)
    return Carry(carry.step + 1, cache, Batch(token, rows, uniforms, draft))
