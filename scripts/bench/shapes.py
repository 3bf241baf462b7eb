"""Steps of random weights at real shapes, beside the time that it takes just to read those weights."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import subjects
from bench.step import free_and_constrained, loop_timer
from bench.timing import Comparison, Timer, compare, seconds, warm_together


def run(rounds: int, tiny: bool = False) -> Iterator[Comparison]:
    if tiny:
        name, fields, batches, steps, rows = "a toy's shape", subjects.TOY, [1], 3, 1 << 8
    elif subjects.on_cpu():
        name, fields, batches, steps, rows = "SmolLM2's shape", subjects.SMOLLM_SHAPE, [1], 21, 1 << 17
    else:
        name, fields, batches, steps, rows = (
            "Llama-3-8B's shape",
            subjects.LLAMA_8B_SHAPE,
            [1, 8, 64],
            63,
            1 << 21,
        )
    params = subjects.random_params(fields)
    prompts = np.random.default_rng(0).integers(1, len(params.vocabulary), (max(batches), 16))
    loops = {batch: free_and_constrained(params, prompts[:batch], steps) for batch in batches}
    in_8_bits = {
        "free, int8": loop_timer(subjects.random_params(fields, quantized=True), None, prompts[:1], steps)
    }
    warm_together(side for sides in (*loops.values(), in_8_bits) for side in sides.values())
    reading = reading_side(params, fields, rows)
    for batch, sides in loops.items():
        sides = reading | sides | in_8_bits if batch == 1 else sides
        yield compare(f"One step at {name}, batch {batch}", "ms", sides, 2 * rounds)


def reading_side(params: Any, fields: dict[str, Any], rows: int) -> dict[str, Timer]:
    """The floor of a step, from the bandwidth over an array with so many rows of 4 KB."""
    return {"reading the weights": functools.partial(_reading, params, fields, _bandwidth_meter(rows))}


def _bandwidth_meter(rows: int) -> Timer:
    """Bytes a second over an array that no cache holds: the best of a copy, a product and two sums."""
    array = jax.random.uniform(jax.random.key(0), (rows, 1024))

    def meter(function: Any, passes: int) -> Timer:
        jitted, repeats = jax.jit(function), 1 if subjects.on_cpu() else 3  # A GPU's launches then overlap.

        def run() -> Any:
            return [jitted(array) for _ in range(repeats)]

        return lambda: passes * repeats * array.nbytes / min(seconds(run), seconds(run))

    reads = (lambda x: x @ x[0], jnp.sum, lambda x: x.sum(1))
    meters = [*(meter(read, 1) for read in reads), meter(jnp.negative, 2)]
    return lambda: max(each() for each in meters)


def _reading(params: Any, fields: dict[str, Any], bandwidth: Timer) -> float:
    leaves = jax.tree.leaves(params)
    # A step reads just one row of an embedding that is not also the head.
    unread = 0 if fields["tie_word_embeddings"] else fields["vocab_size"] * fields["hidden_size"]
    return 1e3 * (sum(leaf.size for leaf in leaves) - unread) * leaves[0].dtype.itemsize / bandwidth()
