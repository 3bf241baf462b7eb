"""Reduces the schemas that a value must pass or fail to a union of shapes, in disjunctive normal form.

The solver eliminates `$ref`, `allOf`, `anyOf`, `oneOf`, `not`, `if` and dependencies. It starts with one
*case* for each JSON type, and narrows and splits the cases keyword by keyword. For example, `{"type":
"integer", "not": {"minimum": 1, "maximum": 5}}` gives two cases: the integers below 1, and those above 5. The
schemas of members and items stay unsolved inside a shape until they are needed.

A shape may hold only some of the valid values, so its complement could hold valid values too. Therefore `not`
is never a complement. Instead, `_fail` narrows a shape until all its values are sure to break some keyword.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jfsm._errors import Error, UnsupportedError
from jfsm.automata import Automaton, to_dfa
from jfsm.automata.algorithms import algebra
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.schema.languages.ecma import search_language
from jfsm.schema.languages.formats import FORMATS
from jfsm.schema.read.document import REFERENCES, Demands, SchemaNode
from jfsm.schema.read.keywords import AUTOMATON
from jfsm.schema.shapes.arrays import Array
from jfsm.schema.shapes.objects import Object
from jfsm.schema.shapes.scalars import Boolean, Null, Number, String
from jfsm.schema.shapes.shape import Covering, Shape, listed_values, type_of

MAX_CASES = 48  # the most cases that negations and conditions may split one case into

_MAX_EMPTINESS_DEPTH = 4
_CASE_WORK = 40
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_APPLICATORS = frozenset({"allOf", "anyOf", "oneOf", "not", "if", *_DEPENDENCIES, *REFERENCES})
# In a schema without `type`, these keywords show which type its author meant.
_DESCRIBES = {"properties": "object", "items": "array", "prefixItems": "array"}
# These are weaker hints. They mark the other types as unintended, but never mark their own as intended.
_SUGGESTS = {
    keyword: kind
    for kind, names in {
        "object": "required patternProperties additionalProperties propertyNames minProperties maxProperties",
        "array": "contains minItems maxItems uniqueItems",
        "string": "pattern minLength maxLength",
        "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    }.items()
    for keyword in names.split()
}
# With these values a keyword constrains nothing, and so is no hint of a type.
_NO_OP_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("additionalProperties", "propertyNames"), (True, {})),
    **dict.fromkeys(("required", "patternProperties", "pattern"), ([], {}, "")),
    **dict.fromkeys(("minProperties", "minItems", "minLength", "uniqueItems"), (0, False)),
}

# The targets of the references followed for the current value. A repeat is a cycle that reads no text.
RefPath = tuple[SchemaNode, ...]
Step = Callable[["Case", SchemaNode, RefPath], list["Case"]]


class Case(NamedTuple):
    """One alternative of the union: a shape, and how the solver reached it."""

    shape: Shape
    recursive: bool = False  # whether a recursive reference led here
    # True if a schema asks for this type, False if one has keywords only for other types, and else None.
    intended: bool | None = None
    # Steps that split a shape, such as `not`, wait here and run last. By then the shape is narrow, so most of
    # its parts are empty and can be dropped.
    deferred: tuple[tuple[Step, SchemaNode, RefPath], ...] = ()

    def narrowed(self, shape: Shape | None) -> list["Case"]:
        return [Case(shape, self.recursive, self.intended, self.deferred)] if shape else []

    def deferring(self, step: Step, node: SchemaNode, refs: RefPath) -> "Case":
        return Case(self.shape, self.recursive, self.intended, (*self.deferred, (step, node, refs)))


class Solution(NamedTuple):
    """The values that meet some demands."""

    cases: list[Case]
    omissions: list[UnsupportedError]  # the reasons why some valid values are missing from the cases


class _CoveringCases(list[Case]):
    """Failing cases that hold all of the case they came from, so that other ways to fail add nothing."""


_ANYTHING = [Case(shape) for shape in (Object(), Array(), String(), Number(), Boolean(), Null())]


class Solver:
    """Solves the demands of one document, and caches the results. It is also the shapes' `ShapeContext`."""

    def __init__(
        self,
        budget: Budget,
        additional_properties: bool,
        max_violating_members: int,
        automata: Sequence[Automaton],
    ) -> None:
        self.budget, self.additional_properties = budget, additional_properties
        self.max_violating_members, self._automata = max_violating_members, automata
        self._solutions: dict[Demands, Solution] = {}
        self._empty: dict[Demands, bool] = {(): False}
        self._patterns: dict[str, DFA] = {}
        self._partitions: dict[tuple[DFA, ...], dict[frozenset[DFA], DFA]] = {
            (): {frozenset(): algebra.ALL_TEXT}
        }
        self._omissions: list[UnsupportedError] = []
        self._emptiness_depth = 0

    def solve(self, demands: Demands) -> Solution:
        if demands not in self._solutions:
            outer, self._omissions = self._omissions, []
            cases = _ANYTHING
            for node, passes in demands:
                if passes:
                    cases = self._all_pass(cases, node, ())
                else:
                    cases = [case.deferring(self._fail, node, ()) for case in cases]
            cases = [done for case in cases for done in self._run_deferred(case)]
            self._solutions[demands] = Solution(cases, self._omissions)
            self._omissions = outer
        return self._solutions[demands]

    def is_empty(self, demands: Demands) -> bool:
        if demands not in self._empty:
            if any((node, True) in demands for node, passes in demands if not passes):
                return True
            if self._emptiness_depth >= _MAX_EMPTINESS_DEPTH:
                return False
            self._empty[demands] = False  # the answer for a schema that asks about itself
            self._emptiness_depth += 1
            cases, omissions = self.solve(demands)
            self._empty[demands] = not omissions and all(case.shape.is_empty(self) for case in cases)
            self._emptiness_depth -= 1
        return self._empty[demands]

    def pattern(self, node: SchemaNode, keyword: str, pattern: str) -> DFA:
        if pattern not in self._patterns:
            try:
                self._patterns[pattern] = search_language(pattern, self.budget)
            except Error as error:
                error.args = (str(node.unsupported(keyword, error)),)
                raise
        return self._patterns[pattern]

    def automaton(self, node: SchemaNode) -> DFA:
        if not 0 <= (number := node.keywords[AUTOMATON]) < len(self._automata):
            raise node.unsupported(
                AUTOMATON, "it is jfsm's own. Put the Automaton in the place of the schema"
            )
        return to_dfa(self._automata[number])

    def partition_keys(self, patterns: tuple[DFA, ...]) -> dict[frozenset[DFA], DFA]:
        """Partitions all strings by the set of patterns that they match. Empty parts are left out."""
        if patterns not in self._partitions:
            self._partitions[patterns] = {
                matched: part
                for before, language in self.partition_keys(patterns[:-1]).items()
                for matched, part in (
                    (before | {patterns[-1]}, algebra.intersection(language, patterns[-1], self.budget)),
                    (before, algebra.difference(language, patterns[-1], self.budget)),
                )
                if part.states
            }
        return self._partitions[patterns]

    def _run_deferred(self, first: Case) -> list[Case]:
        done, waiting = [], [first]
        while waiting:
            split = []
            for case in waiting:
                if case.deferred:
                    step, node, refs = case.deferred[0]
                    split += step(case._replace(deferred=case.deferred[1:]), node, refs)
                else:
                    done.append(case)
            waiting = self._capped(split, node) if len(split) > len(waiting) else split
        return done

    def _capped(self, cases: list[Case], node: SchemaNode) -> list[Case]:
        """Drops the empty cases, and keeps at most `MAX_CASES`. It records an omission if there were more."""
        cases = [case for case in cases if not case.shape.is_empty(self)]
        if len(cases) > MAX_CASES:
            reason = f"the conditions at {node.pointer} make more than {MAX_CASES} cases"
            self._omissions.append(UnsupportedError(f"`not`, `oneOf`, `if` or a dependency: {reason}."))
        return cases[:MAX_CASES]

    def _all_pass(self, cases: list[Case], node: SchemaNode, refs: RefPath) -> list[Case]:
        return [passed for case in cases for passed in self._pass(case, node, refs)]

    def _pass(self, case: Case, node: SchemaNode, refs: RefPath) -> list[Case]:
        """The values of a case that pass a schema."""
        keywords, before = node.keywords, case.shape
        if node.is_nullable and before.type == "null":
            return [case._replace(intended=True)]
        shape = _of_type(before, keywords["type"]) if "type" in keywords else before
        if not shape:
            return []
        self.budget.spend(_CASE_WORK + len(keywords.get("enum", ())))
        applicators = [keyword for keyword in keywords if keyword in _APPLICATORS]
        # Keys count as declared in the order of the schema's text, so the applicators that stand before
        # `properties` are applied first.
        order = list(keywords)
        early = [k for k in applicators if "properties" in order[order.index(k) :]] if applicators else []
        cases = [Case(shape, case.recursive, _is_intended(case, node), case.deferred)]
        for keyword in (*early, None, *applicators[len(early) :]):
            narrowed = []
            for part in cases:
                try:
                    narrowed += self._apply(part, node, keyword, refs)
                except UnsupportedError as error:
                    self._omissions.append(error)
            cases = narrowed
        if isinstance(before, Array | Object):
            cases = [c._replace(shape=c.shape.unevaluated(node, len(before.rules))) for c in cases]  # type: ignore[attr-defined]
        return cases

    def _apply(self, case: Case, node: SchemaNode, keyword: str | None, refs: RefPath) -> list[Case]:
        """The values that pass one applicator, such as `anyOf`.

        If `keyword` is None, those that pass the rest.
        """
        if keyword is None:
            cases = case.narrowed(case.shape.narrow(node, self))
            for options in _listed_containers(case.shape, node, node.keywords):
                cases = [part.deferring(self._pass, option, refs) for part in cases for option in options]
            return cases
        if keyword in REFERENCES:
            return self._pass(*_follow(case, node, keyword, refs))
        if keyword == "not":
            return [case.deferring(self._fail, node["not"], refs)]
        if keyword == "if":
            return [case.deferring(self._apply_if, node, refs)]
        if keyword in _DEPENDENCIES:
            cases = [case]
            for name, needs in node.keywords[keyword].items() if isinstance(case.shape, Object) else ():
                cases = [
                    p
                    for part in cases
                    for p in self._apply_dependency(part, node, name, needs, keyword, refs)
                ]
                cases = self._capped(cases, node)
            return cases
        options = node.children(keyword)
        if keyword == "allOf":
            cases = [case]
            for option in options:
                cases = self._all_pass(cases, option, refs)
            return cases
        passed = [self._pass(case, option, refs) for option in options]
        if keyword == "anyOf" or _is_nullable_union(case, options, passed):
            return [part for parts in passed for part in parts]
        return list(self._exactly_one(options, passed, refs))

    def _exactly_one(
        self, options: list[SchemaNode], passed: list[list[Case]], refs: RefPath
    ) -> Iterator[Case]:
        """For `oneOf`: makes the values that passed each option fail all the other options."""
        # A listed value only has to fail the options that might allow it. So a long `oneOf` of constants
        # takes linear time.
        options_by_value, unlisted = collections.defaultdict(list), []
        for index, option in enumerate(options):
            values = next(listed_values(option.as_written.draft_keywords), None)
            if values is None:
                unlisted.append(index)
            for value in values or ():
                if not isinstance(value, list | dict):
                    options_by_value[value].append(index)
        failures = [(self._fail, option, refs) for option in options]
        for index, parts in enumerate(passed):
            for part in parts:
                overlapping: Sequence[int] = range(len(options))
                if values := getattr(part.shape, "values", None):
                    overlapping = sorted(set(unlisted).union(*(options_by_value[value] for value in values)))
                self.budget.spend(len(overlapping))
                yield part._replace(
                    deferred=(*part.deferred, *(failures[n] for n in overlapping if n != index))
                )

    def _apply_dependency(
        self, case: Case, node: SchemaNode, name: str, needs: Any, keyword: str, refs: RefPath
    ) -> list[Case]:
        """Splits a case into the objects without the key `name`, and those with it that meet `needs`."""
        shape = case.shape
        assert isinstance(shape, Object)
        if isinstance(needs, list):
            if set(needs) <= {name, *shape.required}:
                return [case]
            return case.narrowed(shape.without_key(name)) + case.narrowed(shape.with_keys(name, *needs))
        present = case.narrowed(shape.with_keys(name))
        if keyword in node.draft_keywords:
            present = self._all_pass(present, node.child(needs), refs)
        else:  # `unevaluatedProperties` must not see what the draft ignores
            present = [part.deferring(self._pass, node.child(needs), refs) for part in present]
        return case.narrowed(shape.without_key(name)) + present

    def _apply_if(self, case: Case, node: SchemaNode, refs: RefPath) -> list[Case]:
        if "then" not in node.keywords and "else" not in node.keywords:
            return [case]
        taken, not_taken = self._pass(case, node["if"], refs), self._fail(case, node["if"], refs)
        if "then" in node.keywords:
            taken = self._all_pass(taken, node["then"], refs)
        if "else" in node.keywords:
            not_taken = self._all_pass(not_taken, node["else"], refs)
        return taken + not_taken

    def _fail(self, case: Case, node: SchemaNode, refs: RefPath) -> list[Case]:
        """The values of a case that fail a schema."""
        self.budget.spend(_CASE_WORK + len(node.keywords.get("enum", ())))
        cases: list[Case] = []
        omissions = len(self._omissions)
        if node.is_nullable and case.shape.type == "null":
            return cases
        if key := next(iter(node.corrected), None):
            reason = "it is misspelt, so validators ignore it, and no value is sure to break it"
            self._omissions.append(node.unsupported(key, reason))
        for way in self._ways_to_fail(case, node.as_written, refs):
            if isinstance(way, _CoveringCases):
                del self._omissions[omissions:]
                return way
            cases += way
        return cases

    def _all_fail(self, case: Case, nodes: list[SchemaNode], refs: RefPath) -> list[Case]:
        """The values of a case that fail every one of the schemas."""
        cases: list[Case] = _CoveringCases([case])
        for node in nodes:
            ways = [self._fail(part, node, refs) for part in cases]
            covers = all(isinstance(each, _CoveringCases) for each in (cases, *ways))
            parts = [part for way in ways for part in way]
            cases = _CoveringCases(parts) if covers else self._capped(parts, node)
        return cases

    def _ways_to_fail(self, case: Case, node: SchemaNode, refs: RefPath) -> Iterator[list[Case]]:
        """For each way to break one keyword of the schema, yields the values of the case that do so."""
        keywords, shape = node.draft_keywords, case.shape
        if "type" in keywords:
            if not _of_type(shape, keywords["type"]):
                yield _CoveringCases([case])
            elif isinstance(shape, Number) and "number" not in _as_list(keywords["type"]):
                yield case.narrowed(shape.integers(False))
        for violation in shape.violations(node, self):
            self.budget.spend(_CASE_WORK)
            if isinstance(violation, Covering):
                yield _CoveringCases(case.narrowed(violation.shape))
            elif isinstance(violation, UnsupportedError):
                self._omissions.append(violation)
            else:
                yield case.narrowed(violation)
        for options in _listed_containers(shape, node, keywords):
            yield self._all_fail(case, options, refs)
        for keyword in keywords:
            if keyword in _APPLICATORS:
                try:
                    yield from self._ways_to_fail_applicator(case, node, keyword, refs)
                except UnsupportedError as error:
                    self._omissions.append(error)
        if from_other_drafts := [k for k in node.keywords if k not in keywords]:
            reason = "this draft ignores it, so no value can break it"
            self._omissions.append(node.unsupported(from_other_drafts[0], reason))

    def _ways_to_fail_applicator(
        self, case: Case, node: SchemaNode, keyword: str, refs: RefPath
    ) -> Iterator[list[Case]]:
        shape = case.shape
        if keyword in REFERENCES:
            yield self._fail(*_follow(case, node, keyword, refs))
        elif keyword == "not":
            yield self._pass(case, node["not"], refs)
        elif keyword == "allOf":
            yield from (self._fail(case, option, refs) for option in node.children(keyword))
        elif keyword in ("anyOf", "oneOf"):
            options = node.children(keyword)
            yield self._all_fail(case, options, refs)
            passing = [self._pass(case, option, refs) for option in options if keyword == "oneOf"]
            for index, parts in enumerate(() if _is_nullable_union(case, options, passing) else passing):
                if passed := self._capped(parts, node):
                    for other in options[:index]:
                        yield self._capped(self._all_pass(passed, other, refs), node)
        elif keyword == "if":
            if "then" in node.keywords:
                taken = self._pass(case, node["if"], refs)
                yield [failed for part in taken for failed in self._fail(part, node["then"], refs)]
            if "else" in node.keywords:
                yield self._all_fail(case, [node["if"], node["else"]], refs)
        elif isinstance(shape, Object):
            for name, needs in node.keywords[keyword].items():
                if (present := shape.with_keys(name)) and isinstance(needs, list):
                    yield from (case.narrowed(present.without_key(needed)) for needed in needs)
                elif present:
                    yield list(self._fail(case._replace(shape=present), node.child(needs), refs))


def _as_list(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def _of_type(shape: Shape, types: str | list[str]) -> Shape | None:
    types = _as_list(types)
    if shape.type in types:
        return shape
    return shape.integers(True) if "integer" in types and isinstance(shape, Number) else None


def _is_intended(case: Case, node: SchemaNode) -> bool | None:
    """The value of `Case.intended` after this schema.

    `{"properties": {...}}` also allows every string and number, but its author almost surely meant an object.
    """
    keywords = node.keywords
    if case.intended or "type" in keywords or "enum" in keywords or "const" in keywords:
        return True
    described = [kind for keyword, kind in _DESCRIBES.items() if keyword in keywords]
    if described:
        return case.shape.type in described
    if node.document.dialect.is_literal:
        return case.intended
    suggested = {
        _SUGGESTS[key]
        for key in _SUGGESTS.keys() & keywords
        if keywords[key] not in _NO_OP_VALUES.get(key, ())
    }
    if keywords.get("format") in FORMATS:
        suggested.add("string")
    return False if suggested and case.shape.type not in suggested else case.intended


def _is_nullable_union(case: Case, options: list[SchemaNode], passed: list[list[Case]]) -> bool:
    """Whether the case is null and passed a `nullable` option of a `oneOf`.

    The author then means to allow null, even if it passes several options.
    """
    return case.shape.type == "null" and any(
        _is_nullable(option) for option, parts in zip(options, passed, strict=False) if parts
    )


def _is_nullable(node: SchemaNode) -> bool:
    """Whether a schema is `nullable`, directly or through `$ref` or `allOf`.

    Null must already have passed the schema, which shows that its references have no cycle.
    """
    return (
        node.is_nullable
        or ("$ref" in node.keywords and _is_nullable(node.follow("$ref")))
        or ("allOf" in node.keywords and any(map(_is_nullable, node.children("allOf"))))
    )


def _follow(case: Case, node: SchemaNode, keyword: str, refs: RefPath) -> tuple[Case, SchemaNode, RefPath]:
    target = node.follow(keyword)
    if target in refs:
        raise Error(str(node.unsupported(keyword, "it leads back to itself without going into the value")))
    return case._replace(recursive=case.recursive or target.is_recursive), target, (*refs, target)


def _listed_containers(
    shape: Shape, node: SchemaNode, keywords: dict[str, Any]
) -> Iterator[list[SchemaNode]]:
    """For `enum` and for `const`, yields a schema for each listed value of the shape's container type."""
    if isinstance(shape, Array | Object):
        for values in listed_values(keywords):
            yield [node.document.synthetic(_schema_of(v), node) for v in values if type_of(v) == shape.type]


def _schema_of(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """The schema that only this value passes."""
    if isinstance(value, list):
        return {
            "prefixItems": [{"const": item} for item in value],
            "minItems": len(value),
            "maxItems": len(value),
        }
    members = {name: {"const": member} for name, member in value.items()}
    return {"properties": members, "required": list(value), "additionalProperties": False}
