"""The forms of a prompt. What a chat must become is written out by hand."""

import jax
import numpy as np
import pytest
from transformers import PreTrainedTokenizerFast

import jfsm
from jfsm.decode.inputs.prompts import read_prompts
from jfsm.decode.model import adapt
from tests.decode.toys import constant, random_bound
from tests.tokenizer_kinds import KINDS, tokenizer_of_kind

# It trims, as the templates of Llama 3 and Gemma do.
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}({{ tool.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role }}]\n\n{{ m.thinking }}"
    "{{ (m.content if m.content is string else m.content[0].text) | trim }}"
    "{{ '(call)' if m.tool_calls }}</s>{% endfor %}"
    "{{ '[assistant]\n\n' if add_generation_prompt }}{{ 'hm' if enable_thinking }}"
)
USER = {"role": "user", "content": "Q"}
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'  # since the template drops the call
ASKED = "<s>[user]\n\nQ</s>"
OPENED = ASKED + "[assistant]\n\n"


def chatty(kind="byte-level", **settings):
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "chat_template": TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer_of_kind(kind), **names | settings)


TOKENIZER = chatty()


def rows(prompt, mask=None, options=None, tokenizer=TOKENIZER):
    params = constant(jfsm.Vocabulary.from_tokenizer(tokenizer), [0])
    prompts, *_ = read_prompts(adapt(params), prompt, {"prompt_mask": mask, "chat_options": options})
    return [row[kept].tolist() for row, kept in zip(prompts.tokens, prompts.mask, strict=True)]


def after(content, **fields):
    return [USER, {"role": "assistant", "content": content, **fields}]


@pytest.mark.parametrize(
    ("chat", "options", "text"),
    [
        ([USER], None, OPENED),
        ([USER], {"enable_thinking": True}, OPENED + "hm"),
        ([USER], {"tools": [{"name": "f"}]}, OPENED.replace("<s>", "<s>(f)")),
        ([USER], {"add_generation_prompt": False}, ASKED),
        ([USER], {"continue_final_message": True}, "<s>[user]\n\nQ"),
        ([USER], {"chat_template": "{{ messages[0].content }}:", "documents": None}, "Q:"),
        (after("It is"), None, OPENED + "It is"),
        (after("It is "), None, OPENED + "It is "),
        (after("```json\n"), None, OPENED + "```json\n"),
        (after([{"type": "text", "text": "It is "}]), None, OPENED + "It is "),
        (after(""), None, OPENED),
        (after(None), None, OPENED),
        (after("\n"), None, OPENED + "\n"),
        (
            after("\n"),
            {"chat_template": TEMPLATE.replace("{{ m.thinking }}", "|")},
            "<s>[user]\n\n|Q</s>[assistant]\n\n|\n",
        ),
        (after("", thinking="so"), None, OPENED + "so"),
        (after("A"), {"add_generation_prompt": True}, OPENED + "A</s>[assistant]\n\n"),
        (after("A"), {"continue_final_message": False}, OPENED + "A</s>[assistant]\n\n"),
        (after("A", tool_calls=[{"name": "f"}]), None, OPENED + f"A\n{CALL}</s>[assistant]\n\n"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_what_a_chat_becomes(chat, options, text):
    assert TOKENIZER.decode(rows(chat, options=options)[0]) == text


def test_each_chat_of_a_batch_ends_in_its_own_way():
    assert TOKENIZER.decode(rows([after("A"), "Q", [USER]])) == [OPENED + "A", "<s>Q", OPENED]


@pytest.mark.parametrize("name", ["enable_thinkng", "documents"])
def test_an_option_that_the_template_never_reads_is_named(name):
    with pytest.warns(UserWarning, match=f"'{name}', which this chat template never reads"):
        rows([USER], options={name: [{"text": "a"}]})


def test_tools_pick_their_own_template():
    tokenizer = chatty(chat_template={"default": "{{ messages[0].content }}", "tool_use": TEMPLATE})
    assert tokenizer.decode(rows([USER], tokenizer=tokenizer)) == ["Q"]
    assert "(f)" in tokenizer.decode(rows([USER], None, {"tools": [{"name": "f"}]}, tokenizer)[0])


@pytest.mark.parametrize("kind", KINDS)
def test_one_start_token(kind):
    tokenizer = chatty(kind)
    written = tokenizer.apply_chat_template([USER], tokenize=False, add_generation_prompt=True)
    for given in (tokenizer, tokenizer_of_kind(kind)):
        found = rows([written, "Q", "<s>", "", "<s><s>"], tokenizer=given)
        assert found[0] == rows([USER], tokenizer=tokenizer)[0]
        assert [ids.count(1) for ids in found] == [1, 1, 1, 1, 2]


TEXTS = ["the answer is", "Q"]
IDS = [tokenizer_of_kind("byte-level").encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"return_attention_mask": False},
        {"padding": True, "return_token_type_ids": True, "return_offsets_mapping": True},
        {"padding": True, "padding_side": "left", "return_tensors": "np"},
    ],
)
def test_a_tokenizers_output(settings):
    encoded = TOKENIZER(TEXTS, **settings)
    by_row = [{name: values[row] for name, values in encoded.items()} for row in range(2)]
    assert rows(encoded) == rows(dict(encoded)) == rows(by_row) == IDS
    assert rows(by_row[1]) == IDS[1:]


def test_a_tokenizers_output_traced_or_single():
    params = random_bound(jfsm.Vocabulary.from_tokenizer(TOKENIZER))

    def run(prompt):
        return jfsm.generate(params, None, prompt, max_tokens=3).tokens

    encoded = TOKENIZER(TEXTS, padding=True, return_tensors="np")
    np.testing.assert_array_equal(jax.jit(run)(dict(encoded)), run(TEXTS))
    np.testing.assert_array_equal(run(TOKENIZER("Q")), run("Q"), strict=True)


@pytest.mark.parametrize(
    ("prompt", "mask", "options", "message"),
    [
        (USER, None, None, "a chat is a list of messages"),
        ([USER, "Q"], None, None, "Each message of a chat must be a dict"),
        ([{"input_ids": [1]}, "Q"], None, None, "has 'input_ids'"),
        ({"input_ids": [1], "position_ids": [4]}, None, None, "'position_ids', which jfsm cannot"),
        ({"input_ids": [1], "attention_mask": [1]}, [1], None, "takes no `prompt_mask`"),
        ({"input_ids": [[1], [1, 2]], "attention_mask": [[1], [1]]}, None, None, "has shape"),
        ([{"input_ids": [1], "attention_mask": [1]}, {"input_ids": [1]}], None, None, "every row"),
        ("Q", None, {"tools": []}, "holds no chat"),
        ([1, 2], None, {"tools": []}, "holds no chat"),
        ([USER], None, ["tools"], "must be a dict"),
        ([USER], None, {"truncation": True}, "cannot set 'truncation'"),
        ([USER], None, {"tools": [3]}, "refused these messages: Tools"),
        ([USER], None, {"chat_template": "rag"}, "'rag' is no template's name"),
        (after("A"), None, {"add_generation_prompt": True, "continue_final_message": True}, "not compatible"),
    ],
)
def test_bad_input(prompt, mask, options, message):
    with pytest.raises(jfsm.Error, match=message):
        rows(prompt, mask, options)
