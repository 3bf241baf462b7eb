"""DFAs in words: their sets of characters, and a text that they accept."""

import functools
import re
import sys

from jfsm.automata.core import charset, specials
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA

_SEARCHED_STATES = 20_000  # so that `repr` stays quick


def as_class(chars: CharSet, max_ranges: int) -> str:
    """A class as `re` would write it. A … stands for the ranges past `max_ranges`."""
    if symbols := specials.among(chars):
        text = chars - specials.of(symbols)
        return " or ".join([*([as_class(text, max_ranges)] if text else []), *map(spelled, symbols)])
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
    low, high = min(chars, default=(0, 1))
    return chr(low) if len(chars) == 1 and low == high <= charset.LAST else None


def spelled(point: int) -> str:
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
    return spelled(next(plain, min(chars)[0]))
