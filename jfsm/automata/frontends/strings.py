"""The minimal DFA of a finite set of strings, built in one pass over them in sorted order."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from jfsm._progress import track
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA, EMPTY, canonical_dfa


def from_strings(strings: Iterable[str], budget: Budget) -> DFA:
    """The strings must hold no surrogates. The time is linear, so only the number of states is limited."""
    ordered = sorted(set(strings))
    if not ordered:
        return EMPTY
    # A state is (accepts, character, target, character, target, ...). Once the sorted strings have moved past
    # a state's prefix, the state cannot change, and it is merged with any equal state.
    finished: dict[tuple[Any, ...], int] = {}
    path: list[list[Any]] = [[False]]  # the unfinished states along the latest string

    def finish_past(depth: int, latest: str) -> None:
        for character in reversed(latest[depth:]):
            state = finished.setdefault(tuple(path.pop()), len(finished))
            path[-1] += (character, state)
        budget.check_states(len(finished) + 1)

    latest = ""
    for string in track(ordered, "merging strings"):
        budget.check_states(len(string) + 1)
        shared = sum(itertools.takewhile(bool, map(operator.eq, latest, string)))
        finish_past(shared, latest)
        path += [[False] for _ in range(len(string) - shared)]
        path[-1][0] = True
        latest = string
    finish_past(0, latest)
    states = [*finished, tuple(path[0])]
    finished.clear()

    def row(index: int) -> tuple[bool, Iterable[tuple[str, int]]]:
        state = states[index]
        if len(state) == 3:
            return state[0], [state[1:]]
        by_target: dict[int, list[str]] = {}
        for character, target in zip(state[1::2], state[2::2], strict=True):
            by_target.setdefault(target, []).append(character)
        return state[0], [("".join(characters), target) for target, characters in by_target.items()]

    return canonical_dfa(len(states) - 1, row, charset.of)
