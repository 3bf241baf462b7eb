"""The subset construction for grammars, which gives a deterministic pushdown automaton.

A state is a set of *threads*, one for each way to parse the text so far. The automaton has a single stack,
but its threads may disagree on where a box (a bracketed rule: see `rules/boxes.py`) begins and ends. So:

- A thread that enters a box pushes its return address on a short private stack, which is part of the state.
- Once every thread has a return address, all the private stacks move to the real stack as one *frame*.
- Once any thread returns from the box that it was in at that push, the frame is popped, and the other threads
  take their private stacks back. The state that causes the pop is called an *exit*.

For example, if one parse takes `(` as a bracket and another as plain text, nothing is pushed until the second
parse fails or enters a box too. A parse is lost only if its private stack would grow past the depth limit.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jfsm.automata.core.budget import Budget
from jfsm.grammars.machine.lexer import START
from jfsm.grammars.machine.pushdown import NO_STATE
from jfsm.grammars.machine.reader import Reader
from jfsm.grammars.machine.reduction import Graph
from jfsm.grammars.machine.scanning import NO_TERMINAL, Label, Scan, Scanner, Source
from jfsm.grammars.machine.stacks import EMPTY_STACK, Stacks
from jfsm.grammars.machine.words import Words
from jfsm.grammars.rules.network import Network

# A thread is an origin, a private stack, a rule and a state of that rule. The origin is a key into the top
# frame, which tells the thread which of the saved stacks are its own.
Thread = tuple[Hashable, int, int, int]
# The numbers of the threads that share a scan. While they read a terminal, they hold the states after it.
Group = frozenset[int]
Subset = tuple[Any, ...]  # the number of a tuple of scans, followed by one group for each scan
# For each origin: the private stacks that were saved, each with the origin that its thread had before.
Frame = dict[Hashable, list[tuple[Hashable, int]]]

_ACCEPT = 1  # in a set of exits, the bit that stands for accepting the text
_RETURNED = -1  # replaces the stack of a thread that has returned from the top frame's box
_BOUNDARY: Label = 0  # the edge between two joined grammars, which reads no character
_BETWEEN_GRAMMARS: Scan = (START, NO_TERMINAL)


class _GroupEdges(NamedTuple):
    """The edges that a group can take when it is between two terminals."""

    accepts: bool
    labels: tuple[Label, ...]
    targets: list[Group]  # two groups for each label, in the order that a `ScanPlan` expects
    past_boundaries: Group


def determinize_boxes(network: Network, depth: int, words: Words, budget: Budget) -> tuple[Graph, list[str]]:
    """Determinises a flattened network. Private stacks may be `depth` deep.

    Also returns the names of the boxes that lost texts to that limit.
    """
    construction = _PushdownConstruction(network, depth, words, budget)
    return construction.run(), list(construction.cut)


class _PushdownConstruction:
    def __init__(self, network: Network, depth: int, words: Words, budget: Budget) -> None:
        self._network, self._depth, self._budget = network, depth, budget
        self._reader = Reader(network, budget, words.unsplittable)
        self._scanner, self._stacks = Scanner(self._reader, words, budget), Stacks(budget)
        self.cut: dict[str, None] = {}
        self._numbers: dict[Thread, int] = {}
        self._threads: list[Thread] = []
        self._stackless: set[int] = set()
        self._returned: set[int] = set()
        self._steps: dict[int, tuple[bool, dict[Label, list[int]]]] = {}
        self._edges: dict[Group, _GroupEdges] = {}
        self._arrivals: dict[Group, Group] = {}
        self._graph = Graph(self._reader.alphabet, [], [], {}, {}, [])
        self._subsets: list[Subset] = []
        self._plain: dict[Subset, int] = {}
        self._targets: dict[Subset, int] = {}
        self._frames: dict[int, Frame] = {}
        self._unexplored: list[int] = []
        # A push needs a return state for each exit that can be reached after it. So the exits that each state
        # can reach are tracked as bits, and propagated backwards until nothing changes.
        self._reachable_exits: list[int] = []
        self._sources: list[list[int]] = []
        self._calls_of: dict[int, list[int]] = {}
        self._new_exits: dict[int, int] = {}

    def run(self) -> Graph:
        network, graph = self._network, self._graph
        has_text = network.rules[network.root].dfa.states
        start = self._thread(None, EMPTY_STACK, network.root, 0)
        self._state(self._subset([(_BETWEEN_GRAMMARS, start)] if has_text else []))
        while self._unexplored or self._new_exits:
            while self._unexplored:
                self._explore(self._unexplored.pop())
            new_exits, self._new_exits = self._new_exits, {}
            for state, exits in new_exits.items():
                self._propagate(state, exits & ~self._reachable_exits[state])
        live = self._reachable_exits
        graph.rows[:] = [{to: mask for to, mask in row.items() if live[to]} for row in graph.rows]
        for returns in graph.returns.values():
            returns.update({exit_: NO_STATE for exit_, to in returns.items() if not live[to]})
        return graph

    def _explore(self, state: int) -> None:
        number, *groups = self._subsets[state]
        scan_groups = list(zip(self._scanner.scans.key[number], groups, strict=True))
        sources, targets = list[Source](), list[Group]()
        for scan, group in scan_groups:
            if scan[1] != NO_TERMINAL:
                sources.append((scan, (~scan[1],)))
                targets += group, self._arrivals.get(group) or self._arrive(group)
                continue
            edges = self._edges.get(group) or self._step(group)
            sources.append((scan, edges.labels))
            targets += edges.targets
            if (edges.accepts or edges.past_boundaries) and self._reader.may_stop(scan[0]):
                if edges.accepts:
                    self._graph.accepting[state] = True
                    self._new_exits[state] = self._new_exits.get(state, 0) | _ACCEPT
                if edges.past_boundaries and (_BETWEEN_GRAMMARS, edges.past_boundaries) not in scan_groups:
                    scan_groups.append((_BETWEEN_GRAMMARS, edges.past_boundaries))
        unions, moves, work = self._scanner[tuple(sources)]
        row, group_at = self._graph.rows[state], targets.__getitem__
        for places in unions:
            targets.append(union := frozenset().union(*map(group_at, places)))
            work += len(places) + len(union) // 2
        for mask, number, places in moves:
            subset = number, *map(group_at, places)
            if (target := self._targets.get(subset)) is None:
                target = self._targets[subset] = self._target(subset)
            if target in row:
                row[target] |= mask
            else:
                row[target] = mask
                self._link(state, target)
        self._budget.spend(25 + work)

    def _step(self, group: Group) -> _GroupEdges:
        steps = [self._steps.get(thread) or self._step_alone(thread) for thread in group]
        accepts, targets = steps[0] if len(steps) == 1 else (False, {})
        for own_accepts, own in steps if len(steps) > 1 else ():
            accepts |= own_accepts
            self._budget.spend(1 + 2 * len(own))
            for label, threads in own.items():
                targets.setdefault(label, []).extend(threads)
        labels = tuple(sorted(targets.keys() - {_BOUNDARY}))
        edges = self._edges[group] = _GroupEdges(accepts, labels, [], frozenset(targets.get(_BOUNDARY, ())))
        for label in labels:
            target = frozenset(targets[label])
            edges.targets.extend((target, self._arrivals.get(target) or self._arrive(target)))
        return edges

    def _step_alone(self, thread: int) -> tuple[bool, dict[Label, list[int]]]:
        """Whether a thread accepts, and the threads that each label leads to, entering boxes as needed."""
        network, masks = self._network, self._reader.alphabet.masks
        accepts, targets, reached = False, dict[Label, list[int]](), [self._threads[thread]]
        for origin, stack, rule, state in reached:
            row = network.rules[rule].rows[state]
            accepts |= row.accepts and rule == network.root
            self._budget.spend(10 + 8 * (len(row.characters) + len(row.symbols)))
            for chars, target in row.characters:
                targets.setdefault(masks[chars], []).append(self._thread(origin, stack, rule, target))
            for symbol, target in row.symbols:
                if symbol in network.terminals:
                    label = _BOUNDARY if network.terminals[symbol] is None else ~symbol
                    targets.setdefault(label, []).append(self._thread(origin, stack, rule, target))
                else:
                    deeper = self._stacks.pushed(stack, rule, target)
                    if network.rules[symbol].dfa.states and self._fits(deeper, symbol):
                        reached.append((origin, deeper, symbol, 0))
        step = self._steps[thread] = accepts, targets
        return step

    def _arrive(self, group: Group) -> Group:
        """The group after it has read a label. A thread at the end of a box returns to its caller.

        If the box could also continue, a copy of the thread stays in it.
        """
        ended, leaving = [], []
        for thread in group:
            origin, stack, rule, state = self._threads[thread]
            if (row := self._network.rules[rule].rows[state]).accepts and rule != self._network.root:
                ended += [thread] * row.is_end
                after = (_RETURNED, rule, 0) if stack == EMPTY_STACK else self._stacks.top[stack]
                leaving.append(self._thread(origin, *after))
        self._arrivals[group] = group.difference(ended).union(leaving) if leaving else group
        return self._arrivals[group]

    def _fits(self, stack: int, rule: int) -> bool:
        if not (fits := self._stacks.depth[stack] <= self._depth):
            self.cut[self._network.rules[rule].name] = None
        return fits

    def _thread(self, origin: Hashable, stack: int, rule: int, state: int) -> int:
        number = self._numbers.setdefault(thread := (origin, stack, rule, state), len(self._threads))
        if number == len(self._threads):
            self._threads.append(thread)
            if stack == EMPTY_STACK:
                self._stackless.add(number)
            elif stack == _RETURNED:
                self._returned.add(number)
        return number

    def _subset(self, members: Iterable[tuple[Scan, int]]) -> Subset:
        groups: dict[Scan, list[int]] = {}
        for scan, thread in members:
            groups.setdefault(scan, []).append(thread)
        scans = tuple(sorted(groups))
        return self._scanner.scans[scans], *(frozenset(groups[scan]) for scan in scans)

    def _members(self, subset: Subset) -> Iterator[tuple[Scan, Thread]]:
        for scan, group in zip(self._scanner.scans.key[subset[0]], subset[1:], strict=True):
            for thread in group:
                yield scan, self._threads[thread]

    def _target(self, subset: Subset) -> int:
        """The state for threads that have just read a character: an exit, a push or a plain state."""
        groups = subset[1:]
        self._budget.spend(5 + 4 * sum(map(len, groups)))
        if not all(map(self._returned.isdisjoint, groups)):
            state = self._new_state(subset)
            self._graph.exits.append(state)
            self._new_exits[state] = _ACCEPT << len(self._graph.exits)
            return state
        return self._call(subset) if all(map(self._stackless.isdisjoint, groups)) else self._state(subset)

    def _call(self, subset: Subset) -> int:
        """Makes a push state, whose frame saves the private stacks of all the threads."""
        insides: dict[tuple[Hashable, int, int], set[tuple[Scan, int]]] = {}
        for scan, (before, stack, box, state) in self._members(subset):
            insides.setdefault((before, stack, box), set()).add((scan, state))
        # Threads in the same box get the same origin, so that all the box's callers share its states. The
        # rank separates callers whose threads are at different positions inside the box.
        callers: dict[int, dict[frozenset[tuple[Scan, int]], list[tuple[Hashable, int]]]] = {}
        for (before, stack, box), own in insides.items():
            callers.setdefault(box, {}).setdefault(frozenset(own), []).append((before, stack))
        frame: Frame = {}
        members = []
        for box, by_places in callers.items():
            for rank, places in enumerate(sorted(by_places, key=sorted)):
                frame[box, rank] = by_places[places]
                members += [(scan, self._thread((box, rank), EMPTY_STACK, box, at)) for scan, at in places]
        self._budget.spend(20 * sum(map(len, insides.values())))
        state, entry = self._new_state(subset), self._state(self._subset(members))
        self._frames[state], self._graph.entries[state], self._graph.returns[state] = frame, entry, {}
        self._calls_of.setdefault(entry, []).append(state)
        self._add_returns(state, self._reachable_exits[entry])
        return state

    def _add_returns(self, call: int, exits: int) -> None:
        """Gives the push state `call` a return state for each of `exits`, by restoring the saved stacks."""
        while exits:
            bit = exits.bit_length() - 1
            exits ^= 1 << bit
            exit_, members = self._graph.exits[bit - 1], []
            for scan, (origin, stack, rule, state) in self._members(self._subsets[exit_]):
                for before, below in self._frames[call][origin]:
                    if stack == _RETURNED:
                        members.append((scan, self._thread(before, *self._stacks.top[below])))
                    elif self._fits(joined := self._stacks.joined(below, stack), rule):
                        members.append((scan, self._thread(before, joined, rule, state)))
            self._budget.spend(10 + 8 * len(members))
            target = self._graph.returns[call][exit_] = self._state(self._subset(members))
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
        self._reachable_exits.append(0)
        self._sources.append([])
        self._budget.check_states(len(self._subsets))
        return len(self._subsets) - 1

    def _link(self, source: int, target: int) -> None:
        self._sources[target].append(source)
        if self._reachable_exits[target]:
            self._new_exits[source] = self._new_exits.get(source, 0) | self._reachable_exits[target]

    def _propagate(self, state: int, exits: int) -> None:
        """Records that a state can reach more exits, and passes them on to its predecessors."""
        if exits:
            self._reachable_exits[state] |= exits
            self._budget.spend(2 + len(self._sources[state]) // 2)
            for source in self._sources[state]:
                if exits & ~self._reachable_exits[source]:
                    self._new_exits[source] = self._new_exits.get(source, 0) | exits
            for call in self._calls_of.get(state, ()):
                self._add_returns(call, exits)
