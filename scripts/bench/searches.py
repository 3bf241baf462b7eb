"""What particles and beams cost beside plain samples in as many rows."""

from collections.abc import Iterator
from typing import Any

import jax

import jfsm
from bench import subjects
from bench.timing import Comparison, Timer, compare, seconds, timer

ROWS, TOKENS = 16, 32


def step_timer(function: Any, *arguments: Any, **options: Any) -> Timer:
    """A call of 32 tokens less one of 17, which runs the same program."""

    def step() -> float:
        times = [seconds(lambda n=n: function(*arguments, max_tokens=n, **options)) for n in (TOKENS, 17)]
        return 1e3 * (times[0] - times[1]) / (TOKENS - 17)

    return step


def run(rounds: int) -> Iterator[Comparison]:
    key, words = jax.random.key(0), jfsm.regex(subjects.WORDS)
    small = subjects.random_params(subjects.TINY, subjects.tekken())
    call = small, words, list(range(1000, 1016))
    sides = {
        "samples": step_timer(jfsm.generate, *call, key=key, num_samples=ROWS),
        "beams": step_timer(jfsm.beam_search, *call, num_beams=ROWS),
    }
    yield compare(f"A step of 4 layers, 131,072 tokens and {ROWS} rows", "ms", sides, 4 * rounds)

    call = subjects.smollm(), words, subjects.PROMPT
    options = {"key": key, "max_tokens": TOKENS}
    sides = {
        "samples": timer(lambda: jfsm.generate(*call, num_samples=ROWS, **options)),
        "particles": timer(lambda: jfsm.smc(*call, num_particles=ROWS, **options)),
    }
    yield compare(f"{TOKENS} tokens of SmolLM2 in {ROWS} rows", "ms", sides, rounds)
