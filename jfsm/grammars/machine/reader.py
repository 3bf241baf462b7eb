"""Steps through one rule of a network, a character at a time. What to do at a call is left to the caller."""

import functools
from typing import NamedTuple

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY
from jfsm.grammars.machine.lexer import START, Lexer
from jfsm.grammars.rules.network import Network


class Place(NamedTuple):
    rule: int
    state: int  # in the middle of a terminal, the one after it
    situation: int = START


class Transitions(NamedTuple):
    """What may happen at a place."""

    moves: list[tuple[int, Place]]  # by masks that may overlap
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
        self.is_reading, self.begun = self._lexer.is_reading, self._lexer.begun
        self.may_stop = self._lexer.may_stop
        self.options = functools.cache(self._options)
        self.terminal_moves = functools.cache(self._terminal_moves)

    def characters(self, situation: int, mask: int) -> list[tuple[int, int]]:
        """Outside any terminal: the parts of a mask that may come, each with the situation after it."""
        if not self._has_patterns:
            return [(mask, START)]
        # A special token comes only between grammars, where nothing is remembered.
        steps = [*self._lexer.moves(situation), (~self.alphabet.masks[ANY], START)]
        return [(mask & own, after) for own, after in steps if mask & own]

    def _terminal_moves(self, situation: int) -> list[tuple[int, int]]:
        """A character may both end the terminal and go on with it, so masks may come twice."""
        lexer, moves = self._lexer, []
        for mask, after in lexer.moves(situation):
            situations = [after if lexer.moves(after) else None, lexer.ended(after)]
            moves += [(mask, each) for each in situations if each is not None]
        self._budget.spend(8 * len(moves))
        return moves

    def _options(self, place: Place) -> Transitions:
        def moves(steps: list[tuple[int, int]], target: int) -> list[tuple[int, Place]]:
            return [(mask, Place(rule, target, after)) for mask, after in steps]

        rule, state, situation = place
        if self.is_reading(situation):
            return Transitions(moves(self.terminal_moves(situation), state), [], [], False)
        row = self._network.rules[rule].rows[state]
        options = Transitions([], [], [], row.accepts)
        for chars, target in row.characters:
            options.moves.extend(moves(self.characters(situation, self.alphabet.masks[chars]), target))
        for symbol, target in row.symbols:
            if symbol in self._network.rules:
                if self._network.rules[symbol].dfa.states:
                    options.calls.append((Place(symbol, 0, situation), target))
            elif self._network.terminals[symbol] is not None:
                options.moves.extend(moves(self.terminal_moves(self.begun(situation, symbol)), target))
            elif self.may_stop(situation):
                options.seams.append(Place(rule, target))
        return options
