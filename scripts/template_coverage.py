"""Checks `jfsm.tool_calls` against chat templates, with each template as the oracle.

A call as a template writes it must be allowed token by token, and parse back to itself. Wrong calls must be
masked. A chat with two turns of calls must show the tools, the calls and the results, also after a context.
Each template gets three tokenizers: its tags are special tokens, added tokens, or spelled in bytes.
"""

import argparse
import collections
import contextlib
import functools
import gzip
import itertools
import json
import operator
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tokenizers
import transformers

import jfsm
from jfsm.tools import Conversation, HeldChat, after_prompt

KINDS = ("special", "added", "spelled")
TAG = re.compile(r"""<\|"\|>|<[|｜/]?[\w|:▁]+｜?>|\[/?[A-Z_]{3,}\]|｜DSML｜|\[e~\[""")
# The end-of-text tokens of the models whose templates trl and llama.cpp collect.
ENDS = (
    *(
        "<eos>",
        "<|im_end|>",
        "<|eot_id|>",
        "<|call|>",
        "<|return|>",
        "<turn|>",
        "<|tool_response>",
        "<|eom_id|>",
    ),
    *(
        "<｜end▁of▁sentence｜>",
        "<|end_of_text|>",
        "<|END_OF_TURN_TOKEN|>",
        "<SPECIAL_12>",
        "[e~[",
        "<|eot|>",
        "</assistant>",
        "<seed:eos>",
        "<end_of_sentence>",
        "<sep>",
        "<|role_end|>",
    ),
)
THOUGHT_ENDS = ("</think>", "<channel|>", "<|END_THINKING|>")
QUESTION = {"role": "user", "content": "Go."}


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


def spellings(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Some templates want arguments as text, no content as None, or a field for thinking."""
    as_text = [
        call
        | {
            "function": call["function"]
            | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        }
        for call in message.get("tool_calls", [])
    ]
    texts, nones = [{}, {"tool_calls": as_text}], [{}, {"content": message["content"] or None}]
    for text, none, field in itertools.product(texts, nones, [{}, {"reasoning_content": ""}]):
        yield field | message | text | none


def rendered(tokenizer: Any, message: dict[str, Any], tools: list[Any] = TOOLS) -> tuple[str, str] | None:
    """What stands before the turn, unless that is the template's usual prompt, and the turn to its end."""
    for given, each in itertools.product((tools, None), spellings(message)):
        apply = functools.partial(tokenizer.apply_chat_template, tools=given, tokenize=False)
        with contextlib.suppress(Exception):
            prompt, whole = apply([QUESTION], add_generation_prompt=True), apply([QUESTION, each])
            start = sum(itertools.takewhile(bool, map(operator.eq, prompt, whole)))
            start = next(
                (tag.start() for tag in TAG.finditer(whole) if tag.start() < start < tag.end()), start
            )
            before, turn = whole[:start] * (start < len(prompt)), whole[start:]
            if before and (last := TAG.findall(prompt[start:])[-1:]) and last[0] in THOUGHT_ENDS:
                before, turn = "", turn.rpartition(last[0])[2]  # The prompt leaves no room for thinking.
            if not before and prompt.endswith("<think>\n") and "</think>" not in turn:
                return None  # It leaves that tag to the message's content.
            if all(name in turn for name, _ in calls_in(message)[:1]) and "&#34;" not in turn:
                return before, "".join(re.split(f"({'|'.join(map(re.escape, ENDS))})", turn)[:2])
    return None


def written(tokenizer: Any, message: dict[str, Any], tools: list[Any] = TOOLS) -> str | None:
    """The turn, as the template writes it. None if it cannot write the calls."""
    return (rendered(tokenizer, message, tools) or [None])[-1]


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


class Subject:
    """A template with a tokenizer, and the constraint that jfsm makes of it."""

    def __init__(self, template: str, kind: str) -> None:
        self.tokenizer, self.vocabulary = vocabulary_for(template, kind)
        self.calls = jfsm.tool_calls(TOOLS, self.vocabulary)
        self._tables: dict[int, jfsm.TokenFSM] = {}

    def read(self, message: dict[str, Any]) -> tuple[str, dict[str, Any] | None]:
        """The turn as the template writes it, if it can, and the turn's message, if it is allowed."""
        before, turn = rendered(self.tokenizer, message) or ("", "")
        ids = ids_of(turn, self.tokenizer, self.vocabulary)
        fitted = [after_prompt(self.calls, self.vocabulary, self.tokenizer.encode(before))] if before else []
        for calls in [self.calls, *fitted] if turn else ():
            if id(calls) not in self._tables:
                self._tables[id(calls)] = jfsm.compile(calls, self.vocabulary).dense()
            if is_allowed(self._tables[id(calls)], ids):
                return turn, generation_of(ids, self.vocabulary).parse(calls)
        return turn, None

    def turn_faults(self) -> Iterator[str]:
        thought = dict.fromkeys(["reasoning_content", "thinking"], "Hm, so.")
        messages = [*map(message_of, GOOD), message_of([], "No need."), message_of(GOOD[0], "Let me see.")]
        for message in [*messages, message_of(GOOD[0]) | thought]:
            turn, parsed = self.read(message)
            expected = [call for call in calls_in(message) if call[0] in turn]
            if parsed is None:
                if turn and '"A "b"' not in turn:  # No reader could tell where that string ends.
                    yield f"masked: {turn!r}"
            elif json.dumps(calls_in(parsed), sort_keys=True) != json.dumps(expected, sort_keys=True):
                yield f"misread: {turn!r} as {parsed}"
            elif (written(self.tokenizer, parsed) or "").lstrip("\n") != turn.lstrip("\n"):
                yield f"not written back: {turn!r} from {parsed}"
        for turn, parsed in (self.read(message_of(each)) for each in BAD):
            if parsed and calls_in(parsed):
                yield f"allowed: {turn!r}"

    def chat_faults(self) -> Iterator[str]:
        """The tool is a function, the calls have no ids and the results are not text."""
        calls, decode = jfsm.tool_calls([get_weather], self.vocabulary), self.tokenizer.decode
        chat = [QUESTION]
        for city, result in ("Paris", 80417), ("Lima", {"rain": 52963}):
            call = {
                "type": "function",
                "function": {"name": "get_weather", "arguments": {"city": city, "days": 3}},
            }
            chat += [
                {"role": "assistant", "content": "", "tool_calls": [call]},
                {"role": "tool", "content": result},
            ]
        text = decode(Conversation(self.vocabulary, chat, {}, calls).encode())
        if not re.search("(?s)Gives the forecast.*Paris.*80417.*Lima.*52963", text):
            yield f"lost from the chat: {text[-600:]!r}"

        turn, message = self.read(message_of(GOOD[0]))
        if message and calls_in(message):
            first, later = (
                Conversation(self.vocabulary, each, {}, calls)
                for each in (chat[:1], [chat[0], message, chat[2]])
            )
            sampled = self.tokenizer.encode(turn.rstrip(), add_special_tokens=False)
            # With one more token, the context is no start of what the template writes.
            rest = later.encode(HeldChat([*first.encode(), 0, *sampled], first.digest(), len(sampled), 0, 0))
            # An earlier turn may be written with an id, and end with another tag than the last or with none.
            before = decode(later.encode()).removesuffix(decode(rest))
            ending = decode([id_ for id_ in sampled[-3:] if id_ not in self.vocabulary.eos_ids]).lstrip(
                "\ufffd"
            )
            if "80417" not in decode(rest) or not re.search(
                f"{re.escape(ending)}\\s?({TAG.pattern})?$", before
            ):
                yield f"after a context: {turn!r} and {decode(rest)!r}, not {decode(later.encode())[-300:]!r}"


def get_weather(city: str, days: int | None = None) -> None:
    """Gives the forecast."""


def faults(template: str, kind: str) -> Iterator[str]:
    subject = Subject(template, kind)
    return itertools.chain(subject.turn_faults(), subject.chat_faults())


def templates_in(path: pathlib.Path) -> Iterator[tuple[str, str]]:
    if path.suffix == ".gz":
        with gzip.open(path) as lines:
            yield from ((case["id"], case["template"]) for case in map(json.loads, lines))
    else:
        yield path.stem, path.read_text(encoding="utf-8")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files",
        nargs="+",
        type=pathlib.Path,
        help="templates, or gzipped lines of JSON with `id` and `template`",
    )
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments, counts = parser.parse_args(), collections.Counter[str]()
    for name, template in itertools.chain.from_iterable(map(templates_in, arguments.files)):
        try:
            found = [f"{kind} tags, {fault}" for kind in arguments.kinds for fault in faults(template, kind)]
            outcome = "FAILED" if found else "passed"
        except jfsm.UnsupportedError as error:
            found, outcome = [str(error)], "refused" if "tool_call" in template else "has no calls"
        print(f"{name}: {outcome}", *found * (outcome != "has no calls"), sep="\n    ", flush=True)
        counts[outcome] += 1
    print(dict(counts))
    return int(bool(counts["FAILED"]))


if __name__ == "__main__":
    sys.exit(main())
