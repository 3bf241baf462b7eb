"""What a row may write next, and when it ends. Sampling, scoring and beams all go by these rules."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jfsm._errors import Error, UnsatisfiableError
from jfsm._tracing import is_traced
from jfsm.decode.constraints import Table, read_constraint
from jfsm.decode.generation import Finish
from jfsm.decode.options import read_flag, read_scalar
from jfsm.decode.sampling import greedy
from jfsm.decode.stops import StopTable, read_stops, stop_table
from jfsm.decode.thinking import Marker, marker_table
from jfsm.tokens import TokenFSM, Vocabulary
from jfsm.tokens.host_table import DEAD, NO_ITEM, UNREACHABLE

RUNNING = 0


class Position(NamedTuple):
    """Where each row stands."""

    state: Int[Array, "batch"]
    stop_state: Int[Array, "batch"]
    marker_state: Int[Array, "batch"]
    length: Int[Array, "batch"]
    thought: Int[Array, "batch"]  # the tokens before the answer, the marker's included
    ended: Bool[Array, "batch"]  # by an end-of-text id

    @property
    def stopped(self) -> Bool[Array, "batch"]:
        return self.stop_state < 0

    @property
    def cut(self) -> Int[Array, "batch"]:
        """The bytes that a stop string removes from the end of the text."""
        return jnp.maximum(~self.stop_state, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rules:
    """Values are traced, so that other constraints and budgets run the same program."""

    table: Table | None
    stops: StopTable | None
    marker: Marker | None
    max_tokens: Int[Array | np.integer, ""]
    close_in_budget: bool = dataclasses.field(metadata={"static": True})
    vocabulary: Vocabulary = dataclasses.field(metadata={"static": True})

    def begin(self, prompts: int, copies: int = 1) -> Position:
        """The position of `copies` rows for each prompt."""
        zeros = jnp.zeros(prompts * copies, jnp.int32)
        state = zeros if self.table is None else self.table._initial(prompts).repeat(copies)
        marker_state = zeros if self.marker is None else self.marker.table._initial(len(zeros))
        return Position(state, zeros, marker_state, zeros, zeros, zeros.astype(bool))

    def is_invalid(self, start: Position) -> Bool[Array, "batch"]:
        """The checks that `read_rules` makes, for values that it could not see."""
        invalid = start.ended if self.table is None else start.state == DEAD
        return invalid if self.marker is None else invalid | (self.marker.due < 0)

    def allowed(self, position: Position, *, budget: bool = True) -> Bool[Array, "#batch vocab"]:
        """The tokens that may come next. Without `budget`, as if there were no `close_in_budget`."""
        left = self.max_tokens - position.length if budget and self.close_in_budget else None
        allowed = jnp.ones((1, len(self.vocabulary)), bool)
        if self.table is not None:
            is_eos = self.is_eos(jnp.arange(len(self.vocabulary), dtype=jnp.int32))
            text = self.table._text_mask(position.state, left)
            allowed = jnp.where(is_eos[None], self.matched(position)[:, None], text)
        if self.marker is None:
            return allowed
        within = (
            jnp.full_like(position.length, UNREACHABLE) if left is None else left - self._distance(position)
        )
        thoughts = self.marker.allowed(position.marker_state, position.length, within)
        return jnp.where(self.is_thinking(position)[:, None], thoughts, allowed)

    def overrules(
        self, position: Position, logits: Float[Array, "batch vocab"], masked: Float[Array, "batch vocab"]
    ) -> Bool[Array, "batch"]:
        """Whether the budget has masked the token that the constraint alone makes likeliest."""
        wish = greedy(jnp.where(self.allowed(position, budget=False), logits, -jnp.inf)).token
        return masked[jnp.arange(len(wish)), wish] == -jnp.inf

    def after(self, position: Position, token: Int[Array, "batch"], writes: Bool[Array, "batch"]) -> Position:
        """The position once the rows in `writes` have taken their token."""
        thinks = writes & self.is_thinking(position)
        ends = writes & ~thinks & self.is_eos(token)
        answers = writes & ~thinks & ~ends
        state, stop_state, marker_state, length, thought, ended = position
        if self.table is not None:
            state = jnp.where(answers, self.table._next(state, token), state)
        if self.stops is not None:
            stop_state = jnp.where(
                answers & ~position.stopped, self.stops.advance(stop_state, token), stop_state
            )
        if self.marker is not None:
            marker_state = jnp.where(thinks, self.marker.table._next(marker_state, token), marker_state)
        length, thought = length + writes.astype(jnp.int32), thought + thinks.astype(jnp.int32)
        return Position(state, stop_state, marker_state, length, thought, ended | ends)

    def finish(self, position: Position, failed: Bool[Array, "batch"]) -> Int[Array, "batch"]:
        """The first reason to finish that holds, or `RUNNING`."""
        reasons = {
            Finish.ERROR: failed,
            Finish.STOP: position.stopped,
            Finish.END: position.ended | self.is_exhausted(position),
            Finish.LENGTH: position.length >= self.max_tokens,
        }
        finish = jnp.int32(RUNNING)
        for reason, holds in reversed(reasons.items()):
            finish = jnp.where(holds, np.int32(reason), finish)
        return finish

    def matched(self, position: Position) -> Bool[Array, "batch"]:
        return self._distance(position) == 0

    def item(self, position: Position) -> Int[Array, "batch"]:
        return (
            jnp.full_like(position.state, NO_ITEM)
            if self.table is None
            else self.table._item_of(position.state)
        )

    def is_free(self, position: Position) -> Bool[Array, "batch"]:
        """Whether a row has no constraint. In a table, only such a row has a move for end-of-text."""
        if self.table is None or not self.vocabulary.eos_ids:
            return jnp.full_like(position.ended, self.table is None)
        return self.table._next(position.state, jnp.full_like(position.state, self.filler)) != DEAD

    def is_exhausted(self, position: Position) -> Bool[Array, "batch"]:
        """Whether only end-of-text could follow."""
        if self.table is None:
            return jnp.zeros_like(position.ended)
        return self.table._is_final(position.state) & ~self.is_thinking(position)

    def is_thinking(self, position: Position) -> Bool[Array, "batch"]:
        return (
            jnp.zeros_like(position.ended)
            if self.marker is None
            else self.marker.is_pending(position.marker_state)
        )

    def is_eos(self, tokens: Int[Array, "n"]) -> Bool[Array, "n"]:
        return functools.reduce(
            jnp.logical_or, (tokens == id_ for id_ in self.vocabulary.eos_ids), tokens < 0
        )

    @property
    def filler(self) -> int:
        """The id that fills a row up past its end."""
        return self.vocabulary.eos_ids[0] if self.vocabulary.eos_ids else 0

    def _distance(self, position: Position) -> Int[Array, "batch"]:
        return (
            jnp.zeros_like(position.state) if self.table is None else self.table._distance_of(position.state)
        )


def read_rules(
    fsm: Any,
    batch_size: int,
    vocabulary: Vocabulary,
    *,
    max_tokens: int,
    stop_at: Any,
    include_stop: bool = True,
    close_in_budget: bool = False,
    think_until: Any = None,
    think_tokens: Any = None,
) -> Rules:
    stops, include_stop = read_stops(stop_at), read_flag("include_stop", include_stop)
    close_in_budget = read_flag("close_in_budget", close_in_budget)
    marker = _read_marker(think_until, think_tokens, vocabulary)
    table = read_constraint(fsm, batch_size, vocabulary)
    if close_in_budget:
        _check_budget(table, marker, max_tokens)
    # A constrained call always takes a stop table, so that adding a stop string compiles nothing.
    stopping = stop_table(stops, include_stop, vocabulary) if stops or table is not None else None
    return Rules(table, stopping, marker, np.int32(max_tokens), close_in_budget, vocabulary)


def _read_marker(think_until: Any, think_tokens: Any, vocabulary: Vocabulary) -> Marker | None:
    if think_until is None:
        if think_tokens is not None:
            raise Error("`think_tokens` needs `think_until`, the marker that ends the thinking.")
        return None
    table, size = marker_table(think_until, vocabulary)
    return Marker(
        table,
        np.int32(size),
        read_scalar("think_tokens", UNREACHABLE if think_tokens is None else think_tokens),
    )


def _check_budget(table: Table | None, marker: Marker | None, max_tokens: int) -> None:
    answer = table._fewest_tokens if isinstance(table, TokenFSM) and not is_traced(table) else 0
    needed = np.ravel(answer).astype(np.int64)
    needed += 0 if marker is None else marker.table._fewest_tokens
    if needed.max() > max_tokens:
        where = f" of row {needed.argmax()}" if len(needed) > 1 else ""
        raise UnsatisfiableError(
            f"No match fits in max_tokens={max_tokens}, as `close_in_budget` asks: the shortest{where} "
            f"takes {needed.max()} tokens{'' if marker is None else ', with the marker of `think_until`'}."
        )
