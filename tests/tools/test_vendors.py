"""The forms that each model's maker describes, with formats by name and with templates of the same kind.

Mistral's texts are those that `mistral-common` 1.13.1 renders. Harmony's forms are those of its format guide
and its parser, and Meta's are those of the prompt formats in `llama-models`.
"""

import functools

import pytest

import jfsm
from jfsm.tools import Conversation, after_prompt
from scripts import template_coverage as coverage
from tests.tools.templates import JSON, NAMED, TAGGED, each, template

OSLO, LIMA = ("get", {"id": "Osl"}), ("get", {"id": "Lim"})
ARGUMENTS = '{"id": "Osl"}'
NEXT = "<|end|><|start|>assistant"
HARMONY = [
    (f" to=functions.get<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>", {}),
    (' to=functions.get<|channel|>commentary<|message|>{"id":"Osl"}<|call|>', {}),
    (f"<|channel|>commentary to=functions.get json<|message|>{ARGUMENTS}<|call|>", {}),
    ('<|channel|>commentary to=functions.get<|constrain|>json<|message|>{"id":"Osl"}<|call|>', {}),
    (
        f"<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary<|message|>A plan.{NEXT}"
        f"<|channel|>commentary to=functions.get <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
        {"thinking": "Hm.", "content": "A plan."},
    ),
]
META = [
    f'<|python_tag|>{{"type": "function", "name": "get", "parameters": {ARGUMENTS}}}<|eom_id|>',
    f'{{"name": "get", "parameters": {ARGUMENTS}}}<|eot_id|>',
    '<|python_tag|>{\n    "type": "function",\n    "name": "get",\n    "parameters": {\n        "id": "Osl"'
    "\n    }\n}<|eom_id|>",
]
LISTED = f'{{"name": "get", "arguments": {ARGUMENTS}, "id": "abcdef120"}}'
TURNS = [
    *(("gpt-oss", *row) for row in HARMONY),
    *(("llama3", text, {}) for text in META),
    ("llama3-function", f"<function=get>{ARGUMENTS}</function><|eot_id|>", {}),
    ("llama3-builtin", '<|python_tag|>get.call(id="Osl")<|eom_id|>', {}),
    ("pythonic", "<|python_tag|>[get(id='Osl')]<|eot_id|>", {}),
    ("pythonic", '[get(id="Osl")]<|eot_id|>', {}),
    ("mistral-v3", f"[TOOL_CALLS][{LISTED}]", {}),
    ("mistral-v3", f"So.[TOOL_CALLS] [{LISTED}]", {"content": "So."}),
    ("mistral-v11", f"[TOOL_CALLS]get[CALL_ID]abcdef120[ARGS]{ARGUMENTS}", {}),
    ("mistral", f"[THINK]Hm.[/THINK][TOOL_CALLS]get[ARGS]{ARGUMENTS}", {"reasoning_content": "Hm."}),
    (
        "qwen3",
        f'<think>Hm.</think>\n</think>\n<tool_call>{{"name": "get", "arguments": {ARGUMENTS}}}</tool_call>',
        {"reasoning_content": "Hm."},
    ),
    ("hermes", '<tool_call>{"name":"get","arguments":{"id":"Osl"}}</tool_call>', {}),
    ("hermes", '<tool_call>\n{"name": "get", "arguments": {"id": "\\u004fsl"}}\n</tool_call>\n', {}),
]


def parsed(text, calls, tokenizer, vocabulary):
    """Raises if the table masks one of its tokens."""
    ids, table = coverage.ids_of(text, tokenizer, vocabulary), jfsm.compile(calls, vocabulary)
    assert coverage.is_allowed(table.dense(), ids), calls.explain(text)
    return coverage.generation_of(ids, vocabulary).parse(calls)


FREE = [coverage.declared("get", {"id": {"type": "string"}}, ["id"])]


@functools.cache
def tokens():
    return coverage.vocabulary_for("".join(text for _, text, _ in TURNS) + "<|return|>", "special")


@functools.cache
def named(format):
    return jfsm.tool_calls(FREE, format)


@pytest.mark.parametrize(("format", "text", "fields"), TURNS)
def test_a_form_that_the_maker_describes(format, text, fields):
    message = parsed(text, named(format), *tokens())
    assert coverage.calls_in(message) == [OSLO]
    assert {name: value for name, value in message.items() if name != "tool_calls"} == {
        "role": "assistant",
        "content": "",
        **fields,
    }


def learned(source):
    tokenizer, vocabulary = coverage.vocabulary_for(source, "special")
    return jfsm.tool_calls(FREE, vocabulary), tokenizer, vocabulary


def test_a_template_that_writes_one_of_the_makers_forms_gets_the_others():
    harmony = template(
        each(" to=functions.{{ name }}<|channel|>commentary json<|message|>" + JSON),
        thinking="{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}" + NEXT + "{% endif %}",
        ending="<|call|>",
        answer="<|channel|>final<|message|>{{ m.content }}<|return|>{# <|constrain|> #}",
    ).replace("in m.tool_calls %}", "in m.tool_calls[:1] %}")
    llama = template(
        each('{"name": "{{ name }}", "parameters": ' + JSON + "}{# <|python_tag|> #}"),
        ending="<|eot_id|>",
        answer="{{ m.content }}<|eot_id|>",
    ).replace("in m.tool_calls %}", "in m.tool_calls[:1] %}")
    for source, texts in (harmony, [text for text, _ in HARMONY]), (llama, META):
        subject = learned(source)
        assert [coverage.calls_in(parsed(text, *subject)) for text in texts] == [[OSLO]] * len(texts)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        (
            template("{# <｜tool▁calls▁begin｜><｜tool▁call▁begin｜><｜tool▁sep｜> ```json #}"),
            "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get\n```json\n"
            f"{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        ),
        (
            template("{# <|tool_calls_section_begin|><|tool_call_argument_begin|> #}"),
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.get:7<|tool_call_argument_begin|>"
            f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
        ),
        (
            "Write 'Action:' followed by a list." + template(""),
            'Action: ```json\n[\n    {\n        "tool_name": "get",\n        "parameters": {\n'
            '            "id": "Osl"\n        }\n    }\n]```',
        ),
        (
            "Say <|tool_call|> followed by a JSON list." + template(""),
            f'<|tool_call|>[{{"name": "get", "arguments": {ARGUMENTS}}}]',
        ),
    ],
    ids=["DeepSeek V3", "Kimi K2", "Command R", "Granite 3.3"],
)
def test_a_template_that_only_describes_its_calls(source, text):
    assert coverage.calls_in(parsed(text, *learned(source))) == [OSLO]


def test_thinking_in_chunks_is_parsed_into_what_the_template_reads():
    chunks = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}"
        "{% endfor %}{% endif %}"
    )
    subject = learned(template(each("[TOOL_CALLS]{{ name }}[ARGS]" + JSON), text=chunks))
    message = parsed("[THINK]Hm.[/THINK]Hi", *subject)
    assert message["content"] == [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi"}]
    assert coverage.written(subject[1], message) == "[THINK]Hm.[/THINK]Hi<eos>"


def test_quotes_are_plain_where_the_template_would_escape_those_of_a_dict():
    arguments = "{{ args if args is string else args|tojson|forceescape }}"
    source = template("[TOOL_CALLS][" + each(NAMED.replace(JSON, arguments) + "}", ", ") + "]")
    calls, tokenizer, vocabulary = learned(source)
    text = f'[TOOL_CALLS][{{"name": "get", "arguments": {ARGUMENTS}}}]'
    chat = [coverage.QUESTION, parsed(text, calls, tokenizer, vocabulary)]
    assert text in tokenizer.decode(Conversation(vocabulary, chat, {}, calls).encode())
    assert not calls.accepts(text.replace(ARGUMENTS, ARGUMENTS.replace('"', "&#34;")))


def test_a_thought_that_the_prompt_opens_only_after_a_result_can_be_closed():
    source = template(
        TAGGED,
        thinking="{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
        prompt="{% if messages[-1].role == 'tool' %}<|channel>thought\n{% endif %}",
    )
    calls, tokenizer, vocabulary = learned(source)
    chat = [coverage.QUESTION, coverage.message_of([OSLO]), {"role": "tool", "content": "1"}]
    for messages, start in (chat[:1], "<|channel>thought\n"), (chat, ""):
        fitted = after_prompt(calls, vocabulary, Conversation(vocabulary, messages, {}, calls).encode())
        message = parsed(start + "Hm.\n<channel|>Hi", fitted, tokenizer, vocabulary)
        assert (message["reasoning"], message["content"]) == ("Hm.", "Hi")


def test_a_turn_may_end_after_the_line_break_that_follows_each_call():
    subject = learned(template(each("<use>" + NAMED + "}</use>\n")))
    call = f'<use>{{"name": "get", "arguments": {ARGUMENTS}}}</use>'
    texts = [call, call + "\n", f"{call}\n{call.replace('Osl', 'Lim')}\n"]
    assert [coverage.calls_in(parsed(text, *subject)) for text in texts] == [[OSLO], [OSLO], [OSLO, LIMA]]
