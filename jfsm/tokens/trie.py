"""The vocabulary as a trie, stored a level at a time so that NumPy can walk it."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int


@dataclasses.dataclass(frozen=True)
class Trie:
    """Nodes are numbered by depth. Node 0 is the root, where special and empty tokens end."""

    parent: Int[np.ndarray, "nodes"]
    byte: bytes  # on the edge from each node's parent
    levels: list[slice]  # the nodes at depth 1, 2, ...
    token_node: Int[np.ndarray, "vocab"]


def build_trie(tokens: Sequence[bytes | None]) -> Trie:
    texts = [token or b"" for token in tokens]
    lengths = np.fromiter(map(len, texts), np.intp, len(texts))
    starts = np.cumsum(lengths) - lengths
    data = np.frombuffer(b"".join(texts), np.uint8)

    token_node = np.zeros(len(texts), np.intp)
    edges = [np.zeros(1, np.intp)]  # parent * 256 + byte
    levels = []
    nodes = 1
    unfinished = np.arange(len(texts))
    for depth in range(lengths.max()):
        unfinished = unfinished[lengths[unfinished] > depth]
        steps = token_node[unfinished] * 256 + data[starts[unfinished] + depth]
        distinct, index = np.unique(steps, return_inverse=True)
        token_node[unfinished] = nodes + index
        edges.append(distinct)
        levels.append(slice(nodes, nodes + len(distinct)))
        nodes += len(distinct)
    parent, byte = np.divmod(np.concatenate(edges), 256)
    return Trie(parent, byte.astype(np.uint8).tobytes(), levels, token_node)
