"""Builds large DFAs for nested languages, in time that depends on their distinct parts.

A *term* is a number that names a language, as a path of characters that ends in `RETURN`. Terms are made
from the end backwards, and equal ones are shared. No text of a term may be a prefix of another.

A *piece* is a term that is used in many places. It is explored once, and NumPy copies it to each. Other
terms, and pieces that overlap in a union, are explored by their derivatives, a character at a time.
"""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np
from jaxtyping import Int

from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet, CharSet
from jfsm.automata.core.dfa import DFA, EMPTY

Term = int
Row = dict[int, Term]  # by the mask of the characters that lead there

NOTHING, RETURN = 0, 1

# A term is stored as (kind, first, second). The kinds from _ALIAS on need the row of `first` to make theirs.
_CHAR, _EMBEDDED, _ALIAS, _CALL, _UNION, _BOTH, _WITHOUT = range(7)
# The end of the text is read as a surrogate, which is in no other set. So "1" is no prefix of "12".
_END = "\ud800"
_END_SET: CharSet = frozenset({(ord(_END), ord(_END))})
_STATE_WORK = 18


class TooLarge(Exception):
    """The DFA would take more states than the caller allowed."""


class TooSlow(TooLarge):
    """It would take more work, as when large pieces overlap in a union."""


@dataclasses.dataclass
class _Piece:
    """Its own states come first, then the copies of other pieces. Target -1 is `RETURN`."""

    states: int
    degree: list[int]
    label: list[int]
    target: list[int]
    copies: list[tuple["_Piece", int, int]]  # a piece, its first state, and the state that it returns to

    @functools.cached_property
    def arrays(self) -> tuple[Int[np.ndarray, "states"], Int[np.ndarray, "edges"], Int[np.ndarray, "edges"]]:
        degrees, labels, targets = (
            [np.array(own, np.int32)] for own in (self.degree, self.label, self.target)
        )
        for piece, first, then in self.copies:
            degree, label, target = piece.arrays
            degrees.append(degree)
            labels.append(label)
            targets.append(np.where(target < 0, then, target + first))
        return np.concatenate(degrees), np.concatenate(labels), np.concatenate(targets)


class Terms:
    """Make terms with the methods below, then call `to_dfa` once."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._terms: list[tuple[int, Any, Term]] = [(_CHAR, "", NOTHING)] * 2
        self._numbers: dict[Any, Term] = {}
        self._members: dict[Term, frozenset[Term]] = {}
        self._pieces: dict[Term, _Piece | None] = {}
        self._characters: set[str] = set()
        self._embedded: dict[DFA, int] = {}  # where its states start in the list below
        self._dfa_states: list[tuple[bool, list[tuple[CharSet, int]], int]] = []  # accepts, edges, that start
        self._rows: dict[Term, Row] = {NOTHING: {}, RETURN: {}}
        self._labels: dict[int, int] = {}
        self._masks: dict[Any, int] = {}
        self.end = self._term(_CHAR, _END, RETURN)  # what follows the whole text

    def text(self, text: str, then: Term) -> Term:
        if then:
            self.budget.spend(3 * len(text))
            self._characters.update(text)
            for character in reversed(text):
                then = self._term(_CHAR, character, then)
        return then

    def embed(self, dfa: DFA, then: Term, state: int = 0) -> Term:
        """What `dfa` accepts from `state` on. `then` must not start with a character that could extend it."""
        if not (dfa.states and then):
            return NOTHING
        if dfa not in self._embedded:
            self.budget.spend(len(dfa.target))
            first = self._embedded[dfa] = len(self._dfa_states)
            self._dfa_states += zip(dfa.accepting.tolist(), dfa.rows(), itertools.repeat(first))
        return self._embed(self._embedded[dfa] + state, then)

    def _embed(self, state: int, then: Term) -> Term:
        return self._term(_EMBEDDED, state, then) if self._dfa_states[state][1] else then

    def call(self, piece: Term, then: Term) -> Term:
        """`piece`, and then `then`."""
        self._pieces.setdefault(piece)
        return self._call(piece, then)

    def union(self, left: Term, right: Term) -> Term:
        if not left or not right or left == right:
            return left or right
        kind, first, second = self._terms[left]
        if kind == _CALL and self._terms[right][0] == _CALL:
            _, other_first, other_second = self._terms[right]
            if first == other_first:
                return self._call(first, self.union(second, other_second))
            if second == other_second and first in self._pieces and other_first in self._pieces:
                return self.call(self.union(first, other_first), second)
        # Named by its members, or a union inside a loop would grow a new name at every turn.
        members = (self._members.get(left) or frozenset((left,))).union(self._members.get(right) or (right,))
        term = self._numbers.setdefault(members, len(self._terms))
        if term == len(self._terms):
            self.budget.spend(12 + len(members) // 2)
            self._terms.append((_UNION, left, right))
            self._members[term] = members
        return term

    def both(self, left: Term, right: Term) -> Term:
        if not left or not right or left == right:
            return left and right
        return self._term(_BOTH, left, right)

    def without(self, kept: Term, removed: Term) -> Term:
        if not kept or kept == removed:
            return NOTHING
        return self._term(_WITHOUT, kept, removed) if removed else kept

    def hole(self) -> Term:
        """A term to `fill` later, which is how loops are made."""
        self._terms.append((_ALIAS, NOTHING, NOTHING))
        return len(self._terms) - 1

    def fill(self, hole: Term, term: Term) -> None:
        self._terms[hole] = (_ALIAS, term, NOTHING)

    def to_dfa(self, start: Term, max_states: float, max_work: float) -> DFA:
        """The DFA of a term that ends in `end`. It need not be minimal, and may have dead ends."""
        if not start:
            return EMPTY
        singles = {character: charset.single(character) for character in self._characters} | {_END: _END_SET}
        classes = {chars for dfa in self._embedded for chars in dfa.charsets}
        alphabet = Alphabet([*singles.values(), *classes], self.budget)
        self._masks = {character: alphabet.masks[chars] for character, chars in singles.items()}
        self._masks.update(alphabet.masks)
        self._labels[self._masks[_END]] = -1
        self._weight, self._max_states = alphabet.weight, max_states
        self._max_spent = self.budget.spent + max_work

        degree, label, target = self._piece(start).arrays
        ends = label < 0
        accepting = np.zeros(len(degree), bool)
        accepting[np.searchsorted(np.cumsum(degree), np.flatnonzero(ends), side="right")] = True
        offsets = np.zeros(len(degree) + 1, np.int32)
        np.cumsum(degree - accepting, out=offsets[1:])
        charsets = tuple(alphabet.charset(mask) for mask, index in self._labels.items() if index >= 0)
        return DFA(charsets, offsets, label[~ends], target[~ends], accepting)

    def _term(self, kind: int, first: Any, second: Term) -> Term:
        key = (kind, first, second)
        term = self._numbers.setdefault(key, len(self._terms))
        if term == len(self._terms):
            self._terms.append(key)
        return term

    def _call(self, piece: Term, then: Term) -> Term:
        if not piece or not then:
            return NOTHING
        if piece == RETURN:
            return then
        kind, first, second = self._terms[piece]
        if kind == _CALL:  # keep the innermost piece in front, where it can be copied
            return self._call(first, self._call(second, then))
        return self._term(_CALL, piece, then)

    def _piece(self, start: Term) -> _Piece:
        if known := self._pieces.get(start):
            return known
        terms, rows, labels, pieces = self._terms, self._rows, self._labels, self._pieces
        place, own, calls = {RETURN: -1, start: 0}, [start], []
        degree, label, target = [], [], []

        def visit(term: Term) -> None:
            kind, first, then = terms[term]
            if kind == _CALL and first in pieces:
                place[term] = -1
                calls.append(term)
                if then not in place:
                    visit(then)
            else:
                place[term] = len(own)
                own.append(term)
                if not len(own) % 256:
                    self._check(len(own))

        for term in own:
            row = rows.get(term) or self._row(term)
            degree.append(len(row))
            for mask, successor in row.items():
                label.append(labels.setdefault(mask, len(labels) - 1))
                target.append(successor)
                if successor not in place:
                    visit(successor)

        states, copied = len(own), []
        for term in calls:
            copied.append(self._piece(terms[term][1]))
            place[term] = states
            states += copied[-1].states
            self._check(states)
        copies = [
            (piece, place[term], place[terms[term][2]]) for term, piece in zip(calls, copied, strict=True)
        ]
        self.budget.spend(len(target) + states // 2)
        piece = pieces[start] = _Piece(states, degree, label, [place[term] for term in target], copies)
        return piece

    def _check(self, states: int) -> None:
        if states > self._max_states:
            raise TooLarge
        if self.budget.spent > self._max_spent:
            raise TooSlow
        self.budget.check_states(states)

    def _row(self, term: Term) -> Row:
        """Works without recursion, as a chain of unions is as long as a list of keys."""
        rows, waiting = self._rows, [term]
        while waiting:
            kind, first, second = self._terms[waiting[-1]]
            if kind == _CHAR:
                rows[waiting.pop()] = {self._masks[first]: second}
            elif kind >= _ALIAS and first not in rows:
                waiting.append(first)
            elif kind != _CALL and second not in rows and (kind != _EMBEDDED or self._dfa_states[first][0]):
                waiting.append(second)
            else:
                row = rows[waiting.pop()] = self._derive(kind, first, second)
                self.budget.spend(_STATE_WORK + 3 * len(row) * self._weight)
        return rows[term]

    def _derive(self, kind: int, first: Any, second: Term) -> Row:
        if kind == _EMBEDDED:
            accepts, edges, offset = self._dfa_states[first]
            row = {self._masks[chars]: self._embed(offset + target, second) for chars, target in edges}
            return row | self._rows[second] if accepts else row
        left = self._rows[first]
        if kind == _ALIAS:
            return left
        if kind == _CALL:
            return {mask: self._call(target, second) for mask, target in left.items()}
        right = self._rows[second]
        if kind == _BOTH:
            return {
                mask & other_mask: self.both(target, other)
                for mask, target in left.items()
                for other_mask, other in right.items()
                if mask & other_mask
            }
        if kind == _UNION and len(left) < len(right):
            left, right = right, left
        combine = self.union if kind == _UNION else self.without
        row, covered = dict(left), sum(left)
        for mask, other in right.items():
            shared = mask & covered
            if shared:
                for part in [shared] if shared in row else [part for part in row if part & shared]:
                    before = row.pop(part)
                    if part & ~shared:
                        row[part & ~shared] = before
                    if after := combine(before, other):
                        row[part & shared] = after
            if mask != shared and kind == _UNION:
                row[mask ^ shared] = other
        return row
