"""Explores a deterministic automaton from its start, and minimises it."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet
from jfsm.automata.core.dfa import DFA, EMPTY, canonical_dfa

State = TypeVar("State", bound=Hashable)
Row = dict[int, int]  # from the state at the other end of an edge to its mask

# What a state and an edge cost, from being found to being stored.
_STATE_WORK = 25
_EDGE_WORK = 6


def explore(
    start: State,
    step: Callable[[State], tuple[bool, Iterable[tuple[int, State]]]],
    alphabet: Alphabet,
    budget: Budget,
) -> DFA:
    """The minimal DFA of an automaton whose states are any hashables.

    `step` tells whether a state accepts, and gives its (mask, target) pairs. Masks are disjoint and not 0.
    """
    order, numbers = [start], {start: 0}
    rows: list[Row] = []
    incoming: list[Row] = [{}]
    accepting: list[bool] = []
    edge_work = _EDGE_WORK + 3 * alphabet.weight
    for source, state in enumerate(order):
        accepts, moves = step(state)
        row: Row = {}
        for mask, successor in moves:
            target = numbers.setdefault(successor, len(order))
            if target == len(order):
                order.append(successor)
                incoming.append({})
            row[target] = incoming[target][source] = row[target] | mask if target in row else mask
        rows.append(row)
        accepting.append(accepts)
        budget.spend(_STATE_WORK + edge_work * len(row))
        budget.check_states(len(order))
    del order, numbers

    block_of, blocks = _first_partition(incoming, accepting)
    if block_of[0] < 0:
        return EMPTY
    _refine(block_of, blocks, incoming)

    def merged_row(block: int) -> tuple[bool, list[tuple[int, int]]]:
        state = blocks[block].pop()
        edges = [(mask, other) for other, mask in redirected(rows[state], block_of).items()]
        if len(edges) > 1:
            edges.sort(key=lambda edge: edge[0] & -edge[0])
        return accepting[state], edges

    return canonical_dfa(block_of[0], merged_row, alphabet.charset)


def minimized(dfa: DFA, budget: Budget) -> DFA:
    """The minimal DFA in canonical form, for any DFA."""
    if not dfa.states:
        return EMPTY
    alphabet = Alphabet(dfa.charsets, budget)
    masks = [alphabet.masks[chars] for chars in dfa.charsets]

    def step(state: int) -> tuple[bool, list[tuple[int, int]]]:
        return bool(dfa.accepting[state]), [(masks[label], target) for label, target in dfa.edges(state)]

    return explore(0, step, alphabet, budget)


def equivalent_states(rows: list[Row], accepting: list[bool]) -> list[int]:
    """The number of each state's equivalence class, or -1 if the state cannot reach a match."""
    incoming: list[Row] = [{} for _ in rows]
    for source, row in enumerate(rows):
        for target, mask in row.items():
            incoming[target][source] = mask
    block_of, blocks = _first_partition(incoming, accepting)
    _refine(block_of, blocks, incoming)
    return block_of


def redirected(row: Row, new: list[int]) -> Row:
    """A row with each target `t` replaced by `new[t]`.

    Edges to one state are merged, and those to -1 dropped.
    """
    masks: Row = {}
    for target, mask in row.items():
        if (other := new[target]) >= 0:
            masks[other] = masks[other] | mask if other in masks else mask
    return masks


def _first_partition(incoming: list[Row], accepting: list[bool]) -> tuple[list[int], list[set[int]]]:
    """A first partition for Hopcroft's algorithm, from a search backwards from the accepting states.

    Two states share a block if the search first finds them from the same block, by the same characters. For
    literal texts, that is already almost the final partition. Dead states are left in block -1.
    """
    block_of = [0 if accepts else -1 for accepts in accepting]
    blocks = [{state for state, accepts in enumerate(accepting) if accepts}]
    for block in blocks:
        found: Row = {}
        for state in block:
            for source, mask in incoming[state].items():
                if block_of[source] < 0:
                    found[source] = found[source] | mask if source in found else mask
        numbers: dict[int, int] = {}
        for source, mask in found.items():
            if mask in numbers:
                blocks[numbers[mask]].add(source)
            else:
                numbers[mask] = len(blocks)
                blocks.append({source})
            block_of[source] = numbers[mask]
    return block_of, blocks


def _refine(block_of: list[int], blocks: list[set[int]], incoming: list[Row]) -> None:
    """Hopcroft's algorithm, in place, splitting on all characters at once: O(edges × log states)."""
    live = sum(map(len, blocks))
    # Every first block is a splitter, since edges to the dead state are left out.
    pending = list(range(len(blocks)))
    while pending and len(blocks) < live:
        into_splitter: Row = {}
        for state in blocks[pending.pop()]:
            for source, mask in incoming[state].items():
                if len(blocks[block_of[source]]) > 1:
                    into_splitter[source] = into_splitter.get(source, 0) | mask
        if not into_splitter:
            continue
        touched: dict[int, dict[int, list[int]]] = {}
        for source, mask in into_splitter.items():
            touched.setdefault(block_of[source], {}).setdefault(mask, []).append(source)
        for block, by_mask in touched.items():
            rest = blocks[block]
            if len(next(iter(by_mask.values()))) == len(rest):
                continue
            parts = [set(part) for part in by_mask.values()]
            for part in parts:
                rest -= part
            if rest:
                parts.append(rest)
            # The largest part keeps the block's number, and so its place in or out of the queue.
            parts.sort(key=len)
            blocks[block] = parts.pop()
            for part in parts:
                for state in part:
                    block_of[state] = len(blocks)
                pending.append(len(blocks))
                blocks.append(part)
