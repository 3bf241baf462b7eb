"""Tries, stored a level at a time so that NumPy can build and walk them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt8

from jfsm._progress import track
from jfsm.tokens.plain_text import kinds_below


class Subtrees(NamedTuple):
    """What a walk needs to skip subtrees. Tokens are ranked by their bytes, so a subtree's are a range."""

    first_child: Int[np.ndarray, "nodes"]
    children: Int[np.ndarray, "nodes"]
    first_rank: Int[np.ndarray, "nodes"]
    kinds: UInt8[np.ndarray, "nodes"]  # the kinds of text below each node, as in `plain_text.py`
    rank: Int[np.ndarray, "sequences"]  # 0 at the root, and the same for equal tokens


@dataclasses.dataclass(frozen=True)
class Trie:
    """Nodes are numbered by depth, then by parent, then by symbol. Node 0 is the root."""

    parent: Int[np.ndarray, "nodes"]
    symbol: Int[np.ndarray, "nodes"]  # on the edge from each node's parent
    levels: list[slice]  # the nodes at depth 1, 2, ...
    end_node: Int[np.ndarray, "sequences"]

    @functools.cached_property
    def byte(self) -> bytes:
        """The symbols of a trie of tokens."""
        return self.symbol.astype(np.uint8).tobytes()

    @functools.cached_property
    def subtrees(self) -> Subtrees:
        """Valid only for a trie of tokens, whose symbols are bytes."""
        is_end = np.zeros(len(self.parent), bool)
        is_end[0] = is_end[self.end_node] = True
        children = np.bincount(self.parent[1:], minlength=len(self.parent))
        first_child = 1 + children.cumsum() - children
        ends = is_end.astype(np.intp)  # in each subtree
        for level in reversed(self.levels):
            np.add.at(ends, self.parent[level], ends[level].copy())
        earlier, first_rank = ends.cumsum() - ends, np.zeros_like(ends)
        for level in self.levels:
            parent = self.parent[level]
            in_older_siblings = earlier[level] - earlier[first_child[parent]]
            first_rank[level] = first_rank[parent] + is_end[parent] + in_older_siblings
        kinds = kinds_below(self.parent, self.symbol, self.levels, is_end)
        return Subtrees(first_child, children, first_rank, kinds, first_rank[self.end_node])


def trie_of_tokens(tokens: Sequence[bytes | None]) -> Trie:
    """Special and empty tokens end at the root."""
    texts = [token or b"" for token in tokens]
    lengths = np.fromiter(map(len, texts), np.intp, len(texts))
    return build_trie(np.frombuffer(b"".join(texts), np.uint8), lengths, 256)


def build_trie(
    symbols: Int[np.ndarray, "symbols"],
    lengths: Int[np.ndarray, "sequences"],
    alphabet_size: int,
    check_nodes: Callable[[int], None] = lambda _: None,
) -> Trie:
    """The trie of sequences that lie end to end in `symbols`."""
    end_node = np.zeros(len(lengths), np.intp)
    edges = [np.zeros(1, np.intp)]  # parent * alphabet_size + symbol
    levels: list[slice] = []
    nodes = 1
    # The unfinished sequences, kept in order of their nodes, so that sorts are quick and reads are in order.
    index, node = np.arange(len(lengths)), np.zeros(len(lengths), np.intp)
    end = np.cumsum(lengths)
    place = end - lengths
    for _ in track(range(lengths.max()), "building a trie"):
        if (done := place == end).any():
            end_node[index[done]] = node[done]
            index, node, place, end = (array[~done] for array in (index, node, place, end))
        steps = node * alphabet_size + symbols[place]
        if (steps[1:] < steps[:-1]).any():
            order = steps.argsort(kind="stable" if levels else "quicksort")
            index, steps, place, end = (array[order] for array in (index, steps, place, end))
        is_new = np.diff(steps, prepend=-1) > 0
        distinct = steps[is_new]
        node, place = nodes - 1 + is_new.cumsum(), place + 1
        edges.append(distinct)
        levels.append(slice(nodes, nodes + len(distinct)))
        nodes += len(distinct)
        check_nodes(nodes)
    end_node[index] = node
    return Trie(*np.divmod(np.concatenate(edges), alphabet_size), levels, end_node)
