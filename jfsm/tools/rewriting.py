"""Rewrites the DFA of compact JSON objects as that of the same arguments in another notation.

So every keyword of a schema holds in every format. The walk pairs each JSON state with its place in the
grammar, and each step writes its own spelling of what it reads.
"""

import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jfsm._errors import UnsupportedError
from jfsm.automata.algorithms.determinize import determinize, determinize_nfa
from jfsm.automata.algorithms.nfa import ACCEPT, NFA
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.tools.formats import Arguments
from jfsm.tools.tags import Marks
from jfsm.tools.values import closer_of, quotes_of, words_of

_CONTROLS = "".join(map(chr, range(32)))
_JSON_ESCAPES = {character: json.dumps(character)[2:-1] for character in '"\\' + _CONTROLS}
_PYTHON_ESCAPES = {"'": r"\'", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_SIGNS_AND_DIGITS, _IN_NUMBERS = charset.of("-0123456789"), charset.of("-+.0123456789eE")
_FREE_KEY = 0x3B1  # A key that may hold this letter as well as a reserved one is not a declared key.

Place = tuple[Any, ...]  # a method that gives its moves, a JSON state or None if there is none, and more
Moves = Iterator[tuple[str | CharSet, Place]]  # what is written, and where that leads


class _OpenString(NamedTuple):
    closers: str  # of the lists and objects that are open around it, within its argument
    is_key: bool


def rewritten(objects: DFA, form: Arguments, spaced: bool, marks: Marks, budget: Budget) -> DFA:
    walk, nfa = _Walk(objects, form, spaced), NFA(budget, determinize)
    places: list[Place] = [(walk.start, 0)]
    states = {places[0]: nfa.state()}
    for place in places:
        source = states[place]
        for written, target in place[0](*place[1:]):
            if target[1] is None or written == frozenset():
                continue
            if target not in states:
                states[target] = nfa.state(epsilons=[ACCEPT] * (target[0] == walk.end))
                places.append(target)
            if isinstance(written, str):
                nfa.epsilons[source].append(nfa.add(marks.node(written), states[target]))
            else:
                nfa.moves[source].append((written, states[target]))
    return determinize_nfa(nfa, states[places[0]])


class _Walk:
    def __init__(self, objects: DFA, form: Arguments, spaced: bool) -> None:
        self._rows, self._form, self._space = objects.rows(), form, " " * spaced
        self._after: Callable[[int | None, str], int | None] = functools.cache(objects.after)
        self._closer = closer_of(form)[1]
        # As with `f()`, what ends a call without arguments must not begin a key.
        empty = form.none[len(form.first_key) :][:1] * form.none.startswith(form.first_key)
        self._not_in_keys = charset.of(form.key_end[0] + empty + _CONTROLS)

    def start(self, state: int) -> Moves:
        yield self._form.none, (self.end, self._after(state, "{}"))
        yield self._form.first_key, (self._key, self._after(state, "{"), "")

    def end(self, state: int) -> Moves:
        yield from ()

    def _key(self, state: int, closers: str) -> Moves:
        if closers and self._form.nested != "bare":
            yield from self._strings(state, _OpenString(closers, is_key=True))
        else:
            yield "", (self._bare_key, self._after(state, '"'), closers)

    def _bare_key(self, state: int, closers: str) -> Moves:
        reserved = _NOT_IN_NESTED_KEYS if closers else self._not_in_keys
        edges = self._characters(state)
        is_free = any(low <= _FREE_KEY <= high for chars, _ in edges for low, high in chars)
        for chars, target in edges:
            if (rest := _without(chars, reserved)) != chars and not is_free:
                character = chr(min(_without(chars, rest))[0])
                raise UnsupportedError(f"A key holds {character!r}, which this format cannot write there.")
            yield rest, (self._bare_key, target, closers)
        yield from self._close_string(state, _OpenString(closers, is_key=True), "")

    def _value(self, state: int, closers: str) -> Moves:
        yield from self._strings(state, _OpenString(closers, is_key=False))
        for spelled, word in words_of(self._form, bool(closers)).items():
            yield spelled, (self._after_value, self._after(state, word), closers)
        for chars, target in self._rows[state]:
            yield _among(chars, _SIGNS_AND_DIGITS), (self._number, target, closers)
        for opener, closer, entry in ("[", "]", self._value), ("{", "}", self._key):
            yield opener + closer, (self._after_value, self._after(state, opener + closer), closers)
            yield opener, (entry, self._after(state, opener), closers + closer)

    def _number(self, state: int, closers: str) -> Moves:
        for chars, target in self._rows[state]:
            yield _among(chars, _IN_NUMBERS), (self._number, target, closers)
        yield "", (self._after_value, state, closers)

    def _after_value(self, state: int, closers: str) -> Moves:
        if closers:
            entry = self._key if closers[-1] == "}" else self._value
            yield "," + self._space, (entry, self._after(state, ","), closers)
            yield closers[-1], (self._after_value, self._after(state, closers[-1]), closers[:-1])
        else:
            yield self._form.next_key, (self._key, self._after(state, ","), closers)
            yield self._form.end, (self.end, self._after(state, "}"))

    def _strings(self, state: int, string: _OpenString) -> Moves:
        for quote, escapes in quotes_of(self._form, bool(string.closers)):
            inside = self._raw if not escapes else self._json if quote == '"' else self._python
            yield quote, (inside, self._after(state, '"'), string, "")

    def _json(self, state: int, string: _OpenString, last: str) -> Moves:
        """Copies. `last` is a backslash after one that begins an escape."""
        for chars, target in self._rows[state]:
            yield chars if last else _without(chars, _QUOTE_AND_BACKSLASH), (self._json, target, string, "")
        if not last:
            yield "\\", (self._json, self._after(state, "\\"), string, "\\")
            yield from self._close_string(state, string, '"')

    def _python(self, state: int, string: _OpenString, last: str) -> Moves:
        for chars, target in self._characters(state):
            yield _without(chars, _NOT_IN_PYTHON), (self._python, target, string, "")
            for character, escape in _PYTHON_ESCAPES.items():
                if _among(chars, charset.single(character)):
                    yield escape, (self._python, target, string, "")
        yield from self._close_string(state, string, "'")

    def _raw(self, state: int, string: _OpenString, last: str) -> Moves:
        """`last` is as much of the closer as the string ends in. It may never be all of it."""
        for chars, target in self._characters(state):
            for part, seen in _searching(self._closer, last):
                yield _among(chars, part), (self._raw, target, string, seen)
        yield from self._close_string(state, string, self._form.quote)

    def _close_string(self, state: int, string: _OpenString, quote: str) -> Moves:
        if string.is_key:
            colon = ":" + self._space if string.closers else self._form.key_end
            yield quote + colon, (self._value, self._after(state, '":'), string.closers)
        else:
            yield quote, (self._after_value, self._after(state, '"'), string.closers)

    def _characters(self, state: int) -> list[tuple[CharSet, int]]:
        """The edges inside a string, with escapes read as what they stand for."""
        escaped: dict[int, str] = {}
        if (inside := self._after(state, "\\")) is not None:
            for character, letters in _JSON_ESCAPES.items():
                if (target := self._after(inside, letters)) is not None:
                    escaped[target] = escaped.get(target, "") + character
        plain = [(_without(chars, _QUOTE_AND_BACKSLASH), target) for chars, target in self._rows[state]]
        return plain + [(charset.of(characters), target) for target, characters in escaped.items()]


_QUOTE_AND_BACKSLASH = charset.of('"\\')
_NOT_IN_NESTED_KEYS = charset.of(":}" + _CONTROLS)
_NOT_IN_PYTHON = charset.of("'\\" + _CONTROLS)
_without = functools.lru_cache(maxsize=4096)(charset.difference)


def _among(chars: CharSet, wanted: CharSet) -> CharSet:
    return _without(chars, _without(chars, wanted))


@functools.lru_cache(maxsize=256)
def _searching(closer: str, seen: str) -> list[tuple[CharSet, str]]:
    """Sets of characters, each with the longest start of `closer` that a text ends in after it."""
    parts = [(charset.complement(charset.of(closer)), "")]
    for character in dict.fromkeys(closer):
        text = seen + character
        longest = next(text[at:] for at in range(len(text) + 1) if closer.startswith(text[at:]))
        parts += [(charset.single(character), longest)] * (longest != closer)
    return parts
