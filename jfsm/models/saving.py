"""`save`: a model as a Hugging Face checkpoint."""

import functools
import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jfsm._errors import Error, UnsupportedError
from jfsm._values import read_count
from jfsm.models.adapters import merged
from jfsm.models.checkpoints.dequantizing import read_quantization
from jfsm.models.checkpoints.files import ADAPTER_CONFIG, INDEX, WHOLE, replaced_weights, shard_name
from jfsm.models.checkpoints.recipes import Recipe, recipes
from jfsm.models.checkpoints.source import Source
from jfsm.models.checkpoints.tensors import open_tensors, some, unread_tensors
from jfsm.models.checkpoints.tokenizer import SETTINGS, stored_templates, templates_of, write_tokenizer
from jfsm.models.checkpoints.writing import Shard, to_host, write_folder, write_json, write_tensors
from jfsm.models.config import Config
from jfsm.models.decoder import Decoder, loaded
from jfsm.models.families import FAMILIES, read_config, text_fields
from jfsm.models.weights import Part, is_part


def save(params: Decoder, folder: str | os.PathLike[str], *, max_shard_bytes: int = 2_000_000_000) -> None:
    """Writes a checkpoint that `transformers` and `jfsm.load` both open: weights, config and tokenizer.

    The weights keep their dtype, so a model from an FP8 or MXFP4 checkpoint is saved dequantized. Changes to
    `params.tokenizer`, such as a new `pad_token`, `padding_side` or `chat_template`, are saved too. Only the
    text model is written, without a multimodal checkpoint's towers. With several processes, call `save` in
    all of them. The first one writes.

    In a folder with a checkpoint, the weights, configs and tokenizer are replaced, and other files stay.
    The new files are written beside the old, so the disk needs room for both. After a refusal, an error or an
    interrupt, the folder is byte for byte as it was, unless only the deletion of the old files was left. A
    killed process leaves whole weights, old or new, and a `.jfsm-saving-*` folder that the next save removes.

    Args:
        params: A model from `jfsm.load` without `quantize`, on any devices. Its adapters are merged into what
            is written.
        folder: A new or empty folder, or one with an unquantized checkpoint of the same architecture. It is
            refused if it has an adapter, or something that this model lacks: a tensor such as a value head's,
            a chat template or a generation config.
        max_shard_bytes: The size of a file of weights, and so about the most that the host holds at once.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jfsm.save(params, folder)
        ...     jfsm.load(folder).vocabulary
        Vocabulary(49,152 tokens, eos_ids=(2,))
    """
    config, weights, origin = loaded(params, "save")
    family, limit = FAMILIES[config.family], read_count("max_shard_bytes", max_shard_bytes, most=sys.maxsize)
    if any(leaf.dtype == np.int8 for leaf in jax.tree.leaves(weights)):
        raise UnsupportedError(
            "A quantized model cannot be saved as a checkpoint. Load it without `quantize`. "
            "Its adapters can be saved, with jfsm.lora.save."
        )
    if params.tokenizer is None:
        raise Error("This model has no tokenizer, so it cannot be saved as a checkpoint.")

    def fetch(group: list[tuple[dict[str, Recipe], Part]]) -> dict[str, np.ndarray]:
        tensors: dict[str, np.ndarray] = {}
        for own, part in group:
            for kind, array in merged(part).items():
                tensors |= own[kind].unfuse(to_host(array))
        head = f"{family.names['head']}."
        return {("" if name.startswith(head) else family.prefix) + name: t for name, t in tensors.items()}

    parts = zip(*(jax.tree.leaves(tree, is_part) for tree in (recipes(config), weights)), strict=True)
    groups, sizes = _packed(parts, limit)

    def may_overwrite(folder: Path) -> bool:
        return _may_overwrite(folder, config, params.tokenizer, origin.generation_config is not None)

    def write(staging: Path, shards: Iterator[Shard]) -> tuple[list[str], list[str]]:
        target = Path(folder).expanduser()
        dropped = ("auto_map", "torch_dtype", "transformers_weights", "_name_or_path", "quantization_config")
        fields = {name: value for name, value in text_fields(origin.config).items() if name not in dropped}
        fields |= {"architectures": [family.architecture], "dtype": weights["embedding"]["weight"].dtype.name}
        write_json(staging / "config.json", fields)
        if origin.generation_config is not None:
            write_json(staging / "generation_config.json", origin.generation_config)
        write_tokenizer(params.tokenizer, staging)
        small = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
        # The config moves first, so that after a kill the next save knows the folder as this model's.
        names = sorted(small, key="config.json".__ne__) + _write_weights(staging, target, shards, sizes)
        old = replaced_weights(Source(target)) if (target / "config.json").exists() else []
        old += [name for name in SETTINGS if (target / name).is_file()]
        return names, [name for name in old if name not in names]

    write_folder(
        folder, [functools.partial(fetch, group) for group in groups], sum(sizes), may_overwrite, write
    )


def _packed(parts: Iterator[tuple[dict[str, Recipe], Part]], limit: int) -> tuple[list[list[Any]], list[int]]:
    """Divides the parts among files of about `limit` bytes. Gives each file's parts, and its size."""
    groups: list[list[Any]] = []
    sizes: list[int] = []
    for own, part in parts:
        size = sum(part[kind].nbytes for kind in own)
        if not groups or sizes[-1] + size > limit:
            groups.append([])
            sizes.append(0)
        groups[-1].append((own, part))
        sizes[-1] += size
    return groups, sizes


def _write_weights(staging: Path, target: Path, shards: Iterator[Shard], sizes: list[int]) -> list[str]:
    """Gives the files in the order in which they may replace the old ones.

    Readers take model.safetensors if there is one, and else the index. So one rename switches them from the
    old weights to the new, as long as the index comes after its shards.
    """
    if len(sizes) == 1:
        write_tensors(staging / WHOLE, next(shards))
        return [WHOLE]
    for attempt in itertools.count():  # Unused names, since the old index still needs its shards.
        names = [shard_name(index, len(sizes), attempt) for index in range(len(sizes))]
        if not any(os.path.lexists(target / name) for name in names):
            break
    file_of = {tensor: name for name in names for tensor in write_tensors(staging / name, next(shards))}
    write_json(staging / INDEX, {"metadata": {"total_size": sum(sizes)}, "weight_map": file_of})
    return [*names, INDEX]


def _may_overwrite(folder: Path, config: Config, tokenizer: Any, has_generation_config: bool) -> bool:
    """Whether the folder holds a checkpoint of this architecture.

    If it does, but overwriting it would lose something that the model lacks, an error names that.
    """
    try:
        source = Source(folder)
        fields = source.read_json("config.json") or {}
        if read_config(fields) != config:
            return False
        is_quantized = read_quantization(fields) is not None
    except Error:
        return False
    if fields["model_type"] != config.family:
        raise Error(
            f"{folder} holds something else: a multimodal model, of which only the text would be left."
        )
    if is_quantized:
        raise Error(
            f"{folder} holds a quantized checkpoint, and these weights are not. Save to another folder."
        )
    if source.find(ADAPTER_CONFIG):
        raise Error(
            f"{folder} holds an adapter ({ADAPTER_CONFIG}), which transformers would add to the new weights. "
            "Save to another folder."
        )
    lost = [f"the tensor {name}" for name in _other_tensors(source, config)]
    lost += [
        f"the chat template {name!r}" for name in stored_templates(source) - templates_of(tokenizer).keys()
    ]
    if source.find("generation_config.json") and not has_generation_config:
        lost.append("generation_config.json")
    if lost:
        raise Error(
            f"Saving to {folder} would lose what this model lacks: {some(lost)}. Save to another folder."
        )
    return True


def _other_tensors(source: Source, config: Config) -> set[str]:
    """Those in the folder's weights that this model would not write."""
    files = [source.folder / name for name in replaced_weights(source) if name != INDEX]
    tensors = [pair for file in files for pair in open_tensors([file], config).items()]
    by_name, names = dict(tensors), FAMILIES[config.family].names
    own = {name for recipe in jax.tree.leaves(recipes(config, by_name)) for name in recipe.shapes}
    own |= {name for recipe in jax.tree.leaves(recipes(config)) for name in recipe.shapes}
    head, embedding = (by_name.get(f"{names[part]}.weight") for part in ("head", "embedding"))
    if config.tied_head and head and (not embedding or head.equals(embedding)):  # It is the tied matrix.
        own.add(f"{names['head']}.weight")
    return {tensor.name for name, tensor in tensors if name not in own} | unread_tensors(files, config)
