"""Rewrites a chat's tools, calls, results and thinking in the form that its template reads."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jfsm.tokens import as_data
from jfsm.tools import parts
from jfsm.tools.declarations import read_tools
from jfsm.tools.formats import CUSTOM_KEY, Format
from jfsm.tools.probing import Probed
from jfsm.tools.templates import THINKING_FIELDS, Message, Template, chunks
from jfsm.tools.writing import write_calls

# Those of Hermes and Qwen. Without them, a model takes a result in a user's message for the next request.
RESULT_TAGS = "<tool_response>", "</tool_response>"
_EXAMPLE = {"id": "abcdef123", "function": {"name": "tool_name", "arguments": {"argument_name": "value"}}}


def normalised(message: Mapping[str, Any]) -> Message:
    """Converts a message's calls, from any provider's API, to the form that `parse` gives a function call."""
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    calls = message.get("tool_calls")
    if message.get("role") == "tool":
        rest["content"] = _plain(message.get("content"))
    return rest | ({"tool_calls": list(map(_normal_call, calls))} if calls else {})


def _plain(result: Any) -> Any:
    """Converts a tool's result, which may be any object, to JSON's types, since templates can write only
    those.
    """
    try:
        data = json.loads(json.dumps(result, default=as_data))
    except (TypeError, ValueError):  # It has a key that JSON lacks, or a cycle.
        return str(result)
    is_text = isinstance(data, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in data
    )
    return "".join(part["text"] for part in data) if is_text and data else data


def _normal_call(given: Any) -> Message:
    call = dict(given.model_dump(exclude_none=True) if hasattr(given, "model_dump") else given)
    if custom := call.pop("custom", None):
        function = {"name": custom["name"], "arguments": {CUSTOM_KEY: custom["input"]}}
    else:
        function = dict(
            call.get("function") or {name: call.pop(name) for name in ("name", "arguments") if name in call}
        )
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):  # The history keeps text that is no JSON.
            arguments = json.loads(arguments)
    return call | {
        "type": "function",
        "function": function | {"name": function["name"], "arguments": arguments},
    }


def thought_and_text(message: Mapping[str, Any]) -> tuple[str, Any]:
    """Splits a message into its thinking and its content. A list of parts with no thinking stays a list."""
    content = message.get("content") or ""
    if isinstance(content, list) and any(
        isinstance(part, Mapping) and "thinking" in part for part in content
    ):
        parts = [part if isinstance(part, Mapping) else {"text": part} for part in content]
        thought, text = ("".join(str(part.get(key, "")) for part in parts) for key in ("thinking", "text"))
        return thought, text
    return next((message[field] for field in THINKING_FIELDS if message.get(field)), ""), content


def needs_rewriting(messages: Sequence[Message], options: Mapping[str, Any]) -> bool:
    return bool(options.get("tools")) or any(
        each.get("role") == "tool" or "tool_calls" in each or thought_and_text(each)[0] for each in messages
    )


def rewritten(
    messages: Sequence[Message], options: Mapping[str, Any], probed: Probed, format: Format
) -> tuple[list[Message], dict[str, Any]]:
    """Returns the messages and the options to give to the template. The messages must be `normalised`.

    Whatever the template would drop, such as calls or declarations, is written into the content in `format`.
    """
    template, options = probed.template, dict(options)
    if not template.takes_question:  # Then the probes tell nothing.
        return list(messages), options
    if "tool_calls" in messages[-1]:  # That turn is over, even if its calls become text.
        options.setdefault("continue_final_message", False)
    chat: list[Message] = []
    count = 0  # of the calls so far
    for message in _with_ids(_in_call_order(messages, takes_one_call(probed)), probed, format):
        if message.get("role") == "assistant":
            message, count = _turn(message, probed, format, count), count + len(message.get("tool_calls", ()))
        chat.append(_result(message, template) if message.get("role") == "tool" else message)
    if not template.shows_results:
        chat = _results_from_user(chat)
    if options.get("tools") and not template.declares_tools:
        chat = _with_preface(chat, _declared(options.pop("tools"), format), template)
    elif options.get("tools") and template.needs_descriptions:
        options["tools"] = [
            _with_descriptions(tool.declaration) for tool in read_tools(options["tools"]).values()
        ]
    return chat, options


def takes_one_call(probed: Probed) -> bool:
    return probed.writes_calls and not probed.template.shows_two_calls


def _in_call_order(messages: Sequence[Message], one_a_turn: bool) -> Iterator[Message]:
    """Sorts results into the order of their calls, since many templates write no ids.

    With `one_a_turn`, it also splits a turn with several calls into turns of one call, each followed by its
    result.
    """
    starts = [index for index, message in enumerate(messages) if message.get("role") != "tool" or not index]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        turn, *results = messages[start:end]
        calls = turn.get("tool_calls", [])
        places = {call.get("id"): place for place, call in enumerate(calls)}
        if len(places) == len(calls) and all(each.get("tool_call_id") in places for each in results):
            results.sort(key=lambda each: places[each.get("tool_call_id")])
        while one_a_turn and calls[1:] and results:
            yield from (turn | {"tool_calls": calls[:1]}, results.pop(0))
            turn = {"role": turn["role"], "content": "", "tool_calls": (calls := calls[1:])}
        yield from (turn, *results)


def _with_ids(messages: Iterable[Message], probed: Probed, format: Format) -> Iterable[Message]:
    """Gives each call an id that the template accepts.

    Results without an id are matched to calls in order.
    """
    pattern = (probed.format if probed.writes_calls and probed.format else format).id
    if not (pattern or probed.template.needs_ids):
        yield from messages
        return
    waiting: list[tuple[Any, Message]] = []  # the given id, and the call with its new one
    counter = itertools.count()
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for index, call in enumerate(message["tool_calls"]):
                number = next(counter)
                calls.append(
                    call | {"id": _id_of(call, pattern, number, index if probed.writes_calls else number)}
                )
            waiting = [(old.get("id"), new) for old, new in zip(message["tool_calls"], calls, strict=True)]
            message = message | {"tool_calls": calls}
        elif message.get("role") == "tool":
            given = message.get("tool_call_id")
            if pair := next((pair for pair in waiting if given in (None, pair[0]) or pair[0] is None), None):
                waiting.remove(pair)
                message = {"name": pair[1]["function"]["name"]} | message | {"tool_call_id": pair[1]["id"]}
        yield message


def _id_of(call: Message, pattern: str, place: int, number: int) -> str:
    """The call's own id if it fits `pattern`, and else a new one.

    `place` is the call's index in the whole chat, and `number` is the index that the format writes.
    """
    given, name = call.get("id"), call["function"]["name"]
    if given and (
        pattern in ("", parts.ID)
        or (pattern == parts.SHORT_ID and re.fullmatch(parts.pattern_of(pattern), given))
    ):
        return given
    return parts.written(pattern or parts.ID, name, parts.short_id((place, given)), number)


def _turn(message: Message, probed: Probed, format: Format, first_number: int) -> Message:
    template, calls = probed.template, message.get("tool_calls", [])
    thought, text = thought_and_text(message)
    if not (calls or thought):
        return {name: "" for name in THINKING_FIELDS if name in template.empty_message} | message
    has_text = text or (thought and format.thinking and not template.thinking_field)
    if calls and (not probed.writes_calls or (has_text and not template.shows_calls_beside_text)):
        text, message = (
            _joined(text, format.text_gap, write_calls(calls, format.forms[0], first_number)),
            dict(message),
        )
        del message["tool_calls"]
    elif calls:
        listed = [
            call
            | {
                "function": call["function"]
                | {"arguments": template.arguments(call["function"]["arguments"])}
            }
            for call in calls
        ]
        message = message | {"tool_calls": listed}
        if thought and isinstance(text, str) and text and not template.takes_text_and_thinking:
            thought, text = f"{thought}\n\n{text}", ""
    message = (
        template.empty_message
        | message
        | {"content": text or (template.empty_message["content"] if calls else "")}
    )
    field, thinking = template.thinking_field, format.thinking
    if not thought or not (field or thinking):
        return message
    if field not in (None, "content"):
        return message | {field: thought}
    message = {name: value for name, value in message.items() if name not in THINKING_FIELDS}
    if field or thinking is None:
        return message | {"content": chunks(thought, "") + (_parts(text) if text else [])}
    return message | {
        "content": _joined(f"{thinking.start}\n{thought}\n{thinking.end}{format.gap}", "", text)
    }


def _result(message: Message, template: Template) -> Message:
    """Converts a result to JSON text if the template would fail on its type, or write nothing for it."""
    content = message["content"]
    if isinstance(content, str) or (template.shows_results and type(content) in template.result_types):
        return message
    return message | {"content": json.dumps(content, ensure_ascii=False)}


def _results_from_user(chat: list[Message]) -> list[Message]:
    """Turns results into user messages. Adjacent ones are merged, as roles may have to alternate."""
    result: list[Message] = []
    for is_tool, group in itertools.groupby(chat, lambda message: message.get("role") == "tool"):
        if is_tool:
            lines = (line for each in group for line in (RESULT_TAGS[0], each["content"], RESULT_TAGS[1]))
            result.append({"role": "user", "content": "\n".join(lines)})
        else:
            result += group
    return result


def _declared(tools: Any, format: Format) -> str:
    lines = [
        json.dumps(tool.declaration["function"], ensure_ascii=False) for tool in read_tools(tools).values()
    ]
    example = write_calls([_EXAMPLE], format.forms[0])
    return "\n".join(["You can call these tools:", *lines, "", "To call one, write:", example])


def _with_descriptions(declaration: Message) -> Message:
    function = declaration["function"]
    properties = {
        key: {"description": "", **each} for key, each in function["parameters"].get("properties", {}).items()
    }
    return declaration | {
        "function": function | {"parameters": function["parameters"] | {"properties": properties}}
    }


def _with_preface(chat: list[Message], text: str, template: Template) -> list[Message]:
    first, *rest = chat
    if first.get("role") == "system":
        return [first | {"content": _joined(first["content"], "\n\n", text)}, *rest]
    if template.shows_system:
        return [{"role": "system", "content": text}, *chat]
    return [first | {"content": _joined(text, "\n\n", first["content"])}, *rest]


def _joined(first: Any, gap: str, second: Any) -> Any:
    """Joins two contents with `gap`. Each is a string or a list of parts."""
    if not (first and second):
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + gap + second
    return [*_parts(first), *_parts(gap) * bool(gap), *_parts(second)]


def _parts(content: Any) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
