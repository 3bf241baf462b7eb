"""Groups tokens into classes by what they do to an automaton.

Each token defines a *map* from states to states, and tokens with the same map share a class. Under `[a-z]+`,
for example, "cat" and "dog" are in one class. The map of a node in the vocabulary's trie is its parent's map
followed by one byte. So one walk of the trie finds all the maps, and each pair of a map and a byte is
computed once.

The walk skips a subtree in which the map cannot change, because it is dead or loops on all the text there.
When few subtrees can be skipped, it takes whole levels of the trie at a time, which costs half as much for
each node.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8, UInt64

from jfsm import _limits
from jfsm._progress import track
from jfsm.automata import DEAD, START, ByteDFA
from jfsm.tokens.host_table import index_dtype
from jfsm.tokens.lowering.byte_table import LETTER_BITS, LETTERS, STOP, USUAL_LETTER, Steps, byte_table
from jfsm.tokens.plain_text import LOWER
from jfsm.tokens.trie import Trie
from jfsm.tokens.vocabulary import Vocabulary

_UNKNOWN = -1
_LONG_WORD = 8  # letters
_FEW_LETTERS = 8  # With at most this many classes of letters, trying each is quicker than checking the flags.
_CHUNK = 1 << 15  # moves worked on at once, so that temporaries stay in the processor's cache


class TooManyMoves(Exception):
    """The classes would take more moves than the caller allowed."""


@dataclasses.dataclass(frozen=True)
class TokenMoves:
    """The tokens' classes, and their moves. Class 0 has no moves, and holds the tokens without bytes."""

    token_class: Int[np.ndarray, "vocab"]
    classes: int
    move_class: Int[np.ndarray, "moves"]
    source: Int[np.ndarray, "moves"]
    target: Int[np.ndarray, "moves"]
    stopped: "Stopped | None" = None


class Stopped(NamedTuple):
    """The nodes of the trie whose last byte takes some state to a `STOP`."""

    node: Int[np.ndarray, "nodes"]
    map: Int[np.ndarray, "nodes"]
    moves: Int[np.ndarray, "moves 2"]  # the sources and targets of the maps, end to end
    counts: Int[np.ndarray, "maps"]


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
    steps: Steps,
    trie: Trie,
    origins: Int[np.ndarray, "origins"],
    max_moves: float = math.inf,
    has_stops: bool = False,
) -> TokenMoves:
    """Finds the classes and their moves from the states `origins`, which must be sorted.

    Raises `TooManyMoves` if the maps that it meets hold more than `max_moves`.
    """
    maps = _Maps(steps, max_moves, has_stops)
    first = maps.of_bytes(maps.byte_class.take(trie.symbol[1 : 1 + trie.subtrees.children[0]]), origins)
    walk = _walk_whole_levels if _counts_letters(maps, first, trie) else _walk_what_changes
    written = walk(maps, first, trie)

    starts = np.flatnonzero(written != _UNKNOWN)
    run_map = written.take(starts).astype(np.intp)
    is_class = np.zeros(len(maps.moves), bool)
    is_class[run_map] = True
    used = np.flatnonzero(is_class)
    run_class = (is_class.cumsum(dtype=np.int32) - 1).take(run_map)
    moves, counts = maps.moves_of(used.tolist())
    return TokenMoves(
        token_class=run_class.repeat(np.diff(starts, append=len(written))).take(trie.subtrees.rank),
        classes=len(used),
        move_class=np.repeat(np.arange(len(used), dtype=index_dtype(len(used))), counts),
        source=moves[:, 0],
        target=moves[:, 1],
        stopped=maps.stopped() if has_stops else None,
    )


def _counts_letters(maps: "_Maps", first: Int[np.ndarray, "first_bytes"], trie: Trie) -> bool:
    """Whether a long word keeps changing its map, as under a length limit. Then little can be skipped."""
    word = first[trie.symbol[1 : 1 + len(first)] == USUAL_LETTER]
    for _ in range(_LONG_WORD):
        if not (maps.kinds_that_move(word) & LOWER).any():
            return False
        word = maps.follow(word, maps.byte_class[[USUAL_LETTER]])
    return True


def _walk_whole_levels(
    maps: "_Maps", first: Int[np.ndarray, "first_bytes"], trie: Trie
) -> Int[np.ndarray, "ranks"]:
    """Visits every node of the trie. Returns the map of each token, by its rank in byte order."""
    node_map = np.zeros(len(trie.parent), np.intp)
    node_map[trie.levels[0]] = first
    maps.note_stops(np.arange(1, 1 + len(first)), first)
    for level in track(trie.levels[1:], "sorting the tokens"):
        byte = maps.byte_class.take(trie.symbol[level])
        node_map[level] = maps.follow(node_map.take(trie.parent[level]), byte)
        maps.note_stops(level, node_map[level])
        if not node_map[level].any():
            break
    written = np.zeros(len(trie.end_node) + 1, np.int32)
    written[trie.subtrees.rank] = node_map.take(trie.end_node)
    return written


def _walk_what_changes(
    maps: "_Maps", first: Int[np.ndarray, "first_bytes"], trie: Trie
) -> Int[np.ndarray, "ranks"]:
    """Visits only the subtrees in which a map may change. Returns the maps by rank, as runs.

    Each visited node writes its map at the rank of its first token. Ranks at which nothing is written hold
    `_UNKNOWN`, and have the map of the rank before.
    """
    tree = trie.subtrees
    written = np.full(len(tree.rank) + 1, _UNKNOWN, np.int32)
    written[0] = 0
    nodes, node_map = 1 + np.arange(len(first)), first
    for _ in track(trie.levels, "sorting the tokens"):
        written[tree.first_rank.take(nodes)] = node_map
        maps.note_stops(nodes, node_map)
        may_change = (maps.kinds_that_move(node_map) & tree.kinds.take(nodes) != 0).nonzero()[0]
        if not len(may_change):
            break
        nodes = nodes.take(may_change)
        counts = tree.children.take(nodes)
        nodes = ranges(tree.first_child.take(nodes), counts)
        byte = maps.byte_class.take(trie.symbol.take(nodes))
        node_map = maps.follow(node_map.take(may_change).repeat(counts), byte)
    return written


def ranges(starts: Int[np.ndarray, "ranges"], counts: Int[np.ndarray, "ranges"]) -> Int[np.ndarray, "all"]:
    """`arange(start, start + count)` for each pair, end to end."""
    shifts = (starts + counts - counts.cumsum()).repeat(counts)
    shifts += np.arange(len(shifts))
    return shifts


def _chunks(counts: Int[np.ndarray, "maps"]) -> Iterator[tuple[slice, Int[np.ndarray, "chunk"]]]:
    """Runs of maps with about `_CHUNK` moves, and where each map ends within its run."""
    ends = counts.cumsum()
    start = done = 0
    while start < len(counts):
        stop = max(start + 1, int(ends.searchsorted(done + _CHUNK, "right")))
        yield slice(start, stop), ends[start:stop] - done
        start, done = stop, ends[stop - 1]


class _Maps:
    """Numbers the distinct maps that the walk has met. Map 0 leads to `DEAD` from every state.

    A map is stored as the raw bytes of its live (source, target) pairs, in order of source. That form is
    sparse, can be a dict's key, and lets one `join` gather many maps.
    """

    def __init__(self, steps: Steps, max_moves: float, has_stops: bool) -> None:
        self._stops: list[Int[np.ndarray, "2 nodes"]] | None = [] if has_stops else None
        self._steps, self._byte_classes = steps, steps.byte_classes
        self.byte_class = np.frombuffer(steps.byte_class, np.uint8).astype(np.intp)
        self._pair = np.dtype(f"u{2 * steps.dtype.itemsize}")
        self._ids = {b"": 0}
        self.moves = [b""]
        self._held_bytes = 0
        self._max_moves = max_moves
        # The entry at `map * byte_classes + byte` is the number of that map followed by that byte.
        self._successors = np.full(256 * self._byte_classes, _UNKNOWN, np.intp)
        self._successors[: self._byte_classes] = 0
        self._known_flags = np.zeros(1, np.uint64)
        # For each class of bytes, the flag that a map needs for those bytes to act unlike the usual letter.
        # Bytes that are not letters get the low bits, of which every live map has one.
        self._flag = np.full(self._byte_classes, 0xFF, np.uint64)
        letters = list(LETTERS.translate(steps.byte_class))
        self._flag[letters] = LETTER_BITS
        self._has_few_letters = len(set(letters)) <= _FEW_LETTERS

    def of_bytes(
        self, byte: Int[np.ndarray, "nodes"], origins: Int[np.ndarray, "origins"]
    ) -> Int[np.ndarray, "nodes"]:
        """Returns the map of each single byte, from the states `origins`."""
        distinct, index = np.unique(byte, return_inverse=True)
        self._held_bytes += len(origins) * self._pair.itemsize  # They count as the map of the root.
        rows, ids = 1 + 4 * _CHUNK // (len(origins) + 1), list[int]()
        for start in range(0, len(distinct), rows):
            targets = self._steps.after_each(distinct[start : start + rows], origins)
            alive = np.flatnonzero(targets != DEAD)
            moves = np.empty((len(alive), 2), self._steps.dtype)
            moves[:, 0], moves[:, 1] = origins.take(alive % len(origins)), targets.take(alive)
            ids += self._intern(moves, alive.searchsorted(len(origins) * np.arange(1, len(targets) + 1)))
        return np.array(ids, np.intp).take(index)

    def kinds_that_move(self, maps: Int[np.ndarray, "nodes"]) -> UInt8[np.ndarray, "nodes"]:
        return self._flags().astype(np.uint8).take(maps)

    def note_stops(self, nodes: Int[np.ndarray, "nodes"] | slice, maps: Int[np.ndarray, "nodes"]) -> None:
        if self._stops is not None:
            at = (self.kinds_that_move(maps) >= STOP).nonzero()[0]
            self._stops.append(
                np.stack([nodes.start + at if isinstance(nodes, slice) else nodes[at], maps[at]])
            )

    def stopped(self) -> Stopped:
        nodes, maps = np.hstack(self._stops or ())
        distinct, index = np.unique(maps, return_inverse=True)
        return Stopped(nodes, index, *self.moves_of(distinct.tolist()))

    def follow(
        self, maps: Int[np.ndarray, "nodes"], byte: Int[np.ndarray, "nodes"]
    ) -> Int[np.ndarray, "nodes"]:
        """Returns the number of each map followed by its byte. Overwrites `maps`."""
        keys = maps
        keys *= self._byte_classes
        keys += byte
        return self._looked_up(keys, self._compute if self._has_few_letters else self._compute_unless_usual)

    def moves_of(self, maps: Iterable[int]) -> tuple[Int[np.ndarray, "moves 2"], Int[np.ndarray, "maps"]]:
        """The pairs of these maps end to end, and how many each has."""
        parts, counts = self._packed(maps)
        return np.frombuffer(b"".join(parts), self._steps.dtype).reshape(-1, 2), counts

    def _flags(self) -> UInt64[np.ndarray, "maps"]:
        """Returns, for each map, the union of the flags of its targets."""
        if len(self._known_flags) < len(self.moves):
            parts, counts = self._packed(range(len(self._known_flags), len(self.moves)))
            flags = [self._known_flags]
            for chunk, ends in _chunks(counts):
                targets = np.frombuffer(b"".join(parts[chunk]), self._steps.dtype)[1::2]
                flags.append(np.bitwise_or.reduceat(self._steps.flags_of(targets), ends - counts[chunk]))
            self._known_flags = np.concatenate(flags)
        return self._known_flags

    def _packed(self, maps: Iterable[int]) -> tuple[list[bytes], Int[np.ndarray, "maps"]]:
        parts = list(map(self.moves.__getitem__, maps))
        return parts, np.fromiter(map(len, parts), np.intp, len(parts)) // self._pair.itemsize

    def _looked_up(
        self, keys: Int[np.ndarray, "keys"], compute: Callable[[np.ndarray], np.ndarray]
    ) -> Int[np.ndarray, "keys"]:
        """Returns the successors at these keys, and calls `compute` once on the distinct unknown ones."""
        found = self._successors.take(keys)
        missing = (found == _UNKNOWN).nonzero()[0]
        if len(missing):
            keys = keys.take(missing)
            # When several writes go to one key, only one survives. That finds the distinct keys without a
            # sort.
            self._successors[keys] = missing
            distinct = keys.compress(self._successors.take(keys) == missing)
            self._successors[distinct] = _UNKNOWN
            successors = compute(distinct)  # which may grow the array
            self._successors[distinct] = successors
            found[missing] = self._successors.take(keys)
        return found

    def _compute_unless_usual(self, keys: Int[np.ndarray, "keys"]) -> Int[np.ndarray, "keys"]:
        maps, byte = np.divmod(keys, self._byte_classes)
        is_unusual = self._flags().take(maps) & self._flag.take(byte)
        usual = keys - byte + self._steps.byte_class[USUAL_LETTER]
        return self._looked_up(np.where(is_unusual, keys, usual), self._compute)

    def _compute(self, keys: Int[np.ndarray, "keys"]) -> Int[np.ndarray, "keys"]:
        maps, byte = np.divmod(keys, self._byte_classes)
        parts, counts = self._packed(maps.tolist())
        ids: list[int] = []
        for chunk, ends in _chunks(counts):
            moves = np.frombuffer(bytearray().join(parts[chunk]), self._steps.dtype)
            targets = self._steps.after(byte[chunk], counts[chunk], moves[1::2])
            moves[1::2] = targets
            alive = (targets != DEAD).nonzero()[0]
            ids += self._intern(moves.view(self._pair).take(alive), alive.searchsorted(ends))
        return np.array(ids)

    def _intern(self, pairs: Int[np.ndarray, "..."], ends: Int[np.ndarray, "maps"]) -> list[int]:
        """The numbers of the maps that lie end to end in `pairs`."""
        ids, data, cuts = self._ids, pairs.tobytes(), (ends * self._pair.itemsize).tolist()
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
