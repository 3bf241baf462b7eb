"""From tools to tables on the device, on 131,072 tokens with no table cached."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import jfsm
from bench import peers, subjects
from bench.timing import Comparison, compare, timer


def compile_afresh(tools: list[dict[str, Any]]) -> jfsm.TokenFSM:
    peers.clear_caches()
    return jfsm.compile(jfsm.tool_calls(tools, "hermes"), subjects.tekken())


def structural_tag(tools: list[dict[str, Any]]) -> str:
    """Free text with calls in the same format, for XGrammar."""
    tags = [
        {
            "type": "tag",
            "begin": f'<tool_call>\n{{"name": "{tool["name"]}", "arguments": ',
            "content": {"type": "json_schema", "json_schema": tool["parameters"]},
            "end": "}\n</tool_call>",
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
    xgrammar = peers.xgrammar_compiler(subjects.tekken())
    for count in 20, 128:
        chosen = tools[:count]
        assert len(chosen) == count
        sides = {
            "jfsm": timer(functools.partial(compile_afresh, chosen)),
            "XGrammar": timer(functools.partial(xgrammar.compile_structural_tag, structural_tag(chosen))),
        }
        title = f"{count} tools, a table of {compile_afresh(chosen).nbytes / 1e6:.0f} MB"
        yield compare(title, "ms", sides, min(rounds, 5), warm=False)
