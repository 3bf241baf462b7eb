"""Sorts tokens into classes by what they do to an automaton.

A token is a map from states to states, and tokens with the same map share a class. A trie node's map is its
parent's followed by one byte, so one walk finds them all, and each (map, byte) pair is worked out once.
"""

import dataclasses
import itertools
import math

import numpy as np
from jaxtyping import Int

from jfsm import _limits
from jfsm._progress import track
from jfsm.automata import DEAD, START, ByteDFA
from jfsm.tokens.host_table import index_dtype
from jfsm.tokens.lowering.byte_table import Steps, byte_table
from jfsm.tokens.trie import Trie
from jfsm.tokens.vocabulary import Vocabulary

_UNKNOWN = -1
_CHUNK = 1 << 15  # moves worked on at once, so that temporaries stay in the processor's cache


class TooManyMoves(Exception):
    """The classes would take more moves than the caller allowed."""


@dataclasses.dataclass(frozen=True)
class TokenMoves:
    """The allowed moves, by class. Class 0 has none: special and empty tokens are in it."""

    token_class: Int[np.ndarray, "vocab"]
    classes: int
    move_class: Int[np.ndarray, "moves"]
    source: Int[np.ndarray, "moves"]
    target: Int[np.ndarray, "moves"]


def token_classes(
    dfa: ByteDFA, vocabulary: Vocabulary, origins: int | None = None
) -> tuple[Int[np.ndarray, "vocab"], Int[np.ndarray, "origins classes"]]:
    """Each token's class, and the state that each class leads to from the states below `origins`."""
    origins = dfa.states if origins is None else origins
    moves = token_moves(byte_table(dfa), vocabulary._trie, np.arange(START, origins))
    _limits.check("max_table_bytes", 4 * origins * moves.classes, "The token table")
    next_state = np.zeros((origins, moves.classes), np.int32)
    next_state[moves.source, moves.move_class] = moves.target
    return moves.token_class, next_state


def token_moves(
    steps: Steps, trie: Trie, origins: Int[np.ndarray, "origins"], max_moves: float = math.inf
) -> TokenMoves:
    """The moves from `origins`, which are sorted. Raises `TooManyMoves` past `max_moves`."""
    maps = _Maps(steps, origins, max_moves)
    node_byte = np.frombuffer(trie.byte.translate(steps.byte_class), np.uint8)
    node_map = np.zeros(len(trie.parent), np.intp)
    node_map[0] = maps.identity
    for level in track(trie.levels, "sorting the tokens"):
        found = maps.follow(node_map.take(trie.parent[level]), node_byte[level])
        node_map[level] = found
        if not found.any():
            break
    node_map[0] = 0

    token_map = node_map.take(trie.end_node)
    is_class = np.zeros(len(maps.moves), bool)
    is_class[0] = is_class[token_map] = True
    used = np.flatnonzero(is_class)
    moves, counts = maps.moves_of(used)
    return TokenMoves(
        token_class=(np.cumsum(is_class, dtype=np.int32) - 1).take(token_map),
        classes=len(used),
        move_class=np.repeat(np.arange(len(used), dtype=index_dtype(len(used))), counts),
        source=moves[:, 0],
        target=moves[:, 1],
    )


class _Maps:
    """The distinct maps met so far. Map 0 is dead everywhere.

    A map is held as the bytes of its live (source, target) pairs, in order of source. So it is sparse, a
    dict interns it exactly, and one `join` gathers many.
    """

    def __init__(
        self,
        steps: Steps,
        origins: Int[np.ndarray, "origins"],
        max_moves: float,
    ) -> None:
        self._steps, self._byte_classes = steps, steps.byte_classes
        self._pair = np.dtype(f"u{2 * steps.dtype.itemsize}")
        identity = origins.astype(steps.dtype).repeat(2).tobytes()
        self._ids = {b"": 0}
        self.identity = self._ids.setdefault(identity, 1)
        self.moves = list(self._ids)
        self._held_bytes = len(identity)
        self._max_moves = max_moves
        # At `map * byte_classes + byte`: that map followed by that byte.
        self._successors = np.full(256 * self._byte_classes, _UNKNOWN, np.intp)
        self._successors[: self._byte_classes] = 0

    def follow(
        self, maps: Int[np.ndarray, "nodes"], byte: Int[np.ndarray, "nodes"]
    ) -> Int[np.ndarray, "nodes"]:
        """Each map followed by a byte. Overwrites `maps`."""
        keys = maps
        keys *= self._byte_classes
        keys += byte
        found = self._successors.take(keys)
        missing = (found == _UNKNOWN).nonzero()[0]
        if len(missing):
            keys = keys.take(missing)
            # Of equal keys only one keeps its mark, which drops the repeats without a sort.
            self._successors[keys] = missing
            self._compute(keys[self._successors.take(keys) == missing])
            found[missing] = self._successors.take(keys)
        return found

    def moves_of(self, maps: Int[np.ndarray, "maps"]) -> tuple[Int[np.ndarray, "moves 2"], np.ndarray]:
        """The pairs of these maps end to end, and how many each has."""
        parts, counts = self._packed(maps)
        return np.frombuffer(b"".join(parts), self._steps.dtype).reshape(-1, 2), counts

    def _packed(self, maps: Int[np.ndarray, "maps"]) -> tuple[list[bytes], Int[np.ndarray, "maps"]]:
        parts = list(map(self.moves.__getitem__, maps.tolist()))
        return parts, np.fromiter(map(len, parts), np.intp, len(parts)) // self._pair.itemsize

    def _compute(self, keys: Int[np.ndarray, "keys"]) -> None:
        maps, byte = np.divmod(keys, self._byte_classes)
        parts, counts = self._packed(maps)
        ends = counts.cumsum()
        start = done = 0
        while start < len(keys):
            stop = max(start + 1, int(ends.searchsorted(done + _CHUNK, "right")))
            chunk = slice(start, stop)
            moves = np.frombuffer(bytearray().join(parts[chunk]), self._steps.dtype)
            targets = self._steps.after(byte[chunk], counts[chunk], moves[1::2])
            moves[1::2] = targets
            alive = (targets != DEAD).nonzero()[0]
            cuts = alive.searchsorted(ends[chunk] - done) * self._pair.itemsize
            ids = self._intern(moves.view(self._pair).take(alive).tobytes(), cuts.tolist())
            self._successors[keys[chunk]] = ids
            start, done = stop, ends[stop - 1]

    def _intern(self, data: bytes, cuts: list[int]) -> list[int]:
        ids = self._ids
        found = [ids.setdefault(data[a:b], len(ids)) for a, b in itertools.pairwise([0, *cuts])]
        if len(ids) > len(self.moves):
            new = list(itertools.islice(reversed(ids), len(ids) - len(self.moves)))
            self.moves += reversed(new)
            self._held_bytes += sum(map(len, new))
            if self._held_bytes > self._max_moves * self._pair.itemsize:
                raise TooManyMoves
            needed = len(ids) * self._byte_classes
            scratch = self._held_bytes + needed * self._successors.itemsize
            _limits.check("max_table_bytes", scratch, "The memory to build the token table")
            if needed > len(self._successors):
                more = np.full(2 * needed - len(self._successors), _UNKNOWN, np.intp)
                self._successors = np.concatenate([self._successors, more])
        return found
