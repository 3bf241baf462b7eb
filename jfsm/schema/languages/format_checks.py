"""Tests one string against the whole grammar of a format, of which `formats` generates only a part.

A value that a schema lists, such as `"root@localhost"`, needs no automaton, so it is tested here instead.
"""

import calendar
import ipaddress
import re
from collections.abc import Callable

import regex

_HEX = "[0-9A-Fa-f]"
_DURATION_TIME = r"T\d+(H(\d+M(\d+S)?)?|M(\d+S)?|S)"
_DURATION = rf"P(\d+(Y(\d+M(\d+D)?)?|M(\d+D)?|D)({_DURATION_TIME})?|{_DURATION_TIME}|\d+W)"
_POINTER = "(/([^~]|~[01])*)?"
_BEYOND_ASCII = r"\xa0-\ud7ff\ue000-\U0010ffff"
_VARIABLE = rf"(\w|%{_HEX}{_HEX})(\.?(\w|%{_HEX}{_HEX}))*(:[1-9]\d{{0,3}}|\*)?"
_TEMPLATE_TEXT = rf"[!#$&-;=?-\[\]_a-z~{_BEYOND_ASCII}]|%{_HEX}{_HEX}"
_TEMPLATE = rf"({_TEMPLATE_TEXT}|\{{[+#./;?&=,!@|]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_MINUTES_IN_A_DAY = 24 * 60


def _match(pattern: str, text: str) -> re.Match[str] | None:
    return re.fullmatch(pattern, text, re.ASCII)


def _date(text: str) -> bool:
    if not (found := _match(r"(\d{4})-(0[1-9]|1[0-2])-(\d\d)", text)):
        return False
    year, month, day = map(int, found.groups())
    return 1 <= day <= calendar.monthrange(year or 2000, month)[1]  # the year 0 was a leap year


def _time(text: str) -> bool:
    clock = r"([01]\d|2[0-3]):([0-5]\d)"
    if not (found := _match(rf"{clock}:([0-5]\d|60)(?:\.\d+)?(?:[Zz]|([+-]){clock})", text)):
        return False
    hour, minute, second, sign, hours, minutes = found.groups("0")
    offset = (60 * int(hours) + int(minutes)) * (-1 if sign == "-" else 1)
    # A leap second ends a day of UTC.
    return second != "60" or (60 * int(hour) + int(minute) - offset + 1) % _MINUTES_IN_A_DAY == 0


def _address(kind: Callable[[str], object], text: str) -> bool:
    try:
        kind(text)
    except ValueError:
        return False
    return "%" not in text  # Python also takes a zone


def _ipv6(text: str) -> bool:
    return _address(ipaddress.IPv6Address, text)


def _hostname(text: str) -> bool:
    """RFC 1123, after Python's IDNA codec. The rules on which letters may stand together are not tested."""
    try:
        encoded = text.encode("idna")
    except UnicodeError:
        return False
    label = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
    return len(encoded) <= 253 and bool(_match(rf"{label}(\.{label})*", encoded.decode()))


def _email(text: str) -> bool:
    """A mailbox of RFC 5321, or of RFC 6531 beyond ASCII."""
    name, _, domain = text.rpartition("@")
    atom = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{_BEYOND_ASCII}-]+"
    quoted = rf'"([ !#-\[\]-~{_BEYOND_ASCII}]|\\[ -~])*"'
    if not _match(rf"{atom}(\.{atom})*|{quoted}", name) or len(name.encode()) > 64:
        return False
    if literal := _match(r"\[(IPv6:)?(.*)\]", domain):
        return _address(ipaddress.IPv6Address if literal[1] else ipaddress.IPv4Address, literal[2])
    return _hostname(domain)


def _reference(text: str, *, needs_scheme: bool) -> bool:
    """A reference of RFC 3986, or of RFC 3987 beyond ASCII."""

    def run(others: str) -> str:
        return f"(?:[A-Za-z0-9._~!$&'()*+,;={_BEYOND_ASCII}{others}-]|%{_HEX}{_HEX})*"

    authority = rf"(?:{run(':')}@)?(?:\[(?P<address>[^]]*)\]|{run('')})(?::\d*)?"
    # Without a scheme, a colon before the first slash would be taken for the end of one.
    start = "[A-Za-z][A-Za-z0-9+.-]*:" + ("" if needs_scheme else "|(?![^/?#]*:)")
    path = f"//{authority}(?:/{run(':@/')})?|(?!//){run(':@/')}"
    if not (found := _match(rf"(?:{start})(?:{path})(?:\?{run(':@/?')})?(?:#{run(':@/?')})?", text)):
        return False
    address = found["address"]
    return address is None or _ipv6(address) or bool(_match(rf"[Vv]{_HEX}+\.[\w.~!$&'()*+,;=:-]+", address))


def _pattern(text: str) -> bool:
    try:
        regex.compile(text)  # of Python's engines, the one that is nearest to ECMA-262
    except (regex.error, ValueError, OverflowError):
        return False
    return True


_CHECKS: dict[str, Callable[[str], object]] = {
    "date": _date,
    "time": _time,
    "date-time": lambda text: _date(text[:10]) and text[10:11] in ("T", "t") and _time(text[11:]),
    "duration": lambda text: _match(_DURATION, text),
    "email": lambda text: text.isascii() and _email(text),
    "idn-email": _email,
    "hostname": lambda text: text.isascii() and _hostname(text),
    "idn-hostname": _hostname,
    "ipv4": lambda text: _address(ipaddress.IPv4Address, text),
    "ipv6": _ipv6,
    "uri": lambda text: text.isascii() and _reference(text, needs_scheme=True),
    "uri-reference": lambda text: text.isascii() and _reference(text, needs_scheme=False),
    "iri": lambda text: _reference(text, needs_scheme=True),
    "iri-reference": lambda text: _reference(text, needs_scheme=False),
    "uri-template": lambda text: _match(_TEMPLATE, text),
    "uuid": lambda text: _match(f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}", text),
    "json-pointer": lambda text: _match(_POINTER, text),
    "relative-json-pointer": lambda text: _match(rf"(0|[1-9]\d*)([+-][1-9]\d*)?(#|{_POINTER})", text),
    "regex": _pattern,
}


def is_valid(name: str, text: str) -> bool:
    """Whether a string is valid in a format. If no draft defines the format, every string is."""
    return name not in _CHECKS or bool(_CHECKS[name](text))
