"""Finds the moves of the states that allow many tokens, such as those inside a string.

The walk here goes by classes of tokens, and only as far as a *stop*: a pop, an action on registers, or the
end of a piece. Few tokens reach a stop, such as those that hold a string's closing quote, and `walk.py`
follows them from there one by one. A piece's result is cached for each vocabulary, so all schemas share it.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jfsm.automata import START, ByteDFA
from jfsm.tokens.cache import TableCache
from jfsm.tokens.host_table import index_dtype
from jfsm.tokens.lowering.byte_machine import ByteMachine, BytePiece
from jfsm.tokens.lowering.byte_table import STOP, ByteTable, CountingTable, Steps, byte_table
from jfsm.tokens.lowering.classes import TokenMoves, ranges
from jfsm.tokens.lowering.graphs import distinct_columns
from jfsm.tokens.lowering.lower import moves_by_part
from jfsm.tokens.lowering.outcomes import Outcomes
from jfsm.tokens.lowering.pushing_table import PushingTable
from jfsm.tokens.vocabulary import Vocabulary

cache = TableCache(max_bytes=256 << 20)


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """A set of states, the `origins`, that share one map from tokens to classes, with their moves."""

    origins: Int[np.ndarray, "origins"]
    token_class: Int[np.ndarray, "vocab"]
    # The moves that reach no stop, sorted by class.
    first_move: Int[np.ndarray, "classes+1"]
    source: Int[np.ndarray, "moves"]
    target: Int[np.ndarray, "moves"]
    cost: Int[np.ndarray, "moves"] | None  # what each move takes from the counter
    # A group is a set of origins that some text takes to the same stop, at the same cost.
    group_size: Int[np.ndarray, "groups"]
    group_members: Int[np.ndarray, "members"]
    # The rows are a group, the text's node in the trie, the stop, a `StackChange` and the cost.
    stops: Int[np.ndarray, "5 stops"]
    key: Hashable = None  # its key in the cache, if it is cached

    @property
    def nbytes(self) -> int:
        return sum(getattr(getattr(self, field.name), "nbytes", 0) for field in dataclasses.fields(self))

    @functools.cached_property
    def is_light(self) -> bool:
        """Whether it adds few columns to a part that it shares with others."""
        return len(self.first_move) < 300 and len(self.source) < 10_000


class _Regions(NamedTuple):
    regions: list[Region]

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in self.regions)


class JointClasses(NamedTuple):
    """The common refinement of some regions' classes: tokens share a class only if they do in each."""

    token_class: Int[np.ndarray, "vocab"]
    example: Int[np.ndarray, "classes"]  # a token of each

    @property
    def nbytes(self) -> int:
        return self.token_class.nbytes + self.example.nbytes


def regions_of_piece(piece: BytePiece, vocabulary: Vocabulary) -> list[Region]:
    """Returns a piece's regions. They leave out an item's tail, where each token has its own effect."""

    def build() -> _Regions:
        is_stop = piece.dfa.accepting | (piece.items.tail > 0 if piece.items else False)
        origins = START + np.flatnonzero(~is_stop[START:])
        dfa, table = _stopping(piece.dfa, is_stop)
        steps: Steps = table if piece.counts is None else CountingTable(table, piece.counts)
        found = [
            _region(own, moves, is_stop, piece.need, is_counted=piece.counts is not None)
            for own, moves in _walked(dfa, steps, origins, vocabulary)
        ]
        return _Regions([dataclasses.replace(each, key=(key, number)) for number, each in enumerate(found)])

    key = piece.fingerprint, vocabulary._token_digest
    return cache.get(key, build).regions


def own_regions(
    machine: ByteMachine,
    outcomes: Outcomes,
    origins: Int[np.ndarray, "origins"],
    is_stop: Bool[np.ndarray, "states"],
    vocabulary: Vocabulary,
) -> list[Region]:
    """Returns the regions of the wide states outside all pieces. Their targets are states of the table."""
    dfa, table = _stopping(machine.dfa, is_stop)
    if machine.has_counters or machine.has_items:
        return [_region(*each, is_stop, machine.need) for each in _walked(dfa, table, origins, vocabulary)]
    walked = _walked(dfa, steps := PushingTable(table, machine, outcomes), origins, vocabulary)
    found = [_region(*each, is_stop.take(steps.meaning[0]), None) for each in walked]
    in_table = np.arange(steps.states, dtype=np.int32)
    pushed = machine.states + np.flatnonzero(~is_stop.take(steps.meaning[0, machine.states : steps.states]))
    in_table[pushed] = [
        outcomes.outcome(state, change, 0) for state, change in steps.meaning.T[pushed].tolist()
    ]
    for region in found:
        region.target[:], region.stops[2:4] = (
            in_table.take(region.target),
            steps.meaning.take(region.stops[2], axis=1),
        )
    return found


def _stopping(dfa: ByteDFA, is_stop: Bool[np.ndarray, "states"]) -> tuple[ByteDFA, ByteTable]:
    kept = ~is_stop[dfa.source]
    dfa = ByteDFA(dfa.source[kept], dfa.low[kept], dfa.high[kept], dfa.target[kept], dfa.accepting)
    table = byte_table(dfa)
    table.flags[is_stop] |= np.uint64(STOP)
    return dfa, table


def _walked(
    dfa: ByteDFA, steps: Steps, origins: Int[np.ndarray, "origins"], vocabulary: Vocabulary
) -> list[tuple[Int[np.ndarray, "_"], TokenMoves]]:
    """The origins and the moves of each region."""
    part, moves = moves_by_part(dfa, steps, origins, vocabulary, has_stops=True)
    return [(own, each) for number, each in enumerate(moves) if len(own := origins[part[origins] == number])]


def joint_classes(together: Sequence[Region], vocabulary: Vocabulary) -> JointClasses:
    """Refines the classes one region at a time.

    Each step is cached, since the lists of many schemas begin with the same regions, for strings and numbers.
    """

    def build() -> JointClasses:
        if not together:
            return JointClasses(np.zeros(len(vocabulary), np.uint16), np.zeros(1, np.intp))
        before, last = joint_classes(together[:-1], vocabulary), together[-1]
        pair = before.token_class.astype(np.intp) * (len(last.first_move) - 1) + last.token_class
        example = np.full(len(before.example) * (len(last.first_move) - 1), -1, np.int32)
        example[pair] = np.arange(len(pair), dtype=np.int32)
        used = np.flatnonzero(example >= 0)
        tokens, example[used] = example[used], np.arange(len(used))
        return JointClasses(example.take(pair).astype(index_dtype(len(used))), tokens.astype(np.intp))

    keys = tuple(region.key for region in together)
    return build() if None in keys else cache.get((keys, vocabulary._token_digest), build)


def _region(
    origins: Int[np.ndarray, "origins"],
    moves: TokenMoves,
    is_stop: Bool[np.ndarray, "states"],
    need: Int[np.ndarray, "states"] | None,
    is_counted: bool = False,
) -> Region:
    """Builds a region from the walk's moves. Origins share a group only if their `need` is equal too."""
    assert moves.stopped
    cost, target = np.divmod(moves.target, len(is_stop)) if is_counted else (None, moves.target)
    kept = np.flatnonzero(~is_stop.take(target))
    node, node_map, pairs, counts = moves.stopped
    map_of = np.arange(len(counts)).repeat(counts)
    at = np.flatnonzero(is_stop[pairs[:, 1].astype(np.intp) % len(is_stop)])
    map_of, (source, stop) = map_of[at], pairs[at].T.astype(np.intp)
    first, group = distinct_columns(np.stack([map_of, stop, stop if need is None else need[source]]))
    by_map = map_of[first].argsort()
    groups_of = np.bincount(map_of[first], minlength=len(counts))
    chosen = by_map[ranges((groups_of.cumsum() - groups_of)[node_map], groups_of[node_map])]
    stop_cost, stop = np.divmod(stop[first][chosen], len(is_stop))
    return Region(
        origins=origins,
        token_class=moves.token_class.astype(index_dtype(moves.classes)),
        first_move=moves.move_class.take(kept).searchsorted(np.arange(moves.classes + 1)),
        source=moves.source.take(kept),
        target=target.take(kept),
        cost=None if cost is None else cost.take(kept),
        group_size=np.bincount(group, minlength=len(first)),
        group_members=source[group.argsort()],
        stops=np.stack([chosen, node.repeat(groups_of[node_map]), stop, np.zeros_like(stop), stop_cost]),
    )
