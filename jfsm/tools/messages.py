"""Reads a turn that its automaton accepts as an assistant's message."""

import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

from jfsm.grammars.machine.running import Runner
from jfsm.tools.formats import ID, ID_PATTERN, Format
from jfsm.tools.values import read_arguments


def read_message(
    text: str,
    earlier_thought: str,
    format: Format,
    opening: str,
    schemas: Callable[[str], Runner],
    thinks: bool,
) -> dict[str, Any]:
    """`text`, `format` and `opening` have their tokens marked. `earlier_thought` is that of `think_until`."""
    message: dict[str, Any] = {"role": "assistant"}
    seed = text + earlier_thought
    if thinking := format.thinking:
        thought = earlier_thought
        if thinks and (thinking.prompt == "opens" or text.startswith(thinking.start)):
            thought, _, text = text.removeprefix(thinking.start).partition(thinking.end)
        if thought := thought.strip("\n"):
            message[thinking.field] = thought
    text = text.removeprefix(format.gap).removesuffix(format.calls_ending).removesuffix(format.ending)
    at = 0 if format.text == "instead" else text.find(opening)
    for start, name_end in format.heads if at >= 0 else ():
        if head := _match(start, text, at):
            calls, end = _read_calls(text, head, name_end, format, schemas)
            for index, call in enumerate(calls if format.needs_ids else ()):
                call.setdefault("id", hashlib.sha256(ascii((seed, index)).encode()).hexdigest()[:9])
            return message | {
                "content": text[:at].removesuffix(format.text_gap) + text[end:],
                "tool_calls": calls,
            }
    # Some templates fail on an empty list of calls.
    return message | {"content": text.removeprefix(format.answer_start)}


def follower_of(format: Format, name_end: str) -> str:
    """The characters that may follow a name, which it therefore cannot hold."""
    form = format.arguments
    return name_end[:1] or ("{" if form is None else form.none[:1] + form.first_key[:1])


def _read_calls(
    text: str, head: re.Match[str] | None, name_end: str, format: Format, schemas: Callable[[str], Runner]
) -> tuple[list[dict[str, Any]], int]:
    """With where they end."""
    calls: list[dict[str, Any]] = []
    names, at = re.compile(f"[^{re.escape(follower_of(format, name_end))}]+"), 0
    while head:
        name = names.match(text, head.end())
        middle = name and _match(name_end, text, name.end())
        assert name and middle, "The automaton has accepted this text."  # noqa: PT018
        if format.arguments is None:
            arguments, at = json.JSONDecoder().raw_decode(text, middle.end())
        else:
            arguments, at = read_arguments(
                text, middle.end(), format.arguments, format.spaced, schemas(name[0])
            )
        tail = _match(format.call_end, text, at)
        assert tail, "The automaton has accepted this text."
        calls.append({"type": "function", "function": {"name": name[0], "arguments": arguments}})
        if ids := head.groups() + middle.groups() + tail.groups():
            calls[-1]["id"] = ids[0]
        at = tail.end()
        is_last = format.between is None or text[at:] == format.end
        head = None if is_last else _match(format.between or "", text, at)
    return calls, at + len(format.end)


def _match(part: str, text: str, at: int) -> re.Match[str] | None:
    return re.compile(f"({ID_PATTERN})".join(map(re.escape, part.split(ID)))).match(text, at)
