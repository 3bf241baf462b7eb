"""What a constraint adds to one step."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects
from bench.timing import Comparison, Timer, compare, seconds
from jfsm.decode.engine import driver
from jfsm.decode.inputs.call import read_call
from jfsm.decode.running import checked_plan


def plan_of(params: Any, fsm: Any, prompts: Any, **options: Any) -> tuple[Any, driver.Plan]:
    call = read_call(params, fsm, prompts, options)
    return call.model, checked_plan(call, np.arange(call.size), call.room, call.size)


def loop_timer(params: Any, fsm: Any, prompts: Any, steps: int, **options: Any) -> Timer:
    """The time of a step, from a few at a time, so that sides can take turns before the machine drifts."""
    model, plan = plan_of(params, fsm, prompts, **{"max_tokens": 64, "draft_tokens": 0, **options})
    request = state = None

    def advance(until: driver.Until) -> Any:
        nonlocal state
        _, state = driver._run(model, state, request, plan.loop, plan.sizes, until)
        return state

    def step() -> float:
        nonlocal request, state
        if state is None:
            request, _, state = jax.block_until_ready(driver._start(model, plan))
        before = int(state.step)
        time, taken = (
            seconds(lambda: advance(driver.Until(np.int32(before + steps)))),
            int(state.step) - before,
        )
        if taken < steps:  # The rows have ended.
            state = None
        return 1e3 * time / taken if taken else step()

    return step


def free_and_constrained(params: Any, prompts: Any, steps: int) -> dict[str, Timer]:
    constraints = {"free": None, "constrained": jfsm.regex(subjects.WORDS)}
    return {name: loop_timer(params, fsm, prompts, steps) for name, fsm in constraints.items()}


def run(rounds: int) -> Iterator[Comparison]:
    for batch in (1, 16):
        sides = free_and_constrained(subjects.smollm(), [subjects.PROMPT] * batch, steps=3)
        yield compare(f"One step of SmolLM2, batch {batch}", "ms", sides, 12 * rounds)
    vocabulary = subjects.tekken()
    params = subjects.random_params({**subjects.SMOLLM_SHAPE, "vocab_size": len(vocabulary)}, vocabulary)
    schemas = {
        "no stack": subjects.CONTACT,
        "counters and keys": subjects.ORDER,
        "any JSON": {"type": "array", "minItems": 8},
        "distinct items": subjects.TAGS,
    }
    constraints = {"free": None} | {name: jfsm.json_schema(schema) for name, schema in schemas.items()}
    for batch in 1, 16:
        sides = {name: loop_timer(params, fsm, [[1000]] * batch, 3) for name, fsm in constraints.items()}
        yield compare(
            f"One step at SmolLM2's shape with 131,072 tokens, batch {batch}", "ms", sides, 12 * rounds
        )
