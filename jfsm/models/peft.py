"""Adapters in the files of Hugging Face's PEFT."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jfsm._errors import Error, UnsupportedError
from jfsm.models.adapters import Adapter, Module, is_named, modules, with_adapters
from jfsm.models.checkpoints.files import ADAPTER_CONFIG, ADAPTER_TENSORS, INDEX, WHOLE
from jfsm.models.checkpoints.source import Source
from jfsm.models.checkpoints.stored import Tensor
from jfsm.models.checkpoints.tensors import check_tensors, open_tensors, some, unread_tensors
from jfsm.models.checkpoints.writing import Shard, to_host, write_folder, write_json, write_tensors
from jfsm.models.config import Config
from jfsm.models.decoder import Decoder, loaded
from jfsm.models.families import FAMILIES, module_prefix

_PREFIX = "base_model.model."
_MODELS = (WHOLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
# Those that are read, or that matter only to training. Any other must be off.
_KNOWN = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules", "exclude_modules"),
    *(
        "layers_to_transform",
        "layers_pattern",
        "fan_in_fan_out",
        "lora_dropout",
        "eva_config",
        "inference_mode",
    ),
    *("base_model_name_or_path", "revision", "auto_mapping", "task_type", "peft_version", "megatron_core"),
    *("qalora_group_size", "runtime_config", "ensure_weight_tying"),
}
# The other starts, such as PiSSA's, also change the model's own weights.
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def load(
    params: Decoder,
    name_or_folder: str | os.PathLike[str],
    *,
    revision: str | None = None,
    subfolder: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
) -> Decoder:
    """The same model with the LoRA adapters that PEFT or `jfsm.lora.save` wrote.

    The options are those of `jfsm.load`.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jfsm.lora.save(jfsm.lora.add(params, key=jax.random.key(0)), folder)
        ...     tuned = jfsm.lora.load(params, folder)
        >>> hasattr(tuned.layers[0].qkv, "lora")
        True
    """
    config, weights, origin = loaded(params, "lora.load")
    source = Source(name_or_folder, revision, subfolder, token, ADAPTER_CONFIG)
    adapters, base = _read(source, config, modules(config, weights))
    tuned = with_adapters(params, adapters, origin.name)
    if base and origin.name and not _is_same_model(base, origin.name):
        warnings.warn(f"The adapter fits, but it was made for {base}, not {origin.name}.", stacklevel=2)
    return tuned


def save(params: Decoder, folder: str | os.PathLike[str]) -> None:
    """Writes a model's adapters alone, in PEFT's format.

    The folder must be new or empty, or hold adapters of the same shapes and scales and no other weights.

    Example:
        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jfsm.lora.save(jfsm.lora.add(params, key=jax.random.key(0)), folder)
        ...     sorted(os.listdir(folder))
        ['adapter_config.json', 'adapter_model.safetensors']
    """
    config, weights, origin = loaded(params, "lora.save")
    available = modules(config, weights)
    full = _full_names(available, module_prefix(origin.config))
    own = {name: m.part["lora"][m.name] for name, m in available.items() if m.name in m.part.get("lora", ())}
    if not own:
        raise Error(
            "This model has no adapters. Add some with jfsm.lora.add, or save it whole with jfsm.save."
        )
    sizes = {name: (len(adapter["a"]), adapter["slot"].scale) for name, adapter in own.items()}
    ranks, alphas = ({full[name]: f(*size) for name, size in sizes.items()} for f in (lambda r, _: r, _alpha))
    rank, alpha, base = max(ranks.values()), max(alphas.values()), next(iter(own.values()))["slot"].base
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base or None,
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {name: value for name, value in ranks.items() if value != rank},
        "alpha_pattern": {name: value for name, value in alphas.items() if value != alpha},
        "fan_in_fan_out": FAMILIES[config.family].transposed,
        "target_modules": list(ranks),
    }
    arrays = {f"{_PREFIX}{full[n]}.lora_{half}.weight": own[n][half.lower()] for n in own for half in "AB"}

    def holds_the_same(folder: Path) -> bool:
        if held := [name for name in _MODELS if (folder / name).exists()]:
            raise Error(
                f"{folder} holds a model ({held[0]}), to which transformers would add the adapter when "
                "it loads that folder. Give the adapter a folder of its own."
            )
        try:
            old = Source(folder, marker=ADAPTER_CONFIG)
            if (file := old.find(ADAPTER_TENSORS)) is None:  # A first save may be killed between its files.
                return old.read_json(ADAPTER_CONFIG) == settings
            found, _ = _read(old, config, available)
        except Error:
            return False
        if lost := unread_tensors([file], config, _PREFIX):
            raise Error(f"Saving to {folder} would lose {some(lost)}. Save to another folder.")
        return found.keys() == sizes.keys() and all(
            np.allclose((len(a), scale), sizes[name]) for name, (a, _, scale) in found.items()
        )

    def write(staging: Path, shards: Iterator[Shard]) -> tuple[list[str], list[str]]:
        write_json(staging / ADAPTER_CONFIG, settings)
        write_tensors(staging / ADAPTER_TENSORS, next(shards))
        return [ADAPTER_CONFIG, ADAPTER_TENSORS], []

    size = sum(array.nbytes for array in arrays.values())
    write_folder(
        folder, [lambda: {name: to_host(a) for name, a in arrays.items()}], size, holds_the_same, write
    )


def _read(source: Source, config: Config, available: Mapping[str, Module]) -> tuple[dict[str, Adapter], str]:
    """The adapters by their modules, and the name of the model that they were made for."""
    settings = source.read_json(ADAPTER_CONFIG) or {}
    for name, value in settings.items():
        if value and name not in _KNOWN and value not in _ALLOWED.get(name, ()):
            raise UnsupportedError(
                f"{name}={value!r} in {ADAPTER_CONFIG} is not supported. jfsm has plain LoRA."
            )
    if (file := source.find(ADAPTER_TENSORS)) is None:
        raise Error(f"{source.name} has no {ADAPTER_TENSORS}. jfsm reads only safetensors.")
    base, head = _base(settings), FAMILIES[config.family].names["head"]
    what = f"The adapter in {source.name}" + f", which was made for {base}," * bool(base)
    stored = open_tensors([file], config, _PREFIX)
    tensors = {re.sub(r"^lm_head\b", head, name): tensor for name, tensor in stored.items()}
    if head in available and (copy := tensors.pop(f"{head}.base_layer.weight", None)):
        _check_head(copy, available[head], what)
    if not tensors:
        raise Error(f"{what} has no tensors for a text model.")
    module_of = {name: name.split(".lora_")[0] for name in tensors}
    if others := [tensor.name for name, tensor in tensors.items() if module_of[name] not in available]:
        raise Error(
            f"{what} does not fit this model, in which nothing takes {some(others)}. Embeddings, "
            "a tied head, experts and their routers take no adapters."
        )
    held = {module_of[name]: t.name.removeprefix(_PREFIX).split(".lora_")[0] for name, t in tensors.items()}
    prefix = next((full.removesuffix(name) for name, full in held.items() if name != head), "")
    if settings.get("target_modules") == "all-linear":
        settings["target_modules"] = list(held.values())
    sizes = _sizes(settings, _full_names(available, prefix) | held)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (rank, _) in sizes.items():
        outputs, inputs = available[name].shape
        shapes |= {f"{name}.lora_A.weight": (rank, inputs), f"{name}.lora_B.weight": (outputs, rank)}
    check_tensors(tensors, shapes, what, "this model")

    def adapter(name: str) -> Adapter:
        a, b = (tensors[f"{name}.lora_{half}.weight"].read(np.dtype(np.float32)) for half in "AB")
        return Adapter(a, b, sizes[name][1])

    return {name: adapter(name) for name in sizes}, base


def _check_head(copy: Tensor, head: Module, what: str) -> None:
    """PEFT saves an adapted head beside its adapter. It must be the model's own, up to rounding."""
    scale = to_host(head.part["scale"]).astype(np.float32)[:, None] if "scale" in head.part else None
    ours = to_host(head.part["weight"]).astype(np.float32) * (1 if scale is None else scale)
    slack = 1e-6 if scale is None else scale
    if copy.shape != ours.shape or not np.allclose(copy.read(ours.dtype), ours, rtol=2**-7, atol=slack):
        raise Error(f"{what} comes with a head of its own, {copy.name}, which is not this model's.")


def _alpha(rank: int, scale: float) -> float:
    return whole if (whole := round(rank * scale)) / rank == scale else rank * scale


def _base(settings: Mapping[str, Any]) -> str:
    return str(settings.get("base_model_name_or_path") or "")


def _is_same_model(first: str, second: str) -> bool:
    """Two local folders must be the same one. Other names must end alike, as a mirror's or a copy's do."""
    if os.path.isdir(first) and os.path.isdir(second):
        return os.path.samefile(first, second)

    def endings(name: str) -> set[str]:
        paths = [os.path.abspath(name), os.path.realpath(name)]
        # The Hub's cache keeps a model in models--owner--name/snapshots/commit.
        patterns = r".*/models--(?:[^/]*--)?([^/]+)/snapshots/.*", r".*/([^/]+)"
        found = (re.fullmatch(p, path.replace("\\", "/").lower()) for p in patterns for path in paths)
        return {match[1] for match in found if match}

    return bool(endings(first) & endings(second))


def _full_names(available: Mapping[str, Module], prefix: str) -> dict[str, str]:
    return {name: "lm_head" if name in ("lm_head", "embed_out") else prefix + name for name in available}


def _sizes(settings: Mapping[str, Any], full_names: Mapping[str, str]) -> dict[str, tuple[int, float]]:
    """The rank and the scale of each module that the settings pick."""

    def matches(field: str, module: str) -> bool:
        given = settings.get(field) or ()
        return (
            bool(re.fullmatch(given, module))
            if isinstance(given, str)
            else any(is_named(module, g) for g in given)
        )

    def is_picked(module: str) -> bool:
        layers, layer = settings.get("layers_to_transform"), re.search(r"\.(\d+)\.", module)
        in_layers = layers in (None, []) or (layer is not None and int(layer[1]) in np.ravel(layers))
        return in_layers and matches("target_modules", module) and not matches("exclude_modules", module)

    def value(field: str, patterns: str, module: str) -> Any:
        own = (
            v
            for pattern, v in (settings.get(patterns) or {}).items()
            if re.fullmatch(rf"(.*\.)?({pattern})", module)
        )
        return next(own, settings.get(field, 8))

    def size(module: str) -> tuple[int, float]:
        rank = value("r", "rank_pattern", module)
        return rank, value("lora_alpha", "alpha_pattern", module) / (
            rank**0.5 if settings.get("use_rslora") else rank
        )

    try:
        return {name: size(module) for name, module in full_names.items() if is_picked(module)}
    except (TypeError, AttributeError, ZeroDivisionError, re.error) as error:
        raise Error(f"The targets, ranks or alphas in {ADAPTER_CONFIG} cannot be read: {error}") from error
