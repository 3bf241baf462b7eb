"""The ways to write numbers without a sign: those in a range, and the multiples of a step."""

import decimal
import string
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any

from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.cache import cached
from jfsm.automata.core.charset import Alphabet
from jfsm.automata.core.dfa import DFA, EMPTY
from jfsm.automata.core.tree import Chars, Concat, Either, Node, Repeat
from jfsm.automata.frontends import strings

TEN = Fraction(10)
FLOAT_DIGITS = 15  # a float64 gives back any decimal of this many digits

_SINGLES = {character: charset.single(character) for character in string.digits + "."}
_MOST_DIGITS = 1100  # enough to write any float64 exactly
_ZERO_DECIMALS = Repeat(Concat((".", Repeat("0"))), 0, 1)

Moves = list[tuple[str, Hashable]]


def plain(low: Fraction, high: Fraction | None, budget: Budget, *, fraction: bool) -> DFA:
    """Every text such as `12`, or with `fraction` `12.50`, from `low` to `high` inclusive."""
    if high is not None and high < low:
        return EMPTY
    return cached(_plain, low, high, fraction, budget=budget)


def scientific(low: Fraction, high: Fraction, mantissas: tuple[Fraction, Fraction], budget: Budget) -> Node:
    """Every text such as `1.25e-07` from `low`, which is positive, to `high`, with a mantissa in range.

    `high` is left out if it is a power of ten, and so is a mantissa of ten.
    """

    def written(least: Fraction, most: Fraction, first: int, last: int) -> Node:
        least, most = max(least, mantissas[0]), min(most, mantissas[1])
        if most < least or last < first:
            return EMPTY
        return Concat((cached(_mantissa, least, most, budget=budget), _exponent(first, last, budget)))

    if high < low:
        return EMPTY
    first, last = _magnitude(low), _magnitude(high)
    least, most = low / TEN**first, high / TEN**last
    if first == last:
        return written(least, most, first, last)
    options = [written(least, TEN, first, first), written(Fraction(1), TEN, first + 1, last - 1)]
    return Either((*options, written(Fraction(1), most, last, last) if most > 1 else EMPTY))


def places(value: Fraction) -> int:
    """How many digits a finite decimal has after the point."""
    return len(_digits(value, decimal.ROUND_FLOOR)[1])


def multiples(step: Fraction, budget: Budget) -> Node:
    """The texts of the multiples of `step`, which is a finite decimal. The DFA tracks a remainder.

    It accepts every multiple that is written without an exponent, and no other number. It may also accept
    texts that are not JSON numbers, so callers intersect it with those.
    """
    decimals = places(step)
    modulus, zeros = int(step * 10**decimals), 0
    while not decimals and modulus % 10 == 0:  # trailing zeros cost one state each, not ten times as many
        modulus, zeros = modulus // 10, zeros + 1
    # Before the point a smaller remainder is enough: under a step of 0.75, or 3/4, only that by 3 matters.
    whole_modulus = min(modulus, step.numerator)
    budget.check_ahead(50 * modulus)

    def moves(state: tuple[int, int | None]) -> tuple[bool, Moves]:
        remainder, read = state  # `read` counts the digits after the point
        if read == decimals:
            return remainder == 0, [("0", state)]
        divisor, after = (whole_modulus, None) if read is None else (modulus, read + 1)
        found: Moves = [(str(digit), ((10 * remainder + digit) % divisor, after)) for digit in range(10)]
        if read is None and decimals:
            found.append((".", (remainder, 0)))
        return remainder * 10 ** (decimals - (read or 0)) % modulus == 0, found

    digits = _explore((0, None), moves, budget)
    if decimals:
        return digits
    return Concat((Either(("0", Concat((digits, "0" * zeros)))), _ZERO_DECIMALS))


def listed(values: Sequence[Fraction], budget: Budget) -> Node:
    """The plain texts of these finite decimals, with any number of zeros at the end of a fraction."""
    budget.spend(100 * len(values))
    parts = [_digits(value, decimal.ROUND_FLOOR) for value in values]
    wholes = strings.from_strings([whole for whole, decimals in parts if not decimals], budget)
    others = strings.from_strings([f"{whole}.{decimals}" for whole, decimals in parts if decimals], budget)
    return Either((Concat((wholes, _ZERO_DECIMALS)), Concat((others, Repeat("0")))))


def lossless(budget: Budget) -> DFA:
    """The texts without an exponent that `json.loads` reads as exactly the number that was written.

    They may have a sign. They have no point, or else at most 15 digits, not counting leading zeros and the
    zeros that end a fraction.
    """

    def moves(state: tuple[int, bool]) -> tuple[bool, Moves]:
        count, has_point = state
        found: Moves = [] if has_point or count > FLOAT_DIGITS else [(".", (count, True))]
        for digit in "0" if has_point and count >= FLOAT_DIGITS else string.digits:
            found.append((digit, (min(count + bool(count or digit != "0"), FLOAT_DIGITS + 1), has_point)))
        return True, found

    return determinize(Concat((Repeat("-", 0, 1), _explore((0, False), moves, budget))), budget)


def _explore(start: Hashable, moves: Callable[[Any], tuple[bool, Moves]], budget: Budget) -> DFA:
    alphabet = Alphabet(_SINGLES.values(), budget)
    bit = {character: alphabet.masks[chars] for character, chars in _SINGLES.items()}

    def step(state: Hashable) -> tuple[bool, list[tuple[int, Hashable]]]:
        accepts, found = moves(state)
        budget.spend(3 * len(found))
        return accepts, [(bit[character], target) for character, target in found]

    return explore(start, step, alphabet, budget)


def _digits(value: Fraction, rounding: str) -> tuple[str, str]:
    """The digits before the point and after it."""
    exact = decimal.Context(_MOST_DIGITS, rounding).divide(value.numerator, value.denominator)
    whole, _, decimals = f"{exact:f}".partition(".")
    return whole, decimals.rstrip("0")


def _magnitude(value: Fraction) -> int:
    return decimal.Context(1, decimal.ROUND_FLOOR).divide(value.numerator, value.denominator).adjusted()


def _plain(low: Fraction, high: Fraction | None, fraction: bool, budget: Budget) -> DFA:
    return _compare(low, high, fraction, None, budget)


def _mantissa(low: Fraction, high: Fraction, budget: Budget) -> DFA:
    return _compare(low, high if high < 10 else None, True, 1, budget)


def _compare(low: Fraction, high: Fraction | None, fraction: bool, width: int | None, budget: Budget) -> DFA:
    """Compares a text with both bounds as it is read. `width` limits the digits before the point."""
    low_whole, low_decimals = _digits(low, decimal.ROUND_CEILING)
    high_whole, high_decimals = ("", "") if high is None else _digits(high, decimal.ROUND_FLOOR)
    width = width or len(high_whole)

    def order(digit: str, bound: str, place: int) -> int:
        other = bound[place] if place < len(bound) else "0"
        return (digit > other) - (digit < other)

    def whole(count: int, to_low: int, to_high: int, may_grow: bool) -> tuple[bool, Moves]:
        """The state after `count` digits before the point.

        `to_low` and `to_high` are -1, 0 or 1, as those digits compare with as many digits of each bound.
        """
        found: Moves = []
        if may_grow and not (width and count == width):
            for digit in string.digits:
                above = 1 if count >= len(low_whole) else to_low or order(digit, low_whole, count)
                below = -1 if high is None else to_high or order(digit, high_whole, count)
                more = count + 1 if width else min(count + 1, len(low_whole))
                found.append((digit, (whole, more, above, below, count > 0 or digit != "0")))
        to_low = -1 if count < len(low_whole) else to_low
        to_high = -1 if count < len(high_whole) else to_high
        if to_low < 0 or to_high > 0:
            return False, found
        on_low = to_low == 0 and bool(low_decimals)
        if fraction:
            found.append((".", (decimals, 0, on_low, to_high == 0, False)))
        return not on_low, found

    def decimals(place: int, on_low: bool, on_high: bool, begun: bool) -> tuple[bool, Moves]:
        """The state after `place` decimals.

        `on_low` and `on_high` say if the text equals that bound so far.
        """
        found: Moves = []
        for digit in string.digits:
            to_low = order(digit, low_decimals, place) if on_low else 1
            to_high = order(digit, high_decimals, place) if on_high else -1
            if to_low >= 0 >= to_high:
                still_low, still_high = to_low == 0 and place + 1 < len(low_decimals), to_high == 0
                last = len(low_decimals) if still_low else len(high_decimals) if still_high else 0
                found.append((digit, (decimals, min(place + 1, last), still_low, still_high, True)))
        return begun and not on_low, found

    return _explore((whole, 0, 0, 0, True), lambda state: state[0](*state[1:]), budget)


def _exponent(first: int, last: int, budget: Budget) -> Node:
    def sizes(least: int, most: int) -> Node:
        def between(end: int) -> DFA:
            return plain(Fraction(least), Fraction(end), budget, fraction=False)

        return Either((between(most), Concat(("0", between(min(most, 9))))))

    positive = Concat((Repeat("+", 0, 1), sizes(max(first, 0), last)))
    negative = Concat(("-", sizes(max(-last, 0), -first)))
    return Concat((Chars(charset.of("eE")), Either((positive, negative))))
