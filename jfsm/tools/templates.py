"""Renders a chat template on probe messages, to learn in which form it takes tools, calls and results."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jfsm.tokens import Vocabulary, tokenizer_of

QUESTION, TEXT, THOUGHT, RESULT = "Jq7question", "Jq7text", "Jq7thought", "Jq7result"
NAMES = ("jq7_one", "jq7_second", "jq7_third")
IDS = ("jq7id0000", "jq7id1111", "jq7id2222")
KEY, VALUE = "jq7_z", 73191
THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning", "tool_plan")
_ASKED = {"role": "user", "content": QUESTION}

Message: TypeAlias = dict[str, Any]
Call: TypeAlias = tuple[str, dict[str, Any]]  # a name and arguments


def _tools(**about: str) -> list[Message]:
    parameters = {"type": "object", "properties": {"value": {"type": "string", **about}}, "required": []}
    functions = ({"name": name, "description": "Probes.", "parameters": parameters} for name in NAMES)
    return [{"type": "function", "name": function["name"], "function": function} for function in functions]


class TemplateFailed(Exception):
    """The template raised an exception, which the message describes."""


class Template:
    """A chat template with its options. Each property is found out by rendering a few chats."""

    def __init__(self, vocabulary: Vocabulary, options: Mapping[str, Any]) -> None:
        self.vocabulary, self._tokenizer = vocabulary, tokenizer_of(vocabulary)
        self.source = str(self._tokenizer.get_chat_template(options.get("chat_template"), _tools()))
        self._options = {**options, "tools": _tools(), "tokenize": False, "continue_final_message": False}
        # Whether the template fails unless every parameter has a description.
        self.needs_descriptions = not self.try_render([_ASKED], opens_turn=True)
        self._options["tools"] = _tools(description="Any.")
        self.declares_tools = NAMES[0] in self.try_render([_ASKED], opens_turn=True)
        if not self.declares_tools:  # It may have failed on them.
            self._options["tools"] = None
        self.takes_question = bool(self.try_render([_ASKED], opens_turn=True))
        self.empty_message: Message = {
            "role": "assistant",
            "content": "",
        }  # what a message with calls starts from
        self.takes_json_text = False  # whether arguments must be JSON text
        if not self.try_render([_ASKED, self.message([], content=TEXT)]):
            self.empty_message[THINKING_FIELDS[0]] = ""  # Some templates need the field, even if it is empty.
        self.shows_calls = self._find_form_of_calls()

    def _find_form_of_calls(self) -> bool:
        """Finds a form of message for which the template writes calls, and returns whether there is one.

        It tries the arguments as a dict and as JSON text, and the empty content as "" and as None. Given a
        dict, some templates fail, print Python's `repr` of it, or escape its quotes as HTML.
        """
        for self.takes_json_text, self.empty_message["content"] in itertools.product(
            (False, True), ("", None)
        ):
            text = self.try_render([_ASKED, self.message([(NAMES[0], {KEY: VALUE})])]).partition(QUESTION)[2]
            is_mangled = any(quote + KEY in text for quote in ("{'", '\\"', "&#34;"))
            if NAMES[0] in text and str(VALUE) in text and not is_mangled:
                return True
        self.takes_json_text, self.empty_message["content"] = False, ""
        return False

    def render(self, chat: Sequence[Message], opens_turn: bool = False) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                list(chat), **self._options | {"add_generation_prompt": opens_turn}
            )
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise TemplateFailed(f"it fails on a probe with {type(error).__name__}: {error}") from None

    def try_render(self, chat: Sequence[Message], opens_turn: bool = False) -> str:
        """Like `render`, but returns "" if the template fails."""
        try:
            return self.render(chat, opens_turn)
        except TemplateFailed:
            return ""

    def message(self, calls: Sequence[Call], **fields: Any) -> Message:
        listed = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": self.arguments(given)}}
            for id_, (name, given) in zip(IDS, calls, strict=False)
        ]
        return self.empty_message | fields | ({"tool_calls": listed} if calls else {})

    def arguments(self, given: Any) -> Any:
        return (
            json.dumps(given, ensure_ascii=False)
            if self.takes_json_text and not isinstance(given, str)
            else given
        )

    def exchange(self, count: int = 1, result: Any = RESULT, **fields: Any) -> list[Message]:
        """A question, some calls and their results."""
        calls: list[Call] = [(name, {}) for name in NAMES[:count]] if self.shows_calls else []
        results = [{"role": "tool", "tool_call_id": id_, "content": result} for id_ in IDS[:count]]
        return [_ASKED, self.message(calls, **fields if calls else {"content": TEXT}), *results]

    def thinking(self, field: str, text: str = "") -> Message:
        """The fields of a message that has `THOUGHT` in that field."""
        return {"content": chunks(THOUGHT, text)} if field == "content" else {field: THOUGHT}

    @functools.cached_property
    def thinking_field(self) -> str | None:
        """The message field from which the template writes the thinking before a call, or None."""
        # `transformers` may copy one field to another, so those that the template names come first.
        fields = sorted(THINKING_FIELDS, key=lambda field: field not in self.source)
        for field in [*fields, "content"] if self.shows_calls else ():
            text = self.try_render([_ASKED, self.message([(NAMES[0], {})], **self.thinking(field))])
            turn = text.partition(QUESTION)[2].partition(NAMES[0])[0]
            # "type" would mean that it has printed the chunks as raw dicts.
            if THOUGHT in turn and "type" not in turn.partition(THOUGHT)[0]:
                return field
        return None

    @functools.cached_property
    def takes_text_and_thinking(self) -> bool:
        """Whether a message with calls may have both text and thinking."""
        return bool(
            self.try_render(self.exchange(1, RESULT, content=TEXT, **dict.fromkeys(THINKING_FIELDS, THOUGHT)))
        )

    @functools.cached_property
    def shows_two_calls(self) -> bool:
        return NAMES[1] in self.try_render(self.exchange(2)[:2]).partition(QUESTION)[2]

    @functools.cached_property
    def shows_calls_beside_text(self) -> bool:
        return NAMES[0] in self.try_render(self.exchange(content=TEXT)[:2]).partition(QUESTION)[2]

    @functools.cached_property
    def shows_system(self) -> bool:
        return TEXT in self.try_render([{"role": "system", "content": TEXT}, _ASKED], opens_turn=True)

    @functools.cached_property
    def shows_results(self) -> bool:
        """Whether the template writes a tool's result, and differently from a user's message."""
        *chat, result = self.exchange()
        text, as_user = (
            self.try_render([*chat, result | {"role": role}], opens_turn=True) for role in ("tool", "user")
        )
        return RESULT in text and text != as_user

    @functools.cached_property
    def result_types(self) -> set[type]:
        """The types among dict, list, int and float that the template can write as a tool's result."""
        samples = {KEY: VALUE}, [{"type": "text", KEY: VALUE}], VALUE, VALUE + 0.5
        return {
            type(each)
            for each in samples
            if str(VALUE) in self.try_render(self.exchange(1, each), opens_turn=True)
        }

    @functools.cached_property
    def needs_ids(self) -> bool:
        """Whether the template writes the calls' ids, or renders a chat differently without them."""
        for count in 2, 1:
            if whole := self.try_render(chat := self.exchange(count)):
                for call in chat[1].get("tool_calls", ()):
                    del call["id"]
                return IDS[0] in whole or self.try_render(chat) != whole
        return False


def chunks(thought: str, text: str) -> list[Message]:
    """A message's content as Mistral has it: a list of chunks, one for the thinking and one for the text."""
    return [{"type": "thinking", "thinking": thought}, *[{"type": "text", "text": text}] * bool(text)]
