"""Turns an automaton over bytes into a table over tokens, on the host."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Int

from jfsm import _limits
from jfsm._errors import UnsatisfiableError
from jfsm.automata.byte_dfa import ByteDFA
from jfsm.tokens.classes import TokenMoves, index_dtype, token_moves
from jfsm.tokens.vocabulary import Vocabulary

DEAD = 0
ENDED = 1  # after end-of-text
START = 2
UNREACHABLE = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True)
class HostTable:
    """A table with no padding, as lowering makes it and as files hold it. It knows text tokens only.

    No entry leads to `ENDED`, and the rows of `DEAD` and `ENDED` are all `DEAD`.
    """

    token_class: Int[np.ndarray, "vocab"]
    next_state: Int[np.ndarray, "states classes"]
    distance: Int[np.ndarray, "states"]  # in tokens to the nearest match; `UNREACHABLE` for `DEAD` alone


def lower(dfa: ByteDFA, vocabulary: Vocabulary) -> HostTable:
    if not dfa.accepting.any():
        raise UnsatisfiableError("The constraint matches no text at all.")
    moves = token_moves(dfa, vocabulary._trie, len(dfa.accepting))
    distance = _distances(moves, dfa.accepting)
    if distance[1] == UNREACHABLE:
        raise UnsatisfiableError(
            f"The vocabulary cannot spell any text that matches the constraint.{_hint(dfa, vocabulary)}"
        )

    # Dead ends merge into the dead state, and the others keep their order, so the start comes first.
    alive = np.flatnonzero(distance != UNREACHABLE)
    states = START + len(alive)
    dtype = index_dtype(states)
    _limits.check("max_table_bytes", states * moves.classes * dtype.itemsize, "The token table")
    renumbered = np.zeros(len(distance), dtype)
    renumbered[alive] = np.arange(START, states)
    next_state = np.zeros((states, moves.classes), dtype)
    # A dead end leads only to dead ends, so its moves write zeros into the dead row.
    next_state[renumbered[moves.source], moves.move_class] = renumbered[moves.target]
    return HostTable(moves.token_class, next_state, np.r_[UNREACHABLE, 0, distance[alive]].astype(np.int32))


def _distances(moves: TokenMoves, accepting: Bool[np.ndarray, "states"]) -> Int[np.ndarray, "states"]:
    """Searches backwards from the matches. Plain Python, as long chains have a level for every few states."""
    bits = 8 * moves.source.itemsize
    edges = moves.target.astype(f"u{bits // 4}")
    edges <<= bits
    edges |= moves.source.astype(edges.dtype)
    edges.sort()
    edges = np.concatenate([edges[:1], edges[1:][edges[1:] != edges[:-1]]])
    first = np.searchsorted(edges >> bits, np.arange(len(accepting) + 1)).tolist()
    sources = (edges & ((1 << bits) - 1)).data

    distance = np.where(accepting, 0, UNREACHABLE).tolist()
    queue = np.flatnonzero(accepting).tolist()
    for state in queue:
        for source in sources[first[state] : first[state + 1]]:
            if distance[source] == UNREACHABLE:
                distance[source] = distance[state] + 1
                queue.append(source)
    return np.array(distance, np.int32)


def _hint(dfa: ByteDFA, vocabulary: Vocabulary) -> str:
    named = set(dfa.low[dfa.low == dfa.high].tolist())
    missing = bytes(sorted(named - set(vocabulary._trie.byte[1:])))
    return f" No token holds any of the bytes {missing!r}." if missing else ""
