"""Integers, floats, decimals and fractions."""

import decimal
import math
import sys
from fractions import Fraction
from typing import Any

from jfsm.schema.languages.numerals import FLOAT_DIGITS
from jfsm.schema.python.pydantic_types.core import Core, Schema, isolated_validator, left_to_parse, narrowed
from jfsm.schema.read.keywords import DECIMAL_STEP

BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}

_FINITE = {"minimum": -sys.float_info.max, "maximum": sys.float_info.max}
# Pydantic lets a multiple be off by 1e-9. Up to this size, adjacent floats are closer than that.
_FINE_FLOATS = 4_000_000


def _exact(number: Any) -> Fraction:
    return Fraction(str(number))


def _json_number(number: Any, is_lower: bool) -> int | float:
    """The number, or else the nearest float that is within it as a bound."""
    if isinstance(number, float) or _exact(number).denominator == 1:
        return number if isinstance(number, float) else int(_exact(number))
    nearest = float(_exact(number))
    if _exact(nearest) != _exact(number) and (_exact(nearest) < _exact(number)) == is_lower:
        return math.nextafter(nearest, math.inf if is_lower else -math.inf)
    return nearest


def _bounded(core: Core) -> Schema:
    schema: Schema = {"type": "integer" if core["type"] == "int" else "number"}
    for name, keyword in BOUNDS.items():
        if name in core and core[name] not in (math.inf, -math.inf):
            schema[keyword] = _json_number(core[name], is_lower=name[0] == "g")
    return schema


def plain(core: Core) -> Schema:
    step = {"multipleOf": _json_number(core["multiple_of"], True)} if "multiple_of" in core else {}
    return _bounded(core) | step


def _below(size: float) -> Schema:
    return {"exclusiveMinimum": -size, "exclusiveMaximum": size}


def integer(core: Core, config: Core) -> Schema:
    """The schema of an int. Pydantic checks a step such as 2.5 in floats, so the digits are then limited."""
    is_float = isinstance(core.get("multiple_of"), float)
    return narrowed(plain(core), _below(10**FLOAT_DIGITS)) if is_float else plain(core)


def real(core: Core, config: Core) -> Schema:
    """Pydantic checks a step in floats, so the exact multiples that would fail that check are left out."""
    is_finite = core.get("allow_inf_nan", config.get("allow_inf_nan")) is False
    schema = _FINITE | plain(core) if is_finite else plain(core)
    if not (step := schema.get("multipleOf")):
        return schema
    if not (error := abs(Fraction(step) / _exact(step) - 1)):
        return narrowed(schema, _below(10**FLOAT_DIGITS))
    ranges: list[Schema] = [{"minimum": -_FINE_FLOATS, "maximum": _FINE_FLOATS}]
    if error <= Fraction(1, 2**54):  # so small that a product which should be whole is rounded to just that
        ranges.append({DECIMAL_STEP: "1", **_below(int(min(step, 1) * 10**FLOAT_DIGITS))})
    passes = isolated_validator({"type": "float", "multiple_of": 0.1}, {}, {})
    if passes and not passes("validate_json", "-0.3"):  # Pydantic 2.10 rejects most negative multiples
        schema = narrowed(schema, {"minimum": 0})
    return schema | {"anyOf": ranges}


def fraction(core: Core, config: Core) -> Schema:
    number = _FINITE | _bounded(core)
    if "multiple_of" in core:
        return left_to_parse(number, f"multiple_of={core['multiple_of']}")
    ratio = {"type": "string", "pattern": "^-?(0|[1-9][0-9]*)(/[1-9][0-9]*)?$"}
    return {"anyOf": [number, ratio]} if core.keys().isdisjoint(BOUNDS) else number


def complex_number(core: Core, config: Core) -> Schema:
    part = r"(0|[1-9][0-9]*)(\.[0-9]+)?"
    return {"type": "string", "pattern": f"^-?{part}(j|[+-]{part}j)?$"}


def decimal_number(core: Core, config: Core) -> Schema:
    """Pydantic takes a number or a string. A string keeps every digit, but only a number takes bounds."""
    number, places, digits = _bounded(core), core.get("decimal_places"), core.get("max_digits")
    if places is not None and number.keys() == {"type"} and "multiple_of" not in core:
        return _decimal_string(places, digits)
    if digits is None:
        has_step = places is not None or "multiple_of" in core
        return narrowed(_FINITE | number, *([_decimals(core, places, None)] if has_step else []))
    if places is None:  # the point may then stand anywhere
        return {**number, "anyOf": [_decimals(core, each, digits - each) for each in range(digits + 1)]}
    return narrowed(number, _decimals(core, min(places, digits), max(digits - places, 0)))


def _decimal_string(places: int, digits: int | None) -> Schema:
    if digits is not None and digits <= places:
        return {"type": "string", "pattern": rf"^-?0\.[0-9]{{1,{digits}}}$"}
    whole = "[1-9][0-9]*" if digits is None else f"[1-9][0-9]{{0,{digits - places - 1}}}"
    decimals = rf"(\.[0-9]{{1,{places}}})?" if places else ""
    return {"type": "string", "pattern": f"^-?(0|{whole}){decimals}$"}


def _decimals(core: Core, places: int | None, whole: int | None) -> Schema:
    """Numbers with at most so many digits after the point and before it."""
    steps = [] if places is None else [Fraction(1, 10**places)]
    steps += [_exact(core["multiple_of"])] if "multiple_of" in core else []
    step = Fraction(math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps)))
    text = f"{decimal.Context(prec=400).divide(step.numerator, step.denominator):f}"
    schema: Schema = {DECIMAL_STEP: text}
    if "multiple_of" in core:
        # Pydantic reads a number with a point as a float first.
        safe = max(FLOAT_DIGITS - len(text.partition(".")[2]), 0)
        whole = safe if whole is None else min(whole, safe)
    if whole is not None:
        schema |= _below(10**whole)
    return schema | {"not": {"const": 0}} if whole == 0 else schema  # Pydantic counts a digit in 0
