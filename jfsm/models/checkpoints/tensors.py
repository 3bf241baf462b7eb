"""From the tensors of Hugging Face safetensors files to a decoder's weights."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from jax.sharding import Mesh

from jfsm._errors import Error, UnsupportedError
from jfsm.models.checkpoints.quantize import to_int8
from jfsm.models.config import Config
from jfsm.models.weights import Part, Weights, weight_shapes

_DTYPES = {"F64": jnp.float32, "F32": jnp.float32, "BF16": jnp.bfloat16, "F16": jnp.float16}
_BLOCK_ENTRIES = 1 << 21
_ALIGNMENT = 64

# Causal masks and RoPE tables, which older versions of transformers saved and none reads back.
_BUFFER = r"h\.\d+\.attn\.(masked_)?bias|(.*\.)?rotary_emb\.inv_freq"


@dataclasses.dataclass(frozen=True)
class _Naming:
    prefix: str  # A pattern. Checkpoints come with and without it.
    layers: str
    parts: dict[str, tuple[str, ...]]  # The modules that make up each part of the weights.
    transposed: bool  # A layer's matrices are stored as [in, out].
    unused: str = _BUFFER  # A pattern for the tensors that play no part in reading text.


_GPT2 = _Naming(
    prefix=r"transformer\.",
    layers="h",
    parts={
        "embedding": ("wte",),
        "positions": ("wpe",),
        "attention_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "out": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "up": ("mlp.c_fc",),
        "down": ("mlp.c_proj",),
        "norm": ("ln_f",),
        "head": ("lm_head",),
    },
    transposed=True,
)
_LLAMA = _Naming(
    prefix=r"model\.",
    layers="layers",
    parts={
        "embedding": ("embed_tokens",),
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "query_norm": ("self_attn.q_norm",),
        "key_norm": ("self_attn.k_norm",),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "up": ("mlp.gate_proj", "mlp.up_proj"),
        "down": ("mlp.down_proj",),
        "norm": ("norm",),
        "head": ("lm_head",),
    },
    transposed=False,
)
_GEMMA = dataclasses.replace(
    _LLAMA,
    parts=_LLAMA.parts
    | {
        "attention_output_norm": ("post_attention_layernorm",),
        "mlp_norm": ("pre_feedforward_layernorm",),
        "mlp_output_norm": ("post_feedforward_layernorm",),
    },
)
_NAMINGS = {
    "gpt2": _GPT2,
    **dict.fromkeys(["llama", "mistral", "ministral", "qwen2", "qwen3"], _LLAMA),
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA),
    "gemma3": dataclasses.replace(
        _GEMMA,
        prefix=r"(model\.|language_model\.)+",
        unused=rf"{_BUFFER}|(vision_tower|multi_modal_projector)\..*",
    ),
}


@dataclasses.dataclass(frozen=True)
class _Recipe:
    """How one weight is made from a checkpoint's tensors."""

    shapes: dict[str, tuple[int, ...]]  # The tensors, as they are stored.
    transposed: bool
    sections: tuple[int, ...]  # The rows of each product that is fused into this weight.
    groups: int  # Each section is cut into this many groups, which are then interleaved.

    def make(self, tensors: dict[str, "_Tensor"], dtype: np.dtype) -> np.ndarray:
        stored = [tensors[name].read(dtype) for name in self.shapes]
        arrays = [array.T if self.transposed else array for array in stored]
        if len(self.sections) == 1:
            return np.ascontiguousarray(arrays[0])
        if len(arrays) == 1:
            arrays = np.split(arrays[0], np.cumsum(self.sections[:-1]))
        rest = arrays[0].shape[1:]
        groups = [array.reshape(self.groups, -1, *rest) for array in arrays]
        return np.concatenate(groups, axis=1).reshape(-1, *rest)


@dataclasses.dataclass(frozen=True)
class _Tensor:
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

    def equals(self, other: "_Tensor") -> bool:
        pairs = zip(self._blocks(), other._blocks(), strict=True)
        return all(np.array_equal(ours, theirs) for (_, ours), (_, theirs) in pairs)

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
    naming = _NAMINGS[config.family]
    likes = weight_shapes(config, jnp.float32)
    recipes = jax.tree.map_with_path(lambda path, like: _recipe(config, path, like.shape), likes)
    shapes = {name: shape for recipe in jax.tree.leaves(recipes) for name, shape in recipe.shapes.items()}
    embedding = f"{naming.parts['embedding'][0]}.weight"
    tensors = _open(files, naming)
    # A tied matrix may be saved under either of its names, or both.
    head = tensors.pop("lm_head.weight", None) if config.tied_head else None
    if head is not None:
        tensors.setdefault(embedding, head)
    _check(tensors, shapes)
    if head is not None:
        _check({embedding: head}, {embedding: shapes[embedding]})
    if head not in (None, tensors[embedding]) and not head.equals(tensors[embedding]):
        raise Error(
            "config.json ties the head to the embedding, but the checkpoint's lm_head.weight differs "
            'from it. To use both, set "tie_word_embeddings": false.'
        )
    chosen = np.dtype(_DTYPES[tensors[embedding].dtype]) if dtype is None else dtype

    def read_part(recipes: dict[str, _Recipe], likes: Part) -> Part:
        arrays = {}
        if "scale" in likes:  # from the stored values, so that they are rounded only once
            stored = jnp.result_type(*(_DTYPES[tensors[name].dtype] for name in recipes["weight"].shapes))
            arrays["weight"], arrays["scale"] = to_int8(recipes["weight"].make(tensors, stored), chosen)
        arrays |= {
            name: recipe.make(tensors, chosen) for name, recipe in recipes.items() if name not in arrays
        }
        return {name: _place(array, likes[name].sharding) for name, array in arrays.items()}

    likes = weight_shapes(config, chosen, mesh, quantized)
    return jax.tree.map(read_part, recipes, likes, is_leaf=lambda node: "weight" in node)


def _place(array: np.ndarray, sharding: jax.sharding.Sharding | None) -> jax.Array:
    """Sends each of this process's devices its own shard."""
    if sharding is None:
        placed = jax.device_put(array)
    else:
        placed = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    return placed.block_until_ready()  # or the host's copies would pile up behind a slow transfer


def _recipe(config: Config, path: tuple[Any, ...], shape: tuple[int, ...]) -> _Recipe:
    naming = _NAMINGS[config.family]
    part, kind = path[-2].key, path[-1].key
    scope = f"{naming.layers}.{path[1].idx}." if path[0].key == "layers" else ""
    names = [f"{scope}{module}.{kind}" for module in naming.parts[part]]
    sections, groups = shape[:1], 1
    if part == "qkv":
        sections = tuple(n * config.head_width for n in (config.heads, config.kv_heads, config.kv_heads))
        groups = config.kv_heads
    elif part == "up" and config.gated_mlp:
        sections, groups = (config.mlp_width, config.mlp_width), config.mlp_width
    shapes = [shape] if len(names) == 1 else [(rows, *shape[1:]) for rows in sections]
    transposed = naming.transposed and bool(scope)
    stored = {name: size[::-1] if transposed else size for name, size in zip(names, shapes, strict=True)}
    return _Recipe(stored, transposed, sections, groups)


def _open(files: Iterable[Path], naming: _Naming) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for path in files:
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise Error(f"{path} is truncated, or is not a safetensors file: {error}") from error
        for stored_name in file.offset_keys():
            name, header = re.sub(f"^{naming.prefix}", "", stored_name), file.get_slice(stored_name)
            if re.fullmatch(naming.unused, name):
                continue
            if name in tensors:
                raise Error(f"The checkpoint holds the tensor {stored_name} twice.")
            tensors[name] = _Tensor(path, stored_name, tuple(header.get_shape()), header.get_dtype())
    return tensors


def _check(tensors: dict[str, _Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
    faults = []
    if missing := shapes.keys() - tensors.keys():
        faults.append(f"Missing tensors: {_some(missing)}.")
    if unexpected := [tensor.name for name, tensor in tensors.items() if name not in shapes]:
        faults.append(f"Unexpected tensors: {_some(unexpected)}.")
    if faults:
        raise Error(f"The checkpoint does not fit its config.json. {' '.join(faults)}")
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise UnsupportedError(
                f"{tensor.name} is stored as {tensor.dtype}. Quantised checkpoints are not supported. "
                'Load the original one, with quantize="int8".'
            )
        if tensor.shape != shapes[name]:
            raise Error(
                f"{tensor.name} has the shape {tensor.shape}, but config.json implies {shapes[name]}."
            )


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(sorted(names)[:4]) + more
