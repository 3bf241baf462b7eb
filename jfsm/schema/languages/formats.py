"""The `format` keyword. Each language holds only strings that are valid, and that Pydantic can parse."""

import functools
import re

from jfsm import _limits
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.automata.frontends import python_pattern

_HEX = "[0-9A-Fa-f]"
_ALNUM = "[A-Za-z0-9]"

# RFC 3339, less the year 0 and leap seconds, which Python's `datetime` cannot hold.
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-({_MONTH_AND_DAY})|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
LOCAL_TIME = rf"{_CLOCK}:[0-5]\d(\.\d+)?"
_TIME = f"{LOCAL_TIME}([Zz]|[+-]{_CLOCK})"
LOCAL_DATE_TIME = f"{_DATE}T{LOCAL_TIME}"

_COUNT = r"\d{1,6}"  # so that the sum fits a `timedelta`
_HOURS_ON = f"T{_COUNT}(H({_COUNT}M({_COUNT}S)?)?|M({_COUNT}S)?|S)"
_YEARS_ON = f"{_COUNT}(Y({_COUNT}M({_COUNT}D)?)?|M({_COUNT}D)?|D)"

_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"


def _ipv6() -> str:
    """Eight groups, or at most seven around `::`. An IPv4 address may end `::` and `::ffff:`."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"{group}(:{group}){{7}}", f"::([Ff]{{4}}:)?{_IPV4}"]
    for before in range(8):
        after = f"({group}(:{group}){{0,{6 - before}}})?" if before < 7 else ""
        forms.append(":".join([group] * before) + "::" + after)
    return "|".join(forms)


def _label(longest: int) -> str:
    """Part of a host name. Two hyphens in third place would make it Punycode, which is not regular."""
    return f"(?!{_ALNUM}[A-Za-z0-9-]--){_ALNUM}([A-Za-z0-9-]{{0,{longest - 2}}}{_ALNUM})?"


# A name has at most 253 characters. Bounding the number of labels and the length of each ensures that, in far
# fewer states than counting the total as well.
_HOSTNAME = rf"{_label(63)}(\.{_label(30)}){{0,6}}"
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_RESERVED_ENDING = "(?i:arpa|invalid|local|localhost|onion|test)"
_MAIL_DOMAIN = rf"{_label(40)}(\.{_label(24)}){{0,3}}\.(?!{_RESERVED_ENDING}(?![A-Za-z]))[A-Za-z]{{2,14}}"
EMAIL = rf"(?=[^@]{{1,64}}@){_ATOM}(\.{_ATOM})*@{_MAIL_DOMAIN}"

_INTERNATIONAL = r"\xa0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef"


def _uri(*, relative: bool, letters: str = "") -> str:
    """RFC 3986, or 3987 with more `letters`, less what the URL parser of browsers would reject."""

    def char(others: str) -> str:
        return f"([A-Za-z0-9._~!$&'()*+,;={letters}{others}-]|%{_HEX}{_HEX})"

    label = rf"(?![Xx][Nn]--)[\w{letters}-]+"
    host = rf"(({label}\.)*(?![\d-]){label}|{_IPV4})"
    port = r"(\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
    path = f"(/{char(':@/')}*)?"
    network = f"//({char(':')}+@)?{host}(:{port})?{path}"
    rootless = f"{char(':@')}{char(':@/')}*"
    scheme = "[A-Za-z][A-Za-z0-9+.-]*:"
    forms = [
        f"(?!(?i:file):){scheme}{network}",
        f"(?!(?i:file|ftp|https?|wss?):){scheme}/?{rootless}",
        f"file://({host})?/({rootless})?",
    ]
    if relative:
        forms += [network, f"/({rootless})?", f"({char('@')}+{path})?"]
    return rf"({'|'.join(forms)})(\?{char(':@/?')}*)?(#{char(':@/?')}*)?"


_POINTER = "(/([^~]|~[01])*)?"

_VARIABLE = r"\w+(\.\w+)*(:[1-9]\d{0,2}|\*)?"
_TEMPLATE_TEXT = rf"[!#$&(-;=?-\[\]_a-z~{_INTERNATIONAL}]|%{_HEX}{_HEX}"
_TEMPLATE = rf"({_TEMPLATE_TEXT}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"


def _regex(depth: int) -> str:
    """Patterns that both ECMA-262 and Python read, with groups up to `depth` deep."""
    escape = r"\\[dDwWsSnrt$()*+./?\[\\\]^{|}]"
    brackets = rf"\[\^?(?!\^)(a-[f-z]|A-[F-Z]|[01]-[1-9]|[ !-%'-,./0-Z_-{{}}]|{escape}|\\-)+-?\]"
    atom = rf"[^$()*+?\[\\\]^{{|}}]|{escape}|{brackets}"
    if depth:
        atom += rf"|\((\?:)?{_regex(depth - 1)}\)"
    count = r"[*+?]|\{([1-9]?\d,?|[01],[1-9]\d?|\d,[1-9]\d|2,[3-9]|3,[4-9]|4,[5-9])\}"
    return rf"(({atom})(({count})\??)?|[$^|]|\\b)*"


_PATTERNS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P({_YEARS_ON}({_HOURS_ON})?|{_HOURS_ON}|{_COUNT}W)",
    "email": EMAIL,
    "idn-email": EMAIL,
    "hostname": _HOSTNAME,
    "idn-hostname": _HOSTNAME,
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uri": _uri(relative=False),
    "uri-reference": _uri(relative=True),
    "iri": _uri(relative=False, letters=_INTERNATIONAL),
    "iri-reference": _uri(relative=True, letters=_INTERNATIONAL),
    "uri-template": _TEMPLATE,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"[1-9]?\d(#|{_POINTER})",
    "regex": _regex(depth=2),
}
FORMATS = tuple(_PATTERNS)


def format_language(name: str) -> DFA | None:
    """Strings that are valid in the format, or `None` if no draft from 4 to 2020-12 defines it."""
    return _language(_PATTERNS[name]) if name in _PATTERNS else None


@functools.cache
def _language(pattern: str) -> DFA:
    defaults = _limits.Limits()  # these are constants, so the caller's limits have no say
    with _limits.limits(max_states=defaults.max_states, max_work=defaults.max_work):
        budget = Budget()
        return determinize(python_pattern.parse(pattern, int(re.ASCII), budget), budget)
