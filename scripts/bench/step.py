"""What a constraint adds to one step."""

import functools
from collections.abc import Iterator
from typing import Any

import jfsm
from bench import subjects
from bench.timing import Comparison, Timer, compare, step_timer


def free_and_constrained(params: Any, prompts: Any, tokens: int, scale: float = 1e3) -> dict[str, Timer]:
    def generate(fsm: Any, max_tokens: int) -> jfsm.Generation:
        return jfsm.generate(params, fsm, prompts, max_tokens=max_tokens)

    constraints = {"free": None, "constrained": jfsm.regex(subjects.WORDS)}
    return {
        name: step_timer(functools.partial(generate, fsm), tokens, scale) for name, fsm in constraints.items()
    }


def run(rounds: int) -> Iterator[Comparison]:
    # Many short calls, because the difference is smaller than the drift of a shared machine.
    for batch in (1, 16, 64):
        sides = free_and_constrained(subjects.smollm(), [subjects.PROMPT] * batch, tokens=12)
        yield compare(f"One step of SmolLM2, batch {batch}", "ms", sides, 3 * rounds)
    tiny = subjects.random_params(
        {**subjects.TINY, "hidden_size": 16, "intermediate_size": 16}, subjects.tekken()
    )
    sides = free_and_constrained(tiny, [[1]] * 16, tokens=32, scale=1e6 / 16)
    yield compare("One step of a 16-wide model, 131,072 tokens, batch 16", "µs a row", sides, 3 * rounds)
