"""What drafts gain on JSON, and what they cost where they cannot help."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects, tasks
from bench.step import plan_of
from bench.timing import Comparison, Timer, compare
from jfsm.decode.engine.driver import run_eagerly
from jfsm.decode.inputs import tuning

TOKENS = 96


def decoding_timer(params: Any, fsm: Any, prompts: Any, **options: Any) -> Timer:
    """The time of a token in one batch, after the pass that reads the prompts."""
    model, plan = plan_of(params, fsm, prompts, **{"max_tokens": TOKENS, **options})

    def per_token() -> float:
        snapshots = run_eagerly(model, plan, tuning.passes_at_once(model, plan.rows))
        first = next(snapshots)  # It comes as the second pass begins.
        start = time.perf_counter()
        *_, last = first, *snapshots
        spent = time.perf_counter() - start
        return 1e3 * spent / int(np.sum(np.asarray(last.rows.lengths) - np.asarray(first.rows.lengths)))

    return per_token


def answer(params: Any, some: Sequence[tasks.Task], **options: Any) -> jfsm.Generation:
    schemas = [jfsm.json_schema(task.schema) for task in some]
    return jfsm.generate(params, schemas, [task.chat for task in some], **{"max_tokens": TOKENS, **options})


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    yield _tokens_a_pass(params)

    free = decoding_timer(params, None, tasks.PROSE[0], max_tokens=48, draft_tokens=0)
    for name, workload in tasks.WORKLOADS.items():
        sides = {"free, draft_tokens=0": free, "JSON, refilled": _refilled_timer(params, workload)}
        yield compare(f"A token at batch 1, without the prompts: {name}", "ms", sides, rounds)

    hot = {"key": jax.random.key(0), "temperature": 5.0}
    failing = {"prose": (tasks.PROSE[2], {}), "free text at temperature 5": (subjects.PROMPT, hot)}
    for name, (prompt, options) in failing.items():
        side = functools.partial(decoding_timer, params, None, prompt, **options)
        sides = {"draft_tokens=0": side(draft_tokens=0), "default": side()}
        yield compare(f"A token: {name}", "ms", sides, 2 * rounds)


def _tokens_a_pass(params: Any) -> Comparison:
    results = {name: answer(params, some, batch_size=1) for name, some in tasks.WORKLOADS.items()}
    results["prose"] = jfsm.generate(params, None, tasks.PROSE[:4], max_tokens=TOKENS, batch_size=1)
    ratios = {name: [int(out.lengths.sum()) / int(out.steps.sum())] for name, out in results.items()}
    return Comparison("Tokens a pass at batch 1, the prefill included", "tokens", ratios)


def _refilled_timer(params: Any, some: list[tasks.Task]) -> Timer:
    """A run's time, less that of reading its prompts without guesses, for each token after a row's first."""

    def per_token() -> float:
        start = time.perf_counter()
        tokens = int(answer(params, some, batch_size=1).lengths.sum())
        middle = time.perf_counter()
        answer(params, some, batch_size=1, draft_tokens=0, stop_at="{")
        return 1e3 * (2 * middle - start - time.perf_counter()) / (tokens - len(some))

    return per_token
