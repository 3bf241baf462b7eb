"""The names of a checkpoint's files, and which of them hold its weights."""

import re
from pathlib import Path

from jfsm._errors import Error
from jfsm.models.checkpoints.source import Source

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_TENSORS = "adapter_config.json", "adapter_model.safetensors"
_SHARD = r"model-\d{5}-of-\d{5}(-\d+)?\.safetensors"


def weight_files(source: Source) -> list[Path]:
    """model.safetensors if there is one, and else the shards that the index lists."""
    if whole := source.find(WHOLE):
        return [whole]
    if source.find(INDEX) is None:
        raise Error(
            f"Found neither {WHOLE} nor {INDEX} in {source.name}. "
            "jfsm reads only safetensors, which save_pretrained in transformers writes."
        )
    shards = []
    for filename in _indexed(source):
        if (shard := source.find(filename)) is None:
            raise Error(f"{source.name} lacks {filename}, which {INDEX} lists.")
        shards.append(shard)
    return shards


def replaced_weights(source: Source) -> list[str]:
    """The folder's files of weights, which a save replaces. Shards that no index lists are among them."""
    present, indexed = {path.name for path in source.folder.iterdir()}, _indexed(source)
    if elsewhere := [name for name in indexed if Path(name).name != name]:
        raise Error(f"{INDEX} in {source.name} lists {elsewhere[0]}, in another folder. Save to a new one.")
    shards = {name for name in present if name in indexed or re.fullmatch(_SHARD, name)} - {WHOLE}
    return [name for name in (WHOLE, INDEX, *sorted(shards)) if name in present]


def shard_name(index: int, count: int, attempt: int) -> str:
    return f"model-{index + 1:05}-of-{count:05}{f'-{attempt}' if attempt else ''}.safetensors"


def _indexed(source: Source) -> list[str]:
    index = source.read_json(INDEX)
    file_of = {} if index is None else index.get("weight_map")
    if not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
        raise Error(f"{INDEX} in {source.name} has no weight_map of files' names.")
    return sorted(set(file_of.values()))
