"""How a row tells the items of an array apart, when they must differ.

Each item gets a number of 32 bits as its bytes are read, and the row keeps the numbers of the earlier items.

- While at least `capacity` items can still follow, a state is in the item's *head*. An array never has enough
  items to use them all up, and each byte goes into a hash.
- The other states are its *tail*. The texts that can follow one are numbered from 0, and that number is added
  to the hash. So the items that a text can still become have consecutive numbers, and the text is a dead end
  exactly if the earlier items have them all.

Either way, a byte turns the number `n` into `n * factor + term`, and so does any run of bytes.
"""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jfsm._errors import UnsupportedError
from jfsm.automata import START, ByteDFA
from jfsm.automata.algorithms.sizes import count_texts
from jfsm.tokens.vocabulary import Vocabulary

FACTOR, BITS = 0x9E3779B1, 0xFFFFFFFF
NAMED = 256  # in place of a byte, for a special token. In an item, only a quote is one.
_ALL_BYTES = tuple(range(NAMED + 2))  # as `_single_bytes` gives them


class ItemStates(NamedTuple):
    """For each state of an item's piece."""

    tail: Int[np.ndarray, "states"]  # how many items can follow it, or 0 in the head
    term: Int[np.ndarray, "states 257"]  # in the tail: what each byte adds
    # The bytes to the end of the piece, if no item is in the way. Each one that is may add `detour` more.
    length: Int[np.ndarray, "states"]
    detour: int
    capacity: int


def item_states(dfa: ByteDFA, capacity: int) -> ItemStates:
    edges, is_end = _edges(dfa), dfa.accepting.tolist()
    targets: list[set[int]] = [set() for _ in is_end]
    for source, _, _, target in edges:
        targets[source].add(target)
    counts, may_end = _count_items(dfa, capacity, _ALL_BYTES)
    is_head = [count == capacity or state == START for state, count in enumerate(counts)]
    term, used = np.zeros((dfa.states, NAMED + 1), np.uint16), list(map(int, may_end))
    for source, low, high, target in edges:
        if not is_head[source] and not is_end[target]:
            term[source, low : high + 1] = used[source] + counts[target] * np.arange(high - low + 1)
            used[source] += counts[target] * (high - low + 1)
    return ItemStates(np.where(is_head, 0, counts), term, *_lengths(targets, is_head), capacity)


def check_spellable(
    dfa: ByteDFA, capacity: int, is_met: Bool[np.ndarray, "states"], vocabulary: Vocabulary
) -> None:
    """A row counts on each item that is left, so it would meet a dead end at one that it cannot spell."""
    if (spelled := _single_bytes(vocabulary)) == _ALL_BYTES:
        return
    fewer, every = (np.array(_count_items(dfa, capacity, each)[0]) for each in (spelled, _ALL_BYTES))
    is_met[:START], is_met[START] = False, True
    if (fewer != every)[is_met].any():
        raise UnsupportedError(
            "`uniqueItems` needs a token for each byte of the items that are left, and this vocabulary lacks "
            "some. Allow only items that it can spell so."
        )


@functools.lru_cache(maxsize=8)
def _single_bytes(vocabulary: Vocabulary) -> tuple[int, ...]:
    """For each byte, how many below it are tokens. `NAMED` is one."""
    tokens = set(vocabulary.tokens)
    return tuple(itertools.accumulate([*(bytes([byte]) in tokens for byte in range(256)), 1], initial=0))


def _edges(dfa: ByteDFA) -> list[tuple[int, int, int, int]]:
    edges = list(
        zip(dfa.source.tolist(), dfa.low.tolist(), dfa.high.tolist(), dfa.target.tolist(), strict=True)
    )
    return edges + [
        (source, NAMED, NAMED, to) for pairs in dfa.specials.values() for source, to in pairs.T.tolist()
    ]


def _count_items(dfa: ByteDFA, capacity: int, bytes_below: tuple[int, ...]) -> tuple[list[int], list[bool]]:
    """For each state: how many items some bytes can finish from it, and whether one may end there."""
    is_end, may_end = dfa.accepting.tolist(), [False] * dfa.states
    rows: list[list[tuple[int, int]]] = [[] for _ in is_end]
    for source, low, high, target in _edges(dfa):
        if width := bytes_below[high + 1] - bytes_below[low]:
            may_end[source] |= is_end[target]
            rows[source] += [(width, target)] * (not is_end[target])
    return count_texts(rows, may_end, capacity), may_end


def _lengths(targets: list[set[int]], is_head: list[bool]) -> tuple[Int[np.ndarray, "states"], int]:
    """A state that can stay in the head takes the shortest way. Any other may have to take the longest."""
    sources: list[list[int]] = [[] for _ in targets]
    for state, own in enumerate(targets):
        for target in own:
            sources[target].append(state)
    heads = [[target for target in own if is_head[target]] for own in targets]
    waiting = [1 if in_head else len(own) for in_head, own in zip(heads, targets, strict=True)]
    order, length = [state for state, own in enumerate(targets) if not own], [0] * len(targets)
    for state in order:
        for source in sources[state]:
            waiting[source] -= 1
            if not waiting[source]:
                length[source] = length[state] + 1
                order.append(source)
    detours = (
        1 + min(length[each] for each in own) - length[state] for state, own in enumerate(heads) if own
    )
    return np.array(length), max(detours, default=0)


@functools.lru_cache(maxsize=4)
def node_hashes(vocabulary: Vocabulary) -> Int[np.ndarray, "2 nodes"]:
    """The factor and the term of the text of each node of the trie, as a part of a head."""
    trie = vocabulary._trie
    hashes = np.zeros((2, len(trie.parent)), np.int64)
    hashes[0, 0] = 1
    for level in trie.levels:
        hashes[:, level] = hashed(hashes[:, trie.parent[level]], trie.symbol[level])
    return hashes


def hashed(before: Int[np.ndarray, "2 n"], byte: Int[np.ndarray, "n"]) -> Int[np.ndarray, "2 n"]:
    """With one more byte of a head. The 1 makes a text differ from itself with zero bytes before it."""
    return np.stack([before[0], before[1] + byte + 1]) * FACTOR & BITS


def inverse(factor: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """Of odd numbers, in 32 bits. Each is its own in the low 3 bits, and each round doubles those."""
    result = factor
    for _ in range(4):
        result = result * (2 - factor * result) & BITS
    return result
