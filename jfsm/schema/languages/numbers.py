"""Builds the DFAs of JSON numbers with bounds and `multipleOf`.

A *step* is a value of `multipleOf`, and is enforced in exact decimal arithmetic. Bounds hold both for the
number as written and after it is rounded to a float64.
"""

import math
import string
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from jfsm._errors import UnsupportedError
from jfsm.automata.algorithms import algebra
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.cache import cached
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Chars, Concat, Either, Node, Repeat
from jfsm.schema.languages import numerals
from jfsm.schema.languages.numerals import TEN

_ZERO, _ONE = Fraction(0), Fraction(1)
_LARGEST = Fraction(repr(sys.float_info.max))
_EXACT_INTEGERS = 2**53
_MOST_LISTED = 20_001  # multiples that may be listed one by one
# The greatest numerator of a fractional step. Each remainder takes a state for each number of decimals.
_MOST_REMAINDERS = 2_500


class Endpoint(NamedTuple):
    value: Fraction
    exclusive: bool


def number_language(
    *,
    integer: bool,
    lower: Endpoint | None,
    upper: Endpoint | None,
    multiple_of: Sequence[Fraction],
    budget: Budget,
) -> DFA:
    """Texts of the numbers within the bounds that are multiples of every step."""
    return cached(_number_language, integer, lower, upper, tuple(multiple_of), budget=budget)


def exact_multiples(step: Fraction, budget: Budget) -> DFA:
    """Multiples of a finite decimal, with no exponent and no more decimals than it has."""
    places = numerals.places(step)
    digit = Chars(charset.of(string.digits))
    decimals = Repeat(Concat((".", Repeat(digit, 1, places))), 0, 1) if places else ""
    forms = numerals.multiples(step, budget), Concat((Repeat(digit, 1), decimals))
    multiples, short = (determinize(Concat((Repeat("-", 0, 1), form)), budget) for form in forms)
    return algebra.intersection(multiples, short, budget)


def excluding_multiples(language: DFA, step: Fraction, budget: Budget) -> DFA:
    """Removes the multiples of `step` from a language of numbers that have no exponent."""
    _check_step(step)
    multiples = determinize(Concat((Repeat("-", 0, 1), _any_multiple(step, budget))), budget)
    return algebra.difference(language, multiples, budget)


def excluding(language: DFA, values: Sequence[Fraction], budget: Budget) -> DFA:
    """Removes from a `number_language` every text that is one of `values`, or that is rounded to one."""
    unwanted: list[Node] = []
    for value in values:
        size = abs(value)
        if size > _LARGEST:
            near: Node = numerals.plain(size, size, budget, fraction=True)
        else:
            low, high = max(_neighbour(size, -math.inf), _ZERO), _neighbour(size, math.inf)
            if size < _EXACT_INTEGERS:  # the neighbours may be integers, so stop short of them
                low, high = (9 * low + size) / 10, (9 * high + size) / 10
            powers = numerals.scientific(low or TEN**-400, high, (_ONE, TEN), budget)
            near = Either((numerals.plain(low, high if size else TEN**-20, budget, fraction=True), powers))
        unwanted.append(Concat(("-" if value < 0 else "" if value else Repeat("-", 0, 1), near)))
    return algebra.difference(language, determinize(Either(tuple(unwanted)), budget), budget)


def _number_language(
    integer: bool, lower: Endpoint | None, upper: Endpoint | None, steps: tuple[Fraction, ...], budget: Budget
) -> DFA:
    def inclusive(fraction: bool) -> tuple[Fraction | None, Fraction | None]:
        low = None if lower is None else -_inclusive_upper(Endpoint(-lower.value, lower.exclusive), fraction)
        return low, None if upper is None else _inclusive_upper(upper, fraction)

    if integer:
        steps = tuple(step for step in steps if step != 1)
    if steps:
        return _multiples(integer, lower, upper, steps, budget)
    forms = [_signed(*inclusive(False), False, budget)]
    if not integer:
        # Where rounding does not move a bound, the texts with a fraction include the integers.
        rounded = any(bound and abs(bound.value) >= _EXACT_INTEGERS for bound in (lower, upper))
        forms = [*(forms if rounded else []), _signed(*inclusive(True), True, budget)]
    return determinize(Either(tuple(forms)), budget)


def _neighbour(value: Fraction, towards: float) -> Fraction:
    """The next float64 after that of `value`, in its shortest decimal form."""
    after = math.nextafter(float(value), towards)
    return Fraction(repr(after)) if math.isfinite(after) else 2 * value


def _inclusive_upper(upper: Endpoint, fraction: bool) -> Fraction:
    """The greatest value that is within the bound even after Python rounds it to a float.

    If `fraction` is false, the value is an integer, which Python does not round.
    """
    value = upper.value
    if abs(value) > _LARGEST:
        return min(value - 1, _LARGEST) if fraction else Fraction(math.floor(value) - upper.exclusive)
    if not fraction and abs(value) < _EXACT_INTEGERS:
        return Fraction(math.ceil(value) - 1 if upper.exclusive else math.floor(value))
    if upper.exclusive or (fraction and value.denominator == 1 and float(value) > value):
        value = _neighbour(value, -math.inf)
    elif not fraction and Fraction(repr(float(value))) == value:
        value = min(value, Fraction(float(value)))
    return value if fraction else Fraction(math.floor(value))


def _by_sign(low: Fraction | None, high: Fraction | None) -> list[tuple[str, Fraction, Fraction | None]]:
    """Splits a range at zero. Gives each side's sign, and its least and greatest absolute value."""
    sides = []
    if high is None or high >= 0:
        sides.append(("", max(low or _ZERO, _ZERO), high))
    if low is None or low < 0:
        sides.append(("-", max(-(high or _ZERO), _ZERO), None if low is None else -low))
    return sides


def _signed(low: Fraction | None, high: Fraction | None, fraction: bool, budget: Budget) -> Node:
    options = []
    for sign, least, most in _by_sign(low, high):
        if fraction:
            sizes: Node = cached(_unsigned_reals, least, most, budget=budget)
        else:
            least = max(least, _ONE) if sign else least
            sizes = numerals.plain(least, _capped_digits(least, most), budget, fraction=False)
        options.append(Concat((sign, sizes)))
    return Either(tuple(options))


def _capped_digits(least: Fraction, most: Fraction | None) -> Fraction | None:
    """A bound such as 1.79e308 means "any size", and counting its digits would take a state for each."""
    if most is None or most < TEN**40:
        return most
    return min(most, max(TEN**21 - 1, 10 * least))


def _unsigned_reals(least: Fraction, most: Fraction | None, budget: Budget) -> DFA:
    shortest = TEN**-12 if 0 < least < TEN**-40 else least
    forms: list[Node] = [numerals.plain(shortest, _capped_digits(least, most), budget, fraction=True)]
    if least >= TEN**16 or (most is not None and most < TEN**-4):
        smallest, mantissas = TEN**-324, (_ONE, TEN)
    else:
        # An exponent may only follow a number that is in range already. Otherwise a model that writes 8.5
        # where at most 1 is allowed would be led on to 8.5e-1, or to digits without end.
        smallest, mantissas = TEN**-307, (least, TEN if most is None else most)
    largest = TEN**308 if most is None else most
    forms.append(numerals.scientific(max(least, smallest), largest, mantissas, budget))
    return determinize(Either(tuple(forms)), budget)


def _multiples(
    integer: bool, lower: Endpoint | None, upper: Endpoint | None, steps: tuple[Fraction, ...], budget: Budget
) -> DFA:
    for step in steps:
        _check_step(step)
    denominator = 1 if integer else math.gcd(*(step.denominator for step in steps))
    step = Fraction(math.lcm(*(step.numerator for step in steps)), denominator)
    # Without a step, the numbers just off zero start at 1e-12, which would leave out smaller multiples.
    lower = Endpoint(step, False) if lower == (0, True) else lower
    upper = Endpoint(-step, False) if upper == (0, True) else upper
    sizes = _few_multiples(lower, upper, step, budget) or _any_multiple(step, budget)
    multiples = determinize(Concat((Repeat("-", 0, 1), sizes)), budget)
    # A float that is read from a longer text is another number. That does no harm if the step is a power of
    # ten, such as 0.01, since the float's shortest text has no more decimals than the text that was read.
    if not integer and step != TEN ** -numerals.places(step):
        multiples = algebra.intersection(multiples, cached(numerals.lossless, budget=budget), budget)
    in_range = number_language(integer=integer, lower=lower, upper=upper, multiple_of=(), budget=budget)
    return algebra.intersection(in_range, multiples, budget)


def _check_step(step: Fraction) -> None:
    if not TEN**-300 < step < TEN**300:
        raise UnsupportedError("`multipleOf` must be between 1e-300 and 1e300.")


def _must_be_listed(step: Fraction) -> bool:
    return step.denominator > 1 and step.numerator > _MOST_REMAINDERS


def _few_multiples(
    lower: Endpoint | None, upper: Endpoint | None, step: Fraction, budget: Budget
) -> Node | None:
    """The absolute values of the multiples in range, if a list takes fewer states than remainders do."""
    if not lower or not upper:
        return None
    first, last = math.ceil(lower.value / step), math.floor(upper.value / step)
    if last - first >= (_MOST_LISTED if _must_be_listed(step) else min(step.numerator, _MOST_LISTED)):
        return None
    return numerals.listed([abs(step * count) for count in range(first, last + 1)], budget)


def _any_multiple(step: Fraction, budget: Budget) -> Node:
    if _must_be_listed(step):
        raise UnsupportedError(
            f"`multipleOf` {float(step)} has so many digits that its multiples must be listed. "
            f"Give bounds that leave at most {_MOST_LISTED:,}."
        )
    return numerals.multiples(step, budget)
