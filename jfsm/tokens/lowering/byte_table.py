"""A DFA over bytes as a dense table, in which many states can take a step at once."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int

from jfsm import _limits
from jfsm.automata import ByteDFA
from jfsm.tokens.host_table import index_dtype


class Steps(Protocol):
    """Transitions by class of bytes."""

    @property
    def byte_class(self) -> bytes: ...

    @property
    def byte_classes(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    def after(
        self, byte: Int[np.ndarray, "n"], counts: Int[np.ndarray, "n"], states: Int[np.ndarray, "moves"]
    ) -> Int[np.ndarray, "moves"]:
        """Where each class of bytes leads from the next so many states."""


class ByteTable(NamedTuple):
    """A DFA's transitions by class of bytes, where a class is a range that no edge splits."""

    byte_class: bytes
    step: Int[np.ndarray, "byte_classes states"]

    @property
    def byte_classes(self) -> int:
        return len(self.step)

    @property
    def dtype(self) -> np.dtype:
        return self.step.dtype

    def after(
        self, byte: Int[np.ndarray, "n"], counts: Int[np.ndarray, "n"], states: Int[np.ndarray, "moves"]
    ) -> Int[np.ndarray, "moves"]:
        return self.step.ravel().take((byte * self.step.shape[1]).repeat(counts) + states)


def byte_table(dfa: ByteDFA) -> ByteTable:
    starts_class = np.zeros(257, bool)
    starts_class[dfa.low] = starts_class[dfa.high.astype(np.intp) + 1] = True
    starts_class[0] = False
    byte_class = np.cumsum(starts_class[:256])
    states = dfa.states
    dtype = index_dtype(states)
    classes = int(byte_class[-1]) + 1
    _limits.check("max_table_bytes", classes * states * dtype.itemsize, "The automaton's byte table")

    # Mark where each edge begins and ends; a running sum over the classes fills in the rest.
    step = np.zeros((classes + 1, states), dtype)
    target = dfa.target.astype(dtype)
    step[byte_class[dfa.low], dfa.source] = target
    step[byte_class[dfa.high] + 1, dfa.source] -= target
    np.cumsum(step, axis=0, out=step)
    return ByteTable(byte_class.astype(np.uint8).tobytes(), step[:-1])
