"""Restates OpenAPI's `nullable` and `discriminator` in plain JSON Schema."""

from collections.abc import Callable, Iterable
from typing import Any

from jfsm._errors import Error
from jfsm.automata.core.budget import Budget
from jfsm.schema.languages import format_checks
from jfsm.schema.languages.ecma import search_language
from jfsm.schema.read.keywords import UNENFORCED, asserts, types_of

Schema = dict[str, Any]

_UNIONS = ("oneOf", "anyOf")
_NAMED_IN = ("schemas", "$defs", "definitions")
_UNLISTED_TAG = "Unlisted"  # A branch that admits this made-up tag does not restrict its tag.


class OpenAPI:
    """The named schemas of one document, among which a discriminator finds its branches."""

    def __init__(self, places: Iterable[tuple[Any, str]]) -> None:
        self._named = {
            pointer: value
            for value, pointer in places
            if isinstance(value, dict) and (pointer == "#" or pointer.split("/")[-2] in _NAMED_IN)
        }
        # By the `id()` of a schema with a discriminator: the pointers of the schemas that extend it.
        self._subtypes: dict[int, list[str]] = {}
        # By the `id()` of the `$ref` in a subtype's `allOf`: the parent that it refers to.
        self._parents: dict[int, Schema] = {}
        for pointer, subtype in self._named.items():
            for part in _listed(subtype, "allOf") if pointer != "#" else ():
                parent = self._named.get(_reference(part), {})
                branches = [_reference(option) for key in _UNIONS for option in _listed(parent, key)]
                if tag_of(parent) and (pointer in branches or not branches):
                    self._subtypes.setdefault(id(parent), []).append(pointer)
                    self._parents[id(part)] = parent

    def restated(self, schema: Schema) -> Schema:
        """The schema with its `discriminator` expressed in standard keywords.

        Subschemas are not copied, so that they keep their JSON pointers.
        """
        if parent := self._parents.get(id(schema)):
            # A subtype inherits its parent's members, but not the parent's choice among the subtypes.
            members = {key: part for key, part in parent.items() if key not in ("discriminator", *_UNIONS)}
            return {"allOf": [members, {key: part for key, part in schema.items() if key != "$ref"}]}
        tag = tag_of(schema)
        return self._discriminated(schema, tag) if tag else schema

    def _discriminated(self, schema: Schema, tag: str) -> Schema:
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
            for pointer in dict.fromkeys([*targets.values(), *self._subtypes.get(id(schema), ())])
        ]
        branches, unenforced = [], []
        for option in options:
            is_parent = self._named.get(pointer := _reference(option)) is schema
            if not is_parent and not self._holds(option, lambda part: _can_have(part, tag)):
                branches.append(option)  # such as null, which no tag can choose
                continue
            required: Schema = {"required": [tag]}
            if pointer:
                values = [value for value, target in targets.items() if target == pointer]
                name = pointer.rpartition("/")[2]
                values = values or ([] if name in targets else [name])
                # A branch may ask for other tags: "cat" for the schema `Cat`, or 1 where the mapping has "1".
                if all(self._admits(option, tag, value) for value in values or [_UNLISTED_TAG]):
                    required["properties"] = {tag: {"enum": values}}
            elif self._admits(option, tag, _UNLISTED_TAG):
                unenforced.append(f"`discriminator` gives no {tag!r} to a branch that is not a `$ref`")
            branches.append(required if is_parent else {"allOf": [option, required]})
        pointers = [_reference(option) for option in options]
        if outside_union := [value for value, target in targets.items() if target not in pointers]:
            unenforced.append(
                f"`discriminator` maps {outside_union[0]!r} to a schema that is not in `{keyword}`"
            )
        if not branches:
            return {**schema, UNENFORCED: ["`discriminator` has no branches to choose among"]}
        return {**schema, keyword: branches, UNENFORCED: unenforced}

    def _admits(self, branch: Any, tag: str, value: str) -> bool:
        def allows_tag(part: Schema) -> bool:
            member = part["properties"].get(tag) if isinstance(part.get("properties"), dict) else None
            return _can_have(part, tag) and self._holds(member, lambda rule: _allows(rule, value))

        return self._holds(branch, allows_tag)

    def _holds(self, schema: Any, test: Callable[[Schema], bool], seen: tuple[str, ...] = ()) -> bool:
        """Whether `test` holds for a schema, its `$ref`, all of its `allOf` and a branch of each union."""
        if not isinstance(schema, dict):
            return schema is not False
        pointer = _reference(schema)
        # A parent's branches are the siblings of the subtype, and do not constrain it.
        unions = () if id(schema) in self._subtypes else _UNIONS
        return (
            test(schema)
            and (pointer in seen or self._holds(self._named.get(pointer), test, (*seen, pointer)))
            and all(self._holds(part, test, seen) for part in _listed(schema, "allOf"))
            and all(any(self._holds(p, test, seen) for p in _listed(schema, key) or [True]) for key in unions)
        )

    def _pointer(self, target: str) -> str:
        """A mapping gives a reference, or the name of a schema."""
        return next((pointer for pointer in self._named if pointer.rpartition("/")[2] == target), target)


def _can_have(schema: Schema, tag: str) -> bool:
    """Whether a schema's own keywords leave room for an object with this key."""
    values = [schema["const"]] if "const" in schema else _listed(schema, "enum") or [{}]
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    is_declared = isinstance(members := schema.get("properties"), dict) and tag in members
    is_object = "object" in types_of(schema) and any(isinstance(value, dict) for value in values)
    return is_object and (is_declared or not is_closed)


def _allows(schema: Schema, text: str) -> bool:
    """Whether a string passes a schema's own keywords."""
    found = {key: value for key, value in schema.items() if asserts(key, value)}
    try:
        matches = "pattern" not in found or search_language(found["pattern"], Budget()).accepts(text)
    except Error:  # it is refused where it is applied
        return False
    return (
        matches
        and "string" in types_of(schema)
        and text == found.get("const", text)
        and text in found.get("enum", [text])
        and found.get("minLength", 0) <= len(text) <= found.get("maxLength", len(text))
        and format_checks.is_valid(found.get("format", ""), text)
    )


def with_null_type(schema: Schema) -> Schema:
    """`nullable` as OpenAPI 3.0.3 defines it."""
    if schema.get("nullable") is not True or "type" not in schema:
        return schema
    return {**schema, "type": [*(_listed(schema, "type") or [schema["type"]]), "null"]}


def tag_of(schema: Schema) -> str | None:
    """The name of the property that a `discriminator` reads.

    In OpenAPI 2, the discriminator is just that name.
    """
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
