"""Converts anything that `json_schema` accepts, such as a Python type, to a JSON Schema.

The standard library's own types need no Pydantic. Any other type, at whatever depth, is handed to Pydantic.
"""

import collections.abc
import dataclasses
import enum
import functools
import json
import types
import typing
import warnings
from typing import Any, NoReturn, Protocol, TypeAlias

from jfsm._errors import Error, LimitError, UnsupportedError
from jfsm.schema.read.dialects import Dialect, DialectName
from jfsm.schema.read.envelopes import unwrapped
from jfsm.schema.read.mistakes import refuse_data


@typing.runtime_checkable
class TypeForm(Protocol):
    """A type that is not a class, such as `Literal["a"]` or `int | None`. All that they share is `|`."""

    def __or__(self, other: Any, /) -> object: ...


Schema = dict[str, Any]
SchemaLike: TypeAlias = Schema | bool | str | bytes | type | TypeForm

_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string", type(None): "null"}
_LISTS = (list, collections.abc.Sequence)
_DICTS = (dict, collections.abc.Mapping)
_UNIONS = (typing.Union, types.UnionType)


def to_schema(schema: SchemaLike, dialect: DialectName = None, *, readable: bool = False) -> Schema | bool:
    """The JSON Schema for a dict, a boolean, JSON text, a Pydantic model or a Python type.

    A `readable` one is for a prompt, and lacks the patterns in which jfsm restates Pydantic's rules.
    """
    if isinstance(schema, str | bytes):
        schema = _loads(schema)
        if not isinstance(schema, dict | bool):
            raise Error(f"A schema is a JSON object or a boolean, not {type(schema).__name__}.")
    if isinstance(schema, dict | bool):
        schema = unwrapped(schema)
        if isinstance(schema, dict) and not Dialect(dialect).is_literal:
            refuse_data(schema)
        return schema
    if not is_type(schema):
        raise Error(
            "A schema is a dict, a boolean, JSON text, a Pydantic model or a Python type, "
            f"not a value of type {type(schema).__name__}."
        )
    return _SchemaBuilder(readable).document(schema)


def _loads(text: str | bytes) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a JSON number")

    try:
        return json.loads(text, parse_constant=refuse, object_pairs_hook=_members)
    except ValueError as error:
        raise Error(f"The schema is not valid JSON: {error}.") from None
    except RecursionError:
        raise LimitError("The schema is nested too deeply for Python's JSON parser. Flatten it.") from None


def _members(pairs: list[tuple[str, Any]]) -> Schema:
    members = dict(pairs)
    if lost := [key for key, value in pairs if members[key] != value]:
        message = (
            f"Some of the schema is not enforced. An object has `{lost[0]}` twice, and only the last counts."
        )
        warnings.warn(message, stacklevel=1)
    return members


def is_type(value: Any) -> bool:
    return (
        isinstance(value, type | typing.NewType)
        or typing.get_origin(value) is not None
        or type(value).__name__ == "TypeAliasType"
    )


def arguments_of(hint: Any) -> list[Any]:
    return [type(None) if argument is None else argument for argument in typing.get_args(hint)]


def kind_of(hint: Any) -> str:
    """Classifies a type, as "list" or "record" for example, for both building its schema and parsing it."""
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any or hint is object:
        return "any"
    if origin is typing.Literal:
        return "literal"
    if origin in _UNIONS:
        return "union"
    if origin in _LISTS or (origin is tuple and (hint in (tuple, typing.Tuple) or ... in arguments)):  # noqa: UP006
        return "list"
    if origin is tuple:
        return "tuple"
    if origin in _DICTS and (not arguments or (len(arguments) == 2 and arguments[0] is str)):
        return "dict"
    if isinstance(hint, type):
        if hint in _SCALARS:
            return "scalar"
        if issubclass(hint, enum.Enum):
            return "literal"
        # A TypedDict may be from `typing` or from `typing_extensions`.
        is_record = hasattr(hint, "__required_keys__") or dataclasses.is_dataclass(hint)
        if is_record and not _is_written_for_pydantic(hint):
            return "record"
    return "pydantic"


def _is_written_for_pydantic(record: Any) -> bool:
    """Whether it has rules that the types of its fields do not show: a config, an alias or a `Field`."""
    if hasattr(record, "__pydantic_fields__") or hasattr(record, "__pydantic_config__"):
        return True
    defaults = [field.default for field in getattr(record, "__dataclass_fields__", {}).values()]
    notes = [note for hint, _ in fields_of(record).values() for note in getattr(hint, "__metadata__", ())]
    has_alias = any(getattr(note, "validation_alias", None) for note in notes)
    return has_alias or any(type(default).__name__ == "FieldInfo" for default in defaults)


def options_of(hint: Any) -> list[tuple[Any, Any]]:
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
def fields_of(record: Any) -> dict[str, tuple[Any, bool]]:
    """The type of each field of a dataclass or a TypedDict, and whether it is required."""
    try:
        hints = typing.get_type_hints(record, localns={record.__name__: record}, include_extras=True)
    except (AttributeError, NameError, SyntaxError, TypeError) as error:
        raise Error(f"The annotations of {record.__name__} cannot be resolved: {error}.") from None
    fields = {}
    for name, hint in hints.items():
        if dataclasses.is_dataclass(record):
            field = record.__dataclass_fields__.get(name)
            if field and field.init and (typing.get_origin(hint) or hint) is not typing.ClassVar:
                required = field.default is field.default_factory is dataclasses.MISSING
                fields[name] = _unqualified(
                    hint.type if isinstance(hint, dataclasses.InitVar) else hint, required
                )
        else:
            fields[name] = _unqualified(hint, name in record.__required_keys__)
    return fields


def _unqualified(hint: Any, required: bool) -> tuple[Any, bool]:
    """Strips qualifiers such as `NotRequired` and `Final`. Returns the type, and whether it is required."""
    origin, arguments = typing.get_origin(hint), arguments_of(hint)
    if origin is typing.Annotated:
        inner, required = _unqualified(arguments[0], required)
        return typing.Annotated[inner, *hint.__metadata__], required
    # By name, since `ReadOnly` may be from `typing` or from `typing_extensions`.
    name = repr(origin).removeprefix("typing.").removeprefix("typing_extensions.")
    if name in ("Required", "NotRequired", "ReadOnly", "Final"):
        return _unqualified(arguments[0], {"Required": True, "NotRequired": False}.get(name, required))
    return hint, required


def adapter_for(hint: Any) -> Any:
    try:
        import pydantic
        import pydantic_core
    except ImportError:
        raise UnsupportedError(f"The type {hint!r} needs Pydantic: `pip install pydantic`.") from None
    try:
        return pydantic.TypeAdapter(hint)
    except pydantic.PydanticUserError as error:
        raise UnsupportedError(
            f"The type {hint!r} has no JSON form. Pydantic says: {error.message}"
        ) from None
    except (pydantic_core.SchemaError, TypeError) as error:
        raise Error(f"The type {hint!r} is not valid. Pydantic says: {error}") from None


class _SchemaBuilder:
    """Walks a type. Records go into `$defs`, so that they may refer to themselves."""

    def __init__(self, readable: bool) -> None:
        self._readable = readable
        self._definitions: Schema = {}
        self._names: dict[Any, str] = {}

    def document(self, hint: Any) -> Schema:
        schema = self._schema(hint)
        if self._readable and kind_of(hint) == "record":
            name = self._names[hint]
            if json.dumps(schema["$ref"]) not in json.dumps(
                self._definitions
            ):  # a prompt is plainer without it
                schema = self._definitions.pop(name)
        return {**schema, "$defs": self._definitions} if self._definitions else schema

    def _schema(self, hint: Any) -> Schema:
        arguments = arguments_of(hint)
        match kind_of(hint):
            case "any":
                return {}
            case "scalar":
                return {"type": _SCALARS[hint]}
            case "literal":
                return {"enum": [data for _, data in options_of(hint)]}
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
        adapter = adapter_for(hint)
        from jfsm.schema.python.pydantic_types.generator import json_schema_of  # it imports Pydantic

        prefix = f"{len(self._definitions)}." if self._definitions else ""
        schema = json_schema_of(adapter, f"#/$defs/{prefix}{{model}}", readable=self._readable)
        self._definitions |= {prefix + name: each for name, each in schema.pop("$defs", {}).items()}
        return schema

    def _define(self, record: Any) -> str:
        name = record.__name__
        while name in self._definitions:
            name += "_"
        self._names[record] = name
        fields = fields_of(record)
        definition = self._definitions[name] = {"type": "object"}
        definition |= {
            "properties": {key: self._schema(hint) for key, (hint, _) in fields.items()},
            "required": [key for key, (_, required) in fields.items() if required],
            "additionalProperties": False,
        }
        return name
