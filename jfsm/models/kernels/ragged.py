"""A product in which each run of rows has a matrix of its own, as kernels that read the matrices in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Float, Int

from jfsm.models.kernels import library
from jfsm.models.weights import Part

_TILE = 128
_BY_INPUTS = lax.RaggedDotDimensionNumbers((([1], [2]), ([], [])), [0], [0])
_BY_OUTPUTS = lax.RaggedDotDimensionNumbers((([1], [1]), ([], [])), [0], [0])
_BY_ROWS = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])


def takes(chip: library.Chip | None, part: Part) -> bool:
    weight, tile = part["weight"], _TILE if chip == "tpu" else 64
    is_tiled = all(size % tile == 0 for size in weight.shape[1:])
    return chip is not None and weight.dtype == jnp.bfloat16 and is_tiled


def product(
    weights: Float[Array, "runs outputs inputs"], rows: Float[Array, "rows inputs"], sizes: Int[Array, "runs"]
) -> Float[Array, "rows outputs"]:
    """The runs have these `sizes`. Rows past the last run give zeros."""
    padded = jnp.pad(rows.astype(weights.dtype), ((0, -len(rows) % _TILE), (0, 0)))
    return _product(weights, padded, sizes.astype(jnp.int32))[: len(rows)].astype(jnp.float32)


@jax.custom_vjp
@sequential_vmap
def _product(weights: Array, rows: Array, sizes: Array) -> Array:
    if library.is_tpu():
        return _in_runs(_tokamax(rows, weights, sizes, _BY_INPUTS), sizes)
    # On Hopper tokamax would transpose the weights in every step. JAX's own kernel takes them as they lie.
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    with library.calling(), jax.named_scope("ragged_product"):
        found = ragged_dot(
            rows,
            weights,
            group_sizes=sizes,
            transpose_rhs=True,
            block_m=64,
            block_n=_TILE if weights.shape[1] % _TILE == 0 else 64,
            block_k=64,
            max_concurrent_steps=4,
            grid_block_n=4,
        )
    return _in_runs(found, sizes)


@sequential_vmap
def _gradients(weights: Array, rows: Array, sizes: Array, cotangent: Array) -> tuple[Array, Array]:
    d_rows = _in_runs(_tokamax(cotangent, weights, sizes, _BY_OUTPUTS), sizes)
    return _tokamax(cotangent, rows, sizes, _BY_ROWS), d_rows


_product.defvjp(
    lambda *arrays: (_product(*arrays), arrays),
    lambda saved, cotangent: (*_gradients(*saved, cotangent), None),
)


def _tokamax(left: Array, right: Array, sizes: Array, dimensions: Any) -> Array:
    import tokamax

    with library.calling():
        return tokamax.ragged_dot_general(left, right, sizes, dimensions, implementation="mosaic")


def _in_runs(rows: Array, sizes: Array) -> Array:
    """A kernel leaves the rows past the last run unwritten."""
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), rows, 0)
