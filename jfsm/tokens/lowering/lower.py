"""Turns an automaton over bytes into a table over tokens, on the host."""

import contextlib

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csgraph

from jfsm import _limits
from jfsm._errors import UnsatisfiableError, UnsupportedError
from jfsm.automata import DEAD, ENDED, START, ByteDFA
from jfsm.tokens.host_table import UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.lowering.byte_table import Steps, byte_table
from jfsm.tokens.lowering.classes import TokenMoves, TooManyMoves, token_moves
from jfsm.tokens.lowering.graphs import distinct_edges, graph
from jfsm.tokens.text.special_tokens import named_id
from jfsm.tokens.vocabulary import Vocabulary

_MAX_MOVES_IN_ONE_PART = 1 << 20
_WIDE_ROW = 24  # a state that allows this many ASCII bytes is likely to be inside a string
_COMMON_SHAPES, _MIN_STATES_OF_A_SHAPE = 4, 32

Edges = dict[int, Int[np.ndarray, "2 _"]]  # by a token's id: sources and targets


def lower(dfa: ByteDFA, vocabulary: Vocabulary) -> HostTable:
    """The table of the token sequences that spell what `dfa` accepts."""
    if not dfa.accepting.any():
        raise UnsatisfiableError("The constraint matches no text at all.")
    edges = special_edges(dfa, vocabulary)
    part, moves = moves_by_part(dfa, byte_table(dfa), np.arange(START, dfa.states), vocabulary)
    if edges:
        moves = [_with_specials(each, edges, part == index) for index, each in enumerate(moves)]
    return flat_table(dfa, part, moves, vocabulary)


def flat_table(
    dfa: ByteDFA, part: Int[np.ndarray, "states"], moves: list[TokenMoves], vocabulary: Vocabulary
) -> HostTable:
    """For an automaton without a stack, given each state's part and each part's moves."""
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
    """Each state's part, and each part's moves from `origins`, by the tokens' bytes."""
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


def special_edges(dfa: ByteDFA, vocabulary: Vocabulary) -> Edges:
    """Those of the tokens that the automaton names."""
    edges = {named_id(vocabulary, name): pairs for name, pairs in dfa.specials.items()}
    for (name, (_, targets)), id_ in zip(dfa.specials.items(), edges, strict=True):
        sources = [dfa.source, *(pairs[0] for pairs in edges.values())]
        if id_ in vocabulary.eos_ids and np.isin(targets, np.concatenate(sources)).any():
            raise UnsupportedError(
                f"The special token {name!r} is an end-of-text id, which ends a row, and the constraint goes "
                "on after it. Make it the last symbol, or use a vocabulary whose `eos_ids` lack it."
            )
    return edges


def _with_specials(moves: TokenMoves, edges: Edges, in_part: Bool[np.ndarray, "states"]) -> TokenMoves:
    """Adds the moves of the named tokens. Each has a class to itself.

    One that has bytes loses their moves: it is the symbol, and never text.
    """
    token_class = moves.token_class.copy()
    token_class[list(edges)] = moves.classes + np.arange(len(edges))
    is_used = np.zeros(moves.classes + len(edges), bool)
    is_used[0] = is_used[token_class] = True
    renumbered = (is_used.cumsum() - 1).astype(index_dtype(int(is_used.sum())))
    own = [pairs[:, in_part[pairs[0]]] for pairs in edges.values()]
    source, target = np.hstack(own).astype(moves.source.dtype)
    move_class = token_class[list(edges)].repeat([pairs.shape[1] for pairs in own])
    kept = slice(None) if is_used.all() else is_used[moves.move_class]
    return TokenMoves(
        token_class=renumbered.take(token_class),
        classes=int(is_used.sum()),
        move_class=np.concatenate([renumbered.take(moves.move_class[kept]), renumbered.take(move_class)]),
        source=np.concatenate([moves.source[kept], source]),
        target=np.concatenate([moves.target[kept], target]),
    )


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
