"""From the tensors of Hugging Face safetensors files to a decoder's weights."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int8, Shaped

from jfsm._errors import Error, UnsupportedError
from jfsm.models.checkpoints.dequantizing import Quantization, dequantized
from jfsm.models.checkpoints.recipes import Recipe, recipes
from jfsm.models.checkpoints.stored import BLOCK_ENTRIES, FLOATS, StoredTensor, Tensor, stored_tensors
from jfsm.models.config import Config
from jfsm.models.families import FAMILIES
from jfsm.models.weights import Part, Weights, is_part, weight_shapes

_LARGEST_INT8 = 127

# Checkpoints have these prefixes or lack them, so names are compared without them.
_PREFIX = r"^(pretrained_model\.|transformer\.|gpt_neox\.|backbone\.|model\.|language_model\.)+"
# Causal masks and RoPE tables, which older versions of transformers saved and none reads back.
_DERIVED = r".*\.\d+\.(attn|attention)\.(masked_)?bias|(.*\.)?rotary_emb\.inv_freq"
_UNREAD = "|".join(
    [
        r"(v_head|value_head|mtp)\..*",  # Heads for training, and for drafting.
        r"(vision_tower|multi_modal_projector|visual|audio_tower|vision_embedder|embed_vision|embed_audio)\..*",
    ]
)


def read_weights(
    config: Config,
    files: Iterable[Path],
    stored_as: Quantization | None,
    dtype: np.dtype | None,
    mesh: Mesh | None,
    quantized: bool,
) -> Weights:
    """Checks every name and shape, then moves the weights to their devices one at a time.

    With no `dtype`, they take that of the checkpoint's embedding, or bfloat16 if that is stored in FP8.
    `quantized` asks for int8 weights, however the checkpoint is `stored_as`.
    """
    tensors, names = open_tensors(files, config), FAMILIES[config.family].names
    if stored_as is not None:
        tensors = dequantized(tensors, stored_as)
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
    usual = _exact_dtype(tensors[embedding]) if isinstance(tensors[embedding], StoredTensor) else jnp.bfloat16
    chosen = np.dtype(usual if dtype is None else dtype)

    def make(recipe: Recipe, dtype: np.dtype) -> np.ndarray:
        return recipe.fuse(lambda name: tensors[name].read(dtype))

    def read_part(own: dict[str, Recipe], likes: Part) -> Part:
        arrays = {}
        if "scale" in likes:  # from the stored values, so that they are rounded only once
            stored = jnp.result_type(*(_exact_dtype(tensors[name]) for name in own["weight"].shapes))
            rows = make(own["weight"], stored).reshape(-1, likes["weight"].shape[-1])
            arrays["weight"], arrays["scale"] = to_int8(rows, chosen)
        arrays |= {name: make(own[name], likes[name].dtype) for name in own.keys() - arrays.keys()}
        return {name: place(arrays[name].reshape(like.shape), like.sharding) for name, like in likes.items()}

    likes = weight_shapes(config, chosen, mesh, quantized)
    return jax.tree.map(read_part, parts, likes, is_leaf=is_part)


def _exact_dtype(tensor: Tensor) -> np.dtype:
    """No model runs in float64, so float32 stands in for it."""
    return np.dtype(FLOATS["F32" if tensor.dtype == "F64" else tensor.dtype])


def to_int8(
    matrix: Shaped[np.ndarray, "outputs inputs"], dtype: np.dtype
) -> tuple[Int8[np.ndarray, "outputs inputs"], Shaped[np.ndarray, "outputs"]]:
    """int8 values, and a scale in `dtype` for each row. A row's NaN or infinity goes into its scale."""
    rounded, scales = np.empty(matrix.shape, np.int8), np.empty(len(matrix), dtype)
    step = math.ceil(BLOCK_ENTRIES / matrix.shape[1])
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
    """The tensors of the text model, by their names without a prefix such as "model."."""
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
    # A layer that reuses an earlier layer's keys and values may still be saved with weights for its own.
    borrowers = [
        n for n, block in enumerate(config.layers) if getattr(block.mixer, "source", None) is not None
    ]
    drafts = (rf"layers\.{len(config.layers) + n}\..*" for n in range(config.draft_layers))
    return "|".join(
        [_UNREAD, *drafts, *(rf"layers\.{n}\.self_attn\.[kv]_(proj|norm)\..*" for n in borrowers)]
    )


def _stored(files: Iterable[Path], prefix: str) -> Iterator[tuple[str, Tensor]]:
    for path in files:
        for tensor in stored_tensors(path):
            yield re.sub(_PREFIX, "", tensor.name.removeprefix(prefix)), tensor


def check_tensors(
    tensors: dict[str, Tensor],
    shapes: dict[str, tuple[int, ...]],
    what: str = "The checkpoint",
    fits: str = "config.json",
) -> None:
    for tensor in tensors.values():
        if tensor.dtype not in FLOATS:
            raise UnsupportedError(
                f"{tensor.name} is stored as {tensor.dtype}. jfsm reads floats, and FP8 or MXFP4 weights "
                "if config.json has their quantization_config."
            )
    faults = []
    if missing := shapes.keys() - tensors.keys():
        faults.append(f"Missing tensors: {some(missing)}.")
    if unexpected := [tensor.name for name, tensor in tensors.items() if name not in shapes]:
        faults.append(f"Unexpected tensors: {some(unexpected)}.")
    if faults:
        raise Error(f"{what} does not fit {fits}. {' '.join(faults)}")
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            raise Error(
                f"{what} does not fit {fits}. {tensor.name} has the shape {tensor.shape}, "
                f"but {fits} implies {shapes[name]}."
            )


def some(names: Collection[str]) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(sorted(names)[:4]) + more
