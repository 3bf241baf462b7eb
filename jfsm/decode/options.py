"""Checks the options of a call, and settles the shapes that the compiled loop will have."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Key

from jfsm._errors import Error, LimitError
from jfsm._tracing import is_traced
from jfsm.decode.prompts import Prompts
from jfsm.decode.protocol import Model
from jfsm.decode.sampling import Sampler

_MIN_PROMPT_WIDTH = 16
_MIN_CAPACITY = 64
_MAX_COUNT = 1 << 24
_INTEGERS = ("top_k", "think_tokens")

# The tests work on host values and traced ones alike, and NaN fails them.
_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "temperature": ("a finite number, 0 or more", lambda value: (value >= 0) & (value < np.inf)),
    "top_k": ("an integer, 1 or more", lambda value: value >= 1),
    "think_tokens": ("an integer, 0 or more", lambda value: value >= 0),
    "length_penalty": ("a number from -8 to 8", lambda value: (value >= -8) & (value <= 8)),
    "top_p": ("a number above 0 and at most 1", lambda value: (value > 0) & (value <= 1)),
    "min_p": ("a number from 0 to 1", lambda value: (value >= 0) & (value <= 1)),
}


def read_count(name: str, value: Any, most: int = _MAX_COUNT) -> int:
    if is_traced(value):
        raise Error(f"`{name}` sets a shape, so under `jit` it must be static.")
    array = np.asarray(value)
    if array.shape or array.dtype.kind not in "iu" or not 1 <= int(array) <= most:
        raise Error(f"`{name}` must be an integer from 1 to {most:,}, not {value!r}.")
    return int(array)


def read_flag(name: str, value: Any) -> bool:
    if is_traced(value):
        raise Error(f"Under `jit`, `{name}` must be static.")
    return bool(value)


def read_sampler(has_key: bool, **given: Any) -> Sampler:
    options = {name: read_scalar(name, value) for name, value in given.items() if value is not None}
    temperature = options.setdefault("temperature", np.float32(has_key))
    if is_traced(temperature):
        return Sampler(**options)
    if temperature > 0 and not has_key:
        raise Error("A temperature above 0 needs a key, such as `key=jax.random.key(0)`.")
    return Sampler(**options) if temperature > 0 or is_traced(options) else Sampler()


def read_scalar(name: str, value: Any) -> Any:
    expected, is_valid = _RANGES[name]
    kinds, dtype = (
        ((jnp.integer,), np.int32) if name in _INTEGERS else ((jnp.integer, jnp.floating), np.float32)
    )
    traced = is_traced(value)
    array = value if traced else np.asarray(value)
    if array.shape or not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise Error(f"`{name}` must be {expected}, not {value!r}.")
    if traced:
        return array.astype(dtype)
    narrow = dtype(np.clip(float(array), np.iinfo(np.int32).min, np.iinfo(np.int32).max))
    if not (is_valid(array) and is_valid(narrow)):
        raise Error(f"`{name}` must be {expected}, not {value!r}.")
    return narrow


def is_in_range(name: str, value: Any) -> Bool[Array, ""]:
    return jnp.asarray(_RANGES[name][1](value))


def sampler_is_valid(sampler: Sampler, has_key: bool) -> Bool[Array, ""]:
    """The checks of `read_sampler`, for values that it could not see."""
    valid = jnp.array(True)
    for name, value in sampler._asdict().items():
        if value is not None:
            valid &= is_in_range(name, value)
    if sampler.temperature is not None and not has_key:
        valid &= sampler.temperature == 0
    return valid


def read_key(key: Any, batch_size: int) -> Key[Array, "#batch"]:
    if getattr(key, "dtype", None) == np.uint32 and key.ndim > 0:
        with contextlib.suppress(TypeError):  # It is refused below.
            key = jax.random.wrap_key_data(key)
    if not (isinstance(key, Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise Error(f"`key` must be a JAX key or an array of them, such as `jax.random.key(0)`, not {key!r}.")
    if key.shape not in ((), (batch_size,)):
        raise Error(f"`key` must be one key, or one for each of {batch_size} rows, not shape {key.shape}.")
    return key


def fit_shapes(
    params: Model, prompts: Prompts, max_tokens: int, floor: int = _MIN_CAPACITY
) -> tuple[Prompts, int]:
    """Rounds the prompts' width and the room for new tokens up, so that similar calls share a program."""
    width = prompts.tokens.shape[1]
    context = getattr(params, "context_length", None)
    if context is not None and width + max_tokens > context:
        raise LimitError(
            f"The prompt's {width} tokens plus max_tokens={max_tokens} are past the model's context_length "
            f"of {context}. Shorten the prompt, or lower max_tokens."
        )
    if not prompts.on_host or getattr(params, "_needs_exact_shapes", False):
        return prompts, max_tokens
    padded, capacity = bucket(width, _MIN_PROMPT_WIDTH), bucket(max_tokens, floor)
    if context is not None and padded + capacity > context:
        # The context is shared out at a round place, so that near its end calls still share programs.
        places = (context - capacity, padded, *(-(-width // step) * step for step in (64, 16, 4, 1)))
        padded = next(place for place in places if width <= place <= context - max_tokens)
        capacity = context - padded
    return prompts.widened(padded), capacity


def bucket(size: int, floor: int) -> int:
    """The next power of two, or from 256 on the next power of two or half way to it."""
    power = max(floor, 1 << (size - 1).bit_length())
    return power * 3 // 4 if power > 256 and size <= power * 3 // 4 else power
