"""Steps through one rule of a grammar, a character at a time, with the lexer for its terminals.

The subset construction and the Earley recogniser share this code. Each handles calls of other rules itself.
"""

import functools
from typing import NamedTuple

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY
from jfsm.grammars.machine.lexer import START, Lexer
from jfsm.grammars.rules.network import Network


class RulePosition(NamedTuple):
    rule: int
    state: int  # in the rule's DFA. While a terminal is being read, this is the state after it.
    lexer_state: int = START


class Transitions(NamedTuple):
    """The ways to continue from a `RulePosition`."""

    moves: list[tuple[int, RulePosition]]  # masks of characters, which may overlap, and their targets
    calls: list[tuple[RulePosition, int]]  # the start of another rule, and the state to return to
    boundaries: list[RulePosition]  # reached by crossing from one joined grammar into the next
    ends: bool  # whether the rule may end here


class Reader:
    def __init__(self, network: Network, budget: Budget, unsplittable: frozenset[int] = frozenset()) -> None:
        self._network, self._budget = network, budget
        patterns = {symbol: pattern for symbol, pattern in network.terminals.items() if pattern is not None}
        labels = (chars for rule in network.rules.values() for chars, _ in rule.labels)
        self._lexer, self._has_patterns = Lexer(patterns, unsplittable, labels, budget), bool(patterns)
        self.alphabet = self._lexer.alphabet
        self.is_reading, self.begun = self._lexer.is_reading, self._lexer.begun
        self.may_stop = self._lexer.may_stop
        self.options = functools.cache(self._options)
        self.terminal_moves = functools.cache(self._terminal_moves)

    def characters(self, lexer_state: int, mask: int) -> list[tuple[int, int]]:
        """Reads a character of `mask` that is in no terminal.

        Returns masks, each with the next lexer state.
        """
        if not self._has_patterns:
            return [(mask, START)]
        # A special token comes only between joined grammars, where the lexer starts afresh.
        steps = [*self._lexer.moves(lexer_state), (~self.alphabet.masks[ANY], START)]
        return [(mask & own, after) for own, after in steps if mask & own]

    def _terminal_moves(self, lexer_state: int) -> list[tuple[int, int]]:
        """Reads a character of a terminal. A mask comes twice if the terminal may both end and continue."""
        lexer, moves = self._lexer, []
        for mask, after in lexer.moves(lexer_state):
            next_states = [after if lexer.moves(after) else None, lexer.ended(after)]
            moves += [(mask, each) for each in next_states if each is not None]
        self._budget.spend(8 * len(moves))
        return moves

    def _options(self, place: RulePosition) -> Transitions:
        def moves(steps: list[tuple[int, int]], target: int) -> list[tuple[int, RulePosition]]:
            return [(mask, RulePosition(rule, target, after)) for mask, after in steps]

        rule, state, lexer_state = place
        if self.is_reading(lexer_state):
            return Transitions(moves(self.terminal_moves(lexer_state), state), [], [], False)
        row = self._network.rules[rule].rows[state]
        options = Transitions([], [], [], row.accepts)
        for chars, target in row.characters:
            options.moves.extend(moves(self.characters(lexer_state, self.alphabet.masks[chars]), target))
        for symbol, target in row.symbols:
            if symbol in self._network.rules:
                if self._network.rules[symbol].dfa.states:
                    options.calls.append((RulePosition(symbol, 0, lexer_state), target))
            elif self._network.terminals[symbol] is not None:
                options.moves.extend(moves(self.terminal_moves(self.begun(lexer_state, symbol)), target))
            elif self.may_stop(lexer_state):
                options.boundaries.append(RulePosition(rule, target))
        return options
