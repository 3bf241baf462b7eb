"""Custom tools, whose input is free text or follows a grammar, and `allowed_tools`."""

import json

import jax
import numpy as np
import pytest

import jfsm
from jfsm.tools import Conversation
from scripts import template_coverage as coverage
from tests.decode import toys
from tests.tools.templates import TEMPLATES
from tests.tools.test_calls import NOW, PING, now, ping, recited, vocabulary_with

NESTED = 'start: item\nitem: "(" item* ")" | /["\\\\\\n]/'
WRITERS = {
    "hermes": lambda text: (
        f'<tool_call>\n{{"name": "run", "arguments": {{"input": {json.dumps(text)}}}}}\n</tool_call>'
    ),
    "pythonic": lambda text: f"[run(input={text!r})]",
    "qwen3-coder": lambda text: (
        f"<tool_call>\n<function=run>\n<parameter=input>\n{text}\n</parameter>\n</function>\n</tool_call>"
    ),
    "gemma4": lambda text: f'<|tool_call>call:run{{input:<|"|>{text}<|"|>}}<tool_call|>',
}


def custom(syntax=None, definition=None):
    grammar = {"format": {"type": "grammar", "syntax": syntax, "definition": definition}} if syntax else {}
    return {"type": "custom", "name": "run", "description": "Runs it.", **grammar}


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize(
    ("tool", "good", "bad"),
    [
        (custom(), 'say "a\\b"\n', None),
        (custom("regex", "(?x)[a-z]+/ # A name.\n \\d{2}"), "ab/12", "ab/1"),
        (custom("lark", 'start: ("+" /(.*)/ LF)+\nLF: /\\n/'), '+a "b"\n+\n', "+a\n-b\n"),
        (custom("lark", NESTED), '(("\\)\n())', '(("\\)\n()'),
        ({"type": "custom", "custom": {"name": "run", "format": jfsm.regex("a+")}}, "aa", "ab"),
    ],
    ids=["text", "regex", "lines", "nested", "constraint"],
)
def test_the_input_is_held_to_its_format_and_comes_back_whole(format, tool, good, bad):
    calls, write = jfsm.tool_calls([ping, tool], format, thinking=False), WRITERS[format]
    (call,) = recited(write(good), calls).parse(calls)["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "run", "input": good})
    assert bad is None or not calls.accepts(write(bad))


def is_nested(text):
    depths = np.cumsum([{"(": 1, ")": -1}.get(character, 0) for character in text])
    return set(text) <= set('()"\\\n') and depths[-1] == 0 and (depths[:-1] > 0).all()


@pytest.mark.slow
def test_a_random_model_writes_only_inputs_of_the_grammar_beside_other_calls():
    vocabulary = vocabulary_with("special")
    calls = jfsm.tool_calls([custom("lark", NESTED), ping], "hermes", choice="required", thinking=False)
    favoured = np.array([token in (b"(", b'"') for token in vocabulary.tokens])
    logits = np.random.default_rng(0).normal(size=(1, 200, len(vocabulary))) + favoured
    model = toys.Script(logits.astype(np.float32), vocabulary)
    out = jfsm.generate(
        model, calls, [0], key=jax.random.key(0), num_samples=64, max_tokens=200, close_in_budget=True
    )
    made = [call for message in out.parse(calls) for call in message["tool_calls"]]
    inputs = [call["custom"]["input"] for call in made if call["type"] == "custom"]
    assert all(map(is_nested, inputs))
    assert any("((" in text for text in inputs)
    assert len(inputs) < len(made)


def test_the_model_reads_a_custom_tool_and_its_call_as_a_function_of_one_string():
    tokenizer, vocabulary = coverage.vocabulary_for(TEMPLATES["JSON between tags"], "special")
    calls = jfsm.tool_calls([custom("regex", "a+b")], vocabulary)
    call = {"type": "custom", "custom": {"name": "run", "input": "ab"}}
    chat = [coverage.QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
    declared, _, turn = tokenizer.decode(Conversation(vocabulary, chat, {}, calls).encode()).partition("Go.")
    assert "a+b" in declared
    assert '{"name": "run", "arguments": {"input": "ab"}}' in turn


@pytest.mark.parametrize(
    ("tool", "message"),
    [
        (custom("ebnf", "a"), 'a `syntax` of "lark" or "regex"'),
        (custom("lark", "start: <tool_call>"), "holds a special token"),
        (custom("lark", "start: missing"), "Tool 0: .*missing"),
        ({"type": "custom", "name": "run", "format": "text"}, "`format` must have the type"),
    ],
)
def test_a_format_that_cannot_be_enforced_is_refused(tool, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.tool_calls([tool], "hermes")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_calls_but_not_the_declarations(mode):
    flat = {"mode": mode, "tools": [{"type": "function", "name": "now"}]}
    nested = {"allowed_tools": {"mode": mode, "tools": [{"type": "function", "function": {"name": "now"}}]}}
    for fields in flat, nested:
        calls = jfsm.tool_calls([ping, now], "hermes", choice={"type": "allowed_tools", **fields})
        assert list(map(calls.accepts, [NOW, PING, "Hi."])) == [True, False, mode == "auto"]
        assert len(calls.tools) == 2
    with pytest.raises(jfsm.Error, match="not 'now'"):
        jfsm.tool_calls([ping], "hermes", choice={"type": "allowed_tools", **flat})
