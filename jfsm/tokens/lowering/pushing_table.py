"""A byte table that goes on through pushes, so that a walk by classes need not stop at every bracket."""

import numpy as np
from jaxtyping import Int, UInt64

from jfsm import _limits
from jfsm.automata import DEAD, ENDED
from jfsm.grammars.machine.pushdown import Exit, Push
from jfsm.tokens.lowering.byte_machine import ByteMachine
from jfsm.tokens.lowering.byte_table import ByteTable
from jfsm.tokens.lowering.outcomes import Outcomes

_UNKNOWN = ENDED  # No byte leads there.


class PushingTable:
    """Gains a state for each state of the machine and each `Trail` of frames that a token has pushed there.

    Those frames have no registers. Any other action is a stop, as is the pop of a frame that it did not push.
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
        self._step = np.where(self._is_passed.take(table.step), _UNKNOWN, table.step).astype(self.dtype)
        self.meaning = np.stack(
            [np.arange(machine.states), np.zeros(machine.states, np.intp)]
        )  # a state and a trail
        self._numbers: dict[tuple[int, int], int] = {}

    def quirks_of(self, states: Int[np.ndarray, "moves"]) -> UInt64[np.ndarray, "moves"]:
        return self._table.quirks_of(self.meaning[0].take(states))

    def after(
        self, byte: Int[np.ndarray, "n"], counts: Int[np.ndarray, "n"], states: Int[np.ndarray, "moves"]
    ) -> Int[np.ndarray, "moves"]:
        width = self._step.shape[1]
        places = (byte * width).repeat(counts) + states
        targets = self._step.ravel().take(places)
        if len(unknown := (targets == _UNKNOWN).nonzero()[0]):
            distinct, index = np.unique(places.take(unknown), return_inverse=True)
            byte, source = np.divmod(distinct, width)
            state, trail = self.meaning.take(source, axis=1)
            found = np.array(list(map(self._entered, self._table.step[byte, state].tolist(), trail.tolist())))
            self._step[byte, source], targets[unknown] = found, found.take(index)
        return targets

    def after_each(
        self, byte: Int[np.ndarray, "n"], states: Int[np.ndarray, "states"]
    ) -> Int[np.ndarray, "n states"]:
        targets = self.after(byte, np.full(len(byte), len(states)), np.tile(states, len(byte)))
        return targets.reshape(len(byte), len(states))

    def _entered(self, state: int, trail: int) -> int:
        if state in self._actions and (self._is_passed[state] or type(self._actions[state]) is Exit):
            state, trail, _ = self._outcomes.acted(state, trail, 0)
        if state == DEAD or not trail:
            return state
        if (number := self._numbers.setdefault((state, trail), self.states)) == self.states:
            self.states += 1
            if self.states > self._step.shape[1]:
                _limits.check("max_states", self.states, "The number of states in this table")
                _limits.check("max_table_bytes", 2 * self._step.nbytes, "The memory to build the token table")
                self._step = np.hstack([self._step, np.full_like(self._step, _UNKNOWN)])
                self.meaning = np.hstack([self.meaning, np.zeros_like(self.meaning)])
            self.meaning[:, number] = state, trail
        return number
