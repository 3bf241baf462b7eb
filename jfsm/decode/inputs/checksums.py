"""Checksums of a model's weights, which tell whether a context or a cached answer came from that model."""

import collections
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree, Shaped, UInt32

from jfsm._meshes import on_mesh
from jfsm._tracing import is_traced

# A JAX array never changes, so eager calls read a model's weights for this only once.
_recent: collections.deque[tuple[list[weakref.ref[Any]], UInt32[np.ndarray, "arrays"]]] = collections.deque(
    maxlen=8
)


def checksums(params: PyTree) -> UInt32[Array | np.ndarray, "arrays"]:
    leaves = jax.tree.leaves(params)
    if is_traced(leaves):
        return _checksums(leaves)
    for arrays, sums in tuple(_recent):
        if len(arrays) == len(leaves) and all(
            array() is leaf for array, leaf in zip(arrays, leaves, strict=True)
        ):
            return sums
    with jax.ensure_compile_time_eval():  # One array at a time, since layers then share a few small programs.
        sums = np.array(jax.device_get([_checksum(leaf) for leaf in leaves]), np.uint32)
    if all(isinstance(leaf, jax.Array) for leaf in leaves):
        _recent.append((list(map(weakref.ref, leaves)), sums))
    return sums


@jax.jit
@on_mesh
def _checksums(leaves: list[Array]) -> UInt32[Array, "arrays"]:
    return jnp.stack([_checksum(leaf) for leaf in leaves])


@jax.jit
@on_mesh
def _checksum(array: Shaped[Array, "*shape"]) -> UInt32[Array, ""]:
    """A sum of integers, so it is the same on any mesh. Each term mixes a value's bits with its place."""
    array = lax.stop_gradient(array)
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if jnp.iscomplexobj(array):
        array = jnp.stack([array.real, array.imag])
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{min(jnp.finfo(array.dtype).bits, 32)}"))
    terms, factor = array.astype(jnp.uint32), 0x9E3779B1
    for axis in reversed(range(array.ndim)):
        terms += lax.broadcasted_iota(jnp.uint32, array.shape, axis) * np.uint32(factor)
        factor = factor * array.shape[axis] % 2**32
    terms = (terms ^ (terms >> 16)) * np.uint32(0x85EBCA6B)
    return (terms ^ (terms >> 15)).sum(dtype=jnp.uint32)
