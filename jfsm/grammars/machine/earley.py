"""An Earley recogniser, for the texts that nest deeper than a grammar's automaton goes."""

from collections.abc import Iterable

from jfsm import _limits
from jfsm.automata.core.budget import Budget
from jfsm.grammars.machine.reader import Place, Reader
from jfsm.grammars.rules.network import Network

Call = tuple[int, Place]  # where in the text a rule began, and at which place
Item = tuple[Place, Call]


def accepts(network: Network, text: Iterable[int]) -> bool:
    with _limits.limits(max_work=1 << 62):  # The work depends on the text, and builds nothing.
        reader = Reader(network, Budget())
        callers: dict[Call, list[Item]] = {}

        def completed(items: list[Item], position: int) -> list[Item]:
            order = list(dict.fromkeys(items))
            seen = set(order)
            for place, call in order:
                options = reader.options(place)
                found = [(seam, call) for seam in options.seams]
                for start, state in options.calls:
                    callers.setdefault((position, start), []).append((Place(place.rule, state), call))
                    found.append((start, (position, start)))
                if options.ends:  # No rule that is called is empty, so all its callers are known.
                    found += [
                        (to._replace(situation=place.situation), own) for to, own in callers.get(call, ())
                    ]
                for item in found:
                    if item not in seen:
                        seen.add(item)
                        order.append(item)
            return order

        start = Place(network.root, 0)
        items = completed([(start, (0, start))] if network.rules[network.root].dfa.states else [], 0)
        for position, point in enumerate(text, 1):
            bit = reader.alphabet.bit(point)
            moves = [
                (to, call) for place, call in items for mask, to in reader.options(place).moves if mask & bit
            ]
            items = completed([(place, call) for places, call in moves for place in places], position)
        return any(
            place.rule == network.root and reader.options(place).ends and reader.may_stop(place)
            for place, _ in items
        )
