"""From generated texts to objects."""

import contextlib
import enum
import json
import reprlib
import typing
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool

from jfsm._errors import Error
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


def parse_rows(
    schema: SchemaLike,
    texts: str | list[Any],
    out_of_tokens: Bool[np.ndarray, "*batch"],
    matched: Bool[np.ndarray, "*batch"],
) -> Any:
    """Parses nested lists of texts, and keeps their shape."""
    parse = _parser(schema)

    def parse_at(row: tuple[int, ...], text: Any) -> Any:
        if not isinstance(text, str):
            return [parse_at((*row, index), each) for index, each in enumerate(text)]
        name = f"Row {row[0] if len(row) == 1 else row}" if row else "The text"
        advice = "Raise `max_tokens`, or pass `close_in_budget=True`."
        if out_of_tokens[row] and not matched[row]:
            raise Error(f"{name} was cut off before its end. {advice}")
        try:
            return parse(text)
        except ValueError as error:
            if out_of_tokens[row]:
                raise Error(f"{name} ran out of tokens, and does not parse: {error}. {advice}") from error
            raise Error(f"{name} does not parse: {error}") from error

    return parse_at((), texts)


def _parser(schema: Any) -> Callable[[str], Any]:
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
