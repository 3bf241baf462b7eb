"""Beam search as one compiled loop.

Each prompt has `width` live beams and a pool of its `width` best finished texts. A step ends each beam
where it may, extends the beams by their likeliest tokens, and keeps the best of both kinds.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PyTree

from jfsm.decode.engine.driver import Progress, Until, repeat_while
from jfsm.decode.engine.logit_stats import likeliest
from jfsm.decode.engine.reading import prefixes_of
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import Record, append, first_rows, with_scores
from jfsm.decode.engine.sampling import largest
from jfsm.decode.engine.step import Cursor, Rules
from jfsm.decode.model import AdaptedModel
from jfsm.decode.results.generation import RUNNING, Finish, Generation
from jfsm.decode.search.beam_rows import Beams, Texts, best_distinct, joined
from jfsm.decode.search.text_digest import Digest, extended, with_special
from jfsm.tokens import NO_ITEM, Spellings

_REMEMBERED_STEPS = 4  # Two tokenisations of a text seldom differ by more tokens than this.


class _Search(NamedTuple):
    rules: Rules
    spellings: Spellings
    length_penalty: Float[Array, ""] | np.float32

    def penalised(self, beams: Beams, length: Int[Array, "..."]) -> Beams:
        return beams._replace(score=beams.score / jnp.float32(length) ** self.length_penalty)


class _BeamState(NamedTuple):
    step: Int[Array, ""]
    cache: PyTree
    live: Beams
    parent: Int[Array, "rows"]  # the row of the cache that each live beam continues
    recent: Texts  # those of the live beams of the last few steps
    pool: Beams
    failed: Bool[Array, "prompts 1"]


class _Choices(NamedTuple):
    """What the live beams may write at one step."""

    has_room: Bool[Array, "rows"]
    beams: Beams
    logprobs: Float[Array, "rows vocab"]  # the model's, or -inf
    allowed_total: Float[Array, "rows"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """A `Loop`, in which a prompt's samples are its beams."""

    spellings: Spellings
    length_penalty: Float[Array, ""] | np.float32
    reach: int = dataclasses.field(metadata={"static": True})  # at least the longest stop string's size, or 0

    def begin(self, model: AdaptedModel, request: Request, sizes: Sizes, logits: Array) -> _BeamState:
        rows, each_row = first_rows(request, sizes, len(logits)), jnp.arange(len(logits), dtype=jnp.int32)
        scores = jnp.full((len(request.unread), sizes.copies), -jnp.inf, jnp.float32)
        empty = Beams(rows, Digest.empty(len(logits), self.reach), scores)
        carry = _BeamState(
            step=jnp.int32(0),
            cache=None,
            live=empty._replace(score=scores.at[:, 0].set(0.0)),
            parent=each_row,
            recent=jax.tree.map(lambda leaf: leaf.repeat(_REMEMBERED_STEPS, axis=1), empty.texts(each_row)),
            pool=empty,
            failed=empty.by_prompt(rows.finish)[:, :1] == Finish.ERROR,
        )
        return _select(_Search(request.rules, self.spellings, self.length_penalty), carry, logits)

    def run(
        self, model: AdaptedModel, request: Request, sizes: Sizes, carry: _BeamState, until: Until
    ) -> _BeamState:
        def step(carry: _BeamState) -> _BeamState:
            token = carry.live.rows.history.token[:, carry.step - 1]
            cache = model.reorder(carry.cache, carry.parent, carry.step - 1, sizes.capacity)
            logits, cache = model.step(token, cache, prefixes_of(request.pasts))
            search = _Search(request.rules, self.spellings, self.length_penalty)
            return _select(search, carry._replace(cache=cache), logits)

        return repeat_while(lambda carry: until.allows(self.progress(sizes, carry)), step, carry)

    def progress(self, sizes: Sizes, carry: _BeamState) -> Progress:
        return Progress((carry.live.score > -jnp.inf).any(), carry.step, carry.step)

    def results(self, request: Request, sizes: Sizes, carry: _BeamState) -> Generation:
        pool = carry.pool.only(~carry.failed)
        return with_scores(request, sizes, pool.rows, pool.score.ravel())


def _select(search: _Search, carry: _BeamState, logits: Float[Array, "rows logits"]) -> _BeamState:
    """One step of the search, given each live beam's next logits."""
    rules, step = search.rules, carry.step
    limit = jnp.asarray(rules.limit(len(carry.failed)))[:, None]
    choices, failed = _read_choices(rules, carry, logits)
    grown, parent, stopped = _extend(search, choices)
    ended = _end(search, choices)

    # Under a constraint every ending counts. In free text the shortest would then always win, so there it
    # must be as likely as one of the extensions.
    constrained = carry.live.by_prompt(rules.status(carry.live.rows.cursor).constrained)[:, :1]
    bar = jnp.where(constrained, -jnp.inf, grown.score[:, -1:])
    finished = joined([ended, *stopped])
    finished = search.penalised(finished.only(finished.score >= bar), step + 1)
    # A text that `max_tokens` cut short of a match is a result only when there is no other.
    has_none = (jnp.hstack([carry.pool.score, finished.score]) == -jnp.inf).all(axis=1, keepdims=True)
    unfinished = search.penalised(choices.beams.only(has_none & (step >= limit)), step + 1)
    pool = best_distinct(joined([carry.pool, finished, unfinished]), carry.pool.score.shape[1], rules)

    # Scores only fall, so a beam that cannot pass the pool's worst at any length is done.
    best_possible = jnp.maximum(*(search.penalised(grown, length).score for length in (step + 2, limit + 1)))
    carry = carry._replace(step=step + 1, pool=pool, failed=failed)
    return _keep(rules, carry, grown.only(~failed & (best_possible > pool.score[:, -1:])), parent)


def _read_choices(
    rules: Rules, carry: _BeamState, logits: Float[Array, "rows logits"]
) -> tuple[_Choices, Bool[Array, "prompts 1"]]:
    """The choices, and which prompts have met a NaN or +inf by now."""
    live, cursor = carry.live, carry.live.rows.cursor
    candidates = rules.candidates(cursor, logits)
    total = jax.nn.logsumexp(candidates.raw, axis=1)
    alive, has_room = live.score.ravel() > -jnp.inf, carry.step < rules.limit(len(logits))
    forced = live.rows.forced | (has_room & rules.is_forced(cursor, candidates))
    live = live._replace(rows=live.rows._replace(forced=forced))
    masked = jnp.where((alive & jnp.isfinite(total))[:, None], candidates.masked, -jnp.inf)
    logprobs = masked - jnp.where(jnp.isfinite(total), total, 0.0)[:, None]
    allowed_total = jax.nn.logsumexp(logprobs, axis=1)
    if live.score.shape[1] == 1:  # One beam is greedy: it has only its likeliest token, or all the endings.
        best, ids = likeliest(masked)[0], jnp.arange(masked.shape[1], dtype=jnp.int32)
        ends = (rules.is_eos()[best] | ~has_room)[:, None] & rules.is_eos()[None]
        logprobs = jnp.where(ends | (best[:, None] == ids[None]), logprobs, -jnp.inf)
    failed = live.by_prompt(alive & ~(total < jnp.inf)).any(axis=1, keepdims=True)
    return _Choices(has_room, live, logprobs, allowed_total), carry.failed | failed


def _extend(search: _Search, choices: _Choices) -> tuple[Beams, Int[Array, "prompts n"], list[Beams]]:
    """The best extensions that go on, the beam that each continues, and those that a stop string ends."""
    rules, live = search.rules, choices.beams
    (prompts, width), vocab = live.score.shape, len(rules.vocabulary)
    is_text = ~rules.is_eos()[None] & choices.has_room[:, None]
    scores = jnp.where(is_text, live.score.reshape(-1, 1) + choices.logprobs, -jnp.inf)

    def best(scores: Float[Array, "rows vocab"]) -> tuple[Beams, Int[Array, "prompts n"]]:
        score, index = largest(scores.reshape(prompts, -1), width * min(2, vocab))  # twice, as some merge
        beam, token = jnp.divmod(index, vocab)
        grown = _append(search, choices, beam, token.ravel(), score.ravel() > -jnp.inf)
        return grown._replace(score=score), beam

    if not live.digest.tail.size:
        return *best(scores), []
    stops = _stopping_tokens(rules, live.rows.cursor)
    stopping = jnp.where(stops, scores, -jnp.inf)
    # Thousands of tokens may stop one beam with the same text, so each beam's best is taken as well.
    own = _append(search, choices, _each(live), stopping.argmax(axis=1), stopping.max(axis=1) > -jnp.inf)
    own = own._replace(score=live.by_prompt(stopping.max(axis=1)))
    return *best(jnp.where(stops, -jnp.inf, scores)), [best(stopping)[0], own]


def _stopping_tokens(rules: Rules, cursor: Cursor) -> Bool[Array, "rows vocab"]:
    def stops(token: Int[Array, ""]) -> Bool[Array, "rows"]:
        state = rules.matcher.advance(cursor.matcher, jnp.full_like(cursor.length, token))
        return rules.status(cursor._replace(matcher=state)).stopped

    return jax.vmap(stops, out_axes=1)(jnp.arange(len(rules.vocabulary), dtype=jnp.int32))


def _end(search: _Search, choices: _Choices) -> Beams:
    """Returns each live beam as if it ended here, with the log-probability of end-of-text in its score."""
    rules, live = search.rules, choices.beams
    status = rules.status(live.rows.cursor)
    can_grow = ~status.exhausted & choices.has_room
    # Without end-of-text ids, ending is free. A row ends only when it must, or on an item.
    if not rules.vocabulary.eos_ids:
        on_item = (status.item != NO_ITEM) & (live.score.shape[1] > 1)
        finish = jnp.where(live.rows.finish == RUNNING, np.int32(Finish.END), live.rows.finish)
        ended = live._replace(rows=live.rows._replace(finish=finish))
        return ended.only(live.by_prompt(status.matched & (~can_grow | on_item)))
    ids = jnp.array(rules.vocabulary.eos_ids, jnp.int32)
    endings = choices.logprobs[:, ids]
    ended = _append(search, choices, _each(live), ids[endings.argmax(axis=1)], writes=can_grow)
    return ended._replace(score=live.score + live.by_prompt(jax.nn.logsumexp(endings, axis=1)))


def _keep(rules: Rules, carry: _BeamState, grown: Beams, parent: Int[Array, "prompts n"]) -> _BeamState:
    """Chooses the next live beams. A second tokenisation of a text is kept only if a slot is left over."""
    before, width = carry.live, carry.live.score.shape[1]
    texts = grown.texts(rules.status(grown.rows.cursor).tag)
    has_grown = grown.by_prompt(grown.digest.size > before.digest.size[before.flat(parent)])
    repeats = texts.repeats() | (has_grown & texts.is_beaten_by(carry.recent).any(axis=2))
    rank = jnp.where(grown.score > -jnp.inf, repeats.astype(jnp.int32), 2)
    kept = jnp.argsort(rank, axis=1, stable=True)[:, :width]
    live = grown.take(kept)
    newest = live.texts(rules.status(live.rows.cursor).tag)
    recent = jax.tree.map(lambda old, new: jnp.hstack([old[:, width:], new]), carry.recent, newest)
    return carry._replace(
        live=live, parent=before.flat(jnp.take_along_axis(parent, kept, axis=1)), recent=recent
    )


def _append(
    search: _Search,
    choices: _Choices,
    beam: Int[Array, "prompts n"],
    token: Int[Array, "rows"],
    writes: Bool[Array, "rows"],
) -> Beams:
    """These live beams, each with one more token where `writes` holds. Their scores are left as they were."""
    rules, parent = search.rules, choices.beams.flat(beam)
    rows, digest, score = choices.beams.take(beam)
    token = token.astype(jnp.int32)
    logprob = choices.logprobs[parent, token]
    record = Record(token, logprob - choices.allowed_total[parent], logprob)
    rows = append(rules, rows._replace(steps=rows.steps + 1), record, writes, fails=jnp.zeros_like(writes))
    status = rules.status(rows.cursor)
    digest = extended(digest, search.spellings, jnp.where(writes, token, rules.filler), status.cut_bytes)
    is_named = writes & status.constrained & ~status.ended & (search.spellings.size[token] == 0)
    return Beams(rows, with_special(digest, token, is_named), score)


def _each(beams: Beams) -> Int[Array, "prompts n"]:
    return lax.broadcasted_iota(jnp.int32, beams.score.shape, 1)
