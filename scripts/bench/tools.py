"""From tools to tables on the device, on 131,072 tokens with no table cached, and what they add to a step."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import jfsm
from bench import peers, subjects
from bench.step import loop_timer
from bench.timing import Comparison, compare, timer


def compile_afresh(tools: list[dict[str, Any]], format: str) -> jfsm.TokenFSM:
    peers.clear_caches()
    return jfsm.compile(jfsm.tool_calls(tools, format), subjects.tekken())


def structural_tag(tools: list[dict[str, Any]]) -> str:
    """Free text with calls in the format "hermes"."""
    tags = [
        {
            "type": "tag",
            "begin": f'<tool_call>\n{{"name": "{tool["name"]}", "arguments": ',
            "content": {"type": "json_schema", "json_schema": tool["parameters"]},
            "end": "}\n</tool_call>",
        }
        for tool in tools
    ]
    format = {"type": "triggered_tags", "triggers": ["<tool_call>"], "tags": tags}
    return json.dumps({"type": "structural_tag", "format": format})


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
    for count in 20, 128:
        chosen = tools[:count]
        assert len(chosen) == count
        tables[f"{count} tools"] = table = compile_afresh(chosen, "hermes")
        sides = {
            "jfsm": timer(functools.partial(compile_afresh, chosen, "hermes")),
            "XGrammar": timer(functools.partial(xgrammar.compile_structural_tag, structural_tag(chosen))),
            "jfsm, with tagged arguments": timer(functools.partial(compile_afresh, chosen, "qwen3-coder")),
        }
        tagged = compile_afresh(chosen, "qwen3-coder")
        sizes = f"{table.nbytes / 1e6:.0f} MB, or {tagged.nbytes / 1e6:.0f} MB tagged"
        yield compare(f"{count} tools, a table of {sizes}", "ms", sides, min(rounds, 3), warm=False)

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
