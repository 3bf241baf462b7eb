"""Encodes rules and terminals as extra characters, and analyses which rules use which.

With this encoding, a rule's body is a regular language, and the algorithms for DFAs apply to it. The extra
characters lie between the last code point and the first special token.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping

from jfsm.automata.core import specials
from jfsm.automata.core.charset import LAST, CharSet
from jfsm.automata.core.dfa import DFA

_FIRST = LAST + 3

Uses = Mapping[int, Iterable[int]]  # the call graph: for each rule, the symbols in its body


def label(symbol: int) -> CharSet:
    return specials.of([_FIRST + 2 * symbol])  # Adjacent numbers would merge into one range.


def split(chars: CharSet) -> tuple[CharSet, list[int]]:
    """Splits an edge's label into its characters and special tokens, and its rules and terminals."""
    points = sorted(low for low, _ in chars if LAST < low < specials.FIRST)
    return chars - specials.of(points), [(point - _FIRST) // 2 for point in points]


def shifted(dfa: DFA, by: int) -> DFA:
    """The same DFA with `by` added to the number of every rule and terminal."""
    parts = map(split, dfa.charsets)
    charsets = [chars.union(*(label(symbol + by) for symbol in own)) for chars, own in parts]
    return dataclasses.replace(dfa, charsets=tuple(charsets))


def components(uses: Uses) -> list[list[int]]:
    """The strongly connected components of the call graph. Each comes after the components that it uses."""
    found: list[list[int]] = []
    # Tarjan's algorithm without recursion. `waiting` is its stack, and `lowest` holds the low-links.
    waiting: list[int] = []
    lowest: dict[int | None, float] = {None: 0}
    path: list[tuple[int | None, int, Iterator[int]]] = [(None, -1, iter(uses))]
    while path:
        rule, index, rest = path[-1]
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
            if lowest[rule] == index:
                found.append(sorted(waiting[index:]))
                lowest.update(dict.fromkeys(waiting[index:], math.inf))
                del waiting[index:]
            elif path:
                lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[rule])
    return found


def is_recursive(group: list[int], uses: Uses) -> bool:
    return len(group) > 1 or group[0] in uses[group[0]]


def reached(starts: Iterable[int], uses: Uses) -> set[int]:
    """The symbols in `starts`, and all the symbols that they use, directly or not."""
    return set(breadth_first(starts, uses))


def breadth_first(starts: Iterable[int], uses: Uses) -> Iterator[int]:
    """Yields the symbols of `reached` one at a time, for a caller that may stop early."""
    waiting, seen = [starts], set[int]()
    for symbols in waiting:
        for symbol in symbols:
            if symbol not in seen:
                seen.add(symbol)
                waiting.append(uses.get(symbol, ()))
                yield symbol


def users(ends: Iterable[int], uses: Uses) -> set[int]:
    """The symbols in `ends`, and all the rules that use them, directly or not."""
    return reached(ends, reversed_uses(uses))


def reversed_uses(uses: Uses) -> dict[int, list[int]]:
    """For each symbol, the rules whose bodies contain it."""
    used_by: dict[int, list[int]] = {}
    for rule, symbols in uses.items():
        for symbol in symbols:
            used_by.setdefault(symbol, []).append(rule)
    return used_by
