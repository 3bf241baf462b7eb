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

    A save that is refused or interrupted leaves the folder as it was. With several processes, call it in all.

    Args:
        params: A model from `jfsm.load`, on any devices. Its adapters are merged into what is written.
        folder: A new or empty folder, or one that holds a checkpoint of the same architecture. That
            checkpoint may hold nothing that this model lacks, such as a value head or an adapter.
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

    def holds_the_same(folder: Path) -> bool:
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
        # With the config first, a folder that is left half full is still known for this model's.
        names = sorted(small, key="config.json".__ne__) + _write_weights(staging, target, shards, sizes)
        old = replaced_weights(Source(target)) if (target / "config.json").exists() else []
        old += [name for name in SETTINGS if (target / name).is_file()]
        return names, [name for name in old if name not in names]

    write_folder(
        folder, [functools.partial(fetch, group) for group in groups], sum(sizes), holds_the_same, write
    )


def _packed(parts: Iterator[tuple[dict[str, Recipe], Part]], limit: int) -> tuple[list[list[Any]], list[int]]:
    """The parts of each file, and its size."""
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
    """Readers prefer a whole file to an index. So they switch when either arrives, or when that file goes."""
    if len(sizes) == 1:
        write_tensors(staging / WHOLE, next(shards))
        return [WHOLE]
    for attempt in itertools.count():  # The old index still needs its own shards.
        names = [shard_name(index, len(sizes), attempt) for index in range(len(sizes))]
        if not any(os.path.lexists(target / name) for name in names):
            break
    file_of = {tensor: name for name in names for tensor in write_tensors(staging / name, next(shards))}
    write_json(staging / INDEX, {"metadata": {"total_size": sum(sizes)}, "weight_map": file_of})
    return [*names, INDEX]


def _may_overwrite(folder: Path, config: Config, tokenizer: Any, has_generation_config: bool) -> bool:
    """Whether to write over a folder's checkpoint. The model must have its own of all that it replaces.

    False for no checkpoint of this architecture. For one that would lose something, an error names it.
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
    files = [source.folder / name for name in replaced_weights(source) if name != INDEX]
    tensors = [pair for file in files for pair in open_tensors([file], config).items()]
    by_name, names = dict(tensors), FAMILIES[config.family].names
    own = {name for recipe in jax.tree.leaves(recipes(config, by_name)) for name in recipe.shapes}
    own |= {name for recipe in jax.tree.leaves(recipes(config)) for name in recipe.shapes}
    head, embedding = (by_name.get(f"{names[part]}.weight") for part in ("head", "embedding"))
    if config.tied_head and head and (not embedding or head.equals(embedding)):  # It is the tied matrix.
        own.add(f"{names['head']}.weight")
    return {tensor.name for name, tensor in tensors if name not in own} | unread_tensors(files, config)
