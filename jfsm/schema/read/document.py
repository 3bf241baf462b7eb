"""A schema document as a graph of nodes, joined by subschemas and references."""

import copy
import functools
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import referencing
import referencing.exceptions
import referencing.jsonschema

from jfsm._errors import Error, UnsupportedError
from jfsm.schema.languages.openapi_formats import OPENAPI_FORMATS
from jfsm.schema.read import keywords, spelling
from jfsm.schema.read.dialects import Dialect, corrections
from jfsm.schema.read.openapi import OpenAPI, with_null_type

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_SPECIFICATIONS = {
    4: referencing.jsonschema.DRAFT4,
    6: referencing.jsonschema.DRAFT6,
    7: referencing.jsonschema.DRAFT7,
    2019: referencing.jsonschema.DRAFT201909,
}
_MAPS = ("properties", "patternProperties", "dependencies", "dependentSchemas")
_DATA = ("const", "enum", "dependentRequired")

Place = tuple[str, str]  # a schema's pointer, and a keyword


class SchemaNode:
    """One schema within a document. Nodes compare by identity."""

    def __init__(self, document: "Document", raw: Any, draft: int, parent: "SchemaNode | None") -> None:
        self.document, self.raw, self.parent = document, raw, parent
        self.draft = keywords.draft_of(raw, draft)
        self.keywords: dict[str, Any] = {"enum": []} if raw is False else {}
        self.unenforced: list[str] = []
        self.is_nullable = False  # whether null passes, whatever the keywords say
        self.corrected: dict[str, str] = {}  # the misspelt keys that are enforced, with their keywords
        self.openapi_format: str | None = None
        # This node without its corrections and its OpenAPI format, both of which validators ignore. When a
        # value must fail a schema, it must fail this version. Otherwise a correction under `not`, `oneOf` or
        # `if` could allow more values.
        self.as_written = self
        if isinstance(raw, dict):
            self._read(raw)

    def _read(self, raw: dict[str, Any]) -> None:
        document, dialect = self.document, self.document.dialect
        if dialect.reads_openapi(self.draft):
            raw = document.openapi.restated(raw) if document.has("discriminator") else raw
            # OpenAPI 3.0.3 only adds null to `type`, but authors also mean it beside `enum` or `$ref`.
            self.is_nullable = dialect.name is None and raw.get("nullable") is True
            raw = raw if self.is_nullable else with_null_type(raw)
        self.keywords = keywords.assertions(raw, self.draft, lambda: self.pointer)
        if isinstance(sentences := raw.get(keywords.UNENFORCED), list):
            self.unenforced = sentences
        if not dialect.is_literal and ("format" in raw or keywords.unknown_keys(raw)):
            self._read_as_meant(raw)

    def _read_as_meant(self, raw: dict[str, Any]) -> None:
        document, found = self.document, self.keywords
        has_unevaluated = document.has("unevaluatedProperties") or document.has("unevaluatedItems")
        corrected = {
            key: meant
            for key, meant in corrections(raw, self.draft, has_unevaluated=has_unevaluated).items()
            if self._may_correct(meant) and not document.refers_to(key)
        }
        if corrected:
            renamed = {corrected.get(key, key): value for key, value in raw.items()}
            read = keywords.assertions(renamed, keywords.UNDECLARED, lambda: self.pointer)
            found = {key: part for key, part in read.items() if key in found or key in corrected.values()}
        # `enum` and `const` take precedence over a format that no draft defines.
        name = found.get("format") if found.keys().isdisjoint(("enum", "const")) else None
        guess = spelling.format_for(name) if name and "pattern" not in found else None
        if guess and guess.is_certain and self._may_correct("format"):
            found, corrected = found | {"format": guess.meant}, corrected | {"format": guess.meant}
        if corrected or name in OPENAPI_FORMATS:
            self.as_written = copy.copy(self)
            self.as_written.as_written = self.as_written
            self.keywords, self.corrected = found, corrected
            self.openapi_format = name if name in OPENAPI_FORMATS else None

    def _may_correct(self, keyword: str) -> bool:
        document = self.document
        return (
            not document.dialect.is_python_type
            and (self.pointer, keyword) not in document.rejected_corrections
        )

    def reject_corrections(self, *names: str) -> None:
        """Marks any of these keywords that are spelling corrections as mistaken.

        `json_schema` then reads the document again without them.
        """
        made = {"format" if key == "format" else meant for key, meant in self.corrected.items()}
        self.document.newly_rejected.update((self.pointer, name) for name in made.intersection(names))

    def child(self, raw: Any) -> "SchemaNode":
        return self.document.node(raw, self.draft, self)

    def __getitem__(self, keyword: str) -> "SchemaNode":
        return self.child(self.keywords[keyword])

    def children(self, keyword: str) -> list["SchemaNode"]:
        return [self.child(raw) for raw in self.keywords[keyword]]

    @functools.cached_property
    def draft_keywords(self) -> dict[str, Any]:
        """The keywords that this draft defines.

        Those of other drafts are enforced too. But validators ignore them, so breaking one fails no schema.
        """
        return {key: value for key, value in self.keywords.items() if keywords.defines(self.draft, key)}

    @property
    def pointer(self) -> str:
        """The node's JSON pointer. A synthetic node has that of its parent."""
        return self.document.pointers.get(id(self.raw)) or (self.parent.pointer if self.parent else "#")

    @property
    def position(self) -> int:
        """A number that sorts nodes by where they stand in the schema's text."""
        return self.document.positions[self.pointer]

    def unsupported(self, keyword: str, reason: object) -> UnsupportedError:
        self.reject_corrections(keyword)
        return UnsupportedError(f"`{keyword}` at {self.pointer}/{keyword}: {str(reason).rstrip('.')}.")

    @functools.cached_property
    def resolver(self) -> Any:
        specification = _SPECIFICATIONS.get(self.draft, referencing.jsonschema.DRAFT202012)
        resource = specification.create_resource(self.raw)
        if self.parent:
            return self.parent.resolver.in_subresource(resource)
        uri = resource.id() or ""
        return referencing.Registry().with_resource(uri, resource).resolver(uri)

    def follow(self, keyword: str) -> "SchemaNode":
        """The target of a reference. Nothing is fetched."""
        if (self, keyword) not in self.document.targets:
            self.document.targets[self, keyword] = self._resolve(keyword)
        return self.document.targets[self, keyword]

    def _resolve(self, keyword: str) -> "SchemaNode":
        document, reference = self.document, self.keywords[keyword]
        anchor = ("$dynamicAnchor", reference.partition("#")[2])
        if document.count(*(("$recursiveAnchor", True) if keyword == "$recursiveRef" else anchor)) > 1:
            raise self.unsupported(keyword, "its target depends on the path that leads to it")
        try:
            resolved = self.resolver.lookup(reference)
            draft = keywords.draft_of(resolved.resolver.lookup("#").contents, document.root.draft)
        except (referencing.exceptions.Unresolvable, AttributeError, TypeError, ValueError) as error:
            if type(error) is referencing.exceptions.Unresolvable and not reference.startswith("#"):
                raise self.unsupported(
                    keyword, f"{reference!r} is outside the document, and is never fetched"
                ) from None
            raise Error(str(self.unsupported(keyword, f"{reference!r} leads nowhere"))) from None
        if not isinstance(resolved.contents, dict | bool):
            raise Error(
                str(self.unsupported(keyword, f"{reference!r} leads to something that is not a schema"))
            )
        target = document.node(resolved.contents, draft, None)
        for reading in target, target.as_written:
            reading.__dict__.setdefault("resolver", resolved.resolver)
        return target

    @functools.cached_property
    def is_recursive(self) -> bool:
        """Whether references lead from within this schema back to it."""
        seen, waiting = set(), list(self._referred)
        while waiting:
            node = waiting.pop()
            if node is self:
                return True
            if node not in seen:
                seen.add(node)
                waiting += node._referred
        return False

    @functools.cached_property
    def _referred(self) -> set["SchemaNode"]:
        found, waiting = set(), [self]
        while waiting:
            node = waiting.pop()
            for keyword, value in node.keywords.items():
                if keyword in REFERENCES:
                    try:
                        found.add(node.follow(keyword))
                    except UnsupportedError:
                        continue  # refused where it is applied
                elif isinstance(value, dict | list) and keyword not in _DATA:
                    parts = (
                        value if isinstance(value, list) else value.values() if keyword in _MAPS else [value]
                    )  # type: ignore[attr-defined]
                    waiting += [node.child(part) for part in parts if isinstance(part, dict)]
        return found


Demand = tuple[SchemaNode, bool]  # a schema, and whether a value must pass it or fail it
Demands = tuple[Demand, ...]  # the conjunction of the demands on one value


def with_demands(demands: Demands, *more: Demand) -> Demands:
    """Adds demands, leaving out duplicates, and demands to pass a schema that has no keywords."""
    added = [demand for demand in more if demand[0].keywords or not demand[1]]
    return tuple(dict.fromkeys((*demands, *added)))


class Document:
    """A schema document. It parses its own copy, so that each subschema can be identified by `id()`."""

    def __init__(
        self, text: str, dialect: Dialect, rejected_corrections: frozenset[Place] = frozenset()
    ) -> None:
        self._text, self.dialect = text, dialect
        # The spelling corrections not to make, because they failed when the document was read before.
        self.rejected_corrections = rejected_corrections
        self.newly_rejected: set[Place] = set()
        self._nodes: dict[int, SchemaNode] = {}
        self._synthetic: dict[Any, SchemaNode] = {}
        self._counts: dict[tuple[str, Any], int] = {}
        self._has: dict[str, bool] = {}
        self.targets: dict[tuple[SchemaNode, str], SchemaNode] = {}
        self._raw = json.loads(text)
        self.root = self.node(self._raw, keywords.UNDECLARED, None)

    def node(self, raw: Any, draft: int, parent: SchemaNode | None) -> SchemaNode:
        if id(raw) not in self._nodes:
            self._nodes[id(raw)] = SchemaNode(self, raw, draft, parent)
        return self._nodes[id(raw)]

    def nodes(self) -> list[SchemaNode]:
        """The nodes that have been read so far. Subschemas are read on demand."""
        return list(self._nodes.values())

    def synthetic(self, raw: dict[str, Any], parent: SchemaNode) -> SchemaNode:
        """A schema that jfsm writes itself, to restate a keyword of `parent`. It holds no reference."""
        key = repr(raw)
        if key not in self._synthetic:
            self._synthetic[key] = self.node(raw, keywords.NEWEST, parent)
        return self._synthetic[key]

    def count(self, keyword: str, value: Any) -> int:
        """How often `keyword` has this value anywhere in the document."""
        if (keyword, value) not in self._counts:
            self._counts[keyword, value] = self._text.count(json.dumps({keyword: value})[1:-1])
        return self._counts[keyword, value]

    def has(self, key: str) -> bool:
        """Whether any object in the document has this key."""
        if key not in self._has:
            self._has[key] = f'"{key}": ' in self._text
        return self._has[key]

    @functools.cached_property
    def openapi(self) -> OpenAPI:
        return OpenAPI(_places(self._raw, "#"))

    def refers_to(self, key: str) -> bool:
        """Whether the pointer of some reference leads through a key of this name."""
        return key in self._referred_keys

    @functools.cached_property
    def _referred_keys(self) -> set[str]:
        references = (value.get("$ref") for value, _ in _places(self._raw, "#") if isinstance(value, dict))
        return {key for each in references if isinstance(each, str) for key in unquote(each).split("/")}

    @functools.cached_property
    def pointers(self) -> dict[int, str]:
        return {id(value): pointer for value, pointer in _places(self._raw, "#")}

    @functools.cached_property
    def positions(self) -> dict[str, int]:
        return {pointer: index for index, pointer in enumerate(["#", *self.pointers.values()])}


def _places(value: Any, pointer: str) -> Iterator[tuple[Any, str]]:
    if isinstance(value, dict | list):
        yield value, pointer
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _places(part, f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}")
