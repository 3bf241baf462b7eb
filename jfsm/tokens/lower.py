"""Turns an automaton over bytes into a table over tokens, on the host."""

import contextlib

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse
from scipy.sparse import csgraph

from jfsm import _limits
from jfsm._errors import UnsatisfiableError
from jfsm.automata.byte_dfa import ByteDFA
from jfsm.tokens.classes import TokenMoves, TooManyMoves, byte_table, token_moves
from jfsm.tokens.host_table import DEAD, START, UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.vocabulary import Vocabulary

_FEW_MOVES = 1 << 20
_WIDE_ROW = 24  # ASCII bytes
_COMMON_SHAPES, _MIN_STATES_OF_A_SHAPE = 4, 32


def lower(dfa: ByteDFA, vocabulary: Vocabulary) -> HostTable:
    if not dfa.accepting.any():
        raise UnsatisfiableError("The constraint matches no text at all.")
    part, moves = _moves_by_part(dfa, vocabulary)
    source, move_class, target = (
        np.concatenate([getattr(each, name) for each in moves]) for name in ("source", "move_class", "target")
    )
    distance = _distances(source, target, dfa.accepting)
    if distance[1] == UNREACHABLE:
        raise UnsatisfiableError(
            f"The vocabulary cannot spell any text that matches the constraint.{_hint(dfa, vocabulary)}"
        )

    # Dead ends merge into the dead state, and the others keep their order, so the start comes first.
    alive = np.flatnonzero(distance != UNREACHABLE)
    states = START + len(alive)
    renumbered = np.zeros(len(distance), index_dtype(states))
    renumbered[alive] = np.arange(START, states)
    target = renumbered.take(target)
    kept = slice(None) if len(alive) == len(distance) - 1 else target != DEAD
    return HostTable(
        token_class=np.array([each.token_class for each in moves], move_class.dtype),
        part=np.r_[0, 0, part[alive]].astype(np.uint16),
        distance=np.r_[UNREACHABLE, 0, distance[alive]].astype(np.int32),
        source=renumbered.take(source[kept]),
        move_class=move_class[kept],
        target=target[kept],
    )


def _moves_by_part(
    dfa: ByteDFA, vocabulary: Vocabulary
) -> tuple[Int[np.ndarray, "states"], list[TokenMoves]]:
    table, states = byte_table(dfa), len(dfa.accepting)
    with contextlib.suppress(TooManyMoves):
        return np.zeros(states, int), [token_moves(table, vocabulary._trie, np.arange(1, states), _FEW_MOVES)]
    part = _parts(dfa)
    moves = [
        token_moves(table, vocabulary._trie, 1 + np.flatnonzero(part[1:] == n)) for n in range(part.max() + 1)
    ]
    _limits.check(
        "max_table_bytes", 8 * sum(len(each.source) for each in moves), "The memory to build the token table"
    )
    return part, moves


def _parts(dfa: ByteDFA) -> Int[np.ndarray, "states"]:
    """Groups the states that tell tokens apart alike, so that each group can have classes of its own.

    The keys of a large schema split the tokens into thousands of classes, but each state there allows few of
    them. States inside strings allow nearly all tokens, but need only a hundred classes. Together they would
    have the worst of both. Any grouping is correct.
    """
    low, high, states = dfa.low.astype(np.int64), dfa.high.astype(np.int64), len(dfa.accepting)
    wide = np.flatnonzero(
        np.bincount(dfa.source, (high.clip(max=127) + 1 - low).clip(0), states) >= _WIDE_ROW
    )
    shape = np.bincount(dfa.source, (low * 256 + high) ** 2, states)[wide]
    _, shape, counts = np.unique(shape, return_inverse=True, return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_COMMON_SHAPES]
    group = np.zeros(states, int)
    group[wide] = np.where(np.isin(shape, common) & (counts[shape] >= _MIN_STATES_OF_A_SHAPE), 2 + shape, 1)
    return np.r_[0, np.unique(group[1:], return_inverse=True)[1]]


def _distances(
    source: Int[np.ndarray, "moves"], target: Int[np.ndarray, "moves"], accepting: Bool[np.ndarray, "states"]
) -> Int[np.ndarray, "states"]:
    """The fewest tokens from each state to a match."""
    backwards = sparse.csr_array((np.ones(len(source), bool), (target, source)), (len(accepting),) * 2)
    distance = csgraph.dijkstra(backwards, indices=np.flatnonzero(accepting), min_only=True)
    return distance.clip(max=UNREACHABLE).astype(np.int32)


def _hint(dfa: ByteDFA, vocabulary: Vocabulary) -> str:
    named = set(dfa.low[dfa.low == dfa.high].tolist())
    missing = bytes(sorted(named - set(vocabulary._trie.byte[1:])))
    return f" No token holds any of the bytes {missing!r}." if missing else ""
