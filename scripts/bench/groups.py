"""A step of an RL rollout, whose samples share long prompts, with eight layers of Llama-3-8B's shape."""

from collections.abc import Iterator

import jax
import numpy as np

from bench import subjects
from bench.step import loop_timer
from bench.timing import Comparison, compare, warm_together


def run(rounds: int, tiny: bool = False) -> Iterator[Comparison]:
    fields = {**subjects.LLAMA_8B_SHAPE, "num_hidden_layers": 8, "max_position_embeddings": 1 << 12}
    is_real = not (tiny or subjects.on_cpu())
    params = subjects.random_params(fields if is_real else subjects.TOY)
    count, lengths = (16, (128, 2048)) if is_real else (2, (4, 16))
    ids = np.random.default_rng(0).integers(1, len(params.vocabulary), (count, max(lengths)))
    sides = {
        f"after {n:,} tokens": loop_timer(
            params, None, ids[:, :n], 21, key=jax.random.key(0), num_samples=count
        )
        for n in lengths
    }
    warm_together(sides.values())
    yield compare(f"A step of {count} prompts with {count} samples each", "ms", sides, 2 * rounds)
