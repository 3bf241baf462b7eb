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
from jaxtyping import Bool, Float, Int, PyTree, UInt32

from jfsm._meshes import on_mesh
from jfsm.decode.generation import Finish, Generation
from jfsm.decode.loop import Rows, as_generation, first_rows
from jfsm.decode.options import is_in_range
from jfsm.decode.prompts import Prompts
from jfsm.decode.protocol import Model, prefill_copies, read_logits, take_rows
from jfsm.decode.rules import RUNNING, Rules
from jfsm.decode.text_digest import Digest, Spellings
from jfsm.tokens.host_table import NO_ITEM

_REMEMBERED_STEPS = 4  # Two tokenisations of a text seldom differ by more tokens than this.


class Search(NamedTuple):
    """What a call asks for. All of it is traced."""

    prompts: Prompts
    rules: Rules
    spellings: Spellings
    length_penalty: Float[Array | np.floating, ""]


class _Beams(NamedTuple):
    """The same number of rows for each prompt, one prompt after another."""

    rows: Rows
    digest: Digest
    score: Float[Array, "rows"]  # -inf in an empty slot

    def take(self, index: Int[Array, "prompts n"]) -> "_Beams":
        """For each prompt, the rows at these places among its own."""
        return jax.tree.map(lambda leaf: leaf[_flat(index, len(self.score))], self)


class _Texts(NamedTuple):
    key: UInt32[Array, "prompts n 4"]  # the digest, and a tag that tells apart items with the same text
    score: Float[Array, "prompts n"]

    @classmethod
    def of(cls, beams: _Beams, tag: Int[Array, "rows"], prompts: int) -> "_Texts":
        key = jnp.column_stack([beams.digest.sums, tag.astype(jnp.uint32)])
        return cls(key.reshape(prompts, -1, key.shape[1]), beams.score.reshape(prompts, -1))

    def is_beaten_by(self, others: "_Texts") -> Bool[Array, "prompts n others"]:
        """Whether the other is the same text, with at least this score."""
        lanes = (self.key[:, :, None, lane] == others.key[:, None, :, lane] for lane in range(4))
        return functools.reduce(jnp.logical_and, lanes, self.score[:, :, None] <= others.score[:, None, :])

    def repeats(self) -> Bool[Array, "prompts n"]:
        """Of texts in order of score: whether an earlier one is the same."""
        return jnp.tril(self.is_beaten_by(self), -1).any(axis=2)


class _Carry(NamedTuple):
    step: Int[Array, ""]
    cache: PyTree
    live: _Beams
    parent: Int[Array, "rows"]  # the row of the cache that each live beam continues
    recent: _Texts  # those of the live beams of the last few steps
    pool: _Beams
    failed: Bool[Array, "prompts"]


@functools.partial(jax.jit, static_argnames=("width", "capacity", "reach"))
@on_mesh
def beam_loop(params: Model, search: Search, width: int, capacity: int, reach: int) -> Generation:
    params, search = lax.stop_gradient((params, search))
    rules, prompts = search.rules, len(search.prompts.tokens)
    rows = first_rows(
        search.prompts, rules, width, capacity, is_in_range("length_penalty", search.length_penalty)
    )
    each_row = jnp.arange(prompts * width, dtype=jnp.int32)
    empty = _Beams(rows, Digest.empty(len(each_row), reach), jnp.full(len(each_row), -jnp.inf, jnp.float32))
    first = empty._replace(score=empty.score.at[::width].set(0.0))

    def step(carry: _Carry) -> _Carry:
        token = carry.live.rows.tokens[:, carry.step - 1]
        logits, cache = params.step(token, take_rows(params, carry.cache, carry.parent))
        return _select(search, carry._replace(cache=cache), logits)

    logits, cache = prefill_copies(params, search.prompts, capacity, width)
    recent = jax.tree.map(lambda leaf: leaf.repeat(_REMEMBERED_STEPS, 1), _Texts.of(empty, each_row, prompts))
    carry = _Carry(jnp.int32(0), cache, first, each_row, recent, empty, rows.finish[::width] == Finish.ERROR)
    carry = lax.while_loop(
        lambda carry: (carry.live.score > -jnp.inf).any(), step, _select(search, carry, logits)
    )

    filled = (carry.pool.score > -jnp.inf) & ~carry.failed.repeat(width)
    blank = empty._replace(rows=rows._replace(finish=jnp.full_like(rows.finish, Finish.ERROR)))
    results = jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(filled, range(1, a.ndim)), a, b), carry.pool, blank
    )
    generation = as_generation(results.rows, rules)
    item = jnp.where(filled, generation.item, NO_ITEM)
    return dataclasses.replace(
        generation, matched=generation.matched & filled, item=item, scores=results.score
    )


def _select(search: Search, carry: _Carry, logits: Float[Array, "rows logits"]) -> _Carry:
    """One step of the search, given each live beam's next logits."""
    rules, live, prompts = search.rules, carry.live, len(carry.failed)
    width = len(live.score) // prompts

    def by_prompt(values: Array) -> Array:
        return values.reshape(prompts, -1)

    logits = read_logits(logits, len(live.score), rules.vocabulary)
    total = jax.nn.logsumexp(logits, axis=1)
    alive = live.score > -jnp.inf
    failed = carry.failed | by_prompt(alive & ~(total < jnp.inf)).any(axis=1)
    known = logits[:, : len(rules.vocabulary)]
    allowed = rules.allowed(live.rows.position)
    logprobs = jnp.where(allowed & (alive & jnp.isfinite(total))[:, None], known - total[:, None], -jnp.inf)
    allowed_total = jax.nn.logsumexp(logprobs, axis=1)
    if rules.close_in_budget:
        forced = rules.overrules(live.rows.position, known, logprobs) & (carry.step < rules.max_tokens)
        live = live._replace(rows=live.rows._replace(forced=live.rows.forced | forced))

    is_text = ~rules.is_eos(jnp.arange(len(rules.vocabulary), dtype=jnp.int32)) & (
        carry.step < rules.max_tokens
    )
    extensions = by_prompt(jnp.where(is_text[None], live.score[:, None] + logprobs, -jnp.inf))
    score, index = lax.top_k(extensions, min(2 * width, extensions.shape[1]))  # twice, as some stop or merge
    beam, token = jnp.divmod(index, len(rules.vocabulary))
    parent = _flat(beam, len(alive))
    grown = _append(
        search,
        live.take(beam),
        token.ravel(),
        logprobs[parent, token.ravel()],
        allowed_total[parent],
        carry.step,
        score.ravel() > -jnp.inf,
    )
    grown = grown._replace(score=score.ravel())
    stopped = by_prompt(grown.rows.position.stopped)

    # Every ending counts where the constraint narrows the choice. In free text the shortest would then always
    # win, so it must be as likely as some candidate. One beam is greedy, and takes only the likeliest.
    ended, likelihood = _end(search, live, logprobs, allowed_total, carry.step)
    is_free = by_prompt(jnp.broadcast_to(allowed.all(axis=1), alive.shape))[:, :1]
    bar = jnp.where(is_free, score[:, -1:], -jnp.inf)
    if width == 1:
        bar = jnp.maximum(by_prompt(likelihood), score[:, :1])
    endings = jnp.where(by_prompt(likelihood) >= bar, by_prompt(ended.score), -jnp.inf)
    stops = jnp.where(stopped & (score >= bar), score, -jnp.inf)
    # A text that `max_tokens` cut short of a match is a result only when there is no other.
    nothing_else = (jnp.hstack([by_prompt(carry.pool.score), endings]) == -jnp.inf).all(axis=1, keepdims=True)
    endings = jnp.where(nothing_else & (carry.step >= rules.max_tokens), by_prompt(live.score), endings)

    def penalised(scores: Array, length: Int[Array | np.integer, ""]) -> Array:
        return scores / jnp.float32(length) ** search.length_penalty

    finished = (
        carry.pool,
        ended._replace(score=penalised(endings, carry.step + 1).ravel()),
        grown._replace(score=penalised(stops, carry.step + 1).ravel()),
    )
    pool = _best_distinct(rules, jax.tree.map(functools.partial(_join, prompts), *finished), prompts, width)

    # Scores only fall, so a beam that cannot pass the pool's worst at any length is done.
    worst = by_prompt(pool.score)[:, -1:]
    hope = jnp.maximum(penalised(score, carry.step + 2), penalised(score, rules.max_tokens + 1))
    goes_on = ~stopped & ~failed[:, None] & (hope > worst) & ((width > 1) | (worst == -jnp.inf))
    # A second tokenisation of a text is merged into the better one, unless there is a slot to spare.
    texts = _Texts.of(grown, grown.rows.position.state, prompts)
    has_grown = by_prompt(grown.digest.size > live.digest.size[parent])
    repeats = texts.repeats() | (has_grown & texts.is_beaten_by(carry.recent).any(axis=2))
    kept = jnp.argsort(jnp.where(goes_on, repeats.astype(jnp.int32), 2), axis=1, stable=True)[:, :width]
    live = grown._replace(score=jnp.where(goes_on, score, -jnp.inf).ravel()).take(kept)
    texts = _Texts.of(live, live.rows.position.state, prompts)
    recent = jax.tree.map(lambda old, new: jnp.hstack([old[:, width:], new]), carry.recent, texts)
    return _Carry(carry.step + 1, carry.cache, live, parent[_flat(kept, len(parent))], recent, pool, failed)


def _append(
    search: Search,
    beams: _Beams,
    token: Int[Array, "rows"],
    logprob: Float[Array, "rows"],
    allowed_total: Float[Array, "rows"],
    step: Int[Array, ""],
    writes: Bool[Array, "rows"],
) -> _Beams:
    """Writes a token in the rows of `writes`. Leaves the scores as they are."""
    rules, rows = search.rules, beams.rows
    position = rules.after(rows.position, token, writes)

    def record(history: Array, values: Array) -> Array:
        return history.at[:, step].set(jnp.where(writes, values, history[:, step]), mode="drop")

    rows = rows._replace(
        position=position,
        finish=rules.finish(position, failed=jnp.zeros_like(writes)),
        tokens=record(rows.tokens, token),
        logprobs=record(rows.logprobs, logprob - allowed_total),
        model_logprobs=record(rows.model_logprobs, logprob),
    )
    digest = search.spellings.extend(beams.digest, jnp.where(writes, token, rules.filler), position.cut)
    return _Beams(rows, digest, beams.score)


def _end(
    search: Search,
    live: _Beams,
    logprobs: Float[Array, "rows vocab"],
    allowed_total: Float[Array, "rows"],
    step: Int[Array, ""],
) -> tuple[_Beams, Float[Array, "rows"]]:
    """Each beam once it has paid for ending, and its score with only the likeliest end-of-text id."""
    rules, position = search.rules, live.rows.position
    can_grow = ~rules.is_exhausted(position) & (step < rules.max_tokens)
    if not rules.vocabulary.eos_ids:  # Nothing can be paid, and a row ends only when it must, or on an item.
        score = jnp.where(
            rules.matched(position) & (~can_grow | (rules.item(position) >= 0)), live.score, -jnp.inf
        )
        finish = jnp.where(live.rows.finish == RUNNING, np.int32(Finish.END), live.rows.finish)
        return _Beams(live.rows._replace(finish=finish), live.digest, score), score
    ids = jnp.array(rules.vocabulary.eos_ids, jnp.int32)
    endings = logprobs[:, ids]
    ended = _append(
        search, live, ids[endings.argmax(axis=1)], endings.max(axis=1), allowed_total, step, can_grow
    )
    return ended._replace(score=live.score + jax.nn.logsumexp(endings, axis=1)), live.score + endings.max(
        axis=1
    )


def _best_distinct(rules: Rules, beams: _Beams, prompts: int, width: int) -> _Beams:
    """The `width` best texts of each prompt, each with its best tokenisation."""
    score, order = lax.top_k(beams.score.reshape(prompts, -1), len(beams.score) // prompts)
    ordered = beams.take(order)
    repeats = _Texts.of(ordered, rules.item(ordered.rows.position), prompts).repeats()
    score, kept = lax.top_k(jnp.where(repeats, -jnp.inf, score), width)
    return beams.take(jnp.take_along_axis(order, kept, axis=1))._replace(score=score.ravel())


def _join(prompts: int, *leaves: Array) -> Array:
    rest = leaves[0].shape[1:]
    joined = jnp.concatenate([leaf.reshape(prompts, len(leaf) // prompts, *rest) for leaf in leaves], axis=1)
    return joined.reshape(sum(map(len, leaves)), *rest)


def _flat(index: Int[Array, "prompts n"], rows: int) -> Int[Array, "prompts*n"]:
    return (
        (index + jnp.arange(0, rows, rows // len(index), dtype=jnp.int32)[:, None]).astype(jnp.int32).ravel()
    )
