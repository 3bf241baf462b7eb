"""Explains why a text is rejected, for any recogniser that reads a character at a time."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from jfsm.automata.core import charset, specials
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.display.describe import as_class, single_character, spelled

_CONTEXT = 30  # the characters of a text that are quoted


class Recogniser(Protocol):
    """Reads a text one symbol at a time.

    A state may be any object, and None means that the text is rejected.
    """

    def start(self) -> Any: ...

    def after(self, state: Any, point: int) -> Any: ...

    def accepts(self, state: Any) -> bool: ...

    def allowed(self, state: Any) -> Iterable[CharSet]:
        """The symbols that may come next, in sets that may overlap."""


def longest_prefix(recogniser: Recogniser, text: Sequence[int]) -> tuple[Any, int]:
    """The state after the longest prefix of the text that is not rejected, and that prefix's length."""
    state = recogniser.start()
    for index, point in enumerate(text):
        if state is None or (following := recogniser.after(state, point)) is None:
            return state, index
        state = following
    return state, len(text)


def is_match(recogniser: Recogniser, text: Sequence[int]) -> bool:
    state, length = longest_prefix(recogniser, text)
    return state is not None and length == len(text) and recogniser.accepts(state)


def explain(recogniser: Recogniser, text: Sequence[int]) -> str:
    state, index = longest_prefix(recogniser, text)
    if state is None:
        return "Rejected: the automaton accepts no text at all."
    if index == len(text) and recogniser.accepts(state):
        return "Accepted."

    def next_characters(state: Any) -> CharSet:
        ranges = frozenset(pair for chars in recogniser.allowed(state) for pair in chars)
        return charset.from_ranges(ranges) | specials.of(specials.among(ranges))

    expected = ["the end of the text"] * recogniser.accepts(state)
    if chars := next_characters(state):
        literal = ""  # as far as there is no choice, so that a whole key or word is named
        while len(literal) < _CONTEXT and (character := single_character(next_characters(state))):
            literal, state = literal + character, recogniser.after(state, ord(character))
            if recogniser.accepts(state):
                break
        expected.insert(0, repr(literal) if literal else as_class(chars, max_ranges=40))
    before = "".join(map(spelled, text[max(index - _CONTEXT, 0) : index]))
    place = f", after {'…' * (index > _CONTEXT)}{before!r}" if index else ""
    found = repr(spelled(text[index])) if index < len(text) else "the end of the text"
    return f"Rejected at index {index}{place}: found {found}, expected {' or '.join(expected)}."


class LiveStates:
    """A DFA as a `Recogniser`. One that has not been minimised may have states that reach no match."""

    def __init__(self, dfa: DFA) -> None:
        sources: list[list[int]] = [[] for _ in range(dfa.states)]
        for source, row in enumerate(dfa.rows()):
            for _, target in row:
                sources[target].append(source)
        order = dfa.accepting.nonzero()[0].tolist()
        self._dfa, self._live = dfa, set(order)
        for state in order:
            order += [source for source in dict.fromkeys(sources[state]) if source not in self._live]
            self._live.update(sources[state])

    def start(self) -> int | None:
        return 0 if 0 in self._live else None

    def after(self, state: int, point: int) -> int | None:
        return target if (target := self._dfa.after(state, [point])) in self._live else None

    def accepts(self, state: int) -> bool:
        return bool(self._dfa.accepting[state])

    def allowed(self, state: int) -> Iterable[CharSet]:
        return (self._dfa.charsets[label] for label, target in self._dfa.edges(state) if target in self._live)
