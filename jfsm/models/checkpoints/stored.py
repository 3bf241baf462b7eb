"""Reads the tensors of a safetensors file, a few rows at a time."""

import abc
import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
from numpy.typing import DTypeLike

from jfsm._errors import Error

BLOCK_ENTRIES = 1 << 21  # How many entries are read or converted at once, which bounds the temporary arrays.
_ALIGNMENT = 64

# By their names in safetensors, whose own reader for NumPy has no 8-bit floats.
FLOATS: dict[str, DTypeLike] = {"F64": np.float64, "F32": np.float32, "BF16": jnp.bfloat16, "F16": np.float16}
FP8: dict[str, DTypeLike] = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2}
BYTES: dict[str, DTypeLike] = {"U8": np.uint8, "F8_E8M0": np.uint8}


@dataclasses.dataclass(frozen=True)
class Tensor(abc.ABC):
    """An array of a checkpoint that has not been read yet."""

    name: str  # as the checkpoint spells it
    shape: tuple[int, ...]
    dtype: str  # as safetensors spells it

    @abc.abstractmethod
    def rows(self, first: int, end: int) -> np.ndarray:
        """`array[first:end]`"""

    def read(self, dtype: np.dtype) -> np.ndarray:
        # JAX uses an aligned array on a CPU as it is, and would copy any other.
        size = math.prod(self.shape) * dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        array = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(self.shape)
        for first, end in self._spans():
            array[first:end] = self.rows(first, end)
        return array

    def equals(self, other: "Tensor") -> bool:
        return self.shape == other.shape and all(
            np.array_equal(self.rows(*span), other.rows(*span)) for span in self._spans()
        )

    def _spans(self) -> Iterator[tuple[int, int]]:
        step = max(1, BLOCK_ENTRIES // math.prod(self.shape[1:]))
        return ((first, min(first + step, self.shape[0])) for first in range(0, self.shape[0], step))


@dataclasses.dataclass(frozen=True)
class StoredTensor(Tensor):
    path: Path
    offset: int  # of its first byte in the file

    def rows(self, first: int, end: int) -> np.ndarray:
        dtype, width = np.dtype((FLOATS | FP8 | BYTES)[self.dtype]), math.prod(self.shape[1:])
        row_bytes = width * dtype.itemsize
        data = np.fromfile(
            self.path, np.uint8, (end - first) * row_bytes, offset=self.offset + first * row_bytes
        )
        return data.view(dtype).reshape(end - first, *self.shape[1:])


def stored_tensors(path: Path) -> Iterator[StoredTensor]:
    """A file starts with the length of its header, in 8 bytes. The header is JSON, and the data follow it."""
    try:
        safetensors.safe_open(path, framework="numpy")  # This checks the header against the file.
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (safetensors.SafetensorError, OSError) as error:
        raise Error(f"{path} is truncated, or is not a safetensors file: {error}") from error
    for name, entry in header.items():
        if name != "__metadata__":
            yield StoredTensor(
                name, tuple(entry["shape"]), entry["dtype"], path, start + entry["data_offsets"][0]
            )
