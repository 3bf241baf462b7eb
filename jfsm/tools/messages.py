"""Reads a turn as an assistant's message."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from jfsm.grammars.machine.running import Runner
from jfsm.tools import parts
from jfsm.tools.formats import CUSTOM_KEY, CallForm, Format
from jfsm.tools.tags import Marks
from jfsm.tools.turn import after_calls, opening_of, repeated_thinking_end
from jfsm.tools.values import any_arguments, read_arguments
from jfsm.tools.writing import around_input


class Turn(NamedTuple):
    thought: str
    content: str
    calls: list[dict[str, Any]]
    is_thinking: bool = False  # The text ends before its thought does.

    def as_finished(self) -> "Turn":
        """If the model itself ends its turn inside a thought, that thought is its answer."""
        return Turn("", self.thought.strip("\n"), []) if self.is_thinking else self


class TurnReader:
    """Parses the text of a turn, in which `marks` has replaced the special tokens.

    A malformed call raises `ValueError`. `schema_of` maps a tool's name to a `Runner` for its arguments, or
    to None for a custom tool whose input is a context-free grammar.
    """

    def __init__(
        self, format: Format, marks: Marks, names: Collection[str], schema_of: Callable[[str], Runner | None]
    ) -> None:
        self._format, self._schema_of = marks.format(format), schema_of
        self._opening = marks.text(opening_of(format))
        self._names = "(?P<name>{})".format(
            "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"
        )
        endings = [
            parts.any_start_of(format.ending, format.more_tags),
            *(after_calls(format, form) for form in format.forms),
        ]
        self._ending, *self._calls_endings = (
            re.compile(parts.pattern_of(marks.text(each)) + r"\Z") for each in endings
        )

    def read(self, text: str, may_think: bool) -> Turn:
        format, thinking, thought = self._format, self._format.thinking, ""
        if thinking and may_think:
            is_open = thinking.prompt == "opens" or (thinking.prompt == "varies" and thinking.end in text)
            if is_open or text.startswith(thinking.start):
                thought, is_closed, text = text.removeprefix(thinking.start).partition(thinking.end)
                if not is_closed:
                    return Turn(thought, "", [], is_thinking=True)
                text = text[_match(repeated_thinking_end(format), text, 0).end() :]
        text = text[_match(format.gap, text, 0).end() :]
        for content, at in self._texts_before_calls(text):
            for form, ending in zip(format.forms, self._calls_endings, strict=True):
                calls, end = self._calls(text, at, form)
                if calls:
                    if (rest := ending.sub("", text[end:], count=1)) and format.text != "around":
                        raise ValueError(f"{rest[:40]!r} follows the calls")
                    return Turn(thought, content + rest, calls)
        return Turn(thought, self._ending.sub("", text.removeprefix(format.answer_start), count=1), [])

    def _texts_before_calls(self, text: str) -> Iterator[tuple[str, int]]:
        """Yields each text that may precede the calls, with the index at which the calls would begin."""
        format = self._format
        if format.text == "instead":
            yield "", 0
        elif (at := text.find(self._opening)) >= 0:
            yield text[:at].removesuffix(format.text_gap), at
        if format.preamble and text.startswith(format.preamble[0]):
            content, _, rest = text.removeprefix(format.preamble[0]).partition(format.preamble[1])
            yield content, len(text) - len(rest)

    def _calls(self, text: str, at: int, form: CallForm) -> tuple[list[dict[str, Any]], int]:
        """Parses the calls that begin at the index `at`. Returns them, and the index at which they end."""
        calls: list[dict[str, Any]] = []
        before: str | None = form.start
        while before is not None and (head := self._head(before, form).match(text, at)):
            name = head["name"]
            if form.arguments is None:
                arguments, at = json.JSONDecoder().raw_decode(text, head.end())
            elif (schema := self._schema_of(name)) or form.arguments.escapes:
                arguments, at = read_arguments(text, head.end(), form.arguments, schema or any_arguments())
            else:  # The grammar's text may contain a value's closer, so the input runs to the arguments' end.
                first, last = around_input(form)
                given = text[head.end() + len(first) : text.index(last, head.end() + len(first))]
                arguments, at = {CUSTOM_KEY: given}, head.end() + len(first + given + last)
            tail = _match(form.call_end, text, at)
            calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
            groups = [
                group for index, group in enumerate(head.groups(), 1) if index != head.re.groupindex["name"]
            ]
            if id_ := next(filter(None, [*groups, *tail.groups()]), None):
                calls[-1]["id"] = id_
            at, before = tail.end(), form.between
        return calls, _match(form.end, text, at).end() if calls else at

    def _head(self, before: str, form: CallForm) -> re.Pattern[str]:
        return re.compile(
            parts.pattern_of(before) + self._names + parts.pattern_of(form.name_end, "(?P=name)")
        )


def _match(part: str, text: str, at: int) -> re.Match[str]:
    if found := re.compile(parts.pattern_of(part)).match(text, at):
        return found
    raise ValueError(f"{parts.written(part)!r} is missing at index {at}")
