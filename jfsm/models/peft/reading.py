"""From an adapter's files to the `Change` that it makes to each module."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jfsm._errors import Error, UnsupportedError
from jfsm.models.adapters import Adapter, Change, Module, embedding_and_head, host_matrix
from jfsm.models.checkpoints.adapter_config import ModuleSettings, check_supported, module_settings
from jfsm.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_TENSORS
from jfsm.models.checkpoints.source import Source
from jfsm.models.checkpoints.stored import Tensor
from jfsm.models.checkpoints.tensors import check_tensors, open_tensors, some
from jfsm.models.checkpoints.writing import to_host
from jfsm.models.config import Config
from jfsm.models.peft.names import FROZEN, PREFIX, ROWS, full_names, is_embedding, lora_names, module_of
from jfsm.models.weights import operand_dtype


def read_changes(
    source: Source, config: Config, available: Mapping[str, Module]
) -> tuple[dict[str, Any], dict[str, Change]]:
    """The adapter's settings, and what it does to each module. Names and shapes are checked first."""
    settings = source.read_json(ADAPTER_CONFIG) or {}
    check_supported(settings)
    if (file := source.find(ADAPTER_TENSORS)) is None:
        raise Error(f"{source.name} has no {ADAPTER_TENSORS}. jfsm reads only safetensors.")
    base, (embedding, head) = base_model(settings), embedding_and_head(config)
    what = f"The adapter in {source.name}" + f", which was made for {base}," * bool(base)
    tensors = {
        re.sub(r"^lm_head\b", head, name).replace(".modules_to_save.", "."): tensor
        for name, tensor in open_tensors([file], config, PREFIX).items()
    }
    if not tensors:
        raise Error(f"{what} has no tensors for a text model.")
    if others := [tensor.name for name, tensor in tensors.items() if module_of(name) not in available]:
        raise Error(
            f"{what} does not fit this model, in which nothing takes {some(others)}. "
            "Experts and their routers take no adapters."
        )
    asked = _asked(settings, tensors, config, available)
    rows = tensors.get(f"{embedding}.{ROWS}")
    if config.tied_head and rows and asked[head].tokens == asked[embedding].tokens:  # PEFT saves them once.
        tensors.setdefault(f"{head}.{ROWS}", rows)
    copies = _take_frozen_copies(tensors, config, asked)
    for tensor in filter(None, [*copies.values(), *(tensors.get(f"{n}.weight") for n in (embedding, head))]):
        _check_vocabulary(tensor, config, what)
    shapes = {
        key: shape for name in asked for key, shape in _shapes(name, available[name], asked[name]).items()
    }
    shapes |= {f"{name}.copy": available[name].shape for name in copies}
    check_tensors(
        tensors | {f"{name}.copy": copy for name, copy in copies.items()}, shapes, what, "this model"
    )
    changes = {name: _change(name, available[name], asked[name], tensors, copies.get(name)) for name in asked}
    return settings, changes


def without_own_copies(changes: Mapping[str, Change], available: Mapping[str, Module]) -> dict[str, Change]:
    """Drops each frozen copy that the model already has, and then the changes that do nothing."""
    kept = {}
    for name, change in changes.items():
        if change.arrays and not change.is_trained and _is_own(change.arrays["weight"], available[name]):
            change = change._replace(arrays=None)
        if change.lora or change.arrays or change.tokens:
            kept[name] = change
    return kept


def base_model(settings: Mapping[str, Any]) -> str:
    return str(settings.get("base_model_name_or_path") or "")


def _asked(
    settings: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    config: Config,
    available: Mapping[str, Module],
) -> dict[str, ModuleSettings]:
    """What the settings ask of each module."""
    embedding, head = embedding_and_head(config)
    held = {module_of(name): module_of(t.name.removeprefix(PREFIX)) for name, t in tensors.items()}
    prefix = next((full.removesuffix(name) for name, full in held.items() if name != head), "")
    full = full_names(available, prefix) | held
    with_lora = {module_of(name) for name in tensors if ".lora_" in name}
    if settings.get("target_modules") == "all-linear":
        settings = {**settings, "target_modules": [full[name] for name in with_lora]}
    asked = {
        name: module_settings(
            settings, full[name], is_embedding=name == embedding, is_stored=f"{name}.weight" in tensors
        )
        for name in available
    }
    if config.tied_head and settings.get("ensure_weight_tying"):  # PEFT lists only the embedding of the two.
        if asked[embedding].is_trained and f"{head}.weight" in tensors:
            asked[head] = ModuleSettings(is_trained=True)
        elif head in with_lora:
            asked[head] = module_settings(settings, full[head], is_targeted=True)
    if config.tied_head and not asked[head].tokens and not asked[head].is_trained:
        asked[head] = dataclasses.replace(asked[head], tokens=asked[embedding].tokens)
    return asked


def _take_frozen_copies(
    tensors: dict[str, Tensor], config: Config, asked: Mapping[str, ModuleSettings]
) -> dict[str, Tensor]:
    """Moves the copies of the embedding and the head out of `tensors`. A tied model's is for both."""
    names = embedding_and_head(config)
    copies: dict[str, Tensor] = {}
    for name in names:
        for kind in FROZEN if asked[name].is_trained else (*FROZEN, "weight"):
            if copy := tensors.pop(f"{name}.{kind}", None):
                copies |= dict.fromkeys(names if config.tied_head else [name], copy)
    return copies


def _check_vocabulary(matrix: Tensor, config: Config, what: str) -> None:
    if matrix.shape[1:] == (config.width,) and matrix.shape[0] != config.vocab_size:
        raise UnsupportedError(
            f"{what} has a resized vocabulary: {matrix.name} has {matrix.shape[0]:,} tokens, and this model "
            f"has {config.vocab_size:,}. Resize and save the model and its tokenizer with transformers first."
        )


def _shapes(name: str, module: Module, asked: ModuleSettings) -> dict[str, tuple[int, ...]]:
    """The tensors that the file must have for this module."""
    shapes: dict[str, tuple[int, ...]] = {}
    if asked.is_trained:
        if module.pieces > 1:
            raise UnsupportedError(
                f"modules_to_save in {ADAPTER_CONFIG} takes {name}, which jfsm fuses with other matrices. "
                "Merge this adapter with PEFT, and load the merged model."
            )
        return {key: shape for recipe in module.recipes.values() for key, shape in recipe.shapes.items()}
    if not module.takes_lora:
        return {}
    outputs, inputs = module.shape
    if asked.rank:
        first, second = (outputs, inputs) if is_embedding(module) else (inputs, outputs)
        for kind, shape in zip(lora_names(module), [(asked.rank, first), (second, asked.rank)], strict=True):
            shapes[f"{name}.{kind}"] = shape
    if asked.tokens:
        if module.pieces > 1 or any(type(id_) is not int or not 0 <= id_ < outputs for id_ in asked.tokens):
            raise Error(f"In {ADAPTER_CONFIG}, trainable_token_indices must list tokens of {name}.")
        shapes[f"{name}.{ROWS}"] = len(asked.tokens), inputs
    return shapes


def _change(
    name: str, module: Module, asked: ModuleSettings, tensors: Mapping[str, Tensor], copy: Tensor | None
) -> Change:
    dtype = np.dtype(operand_dtype(module.part))
    if asked.is_trained:
        arrays = {kind: r.fuse(lambda key: tensors[key].read(dtype)) for kind, r in module.recipes.items()}
        return Change(arrays=arrays, is_trained=True)
    change = Change(arrays=None if copy is None else {"weight": copy.read(dtype)})
    if asked.rank and module.takes_lora:
        a, b = (tensors[f"{name}.{kind}"].read(np.dtype(np.float32)) for kind in lora_names(module))
        change = change._replace(lora=Adapter(*((b.T, a.T) if is_embedding(module) else (a, b)), asked.scale))
    if asked.tokens and module.takes_lora:
        change = change._replace(tokens=asked.tokens, rows=tensors[f"{name}.{ROWS}"].read(dtype))
    return change


def _is_own(matrix: np.ndarray, module: Module) -> bool:
    ours = host_matrix(module.part)
    if "scale" not in module.part:
        return np.array_equal(matrix, ours)
    steps = to_host(module.part["scale"]).astype(np.float32)[:, None]  # between the values that int8 holds
    return bool((np.abs(matrix - ours) <= 2 * steps).all())
