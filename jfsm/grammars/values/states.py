"""The states of a `Pushdown` in the making.

A state gets its number first and its edges later, from a queue of tasks. So a loop needs no special care,
and a schema of any depth needs no recursion.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import packed_dfa
from jfsm.grammars.machine.pushdown import NO_STATE, Action, Copy, EndItem, Enter, Push, Pushdown, Update
from jfsm.grammars.values.pieces import End, Spelled, Symbols, label_of

_STATE_WORK = 10

Literal = tuple[str, int, int]  # a text, the state after it, and the keys that it is a part of, as bits
Inside = tuple[int, int]  # the number of a copy, and a state of its piece


class Overlap(Exception):
    """One character does not tell a value from the text around it, or one of its parts from another."""


class _FutureEdge(NamedTuple):
    """Stands for the target of an edge that may not have been made yet."""

    source: int
    character: str


class States:
    def __init__(self, count: int, marks: Symbols, budget: Budget) -> None:
        self._rows: list[dict[str, int]] = [{} for _ in range(count)]
        self.sets: dict[int, list[tuple[CharSet, int]]] = {}  # the edges that a state has beside its row
        self.actions: dict[int, Action] = {}
        self.candidates: dict[int, tuple[int, int]] = {}
        self._marks, self._budget = marks, budget
        self._copies: list[tuple[Spelled, dict[int, int]]] = []
        self._included: dict[int, list[int]] = {}
        self._otherwise: dict[int, list[Inside]] = {}
        self._edges: dict[int, _FutureEdge] = {}
        self._known: dict[Any, int] = {}
        self._tasks: collections.deque[tuple[Callable[..., None], tuple[Any, ...]]] = collections.deque()
        self.dead = self.new()

    def __len__(self) -> int:
        return len(self._rows)

    def new(self) -> int:
        self._rows.append({})
        return len(self._rows) - 1

    def later(self, task: Callable[..., None], *arguments: Any) -> None:
        self._tasks.append((task, arguments))

    def run_tasks(self) -> None:
        while self._tasks:
            before, (task, arguments) = len(self._rows), self._tasks.popleft()
            task(*arguments)
            self._budget.spend(_STATE_WORK * (2 + len(self._rows) - before))
            self._budget.check_states(len(self._rows))

    def of_action(self, action: Action) -> int:
        if (key := (type(action), action)) not in self._known:
            self._known[key] = self.new()
            self.actions[self._known[key]] = action
        return self._known[key]

    def target_of(self, source: int, character: str) -> int:
        """Stands for where a character leads from a state, whenever that gets its edges."""
        self._edges[state := self.new()] = _FutureEdge(source, character)
        return state

    def include(self, state: int, other: int) -> None:
        """Gives a state all the edges of another too."""
        self._included.setdefault(state, []).append(other)

    def copy(self, spelled: Spelled, after: Callable[[End], int]) -> int:
        self._copies.append((spelled, {state: after(end) for state, end in spelled.ends.items()}))
        return len(self._copies) - 1

    def inside(self, copy: int, state: int) -> int:
        exits = self._copies[copy][1]
        return exits[state] if state in exits else self.of_action(Enter(copy, state))

    def otherwise(self, state: int, inside: Inside) -> None:
        """The characters for which a state has no edge of its own go on as from a state of a copy."""
        self._otherwise.setdefault(state, []).append(inside)

    def before(
        self, literals: tuple[Literal, ...], inside: Inside | None = None, key_start: int = NO_STATE
    ) -> int:
        """A state from which each text leads to its state, and any other goes on from `inside`."""
        if len(literals) == 1 and not literals[0][0]:
            return literals[0][1]
        if (known := self._known.get(key := (literals, inside))) is not None:
            return known
        if len(literals) == 1 and not inside:
            ((text, state, keys),), rows = literals, self._rows
            first = len(rows)
            rows += [{character: to} for to, character in enumerate(text, first + 1)]
            rows[-1][text[-1]], state = state, first
            if keys:
                self.candidates.update(dict.fromkeys(range(first, len(rows)), (keys, key_start)))
        else:
            state = self.new()
            if keys := functools.reduce(int.__or__, [keys for _, _, keys in literals], 0):
                self.candidates[state] = keys, key_start
            self.later(self.spell, state, literals, inside, key_start)
        self._known[key] = state
        return state

    def spell(
        self, state: int, literals: Iterable[Literal], inside: Inside | None = None, key_start: int = NO_STATE
    ) -> None:
        """As `before`, for a state that exists."""
        rests: dict[str, list[Literal]] = {}
        for text, target, keys in literals:
            if text:
                rests.setdefault(text[0], []).append((text[1:], target, keys))
            else:
                self.include(state, target)
        if inside:
            self.otherwise(state, inside)
        row = self._rows[state]
        for character, group in rests.items():
            self._budget.spend(2 * len(group))
            row[character] = self.before(
                tuple(group), inside and self._followed(inside, character), key_start
            )

    def finished(self, accepting: Iterable[int]) -> Pushdown:
        for state in list(self._included):
            self._merge(state)
        for state, insides in self._otherwise.items():
            for copy, inner in insides:
                edges = _without(self._copies[copy][0], inner, "".join(self._rows[state]))
                self.sets.setdefault(state, []).extend(
                    [(chars, self.inside(copy, to)) for chars, to in edges]
                )
        rows: list[Any] = self._rows
        for state, edges in self.sets.items():
            rows[state] = rows[state] | dict(edges)
        meant = np.arange(len(rows))
        for state in self._edges:
            meant[state] = self._meant(state)
        texts = list(itertools.chain.from_iterable(rows))
        labels = {text: label for label, text in enumerate(dict.fromkeys(texts))}
        accepts = np.zeros(len(rows), bool)
        accepts[list(accepting)] = True
        dfa = packed_dfa(
            [label_of(text, self._marks) if type(text) is str else text for text in labels],
            [0, *itertools.accumulate(map(len, rows))],
            list(map(labels.__getitem__, texts)),
            meant.take(np.fromiter(itertools.chain.from_iterable(map(dict.values, rows)), int, len(texts))),
            accepts,
        )
        actions = {
            state: action._replace(then=self._meant(action.then))
            if isinstance(action, Push | EndItem | Update)
            else action
            for state, action in self.actions.items()
        }
        copies = [
            Copy(each.piece, {end: self._meant(to) for end, to in exits.items()})
            for each, exits in self._copies
        ]
        return Pushdown(dfa, actions, tuple(copies), self.candidates)

    def _followed(self, inside: Inside, character: str) -> Inside | None:
        copy, state = inside
        target = _target(self._copies[copy][0], state, label_of(character, self._marks))
        return None if target is None else (copy, target)

    def _meant(self, state: int) -> int:
        while state in self._edges:
            source, character = self._edges[state]
            state = self._rows[source].get(character, self.dead)
        return state

    def _merge(self, state: int) -> None:
        for other in self._included.pop(state, ()):
            self._merge(other)
            row = self._rows[other]
            if other in self.actions or not row.keys().isdisjoint(self._rows[state]):
                raise Overlap
            for chars, _ in self.sets.get(state, ()):
                if other in self._otherwise or any(
                    _holds(chars, label_of(each, self._marks)) for each in row
                ):
                    raise Overlap
            self._rows[state].update(row)
            for inside in self._otherwise.get(other, ()):
                self.otherwise(state, inside)


def _holds(chars: CharSet, single: CharSet) -> bool:
    ((point, _),) = single
    return any(low <= point <= high for low, high in chars)


@functools.lru_cache(maxsize=4096)
def _target(spelled: Spelled, state: int, single: CharSet) -> int | None:
    return next((target for chars, target in spelled.rows[state] if _holds(chars, single)), None)


@functools.lru_cache(maxsize=4096)
def _without(spelled: Spelled, state: int, characters: str) -> list[tuple[CharSet, int]]:
    """The edges of a piece's state for all other characters. A special token in a key only ever closes it."""
    taken, has_special = charset.of(characters), any("\ud800" <= each <= "\udfff" for each in characters)
    edges = [
        (
            charset.difference(chars, taken)
            | frozenset(r for r in chars if r[0] > charset.LAST and not has_special),
            to,
        )
        for chars, to in spelled.rows[state]
    ]
    return [(chars, target) for chars, target in edges if chars]
