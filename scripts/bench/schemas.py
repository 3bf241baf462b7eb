"""From a JSON Schema to tables on the device, on 131,072 tokens, with default options and caches cleared."""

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


def compile_afresh(schema: Any) -> jfsm.TokenFSM:
    peers.clear_caches()
    return jfsm.compile(jfsm.json_schema(schema), subjects.tekken())


def run(rounds: int, cases: dict[str, Any]) -> Iterator[Comparison]:
    calls = [schema for name, schema in cases.items() if name.startswith(("Glaive", "BFCL"))]
    yield from function_calls(calls)
    yield loop_compilations(calls[:50])

    strings = {f"field_{index}": {"type": "string", "maxLength": 200} for index in range(10)}
    schema = {"type": "object", "properties": strings, "required": list(strings)}
    title = f"Ten strings of maxLength 200, a table of {compile_afresh(schema).nbytes / 1e6:.1f} MB"
    yield compare(title, "ms", {"jfsm": timer(functools.partial(compile_afresh, schema))}, rounds, warm=False)

    sides = {}
    for count in (20, 50, 100, 200):
        types = {f"field_{index}": {"type": ("string", "integer")[index % 2]} for index in range(count)}
        sides[str(count)] = timer(functools.partial(compile_afresh, {"type": "object", "properties": types}))
    yield compare("Optional properties", "ms", sides, rounds, warm=False)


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
