"""Reads GBNF, the grammar syntax of llama.cpp."""

import re
from typing import NoReturn

from jfsm._errors import Error, UnsupportedError
from jfsm.automata.core import charset, specials
from jfsm.automata.core.charset import ANY, LAST
from jfsm.automata.core.tree import Chars, Concat, Either, Node, Repeat
from jfsm.grammars.rules.syntax import REPEATS, Syntax

_NAME = re.compile(r"[A-Za-z0-9_-]+")
_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_NEXT_RULE = re.compile(rf"{_NAME.pattern}[ \t]*::=")
_COUNT = re.compile(r"\{\s*([0-9]{1,18})\s*(?:(,)\s*([0-9]{1,18})?\s*)?\}")
_HEX = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_TOKEN = re.compile(r"!?<[^>\r\n]*>")
_PLAIN = re.compile(r'[^"\\\ud800-\udfff]+')
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}


def read(text: str) -> tuple[Syntax, list[str]]:
    """With what the caller is to be warned of."""
    parser = _GbnfParser(text)
    parser.grammar()
    return parser.syntax, parser.notices


class _GbnfParser:
    def __init__(self, text: str) -> None:
        self.syntax, self.notices = Syntax(), list[str]()
        self._text, self._at = text, 0
        self._first_use: dict[int, int] = {}

    def grammar(self) -> None:
        rules = self.syntax.rules
        while self._skip(_SPACE_AND_LINES):
            start = self._at
            if not (name := self._take(_NAME)):
                self._fail(f"Expected a rule's name, not {self._found()}", hint=bool(rules))
            self._skip(_SPACE)
            if not self._text.startswith("::=", self._at):
                self._fail(f"Expected `::=` after `{name[0]}`, not {self._found()}", hint=bool(rules))
            self._at += 3
            number = self.syntax.symbol(name[0]).number
            if number in rules:
                self.notices.append(
                    f"`{name[0]}` is defined again at {self._place(start)}. Only that counts."
                )
            rules[number] = self._alternatives(_SPACE)
            if self._skip(_SPACE) not in ("", "\r", "\n"):
                self._fail(f"Did not expect {self._found()}")
        for number, at in self._first_use.items():
            if number not in rules:
                self._fail(f"The rule `{self.syntax.names[number]}` is used but not defined", at)

    def _alternatives(self, space: re.Pattern[str]) -> Node:
        options: list[Node] = []
        while True:
            end = self._at
            self._skip(_SPACE_AND_LINES)
            if _NEXT_RULE.match(self._text, self._at):  # The last alternative is empty.
                self._at = end
                return Either((*options, ""))
            options.append(self._sequence(space))
            end = self._at
            if self._skip(_SPACE_AND_LINES) != "|":
                self._at = end
                return options[0] if len(options) == 1 else Either(tuple(options))
            self._at += 1

    def _sequence(self, space: re.Pattern[str]) -> Node:
        items: list[Node] = []
        while True:
            character, start = self._skip(space), self._at
            if character in REPEATS or character == "{":
                if not items:
                    self._fail(f"`{character}` has nothing before it to repeat")
                items[-1] = Repeat(items[-1], *self._counts(character))
            elif (item := self._item(character, start)) is not None:
                items.append(item)
            else:
                return items[0] if len(items) == 1 else Concat(tuple(items))

    def _item(self, character: str, start: int) -> Node | None:
        if name := self._take(_NAME):
            symbol = self.syntax.symbol(name[0])
            self._first_use.setdefault(symbol.number, start)
            return symbol
        if token := self._take(_TOKEN):
            if token[0].startswith(("!", "<[")):
                raise UnsupportedError(
                    f"`{token[0]}` at {self._place(start)} is not supported: a token can only be named, "
                    "as in `<think>`. For any text up to one, join the grammar to `jfsm.until`."
                )
            return Chars(specials.of([specials.symbol_of(token[0])]))
        if not character or character not in '"[(.':
            return None
        self._at += 1
        if character == "(":
            inside = self._alternatives(_SPACE_AND_LINES)
            if self._skip(_SPACE_AND_LINES) != ")":
                self._fail(f"Expected `)` for the `(` of {self._place(start)}, not {self._found()}")
            self._at += 1
            return inside
        if character == ".":
            return Chars(ANY)
        return self._literal(start) if character == '"' else self._class(start)

    def _counts(self, character: str) -> tuple[int, int | None]:
        if character in REPEATS:
            self._at += 1
            return REPEATS[character]
        if not (count := self._take(_COUNT)):
            self._fail("Expected a count such as {2}, {2,} or {2,5}")
        least, most = int(count[1]), int(count[3]) if count[3] else None if count[2] else int(count[1])
        if most is not None and most < least:
            self._fail(f"The count {count[0]} is backwards", count.start())
        return least, most

    def _literal(self, start: int) -> str:
        parts = []
        while not self._text.startswith('"', self._at):
            at, plain = self._at, self._take(_PLAIN)
            parts.append(plain[0] if plain else chr(self._character(start)))
            if not charset.single(parts[-1][0]):
                self._fail("A surrogate is no character. Write a character past U+FFFF with \\U", at)
        self._at += 1
        return "".join(parts)

    def _class(self, start: int) -> Chars:
        negated = self._text.startswith("^", self._at)
        self._at += negated
        ranges = []
        while not self._text.startswith("]", self._at):
            at = self._at
            low = high = self._character(start)
            if self._text.startswith("-", self._at) and not self._text.startswith("-]", self._at):
                self._at += 1
                high = self._character(start)
            if high < low:
                self._fail(f"The range {self._text[at : self._at]!r} is backwards", at)
            ranges.append((low, high))
        self._at += 1
        if not ranges:
            self._fail(
                "The class is empty. Write `\\]` for a bracket in one, or `.` for any character", start
            )
        chars = charset.from_ranges(ranges)
        return Chars(charset.complement(chars) if negated else chars)

    def _character(self, start: int) -> int:
        """The next one of the literal or the class that began at `start`."""
        if escape := self._take(_HEX):
            if (point := int(escape[0][2:], 16)) > LAST:
                self._fail(f"{escape[0]} is past the last character of Unicode", escape.start())
            return point
        pair = self._text[self._at : self._at + 2]
        if pair in ("", "\\"):
            self._fail(f"This `{self._text[start]}` is never closed", start)
        if pair[0] == "\\" and pair[1].isalnum() and pair[1] not in _ESCAPES:
            self._fail(
                f"`{pair}` is no escape of GBNF, which has \\t, \\r, \\n, \\xHH, \\uHHHH and \\UHHHHHHHH"
            )
        self._at += 2 if pair[0] == "\\" else 1
        return ord(_ESCAPES.get(pair[1], pair[1]) if pair[0] == "\\" else pair[0])

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found

    def _skip(self, space: re.Pattern[str]) -> str:
        """Gives the character after the space, which is empty at the end."""
        self._take(space)
        return self._text[self._at : self._at + 1]

    def _found(self) -> str:
        character = self._text[self._at : self._at + 1]
        return {"": "the end", "\n": "the line's end", "\r": "the line's end"}.get(character, repr(character))

    def _place(self, at: int) -> str:
        lines = re.split(r"\r\n?|\n", self._text[:at])
        return f"line {len(lines)}, column {len(lines[-1]) + 1}"

    def _fail(self, fault: str, at: int | None = None, *, hint: bool = False) -> NoReturn:
        advice = " A rule goes on past its line only inside parentheses or beside a `|`." * hint
        raise Error(f"{fault}, at {self._place(self._at if at is None else at)}.{advice}")
