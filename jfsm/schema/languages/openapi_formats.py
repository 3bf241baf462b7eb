"""The formats that OpenAPI's registry adds: numbers of a fixed width, and Base64."""

import sys
from fractions import Fraction
from typing import NamedTuple

from jfsm.automata import regex, to_dfa
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.schema.languages.numbers import Endpoint, number_language


class NumberRange(NamedTuple):
    is_integer: bool
    lower: Endpoint
    upper: Endpoint


def _range(is_integer: bool, least: int | str, most: int | str) -> NumberRange:
    return NumberRange(is_integer, Endpoint(Fraction(least), False), Endpoint(Fraction(most), False))


_BITS = (8, 16, 32, 64)
RANGES = {
    **{f"int{bits}": _range(True, -(2 ** (bits - 1)), 2 ** (bits - 1) - 1) for bits in _BITS},
    **{f"uint{bits}": _range(True, 0, 2**bits - 1) for bits in _BITS},
    "double-int": _range(True, 1 - 2**53, 2**53 - 1),
    "float": _range(False, "-3.4028235e38", "3.4028235e38"),  # the shortest text of the greatest float32
    "double": _range(False, -int(sys.float_info.max), int(sys.float_info.max)),
}
OPENAPI_FORMATS = (*RANGES, "byte")

_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?"


def string_language(name: str | None, budget: Budget) -> DFA | None:
    """The strings of a format, or None if it says nothing of strings."""
    if name in ("int64", "uint64"):  # APIs send these in quotes, since JavaScript's numbers cannot hold them
        _, lower, upper = RANGES[name]
        return number_language(integer=True, lower=lower, upper=upper, multiple_of=(), budget=budget)
    return to_dfa(regex(_BASE64)) if name == "byte" else None
