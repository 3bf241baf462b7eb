"""From the tensors of Hugging Face safetensors files to a decoder's weights."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import Mesh
from jaxtyping import Int8, Shaped

from jfsm._errors import Error, UnsupportedError
from jfsm.models.checkpoints.recipes import Recipe, recipes
from jfsm.models.config import Config
from jfsm.models.families import FAMILIES
from jfsm.models.weights import Part, Weights, is_part, weight_shapes

_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
_BLOCK_ENTRIES = 1 << 21  # Only so many are read, or rounded in float32, at once.
_ALIGNMENT = 64
_LARGEST_INT8 = 127

# Checkpoints come with and without these.
_PREFIX = r"^(pretrained_model\.|transformer\.|gpt_neox\.|model\.|language_model\.)+"
# Causal masks and RoPE tables, which older versions of transformers saved and none reads back.
_DERIVED = r".*\.\d+\.(attn|attention)\.(masked_)?bias|(.*\.)?rotary_emb\.inv_freq"
_UNREAD = "|".join(
    [
        r"(v_head|value_head|mtp)\..*",  # Heads for training, and for drafting.
        r"(vision_tower|multi_modal_projector|visual|audio_tower|vision_embedder|embed_vision|embed_audio)\..*",
    ]
)


@dataclasses.dataclass(frozen=True)
class Tensor:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def read(self, dtype: np.dtype) -> np.ndarray:
        # A CPU device takes over an aligned array, where it would copy any other.
        size = math.prod(self.shape) * dtype.itemsize
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        array = memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(self.shape)
        for rows, block in self._blocks():
            array[rows] = block
        return array

    def equals(self, other: "Tensor") -> bool:
        pairs = zip(self._blocks(), other._blocks(), strict=True)
        return self.shape == other.shape and all(np.array_equal(a, b) for (_, a), (_, b) in pairs)

    def _blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(1, _BLOCK_ENTRIES // math.prod(self.shape[1:]))
        for first in range(0, self.shape[0], step):
            rows = slice(first, min(first + step, self.shape[0]))
            # What has been read of a mapped file stays in the process's memory until the file is closed.
            with safetensors.safe_open(self.path, framework="numpy") as file:
                yield rows, file.get_slice(self.name)[rows]


def read_weights(
    config: Config, files: Iterable[Path], dtype: np.dtype | None, mesh: Mesh | None, quantized: bool
) -> Weights:
    """Checks every name and shape, then moves the weights to their devices one at a time.

    With no `dtype`, they keep that of the checkpoint's embedding.
    """
    tensors, names = open_tensors(files, config), FAMILIES[config.family].names
    parts = recipes(config, tensors)
    shapes = {name: shape for recipe in jax.tree.leaves(parts) for name, shape in recipe.shapes.items()}
    embedding, head_name = f"{names['embedding']}.weight", f"{names['head']}.weight"
    # A tied matrix may be saved under either of its names, or both.
    head = tensors.pop(head_name, None) if config.tied_head else None
    if head is not None:
        tensors.setdefault(embedding, head)
    check_tensors(tensors, shapes)
    if head is not None:
        check_tensors({embedding: head}, {embedding: shapes[embedding]})
    if head not in (None, tensors[embedding]) and not head.equals(tensors[embedding]):
        raise Error(
            f"config.json ties the head to the embedding, but the checkpoint's {head_name} differs "
            'from it. To use both, set "tie_word_embeddings": false.'
        )
    chosen = np.dtype(_DTYPES[tensors[embedding].dtype]) if dtype is None else dtype

    def make(recipe: Recipe, dtype: np.dtype) -> np.ndarray:
        return recipe.fuse(lambda name: tensors[name].read(dtype))

    def read_part(own: dict[str, Recipe], likes: Part) -> Part:
        arrays = {}
        if "scale" in likes:  # from the stored values, so that they are rounded only once
            stored = jnp.result_type(*(_DTYPES[tensors[name].dtype] for name in own["weight"].shapes))
            rows = make(own["weight"], stored).reshape(-1, likes["weight"].shape[-1])
            arrays["weight"], arrays["scale"] = to_int8(rows, chosen)
        arrays |= {name: make(recipe, chosen) for name, recipe in own.items() if name not in arrays}
        return {name: place(arrays[name].reshape(like.shape), like.sharding) for name, like in likes.items()}

    likes = weight_shapes(config, chosen, mesh, quantized)
    return jax.tree.map(read_part, parts, likes, is_leaf=is_part)


def to_int8(
    matrix: Shaped[np.ndarray, "outputs inputs"], dtype: np.dtype
) -> tuple[Int8[np.ndarray, "outputs inputs"], Shaped[np.ndarray, "outputs"]]:
    """Whole numbers, and a scale in `dtype` for each row. A row with a NaN or infinity gets such a scale."""
    rounded, scales = np.empty(matrix.shape, np.int8), np.empty(len(matrix), dtype)
    step = math.ceil(_BLOCK_ENTRIES / matrix.shape[1])
    for rows in (slice(first, first + step) for first in range(0, len(matrix), step)):
        block = matrix[rows].astype(np.float32)
        scales[rows] = np.abs(block).max(axis=1) / _LARGEST_INT8
        with np.errstate(divide="ignore", invalid="ignore"):
            block /= scales[rows, None].astype(np.float32)
        rounded[rows] = np.nan_to_num(block, copy=False).round().clip(-_LARGEST_INT8, _LARGEST_INT8)
    return rounded, scales


def place(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Sends each of this process's devices its own shard."""
    if sharding is None:
        placed = jax.device_put(array)
    else:
        placed = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    return placed.block_until_ready()  # or the host's copies would pile up behind a slow transfer


def open_tensors(files: Iterable[Path], config: Config, prefix: str = "") -> dict[str, Tensor]:
    """Those that play a part in reading text, by their names within the text model."""
    tensors: dict[str, Tensor] = {}
    skipped = f"{_DERIVED}|{_unread(config)}"
    for name, tensor in _stored(files, prefix):
        if re.fullmatch(skipped, name):
            continue
        if name in tensors:
            raise Error(f"The checkpoint holds the tensor {tensor.name} twice.")
        tensors[name] = tensor
    return tensors


def unread_tensors(files: Iterable[Path], config: Config, prefix: str = "") -> set[str]:
    """The stored names of the weights that `open_tensors` leaves out, such as a value head's."""
    unread = _unread(config)
    return {tensor.name for name, tensor in _stored(files, prefix) if re.fullmatch(unread, name)}


def _unread(config: Config) -> str:
    # A layer that reads another's keys may be saved with weights for its own.
    borrowers = [
        n for n, block in enumerate(config.layers) if getattr(block.mixer, "source", None) is not None
    ]
    return "|".join([_UNREAD, *(rf"layers\.{n}\.self_attn\.[kv]_(proj|norm)\..*" for n in borrowers)])


def _stored(files: Iterable[Path], prefix: str) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise Error(f"{path} is truncated, or is not a safetensors file: {error}") from error
        for stored_name in file.offset_keys():
            name, header = re.sub(_PREFIX, "", stored_name.removeprefix(prefix)), file.get_slice(stored_name)
            yield name, Tensor(path, stored_name, tuple(header.get_shape()), header.get_dtype())


def check_tensors(
    tensors: dict[str, Tensor],
    shapes: dict[str, tuple[int, ...]],
    what: str = "The checkpoint",
    fits: str = "config.json",
) -> None:
    faults = []
    if missing := shapes.keys() - tensors.keys():
        faults.append(f"Missing tensors: {some(missing)}.")
    if unexpected := [tensor.name for name, tensor in tensors.items() if name not in shapes]:
        faults.append(f"Unexpected tensors: {some(unexpected)}.")
    if faults:
        raise Error(f"{what} does not fit {fits}. {' '.join(faults)}")
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise UnsupportedError(
                f"{tensor.name} is stored as {tensor.dtype}. Quantised checkpoints are not supported. "
                'Load the original one, with quantize="int8".'
            )
        if tensor.shape != shapes[name]:
            raise Error(
                f"{what} does not fit {fits}. {tensor.name} has the shape {tensor.shape}, "
                f"but {fits} implies {shapes[name]}."
            )


def some(names: Collection[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(sorted(names)[:4]) + more
