"""An Earley recogniser, for the texts that nest deeper than a grammar's automaton goes."""

from collections.abc import Iterable
from typing import NamedTuple

from jfsm import _limits
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.grammars.machine.reader import Reader, RulePosition
from jfsm.grammars.rules.network import Network

Call = tuple[int, RulePosition]  # the index in the text at which a rule began, and the rule's start
Item = tuple[RulePosition, Call]


class Column(NamedTuple):
    position: int
    items: list[Item]


class Earley:
    """A `Recogniser` for a single text. It cannot be reused, since it records the callers at each index."""

    def __init__(self, network: Network) -> None:
        with _limits.limits(max_work=1 << 62):  # The work depends on the text, and builds nothing.
            self._reader = Reader(network, Budget())
        self._network = network
        self._callers: dict[Call, list[Item]] = {}

    def start(self) -> Column | None:
        start = RulePosition(self._network.root, 0)
        return self._completed([(start, (0, start))] if self._network.rules[start.rule].dfa.states else [], 0)

    def after(self, column: Column, point: int) -> Column | None:
        bit, options = self._reader.alphabet.bit(point), self._reader.options
        moves = [
            (to, call) for place, call in column.items for mask, to in options(place).moves if mask & bit
        ]
        return self._completed(moves, column.position + 1)

    def accepts(self, column: Column) -> bool:
        reader = self._reader
        return any(
            place.rule == self._network.root
            and reader.options(place).ends
            and reader.may_stop(place.lexer_state)
            for place, _ in column.items
        )

    def allowed(self, column: Column) -> Iterable[CharSet]:
        moves = (move for place, _ in column.items for move in self._reader.options(place).moves)
        return (self._reader.alphabet.charset(mask) for mask, _ in moves)

    def _completed(self, items: list[Item], position: int) -> Column | None:
        """Closes the items under Earley's prediction and completion steps. None if there are no items."""
        order = list(dict.fromkeys(items))
        seen = set(order)
        for place, call in order:
            options = self._reader.options(place)
            found = [(boundary, call) for boundary in options.boundaries]
            for start, state in options.calls:
                self._callers.setdefault((position, start), []).append(
                    (RulePosition(place.rule, state), call)
                )
                found.append((start, (position, start)))
            if options.ends:  # No called rule matches the empty text, so all its callers are known by now.
                callers = self._callers.get(call, ())
                found += [(to._replace(lexer_state=place.lexer_state), own) for to, own in callers]
            for item in found:
                if item not in seen:
                    seen.add(item)
                    order.append(item)
        return Column(position, order) if order else None
