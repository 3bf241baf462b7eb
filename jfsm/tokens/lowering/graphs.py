"""Graphs and ragged arrays in NumPy."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

# Odd constants with no pattern. Columns that differ get the same product about once in 2**64.
_MIXERS = np.random.default_rng(0).integers(1 << 62, size=8) * 2 + 1


def distinct_edges(
    tail: Int[np.ndarray, "edges"], head: Int[np.ndarray, "edges"], nodes: int
) -> tuple[Int[np.ndarray, "distinct"], Int[np.ndarray, "distinct"]]:
    """Returns the edges sorted and without repeats, of which there are many: one for each token class."""
    dtype: Any = np.uint32 if nodes < 1 << 16 else np.uint64
    edges = tail.astype(dtype) * nodes + head.astype(dtype)
    edges.sort()
    edges = np.concatenate([edges[:1], edges[1:].compress(edges[1:] != edges[:-1])])
    return np.divmod(edges.astype(np.intp), nodes)


def graph(
    tail: Int[np.ndarray, "edges"],
    head: Int[np.ndarray, "edges"],
    weight: Float[np.ndarray, "edges"] | float,
    nodes: int,
) -> sparse.csr_array:
    """Builds a sparse graph from edges that are sorted by `tail`.

    Its `data` holds the weights in the same order, and a weight may be 0.
    """
    starts = tail.searchsorted(np.arange(nodes + 1)).astype(np.int32)
    return sparse.csr_array(
        (np.full(len(tail), weight, float), head.astype(np.int32), starts), (nodes, nodes)
    )


def distinct_columns(
    rows: Int[np.ndarray, "rows n"],
) -> tuple[Int[np.ndarray, "distinct"], Int[np.ndarray, "n"]]:
    """Returns the index of one column of each distinct value, and each column's number among those."""
    keys = _MIXERS[: len(rows)] @ rows
    order = keys.argsort()
    keys, is_new = keys.take(order), np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_new[1:])
    numbers = np.empty(len(keys), np.intp)
    numbers[order] = is_new.cumsum() - 1
    return order.compress(is_new), numbers


def scrambled(numbers: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """Hashes each number to 64 bits, so that the sum of the hashes identifies a set of numbers."""
    for mixer in _MIXERS[:2]:
        numbers = (numbers + 1) * mixer
        numbers ^= numbers >> 29 & (1 << 35) - 1
    return numbers
