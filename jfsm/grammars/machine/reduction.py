"""Minimises the pushdown automaton of a grammar, by merging equivalent states and compatible exits."""

from typing import NamedTuple

import numpy as np

from jfsm.automata.algorithms.minimize import Row, equivalent_states, redirected
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet
from jfsm.automata.core.dfa import EMPTY, packed_dfa
from jfsm.grammars.machine.pushdown import NO_STATE, Action, Exit, Push, Pushdown


class Graph(NamedTuple):
    """A `Pushdown` under construction. State 0 is the start, and the others are in any order."""

    alphabet: Alphabet
    rows: list[Row]
    accepting: list[bool]
    entries: dict[int, int]  # for each push state, the state that follows the push
    # For each push state: the state to return to, for each exit that its entry can reach.
    returns: dict[int, dict[int, int]]
    exits: list[int]  # the states that pop


def reduced(graph: Graph, budget: Budget) -> Pushdown:
    """Merges equivalent states, and then exits, since every frame on the device has a slot for each exit."""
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
    actions: dict[int, Action] = {state: Exit(number) for number, state in enumerate(graph.exits)}
    for call, entry in graph.entries.items():
        actions[call] = Push(entry, tuple(graph.returns[call].get(exit_, NO_STATE) for exit_ in graph.exits))
    return Pushdown(dfa, actions)


def _merged(graph: Graph, budget: Budget) -> Graph:
    """Minimises the graph as a DFA, treating a push and each exit as extra characters.

    In the result, the plain states come first, then the push states, and then the exits.
    """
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
    order, seen = [0] * (block[0] >= 0), {block[0], -1}  # `order` gets one state of each block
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
    """Merges exits for which no push has different return states, such as the exits of different boxes."""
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
