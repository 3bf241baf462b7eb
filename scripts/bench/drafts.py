"""What drafts gain on JSON and at the end of a large batch, and what they cost where they cannot help."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects, tasks
from bench.step import plan_of
from bench.timing import Comparison, Timer, compare, timer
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
    yield from _tokens_a_pass(params)

    free = decoding_timer(params, None, tasks.PROSE[0], max_tokens=48, draft_tokens=0)
    for name, workload in tasks.WORKLOADS.items():
        sides = {"free, draft_tokens=0": free, "JSON, refilled": _refilled_timer(params, workload)}
        yield compare(f"A token at batch 1, without the prompts: {name}", "ms", sides, rounds)

    hot = {"key": jax.random.key(0), "temperature": 5.0}
    failing = {
        "prose": (None, tasks.PROSE[2], {}),
        "free text at temperature 5": (None, subjects.PROMPT, hot),
        "random digits": (jfsm.regex("[0-9]{200}"), subjects.PROMPT, hot),
        "JSON at temperature 5": (jfsm.json_schema(subjects.PEOPLE), subjects.PROMPT, hot),
    }
    for name, (fsm, prompt, options) in failing.items():
        side = functools.partial(decoding_timer, params, fsm, prompt, **options)
        sides = {"draft_tokens=0": side(draft_tokens=0), "default": side()}
        yield compare(f"A token: {name}", "ms", sides, 2 * rounds)
    yield _stragglers(params, rounds)


def _tokens_a_pass(params: Any) -> Iterator[Comparison]:
    def ratio(*results: jfsm.Generation) -> list[float]:
        return [sum(int(x.lengths.sum()) for x in results) / sum(int(x.steps.sum()) for x in results)]

    def ways(some: list[tasks.Task]) -> dict[str, list[jfsm.Generation]]:
        return {
            "7 guesses, 4 rows at once": [answer(params, some[n : n + 4], draft_tokens=7) for n in (0, 4, 8)],
            "7 guesses, refilled one at a time": [answer(params, some, draft_tokens=7, batch_size=1)],
            "7 guesses, refilled 4 at a time": [answer(params, some, draft_tokens=7, batch_size=4)],
            "the default, refilled one at a time": [answer(params, some, batch_size=1)],
        }

    each = {name: ways(workload) for name, workload in tasks.WORKLOADS.items()}
    for way in each["shipments"]:
        sides = {"all": ratio(*(x for found in each.values() for x in found[way]))}
        sides |= {name: ratio(*found[way]) for name, found in each.items()}
        yield Comparison(f"Tokens a pass, the prefill included: {way}", "tokens", sides)
    prose = {
        f"at most {most} tokens": ratio(
            jfsm.generate(params, None, tasks.PROSE, max_tokens=most, draft_tokens=7)
        )
        for most in (128, 256)
    }
    yield Comparison("Tokens a pass: prose, 7 guesses, 4 rows at once", "tokens", prose)


def _refilled_timer(params: Any, some: list[tasks.Task]) -> Timer:
    """A run's time, less that of reading its prompts without guesses, for each token after a row's first."""

    def per_token() -> float:
        start = time.perf_counter()
        tokens = int(answer(params, some, batch_size=1).lengths.sum())
        middle = time.perf_counter()
        answer(params, some, batch_size=1, draft_tokens=0, stop_at="{")
        return 1e3 * (2 * middle - start - time.perf_counter()) / (tokens - len(some))

    return per_token


def _stragglers(params: Any, rounds: int) -> Comparison:
    item = tasks.SHIPMENTS[0].schema
    schemas = [
        jfsm.json_schema({"type": "array", "items": item, "minItems": n, "maxItems": n}) for n in (1, 8)
    ]
    each = [schemas[row < 2] for row in range(64)]
    chats = [tasks.SHIPMENTS[row % 12].chat for row in range(64)]
    options = {"max_tokens": [8 * 48 if row < 2 else 48 for row in range(64)], "key": jax.random.key(0)}
    call = functools.partial(jfsm.generate, params, each, chats, temperature=0.7, **options)
    sides = {"draft_tokens=0": timer(lambda: call(draft_tokens=0), 1), "default": timer(call, 1)}
    return compare("64 JSON rows, of which two are 8 times as long", "s", sides, min(rounds, 2))
