"""Gives the flat, padded rows of a compiled program the shape that the caller asked for.

An eager call does that with NumPy, so that a new batch size or `max_tokens` compiles nothing.
"""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jfsm._programs import program
from jfsm._tracing import arrays_for, is_traced
from jfsm._trees import Tree, for_rows
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.generation import Generation, SampledWith


def result_shape(prompts: int, single: bool, copies: int | None) -> tuple[int, ...]:
    """The axes that come before the tokens'."""
    return (() if single else (prompts,)) + (() if copies is None else (copies,))


def unpad(results: Tree, shape: tuple[int, ...], length: int) -> Tree:
    """Keeps the first rows, which fill `shape`, and the first `length` tokens of each."""
    cut = jax.tree.map(lambda leaf: leaf[: math.prod(shape), *[slice(length)] * (leaf.ndim > 1)], results)
    return jax.tree.map(lambda leaf: leaf.reshape((*shape, *leaf.shape[1:])), cut)


def with_width(rows: Generation, width: int) -> Generation:
    """Flat rows, cut or filled up to this many tokens."""

    def fitted(leaf: Any) -> Any:
        if leaf.ndim == 1 or leaf.shape[1] >= width:
            return leaf if leaf.ndim == 1 else leaf[:, :width]
        filler = (*rows._vocabulary.eos_ids, 0)[0] if leaf.dtype.kind == "i" else 0
        spare = [(0, (width - leaf.shape[1]) * (axis == 1)) for axis in range(leaf.ndim)]
        return arrays_for(leaf).pad(leaf, spare, constant_values=filler)

    return jax.tree.map(fitted, rows)


def concatenated(parts: list[Generation]) -> Generation:
    """Concatenates flat rows, padded to the widest part, and drops their contexts."""
    width = max(part.tokens.shape[1] for part in parts)
    bare = [with_width(dataclasses.replace(part, context=None), width) for part in parts]
    xp = arrays_for(bare)
    return bare[0] if len(bare) == 1 else jax.tree.map(lambda *rows: xp.concatenate(rows), *bare)


def finished(
    model: AdaptedModel,
    rows: Generation,
    prompts: Prompts,
    options: SampledWith,
    own: range,
    shape: tuple[int, ...],
    width: int,
) -> Generation:
    """Shapes the rows of the prompts in `own` for the caller, and gives each its prompt and its options."""
    if is_traced((model, rows, prompts, options)):
        rows = program()(_with_inputs)(rows, prompts, options, own=own, shape=shape, width=width)
    else:
        rows = _on_devices(model, _with_inputs(rows, prompts, options, own=own, shape=shape, width=width))
    # A program may give back an equal vocabulary from an earlier call, whose special tokens have other names.
    return dataclasses.replace(rows, _vocabulary=model.vocabulary)


def _with_inputs(
    rows: Generation,
    prompts: Prompts,
    options: SampledWith,
    *,
    own: range,
    shape: tuple[int, ...],
    width: int,
) -> Generation:
    prompts, options = lax.stop_gradient((prompts, options)) if is_traced(rows) else (prompts, options)

    def for_all(leaf: Any) -> Any:
        xp = jax.numpy if isinstance(leaf, jax.Array) else np
        return xp.broadcast_to(leaf, (*shape, *np.shape(leaf)))

    def for_each(leaf: Any) -> Any:
        if not leaf.ndim:
            return for_all(leaf)
        return for_rows(leaf[own.start : own.stop], math.prod(shape)).reshape((*shape, *leaf.shape[1:]))

    return dataclasses.replace(
        unpad(with_width(rows, width), shape, width),
        prompt_tokens=for_each(prompts.tokens),
        prompt_mask=for_each(prompts.mask),
        _sampled_with=SampledWith(
            jax.tree.map(for_each, options.each), jax.tree.map(for_all, options.shared), options.static
        ),
    )


def _on_devices(model: AdaptedModel, rows: Generation) -> Generation:
    """Replicates the rows on the devices that hold the weights."""
    sharding = next((x.sharding for x in model.weights if isinstance(x, jax.Array) and x.committed), None)
    if not isinstance(sharding, NamedSharding):
        return jax.device_put(rows, sharding)
    whole = NamedSharding(sharding.mesh, PartitionSpec())
    return jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, whole, lambda _: np.asarray(x)), rows)
