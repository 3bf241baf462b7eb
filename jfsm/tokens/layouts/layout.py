"""What every layout offers, and the padding that lets tables share a compiled program."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int, Integer, Shaped

from jfsm import _limits
from jfsm._errors import LimitError
from jfsm.tokens.host_table import HostTable


class Layout(Protocol):
    """A table's moves, as a pytree of arrays.

    A layout does not decide when a row may end, since the end-of-text ids may come from the model and not
    from the table.
    """

    name: ClassVar[str]

    @property
    def distance(self) -> Int[Array, "states"]: ...

    @property
    def final(self) -> Bool[Array, "states"]:
        """Whether a state accepts and no text can follow."""

    @classmethod
    def from_host(cls, table: HostTable, eos_ids: tuple[int, ...]) -> "Layout":
        """Checks `max_table_bytes`, and builds the layout. Its leaves are still NumPy arrays."""

    def to_host(self) -> HostTable: ...

    def true_shape(self) -> tuple[int, int]:
        """States and columns without padding."""

    def mask(
        self, states: Int[Array, "batch"], within: Integer[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]:
        """The tokens that lead to a live state, whose distance is below `within` if that is given."""

    def lookup(self, states: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Integer[Array, "batch"]:
        """The next state, for tokens that are in range."""

    def targets(self, states: Int[Array, "batch"], columns: int) -> Integer[Array, "batch first"]:
        """The next state in each of a row's first columns. A column that no token has may hold any state."""

    def spread(
        self, states: Int[Array, "batch"], columns: Shaped[Array, "batch first"]
    ) -> Shaped[Array, "batch vocab"]:
        """Gives every token the value of its column."""


def check_size(table: HostTable, states: int, nbytes: int, longest_array: int) -> None:
    """Raises if a table is too large.

    `nbytes` counts a layout's own arrays. This adds those that every layout has for each state: the distance,
    the `final` flag, the item and the frames.
    """
    if table.frames:
        nbytes += 8 * (2 + table.frames.returns.shape[1] + 6 * bool(table.frames.registers)) * states
        nbytes += 4 * table.frames.resumes.size
    _limits.check("max_table_bytes", nbytes + states * (5 if table.item is None else 9), "The token table")
    if longest_array > np.iinfo(np.int32).max:
        raise LimitError(f"A table of {longest_array:,} entries is past what 32-bit indices can address.")


def padded(values: np.ndarray, size: int, dtype: DTypeLike, fill: int = 0) -> Any:
    shape = (size, *values.shape[1:])
    result = np.full(shape, fill, np.dtype(dtype)) if fill else np.zeros(shape, np.dtype(dtype))
    result[: len(values)] = values
    return result


def side_by_side(parts: Sequence[Int[np.ndarray, "rows *columns"]], size: int) -> Any:
    """Makes the arrays the columns of one, and pads that to `size` rows."""
    return padded(np.column_stack(parts), size, np.int32)


def rows_at(table: Array, *indices: Int[Array, "*#shape"]) -> Array:
    """`table[indices]` for indices that are in range, which takes fewer operations."""
    return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
