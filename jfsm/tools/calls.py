"""`tool_calls`, which reads its arguments and builds the constraint."""

import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jfsm._errors import Error, UnsatisfiableError, UnsupportedError, raised_by
from jfsm.automata.core.budget import collector_paused, showing_progress
from jfsm.grammars.values.forms import Value
from jfsm.schema import Documents, SchemaOptions, documents_of, left_out
from jfsm.tokens import VocabularyLike, named_ids, to_vocabulary
from jfsm.tools import parts
from jfsm.tools.constraint import ToolCalls, TurnSpec
from jfsm.tools.declarations import Tool, ToolLike, read_tools
from jfsm.tools.formats import FORMATS, Format
from jfsm.tools.notations import check_writable
from jfsm.tools.probing import format_of
from jfsm.tools.tags import tags_of
from jfsm.tools.turn import TurnRules

_CHOICES = ("auto", "required", "none")


def tool_calls(
    tools: Iterable[ToolLike],
    format: VocabularyLike | str,
    *,
    choice: str | Mapping[str, Any] = "auto",
    max_calls: int | None = None,
    text_with_calls: bool | None = None,
    thinking: bool = True,
    chat_options: Mapping[str, Any] | None = None,
    dialect: Literal["json-schema", "openapi"] | None = None,
    additional_properties: bool = False,
    key_order: Literal["required", "any", "declared"] = "any",
    max_depth: int | None = None,
    max_free_depth: int | None = None,
    max_length: int | None = None,
    max_items: int | None = None,
) -> ToolCalls:
    """One turn of an assistant, whose calls are valid and in the model's own format.

    `generate` declares the tools to the model, if its prompt is a chat, and `generation.parse` turns the turn
    into a message. The options from `dialect` on are those of `json_schema`, but arguments may come in any
    order unless `key_order` says otherwise.

    Args:
        tools: Declarations, custom tools, Pydantic models or other record types, and functions with type
            annotations.
        format: `params` or a tokenizer, whose chat template shows the format; or a format's name.
        choice: "auto" allows calls, "required" needs one, "none" allows none, and a tool's name needs a call
            of that tool. OpenAI's forms are taken too, and among them `allowed_tools`.
        max_calls: The most in a turn. None is any number, or one if `choice` names a tool.
        text_with_calls: Whether a turn with calls may have text too. None is yes for "auto" alone.
        thinking: Whether the turn may begin with the format's thinking. Pass False with `think_until`.
        chat_options: For the template, such as `{"enable_thinking": False}`. `generate` uses them too.

    Raises:
        UnsupportedError: If the template's format is unknown, or cannot write a tool.
        Error: If a tool or `choice` is not valid, or two tools have the same name.

    Example:
        >>> def add(a: int, b: int): ...
        >>> calls = jfsm.tool_calls([add], "pythonic", choice="required")
        >>> calls.accepts("[add(a=1, b=2)]"), calls.accepts("[add(a=1)]")
        (True, False)
    """
    known = read_tools(tools)
    chosen, rules = _read_rules(known, choice, max_calls, text_with_calls, thinking)
    found, tokens = _read_format(format, chat_options)
    bounds = max_depth, max_free_depth, max_length, max_items
    options = SchemaOptions(
        dialect, additional_properties, key_order, "compact", *bounds, sorts_keys=found.sorts_keys
    )
    schemas = {}
    with showing_progress("reading the tools"), collector_paused():
        for tool in chosen:
            with raised_by(f"Tool {tool.name!r}"):
                _check_name(tool.name, found)
                schemas[tool.name] = _objects_of(documents_of(tool.schema, options))
                check_writable(schemas[tool.name].value, found.forms[0])
            for notice in schemas[tool.name].notices:
                warnings.warn(f"Tool {tool.name!r}: {notice}", stacklevel=2)
        declarations = [tool.declaration for tool in known.values()]
        custom = {name: tool.grammar for name, tool in known.items() if tool.is_custom}
        calls = ToolCalls(
            TurnSpec(declarations, custom, schemas, rules, found, tokens, dict(chat_options or {}))
        )
    for notice in left_out(calls._omissions):
        warnings.warn(notice, stacklevel=2)
    return calls


def _read_rules(
    tools: dict[str, Tool], choice: Any, max_calls: Any, text_with_calls: Any, thinking: Any
) -> tuple[list[Tool], TurnRules]:
    if max_calls is not None and (
        isinstance(max_calls, bool) or not isinstance(max_calls, numbers.Integral) or int(max_calls) < 1
    ):
        raise Error(f"`max_calls` must be None or an integer from 1 up, not {max_calls!r}.")
    if not isinstance(thinking, bool) or not isinstance(text_with_calls, bool | None):
        raise Error("`thinking` must be True or False, and `text_with_calls` one of those or None.")
    mode, names = _read_choice(choice, tools)
    if unknown := [name for name in names if not isinstance(name, str) or name not in tools]:
        raise Error(
            f"`choice` must be one of {_CHOICES} or a tool's name, not {unknown[0]!r}. "
            f"The tools are {[*tools]}."
        )
    if mode == "required" and not names:
        raise UnsatisfiableError('choice="required" needs a call, and the list of tools is empty.')
    most, must_call = max_calls or (1 if mode == "one" else None), mode in ("required", "one")
    with_text = not must_call if text_with_calls is None else text_with_calls
    rules = TurnRules(bool(names), must_call, most and int(most), with_text, thinking)
    return [tools[name] for name in dict.fromkeys(names)], rules


def _read_choice(choice: Any, tools: dict[str, Tool]) -> tuple[str, list[Any]]:
    """One of `_CHOICES` or "one", and the names of the tools that may be called."""
    if isinstance(choice, str) and choice in _CHOICES:
        if choice in tools:
            warnings.warn(f"choice={choice!r} does not mean the tool of that name.", stacklevel=4)
        return choice, [] if choice == "none" else list(tools)
    if not (isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"):
        return "one", [_name_in(choice)]
    # OpenAI's Chat Completions nest the fields that its Responses have at the top.
    inner = choice.get("allowed_tools", choice)
    mode, listed = (
        (inner.get("mode", "auto"), inner.get("tools")) if isinstance(inner, Mapping) else (None, None)
    )
    if mode not in ("auto", "required") or not isinstance(listed, list | tuple):
        raise Error(
            f'`allowed_tools` needs a list of `tools`, and a `mode` of "auto" or "required": {choice!r}.'
        )
    return mode, list(map(_name_in, listed))


def _name_in(choice: Any) -> Any:
    inner = choice.get("function", choice.get("custom", choice)) if isinstance(choice, Mapping) else None
    return inner.get("name", choice) if isinstance(inner, Mapping) else choice


def _read_format(format: Any, chat_options: Any) -> tuple[Format, tuple[str, ...] | None]:
    if not isinstance(chat_options, Mapping | None):
        raise Error(f"`chat_options` must be a dict, not {type(chat_options).__name__}.")
    if not isinstance(format, str):
        with raised_by("`format`"):
            vocabulary = to_vocabulary(format)
        found = format_of(vocabulary, chat_options or {})
        return found, tuple(tag for tag in tags_of(found) if tag in named_ids(vocabulary))
    if format not in FORMATS:
        raise Error(
            f"No format is named {format!r}. Give `params`, a tokenizer or one of {', '.join(FORMATS)}."
        )
    return FORMATS[format], None


def _check_name(name: str, format: Format) -> None:
    """A name cannot hold the character that ends it, nor begin the thinking or an answer."""
    reserved = '"\\'
    for form in format.forms:
        after = form.arguments.none[:1] + form.arguments.first_key[:1] if form.arguments else "{"
        reserved += parts.written(form.name_end, name)[:1] or after
        head = parts.written(form.start) + name + parts.written(form.name_end, name)
        others = format.answer_start, *(format.thinking or ())[:1], *(format.preamble or ())[:1]
        if any(other and name in other and head.startswith(other) for other in others):
            raise UnsupportedError("In this format its name begins a message that is not a call.")
    if bad := [character for character in name if character in reserved or not character.isprintable()]:
        raise UnsupportedError(f"Its name holds {bad[0]!r}, which this format cannot write there.")


def _objects_of(documents: Documents) -> Documents:
    if not documents.value.objects:
        raise UnsatisfiableError("Arguments are an object, and no object is valid under its schema.")
    return documents._replace(value=Value(objects=documents.value.objects))
