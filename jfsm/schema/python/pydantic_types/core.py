"""Helpers to inspect Pydantic's core schemas, and to add rules and warnings to JSON Schemas."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import pydantic_core

from jfsm.automata import Automaton
from jfsm.schema.read.keywords import UNENFORCED

Core = Mapping[str, Any]  # a core schema, or its config
Schema = dict[str, Any]


def narrowed(schema: Schema, *rules: Schema | Automaton) -> Schema:
    return {**schema, "allOf": [*schema.get("allOf", ()), *rules]} if rules else schema


def matching(schema: Schema, *patterns: str) -> Schema:
    return narrowed(schema, *({"pattern": pattern} for pattern in patterns))


def unenforced(schema: Schema, *sentences: str) -> Schema:
    """The schema with warnings attached, which `json_schema` gives when it reads the schema."""
    return {**schema, UNENFORCED: [*schema.get(UNENFORCED, ()), *sentences]} if sentences else schema


def left_to_parse(schema: Schema, rule: str) -> Schema:
    return unenforced(schema, f"only `parse` checks `{rule}`")


def is_from_pydantic(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith(("pydantic.", "pydantic_extra_types."))


def pydantic_function_name(core: Core) -> str | None:
    """The name of the schema's validator function if it is Pydantic's own, or None if it is a user's."""
    function = core["function"]["function"]
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__name__) if is_from_pydantic(function) else None


def converts_input(core: Core) -> bool:
    """Whether a user's function sees the input first, so that it may make any text valid."""
    return core["type"] in (
        "function-before",
        "function-wrap",
        "function-plain",
    ) and not pydantic_function_name(core)


def has_users_function(core: Core) -> bool:
    """Whether a user's validator sees the input before the type does, so that its rules may not apply."""
    if converts_input(core):
        return True
    inner = [core[key] for key in ("schema", "json_schema", "lax_schema") if key in core]
    inner += choices_of(core) if core["type"] == "union" else core.get("steps", [])
    return any(map(has_users_function, inner))


def choices_of(union: Core) -> list[Core]:
    return [choice[0] if isinstance(choice, tuple) else choice for choice in union["choices"]]


def is_hashable(core: Core, definitions: Mapping[str, Core], within: tuple[str, ...] = ()) -> bool:
    """Whether every value can be an item of a set, unless a user's function changes its type."""
    match core["type"]:
        case "any" | "list" | "set" | "deque" | "typed-dict" | "dict" | "counter" | "ordered-dict":
            return False
        case "model" | "dataclass" if core["cls"].__hash__ is None:
            return False
        case "definition-ref":
            name = core["schema_ref"]
            return name in within or is_hashable(definitions[name], definitions, (*within, name))
        case "model-fields":
            parts = list(core["fields"].values())
        case "tagged-union":
            parts = list(core["choices"].values())
        case "union":
            parts = choices_of(core)
        case "tuple":
            parts = core["items_schema"]
        case "dataclass-args" | "named-tuple":
            parts = core["fields"]
        case _:
            parts = [core[key] for key in ("schema", "json_schema", "lax_schema") if key in core]
    return all(is_hashable(part, definitions, within) for part in parts)


class _CannotIsolate(Exception):
    pass


def isolated_validator(
    core: Core, config: Core, definitions: Mapping[str, Core]
) -> Callable[[str, Any], bool] | None:
    """Returns `passes(method, value)`, which tests a value with Pydantic's validator for `core`.

    `method` is "validate_json" or "validate_python". The result is None if validation could run a user's
    code.
    """

    def inlined(part: Any, within: tuple[str, ...]) -> Any:
        if type(part) in (list, tuple):
            return type(part)(inlined(each, within) for each in part)
        if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str):
            return part
        if kind == "definition-ref" and part["schema_ref"] not in within:
            return inlined(definitions[part["schema_ref"]], (*within, part["schema_ref"]))
        # An after-validator cannot make a value valid.
        if kind == "function-after" and not pydantic_function_name(part):
            return inlined(part["schema"], within)
        if kind in ("definition-ref", "model", "dataclass", "typed-dict", "tagged-union", "call"):
            raise _CannotIsolate
        if kind.startswith("function-") and (pydantic_function_name(part) or "val_func").endswith("val_func"):
            raise _CannotIsolate  # `val_func` calls a user's predicate
        skipped = ("ref", "metadata", "serialization")
        return {key: inlined(each, within) for key, each in part.items() if key not in skipped}

    try:
        validator = pydantic_core.SchemaValidator(inlined(core, ()), dict(config))  # type: ignore[arg-type]
    except _CannotIsolate:
        return None

    def passes(method: str, value: Any) -> bool:
        try:
            getattr(validator, method)(value)
        except (TypeError, ValueError):
            return False
        return True

    return passes
