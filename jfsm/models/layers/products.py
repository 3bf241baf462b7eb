"""Matrix products, which are nearly all of a decoder's time."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Num

from jfsm.models.fusion import Fusion
from jfsm.models.weights import Part, operand_dtype

_FEW_ROWS = 64
_BLOCKS = 8
GPU_ROWS = 8
_LARGE_PRODUCT = 1 << 19
_SUMS_OF_PRODUCTS_ARE_SAFE = jax.__version_info__ >= (0, 12)  # The CPU kernel of jax 0.10 can crash on them.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a low-rank adapter adds to a part's outputs, and how much."""

    outputs: Fusion
    pieces: int  # How many modules of a checkpoint make up the part,
    piece: int  # and which of them is adapted.
    scale: float


def contract(subscripts: str, left: Array, right: Array) -> Array:
    """An einsum into float32."""
    # Accelerators round float32 operands to fewer bits unless told not to. A user's own setting wins.
    exact = left.dtype == jnp.float32 and jax.default_matmul_precision.value is None
    precision = lax.Precision.HIGHEST if exact else None
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def linear(part: Part, x: Float[Array, "batch time inputs"]) -> Float[Array, "batch time outputs"]:
    weight = part["weight"]
    rows = x.reshape(-1, x.shape[-1]).astype(operand_dtype(part))
    if "scale" in part:
        # Tied to the rows, or XLA would widen the weights once, before the loop, and read those ever after.
        weight, rows = lax.optimization_barrier((weight, rows))
    if len(rows) <= _FEW_ROWS:
        y = lax.platform_dependent(weight, rows, cpu=_on_cpu, cuda=_on_gpu, default=_rows_first)
    else:
        y = _rows_first(weight, rows)
    if "scale" in part:
        y *= part["scale"][None].astype(jnp.float32)
    if "bias" in part:
        y += part["bias"][None].astype(jnp.float32)
    if "lora" in part:
        y += adapted(part["lora"], x.reshape(rows.shape))
    return y.reshape(*x.shape[:-1], -1)


def adapted(
    adapters: dict[str, Part], rows: Float[Array, "rows inputs"] | None
) -> Float[Array, "rows_or_inputs outputs"]:
    """What a part's adapters add for these rows. With None, what they add to its transposed matrix."""
    pieces = {}
    for adapter in adapters.values():
        a, b, slot = adapter["a"], adapter["b"], adapter["slot"]
        low = a.T if rows is None else _rows_first(a, rows.astype(a.dtype))
        pieces[slot.piece] = _rows_first(b, low.astype(b.dtype)) * slot.scale
    sizes = enumerate(slot.outputs.sizes(slot.pieces))
    return slot.outputs.join(
        [pieces.get(n, jnp.zeros((len(low), size), jnp.float32)) for n, size in sizes], 1
    )


def _rows_first(
    weight: Num[Array, "outputs inputs"], rows: Float[Array, "rows inputs"]
) -> Float[Array, "rows outputs"]:
    return contract("ri,oi->ro", rows, weight.astype(rows.dtype))


def is_slow_on_gpu(rows: int, dtype: np.dtype) -> bool:
    """XLA may widen a single row's operands to float32 and read the weights slowly, so it is repeated."""
    return rows == 1 and dtype != jnp.float32


def _on_gpu(
    weight: Num[Array, "outputs inputs"], rows: Float[Array, "rows inputs"]
) -> Float[Array, "rows outputs"]:
    if not is_slow_on_gpu(len(rows), rows.dtype):
        return _rows_first(weight, rows)
    repeated = lax.optimization_barrier(rows.repeat(GPU_ROWS, axis=0))
    return lax.optimization_barrier(_rows_first(weight, repeated))[:1]


def _on_cpu(
    weight: Num[Array, "outputs inputs"], rows: Float[Array, "rows inputs"]
) -> Float[Array, "rows outputs"]:
    if weight.dtype != jnp.int8 or not _SUMS_OF_PRODUCTS_ARE_SAFE:
        return _weight_first(weight.astype(rows.dtype), rows)
    return _sums_of_products(weight, rows)


@jax.custom_jvp
def _sums_of_products(
    weight: Num[Array, "outputs inputs"], rows: Float[Array, "rows inputs"]
) -> Float[Array, "rows outputs"]:
    """A matrix product would first store the widened weights. This widens them as it reads."""
    return _transposed((weight.astype(jnp.float32)[:, None] * rows.astype(jnp.float32)[None]).sum(axis=2))


# Its own gradient would store every product.
_sums_of_products.defjvps(None, lambda tangent, _, weight, __: _rows_first(weight, tangent))


def _weight_first(
    weight: Num[Array, "outputs inputs"], rows: Float[Array, "rows inputs"]
) -> Float[Array, "rows outputs"]:
    """XLA's CPU kernels repack the right operand on every call, so the small one goes there."""
    if len(rows) == 1:
        blocks = math.gcd(len(weight), _BLOCKS)  # XLA shares these out among its threads better than rows.
        in_blocks = weight.reshape(blocks, -1, weight.shape[1])
        return contract("boi,bi->bo", in_blocks, rows.repeat(blocks, 0)).reshape(1, -1)
    return _transposed(contract("oi,ri->or", weight, rows))


def _transposed(product: Float[Array, "outputs rows"]) -> Float[Array, "rows outputs"]:
    # Without the barrier XLA folds the transpose into the product, which swaps the operands back.
    product = lax.optimization_barrier(product)
    if product.size < _LARGE_PRODUCT:
        return product.T
    # Fused into what follows, a large transpose reads memory in the worst order. Only a branch stops fusion.
    by_columns = functools.partial(jnp.ravel, order="F")
    return lax.cond(product[0, 0] > 0, by_columns, by_columns, product).reshape(product.shape[::-1])
