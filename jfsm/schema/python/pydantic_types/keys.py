"""The keys of mappings, which are strings in JSON whatever their type."""

import json
import math
from collections.abc import Callable

from jfsm.schema.python.pydantic_types import ranges
from jfsm.schema.python.pydantic_types.core import Schema, unenforced
from jfsm.schema.read import keywords

_HUGE = 1e300  # a bound beyond this only keeps a float finite


def names_of(keys: Schema, resolve: Callable[[Schema], Schema], is_read: Callable[[str], bool]) -> Schema:
    """The schema of the strings that spell a value of the schema `keys`.

    `is_read` tests whether Pydantic accepts a string as a key.
    """
    keys = resolve(keys)
    kind = keys.get("type")
    if "anyOf" in keys and not kind:
        options = [option for option in keys["anyOf"] if option != {"type": "null"}]
        return {**keys, "anyOf": [names_of(option, resolve, is_read) for option in options]}
    if "enum" in keys or "const" in keys or kind == "boolean":
        values = keys.get("enum", [keys["const"]] if "const" in keys else [True, False])
        return _listed([value if isinstance(value, str) else json.dumps(value) for value in values], is_read)
    if kind in ("integer", "number"):
        return _numbers(keys)
    if kind in ("array", "object", "null"):
        return unenforced({"not": {}}, f"Pydantic reads no {kind} from a key, so the object stays empty")
    return keys


def _listed(names: list[str], is_read: Callable[[str], bool]) -> Schema:
    read = [name for name in names if is_read(name)]
    schema = {"enum": read or names}
    if lost := [name for name in names if name not in read]:
        return unenforced(
            schema, f"Pydantic rejects the key {lost[0]!r}: make the keys `str` or an `IntEnum`"
        )
    return schema


def _numbers(keys: Schema) -> Schema:
    rules = {key: value for key, value in keys.items() if key != "type" and keywords.asserts(key, value)}
    bounds = {key: rules.pop(key) for key in list(rules) if key.endswith("imum")}
    bounds = {key: bound for key, bound in bounds.items() if abs(bound) < _HUGE}
    if keys["type"] == "integer":
        lows = [
            math.floor(b) + 1 if k[0] == "e" else math.ceil(b) for k, b in bounds.items() if "inimum" in k
        ]
        highs = [
            math.ceil(b) - 1 if k[0] == "e" else math.floor(b) for k, b in bounds.items() if "aximum" in k
        ]
        pattern = ranges.integers(max(lows, default=None), min(highs, default=None))
    else:
        rules, pattern = bounds | rules, rf"{ranges.integers(None, None)}(?:\.[0-9]+)?|-0\.[0-9]+"
    schema = unenforced({"pattern": f"^(?:{pattern})$"}, *keys.get(keywords.UNENFORCED, ()))
    return (
        unenforced(schema, "only `parse` checks the bounds, digits or step of the keys") if rules else schema
    )
