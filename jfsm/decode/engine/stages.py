"""How much of the cache a pass reads, chosen outside the pass.

An accelerator waits for the host at every branch. So the loop is a few loops in a row, and each reads a
longer prefix of the cache, whose length is static.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jfsm.decode.model import Model, cursors_of

_GROWTH = 4 / 3  # of the bytes that a pass reads, weights included, from one stage to the next
_MOST_STAGES = 4  # Each is one more copy of the model to compile.
_NEGLIGIBLE_BYTES = 128 << 20  # An accelerator reads these in the time of a few kernel launches.
_TILE = 128


def reaches(params: Model, cache: PyTree, max_len: int) -> list[int]:
    """The positions that each stage but the last reads. The last reads all `max_len`."""
    cursors = cursors_of(params)
    if cursors is None or cursors.limit is None:
        return []
    fixed, cached = _bytes(params) + _NEGLIGIBLE_BYTES, _bytes(cache)
    whole = 1 + cached / fixed
    count = min(math.ceil(math.log(whole, _GROWTH)), _MOST_STAGES)
    shares = ((whole ** (stage / count) - 1) / (whole - 1) for stage in range(1, count))
    lengths = {math.ceil(share * max_len / _TILE) * _TILE for share in shares}
    return sorted(length for length in lengths if length < max_len)


def limited(params: Model, cache: PyTree, positions: int | None) -> PyTree:
    """The cache for one pass whose tokens matter only among each row's first `positions`."""
    cursors = cursors_of(params)
    if positions is None or cursors is None or cursors.limit is None:
        return cache
    return cursors.limit(cache, positions)


def _bytes(tree: PyTree) -> int:
    return sum(jnp.size(leaf) * jnp.result_type(leaf).itemsize for leaf in jax.tree.leaves(tree))
