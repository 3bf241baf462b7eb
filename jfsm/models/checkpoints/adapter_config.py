"""Reads PEFT's `adapter_config.json`: which modules an adapter changes, and how.

Modules go by their whole names in the `transformers` model, such as "model.layers.0.self_attn.q_proj".
"""

import dataclasses
import itertools
import re
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from jfsm._errors import Error, UnsupportedError
from jfsm.models.checkpoints.files import ADAPTER_CONFIG

_READ = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "base_model_name_or_path"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
}
_WITHOUT_EFFECT = {  # on the logits of a trained adapter
    *("fan_in_fan_out", "lora_dropout", "eva_config", "inference_mode", "revision", "auto_mapping"),
    *("task_type", "peft_version", "megatron_core", "qalora_group_size", "runtime_config"),
}
# Any further setting must be off, or have one of these values. Other initialisations, such as PiSSA, also
# change the model's own weights.
_ALLOWED = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


@dataclasses.dataclass(frozen=True)
class ModuleSettings:
    rank: int = 0  # 0 for a module without LoRA
    scale: float = 0.0
    is_trained: bool = False  # It is among `modules_to_save`, so the adapter has its own copy of all of it.
    tokens: tuple[int, ...] = ()  # The rows that the adapter has its own copies of.


def check_supported(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if value and name not in _READ | _WITHOUT_EFFECT and value not in _ALLOWED.get(name, ()):
            raise UnsupportedError(
                f"{name}={reprlib.repr(value)} in {ADAPTER_CONFIG} is not supported. jfsm has plain LoRA."
            )


def is_named(module: str, target: str) -> bool:
    """Whether `target` is the end of the module's name, in whole parts."""
    return f".{module}".endswith(f".{target}")


def module_settings(
    settings: Mapping[str, Any],
    module: str,
    *,
    is_embedding: bool = False,
    is_stored: bool = False,
    is_targeted: bool = False,
) -> ModuleSettings:
    """`is_stored` means that the file has its whole weight. `is_targeted` gives it LoRA in any case."""
    try:
        if _is_trained(settings, module, is_stored):
            return ModuleSettings(is_trained=True)
        size = _size(settings, module) if is_targeted or _is_targeted(settings, module) else (0, 0.0)
        return ModuleSettings(*size, tokens=_tokens(settings, module, is_embedding))
    except (TypeError, AttributeError, ZeroDivisionError, re.error) as error:
        raise Error(f"The targets, ranks or alphas in {ADAPTER_CONFIG} cannot be read: {error}") from error


def _is_trained(settings: Mapping[str, Any], module: str, is_stored: bool) -> bool:
    """A name in `modules_to_save` also takes all the modules inside the one that it names.

    Older versions of PEFT took any ending, so that "norm" also saved "input_layernorm".
    """
    matches = str.endswith if is_stored else is_named
    names = itertools.accumulate(module.split("."), "{}.{}".format)
    return any(matches(name, given) for name in names for given in settings.get("modules_to_save") or ())


def _is_targeted(settings: Mapping[str, Any], module: str) -> bool:
    targets = settings.get("target_modules") or ()
    if _matches(settings.get("exclude_modules") or (), module) or not _matches(targets, module):
        return False
    layers = settings.get("layers_to_transform")
    # `layers_to_transform` narrows only the targets that are the end of a name.
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return True
    lists = np.ravel(settings.get("layers_pattern") or [r"[^.]*"])
    found = next(filter(None, (re.search(rf"\.{name}\.(\d+)\.", module) for name in lists)), None)
    return found is not None and int(found[1]) in np.ravel(layers)


def _matches(targets: Any, module: str) -> bool:
    """One string is a regular expression, and a list holds the ends of names."""
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, module))
    return any(is_named(module, target) for target in targets)


def _size(settings: Mapping[str, Any], module: str) -> tuple[int, float]:
    """The rank, and the scale of the adapter's product."""

    def value(usual: str, by_pattern: str) -> Any:
        patterns = (settings.get(by_pattern) or {}).items()
        own = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, settings.get(usual, 8))

    rank = value("r", "rank_pattern")
    return rank, value("lora_alpha", "alpha_pattern") / (rank**0.5 if settings.get("use_rslora") else rank)


def _tokens(settings: Mapping[str, Any], module: str, is_embedding: bool) -> tuple[int, ...]:
    """A list is for the embedding. A dict has a list for each end of a name."""
    given = settings.get("trainable_token_indices") or {}
    if isinstance(given, list):
        return tuple(given) if is_embedding else ()
    return next((tuple(ids) for ending, ids in given.items() if is_named(module, ending)), ())
