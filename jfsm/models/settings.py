"""Keeps from `jit` the leaves of a user's weights that are settings, such as an activation function."""

import dataclasses
import enum
import functools
import sys
from collections.abc import Set
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import PyTree

KeyPath: TypeAlias = tuple[Any, ...]


def find_settings(weights: PyTree) -> frozenset[KeyPath]:
    """Python's numbers count only in a tree that is written for such a filter. Elsewhere they are traced."""
    leaves = jax.tree.leaves_with_path(weights)
    if not (any(_is_untraceable(leaf) for _, leaf in leaves) or _holds_equinox_module(weights)):
        return frozenset()
    return frozenset(
        path for path, leaf in leaves if _is_untraceable(leaf) or type(leaf) in (bool, int, float)
    )


def hide_settings(weights: PyTree, paths: Set[KeyPath]) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, leaf: _Hidden(type(leaf), leaf) if path in paths else leaf, weights
    )


def show_settings(weights: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.value if _is_hidden(leaf) else leaf, weights, is_leaf=_is_hidden)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Hidden:
    kind: type  # 1, 1.0 and True are equal, but may not share a program.
    value: Any


def _is_hidden(leaf: Any) -> bool:
    return isinstance(leaf, _Hidden)


def _is_untraceable(leaf: Any) -> bool:
    """Not just any object: one that holds arrays would be compiled in, and go stale when they change."""
    is_function = callable(leaf) and hasattr(leaf, "__name__")
    return is_function or isinstance(leaf, str | bytes | enum.Enum | np.dtype | functools.partial)


def _holds_equinox_module(weights: PyTree) -> bool:
    def is_module(node: Any) -> bool:
        return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))

    return any(map(is_module, jax.tree.leaves(weights, is_leaf=is_module)))
