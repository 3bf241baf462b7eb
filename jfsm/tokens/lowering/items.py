"""Numbers the items of an array with `uniqueItems`, so that a row can refuse a repeat.

Each item gets a 32-bit number as its bytes are read, and the row keeps the numbers of the earlier items. The
row must also never begin an item that can only end as a repeat. With the items "cat" and "car" used up, for
example, it must not write "ca" unless a third item begins so. The states of an item are therefore of two
kinds:

- A state is in the *head* while at least `capacity` different items can still follow it. No array is long
  enough to use them all up, so each byte just goes into a hash.
- The other states are the *tail*. The texts that can follow such a state are numbered from 0, and that number
  is added to the hash. The items that a prefix can still become then have consecutive numbers, and the prefix
  is a dead end exactly if earlier items have all of them.

In both cases a byte turns the number `n` into `n * factor + term`, and so does any run of bytes.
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
NAMED = 256  # Stands in place of a byte for a special token. Inside an item, only a quote can be one.
_ALL_BYTES = tuple(range(NAMED + 2))  # as `_single_bytes` gives them


class ItemStates(NamedTuple):
    """What is known of each state in the piece that matches an item."""

    tail: Int[np.ndarray, "states"]  # how many items can follow it, or 0 in the head
    term: Int[np.ndarray, "states 257"]  # in the tail: what each byte adds
    # The bytes to the end of the piece, if no earlier item blocks that way. Each one that does may add
    # `detour` bytes.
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
    """Raises unless single-byte tokens can spell every item that the table counts as possible.

    Otherwise a row could enter a prefix whose only unused item cannot be written.
    """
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
    """For each byte, counts the lower bytes that are tokens by themselves. `NAMED` counts as a token."""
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
    """Returns, for each state, how many items the available bytes can finish, and whether one may end."""
    is_end, may_end = dfa.accepting.tolist(), [False] * dfa.states
    rows: list[list[tuple[int, int]]] = [[] for _ in is_end]
    for source, low, high, target in _edges(dfa):
        if width := bytes_below[high + 1] - bytes_below[low]:
            may_end[source] |= is_end[target]
            rows[source] += [(width, target)] * (not is_end[target])
    return count_texts(rows, may_end, capacity), may_end


def _lengths(targets: list[set[int]], is_head: list[bool]) -> tuple[Int[np.ndarray, "states"], int]:
    """Returns the `length` of each state and the `detour`, as `ItemStates` describes them.

    A state that can stay in the head is free to take the shortest way. From any other, earlier items may
    leave only the longest.
    """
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
    """Returns the factor and the term that each trie node's text applies in the head of an item."""
    trie = vocabulary._trie
    hashes = np.zeros((2, len(trie.parent)), np.int64)
    hashes[0, 0] = 1
    for level in trie.levels:
        hashes[:, level] = hashed(hashes[:, trie.parent[level]], trie.symbol[level])
    return hashes


def hashed(before: Int[np.ndarray, "2 n"], byte: Int[np.ndarray, "n"]) -> Int[np.ndarray, "2 n"]:
    """Extends a factor and a term by one byte of a head. Adding 1 makes leading zero bytes count."""
    return np.stack([before[0], before[1] + byte + 1]) * FACTOR & BITS


def inverse(factor: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """Returns the multiplicative inverses of odd numbers modulo 2**32, by Newton's method.

    An odd number is its own inverse in the low 3 bits, and each round doubles the bits that are right.
    """
    result = factor
    for _ in range(4):
        result = result * (2 - factor * result) & BITS
    return result
