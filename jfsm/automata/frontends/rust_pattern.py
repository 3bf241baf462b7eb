"""Turns patterns in the syntax of Rust's `regex` crate, as llguidance has them, into syntax trees."""

import re
from typing import NoReturn

from jfsm._errors import Error, UnsupportedError
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.tree import EMPTY_TEXT, TEXT_END, TEXT_START, Chars, Concat, Either, Node, Repeat
from jfsm.automata.frontends.unicode_sets import PROPERTY_WORK, in_any_case, with_property

_ASCII_CLASSES = {
    "alnum": "09AZaz",  # the two ends of each range
    "alpha": "AZaz",
    "ascii": "\0\x7f",
    "blank": "\t\t  ",
    "cntrl": "\0\x1f\x7f\x7f",
    "digit": "09",
    "graph": "!~",
    "lower": "az",
    "print": " ~",
    "punct": "!/:@[`{~",
    "space": "\t\r  ",
    "upper": "AZ",
    "word": "09AZ__az",
    "xdigit": "09AFaf",
}
ASCII_CLASS = re.compile(rf"\[:(\^?)({'|'.join(_ASCII_CLASSES)}):\]")

# By letter: the ASCII class, and the Unicode property.
_SHORTHANDS = {"d": ("digit", "Nd"), "s": ("space", "White_Space"), "w": ("word", "Word")}
_ESCAPES = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_SPACE = re.compile(r"(?:\s|#[^\n]*)*+")
_COUNT = re.compile(r"\{\s*([0-9]{1,10})\s*(?:(,)\s*([0-9]{1,10})?\s*)?\}")
_GROUP = re.compile(r"\((?:\?P?<[^\W\d][\w.\[\]]*>|\?([imsuxRU]*)(?:-([imsuxRU]+))?([:)])|(?!\?))")
_HEX = re.compile(r"\\(?:[xuU]\{([0-9a-fA-F]+)\}|x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_PROPERTY = re.compile(r"\\([pP])(?:\{([\w .-]+)(?:(!=|[=:])([\w .-]+))?\}|([A-Za-z]))")
_SET_OPERATOR = re.compile("&&|--|~~")
_UNSUPPORTED = {
    "lookaround": re.compile(r"\(\?<?[=!]"),
    "word boundary": re.compile(r"\\[bB<>]"),
    "back reference": re.compile(r"\\[1-9]"),
}


def parse(pattern: str, flags: str, budget: Budget) -> Node:
    """A tree for the texts that match as a whole. `flags` are letters, as in `(?is)`."""
    budget.spend(15 * len(pattern))
    return _RustParser(pattern, flags, budget).whole()


class _RustParser:
    def __init__(self, pattern: str, flags: str, budget: Budget) -> None:
        self._pattern, self._at, self._flags, self._budget = pattern, 0, {"u", *flags}, budget

    def whole(self) -> Node:
        tree = self._alternatives()
        if self._peek():
            self._fail("`)` closes no group")
        return self._without_anchors(tree, True, True)

    def _alternatives(self) -> Node:
        options: list[list[Node]] = [[]]
        while (character := self._peek()) not in ("", ")"):
            items = options[-1]
            if self._eat("|"):
                options.append([])
            elif character in "*+?{":
                if not items:
                    self._fail(f"`{character}` has nothing before it to repeat")
                items[-1] = Repeat(items[-1], *self._counts(character))
                self._eat("?")  # A lazy repeat matches the same whole texts.
            elif (item := self._item(character)) is not None:
                items.append(item)
        sequences = tuple(Concat(tuple(items)) for items in options)
        return sequences[0] if len(sequences) == 1 else Either(sequences)

    def _counts(self, character: str) -> tuple[int, int | None]:
        if character in _REPEATS:
            self._at += 1
            return _REPEATS[character]
        if not (count := self._take(_COUNT)):
            self._fail("expected a count such as {2}, {2,} or {2,5}. Write `\\{` for a brace")
        least, most = int(count[1]), int(count[3]) if count[3] else None if count[2] else int(count[1])
        if most is not None and most < least:
            self._fail(f"the count {count[0]} is backwards")
        return least, most

    def _item(self, character: str) -> Node | None:
        """Parses one item.

        Returns None for inline flags such as `(?i)`, which last until their group ends.
        """
        for name, syntax in _UNSUPPORTED.items():
            if found := self._take(syntax):
                self._refuse(f"{name} `{found[0]}`")
        if character == "(":
            return self._group()
        if character in "^$" and "m" in self._flags:
            self._refuse(f"anchor `{character}` under the flag `m`")
        if self._eat("^") or self._eat(r"\A"):
            return TEXT_START
        if self._eat("$") or self._eat(r"\z"):
            return TEXT_END
        if self._eat("."):
            line_ends = "" if "s" in self._flags else "\r\n" if "R" in self._flags else "\n"
            chars = charset.complement(charset.of(line_ends))
        else:
            member = self._class() if character == "[" else self._member()
            chars = (
                self._folded(charset.from_ranges([(member, member)])) if isinstance(member, int) else member
            )
        if "u" not in self._flags and any(high > 0x7F for _, high in chars):
            self._refuse("match of bytes past ASCII under `(?-u)`")
        return Chars(chars)

    def _group(self) -> Node | None:
        if not (opener := self._take(_GROUP)):
            self._fail("`(?` begins no known kind of group")
        outer = self._flags
        self._flags = (outer | set(opener[1] or "")) - set(opener[2] or "")
        if opener[3] == ")":
            return None
        inside = self._alternatives()
        if not self._eat(")"):
            self._fail("a `(` is never closed")
        self._flags = outer
        return inside

    def _class(self) -> CharSet:
        self._at += 1
        negated = self._eat("^")
        chars = self._union(is_first=True)
        while operator := self._take(_SET_OPERATOR):
            other = self._union(is_first=False)
            only_left, only_right = charset.difference(chars, other), charset.difference(other, chars)
            chars = {
                "--": only_left,
                "&&": charset.difference(chars, only_left),
                "~~": charset.from_ranges(only_left | only_right),
            }[operator[0]]
        self._at += 1
        return charset.complement(chars) if negated else chars

    def _union(self, is_first: bool) -> CharSet:
        """The members of a class up to its end, or to an operator. A leading `]` or `-` is a member."""
        ranges: list[tuple[int, int]] = []
        while is_first and self._eat("-"):
            ranges += charset.single("-")
        if is_first and not ranges and self._eat("]"):
            ranges += charset.single("]")
        while (character := self._peek()) != "]" and not _SET_OPERATOR.match(self._pattern, self._at):
            if named := self._take(ASCII_CLASS):
                ranges += self._signed(_ascii_class(named[2]), bool(named[1]))
            elif character == "[":
                ranges += self._class()
            else:
                ranges += self._range()
        self._budget.spend(10 * len(ranges))
        return self._folded(charset.from_ranges(ranges))

    def _range(self) -> CharSet:
        low = self._member()
        if self._peek() != "-" or self._pattern.startswith(("-]", "--"), self._at):
            return frozenset({(low, low)}) if isinstance(low, int) else low
        self._at += 1
        high = self._member()
        if not isinstance(low, int) or not isinstance(high, int) or high < low:
            self._fail("a range must go from one character up to another. Write `\\-` for a dash")
        return frozenset({(low, high)})

    def _member(self) -> int | CharSet:
        """A character or an escape."""
        if not (character := self._peek()):
            self._fail("a `[` is never closed")
        if escape := self._take(_HEX):
            point = int("".join(escape.groups("")), 16)
            if not charset.from_ranges([(point, point)]):
                self._fail(f"{escape[0]} is no character")
            return point
        if escape := self._take(_PROPERTY):
            name = (escape[2] or escape[5]) + (f"={escape[4]}" if escape[4] else "")
            return self._signed(self._property(name), (escape[1] == "P") != (escape[3] == "!="))
        self._at += 1
        if character != "\\":
            return ord(character)
        letter = self._pattern[self._at : self._at + 1]
        self._at += 1
        if letter.lower() in _SHORTHANDS:
            narrow, wide = _SHORTHANDS[letter.lower()]
            chars = self._property(wide) if "u" in self._flags else _ascii_class(narrow)
            return charset.complement(chars) if letter.isupper() else chars
        if letter not in _ESCAPES and (letter in "<>" or letter.isalnum() or not letter.isascii()):
            self._fail(f"`\\{letter}` is no escape of Rust's patterns")
        return ord(_ESCAPES.get(letter, letter))

    def _property(self, name: str) -> CharSet:
        self._budget.spend(PROPERTY_WORK // 10)
        if (chars := with_property(rf"\p{{{name}}}")) is None:
            self._refuse(f"property `{name}`")
        return chars

    def _signed(self, chars: CharSet, negated: bool) -> CharSet:
        """Folds case before it negates, so that `(?i)[[:^lower:]]` matches no letter."""
        return charset.complement(self._folded(chars)) if negated else self._folded(chars)

    def _folded(self, chars: CharSet) -> CharSet:
        if "i" not in self._flags:
            return chars
        added = in_any_case(chars)
        return charset.from_ranges(chars | {r for r in added if "u" in self._flags or r[1] <= 0x7F})

    def _without_anchors(self, node: Node, is_first: bool, is_last: bool) -> Node:
        """Removes `^` and `$`.

        They always hold at a pattern's ends, and llguidance allows them only there.
        """
        if node is TEXT_START or node is TEXT_END:
            if not (is_first if node is TEXT_START else is_last):
                self._refuse(f"anchor `{'^' if node is TEXT_START else '$'}` away from the ends")
            return EMPTY_TEXT
        match node:
            case Concat(items):
                return Concat(
                    tuple(
                        self._without_anchors(item, is_first and not n, is_last and n == len(items) - 1)
                        for n, item in enumerate(items)
                    )
                )
            case Either(options):
                return Either(tuple(self._without_anchors(each, is_first, is_last) for each in options))
            case Repeat(item, least, most):
                return Repeat(self._without_anchors(item, False, False), least, most)
        return node

    def _peek(self) -> str:
        if "x" in self._flags:
            self._take(_SPACE)
        return self._pattern[self._at : self._at + 1]

    def _eat(self, text: str) -> bool:
        found = bool(self._peek()) and self._pattern.startswith(text, self._at)
        self._at += found * len(text)
        return found

    def _take(self, syntax: re.Pattern[str]) -> re.Match[str] | None:
        found = syntax.match(self._pattern, self._at)
        self._at = found.end() if found else self._at
        return found

    def _fail(self, fault: str) -> NoReturn:
        raise Error(f"The pattern /{self._pattern:.80}/ is not valid at position {self._at}: {fault}.")

    def _refuse(self, construct: str) -> NoReturn:
        raise UnsupportedError(f"The {construct} in the pattern /{self._pattern:.80}/ is not supported.")


def _ascii_class(name: str) -> CharSet:
    ends = list(map(ord, _ASCII_CLASSES[name]))
    return charset.from_ranges(zip(ends[::2], ends[1::2], strict=True))
