"""DFAs in words: their sets of characters, a text that they accept, and why they reject another."""

import bisect
import functools
import re
import sys
from collections.abc import Sequence

from jfsm.automata.core import charset, specials
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA

_CONTEXT = 30  # the characters of a text that are quoted
_SEARCHED_STATES = 20_000  # so that `repr` stays quick


def as_class(chars: CharSet, max_ranges: int) -> str:
    """A class as `re` would write it. A … stands for the ranges past `max_ranges`."""
    if symbols := specials.among(chars):
        text = chars - specials.of(symbols)
        return " or ".join([*([as_class(text, max_ranges)] if text else []), *map(_spelled, symbols)])
    others = charset.complement(chars)
    if not others:
        return r"[\s\S]"
    if min(len(chars), len(others)) > max_ranges:
        for name in "dsw":
            if _category(name) in (chars, others):
                return "\\" + (name if _category(name) == chars else name.upper())
    negated = any(high == charset.LAST for _, high in chars)
    ranges = sorted(others if negated else chars)
    body = "".join(
        _in_class(low) + "-" * (high > low + 1) + _in_class(high) * (high > low)
        for low, high in ranges[:max_ranges]
    )
    return f"[{'^' * negated}{body}{'…' * (len(ranges) > max_ranges)}]"


def single_character(chars: CharSet) -> str | None:
    low, high = min(chars)
    return chr(low) if len(chars) == 1 and low == high <= charset.LAST else None


def _spelled(point: int) -> str:
    """A character, or a special token's name between marks that set it apart from text."""
    return chr(point) if point <= charset.LAST else f"‹{''.join(map(visible, specials.name_of(point)))}›"


def visible(character: str) -> str:
    return character if character.isprintable() else ascii(character)[1:-1]


def _in_class(point: int) -> str:
    return "\\" * (chr(point) in "\\]^-[") + visible(chr(point))


@functools.cache
def _category(name: str) -> CharSet:
    runs = re.finditer(rf"\{name}+", "".join(map(chr, range(sys.maxunicode + 1))))
    return charset.from_ranges((run.start(), run.end() - 1) for run in runs)


def shortest_text(dfa: DFA) -> str | None:
    """One of the shortest texts, or None if a short search finds none."""
    order = [0] if dfa.states else []
    came_from: dict[int, tuple[int, int]] = {0: (0, 0)}
    for state in order:
        if dfa.accepting[state]:
            backwards = []
            while state:
                state, label = came_from[state]
                backwards.append(_example_character(dfa.charsets[label]))
            return "".join(reversed(backwards))
        if len(order) > _SEARCHED_STATES:
            break
        for label, target in dfa.edges(state):
            if target not in came_from:
                came_from[target] = state, label
                order.append(target)
    return None


@functools.lru_cache(maxsize=256)
def _example_character(chars: CharSet) -> str:
    plain = (point for point in b"aA0 " for low, high in chars if low <= point <= high)
    return _spelled(next(plain, min(chars)[0]))


def explain(dfa: DFA, text: Sequence[int]) -> str:
    live = _live_states(dfa)
    if 0 not in live:
        return "Rejected: the automaton accepts no text at all."

    def moves(state: int) -> list[tuple[int, int]]:
        return [(label, target) for label, target in dfa.edges(state) if target in live]

    state = index = 0
    for point in text:
        targets = [target for label, target in moves(state) if bisect.bisect(dfa.bounds[label], point) % 2]
        if not targets:
            break
        state, index = targets[0], index + 1
    if index == len(text) and dfa.accepting[state]:
        return "Accepted."

    def next_characters(state: int) -> CharSet:
        ranges = frozenset(pair for label, _ in moves(state) for pair in dfa.charsets[label])
        return charset.from_ranges(ranges) | specials.of(specials.among(ranges))

    expected = ["the end of the text"] * bool(dfa.accepting[state])
    if chars := next_characters(state):
        literal = ""  # as far as there is no choice, so that a whole key or word is named
        while len(literal) < _CONTEXT and (character := single_character(next_characters(state))):
            literal, state = literal + character, moves(state)[0][1]
            if dfa.accepting[state]:
                break
        expected.insert(0, repr(literal) if literal else as_class(chars, max_ranges=40))
    before = "".join(map(_spelled, text[max(index - _CONTEXT, 0) : index]))
    place = f", after {'…' * (index > _CONTEXT)}{before!r}" if index else ""
    found = repr(_spelled(text[index])) if index < len(text) else "the end of the text"
    return f"Rejected at index {index}{place}: found {found}, expected {' or '.join(expected)}."


def _live_states(dfa: DFA) -> set[int]:
    """Those that can reach a match. In a DFA that has not been minimised, there may be others."""
    sources: list[list[int]] = [[] for _ in range(dfa.states)]
    for source, row in enumerate(dfa.rows()):
        for _, target in row:
            sources[target].append(source)
    order = dfa.accepting.nonzero()[0].tolist()
    live = set(order)
    for state in order:
        order += [source for source in dict.fromkeys(sources[state]) if source not in live]
        live.update(sources[state])
    return live
