"""Parses llguidance's dialect of Lark. `llguidance_rules` gives the result its meaning."""

import dataclasses
import json
import operator
import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from jfsm.automata.frontends.rust_pattern import ASCII_CLASS
from jfsm.grammars.frontends.parsing import TextParser
from jfsm.grammars.rules.syntax import REPEATS

_SPACE = re.compile(r"(?:[ \t]+|(?:#|//)[^\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\n]+|(?:#|//)[^\n]*)*+")
_NAME = re.compile(r"!?\??(_?[a-z](?:[_a-z0-9]|-(?!>))*|_?[A-Z](?:[_A-Z0-9]|-(?!>))*)")
_STRING = re.compile(r'("(?:\\.|[^"\\\n])*+")(i?)')
_PATTERN = re.compile(r"/((?:\\.|[^/\\])++)/([imslux]*)")
_TOKEN = re.compile(r"<[^<>\s]+>")
_COUNT = re.compile(
    r"\{ *(?=[0-9,])([0-9]{1,10})? *(?:(,) *([0-9]{1,10})? *)?\}|~ *([0-9]{1,10})(?: *\.\. *([0-9]{1,10}))?"
)
_NUMBER = re.compile(r"0[xX][0-9a-fA-F]{1,16}|[0-9]{1,20}")
_BITS = re.compile(r"\[ *([0-9]{1,2}) *: *([0-9]{1,2}) *\]")
_PATH = re.compile(r"[\w.]+")
_ITEM_END = re.compile(r"[\n|)\]}&]|->|%if|\Z")
# Finds syntax that llguidance has and `lark` lacks. Strings, patterns and comments are skipped.
_OWN_SYNTAX = re.compile(
    r"(?:#|//)[^\n]*"
    rf"|{_STRING.pattern}|{_PATTERN.pattern}"
    r"|(?P<own>%(?:json|llguidance|regex|lark|if)\b|<[^<>\s]+>"
    r"|[@&]|::(?!=)|\{ *[0-9,]|~ *[^\s0-9-]|\w-\w|\] *:)"
)

_ALL_BITS = (1 << 64) - 1
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_REFUSED_OPTIONS = {
    "stop": "It takes text back from the model. Use `suffix=` or `lazy`, which keep it.",
    "max_tokens": "Bound the characters, as in `/.{0,200}/`.",
    "temperature": "Give `temperature=` to `generate`.",
}

Function = Callable[[int], int]  # a function of a rule's parameter


class Term(NamedTuple):
    """A node in the parse tree of a definition. The comment on each kind says what its `value` holds."""

    kind: Literal[
        "either",
        "both",
        "sequence",
        "not",
        "repeat",  # the least and the most repeats
        "if",  # a `Function`
        "name",  # the name, and the `Function` that gives its argument or None
        "string",  # the text and its flags
        "pattern",  # the same
        "range",  # the first and the last character
        "token",  # the text, with its `<` and `>`
        "%json",  # the JSON
        "%regex",  # the JSON
        "%lark",  # `Definitions`
    ]
    at: int  # its index in the grammar's text
    value: Any = None
    parts: tuple["Term", ...] = ()


class Definition(NamedTuple):
    body: Term
    has_parameter: bool = False
    suffix: Term | None = None
    is_lazy: bool = False


@dataclasses.dataclass(eq=False)
class Definitions:
    """The definitions of one grammar. A nested grammar has its own namespace."""

    named: dict[str, Definition] = dataclasses.field(default_factory=dict)
    ignored: list[Term] = dataclasses.field(default_factory=list)
    options: dict[str, bool] = dataclasses.field(default_factory=dict)


def has_own_syntax(text: str) -> bool:
    """Whether the text has syntax that only llguidance's dialect has.

    That includes a class such as `[[:alpha:]]` in a pattern, which Python would read as different characters.
    """
    return any(
        found["own"] or re.search(rf"\[[^]]*{ASCII_CLASS.pattern}", found[3] or "")
        for found in _OWN_SYNTAX.finditer(text)
    )


def parse(text: str) -> Definitions:
    return _LlguidanceParser(text).definitions(closer="")


# The terminals of `%import common`. Some differ from Lark's, which rely on lookbehinds and lazy repeats.
_INT, _DECIMAL, _EXPONENT = "[0-9]+", r"[0-9]+\.[0-9]*|\.[0-9]+", "[eE][+-]?[0-9]+"
_FLOAT = f"{_INT}{_EXPONENT}|({_DECIMAL})({_EXPONENT})?"
_NUMBERS = {"INT": _INT, "FLOAT": _FLOAT, "NUMBER": f"{_INT}|{_FLOAT}"}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?({pattern})" for name, pattern in _NUMBERS.items()},
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "DIGIT": "[[:digit:]]",
    "HEXDIGIT": "[[:xdigit:]]",
    "LCASE_LETTER": "[[:lower:]]",
    "UCASE_LETTER": "[[:upper:]]",
    "LETTER": "[[:alpha:]]",
    "WORD": "[[:alpha:]]+",
    "CNAME": "[[:alpha:]_][[:word:]]*",
    "ESCAPED_STRING": r'"(\\.|[^\\"])*"',
    "WS_INLINE": "[[:blank:]]+",
    "WS": r"[[:space:]--\v]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}


class _LlguidanceParser(TextParser):
    _space = _SPACE

    def definitions(self, closer: str) -> Definitions:
        found = Definitions()
        while self._skip(_SPACE_AND_LINES) not in ("", closer):
            self._statement(found)
            if self._skip(_SPACE) not in ("", "\n", closer):
                self._fail(f"Did not expect {self._found()}")
        self._expect(closer)
        return found

    def _statement(self, found: Definitions) -> None:
        at = self._at
        if self._eat("%ignore"):
            found.ignored.append(self._alternatives())
        elif self._eat("%import"):
            for name, local in self._imports():
                if not name.startswith("common.") or name[7:] not in _COMMON:
                    self._refuse(
                        f"`%import {name}`", at, "llguidance imports only the terminals of `common`."
                    )
                self._define(found, local, Definition(Term("pattern", at, (_COMMON[name[7:]], ""))), at)
        elif self._eat("%llguidance"):
            found.options |= self._options(at)
        elif directive := next(filter(self._eat, ("%declare", "%override", "%extend")), None):
            self._refuse(f"`{directive}`", at, "llguidance lacks it too.")
        else:
            name = self._name()
            self._define(found, name, self._definition(name, at), at)

    def _define(self, found: Definitions, name: str, definition: Definition, at: int) -> None:
        if found.named.setdefault(name, definition) is not definition:
            self._fail(f"`{name}` is defined again", at)

    def _imports(self) -> list[tuple[str, str]]:
        """Parses an `%import`. Returns each full name with its local name."""
        path = self._needed(_PATH, "a name to import")[0]
        if not self._eat("("):
            return [(path, self._name() if self._eat("->") else path.rpartition(".")[2])]
        names = [self._name()]
        while self._eat(","):
            names.append(self._name())
        self._expect(")")
        return [(f"{path}.{name}", name) for name in names]

    def _options(self, at: int) -> dict[str, bool]:
        options = self._json()
        if not isinstance(options, dict):
            self._fail("`%llguidance` takes a JSON object", at)
        for name, value in options.items():
            if name not in ("ignore_once", "allow_initial_skip", "no_forcing") and value is not False:
                self._refuse(f"The option `{name}` of `%llguidance`", at)
            if not isinstance(value, bool):
                self._fail(f"The option `{name}` must be true or false", at)
        return options

    def _definition(self, name: str, at: int) -> Definition:
        if has_parameter := self._eat("::"):
            self._expect("_")
        if (character := self._skip(_SPACE)) in ("{", "."):
            kind = "template" if character == "{" else "priority of"
            self._refuse(f"The {kind} `{name}`", at, "llguidance lacks it too.")
        suffix, is_lazy = None, False
        if name.islower() and self._eat("["):
            while not self._eat("]"):
                option = self._name()
                if option in _REFUSED_OPTIONS:
                    self._refuse(f"The option `{option}=` of `{name}`", at, _REFUSED_OPTIONS[option])
                if option == "suffix":
                    self._expect("=")
                    suffix = self._value()
                    is_lazy |= (suffix.kind, suffix.value) != ("string", ("", ""))
                elif option == "lazy":
                    is_lazy = True
                elif option not in ("capture", "stop_capture"):
                    self._fail(f"`{option}` is no option of a rule", at)
                elif self._eat("="):  # A capture changes no text.
                    self._needed(_STRING, "the capture's name")
                self._eat(",")
        self._expect(":")
        return Definition(self._alternatives(), has_parameter, suffix, is_lazy)

    def _alternatives(self) -> Term:
        at, options = self._at, [self._alternative()]
        while True:
            end = self._at
            if self._skip(_SPACE_AND_LINES) != "|":
                self._at = end
                return options[0] if len(options) == 1 else Term("either", at, None, tuple(options))
            self._at += 1
            options.append(self._alternative())

    def _alternative(self) -> Term:
        sequences = [self._sequence()]
        at = self._at
        while self._eat("&"):
            sequences.append(self._sequence())
        term = sequences[0] if len(sequences) == 1 else Term("both", at, None, tuple(sequences))
        if self._eat("->"):
            self._name()
        return Term("if", self._at, self._condition(), (term,)) if self._eat("%if") else term

    def _sequence(self) -> Term:
        at, items = self._at, list[Term]()
        while self._skip(_SPACE) and not _ITEM_END.match(self._text, self._at):
            items.append(self._repeated(self._atom()))
        return items[0] if len(items) == 1 else Term("sequence", at, None, tuple(items))

    def _repeated(self, item: Term) -> Term:
        if (character := self._skip(_SPACE)) in REPEATS:
            self._at += 1
            return Term("repeat", item.at, REPEATS[character], (item,))
        if not (count := self._take(_COUNT)):
            if character == "{" and item.kind == "name":
                self._refuse(f"The template `{item.value[0]}`", item.at, "llguidance lacks it too.")
            return item
        least, last = int(count[1] or count[4] or 0), count[3] or count[5]
        most = int(last) if last else None if count[2] else least
        if most is not None and most < least:
            self._fail(f"The count {count[0]} is backwards", count.start())
        return Term("repeat", item.at, (least, most), (item,))

    def _atom(self) -> Term:
        at = self._at
        if self._eat("~"):
            return Term("not", at, None, (self._atom(),))
        for opener, closer in "()", "[]":
            if self._eat(opener):
                inside = self._alternatives()
                self._expect(closer)
                return inside if opener == "(" else Term("repeat", at, (0, 1), (inside,))
        return self._value()

    def _value(self) -> Term:
        character, at = self._skip(_SPACE), self._at
        if character == '"':
            first = self._string()
            if not self._eat(".."):
                return Term("string", at, first)
            ends = first[0], self._string()[0]
            if set(map(len, ends)) != {1} or ends[1] < ends[0]:
                self._fail("A range must go from one character up to another", at)
            return Term("range", at, ends)
        if pattern := self._take(_PATTERN):
            if "l" in pattern[2]:
                self._refuse("The flag `l`", at)
            return Term("pattern", at, pattern.groups())
        if token := self._take(_TOKEN):
            return Term("token", at, token[0])
        if self._eat("%json"):
            return Term("%json", at, self._json())
        if self._eat("%regex"):
            return Term("%regex", at, self._json())
        if self._eat("%lark"):
            self._expect("{")
            return Term("%lark", at, self.definitions(closer="}"))
        if self._eat("@"):
            self._refuse(
                f"The reference `@{self._name()}`", at, "Write it in place, with `%json` or `%lark`."
            )
        name = self._name()
        return Term("name", at, (name, self._argument() if self._eat("::") else None))

    def _string(self) -> tuple[str, str]:
        found = self._needed(_STRING, "a string that closes on its line")
        as_json = re.sub(r"\\(.)", lambda escape: r"\u00" if escape[1] == "x" else escape[0], found[1])
        try:
            return json.loads(as_json).encode().decode(), found[2]
        except ValueError:
            self._fail(f"{found[1]} is not a valid string. It takes JSON's escapes and \\xHH", found.start())

    def _json(self) -> Any:
        try:
            self._skip(_SPACE_AND_LINES)
            value, self._at = json.JSONDecoder().raw_decode(self._text, self._at)
        except ValueError as error:
            self._fail(f"The JSON is not valid: {getattr(error, 'msg', error)}", getattr(error, "pos", None))
        return value

    def _argument(self) -> Function:
        if self._eat("_"):
            return lambda own: own
        if self._skip(_SPACE).isdigit():
            constant = self._number()
            return lambda _: constant
        at, name = self._at, self._name()
        self._expect("(")
        if name in ("incr", "decr"):
            (low, ones), step = self._bits(), 1 if name == "incr" else -1
            self._expect(")")
            return lambda own: own + (step << low) * (0 <= (own >> low & ones) + step <= ones)
        if name not in ("set_bit", "clear_bit", "bit_or", "bit_and"):
            self._fail(f"`{name}` is no function of a parameter", at)
        bits = self._number() if name.startswith("bit_") else 1 << self._number(63)
        self._expect(")")
        added, kept = (
            (bits, -1) if name in ("set_bit", "bit_or") else (0, bits if name == "bit_and" else ~bits)
        )
        return lambda own: own & kept | added

    def _condition(self) -> Function:
        at, name = self._at, self._name()
        if name == "true":
            if self._eat("("):
                self._expect(")")
            return lambda _: True
        self._expect("(")
        test = self._test(name, at)
        self._expect(")")
        return test

    def _test(self, name: str, at: int) -> Function:
        """Parses the arguments of the condition `name`, between its parentheses."""
        if name in ("not", "and", "or"):
            first = self._condition()
            if name == "not":
                return lambda own: not first(own)
            self._expect(",")
            second, combine = self._condition(), all if name == "and" else any
            return lambda own: combine((first(own), second(own)))
        if name in ("bit_set", "bit_clear"):
            bit = self._number(63)
            return lambda own: own >> bit & 1 == (name == "bit_set")
        comparison = name.removeprefix("bit_count_")
        if comparison not in _COMPARISONS and name not in ("is_ones", "is_zeros"):
            self._fail(f"`{name}` is no condition on a parameter", at)
        low, ones = self._bits()
        if comparison not in _COMPARISONS:
            return lambda own: own >> low & ones == ones * (name == "is_ones")
        self._expect(",")
        bound, compare = self._number(), getattr(operator, comparison)
        measure: Function = int if comparison == name else int.bit_count
        return lambda own: compare(measure(own >> low & ones), bound)

    def _bits(self) -> tuple[int, int]:
        """Parses a range of bits. Returns its lowest bit, and the greatest number that fits in it."""
        if self._eat("_"):
            return 0, _ALL_BITS
        found = self._needed(_BITS, "`_` or bits such as [0:3]")
        low, end = map(int, found.groups())
        if not low < end <= 64:
            self._fail(f"The bits {found[0]} must go upwards, to 64 at most", found.start())
        return low, (1 << end - low) - 1

    def _number(self, most: int = _ALL_BITS) -> int:
        found = self._needed(_NUMBER, "a number")
        if (number := int(found[0], 10 if found[0].isdigit() else 16)) > most:
            self._fail(f"{found[0]} is more than {most}", found.start())
        return number

    def _name(self) -> str:
        return self._needed(_NAME, "a name")[1]

    def _needed(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        self._skip(_SPACE)
        return self._take(pattern) or self._fail(f"Expected {what}, not {self._found()}")
