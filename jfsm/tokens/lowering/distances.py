"""Computes, for a table with a stack, the fewest tokens from each state to each exit of its frame.

The distances use only moves that are allowed whatever the frame's registers hold. What does depend on the
registers is stored separately, and the device adds it:

- Inside a key, the way on depends on which keys are still unused. After `{"na`, it may be `name` or
  `nationality`. Such a state gets a *plan* for each candidate key: an extra state, without moves, that holds
  the distances by way of that key.
- An object that still lacks required keys must go to its `key_start`, the state in which a key begins. Its
  frame *owes* the *weight* of each missing key, which is the number of tokens that writing that member takes
  from there.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8
from scipy.sparse import csgraph

from jfsm import _limits
from jfsm._progress import track
from jfsm.automata import DEAD, START
from jfsm.grammars.machine.pushdown import EndItem, Exit, Push
from jfsm.tokens.host_frames import FAR
from jfsm.tokens.lowering.byte_machine import ByteMachine
from jfsm.tokens.lowering.classes import ranges
from jfsm.tokens.lowering.graphs import distinct_edges, graph
from jfsm.tokens.lowering.outcomes import Outcomes

_NO_KEY, _UNSURE = -1, -2
# Each weight also gains this fraction of the distances that it was computed from. Any improvement in those
# then reaches the states around the object, and they record the levels of the stack that it needs.
_EPSILON = 1e-9

# Sources, targets and weights.
Edges = tuple[Int[np.ndarray, "edges"], Int[np.ndarray, "edges"], Float[np.ndarray, "edges"]]


def key_words(sets: Iterable[int], words: int) -> UInt8[np.ndarray, "sets bytes"]:
    return np.frombuffer(b"".join([keys.to_bytes(4 * words, "little") for keys in sets]), np.uint8).reshape(
        -1, 4 * words
    )


class Plans:
    """All the plans, sorted by state and then by key. As states, they are numbered from `first`."""

    def __init__(self, machine: ByteMachine, words: int, first: int) -> None:
        guarded = sorted(machine.candidates)
        sets, key_starts = (
            zip(*map(machine.candidates.__getitem__, guarded), strict=True) if guarded else ((), ())
        )
        row, self.key = np.unpackbits(key_words(sets, words), axis=1, bitorder="little").nonzero()
        self.state, self.first, self._keys = np.array(guarded, np.intp).take(row), first, 32 * words
        self._names = np.append(self.state * self._keys + self.key, np.iinfo(np.intp).max)
        # The number of required keys, by `key_start`. The required keys have the lowest numbers.
        required = np.zeros(machine.states, np.intp)
        for call in machine.actions.values():
            if isinstance(call, Push) and call.required:
                required[START + call.key_start] = call.required.bit_length()
        key_start = START + np.array(key_starts, np.intp).take(row)
        # For each plan, the plan at `key_start` that holds its key's weight, or `DEAD` if the key is not
        # required.
        self.weighed_by = self.of(key_start, self.key) * (self.key < required.take(key_start))

    def __len__(self) -> int:
        return len(self.key)

    def of(self, state: Int[np.ndarray, "n"], key: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
        """Returns the plan of each pair of a state and a key, or `DEAD` where there is none."""
        at = self._names.searchsorted(names := state * self._keys + key)
        return (self.first + at) * (self._names.take(at) == names)


class Distances(NamedTuple):
    tokens: Int[np.ndarray, "states exits+1"]  # The last column is for the `key_start`.
    levels: Int[np.ndarray, "states exits+1"]  # the free stack levels that those tokens need
    weight: Int[np.ndarray, "states"]  # of the plans at a `key_start`
    owed: Int[np.ndarray, "frames"]


class DistanceSolver:
    """Finds the distances as shortest paths, backwards from the exits."""

    def __init__(
        self, machine: ByteMachine, outcomes: Outcomes, returned: Int[np.ndarray, "frames exits"], words: int
    ) -> None:
        """The plans are numbered after the outcomes, so `outcomes` must gain no states after this."""
        self._machine, self._outcomes, self._returned = machine, outcomes, returned
        self._exits = [outcomes.pop(exit_, 0) for exit_ in range(returned.shape[1])]
        self.plans = Plans(machine, words, outcomes.states)
        self.states = outcomes.states + len(self.plans)
        _limits.check("max_states", self.states, "The number of states in this table")
        _limits.check(
            "max_table_bytes", 24 * self.states * len(self._exits), "The memory to build the token table"
        )
        self.push = np.fromiter(outcomes.pushes.values(), np.intp, len(outcomes.pushes))
        self.frame, self.inner = np.array(list(outcomes.pushes), np.intp).reshape(-1, 2).T
        self.update = np.fromiter(outcomes.updates.values(), np.intp, len(outcomes.updates))
        self.then = np.arange(self.states)
        self.then[self.update] = [state for _, state in outcomes.updates]
        self._key_starts = {
            number: machine.state_of(call.key_start)
            for number, frame in enumerate(outcomes.frames.key)
            if frame and isinstance(call := machine.actions[frame.call], Push) and call.required
        }

    def measure(self, source: Int[np.ndarray, "moves"], target: Int[np.ndarray, "moves"]) -> Distances:
        edges = [*self._of_moves(source, target), *self._of_items(), *self._of_goals()]
        is_usable = np.ones(self.states, bool)
        # A push uses the first plan that its keys allow. If the vocabulary cannot spell that one, the search
        # runs again without it.
        while True:
            routes = self._routes(is_usable)
            distances = self._shortest(edges, *routes)
            is_usable = distances.tokens.min(axis=1) < FAR
            if is_usable[routes[1][len(self.push) :]].all():
                return distances

    def _of_moves(self, source: Int[np.ndarray, "moves"], target: Int[np.ndarray, "moves"]) -> list[Edges]:
        machine, plans = self._machine, self.plans
        source, target = distinct_edges(source, target, self.states)
        if machine.has_items:
            source, target = (each[~machine.is_item[source]] for each in (source, target))
        key = np.full(self.states, _NO_KEY)
        key[self.update] = [
            _UNSURE
            if each.spends or each.steps or each.unsure.bit_count() > 1
            else each.unsure.bit_length() - 1
            for each, _ in self._outcomes.updates
        ]
        key, then = key.take(target), self.then.take(target)
        is_sure, takes = key == _NO_KEY, (key >= 0).nonzero()[0]
        counts = np.bincount(plans.state, minlength=self.states)
        on = (is_sure & (counts.take(source) > 0)).nonzero()[0]
        first, counts = (counts.cumsum() - counts).take(target.take(on)), counts.take(target.take(on))
        later = ranges(first, counts)
        tails = [source.compress(is_sure), plans.of(source.take(takes), key.take(takes))]
        tails.append(plans.of(source.take(on).repeat(counts), plans.key.take(later)))
        heads = then.compress(is_sure), then.take(takes), plans.first + later
        return [(tail, head, np.ones(len(tail))) for tail, head in zip(tails, heads, strict=True)]

    def _of_items(self) -> list[Edges]:
        """Returns the edges through distinct items, which count a token for each byte.

        An earlier item may rule out any longer token, so no distance can rely on one.
        """
        machine, edges = self._machine, list[Edges]()
        for piece, shifts in machine.shifts.items():
            for shift in shifts.tolist() if piece.items else ():
                assert piece.items
                inside = START + np.flatnonzero(~piece.dfa.accepting[START:])
                enters = (machine.dfa.target >= shift + START) & (
                    machine.dfa.target < shift + piece.dfa.states
                )
                sources = [machine.dfa.source[enters]]
                sources += [
                    s[(t >= shift + START) & (t < shift + piece.dfa.states)]
                    for s, t in machine.dfa.specials.values()
                ]
                before = np.setdiff1d(np.concatenate(sources), inside + shift)
                states = np.concatenate([inside + shift, before])
                length = np.concatenate(
                    [piece.items.length[inside], np.full(len(before), piece.items.length[START])]
                )
                for end in np.flatnonzero(piece.dfa.accepting).tolist():
                    record = machine.actions[machine.resolved[end + shift]]
                    assert isinstance(record, EndItem)
                    action = machine.actions.get(then := machine.state_of(record.then))
                    if action is None or isinstance(action, Exit):  # A comma that is counted is never needed.
                        reserve = 0 if record.is_last else (record.earlier + 1) * machine.detour
                        head = np.full(len(states), then if action is None else self._exits[action.number])
                        edges.append((states, head, (length + reserve).astype(float)))
        return edges

    def _of_goals(self) -> list[Edges]:
        """Returns the edges to the goals.

        A match counts as exit 0 of the bottom frame. One extra node stands for all the `key_start` states.
        """
        goals = (
            (self._machine.dfa.accepting.nonzero()[0], self._exits[0]),
            (set(self._key_starts.values()), self.states),
        )
        return [
            (np.fromiter(own, np.intp), np.full(len(own), goal), np.zeros(len(own))) for own, goal in goals
        ]

    def _routes(self, is_usable: Bool[np.ndarray, "states"]) -> tuple[Int[np.ndarray, "routes"], ...]:
        """Lists the ways out of each pushed frame: from its inner state, and by way of a plan.

        Returns three arrays, with each route's push, its first state, and the plan that holds its key's
        weight if that key is required.
        """
        frames, candidates, found = self._outcomes.frames.key, self._machine.candidates, []
        for index, (frame, inner) in enumerate(self._outcomes.pushes if candidates else ()):
            if inner in candidates and (pushed := frames[frame]):
                plan = self.plans.first + int(self.plans.state.searchsorted(inner))
                for rank, key in enumerate(bits_of(candidates[inner][0])):
                    if pushed.keys >> key & 1 and is_usable[plan + rank]:
                        found.append((index, plan + rank))
                        break
        (pushes, plans), own = np.array(found, np.intp).reshape(-1, 2).T, np.arange(len(self.push))
        paid = np.concatenate([np.zeros_like(own), self.plans.weighed_by.take(plans - self.plans.first)])
        return np.concatenate([own, pushes]), np.concatenate([self.inner, plans]), paid

    def _shortest(
        self,
        edges: list[Edges],
        push: Int[np.ndarray, "routes"],
        state: Int[np.ndarray, "routes"],
        paid: Int[np.ndarray, "routes"],
    ) -> Distances:
        """Runs Dijkstra's algorithm in rounds, until the distances stop changing.

        A push is an edge to the state that its frame returns to, and its cost is the distance to that exit.
        Each round takes those costs from the round before, so it allows one more level of nesting.
        """
        frames, nodes, exits = self._outcomes.frames.key, self.states + 1, len(self._exits)
        lacking = {number: frame.missing for number, frame in enumerate(frames) if frame}
        missing = [(n, start, key) for n, start in self._key_starts.items() for key in bits_of(lacking[n])]
        owing_frame, key_start, key = np.array(missing, np.intp).reshape(-1, 3).T
        owed_plan, frame = self.plans.of(key_start, key), self.frame.take(push)
        owes = (np.bincount(owing_frame, minlength=len(frames)).take(frame) > (paid != DEAD))[:, None]

        calls = (self._returned.take(frame, axis=0) * nodes + self.push.take(push)[:, None]).ravel()
        names = np.concatenate([calls, *(head * nodes + tail for tail, head, _ in edges)])
        names, place = np.unique(names, return_inverse=True)
        fixed = np.full(len(names), np.inf)
        np.minimum.at(fixed, place[len(calls) :], np.concatenate([weight for *_, weight in edges]))
        fixed[(names < nodes) | (names % nodes == DEAD)] = np.inf
        backwards = graph(names // nodes, names % nodes, fixed, nodes)
        place, is_live = place[: len(calls)], calls >= nodes
        goals = [*self._exits, self.states]
        tokens, levels = np.full((nodes, exits + 1), np.inf), np.zeros((nodes, exits + 1), np.int32)
        for level in track(iter(range(FAR)), "measuring distances"):
            found = csgraph.dijkstra(backwards, indices=goals if self._key_starts else goals[:-1]).T
            levels[:, : found.shape[1]][found < tokens[:, : found.shape[1]]] = level
            tokens[:, : found.shape[1]] = found
            ways = tokens[:, (0, -1)].clip(max=FAR)
            weight = np.floor(ways.max(axis=1)) + _EPSILON * ways.sum(axis=1) * (ways.max(axis=1) < FAR)
            owed = np.bincount(owing_frame, weight.take(owed_plan), len(frames))
            by_keys = tokens[state, -1] + owed.take(frame) - weight.take(paid) * (paid != DEAD)
            cost = np.where(owes, np.where(by_keys < FAR / 2, by_keys, np.inf)[:, None], tokens[state, :-1])
            data = fixed.copy()
            np.minimum.at(data, place.compress(is_live), cost.ravel().compress(is_live))
            if np.array_equal(data, backwards.data):
                break
            backwards.data = data
        tokens, weight, owed = (
            each.clip(max=FAR).astype(np.int32) for each in (tokens[:-1], weight[:-1], owed)
        )
        return Distances(tokens, levels[:-1], weight, owed)


def bits_of(mask: int) -> list[int]:
    return [bit for bit, digit in enumerate(reversed(f"{mask:b}")) if digit == "1"]
