"""Pytrees whose leaves all have a leading axis of rows."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

Tree = TypeVar("Tree")


def where_rows(condition: Bool[Array, "batch"], chosen: Tree, others: Tree) -> Tree:
    """The rows of `chosen` where the condition holds. The dtypes are those of `others`."""

    def select(new: Array, old: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(1, old.ndim)), new.astype(old.dtype), old)

    return jax.tree.map(select, chosen, others)


def repeat_rows(tree: Tree, copies: int) -> Tree:
    """Each row `copies` times over, with its copies beside it."""
    return tree if copies == 1 else jax.tree.map(lambda leaf: jnp.repeat(leaf, copies, axis=0), tree)
