"""Whether a plan fits on the devices, before XLA spends minutes finding that out."""

import math
import os
from typing import Any

import jax
import numpy as np

from jfsm._trees import array_bytes
from jfsm.decode.engine.driver import Plan
from jfsm.decode.engine.refill import Refilling
from jfsm.decode.engine.tail import Tail
from jfsm.decode.guessers import DraftModel
from jfsm.decode.model import AdaptedModel

_FEW_SLOTS = 1 << 14  # Below this, tracing the model to size its caches would slow calls for nothing.
_USABLE = 0.8  # The rest is left for the temporaries of a pass.


def fits(model: AdaptedModel, plan: Plan) -> bool:
    return needed_bytes(model, plan) <= _USABLE * device_bytes()


def needed_bytes(model: AdaptedModel, plan: Plan) -> int:
    """Returns a lower bound: the bytes of the weights, the caches, the logits and the results."""
    loop, sizes, (count, width) = plan.loop, plan.sizes, plan.request.prompts.tokens.shape
    caches = [(plan.rows, plan.max_len)]
    caches += [(len(level.first), level.max_len) for level in plan.levels if level.past.is_shared]
    if isinstance(tail := plan.tail, Tail):  # It copies its rows, and of each prefix no more than they use.
        caches += [(tail.few, length) for rows, length in caches if rows > tail.few]
    if isinstance(loop, Refilling):
        caches += [
            (loop.places or loop.staged, loop.pool_len),
            (count * sizes.copies * sizes.keep_cache, loop.max_len),
        ]
    results = count * sizes.copies * sizes.capacity * (12 + 8 * sizes.top)
    smaller = [each for each in plan.request.guessers if isinstance(each, DraftModel)]
    guessing = sum(cache_bytes(each.model, [(plan.rows, each.max_len)]) for each in smaller)
    return cache_bytes(model, caches, 1 if model.has_cursors else width) + guessing + results


def cache_bytes(model: AdaptedModel, caches: list[tuple[int, int]], width: int = 1) -> int:
    """Returns the bytes of the weights and of caches of these (rows, length), or 0 if those are small."""
    if sum(rows * length for rows, length in caches) < _FEW_SLOTS:
        return 0
    ids = np.ones((1, width), np.int32)
    held = (rows * sum(array_bytes(_prefill.eval_shape(model, ids, length))) for rows, length in caches)
    return sum(array_bytes(model)) + sum(held)


def device_bytes() -> float:
    if jax.default_backend() != "cpu":
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf) * jax.device_count()
    if not hasattr(os, "sysconf"):
        return math.inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * jax.process_count()


_prefill: Any = jax.jit(lambda model, ids, n: model.params.prefill(ids, ids > 0, n), static_argnums=2)
