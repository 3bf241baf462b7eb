"""The ways to lay a table's rows out on the device."""

import dataclasses
from typing import ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm import _limits
from jfsm._errors import LimitError
from jfsm.tokens.classes import index_dtype
from jfsm.tokens.lower import DEAD, ENDED, UNREACHABLE, HostTable


class Layout(Protocol):
    """A pytree of arrays. A row has a column for each group of tokens, and the groups are its own affair."""

    name: ClassVar[str]

    @property
    def distance(self) -> Int[Array, "states"]: ...

    @property
    def final(self) -> Bool[Array, "states"]:
        """Whether a state accepts and no text can follow."""

    @classmethod
    def from_host(cls, table: HostTable, eos_ids: tuple[int, ...]) -> "Layout":
        """Gives NumPy leaves, after checking `max_table_bytes`."""

    def to_host(self) -> HostTable: ...

    def true_shape(self) -> tuple[int, int]:
        """States and columns without padding."""

    def rows(self, states: Int[Array, "*batch"]) -> Int[Array, "*batch columns"]:
        """The next state for every column."""

    def spread(self, columns: Bool[Array, "*batch columns"]) -> Bool[Array, "*batch vocab"]:
        """Gives every token the value of its column."""

    def lookup(self, states: Int[Array, "*batch"], tokens: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
        """The next state, for tokens that are in range."""


# Sizes as (entries, states, row width). Each set of shapes costs an XLA compilation of the loop, so ordinary
# constraints share the first two; past those, memory counts for more and each size is rounded on its own.
_TIERS = ((1 << 20, 1 << 13, 1 << 11), (7 << 19, 1 << 15, 1 << 12))
_LARGE_FLOOR = (3 << 22, 1 << 16, 1 << 12)


def padded_sizes(states: int, classes: int) -> tuple[int, int, int]:
    for entries, rows, width in _TIERS:
        if states * classes + width <= entries and states <= rows and classes <= width:
            return entries, rows, width
    entries, rows, width = _LARGE_FLOOR
    width = max(width, _power_of_two(classes))
    needed = states * classes + width
    octave = _power_of_two(needed)
    rounded = octave * 3 // 4 if needed <= octave * 3 // 4 else octave
    return max(entries, rounded), max(rows, _power_of_two(states)), width


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ClassRows:
    """A column for each class of tokens.

    Rows lie end to end at their true length, so that tall tables and wide ones have the same shapes. A row
    is read `width` entries at a time; what that takes from later rows belongs to no token.
    """

    name: ClassVar[str] = "classes"

    token_class: Int[Array, "vocab"]
    next_state: Int[Array, "entries"]
    row_start: Int[Array, "states"]
    distance: Int[Array, "states"]
    final: Bool[Array, "states"]
    shape: Int[Array, "2"]  # An array, since static sizes would make every table compile anew.
    width: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_host(cls, table: HostTable, eos_ids: tuple[int, ...]) -> "ClassRows":
        states, classes = table.next_state.shape
        vocab = len(table.token_class)
        entries, rows, width = padded_sizes(states, classes)
        state_dtype, class_dtype = index_dtype(rows), index_dtype(width)
        nbytes = entries * state_dtype.itemsize + vocab * class_dtype.itemsize + 9 * rows + 8
        _limits.check("max_table_bytes", nbytes, "The token table")
        if entries > np.iinfo(np.int32).max:
            raise LimitError(f"A table of {entries:,} entries is past what 32-bit indices can address.")
        arrays: list = [
            table.token_class.astype(class_dtype),
            _padded(table.next_state.ravel(), entries, state_dtype),
            _padded(np.arange(states) * classes, rows, np.dtype(np.int32)),
            _padded(table.distance, rows, np.dtype(np.int32), UNREACHABLE),
            _padded(_final(table), rows, np.dtype(bool)),
            np.array([states, classes], np.int32),
        ]
        return cls(*arrays, width=min(width, max(vocab + 1, classes)))  # type: ignore[misc]

    def to_host(self) -> HostTable:
        states, classes = self.true_shape()
        next_state = np.asarray(self.next_state)[: states * classes].reshape(states, classes)
        return HostTable(np.asarray(self.token_class), next_state, np.asarray(self.distance)[:states])

    def true_shape(self) -> tuple[int, int]:
        states, classes = np.asarray(self.shape).tolist()
        return states, classes

    def rows(self, states: Int[Array, "*batch"]) -> Int[Array, "*batch columns"]:
        def row(start: Int[Array, ""]) -> Int[Array, "columns"]:
            return jax.lax.dynamic_slice_in_dim(self.next_state, start, self.width)

        return jnp.vectorize(row, signature="()->(n)")(self.row_start[states])

    def spread(self, columns: Bool[Array, "*batch columns"]) -> Bool[Array, "*batch vocab"]:
        def gather(row: Bool[Array, "columns"]) -> Bool[Array, "vocab"]:
            return row.at[self.token_class].get(mode="promise_in_bounds")

        return jnp.vectorize(gather, signature="(n)->(v)")(columns)

    def lookup(self, states: Int[Array, "*batch"], tokens: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
        return self.next_state[self.row_start[states] + self.token_class[tokens].astype(jnp.int32)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DenseRows:
    """A column for each token, end-of-text included, and no padding."""

    name: ClassVar[str] = "dense"

    next_state: Int[Array, "states vocab"]
    allow: Bool[Array, "states vocab"]
    distance: Int[Array, "states"]
    final: Bool[Array, "states"]

    @classmethod
    def from_host(cls, table: HostTable, eos_ids: tuple[int, ...]) -> "DenseRows":
        states, vocab = len(table.distance), len(table.token_class)
        what = f"A dense table of {states:,} states by {vocab:,} tokens"
        _limits.check("max_table_bytes", 5 * states * (vocab + 1), what)
        next_state = table.next_state.astype(np.int32, copy=False).take(table.token_class, axis=1)
        next_state[:, list(eos_ids)] = np.where(table.distance == 0, ENDED, DEAD)[:, None]
        arrays: list = [next_state, next_state != DEAD, table.distance, _final(table)]
        return cls(*arrays)

    def to_host(self) -> HostTable:
        next_state = np.array(self.next_state, index_dtype(len(self.distance)))
        next_state[next_state == ENDED] = DEAD
        return HostTable(np.arange(next_state.shape[1]), next_state, np.asarray(self.distance))

    def true_shape(self) -> tuple[int, int]:
        states, vocab = self.next_state.shape
        return states, vocab

    def rows(self, states: Int[Array, "*batch"]) -> Int[Array, "*batch vocab"]:
        return self.next_state[states]

    def spread(self, columns: Bool[Array, "*batch vocab"]) -> Bool[Array, "*batch vocab"]:
        return columns

    def lookup(self, states: Int[Array, "*batch"], tokens: Int[Array, "*batch"]) -> Int[Array, "*batch"]:
        return self.next_state[states, tokens]


LAYOUTS: dict[str, type[Layout]] = {ClassRows.name: ClassRows, DenseRows.name: DenseRows}


def _final(table: HostTable) -> Bool[np.ndarray, "states"]:
    return (table.distance == 0) & (table.next_state.max(axis=1) == DEAD)


def _padded(values: np.ndarray, size: int, dtype: np.dtype, fill: int = 0) -> np.ndarray:
    padded = np.full(size, fill, dtype) if fill else np.zeros(size, dtype)
    padded[: len(values)] = values
    return padded


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
