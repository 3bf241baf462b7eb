"""Turns Python's regular expressions into syntax trees. Only this module touches the insides of `re`."""

import functools
import re
from re import _compiler, _parser  # type: ignore[attr-defined]
from typing import Any

from jfsm._errors import Error, LimitError, UnsupportedError
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY, CharSet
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
from jfsm.automata.frontends.unicode_sets import (
    PROPERTY,
    PROPERTY_WORK,
    cased_characters,
    every_code_point,
    with_property,
)

# Plain integers: arithmetic on the enum is slow.
_ASCII, _DOTALL, _IGNORECASE, _MULTILINE = map(int, (re.ASCII, re.DOTALL, re.IGNORECASE, re.MULTILINE))
_KNOWN_FLAGS = int(re.ASCII | re.DOTALL | re.IGNORECASE | re.MULTILINE | re.UNICODE | re.VERBOSE)

_NOT_NEWLINE = Chars(charset.complement(charset.of("\n")))
_LINE_START = Look(_NOT_NEWLINE, behind=True, negated=True)
_LINE_END = Look(_NOT_NEWLINE, negated=True)
_END_OR_LAST_NEWLINE = Look(Concat((Repeat("\n", 0, 1), TEXT_END)))
_ESCAPE = re.compile(rf"\\(?:({PROPERTY})|.)", re.DOTALL)

# By the parser's name for it: what a construct is called, and how it is written.
_UNSUPPORTED = {
    "GROUPREF": ("back reference", r"\\(?![0-7]{3})[1-9][0-9]?|\(\?P=\w+\)"),
    "GROUPREF_EXISTS": ("conditional group", r"\(\?\(\w+\)"),
    "ATOMIC_GROUP": ("atomic group", r"\(\?>"),
    "POSSESSIVE_REPEAT": ("possessive quantifier", r"(?:[*+?]|\{[0-9,]+\})\+"),
}


def parse(pattern: str, flags: int, budget: Budget) -> Node:
    """A tree for the strings that `re.fullmatch(pattern, string, flags)` accepts."""
    parsed = _parsed(pattern, flags, budget)
    # At the two ends of a full match, anchors always hold. Without them most patterns have no lookaround.
    items = list(parsed)
    if items and items[0][0] is _parser.AT and items[0][1].name.startswith("AT_BEGINNING"):
        del items[0]
    if items and items[-1][0] is _parser.AT and items[-1][1].name.startswith("AT_END"):
        del items[-1]
    return _PatternTranslator(pattern, parsed.state.flags, budget).sequence(items, parsed.state.flags)


def parse_for_search(pattern: str, flags: int, budget: Budget) -> Node:
    """A tree for `re.search`, with its anchors. A final `$` means the very end, and allows no newline."""
    parsed = _parsed(pattern, flags, budget)
    items, flags = list(parsed), parsed.state.flags
    if items[-1:] == [(_parser.AT, _parser.AT_END)] and not flags & _MULTILINE:
        items[-1] = (_parser.AT, _parser.AT_END_STRING)
    return _PatternTranslator(pattern, flags, budget).sequence(items, flags)


def parse_for_match(pattern: str, budget: Budget) -> Node:
    """A tree for `re.match`, in which every anchor means just what it does to `re`."""
    parsed = _parsed(pattern, 0, budget)
    return _PatternTranslator(pattern, parsed.state.flags, budget).sequence(parsed, parsed.state.flags)


def without_properties(pattern: str, flags: int, budget: Budget) -> str:
    r"""Replaces each `\p{...}`, which `re` lacks, with its ranges.

    Raises `re.error` for an invalid pattern.
    """
    # Classes of the same length stand in for them, so that errors give positions in the pattern as written.
    plain = _ESCAPE.sub(lambda found: rf"\w{'_' * (len(found[0]) - 4)}\w" if found[1] else found[0], pattern)
    if plain == pattern:
        return pattern
    _parser.parse(plain, flags)

    def spelled_out(found: re.Match[str]) -> str:
        if not found[1]:
            return found[0]
        budget.spend(PROPERTY_WORK + 15 * found.start())
        if (chars := with_property(found[0])) is None:
            raise re.error(f"unknown property {found[0]}", pattern, found.start())
        ranges = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in sorted(chars)) or r"\ud800"
        return ranges if _ends_in_brackets(plain[: found.start()], flags) else f"[{ranges}]"

    return _ESCAPE.sub(spelled_out, pattern)


def _ends_in_brackets(start: str, flags: int) -> bool:
    """Whether `start` ends inside `[...]`. It asks the parser, since a comment may hold a bracket."""
    try:
        _parser.parse(start, flags)
    except re.error as error:
        return error.msg == "unterminated character set"
    return False


def _parsed(pattern: str, flags: int, budget: Budget) -> Any:
    if flags & re.LOCALE:
        raise UnsupportedError("The flag re.LOCALE is not supported: jfsm matches text, not bytes.")
    if flags & ~_KNOWN_FLAGS:
        raise UnsupportedError(f"The flag {re.RegexFlag(flags & ~_KNOWN_FLAGS)!r} is not supported.")
    budget.spend(15 * len(pattern))
    try:
        return _parser.parse(without_properties(pattern, flags, budget), flags)
    except LimitError:
        raise
    except (re.error, OverflowError, ValueError) as error:
        raise Error(f"The pattern {_quote(pattern)} is not valid: {error}.") from None


def _quote(pattern: str) -> str:
    return repr(pattern if len(pattern) <= 80 else pattern[:77] + "...")


class _PatternTranslator:
    def __init__(self, pattern: str, flags: int, budget: Budget) -> None:
        self._pattern = pattern
        self._verbose = bool(flags & re.VERBOSE)
        self._budget = budget
        self._characters: dict[tuple[Any, Any, int], Chars] = {}

    def sequence(self, items: Any, flags: int) -> Node:
        nodes = []
        for kind, argument in items:
            nodes.append(self._item(kind, argument, flags))
        return nodes[0] if len(nodes) == 1 else Concat(tuple(nodes))

    def _item(self, kind: Any, argument: Any, flags: int) -> Node:
        match kind.name:
            case "LITERAL" | "NOT_LITERAL" | "IN":
                key = (kind, tuple(argument) if kind is _parser.IN else argument, flags)
                if key not in self._characters:
                    self._characters[key] = Chars(_characters_of(*key, self._budget))
                return self._characters[key]
            case "ANY":
                return Chars(ANY) if flags & _DOTALL else _NOT_NEWLINE
            case "BRANCH":
                return Either(tuple([self.sequence(option, flags) for option in argument[1]]))
            case "SUBPATTERN":
                _, added, removed, items = argument
                return self.sequence(items, _compiler._combine_flags(flags, added, removed))
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = argument
                most = None if most == _parser.MAXREPEAT else most
                return Repeat(self.sequence(items, flags), least, most, lazy=kind is _parser.MIN_REPEAT)
            case "ASSERT" | "ASSERT_NOT":
                direction, items = argument
                item = self.sequence(items, flags)
                if direction < 0 and len(set(items.getwidth())) > 1:
                    raise Error(
                        f"The pattern {_quote(self._pattern)} is not valid: a lookbehind needs a fixed width."
                    )
                return Look(item, behind=direction < 0, negated=kind is _parser.ASSERT_NOT)
            case "AT":
                return _anchor(argument.name, flags & (_ASCII | _MULTILINE))
            case "FAILURE":
                return Either(())
        raise UnsupportedError(
            f"The {self._describe(kind.name)} in the pattern {_quote(self._pattern)} is not supported."
        )

    def _describe(self, kind: str) -> str:
        if kind not in _UNSUPPORTED:
            return f"construct {kind}"
        name, syntax = _UNSUPPORTED[kind]
        # The parser keeps no positions, so look for the construct outside escapes, sets and comments.
        skipped = r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?#[^)]*\)" + (r"|#[^\n]*" if self._verbose else "")
        for found in re.finditer(f"({syntax})|{skipped}", self._pattern, re.DOTALL):
            if found[1]:
                return f"{name} `{found[1]}` at position {found.start()}"
        return name


@functools.cache
def _anchor(name: str, flags: int) -> Node:
    if name in ("AT_BOUNDARY", "AT_NON_BOUNDARY"):
        word = _category(_parser.CATEGORY_WORD, flags & _ASCII)
        node = word_boundary(word, negated=name == "AT_NON_BOUNDARY")
        if name == "AT_NON_BOUNDARY" and not re.fullmatch(r"\B", ""):  # before Python 3.14
            return Concat((node, Look(Concat((TEXT_START, TEXT_END)), negated=True)))
        return node
    return {
        "AT_BEGINNING": _LINE_START if flags & _MULTILINE else TEXT_START,
        "AT_BEGINNING_STRING": TEXT_START,
        "AT_END": _LINE_END if flags & _MULTILINE else _END_OR_LAST_NEWLINE,
        "AT_END_STRING": TEXT_END,
    }[name]


def _characters_of(kind: Any, argument: Any, flags: int, budget: Budget) -> CharSet:
    """The characters that an item of one character matches."""
    members = argument if kind is _parser.IN else [(_parser.LITERAL, argument)]
    negated = kind is _parser.NOT_LITERAL
    ranges: list[tuple[int, int]] = []
    for member, value in members:
        if member is _parser.NEGATE:
            negated = True
        elif member is _parser.CATEGORY:
            ranges += _category(value, flags & _ASCII)
        else:
            ranges.append(value if member is _parser.RANGE else (value, value))
    budget.spend(20 + 10 * len(ranges))
    chars = charset.from_ranges(ranges)
    if negated:
        chars = charset.complement(chars)
    if not flags & _IGNORECASE:
        return chars

    # Case folding in `re` has special cases that change between versions, so `re` itself is run on every
    # cased character.
    cased_text, cased = cased_characters()
    if kind is not _parser.IN and chr(argument) not in cased_text:
        return chars
    spans = [value for member, value in members if member is _parser.RANGE]
    compile_work = sum(min(high - low, 0xFFFF) for low, high in spans)
    budget.spend(3 * len(cased_text) + 20 * len(ranges) + 2 * compile_work)
    runs = _runs_of((kind, argument), flags).findall(cased_text)
    return charset.from_ranges(charset.difference(chars, cased) | charset.of("".join(runs)))


def _runs_of(item: tuple[Any, Any], flags: int) -> re.Pattern[str]:
    """Compiles `item+`."""
    state = _parser.State()
    state.flags = flags
    repeat = (_parser.MAX_REPEAT, (1, _parser.MAXREPEAT, _parser.SubPattern(state, [item])))
    return _compiler.compile(_parser.SubPattern(state, [repeat]), flags)


@functools.cache
def _category(category: Any, ascii_flag: int) -> CharSet:
    """The characters of `\\d`, `\\w`, `\\s` or one of their opposites."""
    pattern = _runs_of((_parser.IN, [(_parser.CATEGORY, category)]), ascii_flag or int(re.UNICODE))
    text = every_code_point()[:128] + "\x80" if ascii_flag else every_code_point()
    # The last character scanned stands for all that come after it.
    return charset.from_ranges(
        (run.start(), charset.LAST if run.end() == len(text) else run.end() - 1)
        for run in pattern.finditer(text)
    )
