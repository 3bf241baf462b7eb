"""The options that a `Generation` remembers, so that `score` can use them again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import Array, ArrayLike, Int, Shaped

from jfsm.processors import Processor


@dataclasses.dataclass(frozen=True)
class StaticOptions:
    """Those that cannot be traced."""

    stop_at: tuple[str, ...]
    include_stop: bool
    think_until: str | int | None
    max_tokens: int
    close_in_budget: bool
    chat_options: Mapping[str, Any] | None = dataclasses.field(compare=False)
    chat_options_text: str  # They hold lists and dicts, which `jit` cannot hash.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SampledWith:
    """Every leaf has the leading axes of the rows, so the options follow rows that are sliced or joined."""

    sampler: dict[str, Shaped[ArrayLike, "*batch"]]  # the temperature, and the filters that were given
    context_lengths: Int[ArrayLike, "*batch"] | None
    think_tokens: Int[Array, "*batch"] | None
    processors: tuple[Processor, ...] | None  # None if a copy for each row would be too large
    static: StaticOptions | None = dataclasses.field(metadata={"static": True})
