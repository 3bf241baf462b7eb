"""Tools as users give them: declarations, types and functions."""

import inspect
import json
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from jfsm._errors import Error, raised_by
from jfsm.automata import Automaton
from jfsm.schema import SchemaLike, schema_text
from jfsm.schema.read.envelopes import unwrapped

ToolLike: TypeAlias = Mapping[str, Any] | type | Callable[..., object]

_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
_MAX_INLINED = 3  # levels of definitions, since each may multiply a declaration's length


class Tool(NamedTuple):
    name: str
    schema: SchemaLike
    declaration: dict[str, Any]  # as chat templates take it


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
        (given[key] for key in ("function", "toolSpec") if isinstance(given.get(key), Mapping)), given
    )
    if not isinstance(name := inner.get("name"), str) or not name:
        raise Error(f"A declaration needs a `name`, as a string. This one has the keys {list(inner)}.")
    schema = unwrapped(dict(inner), is_tool=True)
    return Tool(name, schema, _without_automata(_filled(given, inner, name, schema)))


def _filled(given: Mapping[str, Any], inner: Mapping[str, Any], name: str, schema: Any) -> dict[str, Any]:
    if isinstance(given.get("function"), Mapping):
        filled = _declaration(name, inner.get("description"), schema)["function"]
        missing = {key: value for key, value in filled.items() if inner.get(key) is None}
        return {**given, "function": {**inner, **missing}}
    return _declaration(name, inner.get("description"), schema)


def _without_automata(part: Any) -> Any:
    """A template writes a declaration as JSON."""
    if isinstance(part, dict):
        return {key: _without_automata(value) for key, value in part.items()}
    if isinstance(part, list):
        return list(map(_without_automata, part))
    return {"type": "string"} if isinstance(part, Automaton) else part


def _from_python(given: Any) -> Tool:
    if not callable(given) or not str(name := getattr(given, "__name__", "")).isidentifier():
        raise Error(f"A tool is a declaration, or a type or a function that has a name, not {given!r}.")
    schema = given if isinstance(given, type) else _parameters(given)
    readable = json.loads(schema_text(schema))
    definitions = readable.pop("$defs", {})
    readable = _spelled_out(readable, definitions)
    if '"$ref"' in json.dumps(readable):
        readable["$defs"] = definitions
    description = readable.pop("description", None) or inspect.cleandoc(given.__doc__ or "")
    return Tool(name, schema, _declaration(name, description, readable))


def _spelled_out(part: Any, definitions: dict[str, Any], inside: tuple[str, ...] = ()) -> Any:
    """For the templates that describe a tool in their own words. They follow no `$ref`, and need a `type`."""
    if isinstance(part, list):
        return [_spelled_out(item, definitions, inside) for item in part]
    if not isinstance(part, dict):
        return part
    name = str(part.get("$ref")).removeprefix("#/$defs/")
    if name in definitions and name not in inside and len(inside) < _MAX_INLINED:
        beside = {key: value for key, value in part.items() if key != "$ref"}
        return _spelled_out(definitions[name] | beside, definitions, (*inside, name))
    kinds = set(map(type, part["enum"])) if isinstance(part.get("enum"), list) else set()
    typed = {"type": _TYPES[kinds.pop()]} if len(kinds) == 1 and kinds <= _TYPES.keys() else {}
    return typed | {key: _spelled_out(value, definitions, inside) for key, value in part.items()}


def _parameters(function: Callable[..., object]) -> type:
    """As a TypedDict. `*args` and `**kwargs` ask for nothing, and get nothing."""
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
        fields[name] = hint if is_required else typing.NotRequired[hint]
    return typing.cast(Any, typing.TypedDict)(function.__name__, fields)


def _declaration(name: str, description: str | None, schema: Any) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {"name": name, "description": description or "", "parameters": schema},
    }
