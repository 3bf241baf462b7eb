"""Speeds up a tunix model on a CPU by reordering the operands of its matrix products.

With the products as tunix writes them, XLA's CPU kernels transpose all the keys, values and attention scores
in every layer, and some weights in every step. This module keeps the cache transposed, traces the model's
pass, and replays it with those operands swapped. The results are the same.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import primitives
from jaxtyping import Array, PyTree

from jfsm.models.layers.products import linear


class _Transposed(NamedTuple):
    array: Array
    order: tuple[int, ...]


def stored(layers: PyTree) -> PyTree:
    """Converts tunix's cache to the transposed form that `on_stored` takes."""
    return jax.tree.map_with_path(_heads_first, layers)


def on_stored(read: Callable[[PyTree], tuple[Any, PyTree]], layers: PyTree) -> tuple[Any, PyTree]:
    """Calls `read` on a cache from `stored`. `read` takes tunix's form and returns a result and a cache."""

    def whole(layers: PyTree) -> tuple[Any, PyTree]:
        result, layers = read(stored(layers))  # `stored` is its own inverse.
        return result, stored(layers)

    if jax.default_backend() != "cpu":
        return read(layers)
    traced, shapes = jax.make_jaxpr(whole, return_shape=True)(layers)
    results = _replay(traced.jaxpr, [*traced.consts, *jax.tree.leaves(layers)])
    return jax.tree.unflatten(jax.tree.structure(shapes), map(_plain, results))


def _heads_first(path: Sequence[Any], leaf: Array) -> Array:
    is_turned = jax.default_backend() == "cpu" and path[-1].key in ("k", "v") and leaf.ndim == 4
    return leaf.swapaxes(1, 2) if is_turned else leaf


def _replay(jaxpr: core.Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def value_of(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _apply(equation, list(map(value_of, equation.invars)))
        values |= zip(
            equation.outvars, results if equation.primitive.multiple_results else [results], strict=True
        )
    return list(map(value_of, jaxpr.outvars))


def _apply(equation: Any, inputs: list[Any]) -> Any:
    primitive, params = equation.primitive, equation.params
    if primitive is primitives.jit_p:
        return _replay(params["jaxpr"].jaxpr, [*params["jaxpr"].consts, *inputs])
    if primitive is primitives.remat_p:  # No gradient is taken through a step.
        return _replay(params["jaxpr"], inputs)
    if primitive is primitives.transpose_p:
        return _Transposed(_plain(inputs[0]), params["permutation"])
    if primitive is primitives.dynamic_update_slice_p and isinstance(inputs[0], _Transposed):
        (array, order), update, *starts = inputs
        back = np.argsort(order).tolist()
        written = lax.dynamic_update_slice(array, _plain(update).transpose(back), [starts[n] for n in back])
        return _Transposed(written, order)
    if primitive is primitives.dot_general_p and (product := _turned(params, *inputs)) is not None:
        return product.astype(equation.outvars[0].aval.dtype)
    return primitive.bind(*map(_plain, inputs), **primitive.get_bind_params(params))


def _turned(params: dict[str, Any], left: Any, right: Any) -> Array | None:
    """Computes a product in a form that avoids a transpose, or returns None if it needs no change."""
    summed, batch = params["dimension_numbers"]
    precision = params["precision"], params["preferred_element_type"]
    if batch[0] and isinstance(left, _Transposed) and not isinstance(right, _Transposed):
        # With the cache as the right operand, its positions stay on the last axis of the scores.
        product = lax.dot_general(right, _plain(left), (summed[::-1], batch[::-1]), *precision)
        first, last = len(batch[0]), right.ndim - len(summed[1])
        return product.transpose(*range(first), *range(last, product.ndim), *range(first, last))
    if not batch[0] and list(summed[1]) != sorted(summed[1]):
        # XLA transposes a weight unless its contracted axes are listed in their stored order.
        in_order: Any = tuple(zip(*sorted(zip(*summed, strict=True), key=lambda pair: pair[1]), strict=True))
        return lax.dot_general(_plain(left), _plain(right), (in_order, batch), *precision)
    is_head = (
        isinstance(right, _Transposed) and right.order == (1, 0) and summed == ((2,), (0,)) and not batch[0]
    )
    if is_head and (rows := _plain(left)).ndim == 3 and rows.dtype == right.array.dtype:
        return linear({"weight": right.array}, rows)
    return None


def _plain(value: Any) -> Any:
    return lax.transpose(*value) if isinstance(value, _Transposed) else value
