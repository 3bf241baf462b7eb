"""Refilled rows against fixed batches, where one row in eight is 16 times as long."""

from collections.abc import Iterator

import jax

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, timer

BATCH, ROWS, SHORT = 8, 64, 8


def run(rounds: int) -> Iterator[Comparison]:
    params = subjects.smollm()
    lengths = [16 * SHORT if row % 8 == 3 else SHORT for row in range(ROWS)]
    table = jfsm.stack(
        [jfsm.regex(f"[0-9]{{{length}}}") for length in lengths], params
    )  # A digit is a token.
    prompts = [f"Row {row} holds these digits:\n" for row in range(ROWS)]
    keys = jax.random.split(jax.random.key(0), ROWS)

    def generate(rows: slice, **options: int) -> jfsm.Generation:
        return jfsm.generate(
            params, table[rows], prompts[rows], key=keys[rows], max_tokens=16 * SHORT, **options
        )

    sides = {
        "batch_size": timer(lambda: generate(slice(None), batch_size=BATCH), 1),
        "fixed batches": timer(lambda: [generate(slice(at, at + BATCH)) for at in range(0, ROWS, BATCH)], 1),
    }
    yield compare(f"{ROWS} rows, {BATCH} at a time", "s", sides, min(rounds, 2))
