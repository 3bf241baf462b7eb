"""What a pass that checks a draft costs beside a plain one, with random weights at a real shape.

Divided by the tokens a pass of section `drafts`, that is the time of a JSON token beside that of a free one.
"""

from collections.abc import Iterator

import numpy as np

import jfsm
from bench import subjects
from bench.step import loop_timer
from bench.timing import Comparison, compare, warm_together


def run(rounds: int, tiny: bool = False) -> Iterator[Comparison]:
    name, fields = ("a toy", subjects.TOY) if tiny else ("SmolLM2", subjects.SMOLLM_SHAPE)
    if not (tiny or subjects.on_cpu()):
        name, fields = "Llama-3-8B", subjects.LLAMA_8B_SHAPE
    params, people = subjects.random_params(fields), jfsm.json_schema(subjects.PEOPLE)
    for batch in [1] if tiny else [1, 8]:
        prompts = np.random.default_rng(0).integers(1, len(params.vocabulary), (batch, 64))
        sides = {
            "free, draft_tokens=0": loop_timer(params, None, prompts, steps=8),
            "JSON, draft_tokens=7": loop_timer(params, people, prompts, steps=8, draft_tokens=7),
        }
        warm_together(sides.values())
        yield compare(f"One pass at the shape of {name}, batch {batch}", "ms", sides, 4 * rounds)
