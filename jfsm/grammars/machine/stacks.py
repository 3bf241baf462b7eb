"""The private stacks of the threads in `subsets.py`, as interned linked lists.

A stack is a number, so a deep one costs no more to hash or compare than a shallow one.
"""

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.numbering import Numbering

EMPTY_STACK = 0


class Stacks:
    """Numbers the stacks. Each entry of a stack is a rule and the state to return to in that rule."""

    def __init__(self, budget: Budget) -> None:
        self._numbers = Numbering((EMPTY_STACK, -1, -1))
        self.top = self._numbers.key  # for each stack: the stack below its top entry, and that entry
        self.depth = [0]
        self._joined: dict[tuple[int, int], int] = {}
        self._budget = budget

    def pushed(self, stack: int, rule: int, state: int) -> int:
        if (number := self._numbers[stack, rule, state]) == len(self.depth):
            self.depth.append(self.depth[stack] + 1)
        return number

    def joined(self, lower: int, upper: int) -> int:
        """The stack that has the entries of `upper` on top of those of `lower`."""
        waiting = []
        while upper != EMPTY_STACK and (lower, upper) not in self._joined:
            waiting.append(upper)
            upper = self.top[upper][0]
        stack = self._joined.get((lower, upper), lower)
        for upper in reversed(waiting):
            self._budget.spend(10)
            stack = self._joined[lower, upper] = self.pushed(stack, *self.top[upper][1:])
        return stack
