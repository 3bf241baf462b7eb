"""Refuses a call whose rows cannot fit, before XLA spends minutes finding that out."""

import functools
import os

import jax
import numpy as np

from jfsm._errors import LimitError
from jfsm._tracing import is_traced
from jfsm.decode.engine.reading import read_copies
from jfsm.decode.engine.request import Sizes
from jfsm.decode.model import Model, Prompts

_FEW_POSITIONS = 1 << 16  # Below this, tracing the model to size its cache would slow calls for nothing.


def check_memory(params: Model, prompts: Prompts, sizes: Sizes, advice: str) -> None:
    """It counts only the cache, the logits and the results, so it refuses nothing that could run."""
    count, length = len(prompts.tokens) * (sizes.samples or 1), sizes.cache_length(prompts)
    rows = count if sizes.keep_cache else sizes.slots or count
    # A traced call may be meant for other devices than these.
    if count * length < _FEW_POSITIONS or is_traced((params, prompts)):
        return
    prefill = functools.partial(read_copies, past=None, sizes=sizes._replace(samples=rows, stages=()))
    held = jax.eval_shape(prefill, params, prompts.take(np.zeros(1, int)))
    needed = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(held))
    needed += count * sizes.capacity * (12 + 8 * sizes.top)
    if (available := _device_bytes()) is not None and needed > available:
        raise LimitError(
            f"{count:,} rows of {length:,} positions need at least {needed:,} "
            f"bytes, and the devices have {available:,}. {advice}"
        )


def _device_bytes() -> int | None:
    if jax.default_backend() != "cpu":
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        return limit and limit * jax.device_count()
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * jax.process_count()
