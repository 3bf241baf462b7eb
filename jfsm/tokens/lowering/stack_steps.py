"""A byte table for an automaton with a stack, which gains a state for each thing a token may do to it."""

import numpy as np
from jaxtyping import Int, UInt64

from jfsm import _limits
from jfsm.automata import DEAD, ENDED, START, ByteDFA
from jfsm.grammars import NO_STATE, Pushdown
from jfsm.tokens.lowering.byte_table import byte_table

_UNKNOWN = ENDED  # No byte leads there.


class StackSteps:
    """A walk from a plain state cannot know the frames below. So beside plain states it may be in:

    - a push: it has put a frame on the stack, and is in some other state above that frame;
    - a pop: it has left the frame that it began in by some exit, and has read some bytes since.

    The automaton's calls and exits are the first of these. The others are made as walks come upon them.
    """

    dtype = np.dtype(np.int32)

    def __init__(self, dfa: ByteDFA, pushdown: Pushdown) -> None:
        table = byte_table(dfa)
        self.byte_class, self.byte_classes = table.byte_class, table.byte_classes
        self._step, self.states = table.step.astype(self.dtype), dfa.states
        self.returns = np.where(pushdown.returns == NO_STATE, DEAD, START + pushdown.returns)
        calls, exits = START + pushdown.first_call, START + pushdown.first_exit
        entries = (START + pushdown.entries).tolist()
        self.pushes = {calls + frame: (frame, entry) for frame, entry in enumerate(entries)}
        self.pops = {exits + exit_: (exit_, 0) for exit_ in range(pushdown.returns.shape[1])}
        self._pushes = {push: state for state, push in self.pushes.items()}
        self._pops = {pop: state for state, pop in self.pops.items()}
        self._step[:, [*self.pushes, *self.pops]] = _UNKNOWN
        self.plain = np.setdiff1d(np.arange(START, dfa.states), [*self.pushes, *self.pops])
        self._quirks = np.full(dfa.states + 1, ~np.uint64(0))  # the last is for all states yet to be made
        self._quirks[self.plain] = table.quirks[self.plain]

    def quirks_of(self, states: Int[np.ndarray, "moves"]) -> UInt64[np.ndarray, "moves"]:
        return self._quirks.take(states, mode="clip")

    def after(
        self, byte: Int[np.ndarray, "n"], counts: Int[np.ndarray, "n"], states: Int[np.ndarray, "moves"]
    ) -> Int[np.ndarray, "moves"]:
        width = self._step.shape[1]
        places = (byte * width).repeat(counts) + states
        targets = self._step.ravel().take(places)
        if len(unknown := np.flatnonzero(targets == _UNKNOWN)):
            bytes_, sources = np.divmod(places[unknown], width)
            targets[unknown] = list(map(self._after, bytes_.tolist(), sources.tolist()))
        return targets

    def after_each(
        self, byte: Int[np.ndarray, "n"], states: Int[np.ndarray, "states"]
    ) -> Int[np.ndarray, "n states"]:
        targets = self.after(byte, np.full(len(byte), len(states)), np.tile(states, len(byte)))
        return targets.reshape(len(byte), len(states))

    def _after(self, byte: int, state: int) -> int:
        if (target := self._step.item(byte, state)) != _UNKNOWN:
            return target
        if state in self.pops:
            exit_, size = self.pops[state]
            target = self._state((exit_, size + 1), self._pops, self.pops)
        else:
            frame, inner = self.pushes[state]
            if (target := self._after(byte, inner)) in self.pops:
                target = self.returns.item(frame, self.pops[target][0])
            elif target != DEAD:
                target = self._state((frame, target), self._pushes, self.pushes)
        self._step[byte, state] = target
        return target

    def _state(
        self, key: tuple[int, int], states: dict[tuple[int, int], int], keys: dict[int, tuple[int, int]]
    ) -> int:
        if key not in states:
            states[key], keys[self.states] = self.states, key
            self.states += 1
            if self.states > self._step.shape[1]:
                _limits.check("max_states", self.states, "The number of states in this table")
                _limits.check("max_table_bytes", 2 * self._step.nbytes, "The memory to build the token table")
                self._step = np.hstack([self._step, np.full_like(self._step, _UNKNOWN)])
        return states[key]
