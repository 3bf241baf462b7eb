"""The `pattern` keyword: ECMA-262 regular expressions, read by code point as with the `u` flag.

The lenient syntax of the standard's Annex B is taken too, unless other dialects give it another meaning.
So are inline flags, such as `(?i)`, which the standard has only in the form `(?i:...)`.
"""

import re
import string
from typing import NoReturn

from jfsm._errors import UnsupportedError
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.cache import cached
from jfsm.automata.core.charset import ANY, CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import (
    TEXT_END,
    TEXT_START,
    Chars,
    Concat,
    Either,
    Look,
    Node,
    Repeat,
    word_boundary,
)
from jfsm.automata.frontends.unicode_sets import PROPERTY, PROPERTY_WORK, in_any_case, with_property

_MAX_NESTING = 100

_LINE_ENDS = "\n\r\u2028\u2029"
_SPACES = "\t\v\f \xa0\u1680\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
_WORD = charset.of(string.ascii_letters + string.digits + "_")
_CLASSES = {"d": charset.of(string.digits), "w": _WORD, "s": charset.of(_SPACES + _LINE_ENDS)}
_CONTROLS = {"b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}  # \b only inside brackets
_DOT = Chars(charset.complement(charset.of(_LINE_ENDS)))
_ANYTHING = Repeat(Chars(ANY))
_ANCHORS = {"^": TEXT_START, "$": TEXT_END}
_LINE_ANCHORS = {"^": Look(_DOT, behind=True, negated=True), "$": Look(_DOT, negated=True)}
_KNOWN_FLAGS = frozenset("imsx")
_SHORT_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_ASSERTION = re.compile(r"[$^]|\\[bB]")
_QUANTIFIER = re.compile(r"(?:([*+?])|\{([0-9]+)(,([0-9]*))?\})\??")
_NO_LOWER_BOUND = re.compile(r"\{,[0-9]+\}")
_GROUP = re.compile(r"\((?:\?(?:(?P<look><?[=!])|:|P?<[\w$]+>)|(?!\?))")
_FLAGS = re.compile(r"\(\?(?=-?[A-Za-z])(?P<on>[A-Za-z]*)(?:-(?P<off>[A-Za-z]+))?(?P<end>[:)])")
_LAYOUT = re.compile(r"(?:[ \t-\r]|#[^\n]*)*")  # what the flag `x` skips
_ESCAPE = re.compile(
    r"""\\(?:
        u(?P<pair>[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})
      | (?P<hex>x[0-9a-fA-F]{2} | u[0-9a-fA-F]{4} | u\{0*(?:10|[0-9a-fA-F])?[0-9a-fA-F]{1,4}\})
      | (?P<octal>0[0-7]{0,2})
      | c(?P<control>[A-Za-z])
      | (?P<property>PROPERTY)
      | (?P<other>.)
    )""".replace("PROPERTY", PROPERTY),
    re.VERBOSE | re.DOTALL,
)


def search_language(pattern: str, budget: Budget) -> DFA:
    """The strings in which `pattern` is found."""
    return cached(_search_language, pattern, budget=budget)


def _search_language(pattern: str, budget: Budget) -> DFA:
    budget.spend(15 * len(pattern))
    tree = _EcmaParser(pattern, budget).whole()
    # Anchors at the very ends need no lookaround, and without one the construction is much quicker.
    before: Node = _ANYTHING
    after: Node = _ANYTHING
    if (rest := _without_anchor(tree, TEXT_START)) is not None:
        before, tree = "", rest
    if (rest := _without_anchor(tree, TEXT_END)) is not None:
        after, tree = "", rest
    return determinize(Concat((before, tree, after)), budget)


def _without_anchor(node: Node, anchor: Look) -> Node | None:
    """`node` without `anchor`, if every alternative begins with that `^` or ends with that `$`. Else None."""
    if node is anchor:
        return ""
    if isinstance(node, Either):
        options = [_without_anchor(option, anchor) for option in node.options]
        return None if None in options else Either(tuple(option for option in options if option is not None))
    if isinstance(node, Concat) and node.items:
        items, end = list(node.items), 0 if anchor.behind else -1
        if (rest := _without_anchor(items[end], anchor)) is not None:
            items[end] = rest
            return Concat(tuple(items))
    return None


class _EcmaParser:
    def __init__(self, pattern: str, budget: Budget) -> None:
        self._pattern = pattern
        self._budget = budget
        self._at = 0
        self._flags: set[str] = set()

    def whole(self) -> Node:
        tree = self._alternatives(depth=0)
        if self._at < len(self._pattern):
            self._refuse("an unmatched `)`", self._at)
        return tree

    def _refuse(self, construct: str, position: int) -> NoReturn:
        shown = self._pattern if len(self._pattern) <= 80 else self._pattern[:77] + "..."
        raise UnsupportedError(f"The pattern {shown!r} has {construct} at position {position}.")

    def _peek(self) -> str:
        return self._pattern[self._at : self._at + 1]

    def _skip(self, text: str) -> bool:
        found = self._pattern.startswith(text, self._at)
        self._at += found * len(text)
        return found

    def _take(self, punctuation: re.Pattern[str]) -> re.Match[str] | None:
        if found := punctuation.match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _skip_layout(self) -> None:
        if "x" in self._flags:
            self._take(_LAYOUT)

    def _cased(self, chars: CharSet) -> CharSet:
        if "i" not in self._flags:
            return chars
        self._budget.spend(min(sum(high - low + 1 for low, high in chars), 3000))
        return in_any_case(chars)

    def _alternatives(self, depth: int) -> Node:
        options: list[Node] = []
        while not options or self._skip("|"):
            terms = []
            while self._reach_term():
                terms.append(self._repeated(self._atom(depth)))
            options.append(terms[0] if len(terms) == 1 else Concat(tuple(terms)))
        return options[0] if len(options) == 1 else Either(tuple(options))

    def _reach_term(self) -> bool:
        """Whether a term follows. Flags such as `(?i)` before it hold to the end of their group."""
        self._skip_layout()
        while (found := _FLAGS.match(self._pattern, self._at)) and found["end"] == ")":
            self._set_flags(found)
            self._skip_layout()
        return self._peek() not in ("", "|", ")")

    def _set_flags(self, found: re.Match[str]) -> None:
        on, off = set(found["on"]), set(found["off"] or "")
        if unknown := (on | off) - _KNOWN_FLAGS:
            self._refuse(f"an inline flag `{min(unknown)}` other than i, m, s and x", found.start())
        self._flags, self._at = (self._flags | on) - off, found.end()

    def _repeated(self, item: Node) -> Node:
        """Parses a quantifier, if there is one.

        A lazy quantifier matches the same strings as a greedy one.
        """
        self._skip_layout()
        found = self._take(_QUANTIFIER)
        if not found:
            return item
        if found[1]:
            return Repeat(item, *_SHORT_QUANTIFIERS[found[1]])
        if len(found[0]) > 100:
            self._refuse("a count that is too long", found.start())
        least = int(found[2])
        most = int(found[4]) if found[4] else None if found[3] else least
        if most is not None and most < least:
            self._refuse(f"counts out of order, `{found[0]}`,", found.start())
        return Repeat(item, least, most)

    def _atom(self, depth: int) -> Node:
        start = self._at
        if found := self._take(_ASSERTION):
            if found[0] in _ANCHORS:
                return (_LINE_ANCHORS if "m" in self._flags else _ANCHORS)[found[0]]
            return word_boundary(self._cased(_WORD), negated=found[0] == r"\B")
        if found := self._take(_QUANTIFIER):
            self._refuse(f"a quantifier `{found[0]}` with nothing to repeat", start)
        if found := self._take(_NO_LOWER_BOUND):
            self._refuse(f"`{found[0]}`, which is text in ECMA-262 but a count in Python,", start)
        if self._peek() == "(":
            return self._group(depth + 1)
        if self._skip("."):
            return Chars(ANY) if "s" in self._flags else _DOT
        if self._skip("["):
            return Chars(self._brackets())
        member = self._member()
        return Chars(self._cased(charset.single(chr(member)) if isinstance(member, int) else member))

    def _group(self, depth: int) -> Node:
        start = self._at
        if depth > _MAX_NESTING:
            self._refuse(f"groups nested more than {_MAX_NESTING} deep", start)
        outer_flags, look = self._flags, None
        if found := self._take(_FLAGS):
            self._set_flags(found)
        elif found := self._take(_GROUP):
            look = found["look"]
        else:
            self._refuse(f"an unknown group `{self._pattern[start : start + 4]}`", start)
        item = self._alternatives(depth)
        self._flags = outer_flags
        if not self._skip(")"):
            self._refuse("an unclosed `(`", start)
        return Look(item, behind="<" in look, negated="!" in look) if look else item

    def _brackets(self) -> CharSet:
        start = self._at - 1
        negated = self._skip("^")
        ranges: list[tuple[int, int]] = []
        while not self._skip("]"):
            if not self._peek():
                self._refuse("an unclosed `[`", start)
            position, members = self._at, [self._member()]
            if self._pattern[self._at + 1 : self._at + 2] not in ("", "]") and self._skip("-"):
                low, high = members[0], self._member()
                if isinstance(low, int) and isinstance(high, int):
                    if high < low:
                        self._refuse("a range out of order", position)
                    ranges.append((low, high))
                    continue
                members += [ord("-"), high]  # next to a class, as in [\w-.], the dash is itself
            for member in members:
                self._budget.spend(0 if isinstance(member, int) else 5 * len(member))
                ranges += [(member, member)] if isinstance(member, int) else member
        chars = self._cased(charset.from_ranges(ranges))
        return charset.complement(chars) if negated else chars

    def _member(self) -> int | CharSet:
        """One code point, or a class such as `\\d`."""
        start = self._at
        if self._peek() != "\\":
            self._at += 1
            return ord(self._pattern[start])
        found = self._take(_ESCAPE)
        if not found:
            self._refuse("a backslash with nothing after it", start)
        if found["pair"]:
            return ord(bytes.fromhex(found["pair"].replace("\\u", "")).decode("utf-16-be"))
        if found["hex"]:
            return int(found["hex"].strip("xu{}"), 16)
        if found["octal"]:
            return int(found["octal"], 8)
        if found["control"]:
            return ord(found["control"]) % 32
        if found["property"]:
            self._budget.spend(PROPERTY_WORK)
            if (chars := with_property(found[0])) is None:
                self._refuse(f"an unknown property `{found[0]}`", start)
            return chars
        letter = found["other"]
        if letter in _CLASSES:
            return _CLASSES[letter]
        if letter in "DSW":
            return charset.complement(self._cased(_CLASSES[letter.lower()]))
        if letter in _CONTROLS:
            return _CONTROLS[letter]
        if letter in "123456789k":
            self._refuse(f"a back reference `{found[0]}`", start)
        if letter.isascii() and letter.isalpha():
            self._refuse(f"an escape `{found[0]}` that ECMA-262 does not define", start)
        return ord(letter)
