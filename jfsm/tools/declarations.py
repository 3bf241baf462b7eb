"""Reads tools in the forms that users give: JSON declarations, record types and Python functions."""

import contextlib
import functools
import inspect
import json
import operator
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from jfsm._errors import Error, UnsupportedError, raised_by
from jfsm.automata import Automaton, special_names
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core.budget import Budget
from jfsm.automata.frontends import rust_pattern
from jfsm.grammars import Grammar, pushdown_of
from jfsm.schema import SchemaLike, from_lark, schema_text
from jfsm.schema.read.envelopes import unwrapped
from jfsm.tools.formats import CUSTOM_KEY

ToolLike: TypeAlias = Mapping[str, Any] | type | Callable[..., object]

_SECTION = re.compile(r"(?m)^(?:Args|Returns|Raises):\n(?:(?:[ \t].*)?(?:\n|\Z))*")  # of a docstring
_CHOICES = re.compile(r"(?i)\s*\(choices:\s*(\[.*\])\)\s*$")  # at the end of a parameter's description
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_MAX_INLINED = 3  # levels of definitions, since each may multiply a declaration's length


class Tool(NamedTuple):
    name: str
    schema: SchemaLike
    declaration: dict[str, Any]  # as chat templates take it
    is_custom: bool = False  # Its input is one text, which the model writes as the argument `CUSTOM_KEY`.
    grammar: Grammar | None = None  # of that text, if it nests


def read_tools(tools: Iterable[ToolLike]) -> dict[str, Tool]:
    if isinstance(tools, str | bytes | Mapping | type) or not isinstance(tools, Iterable):
        raise Error(
            f"`tools` must be a list of declarations, types or functions, not {type(tools).__name__}."
        )
    found: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        with raised_by(f"Tool {index}"):
            tool = _declared(given) if isinstance(given, Mapping) else _from_python(given)
        if found.setdefault(tool.name, tool) is not tool:
            raise Error(f"Two tools have the name {tool.name!r}. A call could not tell them apart.")
    return found


def _declared(given: Mapping[str, Any]) -> Tool:
    inner: Any = next(
        (given[key] for key in ("function", "toolSpec", "custom") if isinstance(given.get(key), Mapping)),
        given,
    )
    if not isinstance(name := inner.get("name"), str) or not name:
        raise Error(f"A declaration needs a `name`, as a string. This one has the keys {list(inner)}.")
    # Anthropic's "custom" tools are functions, and have a schema.
    if given.get("type") == "custom" and not inner.keys() & {"input_schema", "parameters"}:
        return _custom(name, inner.get("description"), inner.get("format") or {"type": "text"})
    schema = unwrapped(dict(inner), is_tool=True)
    return Tool(name, schema, _without_automata(_filled(given, inner, name, schema)))


def _custom(name: str, description: str | None, format: Any) -> Tool:
    """Reads a custom tool.

    Templates know only functions, so it is declared as one with one string argument.
    """
    language: Automaton | Grammar | None = None
    if isinstance(format, Automaton | Grammar):
        language, about = format, "The tool's input."
    elif isinstance(format, Mapping) and format.get("type") == "text":
        about = "The tool's input, as free text."
    elif isinstance(format, Mapping) and format.get("type") == "grammar":
        # OpenAI's Chat Completions nest the grammar, and its Responses do not.
        grammar = format.get("grammar", format)
        syntax, definition = (
            grammar.get(key) if isinstance(grammar, Mapping) else None for key in ("syntax", "definition")
        )
        if syntax not in ("lark", "regex") or not isinstance(definition, str):
            raise UnsupportedError('Its grammar needs a `definition`, and a `syntax` of "lark" or "regex".')
        # OpenAI reads both as llguidance does, in which a pattern has Rust's syntax.
        if syntax == "lark":
            language = from_lark(definition, dialect="llguidance")
        else:
            language = Automaton(determinize(rust_pattern.parse(definition, "", budget := Budget()), budget))
        kind = "Lark grammar" if syntax == "lark" else "regex"
        about = f"The tool's input. It must match this {kind}:\n{definition}"
    else:
        raise UnsupportedError(
            f'Its `format` must have the type "text" or "grammar", or be a constraint: {format!r}.'
        )

    pushdown = pushdown_of(language)
    if language is not None and (pushdown.specials if pushdown else special_names(language)):  # type: ignore[arg-type]
        raise UnsupportedError("Its grammar holds a special token, and its input is a string.")

    def parameters(text: Any) -> dict[str, Any]:
        return {"type": "object", "properties": {CUSTOM_KEY: text}, "required": [CUSTOM_KEY]}

    declaration = _declaration(name, description, parameters({"type": "string", "description": about}))
    grammar = language if isinstance(language, Grammar) else None
    schema = parameters(language if isinstance(language, Automaton) else {"type": "string"})
    return Tool(name, schema | {"additionalProperties": False}, declaration, True, grammar)


def _filled(given: Mapping[str, Any], inner: Mapping[str, Any], name: str, schema: Any) -> dict[str, Any]:
    if isinstance(given.get("function"), Mapping):
        filled = _declaration(name, inner.get("description"), schema)["function"]
        missing = {key: value for key, value in filled.items() if inner.get(key) is None}
        return {**given, "function": {**inner, **missing}}
    return _declaration(name, inner.get("description"), schema)


def _without_automata(part: Any) -> Any:
    """Replaces each `Automaton` with a string schema, so that a template can write the result as JSON."""
    if isinstance(part, dict):
        return {key: _without_automata(value) for key, value in part.items()}
    if isinstance(part, list):
        return list(map(_without_automata, part))
    return {"type": "string"} if isinstance(part, Automaton) else part


def _from_python(given: Any) -> Tool:
    if not callable(given) or not str(name := getattr(given, "__name__", "")).isidentifier():
        raise Error(f"A tool is a declaration, or a type or a function that has a name, not {given!r}.")
    from transformers.utils import chat_template_utils  # It takes a second to import.

    text = inspect.cleandoc(given.__doc__ or "") if isinstance(given, type) else inspect.getdoc(given) or ""
    _, described, returns = chat_template_utils.parse_google_format_docstring(
        "\n".join(["", *_SECTION.findall(text)])
    )
    schema = given if isinstance(given, type) else _parameters(given, described)
    readable = json.loads(schema_text(schema))
    definitions = readable.pop("$defs", {})
    readable = _with_refs_inlined(readable, definitions)
    if '"$ref"' in json.dumps(readable):
        readable["$defs"] = definitions
    for key, parameter in readable.get("properties", {}).items():
        if key in described and isinstance(parameter, dict):
            parameter.setdefault("description", _with_choices(described[key])[0])
    description = readable.pop("description", None)
    if not isinstance(given, type):
        readable = {
            key: readable[key]
            for key in ("type", "properties", "required", "$defs")
            if readable.get(key, []) != []
        }
    declaration = _declaration(
        name,
        _SECTION.sub("", text).strip() if described or returns else description or text,
        {"type": "object", "properties": {}} | readable,
    )
    # `get_json_schema` takes only a function that is fully documented, with simple types.
    with contextlib.suppress(Exception):
        declaration["function"]["return"] = chat_template_utils.get_json_schema(given)["function"]["return"]
    return Tool(name, schema, declaration)


def _with_refs_inlined(part: Any, definitions: dict[str, Any], inside: tuple[str, ...] = ()) -> Any:
    """Inlines `$ref`s, and adds a `type` to each `enum`.

    Some templates describe a tool in their own words. They follow no `$ref`, and need a `type`.
    """
    if isinstance(part, list):
        return [_with_refs_inlined(item, definitions, inside) for item in part]
    if not isinstance(part, dict):
        return part
    name = str(part.get("$ref")).removeprefix("#/$defs/")
    if name in definitions and name not in inside and len(inside) < _MAX_INLINED:
        beside = {key: value for key, value in part.items() if key != "$ref"}
        return _with_refs_inlined(definitions[name] | beside, definitions, (*inside, name))
    kinds = set(map(type, part["enum"])) if isinstance(part.get("enum"), list) else set()
    typed = {"type": _TYPES[kinds.pop()]} if len(kinds) == 1 and kinds <= _TYPES.keys() else {}
    return _with_plain_union(
        typed | {key: _with_refs_inlined(value, definitions, inside) for key, value in part.items()}
    )


def _with_plain_union(schema: dict[str, Any]) -> dict[str, Any]:
    """Simplifies an `anyOf` as `transformers` would declare it: `int | None` is a `nullable` integer."""
    if not isinstance(options := schema.get("anyOf"), list) or not all(
        isinstance(each, dict) for each in options
    ):
        return schema
    others = [each for each in options if each != {"type": "null"}]
    if len(others) > 1 and all(each.keys() == {"type"} and isinstance(each["type"], str) for each in others):
        others = [{"type": sorted(each["type"] for each in others)}]
    union = others[0] if len(others) == 1 else {"anyOf": others}
    nullable = {"nullable": True} if {"type": "null"} in options else {}
    return union | nullable | {key: value for key, value in schema.items() if key != "anyOf"}


def _parameters(function: Callable[..., object], described: Mapping[str, str]) -> type:
    """A function's parameters as a TypedDict. `*args` and `**kwargs` are left out."""
    try:
        parameters = inspect.signature(function).parameters
        # The return type is left out, since it may name what is imported only for a type checker.
        given = {
            name: each.annotation for name, each in parameters.items() if each.annotation is not each.empty
        }
        scope = getattr(inspect.unwrap(function), "__globals__", {})
        hints = typing.get_type_hints(
            types.SimpleNamespace(__annotations__=given), scope, include_extras=True
        )
    except (AttributeError, NameError, SyntaxError, TypeError, ValueError) as error:
        raise Error(f"The signature of {function.__name__} cannot be read: {error}.") from None
    fields: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if name not in hints or parameter.kind is parameter.POSITIONAL_ONLY:
            raise Error(f"`{name}` of {function.__name__} needs a type annotation, and to be passed by name.")
        hint, is_required = hints[name], parameter.default is parameter.empty
        if type(parameter.default).__name__ == "FieldInfo":  # Pydantic's `Field(...)`
            hint, is_required = typing.Annotated[hint, parameter.default], parameter.default.is_required()
        if choices := _with_choices(described.get(name, ""))[1]:
            hint = _restricted_to(hint, choices)
        fields[name] = hint if is_required else typing.NotRequired[hint]
    return typing.cast(Any, typing.TypedDict)(function.__name__, fields)


def _with_choices(description: str) -> tuple[str, list[Any]]:
    """Splits off a suffix such as `(choices: ["a", "b"])`.

    If that is not JSON, it stays in the description.
    """
    if found := _CHOICES.search(description):
        with contextlib.suppress(ValueError):
            listed = [each.strip() if isinstance(each, str) else each for each in json.loads(found[1])]
            return description[: found.start()], listed
    return description, []


def _restricted_to(hint: Any, choices: list[Any]) -> Any:
    """The type hint restricted to `choices`. For a collection, the choices apply to its items."""
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return functools.reduce(operator.or_, [_restricted_to(each, choices) for each in inner])
    if origin is typing.Annotated or (origin and origin is not typing.Literal and len(inner) == 1):
        return origin[_restricted_to(inner[0], choices), *inner[1:]]
    if hint is list:
        return _restricted_to(list[Any], choices)
    is_scalar = origin is None and hint not in (type(None), dict, set, tuple)
    return typing.cast(Any, typing.Literal)[*choices] if is_scalar else hint


def _declaration(name: str, description: str | None, schema: Any) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {"name": name, "description": description or "", "parameters": schema},
    }
