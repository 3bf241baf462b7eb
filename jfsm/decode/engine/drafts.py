"""Speculative decoding: builds each row's draft from the guessers, and tells them what the model picked.

A draft is a chain of guessed tokens. At each depth every guesser proposes tokens, those that the constraint
forbids are dropped, and the best of the others extends the chain. The runners-up are kept too, and `trees.py`
may have the model check them in the same pass.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import where_rows
from jfsm.decode.engine.acceptance import AcceptanceRates, ScoredProposals, token_of
from jfsm.decode.engine.guesser import NO_GUESS, RECENT, Node, Outcome, Proposals, Question
from jfsm.decode.engine.request import Drafting, Request
from jfsm.decode.engine.rows import Batch, Rows, text_of
from jfsm.decode.engine.step import Cursor, Rules
from jfsm.decode.results.generation import RUNNING
from jfsm.matchers import past_healing
from jfsm.tokens import token_sizes

# A mask is narrow if it allows at most this many tokens. A proposal that passes one is more likely to be
# right.
_NARROW = 64


class Draft(NamedTuple):
    """Each row's guess at one depth, or with an axis of depths, the whole chain."""

    tokens: Int[Array, "batch *depths"]
    # The chance that the chain is right up to and including each guess, or 0 past its end.
    reach: Float[Array, "batch *depths"]
    cursor: Cursor  # after each guess
    choices: Int[Array, "batch *depths"]  # as in a `Node`, before the guess
    longest: Int[Array, "batch *depths"]
    scored: ScoredProposals

    def pays(self, running: Bool[Array, "batch"], cost: float) -> Bool[Array, ""]:
        """Whether checking this draft should give more tokens than plain passes of the same cost."""
        return jnp.where(running, 1 + self.reach.sum(axis=1) - cost, 0).sum() > 0


class Learnt(NamedTuple):
    """What drafting has learnt from all the rows of a call so far. Its size is fixed."""

    rates: AcceptanceRates
    memories: tuple[PyTree, ...]  # of each guesser


class Drafter(NamedTuple):
    """The state of drafting in a loop: what was learnt, each guesser's rows, and the next draft."""

    learnt: Learnt
    own: tuple[PyTree, ...]  # of each guesser
    recent: Int[Array, "batch recent"]
    draft: Draft


class _Chain(NamedTuple):
    depth: Int[Array, ""]
    cursor: Cursor
    recent: Int[Array, "batch recent"]
    reach: Float[Array, "batch"]
    own: tuple[PyTree, ...]


def new_drafter(request: Request, batch: Batch, drafting: Drafting, learnt: Learnt | None) -> Drafter:
    """Makes a drafter that has read no rows yet. `with_new_rows` reads them."""
    if learnt is None:
        kinds = 2 * sum(guesser.kinds for guesser in request.guessers)
        learnt = Learnt(
            AcceptanceRates.new(kinds), tuple(guesser.new_memory() for guesser in request.guessers)
        )
    own = tuple(guesser.new_rows(request, batch.rows) for guesser in request.guessers)
    recent, reach = jnp.zeros((len(batch.token), RECENT), jnp.int32), jnp.zeros(len(batch.token), jnp.float32)
    chain = _Chain(jnp.int32(0), batch.rows.cursor, recent, reach, own)
    like = jax.eval_shape(lambda: _guess(request, batch, learnt, chain)[1])
    draft = jax.tree.map(lambda x: jnp.zeros((len(x), drafting.tokens, *x.shape[1:]), x.dtype), like)
    return Drafter(learnt, own, recent, draft)


def with_new_rows(
    request: Request, rows: Rows, drafter: Drafter, enters: Bool[Array, "batch"] | None
) -> Drafter:
    """Has the guessers read the rows that enter the batch, or all the rows if `enters` is None."""
    own = (
        each.enter(x, request, rows, enters) for each, x in zip(request.guessers, drafter.own, strict=True)
    )
    places = request.prompts.tokens.shape[1] + rows.cursor.length[:, None] + np.arange(-RECENT, 0)[None]
    recent = jnp.take_along_axis(text_of(request, rows), places, axis=1, mode="clip")
    return drafter._replace(own=tuple(own), recent=recent)


@jax.named_scope("guess")
def next_draft(
    request: Request,
    batch: Batch,
    drafter: Drafter,
    drafting: Drafting,
    only: Bool[Array, "batch"] | None = None,
) -> Drafter:
    """Makes a new draft for every row, or for the rows in `only`."""
    wanted = batch.running if only is None else batch.running & only
    chain = _Chain(jnp.int32(0), batch.rows.cursor, drafter.recent, wanted.astype(jnp.float32), drafter.own)
    chain, draft = _deepened(
        lambda chain: _guess(request, batch, drafter.learnt, chain), chain, drafter.draft, drafting
    )
    return drafter._replace(
        own=chain.own, draft=draft if only is None else where_rows(only, draft, drafter.draft)
    )


def _deepened(
    guess: Callable[[_Chain], tuple[_Chain, Draft]], chain: _Chain, old: Draft, drafting: Drafting
) -> tuple[_Chain, Draft]:
    """Calls `guess` for each depth of the draft, and stacks the results."""
    if drafting.unroll:
        levels = []
        for _ in range(drafting.tokens):
            chain, level = guess(chain)
            levels.append(level)
        return chain, jax.tree.map(lambda *each: jnp.stack(each, axis=1), *levels)

    def deeper(pair: tuple[_Chain, Draft]) -> tuple[_Chain, Draft]:
        after, level = guess(pair[0])
        put = lambda whole, new: lax.dynamic_update_index_in_dim(whole, new, pair[0].depth, 1)  # noqa: E731
        return after, jax.tree.map(put, pair[1], level)

    def is_worth_deepening(pair: tuple[_Chain, Draft]) -> Bool[Array, ""]:
        return (pair[0].depth < drafting.tokens) & (pair[0].reach.max() > (drafting.least_reach or 0))

    unasked = old.scored._replace(sort_keys=jnp.full_like(old.scored.sort_keys, NO_GUESS))
    start = chain, old._replace(reach=jnp.zeros_like(old.reach), choices=0 * old.choices, scored=unasked)
    if drafting.least_reach is None:
        return lax.fori_loop(0, drafting.tokens, lambda _, pair: deeper(pair), start)
    return lax.while_loop(is_worth_deepening, deeper, start)


def _guess(request: Request, batch: Batch, learnt: Learnt, chain: _Chain) -> tuple[_Chain, Draft]:
    """Extends each row's chain by one token, the best that any guesser proposes."""
    rules, cursor, each_row = request.rules, chain.cursor, jnp.arange(len(chain.reach))
    # Guesses leave the mask of healing out, which makes a smaller program. A wrong one costs only time.
    matcher, state = past_healing(rules.matcher, cursor.matcher)
    allowed = dataclasses.replace(rules, matcher=matcher).allowed(cursor._replace(matcher=state))
    node = Node(
        cursor.length, chain.recent, rules.status(cursor).tag, *_counted(rules, allowed, len(each_row))
    )
    question = Question(node, chain.depth, cursor, allowed, batch.uniforms[each_row, cursor.length])

    found, own, first_kind = [], [], 0
    for guesser, memory, before in zip(request.guessers, learnt.memories, chain.own, strict=True):
        proposals, after = guesser.propose(memory, before, request, question)
        found.append(proposals._replace(kinds=first_kind + proposals.kinds))
        own.append(after)
        first_kind += guesser.kinds
    proposals = _masked(jax.tree.map(lambda *each: jnp.hstack(each), *found), question, chain.reach > 0)
    scored = learnt.rates.scored(proposals, [each.tokens.shape[1] for each in found])

    sort_key = scored.sort_keys.max(axis=1)
    token = jnp.maximum(token_of(sort_key), 0)
    cursor = rules.advance(cursor, token, jnp.ones(len(token), bool))
    # A token that ends its row needs no checking, since nothing is picked after it.
    goes_on = rules.finish(cursor, jnp.zeros(len(token), bool)) == RUNNING
    reach = jnp.where(goes_on, chain.reach * learnt.rates.chance(sort_key, 0), 0.0)
    recent = jnp.column_stack([chain.recent[:, 1:], token])
    level = Draft(token, reach, cursor, node.choices, node.longest, scored)
    return _Chain(chain.depth + 1, cursor, recent, reach, tuple(own)), level


def _counted(
    rules: Rules, allowed: Bool[Array, "batch vocab"] | None, rows: int
) -> tuple[Int[Array, "batch"], Int[Array, "batch"]]:
    """Returns how many tokens each mask allows, and the longest of them, as a `Node` holds these."""
    sizes = token_sizes(rules.vocabulary)
    if allowed is None:
        return jnp.zeros(rows, jnp.int32), jnp.zeros(rows, jnp.int32)
    # One number holds a token's size and its id, since a reduction that tracks an index is slow.
    sort_key = (sizes.clip(max=63) + 1) * len(sizes) - 1 - np.arange(len(sizes), dtype=np.int32)
    both = allowed.astype(jnp.int32), jnp.where(allowed, sort_key[None], 0)

    def at_once() -> tuple[Array, Array]:
        return lax.reduce(both, (np.int32(0),) * 2, lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), [1])

    def in_turn() -> tuple[Array, Array]:
        return both[0].sum(axis=1, dtype=jnp.int32), both[1].max(axis=1)

    count, best = lax.platform_dependent(cuda=at_once, default=in_turn)
    return count, len(sizes) - 1 - best % len(sizes)


def _masked(proposals: Proposals, question: Question, is_asked: Bool[Array, "batch"]) -> Proposals:
    """Drops the proposals that the mask forbids.

    It also splits each kind in two, so that proposals under a narrow mask have their own acceptance rate.
    """
    (tokens, kinds, priors), choices = proposals, question.node.choices[:, None]
    is_kept, is_narrow = is_asked[:, None], (choices > 0) & (choices <= _NARROW)
    if question.allowed is not None:
        is_kept &= jnp.take_along_axis(question.allowed, tokens, axis=1, mode="clip")
    return Proposals(
        jnp.where(is_kept, tokens, NO_GUESS), 2 * kinds + is_narrow, jnp.where(is_narrow, priors**0.5, priors)
    )


@jax.named_scope("learn")
def after_pass(request: Request, drafter: Drafter, outcome: Outcome) -> Drafter:
    """Updates the acceptance rates and the guessers with what the model picked in a pass.

    The picks that were written come first in the outcome, in the order of the chain.
    """
    (rates, memories), guessers = drafter.learnt, request.guessers
    counts = outcome.is_written.sum(axis=1, dtype=jnp.int32)
    rates = rates.updated(drafter.draft.scored, outcome.picks[:, :-1], outcome.is_written[:, :-1])
    memories = tuple(each.learn(x, outcome) for each, x in zip(guessers, memories, strict=True))
    own = tuple(each.follow(x, outcome.picks, counts) for each, x in zip(guessers, drafter.own, strict=True))
    places = counts[:, None] + np.arange(RECENT)[None]
    recent = jnp.take_along_axis(jnp.hstack([drafter.recent, outcome.picks]), places, axis=1)
    return Drafter(Learnt(rates, memories), own, recent, drafter.draft)
