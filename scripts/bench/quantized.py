"""What 8-bit weights change in the log-probabilities, beside bfloat16, and what they save in a step."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jfsm
from bench import subjects, tasks
from bench.step import loop_timer
from bench.timing import Comparison, compare

FORMS = {"int8": {"dtype": "float32", "quantize": "int8"}, "bfloat16": {"dtype": "bfloat16"}}


def run(rounds: int) -> Iterator[Comparison]:
    for name in (subjects.SMOLLM, "openai-community/gpt2"):
        exact = jfsm.load(name, dtype="float32")
        prompts = [task.chat[-1]["content"].splitlines()[-1] for task in tasks.TASKS]
        sampled = jfsm.generate(exact, None, prompts, key=jax.random.key(0), max_tokens=64)
        rows = [
            exact.tokenizer(prompt)["input_ids"] + tokens[:length].tolist()
            for prompt, tokens, length in zip(prompts, sampled.tokens, sampled.lengths, strict=True)
        ]
        errors = {form: _errors(exact, jfsm.load(name, **options), rows) for form, options in FORMS.items()}
        for measure, unit in {
            "mean": "nats",
            "p99": "nats",
            "KL": "nats",
            "another likeliest token": "%",
        }.items():
            samples = {form: [each[measure]] for form, each in errors.items()}
            yield Comparison(
                f"{name} beside float32, {sum(map(len, rows)):,} tokens: {measure}", unit, samples
            )

    models = {"float32": subjects.smollm(), "int8": jfsm.load(subjects.SMOLLM, **FORMS["int8"])}
    for batch in (1, 16):
        sides = {form: loop_timer(each, None, [subjects.PROMPT] * batch, 3) for form, each in models.items()}
        yield compare(f"One step of SmolLM2, batch {batch}", "ms", sides, 12 * rounds)


def _errors(exact: Any, other: Any, rows: list[list[int]]) -> dict[str, float]:
    """Of each token's log-probability, and of the whole distribution at its place."""
    width, errors, divergences, changed = max(map(len, rows)), [], [], []
    for row in rows:
        tokens, mask = np.resize(row, (1, width)), np.arange(width)[None] < len(row)
        ours, theirs = (
            np.asarray(jax.nn.log_softmax(model.forward(tokens, mask)))[0, : len(row) - 1]
            for model in (exact, other)
        )
        errors += list(abs(ours - theirs)[np.arange(len(ours)), row[1:]])
        divergences += list((np.exp(ours) * (ours - theirs)).sum(axis=1))
        changed += list(ours.argmax(axis=1) != theirs.argmax(axis=1))
    return {
        "mean": float(np.mean(errors)),
        "p99": float(np.percentile(errors, 99)),
        "KL": float(np.mean(divergences)),
        "another likeliest token": float(100 * np.mean(changed)),
    }
