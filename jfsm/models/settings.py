"""Makes static the leaves of a user's weights that `jit` cannot trace, such as an activation function."""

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
    """The paths of the static leaves.

    A tree with a function, a string or an Equinox module was written for a filter such as `eqx.filter_jit`,
    so its Python numbers are static too. In any other tree they are traced.
    """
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
    """Other objects may hold arrays. Made static, those would be compiled in, and go stale on a change."""
    is_function = callable(leaf) and hasattr(leaf, "__name__")
    return is_function or isinstance(leaf, str | bytes | enum.Enum | np.dtype | functools.partial)


def _holds_equinox_module(weights: PyTree) -> bool:
    def is_module(node: Any) -> bool:
        return isinstance(node, getattr(sys.modules.get("equinox"), "Module", ()))

    return any(map(is_module, jax.tree.leaves(weights, is_leaf=is_module)))
