"""Boolean operations on DFAs. For concatenation and repetition, put DFAs in a syntax tree."""

import operator
from collections.abc import Callable

from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY, Alphabet
from jfsm.automata.core.dfa import DFA, canonical_dfa

ALL_TEXT = canonical_dfa(0, lambda state: (True, [(ANY, state)]), lambda chars: chars)

_DEAD = -1


def union(left: DFA, right: DFA, budget: Budget) -> DFA:
    return _product(left, right, operator.or_, budget)


def intersection(left: DFA, right: DFA, budget: Budget) -> DFA:
    return _product(left, right, operator.and_, budget)


def difference(left: DFA, right: DFA, budget: Budget) -> DFA:
    return _product(left, right, operator.gt, budget)


def symmetric_difference(left: DFA, right: DFA, budget: Budget) -> DFA:
    return _product(left, right, operator.xor, budget)


def complement(dfa: DFA, budget: Budget) -> DFA:
    return difference(ALL_TEXT, dfa, budget)


class _Operand(dict[int, tuple[bool, int, dict[int, int]]]):
    """For each state visited: whether it accepts, the mask of all its edges, and their targets by mask."""

    def __init__(self, dfa: DFA, alphabet: Alphabet) -> None:
        self[_DEAD] = (False, 0, {})
        self.start = 0 if dfa.states else _DEAD
        self._dfa = dfa
        self._masks = [alphabet.masks[chars] for chars in dfa.charsets]

    def __missing__(self, state: int) -> tuple[bool, int, dict[int, int]]:
        row = {self._masks[label]: target for label, target in self._dfa.edges(state)}
        self[state] = (bool(self._dfa.accepting[state]), sum(row), row)
        return self[state]


def _product(left: DFA, right: DFA, accepts: Callable[[bool, bool], bool], budget: Budget) -> DFA:
    """The product construction. `accepts` combines the two verdicts, and must be false if both are."""
    alphabet = Alphabet(left.charsets + right.charsets, budget)
    lefts, rights = _Operand(left, alphabet), _Operand(right, alphabet)
    left_suffices, right_suffices = accepts(True, False), accepts(False, True)

    def step(pair: tuple[int, int]) -> tuple[bool, list[tuple[int, tuple[int, int]]]]:
        left_accepts, left_chars, left_row = lefts[pair[0]]
        right_accepts, right_chars, right_row = rights[pair[1]]
        moves = []
        work = len(left_row) + len(right_row)
        for mask, target in left_row.items():
            shared = mask & right_chars
            if shared in right_row:
                moves.append((shared, (target, right_row[shared])))
            elif shared:
                work += len(right_row) // 2
                moves += [(part & mask, (target, other)) for part, other in right_row.items() if part & mask]
            if left_suffices and shared != mask:
                moves.append((mask ^ shared, (target, _DEAD)))
        if right_suffices:
            only = right_chars & ~left_chars
            moves += [(mask & only, (_DEAD, other)) for mask, other in right_row.items() if mask & only]
        budget.spend(10 + work * alphabet.weight)
        return accepts(left_accepts, right_accepts), moves

    return explore((lefts.start, rights.start), step, alphabet, budget)
