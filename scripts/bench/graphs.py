"""A GPU's loop outside its body's CUDA graph, as XLA has it by default, and inside."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, rate, warm_together


def run(rounds: int, tiny: bool = False) -> Iterator[Comparison]:
    def generate(params: Any, table: jfsm.TokenFSM, prompts: jax.Array) -> jax.Array:
        return jfsm.generate(
            params, table, prompts, max_tokens=8 if tiny else 256, draft_tokens=0
        ).lengths.sum()

    def tokens(program: Any, prompts: np.ndarray) -> int:
        return int(program(params, table, prompts))

    is_real = not (tiny or subjects.on_cpu())
    name, fields = ("Qwen3-0.6B", subjects.QWEN3_SMALL_SHAPE) if is_real else ("a toy", subjects.TOY)
    params = subjects.random_params(fields)
    table, flags = (
        jfsm.compile(jfsm.regex(subjects.WORDS), params),
        {"outside": None, "inside": subjects.LOOP_IN_GRAPH},
    )
    cases = {}
    for batch in (1, 64) if is_real else (1,):
        prompts = np.random.default_rng(0).integers(1, len(params.vocabulary), (batch, 16), np.int32)
        cases[batch] = {
            f"{place} the graph": rate(
                functools.partial(tokens, jax.jit(generate, compiler_options=each), prompts)
            )
            for place, each in flags.items()
        }
    warm_together(side for sides in cases.values() for side in sides.values())
    for batch, sides in cases.items():
        yield compare(f"The loop at the shape of {name}, batch {batch}", "tokens/s", sides, rounds)
