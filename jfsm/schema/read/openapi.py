"""Restates OpenAPI's `nullable` and `discriminator` in plain JSON Schema."""

from collections.abc import Iterable, Iterator
from typing import Any

from jfsm.schema.read.keywords import UNENFORCED

Schema = dict[str, Any]

_UNIONS = ("oneOf", "anyOf")
_NAMED_IN = ("schemas", "$defs", "definitions")


class OpenAPI:
    """The named schemas of one document, among which a discriminator finds its branches."""

    def __init__(self, places: Iterable[tuple[Any, str]]) -> None:
        self._named = {
            pointer: value
            for value, pointer in places
            if isinstance(value, dict) and (pointer == "#" or pointer.split("/")[-2] in _NAMED_IN)
        }
        self._heirs: dict[int, list[str]] = {}  # by a parent's identity, the schemas that extend it
        self._parents: dict[int, Schema] = {}  # by the identity of the reference with which they do
        for pointer, heir in self._named.items():
            for part in _listed(heir, "allOf") if pointer != "#" else ():
                parent = self._named.get(_reference(part), {})
                branches = [_reference(option) for key in _UNIONS for option in _listed(parent, key)]
                if tag_of(parent) and (pointer in branches or not branches):
                    self._heirs.setdefault(id(parent), []).append(pointer)
                    self._parents[id(part)] = parent

    def restated(self, schema: Schema) -> Schema:
        """Leaves the subschemas as they are, so that they keep their places in the document."""
        if parent := self._parents.get(id(schema)):
            # An heir takes its parent's members, but not the choice among the heirs.
            members = {key: part for key, part in parent.items() if key not in ("discriminator", *_UNIONS)}
            return {"allOf": [members, {key: part for key, part in schema.items() if key != "$ref"}]}
        tag = tag_of(schema)
        return self._discriminated(schema, tag, _has_nullable_type(schema)) if tag else schema

    def _discriminated(self, schema: Schema, tag: str, nullable: bool) -> Schema:
        discriminator = schema["discriminator"]
        mapping = discriminator.get("mapping") if isinstance(discriminator, dict) else None
        targets = {
            value: self._pointer(target)
            for value, target in (mapping.items() if isinstance(mapping, dict) else ())
            if isinstance(target, str)
        }
        keyword = next((key for key in _UNIONS if _listed(schema, key)), "anyOf")
        options = _listed(schema, keyword) or [
            {"$ref": pointer}
            for pointer in dict.fromkeys([*targets.values(), *self._heirs.get(id(schema), ())])
        ]
        branches, unenforced = [], []
        for option in options:
            required: Schema = {"type": ["object", "null"] if nullable else "object", "required": [tag]}
            own = list(self._tags(option, tag, ()))
            if pointer := _reference(option):
                values = [value for value, target in targets.items() if target == pointer]
                name = pointer.rpartition("/")[2]
                values = values or ([] if name in targets else [name])
                # A branch may list other tags: "cat" for the schema `Cat`, or 1 where the mapping has "1".
                if not own or any(value in own for value in values):
                    required["properties"] = {tag: {"enum": values}}
            elif not own:
                unenforced.append(f"`discriminator` gives no {tag!r} to a branch that is not a `$ref`")
            is_parent = self._named.get(pointer) is schema
            branches.append(required if is_parent else {"allOf": [option, required]})
        pointers = [_reference(option) for option in options]
        if strays := [value for value, target in targets.items() if target not in pointers]:
            unenforced.append(f"`discriminator` maps {strays[0]!r} to a schema that is not in `{keyword}`")
        if not branches:
            return {**schema, UNENFORCED: ["`discriminator` has no branches to choose among"]}
        return {**schema, keyword: branches, UNENFORCED: unenforced}

    def _tags(self, schema: Any, tag: str | None, seen: tuple[str, ...]) -> Iterator[Any]:
        """What a schema and its parts list for the member `tag`, or for None, for the value itself."""
        if not isinstance(schema, dict):
            return
        if tag is None:
            yield from [*_listed(schema, "enum"), *([schema["const"]] if "const" in schema else [])]
        elif isinstance(members := schema.get("properties"), dict):
            yield from self._tags(members.get(tag), None, ())
        if (pointer := _reference(schema)) not in seen:
            yield from self._tags(self._named.get(pointer), tag, (*seen, pointer))
        if not tag_of(schema) or id(schema) not in self._heirs:  # or else the branches are an heir's siblings
            for part in (part for key in _UNIONS for part in _listed(schema, key)):
                yield from self._tags(part, tag, seen)
        for part in _listed(schema, "allOf"):
            yield from self._tags(part, tag, seen)

    def _pointer(self, target: str) -> str:
        """A mapping gives a reference, or the name of a schema."""
        return next((pointer for pointer in self._named if pointer.rpartition("/")[2] == target), target)


def with_null_type(schema: Schema) -> Schema:
    """`nullable` as OpenAPI 3.0.3 defines it."""
    if not _has_nullable_type(schema):
        return schema
    return {**schema, "type": [*(_listed(schema, "type") or [schema["type"]]), "null"]}


def _has_nullable_type(schema: Schema) -> bool:
    return schema.get("nullable") is True and "type" in schema


def tag_of(schema: Schema) -> str | None:
    """The key that a discriminator reads. OpenAPI 2 gives it bare."""
    discriminator = schema.get("discriminator")
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator
    return tag if isinstance(tag, str) else None


def lists_tag(schema: Any, tag: str) -> bool:
    match schema:
        case {"properties": dict(members)} if isinstance(members.get(tag), dict):
            return "const" in members[tag] or "enum" in members[tag]
    return False


def _listed(schema: Schema, keyword: str) -> list[Any]:
    return schema[keyword] if isinstance(schema.get(keyword), list) else []


def _reference(schema: Any) -> str:
    return schema["$ref"] if isinstance(schema, dict) and isinstance(schema.get("$ref"), str) else ""
