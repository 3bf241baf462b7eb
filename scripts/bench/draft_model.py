"""SmolLM2-1.7B on prose at batch 1, with the 135M model guessing. It needs about 10 GB."""

from collections.abc import Iterator
from typing import Any

import jfsm
from bench import subjects, tasks
from bench.timing import Comparison, Timer, compare, rate

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def run(rounds: int) -> Iterator[Comparison]:
    params, small = jfsm.load(LARGE, dtype="float32"), subjects.smollm()

    def speed(chat: Any, **options: Any) -> Timer:
        return rate(lambda: int(jfsm.generate(params, None, chat, max_tokens=64, **options).lengths))

    # The sides take turns on each prompt, and the prompts stand in for rounds.
    ways: dict[str, Any] = {"alone": {"draft_tokens": 0}, "with draft_model": {"draft_model": small}}
    each = [
        compare("", "", {way: speed(chat, **options) for way, options in ways.items()}, 1, warm=not n)
        for n, chat in enumerate(tasks.PROSE[:rounds])
    ]
    samples = {way: [one.samples[way][0] for one in each] for way in ways}
    yield Comparison("64 tokens of greedy prose, with their prompt", "tokens/s", samples)
