"""The free text before an answer, as a small table that ends at its marker."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm._errors import UnsatisfiableError
from jfsm.automata import DEAD, START
from jfsm.matchers.matcher import Status
from jfsm.matchers.stops import as_edges, search_automaton
from jfsm.tokens import (
    UNREACHABLE,
    HostTable,
    State,
    TokenFSM,
    Vocabulary,
    table_from_host,
    token_classes,
    without_bytes,
)


class _Thought(NamedTuple):
    search: State
    length: Int[Array, "batch"]


class Marker(NamedTuple):
    """Matches any text that ends at the first marker, none of which is part of a result's `.text`.

    State `START + 2 * n` has seen the marker's first n bytes, and lets the row write on freely. The state
    after it is its strict twin, which allows only the rest of the marker. Both have the twin's distance, so a
    row can always be forced from where it stands.
    """

    table: TokenFSM
    size: Int[Array, ""] | np.int32  # the bytes that it takes up in the text
    due: Int[Array, ""] | np.int32  # it is forced after this many tokens

    def init(self, prompts: int) -> _Thought:
        return _Thought(self.table.init(prompts), jnp.zeros(prompts, jnp.int32))

    def allowed(self, state: _Thought, tokens_left: Int[Array, "batch"] | None) -> Bool[Array, "batch vocab"]:
        overdue = state.length >= self.due
        within = jnp.where(overdue, self.table.distance(state.search), UNREACHABLE)
        within = within if tokens_left is None else jnp.minimum(within, tokens_left)
        return self.table.allowed(
            State(state.search.position + overdue.astype(jnp.int32)), tokens_left=within
        )

    def advance(self, state: _Thought, tokens: Int[Array, "batch"]) -> _Thought:
        return _Thought(self.table.advance(state.search, tokens), state.length + 1)

    def status(self, state: _Thought) -> Status:
        distance = self.table.distance(state.search)
        return Status(
            distance=distance,
            tag=state.search.position,
            text_start=state.length,
            marker_bytes=jnp.where(distance == 0, self.size, 0),
        )

    def take(self, prompts: Int[np.ndarray, "prompts"]) -> "Marker":
        return self


def marker_table(marker: bytes | int, vocabulary: Vocabulary) -> tuple[TokenFSM, int]:
    """The table of a text or a token's id, and the marker's size in bytes."""
    return _for_text(marker, vocabulary) if isinstance(marker, bytes) else _for_token(marker, vocabulary)


@functools.lru_cache(maxsize=8)
def _for_token(marker: int, vocabulary: Vocabulary) -> tuple[TokenFSM, int]:
    token_class = np.zeros(len(vocabulary), np.int32)
    token_class[marker] = 1
    next_state = np.array([[START, START + 2], [DEAD, START + 2]])
    return _table(token_class, next_state, vocabulary, marker), len(vocabulary.tokens[marker] or b"")


@functools.lru_cache(maxsize=8)
def _for_text(marker: bytes, vocabulary: Vocabulary) -> tuple[TokenFSM, int]:
    size = len(marker)
    # Nothing follows the whole marker, so a token that runs past it is masked: its last bytes would escape
    # the constraint.
    next_byte = np.zeros((2 * size + 1, 256), np.int32)
    next_byte[:-1:2] = START + 2 * search_automaton((marker,))[0][:size]
    next_byte[1 + 2 * np.arange(size), list(marker)] = START + 1 + 2 * np.arange(1, size + 1)
    next_byte[-2, marker[-1]] = START + 2 * size
    token_class, targets = token_classes(as_edges(next_byte), vocabulary)
    next_state = targets[START:-1]
    # Tokens without bytes get a class that leaves the search where it was.
    token_class[without_bytes(vocabulary)] = next_state.shape[1]
    staying = np.zeros(len(next_state), int)
    staying[::2] = START + 2 * np.arange(size)
    return _table(token_class, np.column_stack([next_state, staying]), vocabulary, marker), size


def _table(
    token_class: Int[np.ndarray, "vocab"],
    next_state: Int[np.ndarray, "states_before_the_end classes"],
    vocabulary: Vocabulary,
    marker: bytes | int,
) -> TokenFSM:
    distance = np.full(START + len(next_state) + 1, UNREACHABLE)
    distance[-1] = 0
    for row in range(len(next_state) - 2, -1, -2):
        distance[START + row : START + row + 2] = min(distance[next_state[row + 1]].min() + 1, UNREACHABLE)
    if distance[START] == UNREACHABLE:
        raise UnsatisfiableError(f"The vocabulary cannot spell the marker {marker!r} of `think_until`.")
    rows, columns = np.nonzero(distance[next_state] != UNREACHABLE)
    # A row may not end before its answer, so end-of-text ids get a class without moves.
    token_class[[id_ for id_ in vocabulary.eos_ids if id_ != marker]] = next_state.shape[1]
    part = np.zeros(len(distance), np.uint16)
    table = HostTable(token_class[None], part, distance, START + rows, columns, next_state[rows, columns])
    return table_from_host(table, vocabulary, eos_ids=())  # The marker itself may be end-of-text.
