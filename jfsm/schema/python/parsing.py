"""From generated texts to objects."""

import contextlib
import enum
import json
import re
import reprlib
import typing
from collections.abc import Callable
from typing import Any

from jfsm._errors import Error
from jfsm.automata import Automaton, regex, to_pattern
from jfsm.schema.python.type_hints import (
    SchemaLike,
    adapter_for,
    arguments_of,
    fields_of,
    is_type,
    kind_of,
    options_of,
    to_schema,
)


def parser_for(form: SchemaLike | Automaton | re.Pattern[str]) -> Callable[[str], Any]:
    """A function from a text to its object. It raises ValueError for a text that has none."""
    if isinstance(form, Automaton | re.Pattern):
        return _groups_parser(form if isinstance(form, Automaton) else regex(form))
    return _json_parser(form)


def _groups_parser(automaton: Automaton) -> Callable[[str], dict[str, str | None]]:
    pattern = to_pattern(automaton)
    if pattern is None:
        raise Error(
            "Of automata, `parse` takes only those straight from `jfsm.regex`: a combination keeps no "
            "groups. For JSON, give it the schema or the type."
        )
    if not pattern.groupindex:
        raise Error("`parse` gives a pattern's named groups, and this one has none. Write `(?P<name>...)`.")

    def groups(text: str) -> dict[str, str | None]:
        # The automaton goes first, since `re` can take exponential time to refuse a text.
        if not (automaton.accepts(text) and (found := pattern.fullmatch(text))):
            raise Error(automaton.explain(text).removesuffix("."))
        return found.groupdict()

    return groups


def _json_parser(schema: Any) -> Callable[[str], Any]:
    if not is_type(schema):
        to_schema(schema)  # only to refuse what is no schema
        return json.loads
    if kind_of(schema) == "pydantic":
        return adapter_for(schema).validate_json
    if isinstance(schema, enum.EnumType):
        return lambda text: _member(schema, text)
    return lambda text: _value(schema, json.loads(text), "$")


def _member(options: Any, text: str) -> Any:
    """`json_schema` writes a member as JSON, and `choice` writes its value bare."""
    try:
        return _value(options, json.loads(text), "$")
    except ValueError:
        return _value(options, text, "$")


def _value(hint: Any, data: Any, path: str) -> Any:
    """`data` as a value of the type `hint`. Raises ValueError if it is not one."""
    arguments = arguments_of(hint)
    match kind_of(hint), data:
        case "any", _:
            return data
        case "pydantic", _:
            return adapter_for(hint).validate_json(json.dumps(data))
        case "scalar", _ if type(data) is hint:
            return data
        case "scalar", int() if hint is float and not isinstance(data, bool):
            return float(str(data))  # too many digits then give inf, as they do before a point
        case "literal", _:
            for member, written in options_of(hint):
                if written == data and isinstance(written, bool) == isinstance(data, bool):
                    return member
        case "union", _:
            for option in sorted(arguments, key=lambda option: option is not type(data)):
                with contextlib.suppress(ValueError):
                    return _value(option, data, path)
        case "list", list():
            item_hint = arguments[0] if arguments else Any
            items = [_value(item_hint, item, f"{path}[{index}]") for index, item in enumerate(data)]
            return tuple(items) if (typing.get_origin(hint) or hint) is tuple else items
        case "tuple", list() if len(data) == len(arguments):
            return tuple(
                _value(arguments[index], item, f"{path}[{index}]") for index, item in enumerate(data)
            )
        case "dict", dict():
            item_hint = arguments[1] if arguments else Any
            return {key: _value(item_hint, item, f"{path}.{key}") for key, item in data.items()}
        case "record", dict():
            fields = fields_of(hint)
            if {key for key, (_, required) in fields.items() if required} <= data.keys() <= fields.keys():
                return hint(
                    **{key: _value(fields[key][0], item, f"{path}.{key}") for key, item in data.items()}
                )
    raise Error(
        f"{reprlib.repr(data)} at {path} is not a valid {hint.__name__ if isinstance(hint, type) else hint}"
    )
