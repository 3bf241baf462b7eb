"""Rules and terminals as symbols beside the characters, so that the algorithms for DFAs serve for rules.

Their numbers lie between the last code point and the first special token.
"""

import dataclasses
import graphlib
from collections.abc import Iterable, Mapping

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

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
    index = {rule: number for number, rule in enumerate(uses)}
    pairs = [(index[rule], index[used]) for rule in uses for used in uses[rule] if used in index]
    graph = sparse.csr_array((np.ones(len(pairs)), np.array(pairs, int).reshape(-1, 2).T), (len(index),) * 2)
    group = csgraph.connected_components(graph, connection="strong")[1].tolist()
    members: dict[int, list[int]] = {}
    for rule, own in zip(uses, group, strict=True):
        members.setdefault(own, []).append(rule)
    order = graphlib.TopologicalSorter[int](dict.fromkeys(members, ()))
    for user, used in pairs:
        if group[user] != group[used]:
            order.add(group[user], group[used])
    return [members[own] for own in order.static_order()]


def is_recursive(group: list[int], uses: Uses) -> bool:
    return len(group) > 1 or group[0] in uses[group[0]]


def reached(starts: Iterable[int], uses: Uses) -> set[int]:
    """The starts, and all that they use in turn."""
    order = list(starts)
    seen = set(order)
    for symbol in order:
        for used in uses.get(symbol, ()):
            if used not in seen:
                seen.add(used)
                order.append(used)
    return seen


def users(ends: Iterable[int], uses: Uses) -> set[int]:
    """The ends, and all that use them in turn."""
    used_by: dict[int, list[int]] = {}
    for rule, symbols in uses.items():
        for symbol in symbols:
            used_by.setdefault(symbol, []).append(rule)
    return reached(ends, used_by)
