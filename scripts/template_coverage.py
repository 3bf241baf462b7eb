"""Checks `jfsm.tool_calls` against chat templates, with each template as the oracle.

A call as a template writes it must be allowed token by token, and parse back to itself. Wrong calls must be
masked. Each template gets three tokenizers: its tags are special tokens, added tokens, or spelled in bytes.
"""

import argparse
import gzip
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers
import transformers

import jfsm

KINDS = ("special", "added", "spelled")
TAG = re.compile(r"""<\|"\|>|<[|/]?[\w|]+>|\[/?[A-Z_]{3,}\]""")
ENDS = ("<eos>", "<|im_end|>", "<|eot_id|>", "<|call|>", "<|return|>", "<turn|>", "<|tool_response>")


def declared(name: str, properties: dict[str, Any], required: list[str], **more: Any) -> dict[str, Any]:
    described = {key: {**schema, "description": key} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": required, **more}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


PLACE = {"type": "object", "properties": {"x": {"type": "number"}, "label": {"type": "string"}}}
TOOLS = [
    declared(
        "get_weather",
        {
            "city": {"type": "string"},
            "days": {"type": "integer", "minimum": 1, "maximum": 7},
            "metric": {"type": "boolean"},
            "note": {"type": ["string", "null"]},
            "hours": {"type": "array", "items": {"type": "string"}},
            "place": {"type": "object", "$ref": "#/$defs/Item"},
        },
        ["city", "days"],
        **{"$defs": {"Item": PLACE}},
    ),
    declared(
        "get", {"id": {"type": "string", "$ref": "#/$defs/Item"}}, [], **{"$defs": {"Item": {"maxLength": 3}}}
    ),
]
FULL = {"metric": False, "note": None, "hours": ["9", "a b"], "place": {"x": -1.5, "label": "ü"}}
GOOD = [
    [("get_weather", {"city": "Paris", "days": 3})],
    [("get_weather", {"city": 'A "b"\n\\c', "days": 7, **FULL})],
    [("get", {"id": "12"})],
    [("get", {})],
    [("get", {"id": ""}), ("get_weather", {"city": "true", "days": 1})],
]
BAD = [
    [("get_news", {"city": "Paris", "days": 3})],
    [("get_weather", {"city": "Paris"})],
    [("get_weather", {"city": "Paris", "days": 8})],
    [("get", {"id": "1234"})],
]


def tokenizer_for(template: str, kind: str) -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<bos>", *ENDS])
    tags = sorted(set(TAG.findall(template)) - set(ENDS))
    if kind != "spelled":
        (backend.add_special_tokens if kind == "special" else backend.add_tokens)(tags)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, bos_token="<bos>", eos_token="<eos>"
    )


def vocabulary_for(template: str, kind: str) -> tuple[Any, jfsm.Vocabulary]:
    tokenizer = tokenizer_for(template, kind)
    return tokenizer, jfsm.Vocabulary.from_tokenizer(
        tokenizer, eos_ids=tokenizer.convert_tokens_to_ids(list(ENDS))
    )


def message_of(calls: list[tuple[str, dict[str, Any]]], content: str = "") -> dict[str, Any]:
    listed = [
        {"id": f"call0000{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": listed} if calls else {})


def written(tokenizer: Any, message: dict[str, Any], tools: list[Any] = TOOLS) -> str:
    """The turn, as the template writes it after its own prompt."""
    chat = [{"role": "user", "content": "Go."}]
    prompt = tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([*chat, message], tools=tools, tokenize=False)
    return whole[next((at for at, character in enumerate(prompt) if whole[at] != character), len(prompt)) :]


def ids_of(text: str, tokenizer: Any, vocabulary: jfsm.Vocabulary) -> list[int]:
    """Up to the first end-of-text id."""
    ids = [*tokenizer.encode(text, add_special_tokens=False), vocabulary.eos_ids[0]]
    return ids[: 1 + next(index for index, id_ in enumerate(ids) if id_ in vocabulary.eos_ids)]


def is_allowed(table: jfsm.TokenFSM, ids: list[int]) -> bool:
    next_state, state = np.asarray(table.next_state), table.start
    for id_ in ids:
        state = next_state[state, id_]
    return bool(state)


def generation_of(ids: list[int], vocabulary: jfsm.Vocabulary) -> jfsm.Generation:
    """As if a model had written them."""
    zeros, none = np.zeros(len(ids), np.float32), np.int32(-1)
    ending = np.int32(len(ids)), np.int32(jfsm.Finish.END), np.True_, np.False_, none
    whole_text = dict.fromkeys(["_cut", "_text_start", "_marker_size"], np.int32(0))
    return jfsm.Generation(
        np.array(ids, np.int32),
        *ending,
        zeros,
        zeros,
        **whole_text,
        _taken=none,
        _closed=np.False_,
        _vocabulary=vocabulary,
    )


def calls_in(message: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]


def faults(template: str, kind: str) -> Iterator[str]:
    tokenizer, vocabulary = vocabulary_for(template, kind)
    calls = jfsm.tool_calls(TOOLS, vocabulary)
    table = jfsm.compile(calls, vocabulary).dense()
    thought = dict.fromkeys(["reasoning_content", "thinking"], "Hm, so.")
    messages = [message_of(each) for each in GOOD] + [
        message_of([], "No need."),
        message_of(GOOD[0]) | thought,
    ]
    for message in [*messages, message_of(GOOD[0], "Let me see.")]:
        try:
            text = written(tokenizer, message)
        except Exception:  # The template has no turn of two calls.
            if len(calls_in(message)) < 2:
                raise
            continue
        if not is_allowed(table, ids := ids_of(text, tokenizer, vocabulary)):
            # A prompt that has closed the thinking leaves no room for any.
            if "thinking" not in message or written(tokenizer, message_of(GOOD[0])).startswith("<think>"):
                yield f"masked: {text!r}"
            continue
        parsed = generation_of(ids, vocabulary).parse(calls)
        expected = [call for call in calls_in(message) if call[0] in text]
        if json.dumps(calls_in(parsed), sort_keys=True) != json.dumps(expected, sort_keys=True):
            yield f"misread: {text!r} as {parsed}"
        elif written(tokenizer, parsed) != text:
            yield f"not written back: {text!r} from {parsed}"
    for each in BAD:
        if is_allowed(table, ids_of(text := written(tokenizer, message_of(each)), tokenizer, vocabulary)):
            yield f"allowed: {text!r}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="gzipped, with `id` and `template` on each line")
    failed = False
    with gzip.open(parser.parse_args().file) as lines:
        for case in map(json.loads, lines):
            try:
                found = [
                    f"{kind} tags, {fault}" for kind in KINDS for fault in faults(case["template"], kind)
                ]
            except jfsm.UnsupportedError as error:
                print(f"{case['id']}: refused. {error}")
                continue
            print(f"{case['id']}: {'FAILED' if found else 'passed'}", *found, sep="\n    ")
            failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
