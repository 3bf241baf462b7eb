"""Formats that are read from templates, with each template as the oracle."""

import functools
import json
import random

import pytest

import jfsm
from scripts import template_coverage as coverage
from tests.tools.templates import JSON, TAGGED, TEMPLATES, THINKING, each, members, template

pytestmark = pytest.mark.usefixtures("optimised")  # `.dense()` runs one program thousands of times.
KINDS = [pytest.param(kind, marks=[pytest.mark.slow] * (kind != "special")) for kind in coverage.KINDS]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_allowed_and_parses_back_and_wrong_calls_are_masked(name, kind):
    assert not list(coverage.faults(TEMPLATES[name], kind))


PIECES = ['"', "'", "\n", "\\", " ", "a", "é", "1", ",", ")", "}", "<", "true", "None", "[1]", "\t"]
PIECES += ["</use>", "</arg>", "</v>", "<q>", "<use>", "[CALL]", "\n</arg>\n"]
STRING = {"type": "string"}
AWKWARD = [coverage.declared("f", {"a": STRING, "b": {"type": "array", "items": STRING}}, ["a", "b"])]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_awkward_values_come_back_whole_or_are_masked(name, kind):
    tokenizer, vocabulary = coverage.vocabulary_for(TEMPLATES[name], kind)
    calls, rng, whole = jfsm.tool_calls(AWKWARD, vocabulary, choice="required"), random.Random(0), 0
    table = jfsm.compile(calls, vocabulary).dense()
    for _ in range(60):
        first, second = ("".join(rng.choices(PIECES, k=rng.randrange(4))) for _ in range(2))
        wanted = [("f", {"a": first, "b": [second]})]
        text = coverage.written(tokenizer, coverage.message_of(wanted), AWKWARD)
        if coverage.is_allowed(table, ids := coverage.ids_of(text, tokenizer, vocabulary)):
            assert coverage.calls_in(coverage.generation_of(ids, vocabulary).parse(calls)) == wanted
            whole += 1
        else:
            assert any(mark in first + second for mark in ("</", "<q>", "<use>", "[CALL]", "'", '"'))
    assert whole >= 25


@functools.cache
def subject(name, kind="special", **options):
    tokenizer, vocabulary = coverage.vocabulary_for(TEMPLATES[name], kind)
    calls = jfsm.tool_calls(coverage.TOOLS, vocabulary, **options)

    def parse(text):
        return coverage.generation_of(coverage.ids_of(text, tokenizer, vocabulary), vocabulary).parse(calls)

    return tokenizer, calls, parse


GET = '<use>\n{"name": "get", "arguments": {}}\n</use>'


def test_a_message_has_its_thinking_its_text_and_its_calls():
    _, _, parse = subject("JSON between tags")
    assert parse(f"<muse>\nHm.\n</muse>\n\nSo:\n{GET}") == {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "So:",
        "tool_calls": [{"type": "function", "function": {"name": "get", "arguments": {}}}],
    }
    assert parse("No.") == {"role": "assistant", "content": "No."}
    with pytest.raises(jfsm.Error, match=r"does not parse: Rejected at index 12.*expected 'get'"):
        parse(GET.replace("get", "set"))


@pytest.mark.parametrize("kind", ["special", "added"])
def test_a_tag_is_its_token_and_never_its_spelling(kind):
    tokenizer, calls, _ = subject("JSON between tags", kind, choice="required", thinking=False)
    table = jfsm.compile(calls, tokenizer)
    first = table.allowed(table.init(1))[0].nonzero()[0].tolist()
    assert {tokenizer.decode(id_) for id_ in first} == {"\n", "<use>"}


def test_the_thinking_follows_the_prompt_that_the_options_give():
    closing = "{% if enable_thinking is false %}<muse>\n\n</muse>\n\n{% endif %}"
    tokenizer = coverage.tokenizer_for(template(TAGGED, thinking=THINKING, prompt=closing), "added")
    thought = f"<muse>\nHm.\n</muse>\n\n{GET}"
    calls = functools.partial(jfsm.tool_calls, coverage.TOOLS, choice="required")
    assert calls(tokenizer).accepts(thought)
    for without in (
        calls(tokenizer, chat_options={"enable_thinking": False}),
        calls(tokenizer, thinking=False),
    ):
        assert (without.accepts(thought), without.accepts(GET)) == (False, True)
    opened = subject("a prompt that opens the thinking")[1]
    assert (opened.accepts(GET), opened.accepts(f"Hm.\n</muse>\n\n{GET}")) == (False, True)


def test_ids_are_those_that_the_model_wrote_or_are_made_up_where_results_need_them():
    _, _, parse = subject("a list with ids")
    assert (
        parse('[CALLS][{"name": "get", "arguments": {}, "id": "abcDEF123"}]')["tool_calls"][0]["id"]
        == "abcDEF123"
    )
    needy = TEMPLATES["JSON between tags"] + "{% for m in messages if m.role == 'tool' %}"
    needy += "{{ (messages[1].tool_calls|selectattr('id', 'eq', m.tool_call_id)|first).function.name }}"
    needy += "{% endfor %}"
    tokenizer, vocabulary = coverage.vocabulary_for(needy, "special")
    out = coverage.generation_of(coverage.ids_of(f"{GET}\n{GET}", tokenizer, vocabulary), vocabulary)
    first, second = (
        call["id"] for call in out.parse(jfsm.tool_calls(coverage.TOOLS, tokenizer))["tool_calls"]
    )
    assert first != second


def test_a_turn_may_end_in_the_templates_own_tag_where_that_is_no_end_of_text():
    tokenizer, calls, _ = subject("channels")
    own = jfsm.tool_calls(coverage.TOOLS, tokenizer)  # It knows only `<eos>`.
    answer = [jfsm.special("<|to|>"), "user", jfsm.special("<|body|>"), "Hi.", jfsm.special("<|return|>")]
    assert (own.accepts(answer), calls.accepts(answer)) == (True, False)


def test_a_special_token_that_does_not_look_like_a_tag_is_still_one():
    tokenizer = coverage.tokenizer_for(template(each("✿DO✿{{ name }}✿WITH✿" + JSON)), "special")
    tokenizer.add_tokens(["✿DO✿", "✿WITH✿"], special_tokens=True)
    calls = jfsm.tool_calls(coverage.TOOLS, tokenizer, choice="required")
    assert calls.accepts([jfsm.special("✿DO✿"), "get", jfsm.special("✿WITH✿"), "{}"])
    assert not calls.accepts(["✿DO✿", "get✿WITH✿{}"])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (None, "there is none"),
        (template(""), "does not write a message's `tool_calls`"),
        (template(each("<use>{{ name + 1 }}")), "fails on a probe with TypeError"),
        (template(each("<use>" + JSON + "{{ name }}</use>")), "in that order"),
        (template(each("<{{ name }}>" + JSON + "</{{ name }}>")), "a name again"),
        (template(each("<use>{{ name }}:{{ args|tojson(indent=2) }}</use>")), "writes the list"),
        (
            template(each("<use>{{ name }} " + members("<v {{ k }}>{{ v|e }}</v>") + "</use>")),
            "writes the string",
        ),
        (template(each("{{ name }}" + JSON)), "nothing marks the start"),
    ],
)
def test_an_unknown_template_is_refused_with_the_way_out(source, reason):
    tokenizer = coverage.tokenizer_for(source or "", "special")
    with pytest.raises(jfsm.UnsupportedError, match=f"(?s){reason}.*by name.*hermes"):
        jfsm.tool_calls(coverage.TOOLS, tokenizer)


@pytest.mark.parametrize(
    ("call", "answers", "near_calls"),
    [
        (" <use>{{ name }}" + JSON, [" Hi", "<b>"], ["<use>get{}", "So <use>"]),
        ("Action: {{ name }} " + JSON, ["A cat."], ["Action: get {}", "So. Action: x"]),
        ('{"tool": "{{ name }}", "with": ' + JSON + "}", ['{"answer": 1}'], [' {"tool":"get"']),
    ],
)
def test_none_takes_any_answer_that_does_not_open_a_call(call, answers, near_calls):
    tokenizer = coverage.tokenizer_for(template(each(call), answer="{{ m.content }}<eos>"), "spelled")
    none = jfsm.tool_calls(coverage.TOOLS, tokenizer, choice="none")
    assert list(filter(none.accepts, answers + near_calls)) == answers


def test_optional_arguments_may_come_first():
    text = "<use>\n<tool=get_weather>\n<arg=metric>\nTrue\n</arg>\n<arg=city>\n5\n</arg>\n"
    text += "<arg=days>\n5\n</arg>\n</use>"
    assert not subject("tagged arguments", key_order="declared")[1].accepts(text)
    arguments = coverage.calls_in(subject("tagged arguments")[2](text))[0][1]
    assert json.dumps(arguments) == '{"metric": true, "city": "5", "days": 5}'
