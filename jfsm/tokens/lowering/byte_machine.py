"""Expands a `Pushdown` from characters to bytes, and writes out every copy of its shared pieces.

A piece is a small DFA that many automata use, such as that of a JSON string. The result is one DFA over
bytes, in which some states stand for an action on the stack.
"""

import dataclasses
import functools
import weakref

import numpy as np
from jaxtyping import Bool, Int
from scipy.sparse import csgraph

from jfsm.automata import DEAD, START, ByteDFA
from jfsm.automata.algorithms.utf8 import to_bytes
from jfsm.automata.core.budget import Budget
from jfsm.grammars import NO_STATE, Pushdown
from jfsm.grammars.machine.pushdown import Action, Enter, Exit, Piece, Push, Update
from jfsm.tokens.lowering.graphs import distinct_edges, graph
from jfsm.tokens.lowering.items import BITS, ItemStates, hashed, item_states


@dataclasses.dataclass(frozen=True, eq=False)
class BytePiece:
    fingerprint: str
    dfa: ByteDFA
    counts: Int[np.ndarray, "states"] | None
    need: Int[np.ndarray, "states"] | None  # the least counter with which an end can be reached
    items: ItemStates | None


_byte_pieces: weakref.WeakKeyDictionary[Piece, BytePiece] = weakref.WeakKeyDictionary()


def _byte_piece(piece: Piece) -> BytePiece:
    if piece not in _byte_pieces:
        dfa, counts, need = to_bytes(piece.dfa, Budget()), None, None
        if piece.counts:
            counts = np.pad(np.array(piece.counts, np.int32), (START, dfa.states - START - len(piece.counts)))
            need = _need(_edges(dfa), counts, dfa.accepting)
        items = item_states(dfa, piece.capacity) if piece.capacity else None
        _byte_pieces[piece] = BytePiece(piece.fingerprint, dfa, counts, need, items)
    return _byte_pieces[piece]


class ByteMachine:
    """A pushdown automaton over bytes.

    State `s` of the `Pushdown` is state `START + s` here. The copies of the pieces come last, and those of
    one piece are adjacent.

    An `Enter` state and the accepting state of a copy are only aliases of other states. `resolved` maps each
    state to the one that it stands for, and no edge leads to an alias.
    """

    def __init__(self, pushdown: Pushdown) -> None:
        own, budget = to_bytes(pushdown.dfa, Budget()), Budget()
        self.own_states = states = own.states
        by_piece: dict[Piece, list[int]] = {}
        for number, (piece, _) in enumerate(pushdown.copies):
            by_piece.setdefault(piece, []).append(number)
        # What to add to the states of a piece, for each of its copies.
        self.shifts: dict[BytePiece, Int[np.ndarray, "copies"]] = {}
        shift = np.zeros(len(pushdown.copies), np.intp)
        for piece, numbers in by_piece.items():
            size = (in_bytes := _byte_piece(piece)).dfa.states - START
            shift[numbers] = self.shifts[in_bytes] = (
                np.arange(states, states + size * len(numbers), size) - START
            )
            budget.check_states(states := states + size * len(numbers))
        self.states, self.copy_shifts = states, shift.tolist()

        aliases = {
            first + START + end: DEAD if target == NO_STATE else START + target
            for first, (_, exits) in zip(self.copy_shifts, pushdown.copies, strict=True)
            for end, target in exits.items()
        }
        self.actions: dict[int, Action] = {}
        for state, action in pushdown.actions.items():
            if type(action) is Enter:
                aliases[START + state] = self.copy_shifts[action.copy] + START + action.state
            else:
                self.actions[START + state] = action
        self.resolved = np.arange(states)
        self.resolved[list(aliases)] = [aliases.get(target, target) for target in aliases.values()]
        self.is_action = np.zeros(states, bool)
        self.is_action[list(self.actions)] = True
        self.dfa = self._joined(own)
        self.candidates = _with_inner_states(pushdown, own)
        self.has_counters = any(type(each) is Push and each.budget for each in self.actions.values())
        self.has_counters |= any(type(each) is Update and each.spends for each in self.actions.values())
        self.has_items = any(piece.items for piece in self.shifts)
        self.detour = max((piece.items.detour for piece in self.shifts if piece.items), default=0)

    def state_of(self, own: int) -> int:
        """Translates a state of the `Pushdown`, as its actions name one, into a state of this machine."""
        return DEAD if own == NO_STATE else self.resolved.item(START + own)

    @functools.cached_property
    def counts(self) -> Int[np.ndarray, "states"]:
        return self.by_state({piece: piece.counts for piece in self.shifts if piece.counts is not None})

    @functools.cached_property
    def need(self) -> Int[np.ndarray, "states"]:
        """For each state, the least that the top frame's counter must hold for the frame to reach its pop.

        The device stores the counter minus this. So a row can still finish exactly if the stored value is not
        negative.
        """
        need = self.by_state({piece: piece.need for piece in self.shifts if piece.need is not None})
        spends, is_end = np.zeros(self.states, int), self.dfa.accepting.copy()
        steps = []
        for state, action in self.actions.items():
            if isinstance(action, Exit):
                is_end[state] = True
            else:
                targets = action.returns if isinstance(action, Push) else (action.then,)  # type: ignore[union-attr]
                steps += [(state, self.state_of(target)) for target in targets]
                spends[state] = action.spends if isinstance(action, Update) else 0
        if not spends.any():
            return need
        return need + spends + _need(np.hstack([_edges(self.dfa), np.array(steps).T]), spends, is_end)

    @functools.cached_property
    def is_item(self) -> Bool[np.ndarray, "states"]:
        return (
            self.by_state({piece: np.ones(piece.dfa.states, int) for piece in self.shifts if piece.items}) > 0
        )

    @functools.cached_property
    def tail(self) -> Int[np.ndarray, "states"]:
        return self.by_state({piece: piece.items.tail for piece in self.shifts if piece.items})

    def by_state(self, values: dict[BytePiece, Int[np.ndarray, "piece_states"]]) -> Int[np.ndarray, "states"]:
        """Spreads each piece's values over the states of all its copies. Other states get 0."""
        result = np.zeros(self.states, np.intp)
        for piece, own in values.items():
            copies = np.tile(own[START:], len(self.shifts[piece]))
            result[START + self.shifts[piece][0] :][: len(copies)] = copies
        return result

    def numbered(
        self,
        before: Int[np.ndarray, "2 n"],
        source: Int[np.ndarray, "n"],
        byte: Int[np.ndarray, "n"],
        target: Int[np.ndarray, "n"],
    ) -> Int[np.ndarray, "2 n"]:
        """Extends by one byte the factor and the term of an item's number, as `items.py` describes."""
        row, terms = self._terms
        in_tail = np.stack([before[0], before[1] + terms[row[source], byte] & BITS])
        return np.where(
            self.is_item[target], np.where(self.tail[source], in_tail, hashed(before, byte)), before
        )

    @functools.cached_property
    def _terms(self) -> tuple[Int[np.ndarray, "states"], Int[np.ndarray, "rows 257"]]:
        terms = {piece: piece.items.term for piece in self.shifts if piece.items}
        firsts = np.cumsum([0, *map(len, terms.values())])
        rows = {
            piece: first + np.arange(piece.dfa.states) for piece, first in zip(terms, firsts, strict=False)
        }
        return self.by_state(rows), np.concatenate(list(terms.values()))

    def _joined(self, own: ByteDFA) -> ByteDFA:
        parts = [
            (own, np.zeros((1, 1), np.intp)),
            *((each.dfa, shifts[:, None]) for each, shifts in self.shifts.items()),
        ]
        specials: dict[str, list[np.ndarray]] = {}
        for dfa, shifts in parts:
            for name, (source, target) in dfa.specials.items():
                specials.setdefault(name, []).append(
                    np.stack([source + shifts, self.resolved[target + shifts]]).reshape(2, -1)
                )
        accepting = np.zeros(self.states, bool)
        accepting[: own.states] = own.accepting
        return ByteDFA(
            source=np.concatenate([dfa.source + shifts for dfa, shifts in parts], axis=None),
            low=np.concatenate([low for dfa, shifts in parts for low in [dfa.low] * len(shifts)]),
            high=np.concatenate([high for dfa, shifts in parts for high in [dfa.high] * len(shifts)]),
            target=self.resolved.take(
                np.concatenate([dfa.target + shifts for dfa, shifts in parts], axis=None)
            ),
            accepting=accepting,
            specials={name: np.hstack(pairs) for name, pairs in specials.items()},
        )


def _with_inner_states(pushdown: Pushdown, own: ByteDFA) -> dict[int, tuple[int, int]]:
    """Returns the pushdown's candidate keys, also for the states between the bytes of one character."""
    candidates = {START + state: keys for state, keys in pushdown.candidates.items()}
    first = own.source.searchsorted(START + pushdown.dfa.states)
    edges = (
        list(zip(own.source[first:].tolist(), own.target[first:].tolist(), strict=True)) if candidates else []
    )
    for _ in range(3):  # A character has up to four bytes.
        for source, target in edges:
            if target in candidates:
                keys, key_start = candidates[target]
                candidates[source] = keys | candidates.get(source, (0,))[0], key_start
    return candidates


def _edges(dfa: ByteDFA) -> Int[np.ndarray, "2 edges"]:
    return np.hstack([np.stack([dfa.source, dfa.target]), *dfa.specials.values()])


def _need(
    edges: Int[np.ndarray, "2 edges"], counts: Int[np.ndarray, "states"], is_end: Bool[np.ndarray, "states"]
) -> Int[np.ndarray, "states"]:
    """Returns each state's least cost to an end, or 0 if none is reachable. Entering costs `counts`."""
    target, source = distinct_edges(edges[1], edges[0], len(counts))
    backwards = graph(target, source, counts[target], len(counts))
    need = csgraph.dijkstra(backwards, indices=np.flatnonzero(is_end), min_only=True)
    return np.where(np.isfinite(need), need, 0).astype(np.intp)
