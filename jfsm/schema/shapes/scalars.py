"""The shapes of null, booleans, strings and numbers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, Self

from jfsm._errors import UnsupportedError
from jfsm.automata import regex, to_dfa
from jfsm.automata.algorithms import algebra
from jfsm.automata.core.dfa import DFA
from jfsm.automata.frontends import strings
from jfsm.schema.languages import format_checks, openapi_formats
from jfsm.schema.languages.formats import format_language
from jfsm.schema.languages.numbers import Endpoint
from jfsm.schema.read.document import SchemaNode
from jfsm.schema.read.keywords import AUTOMATON, DECIMAL_STEP
from jfsm.schema.shapes.shape import Covering, Shape, ShapeContext, Sized, Violation, listed_values, type_of

# The most decimals in a number that must not be an integer. With more, a float could round it to one.
MOST_DECIMALS = 7

# Every string of a format matches its pattern here, so a string that does not is sure to fail the format.
_FORMAT_SUPERSETS = {
    "date": r"\d{4}-\d\d-\d\d",
    "date-time": r"\d{4}-\d\d-\d\d.\d\d:.*",
    "time": r"\d\d:\d\d.*",
    "duration": r"[+-]?[Pp].*",
    "email": r".*@.*",
    "hostname": r"[^:/@ ]+",
    "ipv4": r"\d+\.\d+\.\d+\.\d+",
    "ipv6": r".*:.*",
    "uri": r".*:.*",
    "uuid": r".{8}-.*",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Null(Shape):
    type = "null"
    values: tuple[bool | None, ...] = (None,)

    def narrow(self, node: SchemaNode, context: ShapeContext) -> Self | None:
        values = self.values
        for allowed in listed_values(node.keywords):
            values = tuple(value for value in values if any(value is other for other in allowed))
        return self.replace(values=values) if values else None

    def violations(self, node: SchemaNode, context: ShapeContext) -> Iterator[Violation]:
        for allowed in listed_values(node.draft_keywords):
            values = tuple(value for value in self.values if all(value is not other for other in allowed))
            if values:
                yield Covering(self) if values == self.values else self.replace(values=values)


@dataclasses.dataclass(frozen=True, eq=False)
class Boolean(Null):
    type = "boolean"
    values: tuple[bool | None, ...] = (True, False)


@dataclasses.dataclass(frozen=True, eq=False)
class String(Sized):
    """A set of strings: either a list of `values`, or the strings of `language` within a range of lengths."""

    type = "string"
    keyword_suffix = "Length"
    values: tuple[str, ...] | None = None
    language: DFA | None = None  # of decoded strings; None for all
    # The tests for values that a later `enum` or `const` lists. They may allow more than `language`, because
    # the DFA of a format leaves out some valid strings.
    checks: tuple[Callable[[str], bool], ...] = ()
    has_format: bool = False

    def narrow(self, node: SchemaNode, context: ShapeContext) -> Self | None:
        shape: Self | None = self
        for allowed in listed_values(node.keywords):
            shape = shape and shape._among([value for value in allowed if isinstance(value, str)])
        shape = shape and shape.narrow_size(node)
        if shape and "pattern" in node.keywords:
            shape = shape._within(context.pattern(node, "pattern", node.keywords["pattern"]), context)
        if shape and AUTOMATON in node.keywords:
            shape = shape._within(context.automaton(node), context)
        if shape and (language := _format(node)):
            is_valid = functools.partial(format_checks.is_valid, node.keywords["format"])
            shape = shape.replace(has_format=True)._within(language, context, is_valid)
        name = None if "pattern" in node.keywords else node.openapi_format  # a pattern takes precedence
        if shape and (language := openapi_formats.string_language(name, context.budget)):
            shape = shape._within(language, context)
        return shape

    def is_empty(self, context: ShapeContext) -> bool:
        return self.values is None and self.language is not None and not self.language.states

    def violations(self, node: SchemaNode, context: ShapeContext) -> Iterator[Violation]:
        for allowed in listed_values(node.draft_keywords):
            values = {value for value in allowed if isinstance(value, str)}
            if self.values is not None:
                yield self._as_violation(self._among([value for value in self.values if value not in values]))
            else:
                texts = [value for value in values if algebra.ALL_TEXT.accepts(value)]
                yield self._as_violation(self._outside(strings.from_strings(texts, context.budget), context))
        yield from self.size_violations(node)
        try:
            if "pattern" in node.keywords:
                pattern = context.pattern(node, "pattern", node.keywords["pattern"])
                yield self._as_violation(self._outside(pattern, context))
            if AUTOMATON in node.keywords:
                yield self._as_violation(self._outside(context.automaton(node), context))
            if (name := node.keywords.get("format")) in _FORMAT_SUPERSETS:
                superset = to_dfa(regex(f"(?s){_FORMAT_SUPERSETS[name]}"))
                yield self._as_violation(self._outside(superset, context))
            elif _format(node):
                yield node.unsupported("format", "strings that break this format cannot be listed")
        except UnsupportedError as error:
            yield error

    def with_size(self, least: int, most: int | None, node: SchemaNode) -> Self | None:
        if self.values is None:
            return super().with_size(least, most, node)
        return self._among([v for v in self.values if least <= len(v) <= (len(v) if most is None else most)])

    def _as_violation(self, shape: Self | None) -> Violation:
        covers = shape and shape.values == self.values and shape.language is self.language
        return Covering(shape) if shape and covers else shape

    def _among(self, values: list[str]) -> Self | None:
        if self.values is not None:
            wanted = set(values)
            kept = tuple(value for value in self.values if value in wanted)
        else:
            most = math.inf if self.most is None else self.most
            kept = tuple(value for value in values if self.least <= len(value) <= most)
            kept = tuple(value for value in kept if all(check(value) for check in self.checks))
        if not kept:
            return None
        return self if kept == self.values else self.replace(values=kept)

    def _within(
        self, language: DFA, context: ShapeContext, check: Callable[[str], bool] | None = None
    ) -> Self | None:
        check = check or language.accepts
        if self.values is not None:
            return self._among(list(filter(check, self.values)))
        if self.language:
            language = algebra.intersection(self.language, language, context.budget)
        return self._with_language(language, check)

    def _outside(self, language: DFA, context: ShapeContext) -> Self | None:
        def check(value: str) -> bool:
            # A DFA rejects surrogates whatever its pattern says, so that proves nothing.
            return not language.accepts(value) and algebra.ALL_TEXT.accepts(value)

        if self.values is not None:
            return self._among(list(filter(check, self.values)))
        rest = algebra.difference(self.language or algebra.ALL_TEXT, language, context.budget)
        return self._with_language(rest, check)

    def _with_language(self, language: DFA, check: Callable[[str], bool]) -> Self | None:
        if not language.states and not self.has_format:  # With a format, a listed value may still be valid.
            return None
        is_same = language.fingerprint == (self.language or algebra.ALL_TEXT).fingerprint
        return self.replace(language=self.language if is_same else language, checks=(*self.checks, check))


def _format(node: SchemaNode) -> DFA | None:
    try:
        return format_language(node.keywords["format"]) if "format" in node.keywords else None
    except UnsupportedError as error:
        raise node.unsupported("format", error) from None


@dataclasses.dataclass(frozen=True, eq=False)
class Number(Shape):
    type = "number"
    values: tuple[float, ...] | None = None
    excluded: frozenset[float] = frozenset()
    integer: bool | None = None  # False for numbers that are not integers, None for all
    lower: Endpoint | None = None
    upper: Endpoint | None = None
    multiple_of: tuple[Fraction, ...] = ()
    no_multiple_of: tuple[Fraction, ...] = ()  # set only when `integer` is True or False
    decimal_steps: tuple[Fraction, ...] = ()  # as `multiple_of`, but with no more decimals than the step has
    # For errors: the schema that gave the last of `multiple_of`, or else the first bound.
    limited_by: SchemaNode | None = None

    def integers(self, wanted: bool) -> Self | None:
        if self.integer is not None:
            return self if self.integer == wanted else None
        return self.replace(integer=wanted)._simplified()

    def narrow(self, node: SchemaNode, context: ShapeContext) -> Self | None:
        shape: Self | None = self
        for allowed in listed_values(node.keywords):
            shape = shape and shape._among(_numbers(allowed))
        for side, bound in _bounds(node):
            shape = shape and shape._bounded(side, bound, node)
        if shape and (span := openapi_formats.RANGES.get(node.openapi_format or "")):
            shape = shape.integers(True) if span.is_integer else shape
            for side, bound in _format_bounds(span, dict(_bounds(node))):
                shape = shape and shape._bounded(side, bound, node)
        if shape and "multipleOf" in node.keywords:
            multiple_of = (*shape.multiple_of, exact(node.keywords["multipleOf"]))
            shape = shape.replace(multiple_of=multiple_of, limited_by=node)._simplified()
        if shape and DECIMAL_STEP in node.keywords:
            steps = (*shape.decimal_steps, Fraction(node.keywords[DECIMAL_STEP]))
            shape = shape.replace(decimal_steps=steps)._simplified()
        return shape

    def violations(self, node: SchemaNode, context: ShapeContext) -> Iterator[Violation]:
        for allowed in listed_values(node.draft_keywords):
            others = self.replace(excluded=self.excluded.union(_numbers(allowed)))._simplified()
            yield self._as_violation(others) if self.values or not _numbers(allowed) else others
        for side, bound in _bounds(node):
            other_side = "upper" if side == "lower" else "lower"
            shape = self._bounded(other_side, Endpoint(bound.value, not bound.exclusive), node)
            yield self._as_violation(shape) if self.values or shape is self else shape
        if "multipleOf" in node.keywords:
            yield from self._no_multiples(exact(node.keywords["multipleOf"]), node)

    def _no_multiples(self, step: Fraction, node: SchemaNode) -> Iterator[Violation]:
        def without(shape: Self | None, divisor: Fraction) -> Self | None:
            return shape and shape.replace(no_multiple_of=(*self.no_multiple_of, divisor), limited_by=node)

        if self.values:
            yield self._as_violation(self._among([value for value in self.values if exact(value) % step]))
        elif step not in self.multiple_of:
            fractions = self.integers(False)
            if fractions and Fraction(1, 10**MOST_DECIMALS) % step == 0:
                yield node.unsupported("multipleOf", f"to break it takes over {MOST_DECIMALS} decimals")
            else:
                yield fractions if step.denominator == 1 else without(fractions, step)
            if step.numerator > 1:
                yield without(self.integers(True), Fraction(step.numerator))

    def _as_violation(self, shape: Self | None) -> Violation:
        return Covering(self) if shape and shape.values == self.values else shape

    def _among(self, values: list[float]) -> Self | None:
        wanted = set(values)
        kept = values if self.values is None else [value for value in self.values if value in wanted]
        return self.replace(values=tuple(kept))._simplified()

    def _bounded(self, side: str, bound: Endpoint, node: SchemaNode) -> Self | None:
        sign, old = (1, self.lower) if side == "lower" else (-1, self.upper)
        if old and (sign * old.value, old.exclusive) >= (sign * bound.value, bound.exclusive):
            return self
        return self.replace(**{side: bound}, limited_by=self.limited_by or node)._simplified()

    def _simplified(self) -> Self | None:
        if self.values is not None:
            values = tuple(filter(self._holds, self.values))
            return self.replace(values=values) if values else None
        lower, upper = self.lower, self.upper
        if lower and upper and (lower.value, lower.exclusive or upper.exclusive) > (upper.value, False):
            return None
        return self

    def _holds(self, value: float) -> bool:
        lower, upper = self.lower, self.upper
        return (
            value not in self.excluded
            and self.integer in (None, value == int(value))
            and (not lower or (exact(value), False) >= (lower.value, lower.exclusive))
            and (not upper or (exact(value), upper.exclusive) <= (upper.value, False))
            and all(exact(value) % step for step in self.no_multiple_of)
            and not any(exact(value) % step for step in (*self.multiple_of, *self.decimal_steps))
        )


@functools.lru_cache(maxsize=1024, typed=True)
def exact(number: float) -> Fraction:
    """The number as it was written, so that 0.1 is a tenth."""
    return Fraction(repr(number))


def _numbers(values: list[Any]) -> list[float]:
    return [v for v in values if type_of(v) == "number" and (isinstance(v, int) or math.isfinite(v))]


def _format_bounds(
    span: openapi_formats.NumberRange, own: dict[str, Endpoint]
) -> Iterator[tuple[str, Endpoint]]:
    """The bounds that a format such as `int8` adds, where the schema has no conflicting bounds of its `own`.

    Authors write `int8` with a range of 0 to 255, and mean an unsigned byte.
    """
    if "lower" not in own and own.get("upper", span.upper).value >= span.lower.value:
        yield "lower", span.lower
    if "upper" not in own and own.get("lower", span.lower).value <= span.upper.value:
        yield "upper", span.upper


def _bounds(node: SchemaNode) -> Iterator[tuple[str, Endpoint]]:
    for side, inclusive, exclusive in (
        ("lower", "minimum", "exclusiveMinimum"),
        ("upper", "maximum", "exclusiveMaximum"),
    ):
        strict = node.keywords.get(exclusive, False)  # a flag in draft 4, and a bound of its own later
        if inclusive in node.keywords:
            yield side, Endpoint(exact(node.keywords[inclusive]), strict is True)
        if not isinstance(strict, bool):
            yield side, Endpoint(exact(strict), True)
