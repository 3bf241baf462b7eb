"""Reads whatever may stand as a schema, and turns JSON back into values of a Python type.

The standard library's own types need no Pydantic. Any other type, at whatever depth, is handed to it.
"""

import collections.abc
import dataclasses
import enum
import functools
import json
import types
import typing
from typing import Any, NoReturn

import jsonschema
import referencing

from jfsm._errors import Error, LimitError, UnsupportedError

Schema = dict[str, Any]

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_LISTS = (list, collections.abc.Sequence)
_DICTS = (dict, collections.abc.Mapping)
_UNIONS = (typing.Union, types.UnionType)


def to_schema(schema: Any) -> Schema | bool:
    """The JSON Schema for a dict, a boolean, JSON text, a Pydantic model or a Python type."""
    if isinstance(schema, str | bytes):
        schema = _loads(schema)
        if not isinstance(schema, dict | bool):
            raise Error(f"A schema is a JSON object or a boolean, not {type(schema).__name__}.")
    if isinstance(schema, dict | bool):
        return schema
    if not _is_type(schema):
        raise Error(
            "A schema is a dict, a boolean, JSON text, a Pydantic model or a Python type, "
            f"not a value of type {type(schema).__name__}."
        )
    return _Types().document(schema)


def parser(schema: Any) -> collections.abc.Callable[[str], Any]:
    """A function from JSON text to a value of the type, or to plain data for a schema. It raises ValueError."""
    document = to_schema(schema)
    if _is_type(schema) and _kind(schema) == "pydantic":
        return _adapter(schema).validate_json
    validator = _validator(document)
    walker = _Types()

    def parse(text: str) -> Any:
        data = json.loads(text)
        if error := jsonschema.exceptions.best_match(validator.iter_errors(data)):
            raise Error(f"{error.message}, at {error.json_path}")
        return walker.value(schema, data) if _is_type(schema) else data

    return parse


def _loads(text: str | bytes) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return json.loads(text, parse_constant=refuse)
    except ValueError as error:
        raise Error(f"The schema is not valid JSON: {error}.") from None
    except RecursionError:
        raise LimitError("The schema is nested too deeply for Python's JSON parser. Flatten it.") from None


def _validator(document: Schema | bool) -> Any:
    kind = jsonschema.validators.validator_for(document, jsonschema.Draft202012Validator)
    return kind(document, registry=referencing.Registry())  # an empty registry fetches nothing


def _is_type(value: Any) -> bool:
    return (
        isinstance(value, type | typing.NewType)
        or typing.get_origin(value) is not None
        or type(value).__name__ == "TypeAliasType"
    )


def _kind(hint: Any) -> str:
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any or hint is object:
        return "any"
    if origin is typing.Literal:
        return "literal"
    if origin in _UNIONS:
        return "union"
    if origin in _LISTS or (origin is tuple and (hint is tuple or ... in arguments)):
        return "list"
    if origin is tuple:
        return "tuple"
    if origin in _DICTS and (not arguments or arguments[0] is str):
        return "dict"
    if isinstance(hint, type):
        if hint in _SCALARS:
            return "scalar"
        if issubclass(hint, enum.Enum):
            return "literal"
        if hasattr(hint, "__required_keys__"):  # a TypedDict, from `typing` or `typing_extensions`
            return "record"
        if dataclasses.is_dataclass(hint) and not hasattr(hint, "__pydantic_fields__"):
            return "record"
    return "pydantic"


def _options(hint: Any) -> list[tuple[Any, Any]]:
    """The members of an Enum or a Literal, each with its JSON form."""
    members = typing.get_args(hint) or list(hint)
    try:
        return [
            (member, json.loads(json.dumps(getattr(member, "value", member), allow_nan=False)))
            for member in members
        ]
    except (TypeError, ValueError) as error:
        raise UnsupportedError(f"{hint!r} has a value that JSON cannot hold: {error}.") from None


@functools.lru_cache(maxsize=256)
def _fields(record: Any) -> dict[str, tuple[Any, bool]]:
    """The type of each field of a dataclass or a TypedDict, and whether it is required."""
    try:
        hints = typing.get_type_hints(record, localns={record.__name__: record}, include_extras=True)
    except NameError as error:
        raise Error(f"The annotations of {record.__name__} cannot be resolved: {error}.") from None
    fields = {}
    for name, hint in hints.items():
        if dataclasses.is_dataclass(record):
            field = record.__dataclass_fields__.get(name)
            if field and field.init and (typing.get_origin(hint) or hint) is not typing.ClassVar:
                required = field.default is field.default_factory is dataclasses.MISSING
                fields[name] = (hint.type if isinstance(hint, dataclasses.InitVar) else hint, required)
        elif (marker := typing.get_origin(hint)) in (typing.Required, typing.NotRequired):
            fields[name] = (typing.get_args(hint)[0], marker is typing.Required)
        else:
            fields[name] = (hint, name in record.__required_keys__)
    return fields


def _adapter(hint: Any) -> Any:
    try:
        import pydantic
    except ImportError:
        raise UnsupportedError(f"The type {hint!r} needs Pydantic: `pip install 'jfsm[pydantic]'`.") from None
    try:
        return pydantic.TypeAdapter(hint)
    except pydantic.PydanticUserError as error:
        raise UnsupportedError(
            f"The type {hint!r} has no JSON form. Pydantic says: {error.message}"
        ) from None


class _Types:
    """Walks a type. Records go into `$defs`, so that they may refer to themselves."""

    def __init__(self) -> None:
        self._definitions: Schema = {}
        self._names: dict[Any, str] = {}
        self._validators: dict[int, tuple[Any, Any]] = {}

    def document(self, hint: Any) -> Schema:
        schema = self._schema(hint)
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def _schema(self, hint: Any) -> Schema:
        arguments = [type(None) if argument is None else argument for argument in typing.get_args(hint)]
        match _kind(hint):
            case "any":
                return {}
            case "scalar":
                return {"type": _SCALARS[hint]}
            case "literal":
                return {"enum": [data for _, data in _options(hint)]}
            case "union":
                return {"anyOf": [self._schema(option) for option in arguments]}
            case "list":
                return {"type": "array", "items": self._schema(arguments[0] if arguments else Any)}
            case "tuple":
                items = {"prefixItems": [self._schema(item) for item in arguments]} if arguments else {}
                return {"type": "array", **items, "minItems": len(arguments), "maxItems": len(arguments)}
            case "dict":
                values = self._schema(arguments[1]) if arguments else True
                return {"type": "object", "additionalProperties": values or True}
            case "record":
                return {"$ref": f"#/$defs/{self._names.get(hint) or self._define(hint)}"}
        adapter = _adapter(hint)
        from jfsm.schema.pydantic_schema import json_schema_of  # it imports Pydantic

        prefix = f"{len(self._definitions)}." if self._definitions else ""
        schema = json_schema_of(adapter, f"#/$defs/{prefix}{{model}}")
        self._definitions |= {prefix + name: each for name, each in schema.pop("$defs", {}).items()}
        return schema

    def _define(self, record: Any) -> str:
        name = record.__name__
        while name in self._definitions:
            name += "_"
        self._names[record] = name
        fields = _fields(record)
        definition = self._definitions[name] = {"type": "object"}
        definition |= {
            "properties": {key: self._schema(hint) for key, (hint, _) in fields.items()},
            "required": [key for key, (_, required) in fields.items() if required],
            "additionalProperties": False,
        }
        return name

    def value(self, hint: Any, data: Any) -> Any:
        """`data`, which is valid under the schema of `hint`, as that type."""
        arguments = [type(None) if argument is None else argument for argument in typing.get_args(hint)]
        match _kind(hint):
            case "any":
                return data
            case "scalar":
                return hint(data) if hint in (int, float) else data
            case "literal":
                same = (
                    option
                    for option in _options(hint)
                    if isinstance(option[1], bool) == isinstance(data, bool)
                )
                return next(member for member, written in same if written == data)
            case "union":
                if type(data) in _SCALARS and type(data) in arguments:
                    return data
                return self.value(next(option for option in arguments if self._fits(option, data)), data)
            case "list":
                items = [self.value(arguments[0] if arguments else Any, item) for item in data]
                return tuple(items) if (typing.get_origin(hint) or hint) is tuple else items
            case "tuple":
                return tuple(map(self.value, arguments, data))
            case "dict":
                return {
                    key: self.value(arguments[1] if arguments else Any, item) for key, item in data.items()
                }
            case "record":
                return hint(**{key: self.value(_fields(hint)[key][0], item) for key, item in data.items()})
        return _adapter(hint).validate_json(json.dumps(data))

    def _fits(self, hint: Any, data: Any) -> bool:
        if id(hint) not in self._validators:  # not every type can be hashed
            self._validators[id(hint)] = (hint, _validator(_Types().document(hint)))
        return self._validators[id(hint)][1].is_valid(data)
