"""Turns an automaton over bytes into a table over tokens, on the host."""

import numpy as np
from jaxtyping import Bool, Int

from jfsm._errors import UnsatisfiableError
from jfsm.automata.byte_dfa import ByteDFA
from jfsm.tokens.classes import TokenMoves, token_moves
from jfsm.tokens.host_table import DEAD, START, UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.vocabulary import Vocabulary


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
    renumbered = np.zeros(len(distance), index_dtype(states))
    renumbered[alive] = np.arange(START, states)
    target = renumbered.take(moves.target)
    kept = slice(None) if len(alive) == len(distance) - 1 else target != DEAD
    return HostTable(
        token_class=moves.token_class[None].astype(index_dtype(moves.classes)),
        part=np.zeros(states, np.uint16),
        distance=np.r_[UNREACHABLE, 0, distance[alive]].astype(np.int32),
        source=renumbered.take(moves.source[kept]),
        move_class=moves.move_class[kept],
        target=target[kept],
    )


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
