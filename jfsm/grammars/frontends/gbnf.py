"""Reads GBNF, the grammar syntax of llama.cpp, and what XGrammar's EBNF adds to it."""

import re
from typing import Any

from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY, LAST
from jfsm.automata.core.specials import TokenSet
from jfsm.automata.core.tree import Chars, Concat, Either, Node, Repeat
from jfsm.grammars.frontends import xgrammar_macros
from jfsm.grammars.frontends.languages import shortest_matches
from jfsm.grammars.frontends.parsing import TextParser, located, place
from jfsm.grammars.frontends.token_sets import TokenRules, id_members
from jfsm.grammars.rules.syntax import REPEATS, Symbol, Syntax, symbols_in

_NAME = re.compile(r"[A-Za-z0-9_-]+")
_DOTTED_NAME = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]*+")
_SPACE = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_OPTION = re.compile(r'(\w+) *(?:= *(?:"[^"\r\n]*"|[\w.+-]+))?')
_OPTIONS = rf"\[ *{_OPTION.pattern}(?: *, *{_OPTION.pattern})* *\]"
_HEAD = re.compile(rf"(?P<name>{_DOTTED_NAME.pattern})(?P<options>{_OPTIONS})?[ \t]*::=")
_NAMED_ARGUMENT = re.compile(r"(\w+)\s*=")
_CONSTANT = re.compile(r"(?:[0-9]{1,10}|true|false)(?![\w.-])")
_COUNT = re.compile(r"\{\s*([0-9]{1,18})\s*(?:(,)\s*(?:([0-9]{1,18})|-1)?\s*)?\}")  # XGrammar prints -1
_HEX = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8}))")
_TOKEN = re.compile(r"(!?)(<\[([^>\r\n]*)\]>|<[^>\r\n]*>)")
_PLAIN = re.compile(r'[^"\\\ud800-\udfff]+')
_ESCAPES = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))


def read(text: str, budget: Budget) -> tuple[Syntax, list[str]]:
    """Parses a grammar, and returns it with any warnings for the user."""
    parser = _GbnfParser(text, budget)
    parser.grammar()
    return parser.syntax, parser.notices


class _GbnfParser(TextParser):
    _space = _SPACE

    def __init__(self, text: str, budget: Budget) -> None:
        super().__init__(text)
        self.syntax, self.notices = Syntax(), list[str]()
        self._budget, self._tokens = budget, TokenRules(self.syntax)
        self._first_use: dict[int, int] = {}
        heads = (_HEAD.match(line.lstrip()) for line in text.splitlines())
        self._defined = {head["name"] for head in heads if head}

    def grammar(self) -> None:
        rules = self.syntax.rules
        while self._skip(_SPACE):
            if not (head := self._take(_HEAD)):
                if not (name := self._take(_NAME)):
                    self._fail(f"Expected a rule's name, not {self._found()}")
                self._skip(_SPACE)
                self._fail(f"Expected `::=` after `{name[0]}`, not {self._found()}")
            number = self.syntax.symbol(head["name"]).number
            if number in rules:
                again = place(self._text, head.start())
                self.notices.append(f"`{head['name']}` is defined again at {again}. Only that counts.")
            rules[number] = self._with_options(self._alternatives(), head)
            if self._eat("(="):  # It tells XGrammar what follows the rule, to save time, and changes no text.
                self._alternatives()
                self._expect(")")
            if self._skip(_SPACE) and not _HEAD.match(self._text, self._at):
                self._fail(f"Did not expect {self._found()}")
        for number, at in self._first_use.items():
            if number not in rules:
                self._fail(f"The rule `{self.syntax.names[number]}` is used but not defined", at)
        self._tokens.finish(self._budget)

    def _with_options(self, body: Node, head: re.Match[str]) -> Node:
        for option in _OPTION.findall(head["options"] or ""):
            if option == "lazy":
                if any(True for _ in symbols_in(body)):
                    self._refuse(f"A rule or a token in the lazy rule `{head['name']}`", head.start())
                body = shortest_matches(body, self._budget)
            elif "capture" not in option:  # A capture changes no text.
                self._refuse(f"The option `{option}` of `{head['name']}`", head.start())
        return body

    def _alternatives(self) -> Node:
        options = [self._sequence()]
        while self._eat("|"):
            options.append(self._sequence())
        return options[0] if len(options) == 1 else Either(tuple(options))

    def _sequence(self) -> Node:
        items: list[Node] = []
        while True:
            character, start = self._skip(_SPACE), self._at
            if character in REPEATS or character == "{":
                if not items:
                    self._fail(f"`{character}` has nothing before it to repeat")
                items[-1] = self._repeated(items[-1], *self._counts(character))
            elif (item := self._item(character, start)) is not None:
                items.append(item)
            else:
                return items[0] if len(items) == 1 else Concat(tuple(items))

    def _repeated(self, item: Node, least: int, most: int | None) -> Node:
        """Repeats an item. `!</think>*` counts no tokens, so it allows any text and other special tokens."""
        tokens = self._tokens.sets.get(item) if isinstance(item, Symbol) else None
        if tokens and tokens.negated and tokens.reserved and least <= 1 and most is None:
            item = self._tokens.symbol(tokens._replace(special_only=True))
        return Repeat(item, least, most)

    def _item(self, character: str, start: int) -> Node | None:
        if _HEAD.match(self._text, start) or self._text.startswith("(=", start):
            return None
        if name := self._name():
            is_macro = name in xgrammar_macros.MACROS and name not in self._defined and self._eat("(")
            return self._macro(name, start) if is_macro else self._use(name, start)
        if token := self._take(_TOKEN):
            with located(self._text, start):
                members = (token[2],) if token[3] is None else id_members(token[3])
            return self._tokens.symbol(TokenSet(members, negated=bool(token[1]), reserved=True))
        if not character or character not in '"[(.':
            return None
        self._at += 1
        if character == "(":
            inside = self._alternatives()
            if not self._eat(")"):
                self._fail(f"Expected `)` for the `(` of {place(self._text, start)}, not {self._found()}")
            return inside
        if character == ".":
            return Chars(ANY)
        return self._literal(start) if character == '"' else self._class(start)

    def _name(self) -> str | None:
        """XGrammar's names may hold dots. If `a.b` is no rule, it is `a`, any character and `b`."""
        dotted = _DOTTED_NAME.match(self._text, self._at)
        found = self._take(_DOTTED_NAME if dotted and dotted[0] in self._defined else _NAME)
        return found[0] if found else None

    def _use(self, name: str, at: int) -> Symbol:
        symbol = self.syntax.symbol(name)
        self._first_use.setdefault(symbol.number, at)
        return symbol

    def _macro(self, name: str, start: int) -> Node:
        named: dict[str, Any] = {}
        given = self._arguments(named)
        with located(self._text, start):
            return xgrammar_macros.expanded(name, given, named, self._tokens, self._budget)

    def _arguments(self, named: dict[str, Any] | None) -> list[Any]:
        """Parses up to the closing parenthesis. Returns the positional arguments, and fills in `named`."""
        given: list[Any] = []
        while not self._eat(")"):
            if named is not None and (name := self._take(_NAMED_ARGUMENT)):
                named[name[1]] = self._argument()
            else:
                given.append(self._argument())
            if self._skip(_SPACE) != ")":
                self._expect(",")
        return given

    def _argument(self) -> Any:
        if self._eat("("):
            return self._arguments(None)
        start = self._at
        if self._eat('"'):
            return self._literal(start)
        if constant := self._take(_CONSTANT):
            return int(constant[0]) if constant[0].isdigit() else constant[0] == "true"
        return self._use(self._name() or self._fail(f"Expected an argument, not {self._found()}"), start)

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
        if not ranges and not negated:
            self._fail(
                "The class is empty. Write `\\]` for a bracket in one, or `.` for any character", start
            )
        chars = charset.from_ranges(ranges)
        return Chars(charset.complement(chars) if negated else chars)

    def _character(self, start: int) -> int:
        """Parses the next character of the literal or the class that began at `start`."""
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
