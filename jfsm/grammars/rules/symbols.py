"""Rules and terminals as symbols beside the characters, so that the algorithms for DFAs serve for rules.

Their numbers lie between the last code point and the first special token.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping

from jfsm.automata.core import specials
from jfsm.automata.core.charset import LAST, CharSet
from jfsm.automata.core.dfa import DFA

_FIRST = LAST + 3

Uses = Mapping[int, Iterable[int]]  # for each rule, the symbols in it


def label(symbol: int) -> CharSet:
    return specials.of([_FIRST + 2 * symbol])  # Neighbours would merge into one range.


def split(chars: CharSet) -> tuple[CharSet, list[int]]:
    """A label's characters and special tokens, and its symbols."""
    points = sorted(low for low, _ in chars if LAST < low < specials.FIRST)
    return chars - specials.of(points), [(point - _FIRST) // 2 for point in points]


def shifted(dfa: DFA, by: int) -> DFA:
    """With every symbol's number raised."""
    parts = map(split, dfa.charsets)
    charsets = [chars.union(*(label(symbol + by) for symbol in own)) for chars, own in parts]
    return dataclasses.replace(dfa, charsets=tuple(charsets))


def groups(uses: Uses) -> list[list[int]]:
    """The rules, with those that recurse into each other together. A group comes after those that it uses."""
    found: list[list[int]] = []
    # Tarjan's algorithm. A rule waits until its group is complete, with the lowest place that it reaches.
    waiting: list[int] = []
    lowest: dict[int | None, float] = {None: 0}
    path: list[tuple[int | None, int, Iterator[int]]] = [(None, -1, iter(uses))]
    while path:
        rule, place, rest = path[-1]
        for used in rest:
            if used in lowest:
                lowest[rule] = min(lowest[rule], lowest[used])
            elif used in uses:
                lowest[used] = len(waiting)
                path.append((used, len(waiting), iter(uses[used])))
                waiting.append(used)
                break
        else:
            path.pop()
            if lowest[rule] == place:
                found.append(sorted(waiting[place:]))
                lowest.update(dict.fromkeys(waiting[place:], math.inf))
                del waiting[place:]
            elif path:
                lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[rule])
    return found


def is_recursive(group: list[int], uses: Uses) -> bool:
    return len(group) > 1 or group[0] in uses[group[0]]


def reached(starts: Iterable[int], uses: Uses) -> set[int]:
    """The starts, and all that they use in turn."""
    return set(breadth_first(starts, uses))


def breadth_first(starts: Iterable[int], uses: Uses) -> Iterator[int]:
    """As `reached`, for a caller that may stop early."""
    waiting, seen = [starts], set[int]()
    for symbols in waiting:
        for symbol in symbols:
            if symbol not in seen:
                seen.add(symbol)
                waiting.append(uses.get(symbol, ()))
                yield symbol


def users(ends: Iterable[int], uses: Uses) -> set[int]:
    """The ends, and all that use them in turn."""
    return reached(ends, reversed_uses(uses))


def reversed_uses(uses: Uses) -> dict[int, list[int]]:
    """For each symbol, the rules that it is in."""
    used_by: dict[int, list[int]] = {}
    for rule, symbols in uses.items():
        for symbol in symbols:
            used_by.setdefault(symbol, []).append(rule)
    return used_by
