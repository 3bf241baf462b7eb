"""An Earley recogniser, for the texts that nest deeper than a grammar's automaton goes."""

from collections.abc import Iterable
from typing import NamedTuple

from jfsm import _limits
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.grammars.machine.reader import Place, Reader
from jfsm.grammars.rules.network import Network

Call = tuple[int, Place]  # where in the text a rule began, and at which place
Item = tuple[Place, Call]


class Column(NamedTuple):
    position: int
    items: list[Item]


class Earley:
    """A `Recogniser` of one text, since it keeps the callers of the rules that began at each position."""

    def __init__(self, network: Network) -> None:
        with _limits.limits(max_work=1 << 62):  # The work depends on the text, and builds nothing.
            self._reader = Reader(network, Budget())
        self._network = network
        self._callers: dict[Call, list[Item]] = {}

    def start(self) -> Column | None:
        start = Place(self._network.root, 0)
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
            and reader.may_stop(place.situation)
            for place, _ in column.items
        )

    def allowed(self, column: Column) -> Iterable[CharSet]:
        moves = (move for place, _ in column.items for move in self._reader.options(place).moves)
        return (self._reader.alphabet.charset(mask) for mask, _ in moves)

    def _completed(self, items: list[Item], position: int) -> Column | None:
        order = list(dict.fromkeys(items))
        seen = set(order)
        for place, call in order:
            options = self._reader.options(place)
            found = [(seam, call) for seam in options.seams]
            for start, state in options.calls:
                self._callers.setdefault((position, start), []).append((Place(place.rule, state), call))
                found.append((start, (position, start)))
            if options.ends:  # No rule that is called is empty, so all its callers are known.
                callers = self._callers.get(call, ())
                found += [(to._replace(situation=place.situation), own) for to, own in callers]
            for item in found:
                if item not in seen:
                    seen.add(item)
                    order.append(item)
        return Column(position, order) if order else None
