"""Writes the shapes of null, booleans, strings and numbers."""

import functools
import graphlib
import json
import math
from collections.abc import Iterable
from typing import Any

from jfsm._errors import UnsupportedError
from jfsm.automata import regex, to_dfa
from jfsm.automata.algorithms import algebra
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import NOTHING, Node
from jfsm.automata.core.tree_builder import TreeBuilder
from jfsm.automata.frontends import strings
from jfsm.schema.languages import numbers
from jfsm.schema.languages.quoting import quoted
from jfsm.schema.shapes.scalars import MOST_DECIMALS, Null, Number, String, exact
from jfsm.schema.write.attempt import Attempt

_CHARACTER = r'[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])'  # as `quoted` spells it
_CHARACTER_STATES = 7
_FRACTION = rf"-?(0|[1-9][0-9]{{0,7}})\.[0-9]{{0,{MOST_DECIMALS - 1}}}[1-9]"

_encode = json.JSONEncoder(ensure_ascii=False).encode


def dumps(value: object) -> str:
    """Escapes lone surrogates, which UTF-8 cannot spell."""
    return _encode(value).encode("utf-8", "backslashreplace").decode()


def spellings(value: Any, integer: bool | None = None) -> list[str]:
    """The texts of a listed value, the plainest first."""
    if isinstance(value, float) and value.is_integer():
        return [repr(int(value))] if integer else [repr(int(value)), repr(value)]
    return [dumps(value)]


class ScalarWriter:
    """A string's node leaves out the opening quote, and comes with a rough count of its states."""

    def __init__(self, builder: TreeBuilder, attempt: Attempt, scalar_dfas: dict[Any, DFA]) -> None:
        self.builder, self.attempt, self.budget = builder, attempt, builder.budget
        self._dfas = scalar_dfas  # kept from one attempt to the next
        self._lengths: dict[tuple[int, int | None], Node] = {}

    def bare_values(self, shape: Null | Number) -> list[str | DFA]:
        if isinstance(shape, Null):
            return [dumps(value) for value in shape.values]
        if shape.values:
            texts = [text for value in shape.values for text in spellings(value, shape.integer)]
            return [strings.from_strings(texts, self.budget)]
        key = (
            shape.integer,
            shape.lower,
            shape.upper,
            shape.multiple_of,
            shape.no_multiple_of,
            shape.decimal_steps,
            shape.excluded,
        )
        if key not in self._dfas:
            try:
                self._dfas[key] = _number_language(shape, self.budget)
            except UnsupportedError as error:
                has_step = shape.multiple_of or shape.no_multiple_of
                keyword = "multipleOf" if has_step else "minimum" if shape.lower else "maximum"
                node = shape.limited_by
                self.attempt.omit([node.unsupported(keyword, error) if node else error])
                return []
        return [self._dfas[key]] if self._dfas[key].states else []

    def string(self, shape: String) -> tuple[Node, int]:
        if shape.values:
            return self.one_of(shape.values), len(shape.values)
        language = shape.language or algebra.ALL_TEXT
        if not language.states:
            return NOTHING, 0
        body = self.within(language)
        if not shape.least and shape.most is None:
            return body, language.states + _CHARACTER_STATES
        shortest, longest = _length_range(language)
        if shape.most is not None and longest <= shape.most:
            shape = shape.replace(most=None)
        if shape.most is None and shape.least <= shortest:
            return body, language.states
        if shape.least > longest or (shape.most is not None and shape.most < shortest):
            return NOTHING, 0
        shape = shape.replace(least=max(shape.least, shortest))
        # Each state of the language is counted separately.
        most = self.attempt.capped_size(shape, "max_length", weight=min(8, 1 + language.states // 8))
        length = self._length(shape.least, most)
        if shape.language:
            return self.builder.both(body, length), language.states + (most or 0)
        return length, _CHARACTER_STATES * (most or shape.least)

    def one_of(self, values: Iterable[str]) -> Node:
        return self.builder.dfa(strings.from_strings([dumps(v)[1:] for v in values], self.budget))

    def within(self, language: DFA) -> Node:
        if language.fingerprint not in self._dfas:
            plain = language is algebra.ALL_TEXT
            self._dfas[language.fingerprint] = _any_string() if plain else quoted(language, self.budget)
        return self.builder.dfa(self._dfas[language.fingerprint], state=1)  # after the opening quote

    def _length(self, least: int, most: int | None) -> Node:
        if (least, most) not in self._lengths:
            builder, character = self.builder, to_dfa(regex(_CHARACTER))
            self.budget.spend(20 * (most or least))
            close = builder.text('"')
            body = self.within(algebra.ALL_TEXT) if most is None else close
            for length in reversed(range(least if most is None else most)):
                body = builder.either(builder.dfa(character, body), close if length >= least else NOTHING)
            self._lengths[least, most] = body
        return self._lengths[least, most]


def _length_range(language: DFA) -> tuple[int, float]:
    """The lengths of the shortest and the longest string."""
    rows = [[target for _, target in row] for row in language.rows()]
    nearest = {0: 0}
    for state, row in enumerate(rows):  # states are numbered breadth first
        for target in row:
            nearest.setdefault(target, nearest[state] + 1)
    shortest = nearest[int(language.accepting.argmax())]
    farthest: dict[int, int] = {}
    try:
        for state in graphlib.TopologicalSorter(dict(enumerate(rows))).static_order():
            farthest[state] = max((farthest[target] + 1 for target in rows[state]), default=0)
    except graphlib.CycleError:
        return shortest, math.inf
    return shortest, farthest[0]


def _number_language(shape: Number, budget: Budget) -> DFA:
    if shape.lower or shape.upper or shape.multiple_of:
        language = numbers.number_language(
            integer=bool(shape.integer),
            lower=shape.lower,
            upper=shape.upper,
            multiple_of=shape.multiple_of,
            budget=budget,
        )
    else:
        language = _any_number(bool(shape.integer))
    if shape.integer is False:
        language = algebra.intersection(language, to_dfa(regex(_FRACTION)), budget)
    for step in shape.no_multiple_of:
        language = numbers.excluding_multiples(language, step, budget)
    for step in shape.decimal_steps:
        language = algebra.intersection(language, numbers.exact_multiples(step, budget), budget)
    if shape.excluded:
        language = numbers.excluding(language, sorted(map(exact, shape.excluded)), budget)
    return language


@functools.cache
def _any_number(integer: bool) -> DFA:
    return numbers.number_language(integer=integer, lower=None, upper=None, multiple_of=(), budget=Budget())


@functools.cache
def _any_string() -> DFA:
    return quoted(algebra.ALL_TEXT, Budget())
