"""A byte table that continues through pushes, so that the walk by classes need not stop at every bracket."""

import numpy as np
from jaxtyping import Int, UInt64

from jfsm import _limits
from jfsm.automata import DEAD
from jfsm.grammars.machine.pushdown import Exit, Push
from jfsm.tokens.lowering.byte_machine import ByteMachine
from jfsm.tokens.lowering.byte_table import ByteTable
from jfsm.tokens.lowering.outcomes import Outcomes


class PushingTable:
    """A byte table whose states also remember the frames that the current token has pushed.

    It adds a state for each pair of a machine state and a `StackChange` that the walk meets. Only frames
    without registers are followed. The walk stops at any other action, and at the pop of a frame that the
    token did not push.
    """

    dtype = np.dtype(np.int32)

    def __init__(self, table: ByteTable, machine: ByteMachine, outcomes: Outcomes) -> None:
        self.byte_class, self.byte_classes = table.byte_class, table.byte_classes
        self._table, self._actions, self._outcomes, self.states = (
            table,
            machine.actions,
            outcomes,
            machine.states,
        )
        self._is_passed = np.zeros(machine.states, bool)
        self._is_passed[
            [state for state, each in machine.actions.items() if type(each) is Push and not each.keys]
        ] = True
        # For each of this table's states: the machine's state, and the number of the `StackChange`.
        self.meaning: Int[np.ndarray, "2 room"] = np.zeros((2, machine.states), np.int32)
        self.meaning[0] = np.arange(machine.states)
        self._numbers: dict[tuple[int, int], int] = {}
        # The results of `_entered`, by `change * the machine's states + state`.
        self._known: dict[int, int] = {}

    def flags_of(self, states: Int[np.ndarray, "moves"]) -> UInt64[np.ndarray, "moves"]:
        return self._table.flags_of(self.meaning[0].take(states))

    def after(
        self, byte: Int[np.ndarray, "n"], counts: Int[np.ndarray, "n"], states: Int[np.ndarray, "moves"]
    ) -> Int[np.ndarray, "moves"]:
        state, change = self.meaning.take(states, axis=1)
        return self._past_actions(self._table.after(byte, counts, state), change)

    def after_each(
        self, byte: Int[np.ndarray, "n"], states: Int[np.ndarray, "states"]
    ) -> Int[np.ndarray, "n states"]:
        """As in `Steps`, but `states` must be states of the machine."""
        targets = self._table.after_each(byte, states)
        return self._past_actions(targets.ravel(), np.zeros(targets.size, np.int32)).reshape(targets.shape)

    def _past_actions(
        self, targets: Int[np.ndarray, "moves"], change: Int[np.ndarray, "moves"]
    ) -> Int[np.ndarray, "moves"]:
        """Turns targets in the machine into states of this table. Most moves push nothing."""
        at = (self._is_passed.take(targets) | (change != 0) & (targets != DEAD)).nonzero()[0]
        targets, known, size = targets.astype(self.dtype), self._known, len(self._is_passed)
        if len(at):
            keys, index = np.unique(change.take(at) * np.int64(size) + targets.take(at), return_inverse=True)
            listed = keys.tolist()
            known |= {key: self._entered(key % size, key // size) for key in listed if key not in known}
            targets[at] = np.fromiter(map(known.__getitem__, listed), self.dtype, len(listed)).take(index)
        return targets

    def _entered(self, state: int, change: int) -> int:
        if state in self._actions and (self._is_passed[state] or type(self._actions[state]) is Exit):
            state, change, _ = self._outcomes.take_actions(state, change, 0)
        if state == DEAD or not change:
            return state
        if (number := self._numbers.setdefault((state, change), self.states)) == self.states:
            self.states += 1
            if self.states > self.meaning.shape[1]:
                _limits.check("max_states", self.states, "The number of states in this table")
                self.meaning = np.hstack([self.meaning, np.zeros_like(self.meaning)])
            self.meaning[:, number] = state, change
        return number
