"""Gives the flat, padded rows of a compiled program the shape that the caller asked for."""

import dataclasses
import functools
import math
from typing import TypeVar

import jax
from jax import Array, lax

from jfsm.decode.results.generation import Generation
from jfsm.tokens import Vocabulary

Tree = TypeVar("Tree")


def result_shape(prompts: int, single: bool, copies: int | None) -> tuple[int, ...]:
    """The axes that come before the tokens'."""
    return (() if single else (prompts,)) + (() if copies is None else (copies,))


@functools.partial(jax.jit, static_argnames=("shape", "length"))
def unpad(results: Tree, shape: tuple[int, ...], length: int, first: int | None = None) -> Tree:
    """Keeps the rows from `first` that fill `shape`, and the first `length` tokens of each."""

    def unpad_leaf(leaf: Array) -> Array:
        # A static slice where it will do: on a mesh, the gradient of a dynamic one has no sharding.
        rows = math.prod(shape)
        leaf = leaf[:rows] if first is None else lax.dynamic_slice_in_dim(leaf, first, rows)
        leaf = leaf if leaf.ndim == 1 else leaf[:, :length]
        return leaf.reshape((*shape, *leaf.shape[1:]))

    return jax.tree.map(unpad_leaf, results)


def unpad_generation(
    rows: Generation, vocabulary: Vocabulary, shape: tuple[int, ...], length: int, first: int | None = None
) -> Generation:
    """`jit` may give back an equal vocabulary from an earlier call, whose special tokens have other names."""
    return dataclasses.replace(unpad(rows, shape, length, first), _vocabulary=vocabulary)
