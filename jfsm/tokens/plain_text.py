"""Finds the text on which a state of a DFA loops, so that lowering can skip whole subtrees of the trie.

*Plain* text is made of whole characters, below U+D800, that a JSON string holds unescaped. Most tokens are
plain. Plain characters are split into a few *kinds*, such as lower-case letters and the space, since a
pattern like `[a-z]+` loops on only some of them. A set of kinds is a mask of bits.
"""

import numpy as np
from jaxtyping import Bool, Int, UInt8

LOWER, _UPPER, _SPACE, _OTHER_ASCII, _SYMBOLS, _OTHER_UNICODE, _NOT_PLAIN = (1 << bit for bit in range(7))
_ALL_KINDS = 2 * _NOT_PLAIN - 1

# The automaton of plain text, with edges as (low byte, high byte, target). State 0 is between characters.
_FIRST_BYTES = {
    LOWER: [(0x61, 0x7A, 0)],
    _UPPER: [(0x41, 0x5A, 0)],
    _SPACE: [(0x20, 0x20, 0)],
    _OTHER_ASCII: [(0x21, 0x21, 0), (0x23, 0x40, 0), (0x5B, 0x5B, 0), (0x5D, 0x60, 0), (0x7B, 0x7F, 0)],
    _SYMBOLS: [(0xE2, 0xE2, 2)],  # with the line separators, which a schema's `.` does not match
    _OTHER_UNICODE: [(0xC2, 0xDF, 1), (0xE0, 0xE0, 3), (0xE1, 0xE1, 2), (0xE3, 0xEC, 2), (0xED, 0xED, 4)],
}
_LATER_BYTES = {1: (0x80, 0xBF, 0), 2: (0x80, 0xBF, 1), 3: (0xA0, 0xBF, 1), 4: (0x80, 0x9F, 1)}


def kinds_that_move(
    byte_class: bytes, step: Int[np.ndarray, "byte_classes states"]
) -> UInt8[np.ndarray, "states"]:
    """Returns, for each state of a DFA, the kinds of text that are not sure to lead back to that state."""
    states = np.flatnonzero(step[byte_class[ord("a")]] == np.arange(step.shape[1]))

    def leads_back(start: np.ndarray, low: int, high: int, target: int) -> np.ndarray:
        """Asks that a range of bytes has one target, which suffices for UTF-8 as jfsm expands it."""
        reached = step[byte_class[low] : byte_class[high] + 1].take(start, axis=1)
        if not target:
            return (reached == states).all(axis=0)
        return (reached == reached[0]).all(axis=0) & leads_back(reached[0], *_LATER_BYTES[target])

    kinds = np.full(step.shape[1], _ALL_KINDS, np.uint8)
    for kind, edges in _FIRST_BYTES.items():
        kinds[states[np.all([leads_back(states, *edge) for edge in edges], axis=0)]] ^= kind
    return kinds


def kinds_below(
    parent: Int[np.ndarray, "nodes"],
    byte: Int[np.ndarray, "nodes"],
    levels: list[slice],
    is_end: Bool[np.ndarray, "nodes"],
) -> UInt8[np.ndarray, "nodes"]:
    """Returns, for each node of a trie, the kinds of text that its tokens have after that node."""
    # A set of states is a mask of bits too. `before[byte, set]` holds the states from which the byte leads
    # into the set.
    before, sets = np.zeros((256, 256), np.uint8), np.arange(256, dtype=np.uint8)
    kind_of = np.zeros(256, np.uint8)
    for kind, edges in _FIRST_BYTES.items():
        for low, high, target in edges:
            before[low : high + 1], kind_of[low : high + 1] = sets >> target & 1, kind
    for source, (low, high, target) in _LATER_BYTES.items():
        before[low : high + 1] |= (sets >> target & 1) << source

    kinds, plain_from = np.zeros(len(parent), np.uint8), np.where(is_end, 1, 0xFF).astype(np.uint8)
    for level in reversed(levels):
        np.bitwise_or.at(kinds, parent[level], kind_of[byte[level]] | kinds[level])
        np.bitwise_and.at(plain_from, parent[level], before[byte[level], plain_from[level]])
    kinds[plain_from & 1 == 0] |= _NOT_PLAIN
    return kinds
