"""Beam search as one compiled loop.

Each prompt has `width` live beams and a pool of its `width` best finished texts. A step ends each beam
where it may, extends the beams by their likeliest tokens, and keeps the best of both kinds.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PyTree

from jfsm._meshes import on_mesh
from jfsm.decode.beam_rows import Beams, Texts, best_distinct, joined
from jfsm.decode.generation import Finish, Generation
from jfsm.decode.loop import as_generation, first_rows
from jfsm.decode.options import is_in_range
from jfsm.decode.prompts import Prompts
from jfsm.decode.protocol import Model, prefill_copies, read_logits, take_rows
from jfsm.decode.rules import RUNNING, Rules
from jfsm.decode.sampling import greedy
from jfsm.decode.text_digest import Digest, Spellings
from jfsm.tokens.host_table import NO_ITEM

_REMEMBERED_STEPS = 4  # Two tokenisations of a text seldom differ by more tokens than this.


class Search(NamedTuple):
    """What a call asks for. All of it is traced."""

    prompts: Prompts
    rules: Rules
    spellings: Spellings
    length_penalty: Float[Array | np.floating, ""]

    def penalised(self, beams: Beams, length: Int[Array | np.integer, ""]) -> Beams:
        return beams._replace(score=beams.score / jnp.float32(length) ** self.length_penalty)


class _Carry(NamedTuple):
    step: Int[Array, ""]
    cache: PyTree
    live: Beams
    parent: Int[Array, "rows"]  # the row of the cache that each live beam continues
    recent: Texts  # those of the live beams of the last few steps
    pool: Beams
    failed: Bool[Array, "prompts 1"]


class _Choices(NamedTuple):
    """What the live beams may write at one step."""

    step: Int[Array, ""]
    beams: Beams
    logprobs: Float[Array, "rows vocab"]  # the model's, or -inf
    allowed_total: Float[Array, "rows"]


@functools.partial(jax.jit, static_argnames=("width", "capacity", "reach"))
@on_mesh
def beam_loop(params: Model, search: Search, width: int, capacity: int, reach: int) -> Generation:
    """`reach` is at least the longest stop string's size, and 0 if there is none."""
    params, search = lax.stop_gradient((params, search))
    rules, prompts = search.rules, len(search.prompts.tokens)
    valid = is_in_range("length_penalty", search.length_penalty)
    rows = first_rows(search.prompts, rules, width, capacity, valid)
    each_row = jnp.arange(prompts * width, dtype=jnp.int32)
    empty = Beams(rows, Digest.empty(len(each_row), reach), jnp.full((prompts, width), -jnp.inf, jnp.float32))

    def step(carry: _Carry) -> _Carry:
        token = carry.live.rows.tokens[:, carry.step - 1]
        logits, cache = params.step(token, take_rows(params, carry.cache, carry.parent))
        return _select(search, carry._replace(cache=cache), logits)

    logits, cache = prefill_copies(params, search.prompts, capacity, width)
    carry = _Carry(
        step=jnp.int32(0),
        cache=cache,
        live=empty._replace(score=empty.score.at[:, 0].set(0.0)),
        parent=each_row,
        recent=jax.tree.map(lambda leaf: leaf.repeat(_REMEMBERED_STEPS, axis=1), empty.texts(each_row)),
        pool=empty,
        failed=empty.by_prompt(rows.finish)[:, :1] == Finish.ERROR,
    )
    carry = _select(search, carry, logits)
    carry = lax.while_loop(lambda carry: (carry.live.score > -jnp.inf).any(), step, carry)

    pool = carry.pool.only(~carry.failed)
    filled = pool.score.ravel() > -jnp.inf
    blank = rows._replace(finish=jnp.full_like(rows.finish, Finish.ERROR))
    rows = jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(filled, range(1, a.ndim)), a, b), pool.rows, blank
    )
    results = as_generation(rows, rules)
    item = jnp.where(filled, results.item, NO_ITEM)
    return dataclasses.replace(
        results, matched=results.matched & filled, item=item, scores=pool.score.ravel()
    )


def _select(search: Search, carry: _Carry, logits: Float[Array, "rows logits"]) -> _Carry:
    """One step of the search, given each live beam's next logits."""
    rules, step = search.rules, carry.step
    choices, failed = _read_choices(rules, carry, logits)
    grown, parent, stopped = _extend(search, choices)
    ended = _end(search, choices)

    # Under a constraint every ending counts. In free text the shortest would then always win, so there it
    # must be as likely as one of the extensions.
    is_free = carry.live.by_prompt(rules.is_free(carry.live.rows.position))[:, :1]
    bar = jnp.where(is_free, grown.score[:, -1:], -jnp.inf)
    finished = joined([ended, *stopped])
    finished = search.penalised(finished.only(finished.score >= bar), step + 1)
    # A text that `max_tokens` cut short of a match is a result only when there is no other.
    has_none = (jnp.hstack([carry.pool.score, finished.score]) == -jnp.inf).all(axis=1, keepdims=True)
    unfinished = search.penalised(choices.beams.only(has_none & (step >= rules.max_tokens)), step + 1)
    pool = best_distinct(joined([carry.pool, finished, unfinished]), carry.pool.score.shape[1], rules)

    # Scores only fall, so a beam that cannot pass the pool's worst at any length is done.
    hope = jnp.maximum(
        *(search.penalised(grown, length).score for length in (step + 2, rules.max_tokens + 1))
    )
    carry = carry._replace(step=step + 1, pool=pool, failed=failed)
    return _keep(carry, grown.only(~failed & (hope > pool.score[:, -1:])), parent)


def _read_choices(
    rules: Rules, carry: _Carry, logits: Float[Array, "rows logits"]
) -> tuple[_Choices, Bool[Array, "prompts 1"]]:
    """The choices, and which prompts have met a NaN or +inf by now."""
    live, position = carry.live, carry.live.rows.position
    logits = read_logits(logits, live.score.size, rules.vocabulary)
    total = jax.nn.logsumexp(logits, axis=1)
    alive, has_room = live.score.ravel() > -jnp.inf, carry.step < rules.max_tokens
    known = logits[:, : len(rules.vocabulary)]
    masked = jnp.where(rules.allowed(position) & (alive & jnp.isfinite(total))[:, None], known, -jnp.inf)
    if rules.close_in_budget:
        forced = live.rows.forced | (has_room & rules.overrules(position, known, masked))
        live = live._replace(rows=live.rows._replace(forced=forced))
    logprobs = masked - jnp.where(jnp.isfinite(total), total, 0.0)[:, None]
    allowed_total = jax.nn.logsumexp(logprobs, axis=1)
    if live.score.shape[1] == 1:  # One beam is greedy: it has only its likeliest token, or all the endings.
        best, ids = greedy(masked).token, jnp.arange(masked.shape[1], dtype=jnp.int32)
        ends = (rules.is_eos(best) | ~has_room)[:, None] & rules.is_eos(ids)[None]
        logprobs = jnp.where(ends | (best[:, None] == ids[None]), logprobs, -jnp.inf)
    failed = live.by_prompt(alive & ~(total < jnp.inf)).any(axis=1, keepdims=True)
    return _Choices(carry.step, live, logprobs, allowed_total), carry.failed | failed


def _extend(search: Search, choices: _Choices) -> tuple[Beams, Int[Array, "prompts n"], list[Beams]]:
    """The best extensions that go on, the beam that each continues, and those that a stop string ends."""
    rules, live = search.rules, choices.beams
    (prompts, width), vocab = live.score.shape, len(rules.vocabulary)
    is_text = ~rules.is_eos(jnp.arange(vocab, dtype=jnp.int32)) & (choices.step < rules.max_tokens)
    scores = jnp.where(is_text[None], live.score.reshape(-1, 1) + choices.logprobs, -jnp.inf)

    def best(scores: Float[Array, "rows vocab"]) -> tuple[Beams, Int[Array, "prompts n"]]:
        score, index = lax.top_k(scores.reshape(prompts, -1), width * min(2, vocab))  # twice, as some merge
        beam, token = jnp.divmod(index, vocab)
        return _append(search, choices, beam, token.ravel(), score.ravel() > -jnp.inf)._replace(
            score=score
        ), beam

    if rules.stops is None or not live.digest.tail.size:
        return *best(scores), []
    stops = rules.stops.advance(live.rows.position.stop_state[:, None], jnp.arange(vocab)[None]) < 0
    stopping = jnp.where(stops, scores, -jnp.inf)
    # Thousands of tokens may stop one beam with the same text, so each beam's best is taken as well.
    own = _append(search, choices, _each(live), stopping.argmax(axis=1), stopping.max(axis=1) > -jnp.inf)
    own = own._replace(score=live.by_prompt(stopping.max(axis=1)))
    return *best(jnp.where(stops, -jnp.inf, scores)), [best(stopping)[0], own]


def _end(search: Search, choices: _Choices) -> Beams:
    """Each live beam once it has paid for ending."""
    rules, live = search.rules, choices.beams
    position = live.rows.position
    can_grow = ~rules.is_exhausted(position) & (choices.step < rules.max_tokens)
    if not rules.vocabulary.eos_ids:  # Nothing can be paid, and a row ends only when it must, or on an item.
        on_item = (rules.item(position) != NO_ITEM) & (live.score.shape[1] > 1)
        finish = jnp.where(live.rows.finish == RUNNING, np.int32(Finish.END), live.rows.finish)
        ended = live._replace(rows=live.rows._replace(finish=finish))
        return ended.only(live.by_prompt(rules.matched(position) & (~can_grow | on_item)))
    ids = jnp.array(rules.vocabulary.eos_ids, jnp.int32)
    endings = choices.logprobs[:, ids]
    ended = _append(search, choices, _each(live), ids[endings.argmax(axis=1)], writes=can_grow)
    return ended._replace(score=live.score + live.by_prompt(jax.nn.logsumexp(endings, axis=1)))


def _keep(carry: _Carry, grown: Beams, parent: Int[Array, "prompts n"]) -> _Carry:
    """Fills the live slots. A second tokenisation of a text gets one only if there is one to spare."""
    before, width = carry.live, carry.live.score.shape[1]
    texts = grown.texts(grown.rows.position.state)
    has_grown = grown.by_prompt(grown.digest.size > before.digest.size[before.flat(parent)])
    repeats = texts.repeats() | (has_grown & texts.is_beaten_by(carry.recent).any(axis=2))
    rank = jnp.where(grown.score > -jnp.inf, repeats.astype(jnp.int32), 2)
    kept = jnp.argsort(rank, axis=1, stable=True)[:, :width]
    live = grown.take(kept)
    newest = live.texts(live.rows.position.state)
    recent = jax.tree.map(lambda old, new: jnp.hstack([old[:, width:], new]), carry.recent, newest)
    return carry._replace(
        live=live, parent=before.flat(jnp.take_along_axis(parent, kept, axis=1)), recent=recent
    )


def _append(
    search: Search,
    choices: _Choices,
    beam: Int[Array, "prompts n"],
    token: Int[Array, "rows"],
    writes: Bool[Array, "rows"],
) -> Beams:
    """These live beams, each with one more token where `writes` holds. Their scores are left as they were."""
    rules, step, parent = search.rules, choices.step, choices.beams.flat(beam)
    rows, digest, score = choices.beams.take(beam)
    token = token.astype(jnp.int32)
    position, logprob = rules.after(rows.position, token, writes), choices.logprobs[parent, token]

    def record(history: Array, values: Array) -> Array:
        return history.at[:, step].set(jnp.where(writes, values, history[:, step]), mode="drop")

    rows = rows._replace(
        position=position,
        finish=rules.finish(position, failed=jnp.zeros_like(writes)),
        tokens=record(rows.tokens, token),
        logprobs=record(rows.logprobs, logprob - choices.allowed_total[parent]),
        model_logprobs=record(rows.model_logprobs, logprob),
    )
    digest = search.spellings.extend(digest, jnp.where(writes, token, rules.filler), position.cut)
    return Beams(rows, digest, score)


def _each(beams: Beams) -> Int[Array, "prompts n"]:
    return lax.broadcasted_iota(jnp.int32, beams.score.shape, 1)
