"""The free text before an answer, as a small table that ends at its marker."""

import functools
import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jfsm._errors import Error, UnsatisfiableError
from jfsm.decode.stops import as_edges, read_stops, search_automaton
from jfsm.tokens import TokenFSM, Vocabulary, token_classes
from jfsm.tokens.host_table import DEAD, START, UNREACHABLE, HostTable


class Marker(NamedTuple):
    """State `START + 2 * n` has seen the marker's first n bytes, and lets the row write on freely.

    The state after it is its strict twin, which allows only the rest of the marker. Both have the twin's
    distance, so a row can always be forced from where it stands.
    """

    table: TokenFSM
    size: Int[Array | np.integer, ""]  # the bytes that it takes up in the text
    due: Int[Array | np.integer, ""]  # it is forced after this many tokens

    def is_pending(self, state: Int[Array, "batch"]) -> Bool[Array, "batch"]:
        return self.table._distance_of(state) > 0

    def allowed(
        self, state: Int[Array, "batch"], length: Int[Array, "batch"], within: Int[Array, "batch"]
    ) -> Bool[Array, "batch vocab"]:
        overdue = length >= self.due
        within = jnp.where(overdue, jnp.minimum(within, self.table._distance_of(state)), within)
        return self.table._text_mask(state + overdue.astype(jnp.int32), within)


def marker_table(think_until: Any, vocabulary: Vocabulary) -> tuple[TokenFSM, int]:
    """The table of a marker, and its size in bytes."""
    if isinstance(think_until, str) and think_until:
        id_ = vocabulary._special_id(think_until)
        return _for_text(*read_stops(think_until), vocabulary) if id_ is None else _for_token(id_, vocabulary)
    if isinstance(think_until, bool) or not isinstance(think_until, numbers.Integral):
        raise Error(
            f"`think_until` must be a string that is not empty, or a token's id, not {think_until!r}."
        )
    if not 0 <= int(think_until) < len(vocabulary):
        raise Error(f"`think_until`={think_until} is out of range: ids are 0 to {len(vocabulary) - 1}.")
    return _for_token(int(think_until), vocabulary)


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
    token_class[vocabulary._trie.end_node == 0] = next_state.shape[1]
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
    return TokenFSM._from_host(table, vocabulary._token_digest, vocabulary.eos_ids)
