"""Tables about every suffix of every token, with which the device can cut a token in two.

Healing and markers give a matcher only the end of a token, such as "Paris" from " Paris". A token table reads
only whole tokens, so each suffix is spelled here in the fewest other tokens.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm.tokens.host_table import UNREACHABLE
from jfsm.tokens.spellings import token_sizes
from jfsm.tokens.trie import Trie
from jfsm.tokens.vocabulary import Vocabulary


class Suffixes(NamedTuple):
    """A suffix is named by its *place* in `Spellings`, and runs from there to the end of that token.

    A token's *rank* is its position when the tokens are sorted by their bytes. So the tokens with a common
    prefix have a range of ranks.
    """

    size: Int[Array, "places"]  # in bytes
    piece: Int[Array, "places"]  # the first token of the suffix's shortest spelling
    pieces: Int[Array, "places"]  # the length of that spelling, or `UNREACHABLE`
    prefix: Int[Array, "places"]  # the first rank of the longest token that begins the suffix, or -1
    longer: Int[Array, "places 2"]  # the range of ranks of the tokens that begin with the suffix and go on
    rank: Int[Array, "vocab"]
    by_rank: Int[Array, "vocab"]
    extensions: Int[Array, "vocab 2"]  # the range of ranks of the tokens that begin with this one
    # The layout of `Healing`'s slots. For each size of suffix, there are enough slots for the largest
    # `longer` range. These are the first slot for each size, and the size that each slot serves.
    first_slot: Int[Array, "sizes"]
    slot_size: Int[Array, "slots"]


@functools.lru_cache(maxsize=4)
def suffixes(vocabulary: Vocabulary) -> Suffixes:
    trie, size = vocabulary._trie, token_sizes(vocabulary)
    data = np.frombuffer(b"".join(filter(None, vocabulary.tokens)), np.uint8)
    left = size.cumsum().repeat(size) - np.arange(len(data))
    first, after, end = _rank_ranges(trie)
    by_rank = first[trie.end_node].argsort(kind="stable")

    prefix, longer, matches = np.full(len(data) + 1, -1), np.zeros((len(data) + 1, 2), int), []
    for depth, place, node in _walk(trie, data, left):
        whole, is_token = left[place] == depth, after[node] > first[node]
        longer[place[whole]] = np.column_stack([after[node[whole]], end[node[whole]]])
        prefix[place[is_token]] = first[node[is_token]]
        matches.append((place[is_token], by_rank[first[node[is_token]]], whole[is_token]))

    extensions = np.column_stack([first[trie.end_node], np.where(size > 0, end[trie.end_node], 0)])
    room = np.array([1, *((end - after)[level].max() for level in trie.levels)])  # Slot 0 stays empty.
    piece, pieces = _shortest_spellings(matches, size, len(data) + 1)
    first_slot, slot_size = room.cumsum() - room, np.arange(len(room)).repeat(room)
    arrays = (
        np.append(left, 0),
        piece,
        pieces,
        prefix,
        longer,
        by_rank.argsort(),
        by_rank,
        extensions,
        first_slot,
        slot_size,
    )
    with jax.ensure_compile_time_eval():
        return Suffixes(*jax.device_put([array.astype(np.int32) for array in arrays]))


def _rank_ranges(trie: Trie) -> tuple[Int[np.ndarray, "nodes"], ...]:
    """Returns three ranks for each node: of its first token, of its first longer one, and past its last."""
    own = np.bincount(trie.end_node, minlength=len(trie.parent))
    count, first = own.copy(), np.zeros_like(own)
    for level in reversed(trie.levels):
        np.add.at(count, trie.parent[level], count[level])
    for level in trie.levels:
        parent, before = trie.parent[level], count[level].cumsum() - count[level]
        first[level] = (first + own)[parent] + before - before[parent.searchsorted(parent)]
    return first, first + own, first + count


def _walk(
    trie: Trie, data: Int[np.ndarray, "places"], left: Int[np.ndarray, "places"]
) -> Iterator[tuple[int, Int[np.ndarray, "alive"], Int[np.ndarray, "alive"]]]:
    """Follows every suffix down the trie. Gives each depth, the places that get there, and their nodes."""
    place, node = np.arange(len(data)), np.zeros(len(data), int)
    for depth, level in enumerate(trie.levels, 1):
        edges, wanted = 256 * trie.parent[level] + trie.symbol[level], 256 * node + data[place + depth - 1]
        index = edges.searchsorted(wanted).clip(max=len(edges) - 1)
        found = edges[index] == wanted
        place, node = place[found], level.start + index[found]
        yield depth, place, node
        goes_on = left[place] > depth
        place, node = place[goes_on], node[goes_on]


def _shortest_spellings(
    matches: list[tuple[Int[np.ndarray, "n"], Int[np.ndarray, "n"], Bool[np.ndarray, "n"]]],
    size: Int[np.ndarray, "vocab"],
    places: int,
) -> tuple[Int[np.ndarray, "places"], Int[np.ndarray, "places"]]:
    """Returns the first token and the length of each suffix's shortest spelling, by a backward search.

    Each match holds places, a token that begins at each, and whether that token reaches the suffix's end.
    """
    piece, pieces = np.zeros(places, int), np.full(places, UNREACHABLE)
    if not matches:
        return piece, pieces
    place, token, ready = map(np.concatenate, zip(*matches, strict=True))
    count = 1
    while ready.any():
        piece[place[ready]], pieces[place[ready]] = token[ready], count
        unknown = pieces[place] == UNREACHABLE
        place, token = place[unknown], token[unknown]
        ready, count = pieces[place + size[token]] == count, count + 1
    return piece, pieces
