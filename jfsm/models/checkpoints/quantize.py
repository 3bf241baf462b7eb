"""Rounds a matrix to 8 bits, on the host."""

import math

import numpy as np
from jaxtyping import Int8, Shaped

_LARGEST = 127
_BLOCK_ENTRIES = 1 << 21  # Only so many exist in float32 at once.


def to_int8(
    matrix: Shaped[np.ndarray, "outputs inputs"], dtype: np.dtype
) -> tuple[Int8[np.ndarray, "outputs inputs"], Shaped[np.ndarray, "outputs"]]:
    """Whole numbers, and a scale in `dtype` for each row. A row with a NaN or infinity gets such a scale."""
    rounded, scales = np.empty(matrix.shape, np.int8), np.empty(len(matrix), dtype)
    step = math.ceil(_BLOCK_ENTRIES / matrix.shape[1])
    for rows in (slice(first, first + step) for first in range(0, len(matrix), step)):
        block = matrix[rows].astype(np.float32)
        scales[rows] = np.abs(block).max(axis=1) / _LARGEST
        with np.errstate(divide="ignore", invalid="ignore"):
            block /= scales[rows, None].astype(np.float32)
        rounded[rows] = np.nan_to_num(block, copy=False).round().clip(-_LARGEST, _LARGEST)
    return rounded, scales
