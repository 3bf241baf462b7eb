"""Finishes the last few rows of a large batch in a small batch, with speculative decoding.

A large batch has no spare compute for guesses. Once most of its rows have finished, the others move to a
smaller batch, and the freed width of each pass checks drafts.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from jfsm.decode.engine.drafts import Learnt, next_draft
from jfsm.decode.engine.driver import Progress, Until
from jfsm.decode.engine.guesser import NO_GUESS, RECENT, Node, Outcome
from jfsm.decode.engine.loop import Sampling
from jfsm.decode.engine.passes import Carry, first_drafter
from jfsm.decode.engine.reading import Past, members_of
from jfsm.decode.engine.request import Drafting, Request, Sizes
from jfsm.decode.engine.rows import Rows, as_generation
from jfsm.decode.model import AdaptedModel
from jfsm.decode.results.generation import Generation


class Stragglers(NamedTuple):
    carry: Carry
    chosen: Int[Array, "few"]  # their indices among all the rows
    # The stragglers' copies of each shared prefix, or None for a prefix of so few rows that it stays shared.
    prefixes: tuple[Past | None, ...]
    rows: Rows  # all the rows, as they were when the stragglers left
    kept: PyTree  # with `keep_cache`, the cache of all the rows


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tail:
    """The `Loop` that takes the last `few` rows over from `Sampling`."""

    few: int
    drafting: Drafting

    def begin(self, model: AdaptedModel, request: Request, sizes: Sizes, whole: Carry) -> Stragglers:
        chosen = jnp.argsort(~whole.batch.running, stable=True)[: self.few].astype(jnp.int32)
        own, batch = _request_of(request, sizes, chosen), jax.tree.map(lambda leaf: leaf[chosen], whole.batch)
        drafter = first_drafter(own, batch, self.drafting, None)
        drafter = drafter._replace(learnt=_learn_from_rows(own, drafter.learnt, whole.batch.rows))
        drafter = next_draft(own, batch, drafter, self.drafting)

        def copied(past: Past) -> Past | None:
            if _rows_of(past) <= self.few:
                return None
            return Past(model.take(past.cache, jnp.asarray(past.row)[chosen]), jnp.arange(self.few), True)

        carry = Carry(whole.step, model.take(whole.cache, chosen), batch, drafter)
        kept = whole.cache if sizes.keep_cache else None
        return Stragglers(carry, chosen, tuple(map(copied, request.pasts)), whole.batch.rows, kept)

    def run(
        self, model: AdaptedModel, request: Request, sizes: Sizes, state: Stragglers, until: Until
    ) -> Stragglers:
        pairs = zip(state.prefixes, request.pasts, strict=True)
        pasts = tuple(own or _shared_by(shared, state.chosen) for own, shared in pairs)
        own = _request_of(request, sizes, state.chosen)._replace(pasts=pasts)
        carry = Sampling().run(
            model, own, dataclasses.replace(sizes, drafting=self.drafting), state.carry, until
        )
        kept = model.put(state.kept, state.chosen, carry.cache) if sizes.keep_cache else None
        return state._replace(carry=carry, kept=kept)

    def progress(self, sizes: Sizes, state: Stragglers) -> Progress:
        return Sampling().progress(sizes, state.carry)

    def results(self, request: Request, sizes: Sizes, state: Stragglers) -> Generation:
        rows = jax.tree.map(
            lambda old, new: old.at[state.chosen].set(new), state.rows, state.carry.batch.rows
        )
        return as_generation(request.rules, rows)


def _rows_of(past: Past) -> int:
    return len(jax.tree.leaves(past.cache)[0])


def _shared_by(past: Past, rows: Int[Array, "few"]) -> Past:
    count, row = _rows_of(past), jnp.asarray(past.row)[rows]
    group = len(past.row) // count if past.members is None else past.members.shape[1]
    return Past(past.cache, row, True, None if count == 1 else members_of(row, count, min(group, len(rows))))


def _request_of(request: Request, sizes: Sizes, rows: Int[Array, "few"]) -> Request:
    return request._replace(pasts=()).take(rows // sizes.copies)


def _learn_from_rows(request: Request, learnt: Learnt, rows: Rows) -> Learnt:
    """Teaches the guessers what all the rows have written, since the large batch ran without guessers.

    The constraint's state at each earlier token was not kept, so the guessers get only the tokens.
    """
    tokens = rows.history.token
    length = jnp.broadcast_to(jnp.arange(tokens.shape[1], dtype=jnp.int32)[None], tokens.shape)
    before = jnp.pad(tokens, ((0, 0), (RECENT, 0)))
    recent = before[:, np.arange(tokens.shape[1])[:, None] + np.arange(RECENT)[None]]
    zeros, is_written = jnp.zeros_like(tokens), length < rows.cursor.length[:, None]
    nodes = Node(length, recent, jnp.full_like(tokens, np.iinfo(np.int32).min), zeros, zeros)
    outcome = Outcome(nodes, jnp.where(is_written, tokens, NO_GUESS), is_written, zeros > 0)
    pairs = zip(request.guessers, learnt.memories, strict=True)
    return learnt._replace(memories=tuple(guesser.learn(memory, outcome) for guesser, memory in pairs))
