"""What is left of a token after a pop: its *rest*, which goes on from where the frame returns."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jfsm.tokens.trie import trie_of_tokens
from jfsm.tokens.vocabulary import Vocabulary

NO_TEXT = -1


class Cuts(NamedTuple):
    """The ways to cut a text after a byte that may pop, in order of their nodes."""

    node: Int[np.ndarray, "cuts"]  # of the part before the cut
    text: Int[np.ndarray, "cuts"]
    remainder: Int[np.ndarray, "cuts"]


@dataclasses.dataclass(frozen=True)
class Forest:
    """The trie of the tokens, and then that of their rests, so that one walk goes through both.

    A *text* is a token, or the rest of its number past the vocabulary's size. Rest 0 is empty.
    """

    remainders: int
    remainder_root: int
    byte: Int[np.ndarray, "nodes"]
    first_child: Int[np.ndarray, "nodes"]
    children: Int[np.ndarray, "nodes"]
    text: Int[np.ndarray, "nodes"]  # that ends there, or `NO_TEXT`. Of equal tokens, it is the first.
    root_child: Int[np.ndarray, "2 256"]  # 0 if there is none
    cuts: Cuts
    duplicates: Int[
        np.ndarray, "2 duplicates"
    ]  # each token that has the bytes of an earlier one, and that one


@functools.lru_cache(maxsize=8)
def forest_of(vocabulary: Vocabulary, closing_bytes: bytes) -> Forest:
    """Only the bytes in `closing_bytes` may pop."""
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
        """Climbs from the end of each text to the root."""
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
    """The share of the tokens that begin with a byte below each, and the same among their later bytes."""
    tokens = list(filter(None, vocabulary.tokens))
    parts = b"".join(token[:1] for token in tokens), b"".join(token[1:] for token in tokens)
    counts = np.array([np.bincount(np.frombuffer(part, np.uint8), minlength=256) for part in parts])
    return np.pad(counts.cumsum(axis=1) / counts.sum(axis=1, keepdims=True).clip(1), ((0, 0), (1, 0)))
