"""Turns the shapes of null, booleans, strings and numbers into a `Value`."""

import functools
import json
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from jfsm._errors import UnsupportedError
from jfsm.automata import regex, to_dfa
from jfsm.automata.algorithms import algebra
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.cache import cached
from jfsm.automata.core.dfa import DFA
from jfsm.grammars.values.forms import Strings, Value
from jfsm.grammars.values.pieces import longest_text, within_length
from jfsm.schema.languages import numbers
from jfsm.schema.shapes.scalars import MOST_DECIMALS, Null, Number, String, exact
from jfsm.schema.shapes.shape import Shape, Sized

_FRACTION = rf"-?(0|[1-9][0-9]{{0,7}})\.[0-9]{{0,{MOST_DECIMALS - 1}}}[1-9]"
# One spelling of each number. With up to 15 digits, no two fractions are read as the same float.
_PLAIN_NUMBER = r"0|-?[1-9][0-9]*|-?(?=[0-9.]{3,16}\Z)(0|[1-9][0-9]*)\.[0-9]*[1-9]"
_NEVER = 1 << 29  # No row gets this long, so a greater bound needs no counting.


def bound_of(shape: Sized, cap: int | None, free: int = 0) -> int | None:
    """The greatest size to allow, or None for no bound.

    The caller's `cap` lowers a bound that the schema has, but never adds one. `free` entries do not count
    towards the cap.
    """
    if shape.most is None or (cap is None and shape.most >= _NEVER):
        return None
    return shape.most if cap is None else min(shape.most, max(free + cap, shape.least))


def scalar_value(
    shapes: Iterable[Shape], max_length: int | None, budget: Budget
) -> tuple[Value, list[UnsupportedError]]:
    """The union of the scalar shapes as a `Value`, and an error for each shape that had to be left out."""
    value, omissions = Value(), []
    for shape in shapes:
        if isinstance(shape, Null):
            value.words += tuple(map(json.dumps, shape.values))
        elif isinstance(shape, String) and shape.values:
            value.texts += shape.values
        elif isinstance(shape, String):
            value.strings += _strings(shape, bound_of(shape, max_length), budget)
        elif isinstance(shape, Number) and shape.values:
            value.numerals += tuple(text for each in shape.values for text in _spellings(each, shape.integer))
        elif isinstance(shape, Number):
            try:
                value.numbers += tuple(each for each in [_number_language(shape, budget)] if each.states)
            except UnsupportedError as error:
                has_step = shape.multiple_of or shape.no_multiple_of
                keyword = "multipleOf" if has_step else "minimum" if shape.lower else "maximum"
                omissions.append(shape.limited_by.unsupported(keyword, error) if shape.limited_by else error)
    return value, omissions


def in_one_spelling(value: Value, budget: Budget) -> Value:
    """The value's scalars with one spelling each, such as 1 but not 1.0, so that texts can be compared."""
    numerals = tuple(dict.fromkeys(_spellings(json.loads(text), None)[0] for text in value.numerals))
    plain = tuple(
        cached(algebra.intersection, each, _plain_number(), budget=budget) for each in value.numbers
    )
    if plain:  # A listed number, such as 1e-05, must be spelled as the DFAs spell it.
        numerals = tuple(filter(_plain_number().accepts, (f"{Decimal(text):f}" for text in numerals)))
    return Value(
        value.words, numerals, tuple(each for each in plain if each.states), value.texts, value.strings
    )


def _spellings(value: Any, integer: bool | None) -> list[str]:
    """The texts of a listed number, the plainest first."""
    if isinstance(value, float) and value.is_integer():
        return [repr(int(value))] if integer else [repr(int(value)), repr(value)]
    return [json.dumps(value)]


def _strings(shape: String, most: int | None, budget: Budget) -> tuple[Strings, ...]:
    language = shape.language or algebra.ALL_TEXT
    if language.states and shape.least > _shortest(language):
        language = within_length(language, shape.least, None, budget)
    if not language.states or (most is not None and most < _shortest(language)):
        return ()
    if most == 0:
        return (Strings(within_length(language, 0, 0, budget)),)
    return (Strings(language, None if most is None or longest_text(language, budget) <= most else most),)


@functools.lru_cache(maxsize=256)
def _shortest(language: DFA) -> int:
    nearest = {0: 0}
    for state, row in enumerate(language.rows()):  # They are numbered breadth first.
        for _, target in row:
            nearest.setdefault(target, nearest[state] + 1)
    return nearest[int(language.accepting.argmax())]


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
        language = cached(algebra.intersection, language, to_dfa(regex(_FRACTION)), budget=budget)
    for step in shape.no_multiple_of:
        language = cached(numbers.excluding_multiples, language, step, budget=budget)
    for step in shape.decimal_steps:
        multiples = cached(numbers.exact_multiples, step, budget=budget)
        language = cached(algebra.intersection, language, multiples, budget=budget)
    if shape.excluded:
        language = cached(
            numbers.excluding, language, tuple(sorted(map(exact, shape.excluded))), budget=budget
        )
    return language


@functools.cache
def _any_number(integer: bool) -> DFA:
    return numbers.number_language(integer=integer, lower=None, upper=None, multiple_of=(), budget=Budget())


@functools.cache
def _plain_number() -> DFA:
    return to_dfa(regex(_PLAIN_NUMBER))
