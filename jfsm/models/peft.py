"""Adapters in the files of Hugging Face's PEFT."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jfsm._errors import Error, UnsupportedError
from jfsm.models.adapters import Adapter, Module, is_named, modules, with_adapters
from jfsm.models.checkpoints.source import Source
from jfsm.models.checkpoints.tensors import check_tensors, open_tensors, some
from jfsm.models.checkpoints.writing import Shard, to_host, write_folder, write_json, write_tensors
from jfsm.models.decoder import Decoder, loaded
from jfsm.models.families import FAMILIES, module_prefix

_CONFIG, _TENSORS, _PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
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
    source = Source(name_or_folder, revision, subfolder, token, _CONFIG)
    settings, available = source.read_json(_CONFIG) or {}, modules(config, weights)
    for name, value in settings.items():
        if value and name not in _KNOWN and value not in _ALLOWED.get(name, ()):
            raise UnsupportedError(f"{name}={value!r} in {_CONFIG} is not supported. jfsm has plain LoRA.")
    if (file := source.find(_TENSORS)) is None:
        raise Error(f"{source.name} has no {_TENSORS}. jfsm reads only safetensors.")
    tensors, base = open_tensors([file], _PREFIX), str(settings.get("base_model_name_or_path") or "")
    what = f"The adapter in {source.name}" + f", which was made for {base}," * bool(base)
    if not tensors:
        raise Error(f"{what} has no tensors for a text model.")
    if others := [
        tensor.name for name, tensor in tensors.items() if name.split(".lora_")[0] not in available
    ]:
        raise Error(
            f"{what} does not fit this model, in which nothing takes {some(others)}. Embeddings, "
            "a tied head, experts and their routers take no adapters."
        )
    name, tensor = min(tensors.items())
    prefix = tensor.name.removeprefix(_PREFIX).removesuffix(name) or module_prefix(origin.config)
    sizes = _sizes(settings, _full_names(available, prefix))
    shapes: dict[str, tuple[int, ...]] = {}
    for name, (rank, _) in sizes.items():
        outputs, inputs = available[name].shape
        shapes |= {f"{name}.lora_A.weight": (rank, inputs), f"{name}.lora_B.weight": (outputs, rank)}
    check_tensors(tensors, shapes, what, "this model")
    if _is_on_hub(base) and _is_on_hub(origin.name) and base.split("/")[-1] != origin.name.split("/")[-1]:
        warnings.warn(f"{what} has the right shapes, but this model is {origin.name}.", stacklevel=2)

    def adapter(name: str) -> Adapter:
        a, b = (tensors[f"{name}.lora_{half}.weight"].read(np.dtype(np.float32)) for half in "AB")
        return Adapter(a, b, sizes[name][1])

    return with_adapters(params, {name: adapter(name) for name in sizes}, origin.name)


def save(params: Decoder, folder: str | os.PathLike[str]) -> None:
    """Writes a model's adapters alone, in PEFT's format.

    The folder must be new or empty, or hold adapters with the same targets, ranks and scales.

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
        with contextlib.suppress(Error):
            old = Source(folder, marker=_CONFIG).read_json(_CONFIG) or {}
            return _sizes(old, full) == _sizes(settings, full)
        return False

    def write(staging: Path, shards: Iterator[Shard]) -> tuple[list[str], list[Path]]:
        write_json(staging / _CONFIG, settings)
        write_tensors(staging / _TENSORS, next(shards))
        return [_CONFIG, _TENSORS], []

    size = sum(array.nbytes for array in arrays.values())
    write_folder(
        folder, [lambda: {name: to_host(a) for name, a in arrays.items()}], size, holds_the_same, write
    )


def _alpha(rank: int, scale: float) -> float:
    return whole if (whole := round(rank * scale)) / rank == scale else rank * scale


def _is_on_hub(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not os.path.isdir(name)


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
        raise Error(f"The targets, ranks or alphas in {_CONFIG} cannot be read: {error}") from error
