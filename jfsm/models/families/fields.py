"""The fields of a `config.json`, each read as one type or refused by name."""

import textwrap
from collections.abc import Mapping
from typing import Any, TypeAlias

from jfsm._errors import Error, UnsupportedError
from jfsm.models.config import ACTIVATIONS

Fields: TypeAlias = Mapping[str, Any]


def size(fields: Fields, name: str, default: int | None = None, least: int = 1) -> int:
    value = fields.get(name, default)
    if type(value) is not int or value < least:
        kind = "a positive integer" if least == 1 else f"an integer from {least} up"
        raise Error(f"In config.json, {name} must be {kind}, not {value!r}.")
    return value


def flag(fields: Fields, name: str, default: bool = False) -> bool:
    value = fields.get(name, default)
    if value not in (True, False):
        raise Error(f"In config.json, {name} must be true or false, not {value!r}.")
    return bool(value)


def number(fields: Fields, name: str, default: float | None = None) -> float:
    value = fields.get(name, default)
    if not isinstance(value, int | float) or not value > 0:
        raise Error(f"In config.json, {name} must be a positive number, not {value!r}.")
    return float(value)


def optional_number(fields: Fields, name: str) -> float | None:
    return number(fields, name) if name in fields else None


def listed(fields: Fields, name: str, default: list[Any] | None = None) -> list[Any]:
    value = fields.get(name, default)
    if not isinstance(value, list):
        raise Error(f"In config.json, {name} must be a list, not {value!r}.")
    return value


def nested(fields: Fields, name: str) -> dict[str, Any]:
    value = fields.get(name) or {}
    if not isinstance(value, Mapping):
        raise Error(f"In config.json, {name} must be an object, not {value!r}.")
    return dict(value)


def activation(fields: Fields, name: str, default: str) -> str:
    value = fields.get(name, default)
    if not isinstance(value, str) or value not in ACTIVATIONS:
        raise unsupported(name, value, f"jfsm knows {', '.join(ACTIVATIONS)}.")
    return value


def multiple(fields: Fields, name: str, of: str) -> tuple[int, int]:
    """Two sizes. The second divides the first, and by default equals it."""
    whole = size(fields, name)
    if whole % (divisor := size(fields, of, whole)):
        raise Error(f"In config.json, {name}={whole} is not a multiple of {of}={divisor}.")
    return whole, divisor


def without_nulls(fields: Fields) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def refuse_ignored(fields: Fields, name: str) -> None:
    if fields.get(name) is not None:
        raise unsupported(name, fields[name], "transformers ignores it here. To do the same, set it to null.")


def refuse_other(fields: Fields, **expected: object) -> None:
    """Each of these fields must be left out, or hold the one value that jfsm implements."""
    for name, value in expected.items():
        if fields.get(name, value) != value:
            raise unsupported(name, fields[name], f"jfsm reads this model only with {value!r}.")


def unsupported(name: str, value: object, hint: str = "") -> UnsupportedError:
    shown = textwrap.shorten(repr(value), 200, placeholder=" ...")  # A config may list thousands of modules.
    return UnsupportedError(f"{name}={shown} in config.json is not supported. {hint}".rstrip())
