"""Lists the *remainders* of a vocabulary: the parts of its tokens that can follow a pop.

In JSON, the token `},"` closes an object with its first byte. Whether the remainder `,"` is allowed depends
on the frame below, which only the device knows. So the table stores the remainder's number with the pop, and
the device looks up where that leads from the state that the frame returns to.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jfsm.tokens.trie import trie_of_tokens
from jfsm.tokens.vocabulary import Vocabulary

NO_TEXT = -1


class Cuts(NamedTuple):
    """Every way to cut a text after a byte that may pop, sorted by node."""

    node: Int[np.ndarray, "cuts"]  # of the part before the cut
    text: Int[np.ndarray, "cuts"]
    remainder: Int[np.ndarray, "cuts"]


@dataclasses.dataclass(frozen=True)
class Forest:
    """Two tries in one set of arrays, of the tokens and of their remainders, so one walk covers both.

    A *text* is a number: a token's id, or the vocabulary's size plus a remainder's number. Remainder 0 is
    empty.
    """

    remainders: int
    remainder_root: int
    byte: Int[np.ndarray, "nodes"]
    first_child: Int[np.ndarray, "nodes"]
    children: Int[np.ndarray, "nodes"]
    # The text that ends at each node, or `NO_TEXT`. Of tokens with the same bytes, it is the first.
    text: Int[np.ndarray, "nodes"]
    root_child: Int[np.ndarray, "2 256"]  # each root's child for each byte, or 0
    cuts: Cuts
    # Each token that has the same bytes as an earlier one, and that earlier token.
    duplicates: Int[np.ndarray, "2 duplicates"]


@functools.lru_cache(maxsize=8)
def forest_of(vocabulary: Vocabulary, closing_bytes: bytes) -> Forest:
    """Builds the forest for an automaton in which only `closing_bytes` may pop."""
    trie, tokens = vocabulary._trie, vocabulary.tokens
    is_closing = np.zeros(256, bool)
    is_closing[list(closing_bytes)] = True
    text = np.full(len(trie.parent), NO_TEXT)
    text[trie.end_node[::-1]] = np.arange(len(tokens))[::-1]
    text[0] = NO_TEXT
    first = text[trie.end_node]
    duplicates = np.flatnonzero((first != np.arange(len(tokens))) & (first != NO_TEXT))

    numbers = {b"": 0}

    def cuts(parent: np.ndarray, byte: np.ndarray, ends: np.ndarray, texts: list[bytes | None]) -> np.ndarray:
        """Finds the cuts of some texts, by climbing from the end of each text to the root."""
        found, node, size = [np.zeros((3, 0), np.intp)], np.flatnonzero(ends != NO_TEXT), 0
        own = ends[node]
        while len(node := node[own_kept := node > 0]):
            at = np.flatnonzero(is_closing[byte[node]])
            own = own[own_kept]
            remainders = ((texts[each] or b"")[-size:] if size else b"" for each in own[at].tolist())
            found.append(
                np.stack(
                    [
                        node[at],
                        own[at],
                        np.array([numbers.setdefault(r, len(numbers)) for r in remainders], int),
                    ]
                )
            )
            node, size = parent[node], size + 1
        return np.hstack(found)

    of_tokens = cuts(trie.parent, trie.symbol, text, list(tokens))
    remainders, root = trie_of_tokens(list(numbers)), len(trie.parent)
    remainder_text = np.full(len(remainders.parent), NO_TEXT)
    remainder_text[remainders.end_node] = np.arange(len(numbers))
    of_remainders = cuts(remainders.parent, remainders.symbol, remainder_text, list(numbers)) + np.array(
        [[root], [len(tokens)], [0]]
    )
    all_cuts = np.hstack([of_tokens, of_remainders])
    children = np.bincount(remainders.parent[1:], minlength=len(remainders.parent))
    root_child = np.zeros((2, 256), np.intp)
    for row, own, shift in zip(root_child, (trie, remainders), (0, root), strict=True):
        nodes = 1 + np.flatnonzero(own.parent[1:] == 0)
        row[own.symbol[nodes]] = nodes + shift
    return Forest(
        remainders=len(numbers),
        remainder_root=root,
        byte=np.concatenate([trie.symbol, remainders.symbol]),
        first_child=np.concatenate([trie.subtrees.first_child, root + 1 + children.cumsum() - children]),
        children=np.concatenate([trie.subtrees.children, children]),
        text=np.concatenate(
            [text, np.where(remainder_text == NO_TEXT, NO_TEXT, len(tokens) + remainder_text)]
        ),
        root_child=root_child,
        cuts=Cuts(*all_cuts[:, all_cuts[0].argsort()]),
        duplicates=np.stack([duplicates, first[duplicates]]),
    )


@functools.lru_cache(maxsize=8)
def byte_shares(vocabulary: Vocabulary) -> Float[np.ndarray, "2 257"]:
    """Returns two cumulative distributions over bytes: of the tokens' first bytes, and of their others."""
    tokens = list(filter(None, vocabulary.tokens))
    parts = b"".join(token[:1] for token in tokens), b"".join(token[1:] for token in tokens)
    counts = np.array([np.bincount(np.frombuffer(part, np.uint8), minlength=256) for part in parts])
    return np.pad(counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True).clip(1), ((0, 0), (1, 0)))
