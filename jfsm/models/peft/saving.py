"""`lora.save`: a model's adapters, as PEFT's files."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jfsm._errors import Error
from jfsm.models.adapters import Module, embedding_and_head, modules
from jfsm.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_TENSORS, INDEX, WHOLE
from jfsm.models.checkpoints.source import Source
from jfsm.models.checkpoints.tensors import some, unread_tensors
from jfsm.models.checkpoints.writing import Shard, to_host, write_folder, write_json, write_tensors
from jfsm.models.config import Config
from jfsm.models.decoder import Decoder, loaded
from jfsm.models.families import FAMILIES, module_prefix
from jfsm.models.origin import Origin, Replacement
from jfsm.models.peft.names import PREFIX, ROWS, full_names, is_embedding, lora_names
from jfsm.models.peft.reading import read_changes, without_own_copies

_MODELS = (WHOLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


def save(params: Decoder, folder: str | os.PathLike[str]) -> None:
    """Writes a model's adapters alone, in PEFT's format.

    The folder must be new or empty, or hold adapters of the same shapes and scales and no other weights.
    To use them in PEFT, open the model with `AutoModelForCausalLM`, or a `mistral3` one with
    `AutoModelForImageTextToText`.

    Example:
        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jfsm.lora.save(jfsm.lora.add(params, key=jax.random.key(0)), folder)
        ...     sorted(os.listdir(folder))
        ['adapter_config.json', 'adapter_model.safetensors']
    """
    config, weights, origin = loaded(params, "lora.save")
    available = modules(config, weights)
    adapted = {name: module for name, module in available.items() if module.lora or name in origin.replaced}
    if not adapted:
        raise Error(
            "This model has no adapters. Add some with jfsm.lora.add, or save it whole with jfsm.save."
        )
    full = full_names(adapted, module_prefix(origin.config))
    sizes = {name: (len(m.lora["a"]), m.lora["slot"].scale) for name, m in adapted.items() if m.lora}
    tokens = {name: list(replaced.tokens) for name, replaced in origin.replaced.items() if replaced.tokens}
    _, head = embedding_and_head(config)
    if config.tied_head or head in sizes:  # Then any rows of the head are a tied embedding's, as PEFT knows.
        tokens.pop(head, None)
    settings = _settings(config, origin, full, sizes, tokens)

    def fetch() -> dict[str, np.ndarray]:
        return {
            f"{PREFIX}{full[name]}.{kind}": np.ascontiguousarray(array)
            for name, module in adapted.items()
            for kind, array in _tensors(module, origin.replaced.get(name, Replacement()), tokens.get(name))
        }

    def may_overwrite(folder: Path) -> bool:
        if held := [name for name in _MODELS if (folder / name).exists()]:
            raise Error(
                f"{folder} holds a model ({held[0]}), to which transformers would add the adapter when "
                "it loads that folder. Give the adapter a folder of its own."
            )
        try:
            old = Source(folder, marker=ADAPTER_CONFIG)
            if (file := old.find(ADAPTER_TENSORS)) is None:  # A first save may be killed between its files.
                return old.read_json(ADAPTER_CONFIG) == settings
            _, found = read_changes(old, config, available)
        except Error:
            return False
        if lost := unread_tensors([file], config, PREFIX):
            raise Error(f"Saving to {folder} would lose {some(lost)}. Save to another folder.")
        if jax.process_count() == 1:  # One process alone cannot fetch a sharded matrix to compare it.
            found = without_own_copies(found, available)
        old_sizes = {name: (len(each.lora.a), each.lora.scale) for name, each in found.items() if each.lora}
        return (
            old_sizes.keys() == sizes.keys()
            and all(np.allclose(size, sizes[name]) for name, size in old_sizes.items())
            and all(
                origin.replaced.get(name, Replacement()).covers(c.replacement) for name, c in found.items()
            )
        )

    def write(staging: Path, shards: Iterator[Shard]) -> tuple[list[str], list[str]]:
        write_json(staging / ADAPTER_CONFIG, settings)
        write_tensors(staging / ADAPTER_TENSORS, next(shards))
        return [ADAPTER_CONFIG, ADAPTER_TENSORS], []

    whole = [adapted[name].part for name, replaced in origin.replaced.items() if replaced.is_whole]
    size = sum(array.nbytes for array in jax.tree.leaves([whole, [m.lora for m in adapted.values()]]))
    write_folder(folder, [fetch], size, may_overwrite, write)


def _settings(
    config: Config,
    origin: Origin,
    full: Mapping[str, str],
    sizes: Mapping[str, tuple[int, float]],
    tokens: Mapping[str, list[int]],
) -> dict[str, Any]:
    """adapter_config.json, from each module's `full` name, its LoRA's rank and scale, and its own tokens."""
    ranks = {full[name]: rank for name, (rank, _) in sizes.items()}
    alphas = {full[name]: _alpha(*size) for name, size in sizes.items()}
    rank, alpha = max(ranks.values(), default=8), max(alphas.values(), default=8)
    trained = [name for name, replaced in origin.replaced.items() if replaced.is_trained]
    embedding, _ = embedding_and_head(config)
    optional = {
        "modules_to_save": [full[name] for name in trained],
        "trainable_token_indices": {full[name]: ids for name, ids in tokens.items()},
        "ensure_weight_tying": config.tied_head and (embedding in sizes or embedding in trained),
    }
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.name or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
        "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
        "fan_in_fan_out": FAMILIES[config.family].transposed,
        "target_modules": list(ranks),
    } | {name: value for name, value in optional.items() if value}


def _tensors(
    module: Module, replaced: Replacement, tokens: list[int] | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Each of a module's tensors, with the end of its name."""
    if module.lora:
        a, b = to_host(module.lora["a"]), to_host(module.lora["b"])
        yield from zip(lora_names(module), (b.T, a.T) if is_embedding(module) else (a, b), strict=True)
    if tokens:
        yield ROWS, to_host(module.part["weight"])[tokens]
    if replaced.is_whole:
        inside = "base_layer." if module.lora else "token_adapter.base_layer." if replaced.tokens else ""
        for kind, recipe in module.recipes.items():
            [array] = recipe.unfuse(to_host(module.part[kind])).values()
            yield inside + kind, array


def _alpha(rank: int, scale: float) -> float:
    """A whole number, if one gives just this scale."""
    return whole if (whole := round(rank * scale)) / rank == scale else rank * scale
