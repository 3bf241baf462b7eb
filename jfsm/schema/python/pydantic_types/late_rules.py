"""Moves constraints that Pydantic checks late, in a wrapper function, down to the types they apply to.

Pydantic checks a bound on a union, as in `Annotated[int | float, Field(ge=0)]`, or a bound that follows a
validator, in a function of its own. Its JSON Schema then has a key such as `ge`, which is not a keyword, or
has nothing. Once the bound has moved onto `int` and `float`, it becomes `minimum`.
"""

import datetime
import decimal
import fractions
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jfsm.schema.python.pydantic_types.core import Core, choices_of, pydantic_function_name

MAPPINGS = ("dict", "counter", "ordered-dict", "frozendict")
# Extra keys in core schemas. On a string: the patterns that it must match after any change of case.
CHECKED_LATE = "jfsm_checked_late"
LEFT_OUT_BY = "jfsm_left_out_by"  # On a union: the name of a rule that some of its choices could not meet.

_TIGHTER: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("gt", "ge", "min_length"), max),
    **dict.fromkeys(("lt", "le", "max_length", "max_digits", "decimal_places"), min),
}
_NUMBERS = ("int", "float", "decimal", "fraction")
_SIZED = ("str", "bytes", "list", "tuple", "set", "frozenset", "deque", *MAPPINGS)
_MOMENTS = {"date": datetime.date, "datetime": datetime.datetime, "time": datetime.time}
_PLAIN = (*_NUMBERS, *_SIZED, *_MOMENTS, "timedelta", "none", "uuid", "model", "dataclass")
_INNER = {
    "function-after": "schema",
    "function-before": "schema",
    "function-wrap": "schema",
    "default": "schema",
    "custom-error": "schema",
    "lax-or-strict": "lax_schema",
    "json-or-python": "json_schema",
}
# Pydantic's functions that change a value's size.
_RESIZING = ("EncodedStr.", "EncodedBytes.", "NameEmail.")


class LateRule(NamedTuple):
    name: str
    value: Any
    check: Callable[[Any], Any] | None = None  # raises if a value breaks it


class CannotMove(Exception):
    pass


def rule_of(core: Core) -> LateRule | None:
    """The bound that this schema's function checks, if that is what it does."""
    if core["type"] == "function-after" and pydantic_function_name(core):
        function = core["function"]["function"]
        if isinstance(function, functools.partial):
            names = (name for name in function.keywords if name in _TIGHTER or name == "multiple_of")
            if name := next(names, None):
                return LateRule(name, function.keywords[name], function)
    return None


def with_rule(core: Core, rule: LateRule, definitions: Mapping[str, Core]) -> Core:
    if (moved := _moved(core, rule, definitions)) is None:
        raise CannotMove
    return moved


def _moved(core: Core, rule: LateRule, definitions: Mapping[str, Core]) -> Core | None:
    """The core schema with the rule moved to its leaves.

    None if Pydantic rejects every value, as it does when it cannot compare the values with the bound.
    """
    kind = core["type"]
    core = {key: part for key, part in core.items() if key != "ref"}  # the name stays with the original
    if kind == "definition-ref":
        return _moved(definitions[core["schema_ref"]], rule, definitions)
    if kind == "nullable":
        return _moved(core["schema"], rule, definitions)
    if kind == "union":
        kept = [moved for choice in choices_of(core) if (moved := _moved(choice, rule, definitions))]
        left_out = {LEFT_OUT_BY: rule.name} if len(kept) < len(core["choices"]) else {}
        return {**core, "choices": kept, **left_out} if kept else None
    if kind == "chain":
        first = _moved(core["steps"][0], rule, definitions)
        return first and {**core, "steps": [first, *core["steps"][1:]]}
    if kind in _INNER:
        resizes = "function" in core and (pydantic_function_name(core) or "").startswith(_RESIZING)
        if resizes or "json_schema_input_schema" in core:
            raise CannotMove
        inner = _moved(core[_INNER[kind]], rule, definitions)
        return inner and {**core, _INNER[kind]: inner}
    if kind in ("literal", "enum", "bool") and rule.check:
        key = "members" if kind == "enum" else "expected"
        values = [value for value in core.get(key, (True, False)) if _passes(rule.check, value)]
        return {**core, "type": "literal" if kind == "bool" else kind, key: values} if values else None
    if kind not in _PLAIN:
        raise CannotMove
    return _on_leaf(core, rule) if _applies(rule, kind) else None


def _passes(check: Callable[[Any], Any], value: Any) -> bool:
    try:
        check(value)
    except (TypeError, ValueError):
        return False
    return True


def _applies(rule: LateRule, kind: str) -> bool:
    if rule.name in ("min_length", "max_length"):
        return kind in _SIZED
    if rule.name in ("max_digits", "decimal_places"):
        return kind == "decimal"
    if not rule.check:
        return kind == "str"
    if isinstance(rule.value, int | float | decimal.Decimal | fractions.Fraction):
        return kind in _NUMBERS
    return type(rule.value) is (datetime.timedelta if kind == "timedelta" else _MOMENTS.get(kind))


def _on_leaf(core: Core, rule: LateRule) -> Core | None:
    kind, name, value = core["type"], rule.name, rule.value
    if kind == "str":
        core = {**core, CHECKED_LATE: [*core.get(CHECKED_LATE, ()), *([value] if name == "pattern" else [])]}
        if name == "pattern" or (name in ("to_lower", "to_upper") and core[CHECKED_LATE]):
            return core  # a change of case does not matter to the patterns before it
    if kind in ("datetime", "time"):  # Python compares no naive time with an aware one
        wanted = "naive" if value.utcoffset() is None else "aware"
        core = {"tz_constraint": wanted, **core}
        if (core["tz_constraint"] == "naive") != (wanted == "naive"):
            return None
    # The late check takes the remainder of floats, with no tolerance.
    if name == "multiple_of" and (name in core or not _divides_exactly(value, kind)):
        raise CannotMove
    try:
        return {
            **core,
            name: _TIGHTER[name](core[name], value) if name in core and name in _TIGHTER else value,
        }
    except TypeError:
        raise CannotMove from None


def _divides_exactly(step: Any, kind: str) -> bool:
    if isinstance(step, float):
        return kind != "decimal" and fractions.Fraction(step) == fractions.Fraction(repr(step))
    return isinstance(step, int) or (kind == "decimal" and isinstance(step, decimal.Decimal))
