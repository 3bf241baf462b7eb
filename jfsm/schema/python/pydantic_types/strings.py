"""Strings, bytes, and the types that Pydantic parses from strings."""

import re
import zoneinfo
from typing import Any

from jfsm.automata.frontends.unicode_sets import cased_characters
from jfsm.schema.languages.formats import EMAIL
from jfsm.schema.python.pydantic_types import patterns
from jfsm.schema.python.pydantic_types.core import (
    Core,
    Schema,
    is_from_pydantic,
    left_to_parse,
    matching,
    narrowed,
)
from jfsm.schema.python.pydantic_types.late_rules import CHECKED_LATE

_ASCII = r"^[\x00-\x7f]*$"
_STRIPPED = r"^(?:\P{White_Space}(?:[^]*\P{White_Space})?)?$"
_CASES = {"to_lower": ("Lowercased", str.lower), "to_upper": ("Uppercased", str.upper)}


def _sized(least: int | None, most: int | None) -> Schema:
    sizes = {"minLength": least, "maxLength": most}
    return {"type": "string", **{keyword: size for keyword, size in sizes.items() if size is not None}}


def text(core: Core, config: Core) -> Schema:
    def option(name: str) -> Any:
        return core.get(name, config.get(f"str_{name}"))

    engine = core.get("regex_engine", config.get("regex_engine"))
    given = [*([core["pattern"]] if "pattern" in core else []), *core.get(CHECKED_LATE, ())]
    found = [_restated(pattern, engine) for pattern in given] + [_ASCII] * bool(core.get("ascii_only"))
    # Pydantic strips a string before it checks it, and changes its case after.
    if option("strip_whitespace") and (given or option("min_length")):
        found.append(_STRIPPED)
    for name, (kind, change) in _CASES.items():
        if option(name) and core.get(CHECKED_LATE):
            found.append(rf"^\P{{Changes_When_{kind}}}*$")
        elif option(name) and CHECKED_LATE in core:  # only the length is checked, and "ß" becomes "SS"
            found.append(f"^[^{''.join(each for each in cased_characters()[0] if len(change(each)) > 1)}]*$")
    schema = _sized(option("min_length"), option("max_length"))
    return matching(schema | {"pattern": found[0]}, *found[1:]) if found else schema


def _restated(pattern: str | re.Pattern[str], engine: str | None) -> str:
    if isinstance(pattern, re.Pattern):
        return patterns.from_python(pattern.pattern, pattern.flags)
    return patterns.from_python(pattern, 0) if engine == "python-re" else patterns.from_rust(pattern)


def binary(core: Core, config: Core) -> Schema:
    least, most = core.get("min_length"), core.get("max_length")
    match config.get("val_json_bytes"):
        case "hex":
            return {"type": "string", "pattern": f"^(?:[0-9A-Fa-f]{{2}}){{{least or 0},{_count(most)}}}$"}
        case "base64":  # each digit holds six bits
            size = f"{{{-(-4 * (least or 0) // 3)},{_count(most and -(-4 * most // 3))}}}"
            return matching({"type": "string"}, _base64("_-"), f"^[^=]{size}=*$")
    # Lengths count bytes, and a character of ASCII is one.
    return _sized(least, most) if most is None else matching(_sized(least, most), _ASCII)


def _count(most: int | None) -> str:
    return "" if most is None else str(most)


def _base64(symbols: str) -> str:
    digit = f"[A-Za-z0-9{symbols}]"
    return f"^(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?$"


def url(core: Core, config: Core) -> Schema:
    schema = _sized(1, core.get("max_length")) | {"format": "uri"}
    if schemes := core.get("allowed_schemes"):
        schema["pattern"] = f"^({'|'.join(map(re.escape, schemes))})://"
    if core.get("host_required"):
        schema = matching(schema, "^[^:]+://[^/]", "^(?![Ff][Ii][Ll][Ee]:)")
    if core["type"] == "multi-host-url":  # a comma would start another host
        schema = matching(schema, "^[^:]+://[^,/?#]+(?:[/?#]|$)")
    return schema


def uuid(core: Core, config: Core) -> Schema:
    schema = {"type": "string", "format": "uuid"}
    if version := core.get("version"):  # Pydantic goes on to rename the format, as in "uuid4"
        return narrowed(schema, {"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89abAB]"})
    return schema


# Parts of the names of Pydantic's validators that accept everything their inner schema allows.
_HARMLESS = (
    "EmailStr.",
    "Secret",
    "forbid_inf_nan_check",
    "wrap_val",
    "path_validator",
    "ip_v4_address_validator",
    "ip_v6_address_validator",
    "pattern_",
    "defaultdict_validator",
    "deque_validator",
    "sequence_validator",
)


def checked_by(schema: Schema, name: str, function: Any) -> Schema:
    """The schema narrowed to what the validator `name`, one of Pydantic's own, accepts."""
    encoder = getattr(getattr(function, "__self__", None), "encoder", None)
    if any(part in name for part in _HARMLESS):
        return schema
    if name.startswith("IPvAnyAddress."):
        return narrowed(schema, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
    if name.startswith("NameEmail."):
        named = rf"\A(?:[A-Za-z]+(?: [A-Za-z]+)* <{EMAIL}>|{EMAIL})\Z"
        return narrowed(schema, {"pattern": patterns.from_python(named, re.ASCII)})
    if name.startswith("ByteSize."):
        return matching(schema, r"^(0|[1-9][0-9]{0,14})(\.[0-9]{1,6})? ?([KkMGTPE]i?)?B$")
    if name.endswith("iana_tz") and (zones := zoneinfo.available_timezones()):
        return narrowed(schema, {"enum": sorted(zones)})
    is_decoded_twice = "pattern" in schema or "allOf" in schema  # first by `val_json_bytes`
    if name == "EncodedBytes.decode" and is_from_pydantic(encoder) and not is_decoded_twice:
        return matching(schema, _base64("_-" if "Url" in repr(encoder) else "+/"))
    return left_to_parse(
        schema, "Predicate" if name.endswith("val_func") else name.removesuffix("._validate")
    )
