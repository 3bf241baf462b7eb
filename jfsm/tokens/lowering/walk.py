"""Follows tokens one by one: from the states that allow few of them, and from the stops of regions.

This is a breadth-first search of the automaton and the `Forest` together. Its frontier is an array with a
column for each live path. A column holds a group of origin states, a node of the forest, and the arguments of
`Outcomes.outcome`. Each round takes every column one byte further, so the work is proportional to the paths
that stay alive.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jfsm import _limits
from jfsm._progress import track
from jfsm.automata import DEAD
from jfsm.tokens.lowering.byte_machine import ByteMachine
from jfsm.tokens.lowering.byte_table import byte_steps
from jfsm.tokens.lowering.classes import ranges
from jfsm.tokens.lowering.graphs import distinct_columns
from jfsm.tokens.lowering.items import BITS, NAMED, inverse, node_hashes
from jfsm.tokens.lowering.outcomes import POPPED, Outcomes
from jfsm.tokens.lowering.remainders import NO_TEXT, Forest
from jfsm.tokens.lowering.special_edges import SpecialEdges
from jfsm.tokens.vocabulary import Vocabulary

GROUP, NODE, STATE, CHANGE, SPENT, FACTOR, TERM = range(7)
# If more tokens than this go from an item's head into its tail, they share classes, and the device tests each
# token's hash.
_MOST_WHOLE_TOKENS = 1024


class Walked(NamedTuple):
    moves: Int[np.ndarray, "3 moves"]  # a group, a token and a state of the table
    resumes: Int[np.ndarray, "3 resumes"]  # a return state, a remainder and a state of the table
    remainders: int  # how many there are, after dropping those that lead nowhere
    most_pops: int
    has_whole_tokens: bool


class Walk:
    """One search. Call the `start_` methods and `take_named` to add its starting points, then `finish`.

    Group `s` holds only state `s`. The groups of the regions are numbered after those.
    """

    def __init__(
        self, machine: ByteMachine, outcomes: Outcomes, forest: Forest, vocabulary: Vocabulary
    ) -> None:
        self._machine, self._outcomes, self._forest, self._vocabulary = machine, outcomes, forest, vocabulary
        self._rows = TERM + 1 if machine.has_items else SPENT + 1
        self._frontier: list[Int[np.ndarray, "rows n"]] = []
        self._head_groups: list[int] = []
        self._named: list[Int[np.ndarray, "3 _"]] = []
        self._first_edge = machine.dfa.source.searchsorted(np.arange(machine.states + 1))

    def start_at(self, states: Int[np.ndarray, "origins"], *, are_remainders: bool) -> None:
        dfa, first = self._machine.dfa, self._first_edge
        edge = ranges(first.take(states), first.take(states + 1) - first.take(states))
        widths = dfa.high.take(edge) - (low := dfa.low.take(edge)) + 1
        byte, edge = ranges(low.astype(np.intp), widths), edge.repeat(widths)
        node = self._forest.root_child[int(are_remainders)].take(byte)
        edge, node = edge.compress(node), node.compress(node)
        self._frontier.append(
            self._stepped(self._columns(dfa.source.take(edge)), node, dfa.target.take(edge))
        )

    def start_at_stops(
        self,
        group: Int[np.ndarray, "stops"],
        origin: Int[np.ndarray, "stops"],
        node: Int[np.ndarray, "stops"],
        stop: Int[np.ndarray, "stops"],
        change_and_cost: Int[np.ndarray, "2 stops"],
    ) -> None:
        """Goes on with the tokens that a region left at its stops. `origin` is any member of the group."""
        columns, machine = self._columns(origin), self._machine
        columns[GROUP], columns[NODE], columns[STATE] = group, node, stop
        columns[CHANGE : SPENT + 1] += change_and_cost
        # The byte that follows an item is not a part of it.
        if machine.has_items and machine.is_item[origin].any():
            head = np.where(machine.is_item[stop], node, self._vocabulary._trie.parent[node])
            columns[FACTOR:] = node_hashes(self._vocabulary)[:, head]
            self._head_groups += np.unique(group).tolist()
        self._frontier.append(columns)

    def take_named(
        self,
        tokens: Int[np.ndarray, "tokens"],
        source: Int[np.ndarray, "edges"],
        target: Int[np.ndarray, "edges"],
    ) -> None:
        """Adds the moves of tokens that are taken as a symbol, so they have no bytes to follow."""
        outcomes = self._outcomes
        columns = self._stepped(
            self._columns(source), np.zeros_like(source), target, np.full(len(source), NAMED)
        )
        for group, _, *place in columns.T.tolist():
            state, change, *more = outcomes.take_actions(*place)
            if state != DEAD:
                final = (
                    outcomes.popped(change, 0) if state == POPPED else outcomes.outcome(state, change, *more)
                )
                self._named.append(np.stack(np.broadcast_arrays(group, tokens, final)))

    def finish(self, named: SpecialEdges) -> Walked:
        forest, size, columns = self._forest, len(self._vocabulary), self._run()
        text, state = forest.text.take(columns[NODE]), columns[STATE]
        ended = columns.take(at := ((text != NO_TEXT) & (state > POPPED)).nonzero()[0], axis=1)
        has_whole_tokens = self._machine.has_items and self._mark_whole_tokens(ended)
        text, target = text.take(at), ended[STATE].copy()
        has_effect = ended[CHANGE] | ended[SPENT] != 0
        if self._machine.has_counters or self._machine.has_items:
            has_effect |= (self._machine.need.take(target) > 0) | self._machine.is_item.take(target)
        at = has_effect.nonzero()[0]
        target[at] = _each_distinct(ended[STATE:].take(at, axis=1), self._outcomes.outcome)
        popped = columns.take((state == POPPED).nonzero()[0], axis=1)

        pops = self._pops_in_remainders(text.compress(target != DEAD), popped[NODE])
        remainder_number = (pops >= 0).cumsum() - 1
        cuts = np.array(forest.cuts).compress(pops.take(forest.cuts.remainder) >= 0, axis=1)
        first = cuts[0].searchsorted(popped[NODE])
        counts = cuts[0].searchsorted(popped[NODE], "right") - first
        _, popped_text, remainder = cuts.take(ranges(first, counts), axis=1)
        keys = np.stack([popped[CHANGE].repeat(counts), remainder_number.take(remainder)])
        moves = np.stack(
            [
                np.concatenate([ended[GROUP], popped[GROUP].repeat(counts)]),
                np.concatenate([text, popped_text]),
                np.concatenate([target, _each_distinct(keys, self._outcomes.popped)]),
            ]
        )
        is_live, is_remainder = moves[2] != DEAD, moves[1] >= size
        resumes = moves.compress(is_live & is_remainder, axis=1)
        resumes[1] = remainder_number.take(resumes[1] - size)
        moves = moves.compress(is_live & ~is_remainder, axis=1)
        if self._machine.dfa.specials:
            moves = np.hstack([named.text_moves(moves, forest.duplicates), *self._named])
        return Walked(moves, resumes, int(remainder_number[-1]) + 1, 1 + int(pops.max()), has_whole_tokens)

    def _run(self) -> Int[np.ndarray, "rows n"]:
        """Returns every column that the frontier ever holds, each after its actions have been taken."""
        machine, forest, frontier = self._machine, self._forest, np.hstack(self._frontier)
        byte_class, step = byte_steps(machine.dfa)
        row_of_byte = np.frombuffer(byte_class, np.uint8).astype(np.intp) * machine.states
        found, held = [], 0
        for _ in track(range(len(self._vocabulary._trie.levels) + 1), "following the tokens"):
            counts = forest.children.take(frontier[NODE])
            if len(acting := machine.is_action.take(frontier[STATE]).nonzero()[0]):
                places = frontier[STATE:].take(acting, axis=1)
                first, number = distinct_columns(places)
                results = np.array(
                    [self._outcomes.take_actions(*place) for place in places.T[first].tolist()]
                )
                frontier[STATE:, acting] = results.T.take(number, axis=1)
                counts *= frontier[STATE] > POPPED
            found.append(frontier)
            held += frontier.nbytes
            _limits.check(
                "max_table_bytes", held + 16 * int(counts.sum()), "The memory to build the token table"
            )
            parent = np.arange(len(counts)).repeat(counts)
            node = ranges(forest.first_child.take(frontier[NODE]), counts)
            target = step.ravel().take(
                row_of_byte.take(forest.byte.take(node)) + frontier[STATE].take(parent)
            )
            if not len(alive := target.nonzero()[0]):
                break
            frontier = self._stepped(
                frontier.take(parent.take(alive), axis=1), node.take(alive), target.take(alive)
            )
        return np.hstack(found)

    def _columns(self, origins: Int[np.ndarray, "n"]) -> Int[np.ndarray, "rows n"]:
        """Makes columns that have read no byte yet.

        `SPENT` starts at minus the state's `need`, because the device stores a counter with that taken off.
        """
        columns = np.zeros((self._rows, len(origins)), np.intp)
        columns[GROUP] = columns[STATE] = origins
        columns[FACTOR:TERM] = 1
        if self._machine.has_counters:
            columns[SPENT] = -self._machine.need.take(origins)
        return columns

    def _stepped(
        self,
        columns: Int[np.ndarray, "rows n"],
        node: Int[np.ndarray, "n"],
        target: Int[np.ndarray, "n"],
        byte: Int[np.ndarray, "n"] | None = None,
    ) -> Int[np.ndarray, "rows n"]:
        """Advances the columns by one byte, in place."""
        machine = self._machine
        if machine.has_counters:
            columns[SPENT] += machine.counts.take(target)
        if machine.has_items:
            byte = self._forest.byte.take(node) if byte is None else byte
            columns[FACTOR:] = machine.numbered(columns[FACTOR:], columns[STATE], byte, target)
        columns[NODE], columns[STATE] = node, target
        return columns

    def _mark_whole_tokens(self, ended: Int[np.ndarray, "rows n"]) -> bool:
        """Lets the tokens that go from an item's head into its tail share classes, if there are many.

        Each such token has its own factor and term. This splits them into the hash of the whole token, which
        the device looks up, and a step that depends only on the token's bytes in the tail. Returns whether it
        did so.
        """
        in_heads = np.isin(ended[GROUP], self._head_groups) & (ended[CHANGE] == 0)
        at = (in_heads & (self._machine.tail[ended[STATE]] > 0)).nonzero()[0]
        if len(at) <= _MOST_WHOLE_TOKENS:
            return False
        whole = node_hashes(self._vocabulary).take(ended[NODE, at], axis=1)
        factor = ended[FACTOR, at] * inverse(whole[0]) & BITS
        ended[FACTOR, at], ended[TERM, at] = -factor, ended[TERM, at] - whole[1] * factor & BITS
        return True

    def _pops_in_remainders(
        self, ended: Int[np.ndarray, "n"], popped: Int[np.ndarray, "m"]
    ) -> Int[np.ndarray, "remainders"]:
        """Returns the most frames that each remainder pops, or -1 if it leads nowhere.

        `ended` holds the texts that the walk finished, and `popped` the nodes at which it met a pop.
        """
        forest, size = self._forest, len(self._vocabulary)
        pops = np.full(forest.remainders, -1)
        pops[0] = pops[ended.compress(ended >= size) - size] = 0
        is_popped = np.zeros(len(forest.byte) - forest.remainder_root, bool)
        is_popped[popped.compress(popped > forest.remainder_root) - forest.remainder_root] = True
        node, text, remainder = np.array(forest.cuts)[
            :, forest.cuts.node.searchsorted(forest.remainder_root) :
        ]
        at = is_popped.take(node - forest.remainder_root).nonzero()[0]
        text, remainder = text.take(at) - size, remainder.take(at)
        while len(deeper := ((after := pops.take(remainder)) >= pops.take(text).clip(0)).nonzero()[0]):
            np.maximum.at(pops, text.take(deeper), after.take(deeper) + 1)
        return pops


def _each_distinct(
    columns: Int[np.ndarray, "arguments n"], function: Callable[..., int]
) -> Int[np.ndarray, "n"]:
    """Calls the function once for each distinct column."""
    first, number = distinct_columns(columns)
    return np.array([function(*column) for column in columns.T[first].tolist()], np.intp).take(number)
