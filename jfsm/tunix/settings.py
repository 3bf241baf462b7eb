"""Checks tunix's `RolloutConfig` and the options of a `Rollout`, and converts them for `generate`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from tunix.rl.rollout.base_rollout import RolloutConfig

from jfsm._errors import UnsupportedError

OWN_OPTIONS = ("close_in_budget", "heal", "min_p", "processors", "stop_at", "think_tokens", "think_until")

_HONOURED = {
    "data_type",
    "eos_tokens",
    "kv_cache_size",  # Each call's cache has the size that it needs.
    "max_prompt_length",
    "max_tokens_to_generate",
    "return_logprobs",
    "seed",
    "temperature",
    "top_k",
    "top_p",
}
_DEFAULTS = RolloutConfig()


def read_own_options(options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := sorted(set(options) - set(OWN_OPTIONS)):
        raise UnsupportedError(
            f"A Rollout does not take {_listed(unknown)}. Its options are {_listed(OWN_OPTIONS)}. Lengths, "
            "sampling and seeds come from tunix's RolloutConfig, and batch sizes from its training config."
        )
    options = {name: value for name, value in options.items() if value is not None}
    stops = options.get("stop_at", "")
    is_shared = {
        "stop_at": isinstance(stops, str) or all(isinstance(each, str) for each in stops),
        "min_p": jax.numpy.ndim(options.get("min_p", 0)) == 0,
    }
    if listed := [name for name, holds in is_shared.items() if not holds]:
        raise UnsupportedError(
            f"A Rollout takes one {_listed(listed)} for all the prompts, since tunix makes up the batches."
        )
    return options


def check_config(config: RolloutConfig, first: RolloutConfig) -> None:
    """Refuses fields that jfsm cannot honour, or that conflict with `first`, the rollout's first config."""
    others = (field.name for field in dataclasses.fields(config) if field.name not in _HONOURED)
    if changed := [name for name in others if getattr(config, name) != getattr(_DEFAULTS, name)]:
        raise UnsupportedError(
            f"jfsm's Rollout cannot honour {_listed(changed)} of RolloutConfig. Leave it at its default."
        )
    same = {
        "eos_tokens": set(config.eos_tokens or ()) == set(first.eos_tokens or ()),
        "data_type": config.data_type is None or config.data_type == first.data_type,
    }
    if differing := [name for name, holds in same.items() if not holds]:
        raise UnsupportedError(
            f"{_listed(differing)} must be the same in all of a Rollout's configs, for training and for "
            "evaluation."
        )


def sampling_options(config: RolloutConfig) -> dict[str, Any]:
    """Returns the sampling options for `generate`. Without `top_p`, tunix is greedy at any temperature."""
    if config.top_p is None or config.temperature == 0:
        return {"temperature": 0.0}
    filters = {"top_p": config.top_p} if config.top_p < 1 else {}
    filters |= {"top_k": config.top_k} if (config.top_k or 0) > 0 else {}
    return {"temperature": config.temperature, **filters}


def first_key(config: RolloutConfig) -> jax.Array:
    seed: Any = 0 if config.seed is None else config.seed
    is_key = jax.numpy.ndim(seed) or jax.dtypes.issubdtype(jax.typeof(seed).dtype, jax.dtypes.prng_key)
    return seed if is_key else jax.random.key(seed)


def _listed(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)
