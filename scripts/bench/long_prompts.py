"""What long prompts and a long cache cost, at Llama-3-8B's shape with two layers."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from bench import subjects
from bench.step import loop_timer
from bench.timing import Comparison, compare, timer


def run(rounds: int, tiny: bool = False) -> Iterator[Comparison]:
    fields = {**subjects.LLAMA_8B_SHAPE, "num_hidden_layers": 2, "max_position_embeddings": 1 << 14}
    params = subjects.random_params(subjects.TOY if tiny else fields)
    batch, short, long = (2, 4, 16) if tiny else (8, 1024, 8192)
    ids = np.random.default_rng(0).integers(1, len(params.vocabulary), (batch, long), np.int32)

    @jax.jit
    def prefill(params: Any, ids: jax.Array) -> Any:
        return params.prefill(ids, ids > 0, ids.shape[1])

    prompts = {f"{length:,} tokens": ids[:, :length] for length in (short, long)}
    programs = {name: prefill.lower(params, each).compile() for name, each in prompts.items()}
    sides = {name: timer(functools.partial(programs[name], params, each)) for name, each in prompts.items()}
    yield compare(f"Reading {batch} prompts", "ms", sides, rounds)
    sizes = {name: [each.memory_analysis().temp_size_in_bytes / 1e9] for name, each in programs.items()}
    yield Comparison("Their temporaries", "GB", sizes)

    cases = {
        "a short cache": (16, 64),
        "a long cache, empty": (16, long),
        "a long cache, full": (long, 64),
    }
    sides = {
        name: loop_timer(params, None, ids[:, :length], steps=21, max_tokens=room)
        for name, (length, room) in cases.items()
    }
    yield compare(f"One step at batch {batch}", "ms", sides, rounds)
