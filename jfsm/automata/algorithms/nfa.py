"""Builds nondeterministic automata, from syntax trees or state by state."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jfsm.automata.algorithms import algebra
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Chars, Concat, Either, Look, Node, Repeat, Without

ACCEPT = 0

_STATE_WORK = 8


class NFA:
    """An automaton that is built from the end backwards, so that paths can share what follows them.

    It begins with the one accepting state, `ACCEPT`. For a loop, append to `moves` or `epsilons`.
    """

    def __init__(self, budget: Budget, determinize: Callable[[Node, Budget], DFA]) -> None:
        self.budget = budget
        self._determinize = determinize  # for the sides of `Without`, which has no NFA
        self.moves: list[list[tuple[CharSet, int]]] = [[]]
        self.epsilons: list[list[int]] = [[]]  # edges that take no character
        self.lookarounds: dict[int, Look] = {}  # what must hold to take a state's epsilon edges
        # A repeat such as `x{0,50}` has many optional copies of its item. A *family* is the set of
        # corresponding states in those copies. Its states with higher numbers have more copies left, so they
        # subsume the lower ones: they accept every text that those do.
        self._families: dict[int, list[int]] = {}
        self._family_names = itertools.count()

    def state(self, moves: Iterable[tuple[CharSet, int]] = (), epsilons: Iterable[int] = ()) -> int:
        self.budget.spend(_STATE_WORK)
        self.moves.append(list(moves))
        self.epsilons.append(list(epsilons))
        return len(self.moves) - 1

    def add(self, node: Node, then: int = ACCEPT) -> int:
        """Returns a state that matches `node` and goes on to the state `then`."""
        self.budget.spend(3)
        if isinstance(node, Chars):
            return self.state([(node.chars, then)])
        if isinstance(node, str):
            self.budget.spend(_STATE_WORK * len(node))
            for character in reversed(node):
                self.moves.append([(charset.single(character), then)])
                self.epsilons.append([])
                then = len(self.moves) - 1
            return then
        if isinstance(node, Concat):
            for item in reversed(node.items):
                then = self.add(item, then)
            return then
        if isinstance(node, Either):
            return self.state(epsilons=[self.add(option, then) for option in node.options])
        if isinstance(node, Repeat):
            return self._repeat(node, then)
        if isinstance(node, DFA):
            return self._embed(node, then)
        if isinstance(node, Without):
            left, right = (self._determinize(side, self.budget) for side in (node.left, node.right))
            return self._embed(algebra.difference(left, right, self.budget), then)
        lookaround = self.state(epsilons=[then])
        self.lookarounds[lookaround] = node
        return lookaround

    def charsets(self) -> Iterator[CharSet]:
        return (chars for moves in self.moves for chars, _ in moves)

    def without_subsumed(self, states: Sequence[int]) -> tuple[int, ...]:
        """Sorts a set of states, without those that add nothing to its language.

        This keeps `(\\w+ ?){1,200}` linear and `.*a.{0,50}` from being exponential.
        """
        ordered = sorted(set(states), reverse=True)
        if not self._families:
            return tuple(ordered)
        kept = []
        seen: set[int] = set()
        for state in ordered:
            families = self._families.get(state)
            if families is None or seen.isdisjoint(families):
                kept.append(state)
            if families:
                seen.update(families)
        self.budget.spend(len(ordered) // 2 + len(seen))
        return tuple(kept)

    def _embed(self, dfa: DFA, then: int) -> int:
        if not dfa.states:
            return self.state()
        self.budget.spend(_STATE_WORK * dfa.states + 3 * len(dfa.target) + 20)
        first = len(self.moves)
        self.moves += [[(chars, first + target) for chars, target in row] for row in dfa.rows()]
        self.epsilons += [[then] if accepts else [] for accepts in dfa.accepting.tolist()]
        return first

    def _repeat(self, node: Repeat, then: int) -> int:
        if node.most is not None:
            optional = self._copies(node.item, node.most - node.needed, then, optional=True)
            return self._copies(node.item, node.needed, optional, optional=False)
        loop = self.state(epsilons=[then])
        body = self.add(node.item, loop)
        self.epsilons[loop].append(body)
        return self._copies(node.item, node.needed - 1, body, optional=False) if node.needed else loop

    def _copies(self, item: Node, count: int, then: int, *, optional: bool) -> int:
        first, spent, start = len(self.moves), self.budget.spent, then
        for copy in range(count):
            start = self.add(item, start)
            if start == then:  # the item is empty, however often it comes
                return then
            if optional:
                start = self.state(epsilons=[start, then])
            if copy == 0:
                self.budget.check_ahead((self.budget.spent - spent) * (count - 1))
        if optional and count > 1:
            added = len(self.moves) - first
            self.budget.spend(4 * added)
            families = list(itertools.islice(self._family_names, added // count))
            for state, family in enumerate(families * count, first):
                self._families.setdefault(state, []).append(family)
        return start
