"""Steps of random weights at real shapes, beside the time that it takes just to read those weights."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import subjects
from bench.step import free_and_constrained
from bench.timing import Comparison, Timer, compare, seconds


def run(rounds: int) -> Iterator[Comparison]:
    shapes = (
        {"SmolLM2's shape": subjects.SMOLLM_SHAPE}
        if subjects.on_cpu()
        else {"Llama-3-8B's shape": subjects.LLAMA_8B_SHAPE}
    )
    best, by_product = bandwidth_meters()
    for name, fields in shapes.items():
        params = subjects.random_params(fields)
        for batch in (1,) if subjects.on_cpu() else (1, 64):
            prompts = np.random.default_rng(0).integers(1, len(params.vocabulary), (batch, 16))
            sides = free_and_constrained(params, prompts, steps=21 if subjects.on_cpu() else 63)
            if batch == 1:
                sides = {
                    "reading the weights": functools.partial(_reading, params, fields, best),
                    "the same as one matrix product": functools.partial(_reading, params, fields, by_product),
                    **sides,
                }
            yield compare(f"One step at {name}, batch {batch}", "ms", sides, 2 * rounds)


def bandwidth_meters() -> tuple[Timer, Timer]:
    """Bytes a second over an array that no cache holds: the best of a few ways, and by a product."""
    array = jax.random.uniform(jax.random.key(0), (1 << (17 if subjects.on_cpu() else 21), 1024))

    def meter(function: Any, passes: int) -> Timer:
        jitted, repeats = jax.jit(function), 1 if subjects.on_cpu() else 3  # A GPU's launches then overlap.

        def run() -> Any:
            return [jitted(array) for _ in range(repeats)]

        return lambda: passes * repeats * array.nbytes / min(seconds(run), seconds(run))

    reads = (lambda x: x @ x[0], jnp.sum, lambda x: x.sum(1))
    meters = [*(meter(read, 1) for read in reads), meter(jnp.negative, 2)]
    return lambda: max(each() for each in meters), meters[0]


def _reading(params: Any, fields: dict[str, Any], bandwidth: Timer) -> float:
    leaves = jax.tree.leaves(params)
    # A step reads just one row of an embedding that is not also the head.
    unread = 0 if fields["tie_word_embeddings"] else fields["vocab_size"] * fields["hidden_size"]
    return 1e3 * (sum(leaf.size for leaf in leaves) - unread) * leaves[0].dtype.itemsize / bandwidth()
