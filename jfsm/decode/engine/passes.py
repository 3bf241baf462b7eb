"""One iteration of the sampling loop: a forward pass of the model, and the tokens that it adds.

A plain pass adds one token to each running row. A pass with a draft also checks the guesses, and adds those
that are right. The pass that reads the end of the prompts can check a draft too.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._programs import program
from jfsm._tracing import on_host
from jfsm.decode.engine.drafts import Drafter, Learnt, after_pass, new_drafter, next_draft, with_new_rows
from jfsm.decode.engine.guesser import NO_GUESS
from jfsm.decode.engine.picks import write_many, write_one
from jfsm.decode.engine.reading import LastChunk, Level, Past, prefixes_of, read_levels
from jfsm.decode.engine.request import Drafting, Request, Sizes
from jfsm.decode.engine.rows import Batch, blank_batch
from jfsm.decode.engine.trees import GuessTree, chain_of, outcome_of, tree_of
from jfsm.decode.model import AdaptedModel


class Carry(NamedTuple):
    step: Int[Array, ""]  # passes of the model so far
    cache: PyTree
    batch: Batch
    drafter: Drafter | None

    @property
    def kept(self) -> PyTree:
        return self.cache


def first_batch(request: Request, sizes: Sizes, keys: Any, logits: Float[Array, "batch logits"]) -> Batch:
    """Makes a batch with a row for each row of logits, and picks each row's first token."""
    _, rows, uniforms = blank_batch(request, sizes, keys, len(logits))
    return Batch(*write_one(request, rows, uniforms, logits), uniforms)


def first_drafter(request: Request, batch: Batch, drafting: Drafting, learnt: Learnt | None) -> Drafter:
    """Makes a drafter that has read all the rows of the batch, but has no draft yet."""
    return with_new_rows(request, batch.rows, new_drafter(request, batch, drafting, learnt), None)


def read_and_guess(
    model: AdaptedModel, request: Request, sizes: Sizes, levels: Sequence[Level], learnt: Learnt | None
) -> tuple[Carry, tuple[Past, ...]]:
    """Reads the prompts, and checks a first draft in the same pass. Each prompt must have one row."""
    bare = request._replace(pasts=())
    batch, drafter = _before_prompts(model.weights[:1], bare, sizes, learnt)
    drafter = _next_draft(batch, bare, sizes, drafter)

    def pick(logits: Float[Array, "batch nodes logits"]) -> tuple[tuple[Batch, Drafter], Int[Array, "batch"]]:
        return _after_prompts(logits, bare, batch, drafter)

    last_chunk = LastChunk(on_host(drafter.draft.tokens), pick)
    (batch, drafter), pasts = read_levels(model, levels, request.pasts, last_chunk)
    return Carry(jnp.int32(1), None, batch, _next_draft(batch, bare, sizes, drafter)), pasts


@program()
def _before_prompts(
    anchor: Any, request: Request, sizes: Sizes, learnt: Learnt | None
) -> tuple[Batch, Drafter]:
    batch = blank_batch(request, sizes, request.keys, len(request.unread))
    return batch, first_drafter(request, batch, sizes.drafting, learnt)


@program()
def _next_draft(batch: Batch, request: Request, sizes: Sizes, drafter: Drafter) -> Drafter:
    """A program of its own, since it runs both before and after the prompts, and is slow to compile."""
    return next_draft(request, batch, drafter, sizes.drafting)


@program()
def _after_prompts(
    logits: Float[Array, "batch nodes logits"], request: Request, batch: Batch, drafter: Drafter
) -> tuple[tuple[Batch, Drafter], Int[Array, "batch"]]:
    """Writes the first tokens, and returns how many of the tokens just read to leave out of the cache.

    The cache keeps only what comes before a row's last token. So it drops the wrong guesses, and for a row
    that wrote nothing, the prompt's last token too.
    """
    chain = chain_of(batch, drafter.draft)
    token, rows, picks = write_many(request, batch.rows, batch.uniforms, logits, chain)
    drafter = after_pass(request, drafter, outcome_of(request.rules, chain, drafter, picks, rows))
    return (Batch(token, rows, batch.uniforms), drafter), logits.shape[1] - rows.cursor.length


class _Checked(NamedTuple):
    cache: PyTree
    batch: Batch
    tree: GuessTree
    picks: Int[Array, "batch nodes"]


@jax.named_scope("pass")
def next_pass(model: AdaptedModel, request: Request, sizes: Sizes, carry: Carry) -> Carry:
    (step, cache, batch, _), cost = carry, sizes.drafting.cost
    if carry.drafter is None:
        return Carry(step + 1, *_plain_pass(model, request, sizes, cache, batch), None)
    drafter = carry.drafter

    def with_guesses(before: _Checked) -> _Checked:
        rows, uniforms, is_tree = before.batch.rows, before.batch.uniforms, sizes.drafting.is_tree
        tree = tree_of(request.rules, before.batch, drafter) if is_tree else before.tree
        depths = tree.depths if is_tree else None
        hidden, extended = model.extend(tree.tokens, before.cache, prefixes_of(request.pasts), depths)
        token, after, picks = write_many(request, rows, uniforms, model.logits(hidden), tree)
        cache = model.commit(extended, after.cursor.length - rows.cursor.length)
        return _Checked(cache, Batch(token, after, uniforms), tree, picks)

    def without(before: _Checked) -> _Checked:
        cache, after = _plain_pass(model, request, sizes, before.cache, before.batch)
        return _Checked(cache, after, before.tree, before.picks.at[:, 0].set(after.token))

    chain = chain_of(batch, drafter.draft)
    done = _Checked(cache, batch, chain, jnp.full_like(chain.tokens, NO_GUESS))
    if cost is None:
        done = with_guesses(done)
    else:
        pays = drafter.draft.pays(batch.running, cost)
        done = _once_if(~pays, without, _once_if(pays, with_guesses, done))
    updated = after_pass(
        request, drafter, outcome_of(request.rules, done.tree, drafter, done.picks, done.batch.rows)
    )
    return Carry(step + 1, done.cache, done.batch, next_draft(request, done.batch, updated, sizes.drafting))


def _plain_pass(
    model: AdaptedModel, request: Request, sizes: Sizes, cache: PyTree, batch: Batch
) -> tuple[PyTree, Batch]:
    (token, before, uniforms), prefixes = batch, prefixes_of(request.pasts)
    if sizes.keep_cache:  # `step` would advance finished rows too, and so spoil their cache.
        hidden, extended = model.extend(token[:, None], cache, prefixes)
        token, rows = write_one(request, before, uniforms, model.logits(hidden)[:, 0])
        cache = model.commit(extended, rows.cursor.length - before.cursor.length)
    else:
        logits, cache = model.step(token, cache, prefixes)
        token, rows = write_one(request, before, uniforms, logits)
    return cache, Batch(token, rows, uniforms)


def _once_if(holds: Bool[Array, ""], body: Callable[[_Checked], _Checked], state: _Checked) -> _Checked:
    """Applies `body` if the condition holds. It is a loop, since `lax.cond` would copy the cache."""
    return lax.while_loop(lambda pair: pair[0], lambda pair: (~pair[0], body(pair[1])), (holds, state))[1]
