"""Ten times the usual prompt, output and batch, at SmolLM2's shape."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, step_timer, timer

BATCH, PROMPT, OUTPUT = 4, 100, 256


def digits(params: Any, count: int, batch: int = BATCH, prompt: int = PROMPT, room: int = OUTPUT) -> Any:
    """Writes `count` tokens, as each digit is one, with room for more."""
    prompts = np.random.default_rng(0).integers(1, len(params.vocabulary), (batch, prompt))
    return jfsm.generate(params, jfsm.regex(f"[0-9]{{{count}}}"), prompts, max_tokens=room, draft_tokens=0)


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.random_params(subjects.SMOLLM_SHAPE)
    usual = f"batch {BATCH}, prompt {PROMPT}, max_tokens {OUTPUT}"
    changes = {
        usual: {},
        f"max_tokens {10 * OUTPUT}": {"room": 10 * OUTPUT},
        f"prompt {10 * PROMPT}": {"prompt": 10 * PROMPT},
        f"batch {10 * BATCH}": {"batch": 10 * BATCH},
    }
    calls = {name: functools.partial(digits, params, **change) for name, change in changes.items()}
    rounds = min(rounds, 3)
    yield compare("An early step", "ms", {name: step_timer(call, 48) for name, call in calls.items()}, rounds)
    first = {name: timer(functools.partial(call, 1)) for name, call in calls.items()}
    yield compare("The first token", "ms", first, rounds, warm=False)
    whole = {
        f"{count} tokens": timer(functools.partial(digits, params, count, batch=1, room=count), 1e3 / count)
        for count in (OUTPUT, 10 * OUTPUT)
    }
    for count in (OUTPUT, 10 * OUTPUT):
        digits(params, 1, batch=1, room=count)
    yield compare("A whole call at batch 1", "ms a token", whole, 1, warm=False)
