"""Gives the flat, padded rows of a compiled program the shape that the caller asked for."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jfsm._meshes import on_mesh
from jfsm.decode.model import Prompts
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.sampled_with import SampledWith
from jfsm.tokens import Vocabulary

Tree = TypeVar("Tree")


class Inputs(NamedTuple):
    """What a `Generation` keeps of its call, before each row gets its copy."""

    prompts: Prompts
    sampled_with: SampledWith  # The sampler and the context's lengths may have an axis of prompts.


def result_shape(prompts: int, single: bool, copies: int | None) -> tuple[int, ...]:
    """The axes that come before the tokens'."""
    return (() if single else (prompts,)) + (() if copies is None else (copies,))


@functools.partial(jax.jit, static_argnames=("shape", "length"))
def unpad(results: Tree, shape: tuple[int, ...], length: int, first: int | None = None) -> Tree:
    """Keeps the rows from `first` that fill `shape`, and the first `length` tokens of each."""
    return jax.tree.map(
        lambda leaf: _rows(leaf if leaf.ndim == 1 else leaf[:, :length], shape, first), results
    )


def unpad_generation(
    rows: Generation,
    inputs: Inputs,
    vocabulary: Vocabulary,
    shape: tuple[int, ...],
    length: int,
    first: int | None = None,
) -> Generation:
    # The static options stay out of `jit`, so that a new stop string compiles nothing. And `jit` may give
    # back an equal vocabulary from an earlier call, whose special tokens have other names.
    traced = inputs._replace(sampled_with=dataclasses.replace(inputs.sampled_with, static=None))
    generation = _with_inputs(rows, traced, shape, length, first)
    sampled_with = dataclasses.replace(generation._sampled_with, static=inputs.sampled_with.static)
    return dataclasses.replace(generation, _vocabulary=vocabulary, _sampled_with=sampled_with)


@functools.partial(jax.jit, static_argnames=("shape", "length"))
@on_mesh
def _with_inputs(
    rows: Generation, inputs: Inputs, shape: tuple[int, ...], length: int, first: int | None
) -> Generation:
    prompts, options = lax.stop_gradient(inputs)
    copies = len(rows.lengths) // len(prompts.tokens)

    def for_all(leaf: Array) -> Array:
        return jnp.broadcast_to(leaf, (*shape, *leaf.shape))

    def for_each(leaf: Any) -> Array:
        return _rows(leaf.repeat(copies, axis=0), shape, first) if leaf.ndim else for_all(leaf)

    return dataclasses.replace(
        unpad(rows, shape, length, first),
        prompt_tokens=for_each(prompts.tokens),
        prompt_mask=for_each(prompts.mask),
        _sampled_with=SampledWith(
            sampler=jax.tree.map(for_each, options.sampler),
            context_lengths=jax.tree.map(for_each, options.context_lengths),
            think_tokens=jax.tree.map(for_all, options.think_tokens),
            processors=jax.tree.map(for_all, options.processors),
            static=None,
        ),
    )


def _rows(leaf: Array, shape: tuple[int, ...], first: int | None) -> Array:
    # A static slice where it will do: on a mesh, the gradient of a dynamic one has no sharding.
    count = math.prod(shape)
    leaf = leaf[:count] if first is None else lax.dynamic_slice_in_dim(leaf, first, count)
    return leaf.reshape((*shape, *leaf.shape[1:]))
