"""What evals and RL rely on: a constraint for each row, samples that share a prefill, and streaming."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects
from bench.step import loop_timer
from bench.timing import Comparison, compare, seconds, timer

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
    prompts = ["Some records, as JSON:"] * len(FIELDS)
    sides = {
        "free": loop_timer(params, None, prompts, 3),
        "16 schemas, budget and stop": loop_timer(
            params, table, prompts, 3, close_in_budget=True, stop_at="###"
        ),
    }
    return compare(f"One step of SmolLM2, batch {len(FIELDS)}", "ms", sides, 24 * rounds)


def shared_prefill(params: Any, rounds: int) -> Comparison:
    prompt = np.resize(params.tokenizer(subjects.PROMPT)["input_ids"], 512)
    generate = functools.partial(
        jfsm.generate, params, jfsm.regex(subjects.WORDS), key=jax.random.key(0), max_tokens=16
    )
    sides = {
        "eight prompts": timer(lambda: generate([np.roll(prompt, shift) for shift in range(8)])),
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
