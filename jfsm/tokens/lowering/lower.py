"""Turns an automaton over bytes into a table over tokens, on the host."""

import contextlib

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csgraph

from jfsm import _limits
from jfsm._errors import UnsatisfiableError
from jfsm.automata import DEAD, ENDED, START, ByteDFA
from jfsm.tokens.host_table import UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.lowering.byte_table import Steps, byte_table
from jfsm.tokens.lowering.classes import TokenMoves, TooManyMoves, token_moves
from jfsm.tokens.lowering.graphs import distinct_edges, graph
from jfsm.tokens.lowering.special_edges import SpecialEdges, special_edges
from jfsm.tokens.vocabulary import Vocabulary

_MAX_MOVES_IN_ONE_PART = 1 << 20
_WIDE_ROW = 24  # a state that allows this many ASCII bytes is likely to be inside a string
_COMMON_SHAPES, _MIN_STATES_OF_A_SHAPE = 4, 32


def lower(dfa: ByteDFA, vocabulary: Vocabulary) -> HostTable:
    """The table of the token sequences that spell what `dfa` accepts."""
    if not dfa.accepting.any():
        raise UnsatisfiableError("The constraint matches no text at all.")
    edges = special_edges(dfa, vocabulary)
    part, moves = moves_by_part(dfa, byte_table(dfa), np.arange(START, dfa.states), vocabulary)
    if dfa.specials:
        moves = [_with_specials(each, edges, part == index) for index, each in enumerate(moves)]
    return flat_table(dfa, part, moves, vocabulary)


def flat_table(
    dfa: ByteDFA, part: Int[np.ndarray, "states"], moves: list[TokenMoves], vocabulary: Vocabulary
) -> HostTable:
    """Builds the table of an automaton without a stack, from each state's part and each part's moves."""
    source, move_class, target = joined_moves(moves)
    distance = distances_of(source, target, dfa.accepting)
    if distance[START] == UNREACHABLE:
        raise unspellable(dfa, vocabulary)

    distance[ENDED] = 0
    token_class = np.array([each.token_class for each in moves], move_class.dtype)
    return _without_dead_ends(
        HostTable(token_class, part.astype(np.uint16), distance, source, move_class, target)
    )


def _without_dead_ends(table: HostTable) -> HostTable:
    """Merges the states that cannot reach a match into `DEAD`. The others keep their order."""
    is_kept = table.distance != UNREACHABLE
    is_kept[DEAD] = True
    if is_kept.all():
        return table
    kept = np.flatnonzero(is_kept)
    renumbered = np.full(table.states, DEAD, index_dtype(len(kept)))
    renumbered[kept] = np.arange(len(kept))
    target = renumbered.take(table.target)
    lives = target != DEAD
    return HostTable(
        token_class=table.token_class,
        part=table.part[kept],
        distance=table.distance[kept],
        source=renumbered.take(table.source[lives]),
        move_class=table.move_class[lives],
        target=target[lives],
    )


def joined_moves(parts: list[TokenMoves]) -> list[Int[np.ndarray, "moves"]]:
    """The sources, the classes and the targets of all the parts."""
    return [
        np.concatenate([getattr(each, name) for each in parts]) for name in ("source", "move_class", "target")
    ]


def moves_by_part(
    dfa: ByteDFA,
    steps: Steps,
    origins: Int[np.ndarray, "origins"],
    vocabulary: Vocabulary,
    has_stops: bool = False,
) -> tuple[Int[np.ndarray, "states"], list[TokenMoves]]:
    """Returns each state's part, and each part's moves from `origins`. Special symbols are left out.

    It tries a single part first, and splits the states only if that takes too many moves.
    """
    with contextlib.suppress(TooManyMoves):
        return np.zeros(dfa.states, int), [
            token_moves(steps, vocabulary._trie, origins, _MAX_MOVES_IN_ONE_PART, has_stops)
        ]
    part = _parts(dfa)
    groups = [origins[part[origins] == number] for number in range(part.max() + 1)]
    moves = [token_moves(steps, vocabulary._trie, group, has_stops=has_stops) for group in groups]
    _limits.check(
        "max_table_bytes", 8 * sum(len(each.source) for each in moves), "The memory to build the token table"
    )
    return part, moves


def _parts(dfa: ByteDFA) -> Int[np.ndarray, "states"]:
    """Groups states with similar edges, so that each group can have token classes of its own.

    The keys of a large schema split the tokens into thousands of classes, but each state there allows few of
    them. States inside strings allow nearly all tokens, but need only a hundred classes. Together they would
    have the worst of both. Any grouping is correct.
    """
    low, high, states = dfa.low.astype(np.int64), dfa.high.astype(np.int64), dfa.states
    wide = np.flatnonzero(
        np.bincount(dfa.source, (high.clip(max=127) + 1 - low).clip(0), states) >= _WIDE_ROW
    )
    # A state's shape is a hash of the ranges of its edges.
    hashes = np.bincount(dfa.source, (low * 256 + high) ** 2, states)[wide]
    _, shape, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    common = np.argsort(-counts, kind="stable")[:_COMMON_SHAPES]
    group = np.zeros(states, int)
    group[wide] = np.where(np.isin(shape, common) & (counts[shape] >= _MIN_STATES_OF_A_SHAPE), 2 + shape, 1)
    group[START:] = np.unique(group[START:], return_inverse=True)[1]
    return group


def _with_specials(moves: TokenMoves, edges: SpecialEdges, in_part: Bool[np.ndarray, "states"]) -> TokenMoves:
    """Adds the moves of special symbols, and splits the classes whose tokens those symbols tell apart."""
    kind = moves.token_class.astype(np.intp)
    kind[edges.reserved] = 0
    for number, (ids, _) in enumerate(edges.groups, 1):
        kind[ids] += number * moves.classes
    is_used = np.zeros((1 + len(edges.groups), moves.classes), bool)
    is_used.flat[0] = is_used.flat[kind] = True
    classes = int(is_used.sum())
    renumbered = (is_used.cumsum() - 1).astype(index_dtype(classes)).reshape(is_used.shape)
    found: list[tuple[np.ndarray, ...]] = []
    for number, (used, new) in enumerate(zip(is_used, renumbered, strict=True)):
        if not number or used[1:].any():
            kept = slice(None) if used.all() else used[moves.move_class]
            found.append((new.take(moves.move_class[kept]), moves.source[kept], moves.target[kept]))
        if number:
            pairs, own = edges.groups[number - 1][1], new[used]
            pairs = pairs[:, in_part[pairs[0]]].astype(moves.source.dtype)
            found.append((own.repeat(pairs.shape[1]), *np.tile(pairs, len(own))))
    move_class, source, target = map(np.concatenate, zip(*found, strict=True))
    return TokenMoves(renumbered.take(kind), classes, move_class, source, target)


def distances_of(
    source: Int[np.ndarray, "moves"], target: Int[np.ndarray, "moves"], accepting: Bool[np.ndarray, "states"]
) -> Int[np.ndarray, "states"]:
    """The fewest tokens from each state to a match."""
    backwards = graph(*distinct_edges(target, source, len(accepting)), 1.0, len(accepting))
    distance = csgraph.dijkstra(backwards, indices=np.flatnonzero(accepting), min_only=True)
    return distance.clip(max=UNREACHABLE).astype(np.int32)


def unspellable(dfa: ByteDFA, vocabulary: Vocabulary) -> UnsatisfiableError:
    named = set(dfa.low[dfa.low == dfa.high].tolist())
    missing = bytes(sorted(named - set(vocabulary._trie.byte[1:])))
    hint = f" No token holds any of the bytes {missing!r}." if missing else ""
    return UnsatisfiableError(f"The vocabulary cannot spell any text that matches the constraint.{hint}")
