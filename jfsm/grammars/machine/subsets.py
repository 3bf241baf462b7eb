"""The subset construction with a stack.

A state is a set of *threads*, one for each way to read the text so far. A thread that enters a box keeps the
place to return to in a short stack of its own. Once all the threads have one, their stacks move to the
shared one together, as a *frame*. Once any thread leaves the box that it was in then, the frame is popped,
and the other threads take their stacks back. So readings need not agree on where boxes begin and end. They
are cut only if they disagree by more levels than their own stacks hold.
"""

from collections.abc import Hashable

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.numbering import Numbering
from jfsm.grammars.machine.pushdown import NO_STATE
from jfsm.grammars.machine.reader import Place, Reader
from jfsm.grammars.machine.reduction import Graph
from jfsm.grammars.machine.words import Words
from jfsm.grammars.rules.network import Network

Stack = tuple[tuple[int, int], ...]  # the rules and the states to return to
# The origin says which of the top frame's stacks are the thread's. Without a stack, it has left their box.
Thread = tuple[Hashable, Stack | None, Place]
Subset = tuple[int, ...]
Frame = dict[Hashable, list[tuple[Hashable, Stack]]]  # by origin: the stacks, each with the origin before

_ACCEPT = 1  # the bit that stands for a match among the exits
_RESERVED = -(1 << 62)


def determinize_boxes(network: Network, depth: int, words: Words, budget: Budget) -> tuple[Graph, list[str]]:
    """For a flat network. Also names the boxes that were cut, for a thread's stack being `depth` deep."""
    construction = _PushdownConstruction(network, depth, words, budget)
    return construction.run(), list(construction.cut)


class _PushdownConstruction:
    def __init__(self, network: Network, depth: int, words: Words, budget: Budget) -> None:
        self._network, self._depth, self._budget = network, depth, budget
        self._reader = Reader(network, budget, words.whole)
        self._words = words
        self.cut: dict[str, None] = {}
        self._numbers = Numbering[Thread]()
        self._threads = self._numbers.key
        self._steps: dict[int, tuple[bool, list[tuple[int, Subset]]]] = {}
        self._graph = Graph(self._reader.alphabet, [], [], {}, {}, [])
        self._subsets: list[Subset] = []
        self._plain: dict[Subset, int] = {}
        self._targets: dict[Subset, int] = {}
        self._frames: dict[int, Frame] = {}
        self._unexplored: list[int] = []
        # Which returns are needed depends on the exits that each state can reach, as bits.
        self._reach: list[int] = []
        self._sources: list[list[int]] = []
        self._calls_of: dict[int, list[int]] = {}
        self._gains: dict[int, int] = {}

    def run(self) -> Graph:
        network, graph = self._network, self._graph
        has_text = network.rules[network.root].dfa.states
        self._state((self._thread(None, (), Place(network.root, 0)),) if has_text else ())
        while self._unexplored or self._gains:
            while self._unexplored:
                self._explore(self._unexplored.pop())
            gains, self._gains = self._gains, {}
            for state, exits in gains.items():
                self._spread(state, exits & ~self._reach[state])
        live = self._reach
        graph.rows[:] = [{to: mask for to, mask in row.items() if live[to]} for row in graph.rows]
        for returns in graph.returns.values():
            returns.update({exit_: NO_STATE for exit_, to in returns.items() if not live[to]})
        return graph

    def _explore(self, state: int) -> None:
        subset, row = self._subsets[state], self._graph.rows[state]
        steps = [self._steps.get(thread) or self._step(thread) for thread in subset]
        moves = steps[0][1] if len(steps) == 1 else self._disjoint([move for _, own in steps for move in own])
        for mask, threads in moves:
            target = self._known_target(threads)
            row[target] = row.get(target, 0) | mask
        for target in row:
            self._link(state, target)
        self._budget.spend(25 + 4 * len(moves))
        if any(accepts for accepts, _ in steps):
            self._graph.accepting[state] = True
            self._gains[state] = self._gains.get(state, 0) | _ACCEPT

    def _disjoint(self, moves: list[tuple[int, Subset]]) -> list[tuple[int, Subset]]:
        parts = self._reader.alphabet.split(moves)
        return [(mask, tuple(sorted(set(threads)))) for mask, threads in parts.items()]

    def _step(self, thread: int) -> tuple[bool, list[tuple[int, Subset]]]:
        """Whether a thread accepts, and the threads that it becomes by each character."""
        origin, own_stack, own_place = self._threads[thread]
        assert own_stack is not None
        accepts, moves, reached = False, [], [(own_stack, own_place)]
        for stack, place in reached:
            options = self._reader.options(place)
            accepts |= options.ends and place.rule == self._network.root and self._reader.may_stop(place)
            reached += [(stack, seam) for seam in options.seams if (stack, seam) not in reached]
            for start, state in options.calls:
                if self._fits(deeper := (*stack, (place.rule, state)), start):
                    reached.append((deeper, start))
            for mask, places in options.moves:
                if threads := [each for after in places for each in self._arrive(origin, stack, after)]:
                    moves.append((mask, tuple(threads)))
            self._budget.spend(5 + 6 * len(options.moves))
        step = self._steps[thread] = accepts, self._disjoint(moves)
        return step

    def _arrive(self, origin: Hashable, stack: Stack, place: Place) -> list[int]:
        """The threads for a place that a character has led to: one that stays, and one that leaves its box.

        Those that have just read a name are written ~thread, and give way if `_RESERVED` is beside them.
        """
        terminal, place = place.terminal, place if self._reader.is_reading(place) else Place(*place[:3])
        if terminal != place.terminal and terminal in self._words.names:
            return [~thread for thread in self._arrive(origin, stack, place)]
        if terminal != place.terminal and terminal in self._words.reserved:
            return [_RESERVED, *self._arrive(origin, stack, place)]
        if place.rule == self._network.root or not self._reader.ends(place):
            return [self._thread(origin, stack, place)]
        options = self._reader.options(place)
        threads = [self._thread(origin, stack, place)] if options.moves or options.calls else []
        if stack:
            return [*threads, self._thread(origin, stack[:-1], Place(*stack[-1], place.situation))]
        return [*threads, self._thread(origin, None, Place(place.rule, 0, place.situation))]

    def _fits(self, stack: Stack, place: Place) -> bool:
        if len(stack) > self._depth:
            self.cut[self._network.rules[place.rule].name] = None
        return len(stack) <= self._depth

    def _thread(self, origin: Hashable, stack: Stack | None, place: Place) -> int:
        return self._numbers[origin, stack, place]

    def _known_target(self, subset: Subset) -> int:
        if subset not in self._targets:
            self._targets[subset] = self._target(subset)
        return self._targets[subset]

    def _target(self, subset: Subset) -> int:
        """The state of some threads that have just read a character."""
        if subset[0] < 0:
            kept = {max(each, ~each) for each in subset if each >= 0 or subset[0] != _RESERVED}
            return self._known_target(tuple(sorted(kept)))
        stacks = [self._threads[thread][1] for thread in subset]
        self._budget.spend(5 + len(subset))
        if None in stacks:
            state = self._new_state(subset)
            self._graph.exits.append(state)
            self._gains[state] = _ACCEPT << len(self._graph.exits)
            return state
        return self._call(subset) if all(stacks) else self._state(subset)

    def _call(self, subset: Subset) -> int:
        insides: dict[tuple[Hashable, Stack, int], list[Place]] = {}
        for origin, stack, place in map(self._threads.__getitem__, subset):
            assert stack
            insides.setdefault((origin, stack, place.rule), []).append(place)
        # An origin is a box, so that all its callers share its states, unless it was entered at two points.
        ranks: dict[int, list[set[Place]]] = {}
        frame: Frame = {}
        threads: set[int] = set()
        for (before, stack, box), places in sorted(insides.items(), key=lambda pair: sorted(pair[1])):
            if set(places) not in ranks.setdefault(box, []):
                ranks[box].append(set(places))
            origin = box, ranks[box].index(set(places))
            frame.setdefault(origin, []).append((before, stack))
            threads.update(self._thread(origin, (), place) for place in places)
        self._budget.spend(20 * len(subset))
        state, entry = self._new_state(subset), self._state(tuple(sorted(threads)))
        self._frames[state], self._graph.entries[state], self._graph.returns[state] = frame, entry, {}
        self._calls_of.setdefault(entry, []).append(state)
        self._add_returns(state, self._reach[entry])
        return state

    def _add_returns(self, call: int, exits: int) -> None:
        while exits:
            bit = exits.bit_length() - 1
            exits ^= 1 << bit
            exit_, threads = self._graph.exits[bit - 1], set[int]()
            for origin, stack, place in map(self._threads.__getitem__, self._subsets[exit_]):
                for before, below in self._frames[call][origin]:
                    if stack is None:
                        threads.add(self._thread(before, below[:-1], Place(*below[-1], place.situation)))
                    elif self._fits(below + stack, place):
                        threads.add(self._thread(before, below + stack, place))
            self._budget.spend(10 + 8 * len(threads))
            target = self._graph.returns[call][exit_] = self._state(tuple(sorted(threads)))
            self._link(call, target)

    def _state(self, subset: Subset) -> int:
        if subset not in self._plain:
            self._plain[subset] = self._new_state(subset)
            self._unexplored.append(self._plain[subset])
        return self._plain[subset]

    def _new_state(self, subset: Subset) -> int:
        self._subsets.append(subset)
        self._graph.rows.append({})
        self._graph.accepting.append(False)
        self._reach.append(0)
        self._sources.append([])
        self._budget.check_states(len(self._subsets))
        return len(self._subsets) - 1

    def _link(self, source: int, target: int) -> None:
        self._sources[target].append(source)
        if self._reach[target]:
            self._gains[source] = self._gains.get(source, 0) | self._reach[target]

    def _spread(self, state: int, exits: int) -> None:
        """Records that a state reaches more exits."""
        if exits:
            self._reach[state] |= exits
            self._budget.spend(2 + len(self._sources[state]) // 2)
            for source in self._sources[state]:
                if exits & ~self._reach[source]:
                    self._gains[source] = self._gains.get(source, 0) | exits
            for call in self._calls_of.get(state, ()):
                self._add_returns(call, exits)
