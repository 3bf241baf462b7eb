"""Finds where a schema does not say what its author meant. Annotations and `x-` keys are not reported."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from jfsm._errors import Error
from jfsm.schema.languages import format_checks
from jfsm.schema.languages.formats import FORMATS
from jfsm.schema.languages.openapi_formats import OPENAPI_FORMATS
from jfsm.schema.read import keywords, openapi, spelling
from jfsm.schema.read.document import Document, SchemaNode

Mistake = tuple[str, str]  # a key, and what is wrong with it

# Keywords that apply to one type only, and that type.
_ONLY_FOR = {"properties": "object", "items": "array", "pattern": "string"} | {
    keyword: kind for kind, pair in spelling.BOUNDS.items() if kind != "integer" for keyword in pair
}
_TEXTS = ("id", "title", "description")  # annotations that data often has too


def refuse_data(schema: dict[str, Any]) -> None:
    """Raises for an example that is given in place of a schema, since it would allow any JSON."""
    if keywords.NAMES & schema.keys() - {"format"} or not all(isinstance(key, str) for key in schema):
        return
    if schema.get("format") in (*FORMATS, *OPENAPI_FORMATS):
        return
    if keywords.draft_of(schema, keywords.UNDECLARED) != keywords.UNDECLARED:
        return
    unknown = [
        key
        for key in keywords.unknown_keys(schema)
        if key not in ("nullable", "discriminator")
        and not ((guess := spelling.keyword_for(key, schema)) and guess.is_certain)
    ]
    if keys := unknown + [key for key in _TEXTS if not isinstance(schema.get(key, ""), str)]:
        is_member = _looks_like_schema(schema[keys[0]])
        example = json.dumps({"type": "object", "properties": {keys[0]: {"type": "string"}}})
        raise Error(
            f"The schema has `{keys[0]}` but no keyword, so it would allow any JSON. "
            + ("Put its members under `properties`" if is_member else "It looks like data. Describe the data")
            + f", as in {example}."
        )


def mistakes(document: Document) -> list[str]:
    """A sentence for each part of the schema that has no effect, or probably not the intended one."""
    sentences = _sentences(
        document.nodes(), _unknown_keys, _openapi_keys, _ineffective_keywords, _misread_values
    )
    sentences += [f"At {node.pointer}, {rule}." for node in document.nodes() for rule in node.unenforced]
    root = document.root
    if isinstance(root.raw, dict) and not root.keywords and not sentences:
        idle = [key for key in root.raw if not keywords.is_annotation(key) and key not in keywords.NAMES]
        if idle:
            sentences.append(f"The schema has `{idle[0]}` but no keyword, so it allows any JSON.")
    return list(dict.fromkeys(sentences))


def misspellings(document: Document) -> list[str]:
    """A sentence for each misspelt keyword or format that has been corrected and is enforced."""
    return _sentences([node for node in document.nodes() if node.corrected], _corrected_keys)


def invalid_values(document: Document) -> list[str]:
    """A sentence on each listed value that the format beside it rules out."""
    return _sentences([node for node in document.nodes() if "format" in node.keywords], _invalid_values)


def _sentences(nodes: list[SchemaNode], *checks: Callable[[SchemaNode], Iterator[Mistake]]) -> list[str]:
    """Runs the checks on every node, and returns their findings in the order of the schema's text."""
    found = [
        (node, key, fault)
        for node in nodes
        if isinstance(node.raw, dict)
        for check in checks
        for key, fault in check(node)
    ]
    found.sort(key=lambda mistake: mistake[0].position)
    sentences = (
        f"`{key}` at {node.pointer}/{key} {fault}{'.' * (fault[-1] != '?')}" for node, key, fault in found
    )
    return list(dict.fromkeys(sentences))


def _corrected_keys(node: SchemaNode) -> Iterator[Mistake]:
    for key, meant in node.corrected.items():
        yield key, f"is read as `{meant}`"


def _invalid_values(node: SchemaNode) -> Iterator[Mistake]:
    found, name = node.keywords, node.keywords["format"]
    for key, values in ("enum", found.get("enum", ())), ("const", [found.get("const")]):
        for value in values:
            if isinstance(value, str) and not format_checks.is_valid(name, value):
                yield key, f"lists {value!r:.100}, which is no valid `{name}`"


def _unknown_keys(node: SchemaNode) -> Iterator[Mistake]:
    for key in keywords.unknown_keys(node.raw):
        if key in node.corrected:
            continue
        if guess := spelling.keyword_for(key, node.raw):
            yield key, f"is no keyword: did you mean `{guess.meant}`?"
        elif _looks_like_schema(node.raw[key]) and not node.document.refers_to(key):
            yield key, "is no keyword, but holds a schema: does it belong in `properties`?"


def _looks_like_schema(value: Any) -> bool:
    typical_keywords = ("type", "$ref", "properties", "items", "enum", "allOf", "anyOf", "oneOf")
    if not isinstance(value, dict) or not any(
        keywords.asserts(key, value.get(key)) for key in typical_keywords
    ):
        return False
    # A tool's own notes often have a `type` too, among keys that no schema has.
    return 2 * sum(key in keywords.NAMES or keywords.is_annotation(key) for key in value) > len(value)


def _openapi_keys(node: SchemaNode) -> Iterator[Mistake]:
    raw, found, remedy = node.raw, node.keywords, 'is OpenAPI\'s: pass `dialect="openapi"` to enforce it'
    is_read = node.document.dialect.reads_openapi(node.draft)
    if raw.get("nullable") is True and found and not node.is_nullable:
        if "null" not in found.get("type", ()):
            yield "nullable", "needs a `type` beside it" if is_read else remedy
        elif None not in found.get("enum", [None]):
            yield "nullable", "has no effect unless `enum` lists null"
    if (tag := openapi.tag_of(raw)) and not is_read:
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


def _ineffective_keywords(node: SchemaNode) -> Iterator[Mistake]:
    found, kind = node.keywords, node.keywords.get("type")
    if node.draft <= 7 and (target := node.document.targets.get((node, "$ref"))):
        for key, value in node.raw.items():
            repeats = key in ("$ref", "type") or target.keywords.get(key) == value
            if not repeats and keywords.asserts(key, value):
                yield key, f"stands beside `$ref`, where draft {node.draft} ignores it: use `allOf`"
    for key, value in found.items():
        if key in _ONLY_FOR and isinstance(kind, str) and value and _ONLY_FOR[key] != _as_number(kind):
            meant = spelling.bound_for(key, kind)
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
    if (guess := spelling.format_for(found.get("format", ""))) and "string" in found.get("type", "string"):
        yield "format", f"names no format: did you mean {guess.meant!r}?"
    if re.fullmatch(r"/\^.*/[a-z]*|/.*\$/[a-z]*", found.get("pattern", "")):
        yield "pattern", "stands between slashes, which are read as text"
    if posix := re.search(r"\[:[a-z]+:\](?=[^[]*\])", found.get("pattern", "")):
        yield "pattern", f"has the POSIX class `{posix[0]}`, which ECMA-262 reads as single characters"
    if found.get("properties", {}).get("additionalProperties") is False:
        yield "properties", "holds `additionalProperties`, which belongs beside it"
