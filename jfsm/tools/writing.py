"""Writes calls as a format has them, for the chats whose template does not."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from jfsm.tools.formats import CUSTOM_KEY, Arguments, CallForm
from jfsm.tools.parts import optional, written
from jfsm.tools.templates import TEXT


def write_calls(calls: Sequence[Mapping[str, Any]], form: CallForm, first_number: int = 0) -> str:
    """The text of some calls. If the form allows only one call in a turn, each goes on a line of its own."""
    text = ""
    for index, call in enumerate(calls):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        between = f"{form.end}\n{form.start}" if form.between is None else form.between
        head, middle, tail = (
            written(part, name, call.get("id") or "", first_number + index)
            for part in (between if index else form.start, form.name_end, form.call_end)
        )
        text += head + name + middle + _arguments(arguments, form) + tail
    return text + written(form.end)


def around_input(form: CallForm) -> tuple[str, str]:
    """The text of a custom tool's arguments before its input and after it, such as `{"input": "` and `"}`."""
    before, _, after = _arguments({CUSTOM_KEY: TEXT}, form).partition(TEXT)
    return before if form.arguments else before.replace(": ", ":" + optional(" ")), after


def _arguments(arguments: Any, call: CallForm) -> str:
    form = call.arguments
    if not isinstance(arguments, Mapping):  # text that is not JSON
        return str(arguments)
    if form is None:
        text = json.dumps(arguments, ensure_ascii=False, indent=4 if call.indent else None)
        return text.replace("\n", "\n" + " " * (call.indent - 4))
    members = [f"{key}{form.key_end}{spelled(value, form)}" for key, value in arguments.items()]
    return form.first_key + form.next_key.join(members) + form.end if members else form.none


def spelled(value: Any, form: Arguments, is_nested: bool = False) -> str:
    """The text of one argument's value, or with `is_nested`, of a value inside a list or an object."""
    style, space = form.nested if is_nested else "bare", " " * form.spaced
    if isinstance(value, Mapping):
        keys = [key if form.nested == "bare" else spelled(key, form, True) for key in value]
        members = (
            f"{key}:{space}{spelled(each, form, True)}"
            for key, each in zip(keys, value.values(), strict=True)
        )
        kind, text = "object", "{" + f",{space}".join(members) + "}"
    elif isinstance(value, list | tuple):
        kind, text = "array", "[" + f",{space}".join(spelled(each, form, True) for each in value) + "]"
    elif style != "bare":
        return repr(value) if style == "python" else json.dumps(value, ensure_ascii=False)
    elif isinstance(value, str):
        escaped = json.dumps(value, ensure_ascii=False) if form.quote == '"' else repr(value)
        kind, text = "string", escaped if form.escapes else form.quote + value + form.quote
    elif value is None or isinstance(value, bool):
        kind, text = json.dumps(value), form.words[[True, False, None].index(value)]
    else:
        kind, text = "number", json.dumps(value)
    return text if is_nested else dict(form.labels).get(kind, "") + text
