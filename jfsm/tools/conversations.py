"""Encodes a chat with its tools: either all of it, or only what follows the tokens in a `Context`."""

import contextlib
import functools
import hashlib
import json
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jfsm._errors import Error
from jfsm.tokens import (
    Vocabulary,
    check_chat,
    encode_escaped,
    is_continued,
    named_ids,
    rest_after_turn,
    rest_of_chat,
    text_with_names,
    write_chat,
)
from jfsm.tools import parts
from jfsm.tools.constraint import ToolCalls
from jfsm.tools.declarations import read_tools
from jfsm.tools.formats import FORMATS, Arguments, Format
from jfsm.tools.history import (
    RESULT_TAGS,
    needs_rewriting,
    normalised,
    rewritten,
    takes_one_call,
    thought_and_text,
)
from jfsm.tools.messages import Turn, TurnReader
from jfsm.tools.probing import Probed, probed
from jfsm.tools.tags import Marks, tags_of
from jfsm.tools.templates import KEY, Message
from jfsm.tools.turn import with_optional_whitespace
from jfsm.tools.values import any_arguments
from jfsm.tools.writing import spelled


class ChatDigest(NamedTuple):
    """What a context remembers of its chat: the length, and hashes of the messages and of the tools.

    All three are 0 if the prompt was not a whole chat.
    """

    length: int = 0  # in messages
    messages: int = 0
    tools: int = 0


class HeldChat(NamedTuple):
    """One row of a context."""

    tokens: list[int]
    chat: ChatDigest
    sampled: int  # how many of the tokens the model wrote after that chat
    text_start: int  # how many of those tokens' first bytes `Generation.text` leaves out
    cut: int  # how many of their last bytes it leaves out


class Conversation:
    """Chat messages, with the options of their template and the constraint of the next turn."""

    def __init__(
        self, vocabulary: Vocabulary, messages: Sequence[Any], options: Mapping[str, Any], constraint: object
    ) -> None:
        self._vocabulary, self._calls = vocabulary, constraint if isinstance(constraint, ToolCalls) else None
        if self._calls is not None:
            declared = {"tools": self._calls.tools} if self._calls.tools else {}
            options = {**declared, **self._calls._spec.chat_options, **options}
        self.options, self._source = options, check_chat(vocabulary, messages, options)
        try:
            self._messages = list(map(normalised, messages))
        except (KeyError, TypeError, ValueError):
            raise Error(
                "Each of a message's `tool_calls` must be a dict, such as "
                "{'type': 'function', 'function': {'name': 'add', 'arguments': {'a': 1}}}."
            ) from None

    def digest(self, held: HeldChat | None = None) -> ChatDigest:
        """The digest of this chat. If it declares no tools, it keeps those that the context has read."""
        if is_continued(self._messages, self.options):
            return ChatDigest()
        tools = self._tools_digest or (held.chat.tools if held else 0)
        return ChatDigest(len(self._messages), self._digest_of(self._messages), tools)

    def _digest_of(self, messages: list[Message]) -> int:
        return _digest([self.options.get("chat_template"), messages])

    def encode(self, held: HeldChat | None = None) -> list[int]:
        """The chat's token ids. With `held`, only the ids that follow the context's tokens."""
        if held is not None and (rest := self._after(held)) is not None:
            return rest
        # The template writes the start token.
        ids = encode_escaped(self._vocabulary, self._write(self._messages), add_special_tokens=False)
        try:
            return ids if held is None else rest_of_chat(self._vocabulary, ids, held.tokens)
        except Error as error:
            if held and held.chat.length and self._tools_digest not in (0, held.chat.tools):
                error.args = (
                    "This call declares other tools than the context's chat did. Give the call that made the "
                    "context the same ones, as `prefill` takes by `chat_options={'tools': calls.tools}`. "
                    f"{error}",
                )
            raise

    @functools.cached_property
    def _tools_digest(self) -> int:
        tools = self.options.get("tools") or ()
        return (
            _digest([each if isinstance(each, Mapping) else [*read_tools([each])] for each in tools])
            if tools
            else 0
        )

    @functools.cached_property
    def _probed(self) -> Probed:
        return probed(self._vocabulary, {**self.options, "chat_template": self._source})

    @functools.cached_property
    def _format(self) -> Format:
        """The format in which jfsm writes the calls that the template would drop."""
        if self._calls is None:
            return self._probed.format or FORMATS["hermes"]
        return self._calls._for_tokens(named_ids(self._vocabulary).__contains__)._spec.format

    def _write(self, messages: list[Message], **more: Any) -> str:
        options = {**self.options, **more}
        if not needs_rewriting(messages, options):
            return write_chat(self._vocabulary, messages, options)
        rewrite = functools.partial(rewritten, probed=self._probed, format=self._format)
        tags = (*tags_of(self._format), *RESULT_TAGS)
        return write_chat(self._vocabulary, messages, options, rewrite, tags)

    def _after(self, held: HeldChat) -> list[int] | None:
        """The ids of the messages that the context lacks, or None if it does not hold the earlier ones.

        A template can only render a whole chat. So the last message that the context holds is replaced by one
        that contains a random number, and the rendered text is cut after that number.
        """
        messages, known = self._messages, held.chat.length
        last = known - (not held.sampled)
        if not known or last >= len(messages) or self._digest_of(messages[:known]) != held.chat.messages:
            return None
        if self._tools_digest not in (0, held.chat.tools) or (
            held.sampled and not self._is_turn(messages[last], held)
        ):
            return None
        if last + 1 == len(messages) and is_continued(messages, self.options):
            return [] if held.sampled and held.tokens[-1] not in self._vocabulary.eos_ids else None
        mark = 10**14 + secrets.randbelow(10**14)
        stand_in, tail = {**messages[last], "content": str(mark)}, ""
        if calls := messages[last].get("tool_calls"):
            if (format := self._probed.format if self._probed.writes_calls else self._format) is None:
                return None
            if calls[1:] and takes_one_call(self._probed):  # Results then stand between the calls.
                return None
            marked = calls[-1] | {"function": calls[-1]["function"] | {"arguments": {KEY: mark}}}
            stand_in, form = {"role": "assistant", "tool_calls": [*calls[:-1], marked]}, format.forms[0]
            tail = re.escape(form.arguments.end) if form.arguments else r"\s*\}.*?"
            tail += parts.pattern_of(form.call_end + form.end)
        chat = [*messages[:last], stand_in]
        closed = self._write(chat, add_generation_prompt=False, continue_final_message=False)
        whole = self._write(chat + messages[last + 1 :])
        closing, rest = (re.search(f"(?s){mark}{tail}(.*)", text) for text in (closed, whole))
        if not (closing and rest):
            return None
        return rest_after_turn(
            self._vocabulary, held.tokens, closing[rest.re.groups], rest[rest.re.groups], bool(held.sampled)
        )

    def _is_turn(self, message: Message, held: HeldChat) -> bool:
        """Whether the message says what the model wrote. It may leave the thinking out."""
        ids, (thought, content) = held.tokens[-held.sampled :], thought_and_text(message)
        if not isinstance(content, str):
            content = "".join(part.get("text", "") for part in content)
        data = b"".join(self._vocabulary.tokens[id_] or b"" for id_ in ids)
        if message.get("role") != "assistant" or thought.strip() not in data.decode(errors="replace"):
            return False
        calls = [call["function"] for call in message.get("tool_calls", ())]
        text = data[held.text_start : len(data) - held.cut].decode(errors="ignore")
        if not calls and content.strip() in (text.strip(), data.decode(errors="ignore").strip()):
            return True
        whole = text_with_names(self._vocabulary, [id_ for id_ in ids if id_ not in self._vocabulary.eos_ids])
        return any(
            turn.content.strip() == content.strip()
            and _are_calls(calls, turn.calls, format.forms[0].arguments)
            for format, turn in self._parses({whole, text}, [call["name"] for call in calls])
        )

    def _parses(self, texts: set[str], names: list[str]) -> Iterator[tuple[Format, Turn]]:
        """Parses the texts in every known format, since the constraint that produced them is not recorded."""
        for format in filter(None, (self._format, self._probed.format, *FORMATS.values())):
            thinking = format.thinking or self._format.thinking
            for state in "leaves", "opens":
                fitted = format._replace(thinking=thinking and thinking._replace(prompt=state))  # type: ignore[arg-type]
                reader = TurnReader(
                    with_optional_whitespace(fitted), Marks(()), names, lambda _: any_arguments()
                )
                for text in texts:
                    with contextlib.suppress(ValueError):
                        turn = reader.read(text, may_think=True)
                        yield from ((format, turn), (format, turn.as_finished()))


def _are_calls(given: list[Message], read: list[Message], form: Arguments | None) -> bool:
    """Whether a message's calls equal the calls that were parsed from the model's text.

    Unquoted values are compared as text. Without the schema, such a string may have been parsed as a number
    or a list.
    """

    def as_text(function: Message) -> Any:
        arguments = function["arguments"]
        if form is None or form.quote or not isinstance(arguments, Mapping):
            return function["name"], arguments
        return function["name"], {key: spelled(value, form) for key, value in arguments.items()}

    return list(map(as_text, given)) == [as_text(call["function"]) for call in read]


def _digest(data: Any) -> int:
    """A positive int32."""
    text = json.dumps(data, skipkeys=True, default=str)
    return 1 + int.from_bytes(hashlib.sha256(text.encode()).digest()[:4]) // 4
