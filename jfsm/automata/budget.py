"""Counts the work of one build against the limits."""

from jfsm import _limits


class Budget:
    """Callers weigh their steps so that a unit is about one Python operation, or up to 50 bytes kept."""

    def __init__(self) -> None:
        self._limits = _limits.current()
        self.spent = 0

    def spend(self, work: int) -> None:
        self.spent += work
        if self.spent > self._limits.max_work:
            self.foresee(0)

    def foresee(self, work: int) -> None:
        """Fails now if `work` that is sure to come will not fit."""
        _limits.check("max_work", self.spent + work, "The work of building this automaton")

    def check_states(self, states: int) -> None:
        if states > self._limits.max_states:
            _limits.check("max_states", states, "The number of states in this automaton")
