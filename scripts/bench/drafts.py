"""What drafts gain on JSON, and what they cost where they cannot help."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects, tasks
from bench.step import plan_of
from bench.timing import Comparison, Timer, compare
from jfsm.decode.engine.driver import run_eagerly
from jfsm.decode.inputs import tuning

TOKENS = 64


def decoding_timer(params: Any, cases: list[tuple[Any, Any]], **options: Any) -> Timer:
    """The time of a token after the first, over a call for each constraint and prompt. No prefill counts."""
    plans = [plan_of(params, fsm, prompt, **{"max_tokens": TOKENS, **options}) for fsm, prompt in cases]

    def per_token() -> float:
        spent = tokens = 0
        for model, plan in plans:
            snapshots = run_eagerly(model, plan, tuning.passes_at_once(model, plan.rows))
            first = next(snapshots)  # It comes as the second pass begins.
            start = time.perf_counter()
            *_, last = first, *snapshots
            spent += time.perf_counter() - start
            tokens += int(np.sum(np.asarray(last.rows.lengths) - np.asarray(first.rows.lengths)))
        return 1e3 * spent / tokens

    return per_token


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    yield tokens_a_pass(params)

    free = [(None, task.chat) for task in tasks.TASKS]
    as_json = [(jfsm.json_schema(task.schema), task.chat) for task in tasks.TASKS]
    sides = {
        "free": lambda case: decoding_timer(params, [free[case]], max_tokens=40),
        "JSON": lambda case: decoding_timer(params, [as_json[case]]),
        "free, draft_tokens=0": lambda case: decoding_timer(
            params, [free[case]], max_tokens=40, draft_tokens=0
        ),
        "JSON, draft_tokens=0": lambda case: decoding_timer(params, [as_json[case]], draft_tokens=0),
    }
    # The sides take turns on each task, and the tasks stand in for rounds.
    each = [
        compare("", "", {name: side(case) for name, side in sides.items()}, 1).samples
        for case in range(len(tasks.TASKS))
    ]
    yield Comparison("A token at batch 1", "ms", {name: [one[name][0] for one in each] for name in sides})

    hot = {"key": jax.random.key(0), "temperature": 5.0}
    failing = {
        "free text at temperature 5": (None, subjects.PROMPT, hot),
        "random digits": (jfsm.regex("[0-9]{200}"), subjects.PROMPT, hot),
        "JSON at temperature 5": (jfsm.json_schema(subjects.PEOPLE), subjects.PROMPT, hot),
        **{f"JSON, batch {n}": (as_json[0][0], [as_json[0][1]] * n, {"max_tokens": 8}) for n in (16, 64)},
    }
    for name, (fsm, prompt, options) in failing.items():
        side = functools.partial(decoding_timer, params, [(fsm, prompt)], **options)
        yield compare(
            f"A token: {name}", "ms", {"draft_tokens=0": side(draft_tokens=0), "default": side()}, 2 * rounds
        )


def tokens_a_pass(params: Any) -> Comparison:
    def measure(some: list[tasks.Task], guesses: int, **options: Any) -> list[float]:
        schemas = [jfsm.json_schema(task.schema, **options) for task in some]
        out = jfsm.generate(
            params, schemas, [task.chat for task in some], max_tokens=96, draft_tokens=guesses
        )
        return [float(np.sum(out.lengths) / np.sum(out.steps))]

    sides = {
        "JSON, draft_tokens=7": measure(tasks.TASKS, 7),
        "the extractions alone": measure(tasks.EXTRACTIONS, 7),
        "the function calls alone": measure(tasks.CALLS, 7),
        "indented JSON": measure(tasks.TASKS, 7, whitespace="indented"),
        "JSON, draft_tokens=3": measure(tasks.TASKS, 3),
    }
    return Comparison("Tokens a pass, the prefill included", "tokens", sides)
