"""From a JSON Schema to tables on the device, on 131,072 tokens, with default options and no table cached."""

import contextlib
import functools
import json
from collections.abc import Iterator
from typing import Any

import outlines_core

import jfsm
from bench import peers, subjects
from bench.timing import Comparison, compare, compilations, timer

OUTLINES_SAMPLE = 15  # it takes about a second a schema


def compile_afresh(schema: Any, pieces: bool = False, **options: Any) -> jfsm.TokenFSM:
    peers.clear_caches(pieces)
    return jfsm.compile(jfsm.json_schema(schema, **options), subjects.tekken())


def record(types: list[Any], required: int) -> dict[str, Any]:
    keys = [f"field_{index}" for index in range(len(types))]
    return {"type": "object", "properties": dict(zip(keys, types, strict=True)), "required": keys[:required]}


def run(rounds: int, cases: dict[str, Any]) -> Iterator[Comparison]:
    calls = [schema for name, schema in cases.items() if name.startswith(("Glaive", "BFCL"))]
    yield from function_calls(calls)
    yield loop_compilations(calls[:50])

    text, count = {"type": "string"}, {"type": "integer"}
    ten = {
        "without": record([text] * 10, 10),
        "with maxLength 200": record([text | {"maxLength": 200}] * 10, 10),
    }
    megabytes = " and ".join(f"{compile_afresh(schema).nbytes / 1e6:.1f}" for schema in ten.values())
    sides = {name: timer(functools.partial(compile_afresh, schema)) for name, schema in ten.items()}
    yield compare(f"Ten strings, in tables of {megabytes} MB", "ms", sides, 4 * rounds)

    wide, orders = record([text, count] * 32, 32), ("declared", "required", "any")
    sides = {order: timer(functools.partial(compile_afresh, wide, key_order=order)) for order in orders}
    yield compare("64 keys, of which half are required", "ms", sides, 4 * rounds)

    sizes = 20, 200, 2000
    sides = {
        str(size): timer(functools.partial(compile_afresh, record([text, count] * (size // 2), 0)))
        for size in sizes
    }
    yield compare("Optional properties", "ms", sides, rounds)

    first = timer(functools.partial(compile_afresh, calls[0], pieces=True))
    yield compare("The first function call for a vocabulary", "ms", {"jfsm": first}, rounds)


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


def loop_compilations(schemas: list[Any]) -> Comparison:
    tiny = {**subjects.TINY, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    params = subjects.random_params(tiny, subjects.tekken())
    used = 0
    with compilations() as compiled:
        for schema in schemas:
            with contextlib.suppress(jfsm.Error):
                jfsm.generate(params, jfsm.json_schema(schema), [1], max_tokens=2)
                used += 1
    count = sum(name == "jit(_run)" for name, _ in compiled)
    return Comparison(f"XLA compilations of the loop for {used} function calls", "in all", {"jfsm": [count]})
