"""From a JSON Schema to tables on the device, on 131,072 tokens, with default options and no table cached."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import outlines_core

import jfsm
from bench import peers, subjects
from bench.timing import Comparison, compare, timer

OUTLINES_SAMPLE = 15  # it takes about a second a schema


def compile_afresh(
    schema: Any,
) -> jfsm.TokenFSM:
    peers.clear_caches()
    return jfsm.compile(jfsm.json_schema(schema), subjects.tekken())


def record(types: list[Any], required: int) -> dict[str, Any]:
    keys = [f"field_{index}" for index in range(len(types))]
    return {"type": "object", "properties": dict(zip(keys, types, strict=True)), "required": keys[:required]}


def run(rounds: int, cases: dict[str, Any]) -> Iterator[Comparison]:
    calls = [schema for name, schema in cases.items() if name.startswith(("Glaive", "BFCL"))]
    yield from function_calls(calls)

    text, count = {"type": "string"}, {"type": "integer"}
    sizes = 20, 200, 2000
    sides = {
        str(size): timer(functools.partial(compile_afresh, record([text, count] * (size // 2), 0)))
        for size in sizes
    }
    yield compare("Optional properties", "ms", sides, rounds)


def function_calls(schemas: list[Any]) -> Iterator[Comparison]:
    vocabulary = subjects.tekken()
    outlines = peers.outlines_vocabulary(vocabulary)
    quick = {
        "jfsm": compile_afresh,
        "XGrammar": peers.xgrammar_compiler(vocabulary).compile_json_schema,
        "llguidance, to its first mask": functools.partial(peers.llguidance_first_mask, vocabulary),
    }
    slow = {
        "jfsm": compile_afresh,
        "outlines-core": lambda text: outlines_core.Index(
            outlines_core.json_schema.build_regex_from_schema(text), outlines
        ),
    }
    for compilers, chosen in (quick, schemas), (slow, schemas[:: max(len(schemas) // OUTLINES_SAMPLE, 1)]):
        for compiler in compilers.values():
            compiler('{"type": "boolean"}')
        rows = []
        for text in map(json.dumps, chosen):
            with contextlib.suppress(ValueError, RuntimeError):  # one of them refuses this schema
                rows.append([timer(functools.partial(each, text))() for each in compilers.values()])
        samples = {name: [row[column] for row in rows] for column, name in enumerate(compilers)}
        yield Comparison(f"Function calls: the {len(rows)} of {len(chosen)} that all compile", "ms", samples)
