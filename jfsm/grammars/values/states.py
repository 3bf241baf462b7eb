"""A builder for the states of a `Pushdown`.

A state gets its number first, and its edges later from a queue of tasks. So cycles need no special care, and
a deeply nested schema does not exhaust Python's stack.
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
from jfsm.grammars.values.pieces import End, Symbols, TaggedPiece, label_of

_STATE_WORK = 10

# A text, the state after it, and the bits of the object keys that it may be a part of.
Literal = tuple[str, int, int]
Inside = tuple[int, int]  # the number of a copy, and a state of its piece


class Overlap(Exception):
    """The next character does not determine how to continue, so the automaton would be nondeterministic.

    For example, a value and the text around it may both begin with `{`.
    """


class _FutureEdge(NamedTuple):
    """A placeholder for the target of an edge that may not exist yet. `finished` resolves it."""

    source: int
    character: str


class States:
    """The states so far. The first `count` are reserved for the outline's own states."""

    def __init__(self, count: int, marks: Symbols, budget: Budget) -> None:
        self._rows: list[dict[str, int]] = [{} for _ in range(count)]
        # Edges for sets of characters. Those for single characters are in `_rows`.
        self.sets: dict[int, list[tuple[CharSet, int]]] = {}
        self.actions: dict[int, Action] = {}
        self.candidates: dict[int, tuple[int, int]] = {}
        self._marks, self._budget = marks, budget
        self._copies: list[tuple[TaggedPiece, dict[int, int]]] = []
        self._included: dict[int, list[int]] = {}
        self._fallbacks: dict[int, list[Inside]] = {}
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
            trie, (task, arguments) = len(self._rows), self._tasks.popleft()
            task(*arguments)
            self._budget.spend(_STATE_WORK * (2 + len(self._rows) - trie))
            self._budget.check_states(len(self._rows))

    def of_action(self, action: Action) -> int:
        if (key := (type(action), action)) not in self._known:
            self._known[key] = self.new()
            self.actions[self._known[key]] = action
        return self._known[key]

    def target_of(self, source: int, character: str) -> int:
        """A placeholder for the state that `character` leads to from `source`, once that has its edges."""
        self._edges[state := self.new()] = _FutureEdge(source, character)
        return state

    def include(self, state: int, other: int) -> None:
        """Makes `state` have all the edges of `other` too, as an epsilon edge would."""
        self._included.setdefault(state, []).append(other)

    def copy(self, tagged: TaggedPiece, after: Callable[[End], int]) -> int:
        """Adds a use of a piece, and returns its number. `after` gives the state that follows each end."""
        self._copies.append((tagged, {state: after(end) for state, end in tagged.ends.items()}))
        return len(self._copies) - 1

    def inside(self, copy: int, state: int) -> int:
        exits = self._copies[copy][1]
        return exits[state] if state in exits else self.of_action(Enter(copy, state))

    def add_fallback(self, state: int, inside: Inside) -> None:
        """Sends the characters for which `state` has no edge into a piece, at the state `inside`."""
        self._fallbacks.setdefault(state, []).append(inside)

    def trie(
        self, literals: tuple[Literal, ...], inside: Inside | None = None, key_start: int = NO_STATE
    ) -> int:
        """Returns the root of a trie, in which each literal's text leads to that literal's state.

        Any other text continues in a piece, from `inside`. That is how an object reads a declared key or else
        an undeclared one.
        """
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
            self.later(self.add_trie, state, literals, inside, key_start)
        self._known[key] = state
        return state

    def add_trie(
        self, state: int, literals: Iterable[Literal], inside: Inside | None = None, key_start: int = NO_STATE
    ) -> None:
        """Like `trie`, with an existing state as the root."""
        by_first_character: dict[str, list[Literal]] = {}
        for text, target, keys in literals:
            if text:
                by_first_character.setdefault(text[0], []).append((text[1:], target, keys))
            else:
                self.include(state, target)
        if inside:
            self.add_fallback(state, inside)
        row = self._rows[state]
        for character, group in by_first_character.items():
            self._budget.spend(2 * len(group))
            row[character] = self.trie(tuple(group), inside and self._followed(inside, character), key_start)

    def finished(self, accepting: Iterable[int]) -> Pushdown:
        for state in list(self._included):
            self._merge(state)
        for state, insides in self._fallbacks.items():
            for copy, inner in insides:
                edges = _without(self._copies[copy][0], inner, "".join(self._rows[state]))
                self.sets.setdefault(state, []).extend(
                    [(chars, self.inside(copy, to)) for chars, to in edges]
                )
        rows: list[Any] = self._rows
        for state, edges in self.sets.items():
            rows[state] = rows[state] | dict(edges)
        resolved = np.arange(len(rows))
        for state in self._edges:
            resolved[state] = self._resolved(state)
        texts = list(itertools.chain.from_iterable(rows))
        labels = {text: label for label, text in enumerate(dict.fromkeys(texts))}
        accepts = np.zeros(len(rows), bool)
        accepts[list(accepting)] = True
        dfa = packed_dfa(
            [label_of(text, self._marks) if type(text) is str else text for text in labels],
            [0, *itertools.accumulate(map(len, rows))],
            list(map(labels.__getitem__, texts)),
            resolved.take(
                np.fromiter(itertools.chain.from_iterable(map(dict.values, rows)), int, len(texts))
            ),
            accepts,
        )
        actions = {
            state: action._replace(then=self._resolved(action.then))
            if isinstance(action, Push | EndItem | Update)
            else action
            for state, action in self.actions.items()
        }
        copies = [
            Copy(each.piece, {end: self._resolved(to) for end, to in exits.items()})
            for each, exits in self._copies
        ]
        return Pushdown(dfa, actions, tuple(copies), self.candidates)

    def _followed(self, inside: Inside, character: str) -> Inside | None:
        copy, state = inside
        target = _target(self._copies[copy][0], state, label_of(character, self._marks))
        return None if target is None else (copy, target)

    def _resolved(self, state: int) -> int:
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
                if other in self._fallbacks or any(
                    _holds(chars, label_of(each, self._marks)) for each in row
                ):
                    raise Overlap
            self._rows[state].update(row)
            for inside in self._fallbacks.get(other, ()):
                self.add_fallback(state, inside)


def _holds(chars: CharSet, single: CharSet) -> bool:
    ((point, _),) = single
    return any(low <= point <= high for low, high in chars)


@functools.lru_cache(maxsize=4096)
def _target(tagged: TaggedPiece, state: int, single: CharSet) -> int | None:
    return next((target for chars, target in tagged.rows[state] if _holds(chars, single)), None)


@functools.lru_cache(maxsize=4096)
def _without(tagged: TaggedPiece, state: int, characters: str) -> list[tuple[CharSet, int]]:
    """The edges of a piece's state, without those for `characters`.

    If `characters` has a special token, all special tokens are dropped: in a key, one can only be the closer.
    """
    taken, has_special = charset.of(characters), any("\ud800" <= each <= "\udfff" for each in characters)
    edges = [
        (
            charset.difference(chars, taken)
            | frozenset(r for r in chars if r[0] > charset.LAST and not has_special),
            to,
        )
        for chars, to in tagged.rows[state]
    ]
    return [(chars, target) for chars, target in edges if chars]
