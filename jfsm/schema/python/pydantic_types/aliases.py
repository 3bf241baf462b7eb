"""Puts each field of a record where Pydantic looks for it: at its alias, which may be a path."""

import collections
from collections.abc import Mapping
from typing import Any

from jfsm.schema.python.pydantic_types.core import Core, Schema

Path = tuple[str | int, ...]


def paths_of(name: str, field: Core, config: Core) -> list[Path]:
    """The paths at which Pydantic looks for a field's value, in order."""
    alias = field.get("validation_alias")
    if alias is None or config.get("validate_by_alias") is False:
        return [(name,)]
    paths = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    by_name = config.get("validate_by_name") or config.get("populate_by_name")
    return [*map(tuple, paths), *([(name,)] if by_name else [])]


def relocated(record: Schema, paths: Mapping[str, list[Path]], *, closes_others: bool) -> Schema:
    """Moves the properties of `record` from the fields' names to their aliases.

    Args:
        closes_others: Forbid the unused aliases, so that Pydantic cannot take an undeclared key for a field.
    """
    properties, required = record.get("properties", {}), record.get("required", ())
    known = {name: paths.get(name, [(name,)]) for name in properties}
    chosen = {name: min(each, key=len) for name, each in known.items()}
    keys = {path[0] for path in chosen.values()}
    members = [(chosen[name], schema, name in required) for name, schema in properties.items()]
    for name, each in known.items():
        # Pydantic uses the first path that it finds, so a field may get the value written for another field.
        others = each[: each.index(chosen[name])] if name in required else each
        members += [
            (path, properties[name], False)
            for path in others
            if path != chosen[name] and any(_overlap(path, other) for other in chosen.values())
        ]
    moved = _object(members)
    if closes_others:
        unused = (path[0] for each in known.values() for path in each if path[0] not in keys)
        moved["properties"] |= dict.fromkeys(unused, False)
    return {key: part for key, part in record.items() if key != "required"} | moved


def _overlap(path: Path, other: Path) -> bool:
    """Whether a value written at one path may be read at the other. Any two array indices may collide."""
    return all(a == b or type(a) is type(b) is int for a, b in zip(path, other, strict=False))


Members = list[tuple[Path, Schema, bool]]  # a path from here, its schema, and whether it is required


def _grouped(members: Members) -> dict[Any, Members]:
    groups = collections.defaultdict(list)
    for path, schema, is_required in members:
        groups[path[0]].append((path[1:], schema, is_required))
    return groups


def _object(members: Members) -> Schema:
    groups = _grouped(members)
    schema: Schema = {"type": "object", "properties": {key: _value(group) for key, group in groups.items()}}
    required = [key for key, group in groups.items() if any(member[2] for member in group)]
    return schema | {"required": required} if required else schema


def _array(members: Members) -> Schema:
    """Items that no field reads are null."""
    groups = _grouped(members)
    size = max(*groups, -1) + 1 - min(*groups, 0)
    items = {index % size: _value(group) for index, group in groups.items()}
    prefix = [items.get(index, {"type": "null"}) for index in range(size)]
    return {"type": "array", "prefixItems": prefix, "minItems": size, "maxItems": size}


def _value(members: Members) -> Schema:
    parts = [schema for path, schema, _ in members if not path]
    if named := [member for member in members if member[0] and isinstance(member[0][0], str)]:
        inner = _object(named) | {"additionalProperties": False}
        # An object that gives no field its value counts as an extra key.
        parts.append(inner if "required" in inner else inner | {"minProperties": 1})
    if numbered := [member for member in members if member[0] and isinstance(member[0][0], int)]:
        parts.append(_array(numbered))
    return parts[0] if len(parts) == 1 else {"allOf": parts}
