"""Presents the tensors of an FP8 or MXFP4 checkpoint as the ordinary ones that they stand for.

- FP8 stores a matrix as 8-bit floats, and beside it the scales that multiply them: one for the whole matrix,
  for each row, or for each block, such as 128 by 128.
- MXFP4 stores 4-bit floats, two to a byte, and a power of two for each 32 of them.

Only weights are read. Such checkpoints may also hold scales for rounding activations and the cache to 8 bits.
jfsm does not round those, and neither does `transformers` once it has dequantized a model.
"""

import dataclasses
import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float32, Shaped

from jfsm._errors import Error, UnsupportedError
from jfsm.models.checkpoints.stored import BYTES, FLOATS, FP8, Tensor
from jfsm.models.families.fields import Fields, nested

# Each FP8 `quant_method`, and the `weight_block_size` of a config that gives none.
_FP8_METHODS = {"fp8": [128, 128], "mxfp8": [1, 32], "fbgemm_fp8": None}
_SCALE_SUFFIXES = ("_scale_inv", "_scale")  # After a weight's name. Despite "inv", both multiply it.
_ACTIVATION_SCALE = r".*[._](activation_scale|input_scale|input_scale_ub|output_scale)|.*\.(q|k|v|kv)_scale"

# The value of each 4-bit float, and then the two values of each byte, the lower four bits first.
_FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), np.repeat(_FP4, 16)], axis=1)


@dataclasses.dataclass(frozen=True)
class Quantization:
    """What config.json says of a quantized checkpoint. The tensors themselves say which are quantized."""

    block_sizes: tuple[tuple[int, int], ...] = ()  # The rows and columns that may share a scale.
    rounds_products: bool = False  # to the dtype of the scales, as compressed-tensors does outside experts


def read_quantization(fields: Fields) -> Quantization | None:
    """None for an ordinary checkpoint. A format that jfsm cannot read is refused by name."""
    settings = nested(fields, "quantization_config") or nested(
        nested(fields, "text_config"), "quantization_config"
    )
    if not settings:
        return None
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    method = "bitsandbytes" if is_bitsandbytes else settings.get("quant_method")
    if method == "mxfp4":
        return Quantization()
    if method == "compressed-tensors":
        blocks = _compressed_tensors_blocks(settings)
    elif isinstance(method, str) and method in _FP8_METHODS:
        blocks = [settings.get("weight_block_size", _FP8_METHODS[method])]
    else:
        raise _refusal(f"quant_method={reprlib.repr(method)}")
    if settings.get("expert_dtype", "fp8") != "fp8":
        raise _refusal(f"expert_dtype={reprlib.repr(settings['expert_dtype'])}")
    return Quantization(
        tuple(_block_size(block) for block in blocks if block is not None), method == "compressed-tensors"
    )


def dequantized(tensors: Mapping[str, Tensor], quantization: Quantization) -> dict[str, Tensor]:
    """Puts one ordinary tensor in the place of each quantized one and its scales. Nothing is read yet."""
    result = {name: tensor for name, tensor in tensors.items() if not re.fullmatch(_ACTIVATION_SCALE, name)}
    for name, tensor in list(result.items()):
        if tensor.dtype in FP8:
            scales = next((name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in result), None)
            if scales is None:
                raise Error(f"{tensor.name} is stored in FP8, but there is no {tensor.name}_scale_inv.")
            result[name] = _fp8_tensor(tensor, result.pop(scales), quantization)
        elif name.endswith("_blocks") and f"{(stem := name.removesuffix('_blocks'))}_scales" in result:
            if stem in result:
                raise Error(f"The checkpoint holds the tensor {result[stem].name} twice, once in MXFP4.")
            result[stem] = _mxfp4_tensor(result.pop(name), result.pop(f"{stem}_scales"))
    return result


@dataclasses.dataclass(frozen=True)
class _Fp8Tensor(Tensor):
    values: Tensor
    scales: Tensor
    grid: tuple[int, ...]  # The shape of the scales, with an axis for each axis of the values.
    block: tuple[int, ...]  # How many values share a scale, along each axis.

    def rows(self, first: int, end: int) -> Shaped[np.ndarray, "rows ..."]:
        low, high = first // self.block[0], (end - 1) // self.block[0] + 1
        scales = _as_factors(self.scales.rows(low, high)).reshape(-1, *self.grid[1:])
        values = self.values.rows(first, end).astype(np.float32)
        scales = scales[np.arange(first, end) // self.block[0] - low]
        for axis in range(1, values.ndim):
            if self.grid[axis] > 1:
                scales = scales.take(np.arange(self.shape[axis]) // self.block[axis], axis)
        values *= scales
        return values.astype(FLOATS[self.dtype], copy=False)


@dataclasses.dataclass(frozen=True)
class _Mxfp4Tensor(Tensor):
    """Experts' matrices. They are packed by output, and `transformers` holds them as [inputs, outputs]."""

    blocks: Tensor  # [experts, outputs, groups, bytes]
    scales: Tensor  # [experts, outputs, groups]

    def rows(self, first: int, end: int) -> Float32[np.ndarray, "experts inputs outputs"]:
        values = _FP4_PAIRS.take(self.blocks.rows(first, end), axis=0)
        values *= _as_factors(self.scales.rows(first, end))[..., None, None]
        return values.reshape(end - first, self.shape[2], self.shape[1]).swapaxes(1, 2)


def _fp8_tensor(values: Tensor, scales: Tensor, quantization: Quantization) -> Tensor:
    shape, grid = values.shape, scales.shape
    if math.prod(grid) == 1:
        grid = (1,) * len(shape)
    elif grid == shape[:-2]:  # One for each expert.
        grid += (1, 1)
    if len(shape) < 2 or len(grid) != len(shape) or 0 in grid or scales.dtype not in FLOATS | BYTES:
        raise _misfit(values, scales)

    def block(axis: int) -> int:
        """A size from config.json may leave a smaller block at the end. Any other must divide the axis."""
        declared = (sizes[axis] for sizes in quantization.block_sizes if axis >= -2)
        size = next((size for size in declared if math.ceil(shape[axis] / size) == grid[axis]), None)
        if size is None and shape[axis] % grid[axis]:
            raise _misfit(values, scales)
        return size or shape[axis] // grid[axis]

    is_rounded = quantization.rounds_products and scales.dtype in FLOATS and ".experts." not in values.name
    dtype, sizes = scales.dtype if is_rounded else "F32", tuple(map(block, range(-len(shape), 0)))
    return _Fp8Tensor(values.name, shape, dtype, values, scales, grid, sizes)


def _mxfp4_tensor(blocks: Tensor, scales: Tensor) -> Tensor:
    if (
        len(blocks.shape) != 4
        or blocks.shape[:3] != scales.shape
        or {blocks.dtype, scales.dtype} - BYTES.keys()
    ):
        raise _misfit(blocks, scales)
    experts, outputs, groups, size = blocks.shape
    # bfloat16 holds every MXFP4 value exactly.
    return _Mxfp4Tensor(blocks.name, (experts, 2 * groups * size, outputs), "BF16", blocks, scales)


def _as_factors(scales: Shaped[np.ndarray, "*grid"]) -> Float32[np.ndarray, "*grid"]:
    """A scale of one byte is an exponent: 127 stands for 1, and 128 for 2."""
    if scales.dtype == np.uint8:
        return np.ldexp(np.float32(1), scales.astype(np.int32) - 127)
    return scales.astype(np.float32)


def _compressed_tensors_blocks(settings: Fields) -> list[Any]:
    """This format has many schemes. jfsm reads those whose weights are 8-bit floats times a scale."""
    if settings.get("transform_config"):
        raise _refusal("compressed-tensors with a transform_config")
    if nested(settings, "sparsity_config").get("format", "dense") != "dense":
        raise _refusal("compressed-tensors with packed sparse weights")
    groups = nested(settings, "config_groups")
    schemes = [weights for name in groups if (weights := nested(nested(groups, name), "weights"))]
    for weights in schemes:
        kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
        if (kind, bits) != ("float", 8):
            raise _refusal(f"compressed-tensors with {reprlib.repr(bits)}-bit {reprlib.repr(kind)} weights")
        if not weights.get("symmetric", True):
            raise _refusal("compressed-tensors with zero points")
    return [
        [1, weights.get("group_size")]
        if weights.get("strategy") == "group"
        else weights.get("block_structure")
        for weights in schemes
    ]


def _block_size(given: Any) -> tuple[int, int]:
    match given:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise Error(f"In config.json, a block's size must be two positive integers, not {reprlib.repr(given)}.")


def _misfit(values: Tensor, scales: Tensor) -> Error:
    return Error(
        f"{scales.name} ({scales.dtype}, shape {scales.shape}) cannot be the scales of "
        f"{values.name} ({values.dtype}, shape {values.shape})."
    )


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The quantization_config is not supported: {what}. jfsm reads FP8 and MXFP4. "
        'For 8-bit weights, load the original model with quantize="int8".'
    )
