"""What a prompt costs when many rows continue it."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import jfsm
from bench import subjects
from bench.step import loop_timer
from bench.timing import Comparison, compare, timer


def run(rounds: int) -> Iterator[Comparison]:
    params, rng, key = subjects.smollm(), np.random.default_rng(0), jax.random.key(0)
    words = jfsm.regex(subjects.WORDS)

    def ids(*shape: int) -> np.ndarray:
        return rng.integers(1000, 9000, shape)

    sampling = {"key": key, "num_samples": 12, "heal": False}
    sides = {f"after {n} tokens": loop_timer(params, words, ids(2, n), 3, **sampling) for n in (24, 900)}
    yield compare("A step of 2 prompts with 12 samples each", "ms", sides, 4 * rounds)

    documents = ids(4, 400)
    sides = {
        f"{n} on each": timer(
            functools.partial(
                jfsm.generate,
                params,
                words,
                np.hstack([documents.repeat(n, 0), ids(4 * n, 12)]),
                max_tokens=8,
            )
        )
        for n in (1, 4)
    }
    yield compare("Questions of 12 tokens on four documents of 400, with answers of 8", "ms", sides, rounds)
