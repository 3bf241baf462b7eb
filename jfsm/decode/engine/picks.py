"""Turns the logits of one pass into the tokens that the pass adds to each row.

With a draft, each position picks a token with its own mask, processors and random numbers, as if the guesses
before it had been written. A row keeps its picks up to and including the first that differs from the guess.
So it gets the same tokens as in plain decoding.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jfsm._trees import snapshot
from jfsm.decode.engine.guesser import NO_GUESS
from jfsm.decode.engine.logit_stats import logit_stats
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.rows import Record, Rows, append
from jfsm.decode.engine.sampling import pick
from jfsm.decode.engine.step import Cursor
from jfsm.decode.engine.trees import GuessTree, flat
from jfsm.decode.results.generation import RUNNING


def write_one(
    request: Request,
    rows: Rows,
    uniforms: Float[Array, "batch capacity 2"],
    logits: Float[Array, "batch logits"],
) -> tuple[Int[Array, "batch"], Rows]:
    """Adds one token to every running row. Returns those tokens and the new rows."""
    rows, own = snapshot((rows, tuple(uniforms[jnp.arange(len(uniforms)), rows.cursor.length].T)))
    return _write_last(request, rows, *_pick(request, rows, rows.cursor, jnp.stack(own, axis=1), logits))


def write_many(
    request: Request,
    rows: Rows,
    uniforms: Float[Array, "batch capacity 2"],
    logits: Float[Array, "batch width logits"],
    tree: GuessTree,
) -> tuple[Int[Array, "batch"], Rows, Int[Array, "batch width"]]:
    """Adds to every running row the guesses that were right, and then one more token.

    Returns that last token, the new rows, and the pick at every node of the tree, which is `NO_GUESS` where
    no token was possible.
    """
    rules, (batch, width, _), each_row = request.rules, logits.shape, jnp.arange(len(logits))
    rows, guesses = snapshot(rows), tree.tokens[:, 1:]
    cursors = flat(tree.cursor)
    own = uniforms[each_row.repeat(width), cursors.length]
    picked = _pick(request, rows, cursors, own, logits.reshape(batch * width, -1))
    goes_on = rules.finish(cursors, jnp.zeros(batch * width, bool)) == RUNNING
    cursors, goes_on, (record, forced) = jax.tree.map(
        lambda leaf: leaf.reshape(batch, width, *leaf.shape[1:]), (cursors, goes_on, picked)
    )

    picks = jnp.where(jnp.isfinite(record.logprob), record.token, NO_GUESS)
    is_right = (picks[:, :-1] == guesses) & (goes_on & tree.is_in_chain)[:, 1:]
    offsets = jnp.arange(width - 1, dtype=jnp.int32)[None]
    accepted = jnp.where(is_right & (rows.finish == RUNNING)[:, None], width - 1, offsets).min(axis=1)
    cursor, last = jax.tree.map(lambda leaf: leaf[each_row, accepted], (cursors, (record, forced)))
    rows = rows._replace(
        cursor=cursor,
        forced=rows.forced | (forced[:, :-1] & (offsets < accepted[:, None])).any(axis=1),
        history=_with_first(rows.history, record, rows.cursor.length, accepted),
    )
    return *_write_last(request, rows, *last), picks


def _pick(
    request: Request,
    rows: Rows,
    cursor: Cursor,
    uniforms: Float[Array, "n 2"],
    logits: Float[Array, "n logits"],
) -> tuple[Record, Bool[Array, "n"]]:
    """Picks a token at each cursor. Also returns whether `close_in_budget` masked the likeliest one."""
    candidates = request.rules.candidates(cursor, logits)
    top = 0 if rows.history.top_tokens is None else rows.history.top_tokens.shape[-1]
    masked, raw = candidates.masked, candidates.raw
    found = logit_stats(masked, raw)
    draw = pick(masked, found, request.sampler, uniforms, top)
    model_logprob = raw[jnp.arange(len(raw)), draw.token] - found.raw_total
    record = Record(draw.token, draw.logprob, model_logprob, draw.top_tokens, draw.top_logprobs)
    return record, request.rules.is_forced(cursor, candidates)


def _write_last(
    request: Request, rows: Rows, record: Record, forced: Bool[Array, "batch"]
) -> tuple[Int[Array, "batch"], Rows]:
    rules, running = request.rules, rows.finish == RUNNING
    writes = running & jnp.isfinite(record.logprob)
    rows = rows._replace(forced=rows.forced | (writes & forced), steps=rows.steps + running)
    # A row that fails still gives its pick to the model, since replacing it would cost a GPU one more kernel.
    token = jnp.where(running, record.token, rules.filler)
    return token, append(rules, rows, record, writes, running & ~writes)


def _with_first(
    history: Record, records: Record, start: Int[Array, "batch"], counts: Int[Array, "batch"]
) -> Record:
    """Writes the first `counts` of each row's records into its history, from position `start` on."""
    offsets = jnp.arange(history.token.shape[1], dtype=jnp.int32)[None] - start[:, None]
    here = (offsets >= 0) & (offsets < counts[:, None])

    def write(old: Array, new: Array) -> Array:
        moved = new[jnp.arange(len(new))[:, None], offsets.clip(0, new.shape[1] - 1)]
        return jnp.where(jnp.expand_dims(here, range(2, old.ndim)), moved, old)

    return jax.tree.map(write, history, records)
