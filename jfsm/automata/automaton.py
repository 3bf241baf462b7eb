"""`Automaton`, and the public ways to make one."""

import dataclasses
import enum
import functools
import numbers
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

from interegular import FSM

from jfsm import _limits
from jfsm._errors import Error, LimitError, UnsatisfiableError, UnsupportedError
from jfsm.automata.algorithms import algebra, utf8
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.algorithms.minimize import minimized
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget, showing_progress
from jfsm.automata.core.byte_dfa import ByteDFA
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Concat, Node, Repeat
from jfsm.automata.display import describe, drawing, explaining
from jfsm.automata.frontends import interegular_fsm, python_pattern, strings

_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_SHOWN_STATES = 300  # A larger automaton is not minimised just to be displayed.


class NotRegular:
    """The base class of `Grammar`. An `Automaton` lets an operand of this type carry out `|` and `+`."""

    def __get_pydantic_core_schema__(self, *_: object) -> NoReturn:
        raise UnsupportedError("A string field takes an Automaton, and this is a Grammar.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Automaton:
    """A constraint that a finite automaton can check, as made by `regex`, `choice` or `json_schema`.

    An automaton stands for the set of texts that it accepts. Texts are valid UTF-8, so they never contain a
    surrogate. These operators combine automata:

    - `a | b`, `a & b`, `a - b` and `a ^ b` are the union, intersection, difference and symmetric difference.
    - `a + b` accepts a text of `a` followed by a text of `b`.
    - `~a` accepts every text that `a` rejects.

    The right operand may also be an `interegular.FSM`. To use one on the left, convert it with
    `from_interegular` first. A plain string is refused as an operand, since it could be meant as a pattern or
    as a literal. The result may accept no text at all, as `a - a` does, and compiling it then raises
    `UnsatisfiableError`.

    Two automata are equal when they accept the same texts, and they can be dictionary keys.

    In a notebook, an automaton of up to about 30 states and 64 arrows is shown as a diagram, unless that is
    too wide for the page. Double circles are accepting states, blue labels are sets of characters, and bold
    labels are literal text, with `␣` for a space. A larger automaton shows its `repr`, which gives its number
    of states and one of its shortest texts.

    Example:
        >>> name = jfsm.regex("[a-z]+") - jfsm.choice(["if", "else"])
        >>> name.accepts("elsewhere"), name.accepts("else")
        (True, False)
        >>> jfsm.regex("a") + jfsm.regex("a*") == jfsm.regex("a+")
        True
    """

    _built: DFA
    _is_minimal: bool = True  # Minimising can cost more than compiling, so it is done only on demand.
    _pattern: tuple[str, int] | None = None  # The pattern and flags, if `regex` made this automaton.

    def __post_init__(self) -> None:
        if not isinstance(self._built, DFA):
            raise Error("Make an Automaton with `jfsm.regex`, `jfsm.choice` or `jfsm.from_interegular`.")

    def accepts(self, text: "Text") -> bool:
        """Returns whether the whole of `text` matches.

        `text` is a string or bytes. Bytes that are not valid UTF-8 never match. To test a text that contains
        special tokens, pass a list of strings and results of `special`.

        Example:
            >>> digits = jfsm.regex("[0-9]+")
            >>> digits.accepts("42"), digits.accepts("42nd")
            (True, False)
        """
        return self._built.accepts(self._symbols("accepts", text))

    def explain(self, text: "Text") -> str:
        """Returns a sentence that says where `text` stops matching, and what was expected there.

        It takes the same forms of `text` as `accepts`, and returns "Accepted." for a match.

        Example:
            >>> print(jfsm.regex("[0-9]+ kg").explain("12 lb"))
            Rejected at index 3, after '12 ': found 'l', expected 'kg'.
        """
        return explaining.explain(explaining.LiveStates(self._built), self._symbols("explain", text))

    def repeat(
        self, min: int = 0, max: int | None = None, sep: "str | AutomatonLike | None" = None
    ) -> "Automaton":
        """Returns a constraint that repeats this one from `min` to `max` times.

        `max=None` sets no upper bound. `sep` goes between the repeats, and is a literal string or a
        constraint.

        Example:
            >>> digits = jfsm.regex("[0-9]").repeat(1, 3, sep=", ")
            >>> digits.accepts("1, 2"), digits.accepts("1, 2, 3, 4")
            (True, False)
        """
        counts, between = read_counts(min, max), None
        if sep is not None:
            between = text_dfa("`sep`", sep) if isinstance(sep, str) else to_automaton(sep)._dfa
        return Automaton(determinize(repeated(self._dfa, *counts, between), Budget()))

    def optional(self) -> "Automaton":
        """Returns a constraint that accepts the same texts, and also the empty text.

        Example:
            >>> jfsm.literal("-").optional() == jfsm.regex("-?")
            True
        """
        return self.repeat(0, 1)

    @property
    def fingerprint(self) -> str:
        r"""A hexadecimal digest of the set of accepted texts, which is the same in every process.

        Character classes and case folding follow the Unicode version of the running Python. A pattern such as
        `\w` can therefore have another fingerprint under another version of Python.

        Example:
            >>> jfsm.regex("yes|no").fingerprint == jfsm.choice(["no", "yes"]).fingerprint
            True
        """
        return self._dfa.fingerprint

    @functools.cached_property
    def _dfa(self) -> DFA:
        return self._built if self._is_minimal else minimized(self._built, Budget())

    def _symbols(self, method: str, text: "Text") -> list[int]:
        return read_text(method, text)

    def _for_tokens(self, is_token: Callable[[str], bool]) -> "Automaton":
        """Returns the automaton to compile for a vocabulary. `is_token` says which names are its tokens."""
        return self

    def __or__(self, other: "AutomatonLike") -> "Automaton":
        if isinstance(other, NotRegular):
            return NotImplemented
        return Automaton(algebra.union(self._dfa, to_automaton(other)._dfa, Budget()))

    def __and__(self, other: "AutomatonLike") -> "Automaton":
        return Automaton(algebra.intersection(self._dfa, to_automaton(other)._dfa, Budget()))

    def __sub__(self, other: "AutomatonLike") -> "Automaton":
        return Automaton(algebra.difference(self._dfa, to_automaton(other)._dfa, Budget()))

    def __xor__(self, other: "AutomatonLike") -> "Automaton":
        return Automaton(algebra.symmetric_difference(self._dfa, to_automaton(other)._dfa, Budget()))

    def __add__(self, other: "AutomatonLike") -> "Automaton":
        if isinstance(other, NotRegular):
            return NotImplemented
        return Automaton(determinize(Concat((self._dfa, to_automaton(other)._dfa)), Budget()))

    def __invert__(self) -> "Automaton":
        return Automaton(algebra.complement(self._dfa, Budget()))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Automaton):
            return NotImplemented
        return self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return int(self.fingerprint[:15], 16)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        """Lets `Annotated[str, automaton]` be the type of a field."""
        from pydantic_core import core_schema

        if source is not str:
            raise UnsupportedError(f"An automaton constrains only a field of type str, not {source!r}.")
        return core_schema.no_info_after_validator_function(self._checked, handler(source))

    def _checked(self, text: str) -> str:
        if not self.accepts(text):
            raise Error(self.explain(text))
        return text

    def __repr__(self) -> str:
        is_minimal = self._is_minimal or self._built.states <= _MAX_SHOWN_STATES
        dfa = self._dfa if is_minimal else self._built
        if not dfa.states:
            return "Automaton(no text)"
        size = f"{'' if is_minimal else 'up to '}{dfa.states:,} state{'s' * (dfa.states > 1)}"
        example = describe.shortest_text(dfa)
        if example is None:
            return f"Automaton({size})"
        return f"Automaton({size}, such as {example[:60]!r}{'…' * (len(example) > 60)})"

    def _repr_svg_(self) -> str | None:
        return drawing.as_svg(self._dfa) if self._built.states <= _MAX_SHOWN_STATES else None


AutomatonLike: TypeAlias = Automaton | FSM
Text: TypeAlias = str | bytes | Sequence[str | bytes | Automaton]


def read_text(method: str, text: Text) -> list[int]:
    parts = text if isinstance(text, list | tuple) else [text]
    return [symbol for part in parts for symbol in _read_part(method, part)]


def _read_part(method: str, part: object) -> Iterable[int]:
    if isinstance(part, bytes | bytearray):
        part = part.decode("utf-8", "surrogateescape")
    if isinstance(part, str):
        return map(ord, part)
    if isinstance(part, Automaton) and (dfa := part._dfa).specials:
        is_one_edge = dfa.offsets.tolist() == [0, 1, 1] and not dfa.accepting[0]
        if is_one_edge and len(dfa.charsets[0]) == 1:
            return dfa.specials
    raise Error(
        f"`{method}` takes str or bytes, or a list of those and `special`s, not {type(part).__name__}."
    )


def read_counts(least: int, most: int | None) -> tuple[int, int | None]:
    if not _is_count(least) or not (most is None or (_is_count(most) and least <= most)):
        raise Error(f"`repeat` needs integers with 0 <= min <= max, or max=None, not {least!r} and {most!r}.")
    return int(least), None if most is None else int(most)


def repeated(item: Node, least: int, most: int | None, between: Node | None) -> Node:
    if between is None:
        return Repeat(item, least, most)
    later = Repeat(Concat((between, item)), least and least - 1, most and most - 1)
    return Repeat(Concat((item, later)), int(least > 0), int(most != 0))


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 0


def text_dfa(what: str, text: object) -> DFA:
    """Returns the DFA that accepts only `text`. `what` names the argument in an error message."""
    return strings.from_strings([checked_text(what, text)], Budget())


def checked_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise Error(f"{what} must be a str, not {type(text).__name__}.")
    if _SURROGATE.search(text):
        raise Error(f"{what} holds a surrogate, which UTF-8 cannot spell.")
    return text


def regex(pattern: str | re.Pattern[str], flags: int = 0) -> Automaton:
    r"""Returns a constraint that accepts exactly the texts that `re.fullmatch(pattern, text, flags)` does.

    Args:
        pattern: A regular expression in Python's syntax, as a string or a compiled `re.Pattern`.
        flags: Any of `re.ASCII`, `re.DOTALL`, `re.IGNORECASE`, `re.MULTILINE` and `re.VERBOSE`. A compiled
            pattern brings its own flags.

    Raises:
        UnsupportedError: The pattern has a back reference (`\1`, `(?P=name)`), a conditional group
            (`(?(1)a|b)`), an atomic group (`(?>a)`) or a possessive quantifier (`a*+`). The message names the
            construct and its position. Bytes patterns and `re.LOCALE` are refused too.
        LimitError: The automaton is too large, or the pattern nests deeper than Python's recursion limit.
            `\w{1,300}`, `.{0,5000}` and an alternation of 5,000 words all fit the default limits.
        Error: The pattern is not valid, as `[b-a]` is not.

    Example:
        >>> jfsm.regex("[0-9]{3}-[0-9]{4}")
        Automaton(9 states, such as '000-0000')

    Syntax:
        All the rest of the syntax of `re` is supported, with these points to note.

        - `\d`, `\w`, `\s` and case folding follow Unicode, as they do in `re`. So `\d` allows `٣` unless you
          pass `re.ASCII`.
        - jfsm adds Unicode properties, as the `regex` package defines them: `\p{Lu}`, `\P{L}`,
          `[\p{Script=Greek}0-9]`.
        - Flags may also be inline or scoped, as in `(?i:a)`.
        - A lazy quantifier such as `*?` allows the same texts as the greedy one.
        - Lookaheads and lookbehinds may be nested. As in `re`, a lookbehind must have a fixed width.
        - Lookbehinds and the anchors `^`, `$`, `\A`, `\Z`, `\b` and `\B` see only the constrained text, never
          the prompt.
        - `Generation.parse` returns the values of named groups, such as `(?P<year>[0-9]+)`.
    """
    if not isinstance(flags, int) or flags < 0:
        raise Error(f"flags must be flags of `re`, such as re.IGNORECASE, not {flags!r}.")
    if isinstance(pattern, re.Pattern):
        if flags:
            raise Error("A compiled pattern has its own flags. Give them to `re.compile`.")
        flags, pattern = pattern.flags, pattern.pattern
    if isinstance(pattern, bytes):
        raise UnsupportedError(
            "A bytes pattern is not supported: jfsm matches text. Give the pattern as str."
        )
    if not isinstance(pattern, str):
        raise Error(f"`regex` takes a str or an re.Pattern, not {type(pattern).__name__}.")
    return _cached_regex(pattern, int(flags) & ~int(re.DEBUG), _limits.current())


@functools.lru_cache(maxsize=256)
def _cached_regex(pattern: str, flags: int, limits: _limits.Limits) -> Automaton:
    """`limits` is part of the cache's key, so a pattern that is too large is refused even if cached."""
    budget = Budget()
    try:
        with showing_progress("building a pattern"):
            dfa = determinize(python_pattern.parse(pattern, flags, budget), budget)
        return Automaton(dfa, _pattern=(pattern, flags))
    except RecursionError:
        raise LimitError(
            f"The pattern is nested too deeply for Python's recursion limit of {sys.getrecursionlimit():,}. "
            "Flatten it, or raise the limit with `sys.setrecursionlimit`."
        ) from None


def choice(options: Iterable[str | enum.Enum] | type[enum.Enum]) -> Automaton:
    """Returns a constraint that accepts exactly the given strings, taken literally.

    Args:
        options: The strings. Their order and any duplicates make no difference. An `Enum` class, or a list of
            its members, stands for the members' values, which must be strings. `Generation.parse` turns the
            generated texts back into members if you pass it the class.

    Example:
        >>> version = jfsm.choice(["1.0", "2.0"])
        >>> version.accepts("1.0"), version.accepts("1x0")
        (True, False)
    """
    if isinstance(options, str | bytes) or not isinstance(options, Iterable):
        raise Error(f"`choice` takes a list of strings, such as ['yes', 'no'], not {type(options).__name__}.")
    texts = [_read_option(index, option) for index, option in enumerate(options)]
    if not texts:
        raise UnsatisfiableError("`choice` needs at least one option.")
    return Automaton(strings.from_strings(texts, Budget()))


def _read_option(index: int, option: object) -> str:
    if isinstance(option, enum.Enum):
        if not isinstance(option.value, str):
            raise Error(
                f"`choice` writes an Enum by value, and that of {option!r} is not str. "
                "Give it the members' names, or give the Enum to `jfsm.json_schema`."
            )
        option = option.value
    if not isinstance(option, str):
        raise Error(f"Option {index} of `choice` must be str, not {type(option).__name__}.")
    if _SURROGATE.search(option):
        raise Error(f"Option {index} of `choice` holds a surrogate, which UTF-8 cannot spell.")
    return option


# FSMs are immutable but cannot be hashed, so this cache is keyed by `id`. An entry goes when its FSM does.
_converted: dict[int, Automaton] = {}


def from_interegular(fsm: FSM) -> Automaton:
    """Converts an `interegular.FSM` to a constraint that accepts exactly the same texts.

    `generate` and `compile` also take an FSM directly. An FSM that was pickled or deep-copied converts as the
    original does. If you have the text of the pattern, prefer `regex`, because interegular reads some
    patterns, such as `[]a]`, differently from `re`.

    Example:
        >>> import interegular
        >>> fsm = interegular.parse_pattern("(ab)+").to_fsm()
        >>> jfsm.from_interegular(fsm).accepts("abab")
        True
    """
    if not isinstance(fsm, FSM):
        raise Error(
            f"`from_interegular` takes an interegular.FSM, not {type(fsm).__name__}. "
            "Call `.to_fsm()` on a parsed pattern, or give the pattern's text to `jfsm.regex`."
        )
    if id(fsm) not in _converted:
        _converted[id(fsm)] = Automaton(interegular_fsm.from_fsm(fsm, Budget()))
        weakref.finalize(fsm, _converted.pop, id(fsm), None)
    return _converted[id(fsm)]


def to_automaton(constraint: object) -> Automaton:
    """Returns an `Automaton` or an `interegular.FSM` as an `Automaton`, and refuses anything else."""
    if isinstance(constraint, Automaton):
        return constraint
    if isinstance(constraint, FSM):
        return from_interegular(constraint)
    if isinstance(constraint, NotRegular):
        raise UnsupportedError(
            "This takes an Automaton. A Grammar has only `|`, `+`, `repeat` and `optional`. A schema that "
            "nests without end gives an Automaton with `max_depth=` and `max_free_depth=`."
        )
    raise Error(
        f"A constraint is an Automaton, a Grammar or an interegular.FSM, not {type(constraint).__name__}. "
        "Use `jfsm.regex(pattern)` for a pattern, `jfsm.literal(text)` or `jfsm.choice([text, ...])` for "
        "literal texts, or `jfsm.json_schema(schema)` for a schema or a type."
    )


# The rest is for jfsm's other packages. These are functions so that users do not see them as methods.


def from_dfa(dfa: DFA) -> Automaton:
    """Wraps a DFA, which need not be minimal, in an `Automaton`."""
    return Automaton(dfa, _is_minimal=False)


def to_pattern(automaton: Automaton) -> re.Pattern[str] | None:
    """Returns the pattern that was given to `regex`, compiled by `re`, or None for any other automaton."""
    if automaton._pattern is None:
        return None
    pattern, flags = automaton._pattern
    return re.compile(python_pattern.without_properties(pattern, flags, Budget()), flags)


def to_dfa(automaton: Automaton) -> DFA:
    """Returns the minimal DFA over code points."""
    return automaton._dfa


def as_built(automaton: Automaton) -> DFA:
    """Returns the DFA without minimising it, so it may have dead ends and equivalent states."""
    return automaton._built


def for_tokens(automaton: Automaton, is_token: Callable[[str], bool]) -> Automaton:
    """Returns the automaton to compile for a vocabulary. Only a tool format's tags depend on that."""
    return automaton._for_tokens(is_token)


def special_names(automaton: Automaton) -> list[str]:
    return list(map(specials.name_of, automaton._built.specials))


def to_byte_dfa(automaton: Automaton) -> ByteDFA:
    """Returns a DFA over the UTF-8 bytes of the texts. It can be large, so it is not cached."""
    return utf8.to_bytes(automaton._built, Budget())


def cache_key(automaton: Automaton) -> str:
    """Returns a digest that is quicker to compute than `fingerprint`.

    Automata with the same key are equal, but equal automata may have different keys.
    """
    return automaton._built.fingerprint
