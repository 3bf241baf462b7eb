"""JSON numbers that meet their bounds and steps, both exactly and once they are rounded to float64."""

import itertools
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
from jfsm.automata.core.dfa import DFA, EMPTY
from jfsm.automata.core.tree import Chars, Concat, Either, Node, Repeat
from jfsm.automata.frontends import strings
from jfsm.schema.languages import numerals
from jfsm.schema.languages.cache import cached_dfa
from jfsm.schema.languages.numerals import TEN

_ZERO, _ONE = Fraction(0), Fraction(1)
_LARGEST = Fraction(repr(sys.float_info.max))
_EXACT_INTEGERS = 2**53
_MOST_LISTED = 20_001  # multiples that are checked one by one: enough for -100 to 100 by 0.01
_LARGEST_DECIMAL_MULTIPLE = 10**9


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool


def number_language(
    *,
    integer: bool,
    lower: Bound | None,
    upper: Bound | None,
    multiple_of: Sequence[Fraction],
    budget: Budget,
) -> DFA:
    """Texts of the numbers within the bounds that are multiples of every step."""
    return cached_dfa(_number_language, integer, lower, upper, tuple(multiple_of), budget=budget)


def exact_multiples(step: Fraction, budget: Budget) -> DFA:
    """Multiples of a finite decimal, with no exponent and no more decimals than it has."""
    places = next(count for count in itertools.count() if (step * 10**count).denominator == 1)
    digit = Chars(charset.of(string.digits))
    decimals = Repeat(Concat((".", Repeat(digit, 1, places))), 0, 1) if places else ""
    forms = numerals.multiples(step, budget), Concat((Repeat(digit, 1), decimals))
    multiples, short = (determinize(Concat((Repeat("-", 0, 1), form)), budget) for form in forms)
    return algebra.intersection(multiples, short, budget)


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
    integer: bool, lower: Bound | None, upper: Bound | None, steps: tuple[Fraction, ...], budget: Budget
) -> DFA:
    def inclusive(fraction: bool) -> tuple[Fraction | None, Fraction | None]:
        low = None if lower is None else -_inclusive_upper(Bound(-lower.value, lower.exclusive), fraction)
        return low, None if upper is None else _inclusive_upper(upper, fraction)

    if integer:
        steps = tuple(step for step in steps if step != 1)
    if steps:
        return _multiples(*inclusive(not integer), steps, integer, budget)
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


def _inclusive_upper(upper: Bound, fraction: bool) -> Fraction:
    """The greatest value that is in bounds even once rounded, as Python rounds all but integers."""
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
            sizes: Node = cached_dfa(_unsigned_reals, least, most, budget=budget)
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
    low: Fraction | None, high: Fraction | None, steps: tuple[Fraction, ...], integer: bool, budget: Budget
) -> DFA:
    if not all(TEN**-300 < step < TEN**300 for step in steps):
        raise UnsupportedError("`multipleOf` must be between 1e-300 and 1e300.")
    denominator = 1 if integer else math.gcd(*(step.denominator for step in steps))
    step = Fraction(math.lcm(*(step.numerator for step in steps)), denominator)
    # Validators divide floats, and find that 0.3 is no multiple of 0.1. The quotient is sure to be whole if
    # the number is exact in binary, and the step's rounding error is less than half a unit in the last place.
    divides = denominator.bit_count() == 1 and all(
        abs(each / Fraction(float(each)) - 1) < Fraction(1, 2**54) for each in steps
    )
    if low is not None and high is not None:
        first, last = math.ceil(low / step), math.floor(high / step)
        if last - first < (min(step.numerator, _MOST_LISTED) if divides else _MOST_LISTED):
            return _checked_multiples(
                [step * count for count in range(first, last + 1)], steps, integer, budget
            )
    if divides:
        largest = TEN ** (15 - len(str(denominator - 1).lstrip("0"))) - 1  # float64 holds these exactly
        multiples = determinize(numerals.multiples(step, budget), budget)
    elif set(steps) == {step} and 1000 % (1 / step) == 0 and step.numerator == 1:
        largest, multiples = (
            Fraction(_LARGEST_DECIMAL_MULTIPLE),
            cached_dfa(_decimal_multiples, denominator, budget=budget),
        )
    else:
        raise UnsupportedError(
            f"`multipleOf` {', '.join(str(float(each)) for each in steps)} is inexact in float64, so each "
            f"multiple is checked. Give bounds that leave at most {_MOST_LISTED:,}, or count in integers."
        )
    options = []
    for sign, least, most in _by_sign(low, high):
        least = max(least, step) if sign else least
        most = largest if most is None else min(most, largest)
        sizes = numerals.plain(least, most, budget, fraction=not integer)
        options.append(Concat((sign, algebra.intersection(sizes, multiples, budget))))
    language = determinize(Either(tuple(options)), budget)
    if not language.states:
        raise UnsupportedError(f"This `multipleOf` is not supported on numbers above {int(largest):,}.")
    return language


def _decimal_multiples(parts: int, budget: Budget) -> DFA:
    """Multiples of 1 / `parts`, such as prices, that a validator would find to be multiples.

    While neither a number nor its quotient crosses a power of two, the quotient's error for given decimals
    is linear in the whole part. So decimals that pass at both ends of such a stretch pass all along it.
    """
    cuts = {cut for power in range(40) for cut in (2**power, 2**power // parts, 2**power // parts + 1)}
    ordered = sorted({min(cut, _LARGEST_DECIMAL_MULTIPLE + 1) for cut in (0, *cuts)})
    stretches = []
    for first, end in itertools.pairwise(ordered):
        budget.spend(20 * parts)
        decimals = [
            f"{1000 * part // parts:03}".rstrip("0") or "0"
            for part in range(parts)
            if all(((whole * parts + part) / parts / (1 / parts)).is_integer() for whole in (first, end - 1))
        ]
        ending = Concat((".", strings.from_strings(decimals, budget), Repeat("0")))
        wholes = numerals.plain(Fraction(first), Fraction(end - 1), budget, fraction=False)
        stretches.append(Concat((wholes, Repeat(ending, 0 if "0" in decimals else 1, 1))))
    return determinize(Either(tuple(stretches)), budget)


def _checked_multiples(
    values: list[Fraction], steps: tuple[Fraction, ...], integer: bool, budget: Budget
) -> DFA:
    """Those of `values` that a validator would find to be multiples."""
    budget.spend(100 * len(values))
    divisors = [float(step) for step in steps]
    texts = []
    for value in values:
        if abs(value) < _LARGEST and all((float(value) / each).is_integer() for each in divisors):
            if value.denominator == 1:
                texts.append(str(value))
            if not integer and Fraction(text := repr(float(value))) == value and abs(value) < _EXACT_INTEGERS:
                texts += [text] if "e" in text else [text, text + "0"]
    return strings.from_strings(texts, budget) if texts else EMPTY
