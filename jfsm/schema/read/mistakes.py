"""Finds what a schema ignores, though its author plainly meant it. Annotations and `x-` keys are let be."""

import difflib
import functools
import re
from collections.abc import Iterator
from typing import Any

from jfsm._errors import Error
from jfsm.schema.languages.formats import FORMATS
from jfsm.schema.read import keywords, openapi
from jfsm.schema.read.document import Document, SchemaNode

Mistake = tuple[str, str]  # a key, and what is wrong with it

_DEFINITIONS = ("$defs", "definitions", "components")
_ANNOTATIONS = frozenset(
    {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary", "$comment"}
    | {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"contentEncoding", "contentMediaType", "contentSchema", "example", "externalDocs", "xml"}
)
# Other validators' words and those of draft 3, in lower case and without punctuation.
_SYNONYMS = {
    word: keyword
    for keyword, words in {
        "minimum": "min ge gte minvalue",
        "maximum": "max le lte maxvalue",
        "exclusiveMinimum": "gt",
        "exclusiveMaximum": "lt",
        "minLength": "minlen minsize",
        "maxLength": "maxlen maxsize length",
        "multipleOf": "divisibleby",
        "pattern": "regex regexp",
        "enum": "choices options values allowed allowedvalues",
        "const": "constant",
        "uniqueItems": "unique",
        "properties": "fields props",
        "required": "requires",
        "allOf": "extends",
    }.items()
    for word in words.split()
}
_FORMAT_SYNONYMS = {"url": "uri", "guid": "uuid", "ipaddress": "ipv4", "ip": "ipv4", "timestamp": "date-time"}
_BOUNDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
}
# The keywords that say nothing of values of other types.
_ONLY_FOR = {"properties": "object", "items": "array", "pattern": "string"} | {
    keyword: kind for kind, pair in _BOUNDS.items() if kind != "integer" for keyword in pair
}


def mistakes(document: Document) -> list[str]:
    """A sentence on each, among the schemas that have been read, in the order of the text."""
    found = [
        (node, key, fault)
        for node in document.nodes()
        if isinstance(node.raw, dict)
        for check in (_unknown_keys, _openapi_keys, _idle_keywords, _misread_values)
        for key, fault in check(node)
    ]
    found.sort(key=lambda mistake: mistake[0].position)
    sentences = [
        f"`{key}` at {node.pointer}/{key} {fault}{'.' * (fault[-1] != '?')}" for node, key, fault in found
    ]
    sentences += [f"At {node.pointer}, {rule}." for node in document.nodes() for rule in node.unenforced]
    root = document.root
    if isinstance(root.raw, dict) and not root.keywords and not sentences:
        idle = [key for key in root.raw if not _is_annotation(key) and key not in keywords.NAMES]
        if idle:
            sentences.append(f"The schema has `{idle[0]}` but no keyword, so it allows any JSON.")
    return list(dict.fromkeys(sentences))


def _is_annotation(key: str) -> bool:
    """A leading underscore is how people switch a keyword off, as JSON has no comments."""
    return key in _ANNOTATIONS or key.lower().startswith(("x-", "_"))


def _unknown_keys(node: SchemaNode) -> Iterator[Mistake]:
    for key, value in node.raw.items():
        if key in keywords.NAMES or key in _DEFINITIONS or _is_annotation(key):
            continue
        meant = _keyword_like(key, value, node.keywords.get("type"))
        if meant and meant not in node.raw:
            yield key, f"is no keyword: did you mean `{meant}`?"
        elif _looks_like_schema(value) and not node.document.refers_to(key):
            yield key, "is no keyword, but holds a schema: does it belong in `properties`?"


def _keyword_like(key: str, value: Any, kind: Any) -> str | None:
    meant = _nearest_keyword(_bare(key))
    if meant and isinstance(kind, str):
        meant = _bound_for(meant, kind) or meant
        if meant == "uniqueItems" and kind != "array":  # of a database column, say
            return None
    return meant if meant and keywords.asserts(meant, value) else None


@functools.lru_cache(maxsize=1024)
def _nearest_keyword(word: str) -> str | None:
    known = {_bare(keyword): keyword for keyword in keywords.NAMES} | _SYNONYMS
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.85)
    if nearest and nearest[0][0] == word[0] and abs(len(nearest[0]) - len(word)) <= 2:
        return known[nearest[0]]
    return next((known[other] for other in known if len(word) > 3 and sorted(other) == sorted(word)), None)


def _bare(word: str) -> str:
    return re.sub(r"[\W_]", "", word.lower())


def _bound_for(keyword: str, kind: str) -> str | None:
    """The bound on the same side as `keyword` that applies to this type."""
    if kind in _BOUNDS and any(keyword in pair for pair in _BOUNDS.values()):
        return _BOUNDS[kind][keyword.startswith("max")]
    return None


def _looks_like_schema(value: Any) -> bool:
    telling = ("type", "$ref", "properties", "items", "enum", "allOf", "anyOf", "oneOf")
    if not isinstance(value, dict) or not any(keywords.asserts(key, value.get(key)) for key in telling):
        return False
    # A tool's own notes often have a `type` too, among keys that no schema has.
    return 2 * sum(key in keywords.NAMES or _is_annotation(key) for key in value) > len(value)


def _openapi_keys(node: SchemaNode) -> Iterator[Mistake]:
    raw, found, remedy = node.raw, node.keywords, 'is OpenAPI\'s: pass `dialect="openapi"` to enforce it'
    if raw.get("nullable") is True and found:
        if "null" not in found.get("type", ()):
            yield "nullable", "needs a `type` beside it" if node.document.openapi else remedy
        elif None not in found.get("enum", [None]):
            yield "nullable", "has no effect unless `enum` lists null"
    if (tag := openapi.tag_of(raw)) and not node.document.openapi:
        options = [option for key in ("oneOf", "anyOf") if key in found for option in node.children(key)]
        if not options or not all(_has_own_tag(option, tag, found) for option in options):
            yield "discriminator", remedy


def _has_own_tag(option: SchemaNode, tag: str, union: dict[str, Any]) -> bool:
    branch = _target(option) or option
    required = [*branch.keywords.get("required", ()), *union.get("required", ())]
    return tag in required and openapi.lists_tag(branch.raw, tag)


def _target(node: SchemaNode) -> SchemaNode | None:
    try:
        return node.follow("$ref") if "$ref" in node.keywords else None
    except Error:  # it is refused where it is applied
        return None


def _idle_keywords(node: SchemaNode) -> Iterator[Mistake]:
    found, kind = node.keywords, node.keywords.get("type")
    if node.draft <= 7 and (target := node.document.targets.get((node, "$ref"))):
        for key, value in node.raw.items():
            repeats = key in ("$ref", "type") or target.keywords.get(key) == value
            if not repeats and keywords.asserts(key, value):
                yield key, f"stands beside `$ref`, where draft {node.draft} ignores it: use `allOf`"
    for key, value in found.items():
        if key in _ONLY_FOR and isinstance(kind, str) and value and _ONLY_FOR[key] != _as_number(kind):
            meant = _bound_for(key, kind)
            if meant not in found:
                yield (
                    key,
                    f"does not apply to the type {kind}" + (f": did you mean `{meant}`?" if meant else ""),
                )
        elif key in ("then", "else") and "if" not in found:
            yield key, "has no `if`"


def _as_number(kind: str) -> str:
    return "number" if kind == "integer" else kind


def _misread_values(node: SchemaNode) -> Iterator[Mistake]:
    found = node.keywords
    if (name := found.get("format")) and name not in FORMATS and "string" in found.get("type", "string"):
        known = {_bare(each): each for each in FORMATS} | _FORMAT_SYNONYMS
        if meant := known.get(_bare(name)):
            yield "format", f"names no format: did you mean {meant!r}?"
    if re.fullmatch(r"/\^.*/[a-z]*|/.*\$/[a-z]*", found.get("pattern", "")):
        yield "pattern", "stands between slashes, which are read as text"
    if posix := re.search(r"\[:[a-z]+:\](?=[^[]*\])", found.get("pattern", "")):
        yield "pattern", f"has the POSIX class `{posix[0]}`, which ECMA-262 reads as single characters"
    if found.get("properties", {}).get("additionalProperties") is False:
        yield "properties", "holds `additionalProperties`, which belongs beside it"
