"""Pytrees whose leaves all have a leading axis of rows."""

import math
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

Tree = TypeVar("Tree")
_FIT_A_WORD = (jnp.bool_, jnp.int32, jnp.float32)


def where_rows(condition: Bool[Array, "batch"], chosen: Tree, others: Tree) -> Tree:
    """Takes the rows of `chosen` where the condition holds, and else those of `others`, in its dtypes."""

    def select(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(1, old.ndim)), new.astype(old.dtype), old)

    return jax.tree.map(select, chosen, others)


def pick_rows(tree: Tree, shape: tuple[int, ...], index: Int[Array, "*picked"]) -> Tree:
    """Flattens the leading axes `shape` of every leaf into one axis of rows, and takes those at `index`."""
    return jax.tree.map(lambda leaf: leaf.reshape(math.prod(shape), *leaf.shape[len(shape) :])[index], tree)


def for_rows(tree: Tree, rows: int) -> Tree:
    """Repeats each prompt's value once for each of its rows, which are adjacent. Scalars stay scalars."""
    return jax.tree.map(lambda leaf: repeat_rows(leaf, rows // len(leaf)) if leaf.ndim else leaf, tree)


def repeat_rows(tree: Tree, copies: int) -> Tree:
    """Repeats each row in place, so that two copies of the rows [a, b] are [a, a, b, b]."""
    return tree if copies == 1 else jax.tree.map(lambda leaf: jnp.repeat(leaf, copies, axis=0), tree)


def snapshot(tree: Tree) -> Tree:
    """Returns the same values. On a GPU, it copies all the leaves of one number a row in a single kernel.

    A loop can then overwrite the old arrays in place. Without this, XLA launches a kernel to copy each leaf.
    """
    return lax.platform_dependent(tree, cuda=_through_one_array, default=lambda same: same)


def _through_one_array(tree: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(tree)
    small = {at: leaf for at, leaf in enumerate(leaves) if leaf.ndim == 1 and leaf.dtype in _FIT_A_WORD}
    words = jnp.stack([x.astype(jnp.int32) if x.dtype == bool else x.view(jnp.int32) for x in small.values()])
    for (at, leaf), word in zip(small.items(), lax.optimization_barrier(words), strict=True):
        leaves[at] = word != 0 if leaf.dtype == bool else word.view(leaf.dtype)
    return jax.tree.unflatten(structure, leaves)


def array_bytes(tree: object) -> list[int]:
    return [math.prod(each.shape) * each.dtype.itemsize for each in map(jax.typeof, jax.tree.leaves(tree))]
