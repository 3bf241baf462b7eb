"""SmolLM2-1.7B on prose at batch 1, with the 135M model guessing. It needs about 10 GB."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

import jfsm
from bench import subjects, tasks
from bench.timing import Comparison, compare, rate

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def run(rounds: int) -> Iterator[Comparison]:
    params, small = jfsm.load(LARGE, dtype="float32"), subjects.smollm()

    def tokens(chat: Any, **options: Any) -> int:
        return int(jfsm.generate(params, None, chat, **{"max_tokens": 64, **options}).lengths)

    ways: dict[str, dict[str, Any]] = {
        "alone": {"draft_tokens": 0},
        "with draft_model": {"draft_model": small},
    }
    for name, options in {"greedy": {}, "sampled": {"key": jax.random.key(0), "temperature": 0.7}}.items():
        # The sides take turns on each prompt, and the prompts stand in for rounds.
        each = [
            compare(
                "",
                "",
                {way: rate(functools.partial(tokens, chat, **x, **options)) for way, x in ways.items()},
                1,
                not n,
            )
            for n, chat in enumerate(tasks.PROSE)
        ]
        samples = {way: [one.samples[way][0] for one in each] for way in ways}
        yield Comparison(f"64 tokens of prose with their prompt, {name}", "tokens/s", samples)
