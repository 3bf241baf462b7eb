"""`tool_calls` with formats by name: its options, its errors, and what models write under it."""

import dataclasses
import functools
import json
import pickle
from typing import Annotated, Literal

import jax
import jsonschema
import numpy as np
import pydantic
import pytest

import jfsm
from jfsm.tools.formats import FORMATS
from jfsm.tools.tags import tags_of
from scripts.template_coverage import calls_in, declared
from tests.decode import toys

TAGS = sorted({tag for format in FORMATS.values() for tag in tags_of(format)})
CROSSING = ['>\n{"', '>\n["', "</tool", "<<", "</parameter", '":', "True", "null", "', '"]


@functools.cache
def tokenizer_with(tags):
    """They are "special" tokens, "added" ones, or "spelled" in other tokens.

    The first and the last make equal vocabularies, whose special tokens have different names.
    """
    tokenizer = toys.byte_tokenizer(*CROSSING)
    if tags == "spelled":
        tokenizer.add_special_tokens([f"<unused{index}>" for index in range(len(TAGS))])
    else:
        (tokenizer.add_special_tokens if tags == "special" else tokenizer.add_tokens)(TAGS)
    return tokenizer


def vocabulary_with(tags):
    return jfsm.Vocabulary.from_tokenizer(tokenizer_with(tags), eos_ids=256)


def recited(text, calls, tags="special", **options):
    """What a model that wants to write `text`, or those pieces, does write."""
    pieces = [text] if isinstance(text, str) else text
    ids = [id_ for piece in pieces for id_ in tokenizer_with(tags).encode(piece).ids]
    model = toys.reciting(vocabulary_with(tags), ids + [256] * (199 - len(ids)))
    return jfsm.generate(model, calls, [0], **{"max_tokens": 200} | options)


def ping(host: str, count: int = 1):
    """Pings a host."""


def now(): ...


PING = '<tool_call>\n{"name": "ping", "arguments": {"host": "a"}}\n</tool_call>'
NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Item"}, "of": {"enum": ["a'b", 2, None]}}}
TOOLS = [
    declared(
        "plan",
        {
            "title": {"type": "string", "minLength": 2, "maxLength": 6},
            "days": {"type": "integer", "minimum": 3, "maximum": 40},
            "price": {"type": "number", "exclusiveMinimum": 0},
            "note": {"type": ["string", "null", "boolean"]},
            "tags": {
                "type": "array",
                "items": {"type": "string", "pattern": "^[a'\"\\\\\n]+$"},
                "maxItems": 2,
            },
            "first": {"$ref": "#/$defs/Item"},
        },
        ["title", "days"],
        additionalProperties=False,
        **{"$defs": {"Item": NODE}},
    ),
    declared(
        "other",
        {"x": {"$ref": "#/$defs/Item"}, "any": {}},
        ["x"],
        **{"$defs": {"Item": {"type": "boolean"}}},
    ),
    declared("pairs", {}, [], additionalProperties={"type": "integer"}),
    # What one argument means depends on the other.
    declared(
        "either",
        {},
        [],
        anyOf=[
            {"properties": {"a": {"const": a}, "b": {"const": b}}, "required": ["a", "b"]}
            for a, b in [(1, "x"), ("1", "y")]
        ],
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "tags"),
    [
        (format, "special")
        for format in ("hermes", "llama3", "mistral", "gemma4", "gpt-oss", "pythonic", "glm")
    ]
    + [("qwen3-coder", "added"), ("qwen3-coder", "spelled"), ("gemma4", "spelled")],
)
@pytest.mark.usefixtures("optimised")
def test_hundreds_of_samples_of_a_random_model_parse_and_are_valid(format, tags):
    vocabulary = vocabulary_with(tags)
    favoured = np.array([not token or token[0] in b"\"'\\\n,:<>[]{}()=e0t" for token in vocabulary.tokens])
    logits = np.random.default_rng(0).normal(size=(1, 120, len(vocabulary))) + 3 * favoured
    options = {"choice": "required", "max_free_depth": 1, "max_depth": 2}
    calls = jfsm.tool_calls(TOOLS, format, thinking=False, **options)
    model = toys.Script(logits.astype(np.float32), vocabulary)
    samples = 1000 if tags == "spelled" else 256  # Spelled tags leave few rows the room for a long call.
    out = jfsm.generate(
        model, calls, [0], key=jax.random.key(0), num_samples=samples, max_tokens=120, close_in_budget=True
    )
    validators = {
        tool["function"]["name"]: jsonschema.Draft202012Validator(tool["function"]["parameters"])
        for tool in TOOLS
    }
    found = [calls_in(message) for message in out.parse(calls)]
    assert all(found)
    for name, arguments in (call for turn in found for call in turn):
        validators[name].validate(arguments)
    assert {name for turn in found for name, _ in turn} == validators.keys()


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({}, {"", "Hi.", PING, NOW, f"Hi.\n{PING}", f"{PING}\n{NOW}", f"{PING}\n{PING}"}),
        ({"max_calls": 1}, {"", "Hi.", PING, NOW, f"Hi.\n{PING}"}),
        ({"text_with_calls": False, "max_calls": 1}, {"", "Hi.", PING, NOW}),
        ({"choice": "required"}, {PING, NOW, f"{PING}\n{NOW}", f"{PING}\n{PING}"}),
        ({"choice": "none"}, {"", "Hi."}),
        ({"choice": "ping"}, {PING}),
        ({"choice": {"type": "function", "function": {"name": "ping"}}}, {PING}),
        (
            {"choice": "ping", "max_calls": 2, "text_with_calls": True},
            {PING, f"Hi.\n{PING}", f"{PING}\n{PING}"},
        ),
    ],
)
def test_choices(options, allowed):
    texts = [
        "",
        "Hi.",
        PING,
        NOW,
        f"Hi.\n{PING}",
        f"{PING}\n{NOW}",
        f"{PING}\n{PING}",
        f"{PING} Bye.",
        "<tool_call>",
    ]
    assert set(filter(jfsm.tool_calls([ping, now], "hermes", **options).accepts, texts)) == allowed


def test_no_tools_leave_only_text():
    assert jfsm.tool_calls([], "hermes") == jfsm.tool_calls([ping], "hermes", choice="none")


def test_a_token_may_hold_the_end_of_the_tag_and_the_start_of_the_call():
    tokenizer, calls = tokenizer_with("spelled"), jfsm.tool_calls([ping], "hermes")
    table = jfsm.compile(calls, vocabulary_with("spelled"))
    state = table.init(1)
    for id_ in tokenizer.encode("So <tool_call").ids:
        state = table.advance(state, [id_])
    assert [bool(table.allowed(state)[0, tokenizer.token_to_id(token)]) for token in CROSSING[:2]] == [
        True,
        False,
    ]


@pytest.mark.parametrize("tags", ["special", "added", "spelled"])
@pytest.mark.parametrize("miss", ["</tool", "<", "<tool_cal"])
def test_the_tag_is_seen_after_a_near_miss(miss, tags):
    calls = jfsm.tool_calls([ping], "hermes")
    message = recited([miss, PING], calls, tags).parse(calls)
    assert (message["content"], calls_in(message)) == (miss, [("ping", {"host": "a"})])
    assert "pong" not in recited([miss, PING.replace("ping", "pong")], calls, tags).text


def test_max_calls_ends_a_model_that_repeats_its_call():
    calls = jfsm.tool_calls([now], "hermes", choice="required", max_calls=2)
    out = recited("\n".join([NOW] * 4), calls)
    assert (out.finish_reason, len(out.parse(calls)["tool_calls"])) == (jfsm.Finish.END, 2)


@pytest.mark.parametrize("tags", ["special", "added", "spelled"])
@pytest.mark.parametrize("pieces", [["<tool_call>"], list("<tool_call>"), ["<<", "tool_call", '>\n{"']])
def test_none_allows_no_opening_tag_however_it_is_spelled(pieces, tags):
    out = recited(pieces, jfsm.tool_calls([ping], "hermes", choice="none"), tags)
    assert "<tool_call>" not in tokenizer_with(tags).decode(out.tokens.tolist(), skip_special_tokens=False)


@pytest.mark.parametrize("tags", ["special", "added", "spelled"])
@pytest.mark.parametrize("thought", ["", "Hm."])
def test_think_until_may_do_the_thinking(thought, tags):
    calls = jfsm.tool_calls([now], "qwen3", choice="required", thinking=False)
    message = recited(f"<think>{thought}</think>\n\n{NOW}", calls, tags, think_until="</think>").parse(calls)
    assert (message.get("reasoning_content", ""), calls_in(message)) == (thought, [("now", {})])


@pytest.mark.parametrize("tags", ["special", "added", "spelled"])
def test_a_model_may_answer_and_end_inside_its_thought(tags):
    calls = jfsm.tool_calls([now], "qwen3")
    out = recited("<think>\nIt rains.", calls, tags)
    assert out.finish_reason == jfsm.Finish.END
    assert out.parse(calls) == {"role": "assistant", "content": "It rains."}


@pytest.mark.parametrize("cut", [{"stop_at": "!"}, {"max_tokens": 6, "close_in_budget": True}])
def test_a_thought_that_is_cut_short_is_no_answer(cut):
    calls = jfsm.tool_calls([now], "qwen3")
    message = recited("<think>Well! It rains.", calls, **cut).parse(calls)
    assert message == {"role": "assistant", "reasoning_content": "Well!", "content": ""}


def test_a_thought_must_be_closed_before_a_required_call_and_in_harmony():
    assert not jfsm.tool_calls([now], "qwen3", choice="required").accepts("<think>Hm.")
    assert not jfsm.tool_calls([now], "gpt-oss").accepts("<|channel|>analysis<|message|>Hm.")


def test_harmony_may_name_the_recipient_after_the_channel():
    calls = jfsm.tool_calls([now], "gpt-oss")
    text = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.now "
    message = recited(text + "<|constrain|>json<|message|>{}<|call|>", calls).parse(calls)
    assert (message["thinking"], calls_in(message)) == ("Hm.", [("now", {})])


def test_a_row_that_is_cut_off_in_a_call_does_not_parse():
    calls, endless = jfsm.tool_calls([ping], "hermes"), PING[:-17] + "a" * 200
    ids = tokenizer_with("special").encode(endless).ids[:200]
    out = jfsm.generate(
        toys.reciting(vocabulary_with("special"), ids[:199] + ids[-1:]), calls, [0], max_tokens=150
    )
    assert out.parse(calls, errors="none") is None
    with pytest.raises(jfsm.Error, match="cut off"):
        out.parse(calls)


class Order(pydantic.BaseModel):
    """Orders a drink."""

    drink: Literal["tea", "milk"]
    cups: int = pydantic.Field(1, ge=1, le=3)


@dataclasses.dataclass
class Point:
    x: int


def move(
    to: Point, speed: Annotated[int, pydantic.Field(le=5)] = 1, tries: int = pydantic.Field(ge=1), **rest
): ...


def test_tools_are_declarations_types_or_functions():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    others = [
        {"name": "a", "input_schema": schema},
        {"toolSpec": {"name": "b", "inputSchema": {"json": schema}}},
    ]
    calls = jfsm.tool_calls([Order, Point, move, ping, *others, {"name": "c"}], "pythonic", choice="required")
    good = ["Order(drink='tea', cups=3)", "Point(x=1)", "move(to={'x': 1}, tries=1)", "a(n=1), b(n=2), c()"]
    bad = ["Order(drink='tea', cups=4)", "move(to={'x': 1})", "move(to={'x': 1}, speed=6, tries=1)", "c(n=1)"]
    assert [calls.accepts(f"[{text}]") for text in good + bad] == [True] * 4 + [False] * 4
    functions = {tool["function"]["name"]: tool["function"] for tool in json.loads(json.dumps(calls.tools))}
    assert [functions[name]["description"] for name in ("Order", "ping")] == [
        "Orders a drink.",
        "Pings a host.",
    ]
    assert functions["ping"]["parameters"]["required"] == ["host"]
    assert jfsm.tool_calls(calls.tools, "pythonic", choice="required") == calls


def test_declarations_show_what_templates_read():
    def go(to: Point, way: Literal["up", "down"]) -> "Unknown": ...

    typed, bare = jfsm.tool_calls([go, {"type": "function", "function": {"name": "f"}}], "hermes").tools
    to, way = typed["function"]["parameters"]["properties"].values()
    assert (to["properties"], way) == ({"x": {"type": "integer"}}, {"type": "string", "enum": ["up", "down"]})
    assert bare["function"].keys() == {"name", "description", "parameters"}


def test_a_key_may_hold_what_only_another_format_reserves():
    calls = jfsm.tool_calls([declared("f", {"size (cm)": {"const": 1}}, ["size (cm)"])], "glm")
    assert calls.accepts("<tool_call>f\n<arg_key>size (cm)</arg_key>\n<arg_value>1</arg_value>\n</tool_call>")


def test_a_constraint_pickles_and_combines():
    calls = jfsm.tool_calls([ping], "hermes", choice="required")
    assert calls_in(recited(PING, calls).parse(pickle.loads(pickle.dumps(calls)))) == [
        ("ping", {"host": "a"})
    ]
    assert (jfsm.literal("Call: ") + calls).accepts("Call: " + PING)


def test_a_warning_names_its_tool():
    with pytest.warns(UserWarning, match="Tool 'f': Some of the schema is misspelt"):
        jfsm.tool_calls([declared("f", {"a": {"type": "integer", "maximun": 3}}, [])], "hermes")


def untyped(a): ...


@pytest.mark.parametrize(
    ("tools", "options", "message"),
    [
        ([ping, {"name": "ping"}], {}, "Two tools have the name 'ping'"),
        ([], {"choice": "required"}, "list of tools is empty"),
        ([ping], {"choice": "pong"}, r"not 'pong'. The tools are \['ping'\]"),
        ([ping], {"choice": None}, "`choice` must be"),
        ([ping], {"max_calls": 0}, "`max_calls` must be"),
        ([ping], {"thinking": "no"}, "`thinking` must be"),
        ([ping], {"key_order": "sorted"}, "key_order must be"),
        ([ping], {"format": "qwen"}, "No format is named 'qwen'.*qwen3"),
        ([ping], {"format": None}, "`format`: Expected"),
        ([ping], {"chat_options": ["a"]}, "must be a dict"),
        (ping, {}, "must be a list"),
        ([ping, {"type": "object"}], {}, "Tool 1: A declaration needs a `name`"),
        ([untyped], {}, "`a` of untyped needs a type annotation"),
        ([lambda: 1], {}, "has a name"),
        ([{"name": 'a"b'}], {}, "Its name holds '\"'"),
        ([{"name": "f", "parameters": {"type": "string"}}], {}, "Tool 'f': Arguments are an object"),
        ([{"name": "f", "parameters": {"type": "thing"}}], {}, "Tool 'f': "),
        ([declared("f", {"a=b": {}}, [])], {"format": "pythonic"}, "Tool 'f': A key holds '='"),
        ([declared("f", {"a": {"const": "</arg_value>"}}, ["a"])], {"format": "glm"}, "closes a value"),
    ],
)
def test_bad_input(tools, options, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.tool_calls(tools, **{"format": "hermes", **options})


def calls_of(parameter, format, **options):
    schema = {"type": "object", "properties": {"a": parameter, "b": {"type": "integer"}}, "required": ["a"]}
    return jfsm.tool_calls(
        [{"name": "f", "parameters": schema}], format, choice="f", thinking=False, **options
    )


def test_distinct_items_take_either_quote_in_a_python_call():
    calls = calls_of({"type": "array", "items": {"type": "string"}, "uniqueItems": True}, "pythonic")
    texts = ["[f(b=1, a=['x', 'y'])]", '[f(a=["x", "y"])]', "[f(a=['x', 'x'])]", "[f(a=['x', \"x\"])]"]
    assert list(map(calls.accepts, texts)) == [True, True, False, False]


def test_bounds_and_depth_hold_for_values_without_quotes():
    def call(value):
        return f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"

    long = calls_of({"type": ["string", "integer"], "maxLength": 5000}, "qwen3-coder")
    values = ["x" * 4998 + "\n<", "12", "x" * 4999 + "\n<"]
    assert [long.accepts(call(value)) for value in values] == [True, True, False]
    assert calls_of({"type": "array"}, "qwen3-coder").accepts(call("[" * 40 + "]" * 40))
    either = {"type": ["string", "array"], "maxLength": 5000}
    with pytest.raises(jfsm.LimitError, match=r"Tool 'f'.*max_length=512"):
        calls_of(either, "qwen3-coder")
    with pytest.warns(UserWarning, match="cannot begin with"):
        short = calls_of(either, "qwen3-coder", max_length=3)
    assert [short.accepts(call(value)) for value in ("abc", "[1, 2]", "abcd")] == [True, True, False]


def test_a_value_without_quotes_is_the_one_that_the_template_would_write_so():
    calls = calls_of({"type": ["string", "number"]}, "qwen3-coder")
    for text, value in ("5", 5), ("1.5", 1.5), ("1.50", "1.50"), ("05", "05"):
        call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
        assert calls_in(recited(call, calls).parse(calls)) == [("f", {"a": value})]
