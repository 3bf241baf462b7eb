"""The `jfsm` command on a file of prompts, beside a script that gives the same work to `generate_batches`."""

import contextlib
import io
import json
import pathlib
import random
import tempfile
from collections.abc import Iterator
from typing import Any

import jfsm
from bench import subjects
from bench.timing import Comparison, compare, timer
from jfsm import cli
from jfsm.tokens import compiler

LINES, SCHEMAS = 1000, 200
_KEYS = ["age", "size", "rank", "floor", "year", "count", "price", "room", "seats", "level", "score", "day"]


def records() -> list[dict[str, Any]]:
    rng = random.Random(0)
    schemas = []
    for most in range(100, 100 + SCHEMAS):
        number, flag = rng.sample(_KEYS, 2)
        fields = {
            number: {"type": "integer", "minimum": 0, "maximum": most},
            f"has_{flag}": {"type": "boolean"},
        }
        schemas.append({"type": "object", "properties": fields, "required": list(fields)})
    return [
        {
            "prompt": f"Item {n}: its {schema['required'][0]} is {rng.randrange(100)}. JSON:\n",
            "schema": schema,
        }
        for n, schema in enumerate(rng.sample(schemas * (LINES // SCHEMAS), LINES))
    ]


def run(rounds: int) -> Iterator[Comparison]:
    """Each side loads the model, builds every table and writes its answers. XLA has compiled their loops."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = (pathlib.Path(folder, name) for name in ("prompts.jsonl", "answers.jsonl"))
        source.write_text("".join(json.dumps(record) + "\n" for record in records()))

        def script() -> None:
            compiler.cache.clear()
            params, lines = jfsm.load(subjects.SMOLLM), list(map(json.loads, source.read_text().splitlines()))
            texts = [json.dumps(line["schema"]) for line in lines]
            built = {text: jfsm.json_schema(text) for text in set(texts)}
            schemas, prompts = [built[text] for text in texts], [line["prompt"] for line in lines]
            batches = jfsm.generate_batches(params, schemas, prompts, progress=False)
            target.write_text("".join(text + "\n" for batch in batches for text in batch.text))

        def command() -> None:
            compiler.cache.clear()
            target.unlink(missing_ok=True)
            with contextlib.redirect_stderr(io.StringIO()) as messages:
                status = cli.main(["--input", str(source), "--output", str(target)])
            assert status == 0, messages.getvalue()

        sides = {"generate_batches": timer(script, 1), "jfsm --input": timer(command, 1)}
        yield compare(f"{LINES:,} lines with {SCHEMAS} different schemas", "s", sides, rounds=1)
