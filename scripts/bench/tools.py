"""From tools to tables on the device, on 131,072 tokens with no table cached, and what they add to a step."""

import functools
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jfsm
from bench import peers, subjects
from bench.step import loop_timer
from bench.timing import Comparison, compare, timer

# For XGrammar: what begins a call, the style of its arguments, and what ends it.
FORMATS = {
    "hermes": ('<tool_call>\n{"name": "NAME", "arguments": ', "json", "}\n</tool_call>"),
    "qwen3-coder": ("<tool_call>\n<function=NAME>\n", "qwen_xml", "\n</function>\n</tool_call>"),
}


def compile_afresh(tools: list[dict[str, Any]], format: str) -> jfsm.TokenFSM:
    peers.clear_caches()
    return jfsm.compile(jfsm.tool_calls(tools, format), subjects.tekken())


def structural_tag(tools: list[dict[str, Any]], format: str) -> str:
    """Free text with calls."""
    begin, style, end = FORMATS[format]
    tags = [
        {
            "type": "tag",
            "begin": begin.replace("NAME", tool["name"]),
            "content": {"type": "json_schema", "json_schema": tool["parameters"], "style": style},
            "end": end,
        }
        for tool in tools
    ]
    turn = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": tags}
    return json.dumps({"type": "structural_tag", "format": turn})


def has_calls(schema: Any) -> bool:
    """A few of the schemas contradict themselves."""
    return "no text" not in jfsm.json_schema(schema).explain("")


def run(rounds: int, cases: dict[str, Any]) -> Iterator[Comparison]:
    # The ids hold the functions' names, and a hash that keeps them apart.
    calls = {
        name: schema for name, schema in cases.items() if name.startswith("Glaive") and has_calls(schema)
    }
    tools = [
        {"name": name.split("---")[-1].removesuffix(".json"), "parameters": each}
        for name, each in calls.items()
    ]
    xgrammar, tables = peers.xgrammar_compiler(subjects.tekken()), {}
    for count, format in itertools.product((20, 128), FORMATS):
        chosen = tools[:count]
        assert len(chosen) == count
        table, tag = compile_afresh(chosen, format), structural_tag(chosen, format)
        if format == "hermes":
            tables[f"{count} tools"] = table
        sides = {
            "jfsm": timer(functools.partial(compile_afresh, chosen, format)),
            "XGrammar": timer(functools.partial(xgrammar.compile_structural_tag, tag)),
        }
        title = f"{count} tools in {format}, a table of {table.nbytes / 1e6:.0f} MB"
        yield compare(title, "ms", sides, min(rounds, 5), warm=False)

    vocabulary = subjects.tekken()
    params = subjects.random_params({**subjects.SMOLLM_SHAPE, "vocab_size": len(vocabulary)}, vocabulary)
    for batch in 1, 16:
        sides = {
            name: loop_timer(params, fsm, [[1000]] * batch, 3)
            for name, fsm in {"free": None, **tables}.items()
        }
        yield compare(
            f"One step at SmolLM2's shape with 131,072 tokens, batch {batch}", "ms", sides, 6 * rounds
        )
