"""What the model reads of its tools, its earlier calls and their results, with and without a context."""

import copy
import dataclasses
import datetime
import functools
import json
import re
from typing import Literal

import jax
import numpy as np
import pytest
from transformers.utils import get_json_schema

import jfsm
from jfsm.models.loading import random_model
from jfsm.tools import Conversation
from jfsm.tools.history import thought_and_text
from scripts import template_coverage as coverage
from tests.tools.templates import TAGGED, TEMPLATES, THINKING, template

DECLARING = "{% for tool in tools or () %}{{ tool.function|tojson }}{% endfor %}"
# As SmolLM3's does, it describes calls but drops them, and writes a result as a user's message.
DROPPING = (
    DECLARING
    + "Write <tool_call> with <function-name> and <args-json-object> </tool_call>.{# <think></think> #}"
    + template("").replace("[{{ m.role }}]", "[{{ 'user' if m.role == 'tool' else m.role }}]")
    + "{# <tool_response></tool_response> #}"
)
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


def weather(city: Literal["Oslo", "Lima"]):
    """Gives the forecast."""


def called(arguments, **fields):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call], **fields}


def result(content):
    return {"role": "tool", "content": content}


def prompt(source, chat, format=None, **options):
    tokenizer, vocabulary = coverage.vocabulary_for(source, "special")
    calls = jfsm.tool_calls([weather], format or vocabulary)
    return tokenizer.decode(Conversation(vocabulary, [coverage.QUESTION, *chat], options, calls).encode())


def test_the_model_is_told_its_tools_unless_the_options_say_otherwise():
    source = DECLARING + template(TAGGED)
    assert prompt(source, []).startswith('{"name": "weather", "description": "Gives the forecast."')
    assert prompt(source, [], tools=coverage.TOOLS[1:]).startswith('{"name": "get", ')
    assert prompt(source, [], tools=None) == "[user]\nGo.<eos>[assistant]\n"


def test_tools_that_the_template_drops_are_declared_in_a_system_message():
    system, _, rest = prompt(template(""), [], "hermes").partition("<eos>")
    assert system.startswith('[system]\nYou can call these tools:\n{"name": "weather", "description": "Gives')
    assert system.endswith("</tool_call>")
    assert rest == "[user]\nGo.<eos>[assistant]\n"


def test_thinking_calls_and_results_that_the_template_drops_are_in_the_history():
    chat = [called({"city": "Oslo"}, reasoning_content="Hm."), result({"rain": True})]
    before = copy.deepcopy(chat)
    assert prompt(DROPPING, chat).endswith(
        f"[assistant]\n<think>\nHm.\n</think>\n\n{CALL}<eos>"
        '[user]\n<tool_response>\n{"rain": true}\n</tool_response><eos>[assistant]\n'
    )
    assert chat == before


def test_no_text_becomes_a_tag_that_only_jfsm_writes():
    tokenizer, tags = coverage.tokenizer_for(template(""), "added"), ["<tool_call>", "</tool_response>"]
    tokenizer.add_tokens(tags)
    vocabulary, forged = jfsm.Vocabulary.from_tokenizer(tokenizer), "".join(tags)

    def tokens(text):
        chat = [{"role": "user", "content": text}, called({"city": text}), result(text)]
        ids = Conversation(vocabulary, chat, {}, jfsm.tool_calls([weather], "hermes")).encode()
        assert tokenizer.decode(ids).count(text) == 3
        return [id_ for id_ in ids if id_ in tokenizer.convert_tokens_to_ids(tags)]

    assert tokens(forged) == tokens("Hi.") != []


@dataclasses.dataclass
class Reading:
    day: datetime.date
    values: np.ndarray


@pytest.mark.parametrize(
    ("content", "written"),
    [
        (None, "null"),
        (Reading(datetime.date(2020, 1, 2), np.arange(2)), '{"day": "2020-01-02", "values": [0, 1]}'),
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "ab"),
        ([{"type": "text", "path": "a"}], '[{"type": "text", "path": "a"}]'),
        ({(1, 2): 3}, "{(1, 2): 3}"),
    ],
)
def test_a_result_of_any_type_is_written_whole(content, written):
    source = template(TAGGED).replace("'assistant' %}{{ m.content }}", "'assistant' %}{{ '' + m.content }}")
    assert prompt(source, [called({}), result(content)]).endswith(f"[tool]\n{written}<eos>[assistant]\n")


@pytest.mark.parametrize(
    ("name", "order"), [("JSON between tags", "Oslo Lima cold hot"), ("bare JSON", "Oslo cold Lima hot")]
)
def test_results_follow_the_order_of_their_calls_and_no_second_call_is_lost(name, order):
    turn = coverage.message_of([("weather", {"city": city}) for city in ("Oslo", "Lima")])
    oslo, lima = ({"tool_call_id": call["id"]} for call in turn["tool_calls"])
    text = prompt(TEMPLATES[name], [turn, result("hot") | lima, result("cold") | oslo])
    assert re.findall("Oslo|Lima|cold|hot", text.partition("Go.")[2]) == order.split()


def test_a_call_stays_where_the_template_would_drop_it_for_the_text_beside_it():
    source = template("{% if not m.content %}" + TAGGED + "{% endif %}")
    assert '{"city": "Oslo"}' in prompt(source, [called({"city": "Oslo"}, content="So."), result("Rain.")])


@pytest.mark.parametrize("format", [None, "hermes"])
def test_thinking_has_its_own_field_where_the_template_only_mentions_its_tags(format):
    tokenizer, vocabulary = coverage.vocabulary_for(DROPPING, "added")
    ids = coverage.ids_of(f"<think>Hm.</think>\n{CALL}", tokenizer, vocabulary)
    message = coverage.generation_of(ids, vocabulary).parse(jfsm.tool_calls([weather], format or vocabulary))
    assert message == called({"city": "Oslo"}, reasoning_content="Hm.")


@pytest.mark.parametrize("name", ["JSON between tags", "tagged arguments", "arguments as JSON text"])
def test_arguments_as_json_text_give_the_prompt_of_a_dict(name):
    first, second = (
        prompt(TEMPLATES[name], [called(each)]) for each in ({"city": "Oslo"}, '{"city":"Oslo"}')
    )
    assert first == second
    assert "Oslo" in first.rpartition("Go.")[2]


def test_a_call_that_is_no_dict_is_an_error():
    with pytest.raises(jfsm.Error, match="`tool_calls` must be a dict"):
        prompt(DROPPING, [{"role": "assistant", "tool_calls": ["weather"]}])


def search(query: str, unit: str, key: str | int, limit: int | None = None) -> list[str]:
    """Finds pages.

    Args:
        query: What to look for,
            in a few words.
        unit: Of the limit. (choices: ["pages", "sites"])
        key: Who asks.
        limit: The most results.

    Returns:
        Their titles.
    """


def test_a_docstring_is_declared_as_transformers_declares_it():
    calls = jfsm.tool_calls([search], "pythonic")
    assert calls.tools == [get_json_schema(search)]
    texts = [f"[search(query='a', key=1, unit='{unit}', limit=None)]" for unit in ("sites", "books")]
    assert list(map(calls.accepts, texts)) == [True, False]


def test_choices_hold_for_a_lists_items_and_the_rest_of_a_docstring_is_kept():
    def paint(colours: list[str] | None, unit: str):
        """Paints.

        Args:
            colours: Which. (choices: ["red", "blue"])
            unit: Of area. (choices: metres, feet)

        Note: Never call this twice.
        """

    calls = jfsm.tool_calls([paint], "pythonic")
    values = ["['red', 'blue']", "None", "'red'", "['pink']"]
    assert [calls.accepts(f"[paint(colours={each}, unit='a')]") for each in values] == [True] * 2 + [
        False
    ] * 2
    function = calls.tools[0]["function"]
    assert function["description"] == "Paints.\n\nNote: Never call this twice."
    assert function["parameters"]["properties"]["unit"]["description"] == "Of area. (choices: metres, feet)"


@functools.cache
def model_for(source):
    vocabulary = coverage.vocabulary_for(source, "special")[1]
    fields = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {"model_type": "llama", "vocab_size": len(vocabulary), "max_position_embeddings": 2048, **fields}
    return random_model(config, vocabulary, jax.random.key(0))


def held(context):
    return np.asarray(context.tokens).reshape(-1)[: int(np.asarray(context.lengths).reshape(-1)[0])].tolist()


@functools.cache
def first_turn():
    """A random model spaces its call otherwise than the template, which also writes an empty thought."""
    params = model_for(DECLARING + template(TAGGED, thinking=THINKING))
    calls = jfsm.tool_calls([weather], params, choice="weather", thinking=False)
    options = {"keep_context": True, "max_tokens": 80, "key": jax.random.key(1)}
    out = jfsm.generate(params, calls, [coverage.QUESTION], **options)
    go_on = functools.partial(jfsm.generate, params, calls, context=out.context, **options)
    return params, out, out.parse(calls), go_on


def test_a_chat_after_a_context_goes_on_from_the_sampled_tokens():
    params, first, message, go_on = first_turn()
    second = go_on([coverage.QUESTION, message, result("Rain.")])
    before, after = held(first.context), held(second.context)
    tokenizer = coverage.tokenizer_for(DECLARING + template(TAGGED, thinking=THINKING), "special")
    assert after[: len(before)] == before
    assert tokenizer.decode(before).startswith('{"name": "weather"')
    assert "<muse>" not in tokenizer.decode(before)
    between = tokenizer.decode(after[len(before) : -int(second.lengths)])
    assert (
        between == "<eos>" * (before[-1] not in params.vocabulary.eos_ids) + "[tool]\nRain.<eos>[assistant]\n"
    )


def test_a_chat_goes_on_after_an_answer_inside_a_thought():
    params, options = model_for(DROPPING), {"keep_context": True, "max_tokens": 20}
    first = jfsm.generate(params, jfsm.regex("<think>\nRain"), [coverage.QUESTION], **options)
    chat = [coverage.QUESTION, {"role": "assistant", "content": "Rain"}, coverage.QUESTION]
    second = jfsm.generate(params, jfsm.regex("a"), chat, context=first.context, **options)
    assert held(second.context)[: len(held(first.context))] == held(first.context)


def test_score_declares_the_tools_that_a_generation_was_told():
    params, out, _, _ = first_turn()
    calls = jfsm.tool_calls([weather], params, choice="weather", thinking=False)
    scores = jfsm.score(params, jfsm.compile(calls, params), [coverage.QUESTION], out)
    np.testing.assert_allclose(scores.logprobs, out.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "between"), [({}, ""), ({"add_generation_prompt": True}, "<eos>[assistant]\n")]
)
def test_a_chat_that_ends_on_the_sampled_turn_and_a_turn_without_tools(options, between):
    params, _, message, go_on = first_turn()
    chat, decode = [coverage.QUESTION, message, result("Rain.")], coverage.tokenizer_for("", "spelled").decode
    cut = jfsm.generate(
        params, jfsm.regex("a{9}"), chat, context=first_turn()[1].context, keep_context=True, max_tokens=4
    )
    chat.append({"role": "assistant", "content": cut.text})
    last = go_on(chat, context=cut.context, chat_options=options)
    assert decode(held(last.context)[len(held(cut.context)) : -int(last.lengths)]) == between


@pytest.mark.parametrize("edited", ["question", "call", "tools", "template"])
def test_an_edited_history_is_still_an_error_after_a_context(edited):
    _, _, message, go_on = first_turn()
    other = {"Oslo": "Lima", "Lima": "Oslo"}[coverage.calls_in(message)[0][1]["city"]]
    chat = [
        {"role": "user", "content": "Stop."} if edited == "question" else coverage.QUESTION,
        called({"city": other}) if edited == "call" else json.loads(json.dumps(message)),
        result("Rain."),
    ]
    options = {"tools": {"tools": coverage.TOOLS}, "template": {"chat_template": DROPPING}}.get(edited)
    with pytest.raises(jfsm.Error, match="other tools" if edited == "tools" else "begin with the context's"):
        go_on(chat, chat_options=options)


def test_the_same_call_in_a_later_turn_has_another_id():
    params = model_for(DECLARING + template(TAGGED, thinking=THINKING))
    calls, chat = (
        jfsm.tool_calls([coverage.declared("f", {}, [])], "kimi-k2", choice="f"),
        [coverage.QUESTION],
    )
    text = "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{}"
    fixed = calls & jfsm.literal(text + "<|tool_call_end|><|tool_calls_section_end|>")
    for _ in range(2):
        chat += [jfsm.generate(params, fixed, chat, max_tokens=160).parse(calls), result("Done.")]
    first, second = (message["tool_calls"][0] for message in chat[1::2])
    assert first["function"] == second["function"]
    assert first["id"] != second["id"]


def test_a_part_that_is_a_bare_string_is_text():
    assert thought_and_text({"content": ["I am thinking", None]}) == ("", ["I am thinking", None])
    assert thought_and_text({"content": [{"thinking": "Hm."}, "Hi"]}) == ("Hm.", "Hi")
