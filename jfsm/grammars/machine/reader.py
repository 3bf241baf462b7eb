"""Steps through one rule of a network, a character at a time. What to do at a call is left to the caller."""

import functools
from typing import NamedTuple

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY
from jfsm.grammars.machine.lexer import START, Lexer
from jfsm.grammars.rules.network import Network

NO_TERMINAL = -1


class Place(NamedTuple):
    rule: int
    state: int  # in the middle of a terminal, the one after it
    situation: int = START
    terminal: int = NO_TERMINAL  # the one that is being read, or that the last character has ended


class Transitions(NamedTuple):
    """What may happen at a place."""

    moves: list[tuple[int, list[Place]]]  # by masks that may overlap
    calls: list[tuple[Place, int]]  # the start of another rule, and the state to return to
    seams: list[Place]  # reached without a character
    ends: bool  # whether the rule may


class Reader:
    def __init__(self, network: Network, budget: Budget, rivals: frozenset[int] = frozenset()) -> None:
        self._network, self._budget = network, budget
        patterns = {symbol: pattern for symbol, pattern in network.terminals.items() if pattern is not None}
        labels = (chars for rule in network.rules.values() for chars, _ in rule.labels)
        self._lexer, self._has_patterns = Lexer(patterns, rivals, labels, budget), bool(patterns)
        self.alphabet = self._lexer.alphabet
        self._accepting = {number: rule.dfa.accepting.tolist() for number, rule in network.rules.items()}
        self.options = functools.cache(self._options)

    def ends(self, place: Place) -> bool:
        """As `options` says, but quicker."""
        return self._accepting[place.rule][place.state] and not self.is_reading(place)

    def is_reading(self, place: Place) -> bool:
        return self._lexer.is_reading(place.situation)

    def may_stop(self, place: Place) -> bool:
        """Whether the terminals before it allow the text to end here."""
        return self._lexer.may_stop(place.situation)

    def _options(self, place: Place) -> Transitions:
        (rule, state, situation, _), lexer, masks = place, self._lexer, self.alphabet.masks
        if lexer.is_reading(situation):
            return Transitions(self._terminal_moves(place), [], [], False)
        row = self._network.rules[rule].rows[state]
        self._budget.spend(10 + 5 * (len(row.characters) + len(row.symbols)))
        options = Transitions([], [], [], row.accepts)
        # A special token comes only between grammars, where nothing is remembered.
        steps = [*lexer.moves(situation), (~masks[ANY], START)] if self._has_patterns else [(-1, START)]
        for chars, target in row.characters:
            for mask, after in steps:
                if mask & masks[chars]:
                    options.moves.append((mask & masks[chars], [Place(rule, target, after)]))
        for symbol, target in row.symbols:
            if symbol in self._network.rules:
                if self._network.rules[symbol].dfa.states:
                    options.calls.append((Place(symbol, 0, situation), target))
            elif self._network.terminals[symbol] is not None:
                options.moves.extend(
                    self._terminal_moves(Place(rule, target, lexer.begun(situation, symbol), symbol))
                )
            elif lexer.may_stop(situation):
                options.seams.append(Place(rule, target))
        return options

    def _terminal_moves(self, place: Place) -> list[tuple[int, list[Place]]]:
        moves = []
        for mask, after in self._lexer.moves(place.situation):
            situations = [after if self._lexer.moves(after) else None, self._lexer.ended(after)]
            moves.append((mask, [place._replace(situation=s) for s in situations if s is not None]))
        self._budget.spend(8 * len(moves))
        return moves
