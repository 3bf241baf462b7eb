"""Deterministic automata with a stack, and how to make them small."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Int

from jfsm.automata.algorithms.minimize import Row, equivalent_states, redirected
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet, CharSet
from jfsm.automata.core.dfa import DFA, EMPTY, packed_dfa

NO_STATE = -1

_Reading: TypeAlias = tuple[int, Any]  # a state, and the stack: its top frame with the rest, or None


@dataclasses.dataclass(frozen=True, eq=False)
class Pushdown:
    """A DFA in which some states stand for what the character that leads to them does to the stack.

    Its plain states come first, then a call for each frame, then the exits. Only plain states have edges.

    - A call pushes its frame, and goes on to the frame's entry.
    - An exit pops a frame, and goes on to where that frame returns from that exit.

    Entries and returns are plain states, and those that accept are met only with an empty stack. It is
    a `Recogniser`.
    """

    dfa: DFA
    entries: Int[np.ndarray, "frames"] = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))
    # Where each exit leads once each frame is popped, or `NO_STATE`.
    returns: Int[np.ndarray, "frames exits"] = dataclasses.field(
        default_factory=lambda: np.zeros((0, 0), np.int32)
    )

    @property
    def first_call(self) -> int:
        return self.dfa.states - sum(self.returns.shape)

    @property
    def first_exit(self) -> int:
        return self.dfa.states - self.returns.shape[1]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal ones accept the same texts, but not the other way round."""
        arrays = self.entries.tobytes() + self.returns.tobytes()
        return hashlib.sha256(f"{self.dfa.fingerprint} {self.returns.shape}".encode() + arrays).hexdigest()

    def start(self) -> _Reading | None:
        return (0, None) if self.dfa.states else None

    def after(self, reading: _Reading, point: int) -> _Reading | None:
        return self._entered(self.dfa.after(reading[0], [point]), reading[1])

    def accepts(self, reading: _Reading) -> bool:
        return bool(self.dfa.accepting[reading[0]])

    def allowed(self, reading: _Reading) -> Iterable[CharSet]:
        edges = self.dfa.edges(reading[0])
        return (self.dfa.charsets[label] for label, target in edges if self._entered(target, reading[1]))

    def _entered(self, state: int | None, stack: Any) -> _Reading | None:
        if state is None or state < self.first_call:
            return None if state is None else (state, stack)
        if state < self.first_exit:
            return int(self.entries[state - self.first_call]), (state - self.first_call, stack)
        returned = int(self.returns[stack[0], state - self.first_exit])
        return None if returned == NO_STATE else (returned, stack[1])


class Graph(NamedTuple):
    """A `Pushdown` in the making, with its states in any order after the start."""

    alphabet: Alphabet
    rows: list[Row]
    accepting: list[bool]
    entries: dict[int, int]  # by call
    returns: dict[int, dict[int, int]]  # by call, for each exit that its entry can reach
    exits: list[int]


def reduced(graph: Graph, budget: Budget) -> Pushdown:
    """With equivalent states merged, and with few exits, since each frame on the device has room for all."""
    graph = _merged(graph, budget)
    if len(graph.exits) > 1:
        graph = _merged(_with_shared_exits(graph, budget), budget)
    if not graph.rows:
        return Pushdown(EMPTY)
    labels: dict[int, int] = {}
    edges = [(labels.setdefault(mask, len(labels)), to) for row in graph.rows for to, mask in row.items()]
    dfa = packed_dfa(
        map(graph.alphabet.charset, labels),
        np.cumsum([0, *map(len, graph.rows)]).tolist(),
        [label for label, _ in edges],
        [target for _, target in edges],
        graph.accepting,
    )
    returns = [[own.get(exit_, NO_STATE) for exit_ in graph.exits] for own in graph.returns.values()]
    shape = len(returns), len(graph.exits)
    return Pushdown(
        dfa, np.array([*graph.entries.values()], np.int32), np.array(returns, np.int32).reshape(shape)
    )


def _merged(graph: Graph, budget: Budget) -> Graph:
    """Minimises it as a DFA in which entering, and each exit, is one more character. Sorts the states."""
    enter = 1 << graph.alphabet.size
    bits = {exit_: enter << index for index, exit_ in enumerate(graph.exits, 1)}
    rows, accepting = list(graph.rows), list(graph.accepting)
    for exit_, bit in bits.items():
        rows[exit_], accepting[exit_] = {exit_: bit}, True
    for call, entry in graph.entries.items():
        row = rows[call] = {entry: enter}
        for exit_, target in graph.returns[call].items():
            if target != NO_STATE:
                row[target] = row.get(target, 0) | bits[exit_]
    budget.spend(5 * len(rows) + 3 * sum(map(len, rows)))
    block = equivalent_states(rows, accepting)
    order, seen = [0] * (block[0] >= 0), {block[0], -1}  # one state of each block
    for state in order:
        for target in rows[state]:
            if block[target] not in seen:
                seen.add(block[target])
                order.append(target)
    order.sort(key=lambda state: (state in bits, state in graph.entries))
    numbers = {block[state]: number for number, state in enumerate(order)}
    new = [numbers.get(own, NO_STATE) for own in block] + [NO_STATE]
    merged = Graph(graph.alphabet, [], [graph.accepting[state] for state in order], {}, {}, [])
    for number, state in enumerate(order):
        merged.rows.append(redirected(graph.rows[state], new))
        if state in graph.entries:
            merged.entries[number] = new[graph.entries[state]]
            merged.returns[number] = {new[exit_]: new[to] for exit_, to in graph.returns[state].items()}
        elif state in bits:
            merged.exits.append(number)
    return merged


def _with_shared_exits(graph: Graph, budget: Budget) -> Graph:
    """Exits become one if no frame tells them apart, as when they belong to different boxes."""
    by_exit: dict[int, dict[int, int]] = {exit_: {} for exit_ in graph.exits}
    for call, returns in graph.returns.items():
        for exit_, target in returns.items():
            by_exit[exit_][call] = target
    kept: dict[int, dict[int, int]] = {}
    new = list(range(len(graph.rows)))
    for exit_, own in sorted(by_exit.items(), key=lambda pair: -len(pair[1])):
        budget.spend(len(kept) + len(own))
        agreeing = (
            other for other, theirs in kept.items() if all(theirs.get(c, to) == to for c, to in own.items())
        )
        new[exit_] = next(agreeing, exit_)
        kept.setdefault(new[exit_], {}).update(own)
    return graph._replace(
        rows=[redirected(row, new) for row in graph.rows],
        returns={call: {new[x]: to for x, to in own.items()} for call, own in graph.returns.items()},
        exits=list(kept),
    )
