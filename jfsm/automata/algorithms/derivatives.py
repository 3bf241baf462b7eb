"""From a `TreeBuilder`'s trees to DFAs, in time that depends on their distinct parts.

A node's *derivative* by a character is the node for what may follow that character. So nodes are the states,
and derivatives the edges. A *piece*, such as a JSON value that stands in many places, is explored once, and
NumPy copies it to each. Only pieces that overlap in a union are explored a character at a time.

`determinize` takes any tree and gives the minimal DFA, but it explores every copy.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from jfsm.automata.core import charset
from jfsm.automata.core.charset import Alphabet, CharSet
from jfsm.automata.core.dfa import DFA, EMPTY
from jfsm.automata.core.tree import (
    EMPTY_TEXT,
    NOTHING,
    TEXT_END,
    Both,
    Concat,
    DFAState,
    Either,
    Node,
    Ref,
    Without,
)
from jfsm.automata.core.tree_builder import TreeBuilder

Row = dict[int, Node]  # a node's derivatives, by the mask of the characters that lead to each

# The end of the text is read as a surrogate, which is in no other set. So "1" is no prefix of "12".
_END_CHARS: CharSet = frozenset({(0xD800, 0xD800)})
_END_LABEL = -1
_EXIT = -1  # the target of the edges that leave a piece
_STATE_WORK = 18


class TooLarge(Exception):
    """The DFA would take more states than the caller allowed."""


class TooSlow(TooLarge):
    """It would take more work, as when large pieces overlap in a union."""


def determinize_by_derivatives(
    tree: Node, builder: TreeBuilder, max_states: float = math.inf, max_work: float = math.inf
) -> DFA:
    """The DFA of a tree whose paths all end in `TEXT_END`. It may have dead ends and equivalent states."""
    return EMPTY if tree is NOTHING else _DerivativeConstruction(builder, max_states, max_work).run(tree)


def determinize_each(trees: list[Node], builder: TreeBuilder, max_states: float) -> list[DFA]:
    """For several trees of one builder, which share the work on their pieces."""
    construction = _DerivativeConstruction(builder, max_states, math.inf)
    return [EMPTY if tree is NOTHING else construction.run(tree) for tree in trees]


@dataclasses.dataclass
class _Fragment:
    """The part of a DFA that spells one piece. Its own states come first, then the copies of other pieces."""

    states: int
    degree: list[int]
    label: list[int]
    target: list[int]
    copies: list[tuple["_Fragment", int, int]]  # a fragment, its first state, and the state that it exits to

    @functools.cached_property
    def arrays(self) -> tuple[Int[np.ndarray, "states"], Int[np.ndarray, "edges"], Int[np.ndarray, "edges"]]:
        """The degrees, labels and targets, with the copies written out."""
        degrees, labels, targets = (
            [np.array(own, np.int32)] for own in (self.degree, self.label, self.target)
        )
        for fragment, first, then in self.copies:
            degree, label, target = fragment.arrays
            degrees.append(degree)
            labels.append(label)
            targets.append(np.where(target == _EXIT, then, target + first))
        return np.concatenate(degrees), np.concatenate(labels), np.concatenate(targets)


class _DerivativeConstruction:
    def __init__(self, builder: TreeBuilder, max_states: float, max_work: float) -> None:
        self._builder, self._budget = builder, builder.budget
        singles = {character: charset.single(character) for character in builder.characters}
        classes = {chars for dfa in builder.dfa_states for chars in dfa.charsets}
        self._alphabet = Alphabet([_END_CHARS, *singles.values(), *classes], self._budget)
        masks = self._alphabet.masks
        self._character_masks = {character: masks[chars] for character, chars in singles.items()}
        self._dfas = {dfa: (dfa.accepting.tolist(), dfa.rows()) for dfa in builder.dfa_states}
        self._labels = {masks[_END_CHARS]: _END_LABEL}  # by mask; the others count from 0
        self._rows: dict[Node, Row] = {NOTHING: {}, EMPTY_TEXT: {}, TEXT_END: {masks[_END_CHARS]: EMPTY_TEXT}}
        self._fragments: dict[Node, _Fragment] = {}
        self._max_states, self._max_spent = max_states, self._budget.spent + max_work

    def run(self, tree: Node) -> DFA:
        degree, label, target = self._fragment(tree).arrays
        # A state accepts if it has an edge for the end of the text, and then that edge is dropped.
        ends = label == _END_LABEL
        accepting = np.zeros(len(degree), bool)
        accepting[np.searchsorted(np.cumsum(degree), np.flatnonzero(ends), side="right")] = True
        offsets = np.zeros(len(degree) + 1, np.int32)
        np.cumsum(degree - accepting, out=offsets[1:])
        masks, label = list(self._labels)[1:], label[~ends]
        is_used = np.bincount(label, minlength=len(masks)) > 0  # Other trees have labels too.
        charsets = tuple(self._alphabet.charset(masks[index]) for index in np.flatnonzero(is_used).tolist())
        label = label if is_used.all() else (is_used.cumsum(dtype=np.int32) - 1)[label]
        return DFA(charsets, offsets, label, target[~ends], accepting)

    def _fragment(self, start: Node) -> _Fragment:
        if known := self._fragments.get(start):
            return known
        labels, pieces = self._labels, self._builder.pieces
        state_of: dict[Node, int] = {EMPTY_TEXT: _EXIT, start: 0}
        own = [start]
        uses: list[Concat] = []  # the nodes that start with a piece

        def visit(node: Node) -> None:
            while type(node) is Concat and node.items[0] in pieces:
                state_of[node] = _EXIT  # until its copy has a place
                uses.append(node)
                node = node.items[1]
                if node in state_of:
                    return
            state_of[node] = len(own)
            own.append(node)
            if not len(own) % 256:
                self._check(len(own))

        degree, label, successors = [], [], []
        for node in own:
            row = self._known_row(node) or self._new_row(node)
            degree.append(len(row))
            for mask, successor in row.items():
                label.append(labels.setdefault(mask, len(labels) - 1))
                successors.append(successor)
                if successor not in state_of:
                    visit(successor)

        states, copied = len(own), []
        for use in uses:
            copied.append(self._fragment(use.items[0]))
            state_of[use] = states
            states += copied[-1].states
            self._check(states)
        copies = [
            (each, state_of[use], state_of[use.items[1]]) for use, each in zip(uses, copied, strict=True)
        ]
        self._budget.spend(len(successors) + states // 2)
        target = list(map(state_of.__getitem__, successors))
        fragment = self._fragments[start] = _Fragment(states, degree, label, target, copies)
        return fragment

    def _check(self, states: int) -> None:
        if states > self._max_states:
            raise TooLarge
        if self._budget.spent > self._max_spent:
            raise TooSlow
        self._budget.check_states(states)

    def _known_row(self, node: Node) -> Row | None:
        """Most nodes start with one character, and their rows are quicker to make than to keep."""
        if type(node) is Concat and node.items and type(character := node.items[0]) is str:
            return {self._character_masks[character]: node.items[1]}
        return self._rows.get(node)

    def _new_row(self, root: Node) -> Row:
        """Works without recursion, as a chain of unions is as long as a list of keys."""
        waiting = [root]
        while waiting:
            row = self._derive(waiting[-1])
            if isinstance(row, dict):
                self._rows[waiting.pop()] = row
                self._budget.spend(_STATE_WORK + 3 * len(row) * self._alphabet.weight)
            else:
                waiting.append(row)
        return self._rows[root]

    def _derive(self, node: Node) -> Row | Node:
        """The row of a node, or else a child whose row is needed first."""
        builder = self._builder
        if node is NOTHING or node is EMPTY_TEXT:
            return {}
        if type(node) is Concat:
            first, rest = node.items
            if type(first) is DFAState:
                return self._derive_dfa_state(first, rest)
            if (row := self._known_row(first)) is None:
                return first
            return {mask: builder.concat(after, rest) for mask, after in row.items()}
        if type(node) is Ref:
            return node.target if (row := self._known_row(node.target)) is None else row
        if type(node) is Either:
            left, right = node.options
        else:
            assert isinstance(node, Both | Without), "A `TreeBuilder` makes no other nodes."
            left, right = node.left, node.right
        if (left_row := self._known_row(left)) is None:
            return left
        if (right_row := self._known_row(right)) is None:
            return right
        if type(node) is Both:
            return {
                mask & other_mask: builder.both(after, other)
                for mask, after in left_row.items()
                for other_mask, other in right_row.items()
                if mask & other_mask
            }
        if type(node) is Without:
            return _overlay(left_row, right_row, builder.without, keep_right=False)
        if len(left_row) < len(right_row):
            left_row, right_row = right_row, left_row
        return _overlay(left_row, right_row, builder.either, keep_right=True)

    def _derive_dfa_state(self, first: DFAState, rest: Node) -> Row | Node:
        accepting, edges = self._dfas[first.dfa]
        rest_row = self._known_row(rest) if accepting[first.state] else {}
        if rest_row is None:
            return rest
        masks, states, concat = (
            self._alphabet.masks,
            self._builder.dfa_states[first.dfa],
            self._builder.concat,
        )
        row = {masks[chars]: concat(states[target], rest) for chars, target in edges[first.state]}
        return row | rest_row if rest_row else row


def _overlay(left: Row, right: Row, combine: Callable[[Node, Node], Node], keep_right: bool) -> Row:
    """`left`, combined with `right` where both have a character. `keep_right` adds the rest of `right`."""
    row, covered = dict(left), sum(left)
    for mask, other in right.items():
        shared = mask & covered
        if shared:
            for part in [shared] if shared in row else [part for part in row if part & shared]:
                before = row.pop(part)
                if part & ~shared:
                    row[part & ~shared] = before
                if (after := combine(before, other)) is not NOTHING:
                    row[part & shared] = after
        if mask != shared and keep_right:
            row[mask ^ shared] = other
    return row
