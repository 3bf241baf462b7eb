"""Whether `save` may write over a folder's checkpoint: it must have its own of all that it replaces."""

from pathlib import Path
from typing import Any

import jax

from jfsm._errors import Error
from jfsm.models.checkpoints.files import ADAPTER_CONFIG, INDEX, replaced_weights
from jfsm.models.checkpoints.recipes import recipes
from jfsm.models.checkpoints.source import Source
from jfsm.models.checkpoints.tensors import open_tensors, some, unread_tensors
from jfsm.models.checkpoints.tokenizer import stored_templates, templates_of
from jfsm.models.config import Config
from jfsm.models.families import FAMILIES, read_config


def may_overwrite(folder: Path, config: Config, tokenizer: Any, has_generation_config: bool) -> bool:
    """False for no checkpoint of this architecture. For one that would lose something, an error names it."""
    try:
        source = Source(folder)
        fields = source.read_json("config.json") or {}
        if read_config(fields) != config:
            return False
    except Error:
        return False
    if fields["model_type"] != config.family:
        raise Error(
            f"{folder} holds something else: a multimodal model, of which only the text would be left."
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
