"""Reduces demands on a value to a union of shapes: references, `allOf`, `anyOf`, `oneOf`, `not` and `if`.

Nothing is ever complemented. To fail a schema, a shape is narrowed until it is sure to break some keyword.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from jfsm._errors import Error, UnsupportedError
from jfsm.automata.algorithms import algebra
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.schema.languages.ecma import search_language
from jfsm.schema.read.document import REFERENCES, Demands, SchemaNode
from jfsm.schema.shapes.arrays import Array
from jfsm.schema.shapes.objects import Object
from jfsm.schema.shapes.scalars import Boolean, Null, Number, String
from jfsm.schema.shapes.shape import Shape, Whole, listed, type_of

MAX_CASES = 48  # how many cases negations and conditions may split one into

_PROBE_DEPTH = 4
_CASE_WORK = 40
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_APPLICATORS = frozenset({"allOf", "anyOf", "oneOf", "not", "if", *_DEPENDENCIES, *REFERENCES})
_DESCRIBES = {"properties": "object", "items": "array", "prefixItems": "array"}

Trail = tuple[SchemaNode, ...]  # the references followed without going into the value
Step = Callable[["Case", SchemaNode, Trail], list["Case"]]


class Case(NamedTuple):
    shape: Shape
    recursive: bool = False  # whether a recursive reference led here
    meant: bool | None = None  # True if a schema asks for this type, else False if one describes another
    # Steps that split a shape wait until all else is known of it, when far fewer of the parts are alive.
    later: tuple[tuple[Step, SchemaNode, Trail], ...] = ()

    def narrowed(self, shape: Shape | None) -> list["Case"]:
        return [Case(shape, self.recursive, self.meant, self.later)] if shape else []

    def deferring(self, step: Step, node: SchemaNode, trail: Trail) -> "Case":
        return Case(self.shape, self.recursive, self.meant, (*self.later, (step, node, trail)))


class Form(NamedTuple):
    cases: list[Case]
    losses: list[UnsupportedError]  # why some valid values are in no case


class _All(list[Case]):
    """Cases that keep all of the one they came from, so that other ways to fail add nothing."""


_ANYTHING = [Case(shape) for shape in (Object(), Array(), String(), Number(), Boolean(), Null())]


class Logic:
    def __init__(self, budget: Budget, additional_properties: bool) -> None:
        self.budget, self.additional_properties = budget, additional_properties
        self._forms: dict[Demands, Form] = {}
        self._empty: dict[Demands, bool] = {(): False}
        self._patterns: dict[str, DFA] = {}
        self._regions: dict[tuple[DFA, ...], dict[frozenset[DFA], DFA]] = {
            (): {frozenset(): algebra.ALL_TEXT}
        }
        self._losses: list[UnsupportedError] = []
        self._probing = 0

    def form(self, demands: Demands) -> Form:
        if demands not in self._forms:
            outer, self._losses = self._losses, []
            cases = _ANYTHING
            for node, passes in demands:
                if passes:
                    cases = self._all_pass(cases, node, ())
                else:
                    cases = [case.deferring(self._fail, node, ()) for case in cases]
            self._forms[demands] = Form([done for case in cases for done in self._settle(case)], self._losses)
            self._losses = outer
        return self._forms[demands]

    def is_empty(self, demands: Demands) -> bool:
        if demands not in self._empty:
            if any((node, True) in demands for node, passes in demands if not passes):
                return True
            if self._probing >= _PROBE_DEPTH:
                return False
            self._empty[demands] = False  # the answer for a schema that asks about itself
            self._probing += 1
            cases, losses = self.form(demands)
            self._empty[demands] = not losses and all(case.shape.is_empty(self) for case in cases)
            self._probing -= 1
        return self._empty[demands]

    def pattern(self, node: SchemaNode, keyword: str, pattern: str) -> DFA:
        if pattern not in self._patterns:
            try:
                self._patterns[pattern] = search_language(pattern, self.budget)
            except Error as error:
                raise type(error)(str(node.refusal(keyword, error))) from None
        return self._patterns[pattern]

    def regions(self, patterns: tuple[DFA, ...]) -> dict[frozenset[DFA], DFA]:
        """Splits all strings by which of the patterns they match."""
        if patterns not in self._regions:
            self._regions[patterns] = {
                matched: part
                for before, language in self.regions(patterns[:-1]).items()
                for matched, part in (
                    (before | {patterns[-1]}, algebra.intersection(language, patterns[-1], self.budget)),
                    (before, algebra.difference(language, patterns[-1], self.budget)),
                )
                if part.states
            }
        return self._regions[patterns]

    def _settle(self, first: Case) -> list[Case]:
        done, waiting = [], [first]
        while waiting:
            split = []
            for case in waiting:
                if case.later:
                    step, node, trail = case.later[0]
                    split += step(case._replace(later=case.later[1:]), node, trail)
                else:
                    done.append(case)
            waiting = self._capped(split, node) if len(split) > len(waiting) else split
        return done

    def _capped(self, cases: list[Case], node: SchemaNode) -> list[Case]:
        cases = [case for case in cases if not case.shape.is_empty(self)]
        if len(cases) > MAX_CASES:
            reason = f"the conditions at {node.pointer} make more than {MAX_CASES} cases"
            self._losses.append(UnsupportedError(f"`not`, `oneOf`, `if` or a dependency: {reason}."))
        return cases[:MAX_CASES]

    def _all_pass(self, cases: list[Case], node: SchemaNode, trail: Trail) -> list[Case]:
        return [passed for case in cases for passed in self._pass(case, node, trail)]

    def _pass(self, case: Case, node: SchemaNode, trail: Trail) -> list[Case]:
        """The values of a case that pass a schema."""
        keywords, before = node.keywords, case.shape
        shape = _of_type(before, keywords["type"]) if "type" in keywords else before
        if not shape:
            return []
        self.budget.spend(_CASE_WORK + len(keywords.get("enum", ())))
        applicators = [keyword for keyword in keywords if keyword in _APPLICATORS]
        # Keys are declared in the order of the text, so what stands before `properties` goes first.
        order = list(keywords)
        early = [k for k in applicators if "properties" in order[order.index(k) :]] if applicators else []
        cases = [Case(shape, case.recursive, _is_meant(case, keywords), case.later)]
        for keyword in (*early, None, *applicators[len(early) :]):
            narrowed = []
            for part in cases:
                try:
                    narrowed += self._apply(part, node, keyword, trail)
                except UnsupportedError as error:
                    self._losses.append(error)
            cases = narrowed
        if isinstance(before, Array | Object):
            cases = [c._replace(shape=c.shape.unevaluated(node, len(before.rules))) for c in cases]  # type: ignore[attr-defined]
        return cases

    def _apply(self, case: Case, node: SchemaNode, keyword: str | None, trail: Trail) -> list[Case]:
        """The values that pass one applicator, or for None, the keywords of their own type."""
        if keyword is None:
            cases = case.narrowed(case.shape.meet(node, self))
            for options in _listed_containers(case.shape, node, node.keywords):
                cases = [part.deferring(self._pass, option, trail) for part in cases for option in options]
            return cases
        if keyword in REFERENCES:
            return self._pass(*_follow(case, node, keyword, trail))
        if keyword == "not":
            return [case.deferring(self._fail, node["not"], trail)]
        if keyword == "if":
            return [case.deferring(self._branch, node, trail)]
        if keyword in _DEPENDENCIES:
            cases = [case]
            for name, needs in node.keywords[keyword].items() if isinstance(case.shape, Object) else ():
                cases = [p for part in cases for p in self._depend(part, node, name, needs, keyword, trail)]
                cases = self._capped(cases, node)
            return cases
        options = node.children(keyword)
        if keyword == "allOf":
            cases = [case]
            for option in options:
                cases = self._all_pass(cases, option, trail)
            return cases
        passed = [self._pass(case, option, trail) for option in options]
        if keyword == "anyOf":
            return [part for parts in passed for part in parts]
        return list(self._alone(options, passed, trail))

    def _alone(self, options: list[SchemaNode], passed: list[list[Case]], trail: Trail) -> Iterator[Case]:
        """Makes the values that passed each option of a `oneOf` fail the others."""
        # A long list of constants takes linear time, as each is held only against the options that allow it.
        listing, unlisted = collections.defaultdict(list), []
        for index, option in enumerate(options):
            values = next(listed(option.binding), None)
            if values is None:
                unlisted.append(index)
            for value in values or ():
                if not isinstance(value, list | dict):
                    listing[value].append(index)
        failures = [(self._fail, option, trail) for option in options]
        for index, parts in enumerate(passed):
            for part in parts:
                rivals: Sequence[int] = range(len(options))
                if values := getattr(part.shape, "values", None):
                    rivals = sorted(set(unlisted).union(*(listing[value] for value in values)))
                self.budget.spend(len(rivals))
                yield part._replace(later=(*part.later, *(failures[n] for n in rivals if n != index)))

    def _depend(
        self, case: Case, node: SchemaNode, name: str, needs: Any, keyword: str, trail: Trail
    ) -> list[Case]:
        shape = case.shape
        assert isinstance(shape, Object)
        if isinstance(needs, list):
            if set(needs) <= {name, *shape.required}:
                return [case]
            return case.narrowed(shape.lacking(name)) + case.narrowed(shape.having(name, *needs))
        present = case.narrowed(shape.having(name))
        if keyword in node.binding:
            present = self._all_pass(present, node.child(needs), trail)
        else:  # `unevaluatedProperties` must not see what the draft ignores
            present = [part.deferring(self._pass, node.child(needs), trail) for part in present]
        return case.narrowed(shape.lacking(name)) + present

    def _branch(self, case: Case, node: SchemaNode, trail: Trail) -> list[Case]:
        if "then" not in node.keywords and "else" not in node.keywords:
            return [case]
        taken, not_taken = self._pass(case, node["if"], trail), self._fail(case, node["if"], trail)
        if "then" in node.keywords:
            taken = self._all_pass(taken, node["then"], trail)
        if "else" in node.keywords:
            not_taken = self._all_pass(not_taken, node["else"], trail)
        return taken + not_taken

    def _fail(self, case: Case, node: SchemaNode, trail: Trail) -> list[Case]:
        """The values of a case that fail a schema."""
        self.budget.spend(_CASE_WORK + len(node.keywords.get("enum", ())))
        cases: list[Case] = []
        losses = len(self._losses)
        for way in self._ways_to_fail(case, node, trail):
            if isinstance(way, _All):
                del self._losses[losses:]
                return way
            cases += way
        return cases

    def _all_fail(self, case: Case, nodes: list[SchemaNode], trail: Trail) -> list[Case]:
        cases: list[Case] = _All([case])
        for node in nodes:
            ways = [self._fail(part, node, trail) for part in cases]
            whole = isinstance(cases, _All) and all(isinstance(way, _All) for way in ways)
            parts = [part for way in ways for part in way]
            cases = _All(parts) if whole else self._capped(parts, node)
        return cases

    def _ways_to_fail(self, case: Case, node: SchemaNode, trail: Trail) -> Iterator[list[Case]]:
        keywords, shape = node.binding, case.shape
        if "type" in keywords:
            if not _of_type(shape, keywords["type"]):
                yield _All([case])
            elif isinstance(shape, Number) and "number" not in _as_list(keywords["type"]):
                yield case.narrowed(shape.integers(False))
        for violation in shape.violations(node, self):
            self.budget.spend(_CASE_WORK)
            if isinstance(violation, Whole):
                yield _All(case.narrowed(violation.shape))
            elif isinstance(violation, UnsupportedError):
                self._losses.append(violation)
            else:
                yield case.narrowed(violation)
        for options in _listed_containers(shape, node, keywords):
            yield self._all_fail(case, options, trail)
        for keyword in keywords:
            if keyword in _APPLICATORS:
                try:
                    yield from self._ways_to_fail_applicator(case, node, keyword, trail)
                except UnsupportedError as error:
                    self._losses.append(error)
        if foreign := [k for k in node.keywords if k not in keywords]:
            self._losses.append(node.refusal(foreign[0], "this draft ignores it, so no value can break it"))

    def _ways_to_fail_applicator(
        self, case: Case, node: SchemaNode, keyword: str, trail: Trail
    ) -> Iterator[list[Case]]:
        shape = case.shape
        if keyword in REFERENCES:
            yield self._fail(*_follow(case, node, keyword, trail))
        elif keyword == "not":
            yield self._pass(case, node["not"], trail)
        elif keyword == "allOf":
            yield from (self._fail(case, option, trail) for option in node.children(keyword))
        elif keyword in ("anyOf", "oneOf"):
            options = node.children(keyword)
            yield self._all_fail(case, options, trail)
            for index, option in enumerate(options if keyword == "oneOf" else ()):
                if passed := self._capped(self._pass(case, option, trail), node):
                    for other in options[:index]:
                        yield self._capped(self._all_pass(passed, other, trail), node)
        elif keyword == "if":
            if "then" in node.keywords:
                taken = self._pass(case, node["if"], trail)
                yield [failed for part in taken for failed in self._fail(part, node["then"], trail)]
            if "else" in node.keywords:
                yield self._all_fail(case, [node["if"], node["else"]], trail)
        elif isinstance(shape, Object):
            for name, needs in node.keywords[keyword].items():
                if (present := shape.having(name)) and isinstance(needs, list):
                    yield from (case.narrowed(present.lacking(needed)) for needed in needs)
                elif present:
                    yield list(self._fail(case._replace(shape=present), node.child(needs), trail))


def _as_list(types: str | list[str]) -> list[str]:
    return [types] if isinstance(types, str) else types


def _of_type(shape: Shape, types: str | list[str]) -> Shape | None:
    types = _as_list(types)
    if shape.type in types:
        return shape
    return shape.integers(True) if "integer" in types and isinstance(shape, Number) else None


def _is_meant(case: Case, keywords: dict[str, Any]) -> bool | None:
    if case.meant or "type" in keywords or "enum" in keywords or "const" in keywords:
        return True
    described = [kind for keyword, kind in _DESCRIBES.items() if keyword in keywords]
    return case.shape.type in described if described else case.meant


def _follow(case: Case, node: SchemaNode, keyword: str, trail: Trail) -> tuple[Case, SchemaNode, Trail]:
    target = node.follow(keyword)
    if target in trail:
        raise Error(str(node.refusal(keyword, "it leads back to itself without going into the value")))
    return case._replace(recursive=case.recursive or target.is_recursive), target, (*trail, target)


def _listed_containers(
    shape: Shape, node: SchemaNode, keywords: dict[str, Any]
) -> Iterator[list[SchemaNode]]:
    """For `enum` and for `const`, a schema for each array or object that it lists."""
    if isinstance(shape, Array | Object):
        for values in listed(keywords):
            yield [node.document.made(_schema_of(v), node) for v in values if type_of(v) == shape.type]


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
