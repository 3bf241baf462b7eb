"""Dates, times and durations. JSON Schema has no bounds for them, so those become patterns."""

import datetime
from typing import Any

import pydantic

from jfsm.schema.languages.formats import LOCAL_DATE_TIME, LOCAL_TIME
from jfsm.schema.python.pydantic_types import ranges
from jfsm.schema.python.pydantic_types.core import Core, Schema, left_to_parse, matching

_SECOND, _DAY = datetime.timedelta(seconds=1), datetime.timedelta(days=1)
_UNITS = {"P{}D": 86_400, "PT{}H": 3600, "PT{}M": 60, "PT{}S": 1}
_MOST_UNITS = 999_999  # in the format "duration"
_ANY_DAY = datetime.date(2000, 1, 2)


def _bounds(core: Core, kind: type) -> dict[str, Any]:
    """The bounds as values of `kind`. Pydantic also lets them be given as strings or numbers."""
    names = [name for name in ("gt", "ge", "lt", "le") if name in core]
    return {name: pydantic.TypeAdapter[Any](kind).validate_python(core[name]) for name in names}


def _compared(name: str, text: str) -> str:
    return "^" + (ranges.at_least if name[0] == "g" else ranges.at_most)(text)


def _inward(name: str, amount: datetime.timedelta) -> datetime.timedelta:
    return amount if name[0] == "g" else -amount


def _whole_second(name: str, bound: datetime.datetime) -> datetime.datetime:
    """The whole second nearest to the bound that satisfies it."""
    floor = bound.replace(microsecond=0, tzinfo=None)
    is_outside = name[0] == "g" if bound.microsecond else name[1] == "t"
    return floor + _inward(name, _SECOND) * is_outside


def _with_clock_rules(schema: Schema, core: Core) -> Schema:
    if core.get("microseconds_precision") == "error":
        schema = matching(schema, r"^(?!.*\.[0-9]{7})")
    if "now_op" in core:  # a table outlives the moment at which it is built
        schema = left_to_parse(schema, core["now_op"].title() + core["type"].title())
    if isinstance(seconds := core.get("tz_constraint"), int):
        offset = f"{'-' if seconds < 0 else '[+]'}{abs(seconds) // 3600:02}:{abs(seconds) // 60 % 60:02}"
        schema = matching(schema, f"{offset}$" if seconds else f"([Zz]|{offset})$")
    return schema


def _unbounded(core: Core, name: str, local: str) -> Schema:
    if core.get("tz_constraint") == "naive":  # the format needs an offset
        return _with_clock_rules({"type": "string", "pattern": f"^{local}$"}, core)
    return _with_clock_rules({"type": "string", "format": name}, core)


def date(core: Core, config: Core) -> Schema:
    schema = _with_clock_rules({"type": "string", "format": "date"}, core)
    for name, bound in _bounds(core, datetime.date).items():
        nearest = bound + _inward(name, _DAY) * (name[1] == "t")
        schema = matching(schema, _compared(name, nearest.isoformat()))
    return schema


def time(core: Core, config: Core) -> Schema:
    schema = _unbounded(core, "time", LOCAL_TIME)
    for name, bound in _bounds(core, datetime.time).items():
        nearest = _whole_second(name, datetime.datetime.combine(_ANY_DAY, bound))
        if bound.tzinfo or nearest.date() != _ANY_DAY:
            schema = left_to_parse(schema, f"{name}={bound}")
        else:
            schema = matching(schema, _compared(name, nearest.time().isoformat()))
    return schema


def date_time(core: Core, config: Core) -> Schema:
    schema, zone = _unbounded(core, "date-time", LOCAL_DATE_TIME), core.get("tz_constraint")
    for name, bound in _bounds(core, datetime.datetime).items():
        # Unless both sides have an offset, Pydantic compares them as they are written.
        if bound.utcoffset() is None or zone == "naive":
            pattern = _compared(name, _whole_second(name, bound).isoformat())
        else:
            offset = datetime.timedelta(seconds=zone if isinstance(zone, int) else 0)
            nearest = _whole_second(name, bound.astimezone(datetime.timezone(offset)))
            pattern = _compared(name, nearest.isoformat())
            if not isinstance(zone, int):  # a day away from the bound, no offset can cross it
                far = _compared(name, (nearest + _inward(name, _DAY)).isoformat())
                pattern = f"{pattern}.*(?:[Zz]|[+]00:00)$|{far}"
        schema = matching(schema, pattern)
    return schema


def duration(core: Core, config: Core) -> Schema:
    """The schema of a timedelta. If it has bounds, it must be written in a single unit, as in "PT90M"."""
    schema = _with_clock_rules({"type": "string", "format": "duration"}, core)
    bounds = _bounds(core, datetime.timedelta)
    low, high = 0, _MOST_UNITS * 86_400
    for name, bound in bounds.items():
        seconds, rest = divmod(bound, _SECOND)
        if name[0] == "g":
            low = max(low, seconds + (bool(rest) or name == "gt"))
        else:
            high = min(high, seconds - (not rest and name == "lt"))
    if high < low:
        return left_to_parse(schema, ", ".join(f"{name}={bound}" for name, bound in bounds.items()))
    forms = [form.format(ranges.naturals(-(-low // size), high // size)) for form, size in _UNITS.items()]
    return matching(schema, f"^(?:{'|'.join(forms)})$") if bounds else schema
