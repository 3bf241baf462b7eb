"""What a constraint adds to one step."""

from collections.abc import Iterator
from typing import Any

import jax

import jfsm
from bench import subjects
from bench.timing import Comparison, Timer, compare, seconds
from jfsm.decode.engine.programs import first_chunk, next_chunk
from jfsm.decode.inputs.call import read_call


def loop_timer(params: Any, fsm: Any, prompts: Any, steps: int, scale: float = 1e3, **options: Any) -> Timer:
    """The time of a step, from a few at a time, so that sides can take turns before the machine drifts."""
    call = read_call(params, fsm, prompts, **{"max_tokens": 64, "draft_tokens": 0, **options})
    carry: Any = None

    def advance() -> Any:
        nonlocal carry
        _, carry = next_chunk(params, call.request, call.sizes, carry, steps)
        return carry

    def step() -> float:
        nonlocal carry
        if carry is None or not carry.running.any():
            _, carry = jax.block_until_ready(first_chunk(params, call.request, call.sizes))
        before = int(carry.step)
        time, taken = seconds(advance), int(carry.step) - before
        if taken < steps:  # The rows have ended, or this stage of the cache is full.
            carry = None
        return scale * time / taken if taken else step()

    return step


def free_and_constrained(params: Any, prompts: Any, steps: int, scale: float = 1e3) -> dict[str, Timer]:
    constraints = {"free": None, "constrained": jfsm.regex(subjects.WORDS)}
    return {name: loop_timer(params, fsm, prompts, steps, scale) for name, fsm in constraints.items()}


def run(rounds: int) -> Iterator[Comparison]:
    for batch in (1, 16, 64):
        sides = free_and_constrained(subjects.smollm(), [subjects.PROMPT] * batch, steps=3)
        yield compare(f"One step of SmolLM2, batch {batch}", "ms", sides, 12 * rounds)
    tiny = subjects.random_params(
        {**subjects.TINY, "hidden_size": 16, "intermediate_size": 16}, subjects.tekken()
    )
    sides = free_and_constrained(tiny, [[1]] * 16, steps=9, scale=1e6 / 16)
    yield compare("One step of a 16-wide model, 131,072 tokens, batch 16", "µs a row", sides, 12 * rounds)
