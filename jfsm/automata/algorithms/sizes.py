"""Measures the longest text of a DFA, and counts its texts. The DFA must have no dead states."""

import math
from collections.abc import Sequence

from jfsm.automata.core.dfa import DFA

# For each state and edge: how many symbols it has, and its target.
Edges = Sequence[Sequence[tuple[int, int]]]


def edges_of(dfa: DFA) -> Edges:
    widths = {chars: sum(high - low + 1 for low, high in chars) for chars in dfa.charsets}
    return [[(widths[chars], target) for chars, target in row] for row in dfa.rows()]


def longest_texts(edges: Edges) -> list[float]:
    """For each state, the length of the longest text that can follow. It may be infinite."""
    longest = [math.inf] * len(edges)
    for state in _without_loops(edges):
        longest[state] = max((longest[target] + 1 for _, target in edges[state]), default=0)
    return longest


def count_texts(edges: Edges, accepting: Sequence[bool], most: int) -> list[int]:
    """For each state, how many texts can follow, or `most` if there are more."""
    counts = [most] * len(edges)
    for state in _without_loops(edges):
        counts[state] = min(most, accepting[state] + sum(width * counts[to] for width, to in edges[state]))
    return counts


def _without_loops(edges: Edges) -> list[int]:
    """The states from which no cycle can be reached, in an order that puts each after its targets."""
    sources: list[list[int]] = [[] for _ in edges]
    for source, row in enumerate(edges):
        for _, target in row:
            sources[target].append(source)
    waiting = list(map(len, edges))
    order = [state for state, count in enumerate(waiting) if not count]
    for state in order:
        for source in sources[state]:
            waiting[source] -= 1
            if not waiting[source]:
                order.append(source)
    return order
