"""Checks numeric arguments, whether they are known on the host or traced."""

import reprlib
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Bool

from jfsm._errors import Error
from jfsm._meshes import gathered
from jfsm._tracing import is_traced

_MAX_COUNT = 1 << 24
_INT32 = np.iinfo(np.int32)


class Range(NamedTuple):
    """The values that an argument may have. `holds` takes host and traced arrays alike, and NaN fails it."""

    description: str
    holds: Callable[[Any], Bool[ArrayLike, "..."]]
    dtype: type[np.int32] | type[np.float32] = np.float32

    def read(self, name: str, value: Any, prompts: int | None = None) -> Any:
        """Checks an argument, and returns it as a scalar of `dtype`.

        If `prompts` is given, an array of that many values is accepted too. A traced value cannot be checked
        against the range here, so the caller must test it with `holds`.
        """
        each = "" if prompts is None else ", or one of those for each prompt"
        wrong = Error(f"`{name}` must be {self.description}{each}, not {reprlib.repr(value)}.")
        traced = is_traced(value)
        try:
            array: Any = jnp.asarray(gathered(value)) if traced else np.asarray(gathered(value))
        except (TypeError, ValueError):
            raise wrong from None
        kinds = (jnp.integer,) if self.dtype == np.int32 else (jnp.integer, jnp.floating)
        if array.ndim > (prompts is not None) or not any(jnp.issubdtype(array.dtype, k) for k in kinds):
            raise wrong
        if array.ndim and len(array) != prompts:
            raise Error(f"`{name}` has {len(array)} values for {prompts} prompts. Give one, or one for each.")
        if traced:
            return array.astype(self.dtype)
        wide = array.astype(np.float64)
        narrow = np.where(np.isinf(wide), wide, wide.clip(_INT32.min, _INT32.max)).astype(self.dtype)
        if not (np.all(self.holds(wide)) and np.all(self.holds(narrow))):
            raise wrong
        return narrow


NATURAL = Range("an integer, 0 or more", lambda value: value >= 0, np.int32)


def read_count(name: str, value: Any, most: int = _MAX_COUNT, least: int = 1) -> int:
    if is_traced(value):
        raise Error(f"`{name}` sets a shape, so under `jit` it must be static.")
    array = np.asarray(None if isinstance(value, list | tuple) else value)
    if array.shape or array.dtype.kind not in "iu" or not least <= int(array) <= most:
        raise Error(f"`{name}` must be an integer from {least} to {most:,}, not {value!r}.")
    return int(array)


def as_list(value: Any) -> Any:
    """Turns another library's sequence, such as a pandas Series, into a list. Other values pass through."""
    is_known = isinstance(value, str | bytes | tuple | list | Mapping | np.ndarray | jax.Array)
    is_sequence = (
        hasattr(value, "__len__") and hasattr(value, "__getitem__") and getattr(value, "ndim", 1) == 1
    )
    return list(value) if is_sequence and not is_known else value


def read_flag(name: str, value: Any) -> bool:
    if is_traced(value):
        raise Error(f"Under `jit`, `{name}` must be static.")
    # A list or a string would pass for true, and a list looks like one flag for each prompt.
    if isinstance(value, str | bytes | list | tuple | Set | Mapping) or np.size(value) != 1:
        raise Error(f"`{name}` must be True or False, for all the prompts, not {reprlib.repr(value)}.")
    return bool(value)
