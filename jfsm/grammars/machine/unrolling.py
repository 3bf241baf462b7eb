"""Expands the counters and key sets of a `Pushdown` into states: one for each count and each set of keys.

Set operations such as `&` need this. So does a join with `|` or `+` in which the first character of a JSON
value could also begin other text.
"""

from collections.abc import Callable, Iterator

from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet, CharSet
from jfsm.automata.core.dfa import DFA, EMPTY
from jfsm.grammars.machine.pushdown import NO_STATE, Push, Pushdown
from jfsm.grammars.machine.running import OWN, Configuration, OpenFrame, Runner
from jfsm.grammars.rules import symbols
from jfsm.grammars.rules.network import Network, Rule

_RETURNED = NO_STATE - 1  # replaces the state once a box has been left by the exit that its rule stands for

Move = tuple[int, Configuration]  # a mask of symbols, and where they lead


def unrolled(pushdown: Pushdown, budget: Budget) -> DFA:
    """The minimal DFA of a pushdown automaton whose stack has a bounded depth."""
    if not pushdown.dfa.states:
        return EMPTY
    walk = _Unrolling(pushdown, [], budget)

    def step(at: Configuration) -> tuple[bool, list[Move]]:
        return walk.runner.accepts(at), [
            move for edge in walk.runner.edges(at) for move in walk.moves(at, *edge)
        ]

    return explore(Configuration(OWN, 0), step, walk.alphabet, budget)


def as_network(pushdown: Pushdown, budget: Budget) -> Network:
    """Turns a pushdown automaton back into rules, with one box for each pair of a push and an exit."""
    numbers: dict[tuple[CharSet, Push], int] = {}
    boxes: dict[tuple[CharSet, int], list[tuple[int, int]]] = {}  # by edge: the rules, and where each returns
    for row in pushdown.dfa.rows():
        for chars, target in row:
            if type(call := pushdown.actions.get(target)) is Push:
                own = boxes[chars, target] = []
                for exit_, place in enumerate(call.returns):
                    only = call._replace(
                        returns=tuple(_RETURNED if n == exit_ else NO_STATE for n in range(len(call.returns)))
                    )
                    own += (
                        []
                        if place == NO_STATE
                        else [(numbers.setdefault((chars, only), 1 + len(numbers)), place)]
                    )
    walk = _Unrolling(pushdown, [symbols.label(number) for number in numbers.values()], budget)

    def moves(at: Configuration) -> Iterator[Move]:
        for chars, target in () if at.state == _RETURNED else walk.runner.edges(at):
            if at.copy == OWN and (chars, target) in boxes:
                for number, place in boxes[chars, target]:
                    yield walk.alphabet.masks[symbols.label(number)], at._replace(state=place)
            else:
                yield from walk.moves(at, chars, target)

    def rule(first: Callable[[], Iterator[Move]], is_box: bool) -> Rule:
        def step(at: Configuration | None) -> tuple[bool, Iterator[Move]]:
            if at is None:
                return not is_box and bool(pushdown.dfa.accepting[0]), first()
            return at.state == _RETURNED or (not is_box and walk.runner.accepts(at)), moves(at)

        return Rule("value", explore(None, step, walk.alphabet, budget), is_box)

    rules = {0: rule(lambda: moves(Configuration(OWN, 0)), False)}
    for (chars, call), number in numbers.items():
        inside = Configuration(OWN, 0, OpenFrame(call, call.budget, call.keys, None))
        rules[number] = rule(lambda: walk.moves(inside, chars, call.then), True)  # noqa: B023 - it is called at once
    return Network(0, rules, {})


class _Unrolling:
    def __init__(self, pushdown: Pushdown, more: list[CharSet], budget: Budget) -> None:
        self.runner, self._budget = Runner(pushdown), budget
        # Inside an item that must differ from the others, each character leads to a configuration of its own.
        in_items = {chars for piece, _ in pushdown.copies if piece.capacity for chars in piece.dfa.charsets}
        budget.check_ahead(50 * sum(high - low for chars in in_items for low, high in chars))
        self._singles = {
            chars: [frozenset({(point, point)}) for low, high in chars for point in range(low, high + 1)]
            for chars in in_items
        }
        sets = {chars for dfa in pushdown.dfas for chars in dfa.charsets}
        self.alphabet = Alphabet(sets.union(more, *self._singles.values()), budget)

    def moves(self, at: Configuration, chars: CharSet, target: int) -> Iterator[Move]:
        for part in self._singles.get(chars, [chars]):
            self._budget.spend(15 + len(at.items) + len(at.item))
            if following := self.runner.moved(at, target, next(iter(part))[0]):
                yield self.alphabet.masks[part], following
