"""What evals and RL rely on: a constraint for each row, samples that share a prefill, and streaming."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects
from bench.timing import Comparison, Timer, compare, seconds, timer

FIELDS = ["name", "title", "city", "country", "author", "email", "phone", "street"]
FIELDS += ["color", "size", "label", "status", "type", "date", "text", "url"]
STREAMED_TOKENS = 32


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    yield schema_for_each_row(params, rounds)
    yield shared_prefill(params, rounds)
    yield streaming(params, rounds)


def schema_for_each_row(params: Any, rounds: int) -> Comparison:
    table = jfsm.stack([jfsm.json_schema(_records(field)) for field in FIELDS], params)
    generate = functools.partial(jfsm.generate, params, prompt=["Some records, as JSON:"] * len(FIELDS))
    sides = {
        "free": _step_timer(functools.partial(generate, None)),
        "16 schemas, budget and stop": _step_timer(
            functools.partial(generate, table, close_in_budget=True, stop_at="###")
        ),
    }
    return compare(f"One step of SmolLM2, batch {len(FIELDS)}", "ms", sides, 3 * rounds)


def shared_prefill(params: Any, rounds: int) -> Comparison:
    prompt = np.resize(params.tokenizer(subjects.PROMPT)["input_ids"], 512)
    generate = functools.partial(
        jfsm.generate, params, jfsm.regex(subjects.WORDS), key=jax.random.key(0), max_tokens=16
    )
    sides = {
        "eight copies": timer(lambda: generate(np.tile(prompt, (8, 1)))),
        "num_samples=8": timer(lambda: generate(prompt, num_samples=8)),
    }
    return compare("SmolLM2, eight 16-token samples of a 512-token prompt", "ms", sides, rounds)


def streaming(params: Any, rounds: int) -> Comparison:
    arguments = params, jfsm.regex(subjects.WORDS), subjects.PROMPT

    def whole() -> str:
        return jfsm.generate(*arguments, max_tokens=STREAMED_TOKENS).text

    def in_pieces() -> str:
        return "".join(jfsm.stream(*arguments, max_tokens=STREAMED_TOKENS))

    sides = {
        "generate": lambda: STREAMED_TOKENS / seconds(whole),
        "stream": lambda: STREAMED_TOKENS / seconds(in_pieces),
    }
    return compare("SmolLM2, batch 1, from the prompt to the last text", "tokens/s", sides, 3 * rounds)


def _records(field: str) -> dict[str, Any]:
    fields = {field: {"type": "string", "maxLength": 40}, "count": {"type": "integer"}}
    record = {"type": "object", "properties": fields, "required": [field]}
    return {"type": "array", "items": record, "minItems": 1}


def _step_timer(generate: Callable[..., jfsm.Generation]) -> Timer:
    """A long call less a short one. The short one needs room for a match, so it cannot be of one token."""

    def call(max_tokens: int) -> tuple[float, int]:
        start = time.perf_counter()
        steps = int(np.max(jax.device_get(generate(max_tokens=max_tokens).lengths)))
        return time.perf_counter() - start, steps

    def step() -> float:
        elapsed, steps = np.subtract(call(20), call(8))
        return 1e3 * elapsed / steps

    return step
