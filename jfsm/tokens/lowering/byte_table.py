"""A DFA over bytes as a dense table, in which many states can take a step at once."""

import itertools
import string
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Int, UInt64

from jfsm import _limits
from jfsm.automata import DEAD, ByteDFA
from jfsm.tokens.host_table import index_dtype
from jfsm.tokens.plain_text import kinds_that_move

# Most states treat most text alike, and a state's 64 *flags* let the walk of the trie skip work. The low 7
# bits are its `kinds_that_move`: the kinds of text that may lead to another state. The next bit is `STOP`.
# Each of the other 56 says that one of `LETTERS` has another target than `USUAL_LETTER` has.
STOP = 0x80  # The walk stops at this state, and its caller follows the tokens from there.
USUAL_LETTER = ord("q")  # It is rare in JSON keys, so few states treat it specially.
LETTERS = (string.ascii_letters + " _-.").encode()
LETTER_BITS = np.uint64(1) << np.arange(8, 64, dtype=np.uint64)


class Steps(Protocol):
    """A table of transitions by class of bytes, in the form that the walk of the trie needs."""

    @property
    def byte_class(self) -> bytes: ...

    @property
    def byte_classes(self) -> int: ...

    @property
    def dtype(self) -> np.dtype: ...

    def after(
        self, byte: Int[np.ndarray, "n"], counts: Int[np.ndarray, "n"], states: Int[np.ndarray, "moves"]
    ) -> Int[np.ndarray, "moves"]:
        """Returns the next states. The first `counts[0]` states read `byte[0]`, and so on."""

    def after_each(
        self, byte: Int[np.ndarray, "n"], states: Int[np.ndarray, "states"]
    ) -> Int[np.ndarray, "n states"]:
        """Returns the next state for every pair of a byte class and a state. `states` must be sorted."""

    def flags_of(self, states: Int[np.ndarray, "moves"]) -> UInt64[np.ndarray, "moves"]:
        """Returns each state's flags. A flag that is set without need costs time, and changes no result."""


class ByteTable(NamedTuple):
    """A DFA's transitions by class of bytes, where a class is a range that no edge splits."""

    byte_class: bytes
    step: Int[np.ndarray, "byte_classes states"]
    flags: UInt64[np.ndarray, "states"]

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

    def after_each(
        self, byte: Int[np.ndarray, "n"], states: Int[np.ndarray, "states"]
    ) -> Int[np.ndarray, "n states"]:
        if len(states) and states[-1] - states[0] < len(states):  # They are a range.
            return self.step[byte, states[0] : states[-1] + 1]
        return self.step[byte].take(states, axis=1)

    def flags_of(self, states: Int[np.ndarray, "moves"]) -> UInt64[np.ndarray, "moves"]:
        return self.flags.take(states)


class CountingTable(NamedTuple):
    """A byte table that also adds up a cost, such as a string's characters.

    Its state `state + states * n` is `state` of the plain table, reached at a total cost of n.
    """

    table: ByteTable
    counts: Int[np.ndarray, "states"]  # the cost of entering each
    dtype: np.dtype = np.dtype(np.int32)

    @property
    def byte_class(self) -> bytes:
        return self.table.byte_class

    @property
    def byte_classes(self) -> int:
        return self.table.byte_classes

    def after(
        self, byte: Int[np.ndarray, "n"], counts: Int[np.ndarray, "n"], states: Int[np.ndarray, "moves"]
    ) -> Int[np.ndarray, "moves"]:
        plain = states % len(self.counts)
        return self._counted(self.table.after(byte, counts, plain), states - plain)

    def after_each(
        self, byte: Int[np.ndarray, "n"], states: Int[np.ndarray, "states"]
    ) -> Int[np.ndarray, "n states"]:
        return self._counted(self.table.after_each(byte, states), 0)

    def flags_of(self, states: Int[np.ndarray, "moves"]) -> UInt64[np.ndarray, "moves"]:
        return self.table.flags_of(states % len(self.counts)) | np.uint64(STOP - 1)

    def _counted(self, targets: np.ndarray, before: np.ndarray | int) -> np.ndarray:
        return np.where(
            targets == DEAD, DEAD, before + targets + len(self.counts) * self.counts.take(targets)
        )


def byte_table(dfa: ByteDFA) -> ByteTable:
    byte_class, step = byte_steps(dfa)
    return ByteTable(byte_class, step, _flags(byte_class, step))


def byte_steps(dfa: ByteDFA) -> tuple[bytes, Int[np.ndarray, "byte_classes states"]]:
    """Each byte's class, and where each class leads from each state."""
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
    step.ravel()[(byte_class * states).take(dfa.low) + dfa.source] = target
    step.ravel()[((byte_class + 1) * states).take(dfa.high) + dfa.source] -= target
    for previous, row in itertools.pairwise(step):  # `cumsum` would go down one column at a time
        row += previous
    return byte_class.astype(np.uint8).tobytes(), step[:-1]


def _flags(byte_class: bytes, step: Int[np.ndarray, "byte_classes states"]) -> UInt64[np.ndarray, "states"]:
    differs = step[list(LETTERS.translate(byte_class))] != step[byte_class[USUAL_LETTER]]
    # As `packbits`, which is slow along this axis.
    bits = 1 << np.arange(8, dtype=np.uint8)
    octets = np.einsum("obs,b->os", differs.view(np.uint8).reshape(7, 8, -1), bits)
    return np.column_stack([kinds_that_move(byte_class, step), *octets]).view("<u8").ravel()
