"""The four figures that matter most on a GPU, with all their programs compiled side by side."""

from collections.abc import Iterator

import numpy as np

import jfsm
from bench import rival, subjects
from bench.shapes import reading_side
from bench.step import free_and_constrained, loop_timer
from bench.timing import Comparison, compare, warm_together


def run(rounds: int, tiny: bool = False) -> Iterator[Comparison]:
    is_real = not (tiny or subjects.on_cpu())
    name, fields = ("Llama-3-8B", subjects.LLAMA_8B_SHAPE) if is_real else ("a toy", subjects.TOY)
    small = subjects.random_params(*(subjects.QWEN3_SMALL_SHAPE, subjects.tekken()) if is_real else (fields,))
    params = subjects.random_params(fields)
    prompts = np.random.default_rng(0).integers(1, len(params.vocabulary), (64, 16))
    people = jfsm.json_schema(subjects.PEOPLE)

    alone = {"a step": loop_timer(params, None, prompts[:1], 31)}
    drafts = {
        "free, draft_tokens=0": loop_timer(params, None, prompts[:1], 8),
        "JSON, draft_tokens=7": loop_timer(params, people, prompts[:1], 8, draft_tokens=7),
    }
    batch, hosted = free_and_constrained(params, prompts, 31), rival.sides(small)["JSON, sampled"]
    warm_together([*alone.values(), drafts["JSON, draft_tokens=7"], *batch.values(), *hosted.values()])
    reading = reading_side(params, fields, 1 << 21 if is_real else 1 << 8)
    yield compare(f"Batch 1 at the shape of {name}", "ms", reading | alone, rounds)
    yield compare(f"A step of batch 64 at the shape of {name}", "ms", batch, 2 * rounds)
    yield compare(f"A pass of batch 1 at the shape of {name}", "ms", drafts, 2 * rounds)
    yield compare(
        f"JSON at batch 64, at the shape of {'Qwen3-0.6B' if is_real else name}", "tokens/s", hosted, rounds
    )
