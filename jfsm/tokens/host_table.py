"""A token table on the host: what lowering makes, what files hold, and what layouts are built from."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from jfsm.automata import DEAD as DEAD
from jfsm.automata import ENDED as ENDED
from jfsm.automata import START as START
from jfsm.tokens.host_frames import HostFrames, concatenate_frames, without_frames

UNREACHABLE = np.iinfo(np.int32).max
NO_ITEM = -1


def index_dtype(count: int) -> np.dtype:
    """The narrowest type in use for the numbers below `count`."""
    return np.dtype(np.uint16 if count <= 1 << 16 else np.int32)


@dataclasses.dataclass(frozen=True)
class HostTable:
    """A list of the allowed moves, in any order.

    No move starts or ends in `DEAD` or `ENDED`, and end-of-text after a match needs no move. States are
    numbered as in a `ByteDFA`. They are split into parts, and each part has its own classes of tokens. A
    small table has one part, and a stack of tables has the parts of all its constraints.
    """

    token_class: Int[np.ndarray, "parts vocab"]
    part: Int[np.ndarray, "states"]
    distance: Int[np.ndarray, "states"]  # in tokens to the nearest match; `UNREACHABLE` for `DEAD` alone
    source: Int[np.ndarray, "moves"]
    move_class: Int[np.ndarray, "moves"]
    target: Int[np.ndarray, "moves"]
    start: Int[np.ndarray, "*rows"] | None = None  # of a stack; other tables begin at `START`
    item: Int[np.ndarray, "states"] | None = None  # of a catalogue: the item that ends there, or `NO_ITEM`
    frames: HostFrames | None = None  # of a grammar; `distance` then goes only as far as the nearest pop

    @property
    def states(self) -> int:
        return len(self.distance)

    @property
    def nbytes(self) -> int:
        return sum(getattr(getattr(self, field.name), "nbytes", 0) for field in dataclasses.fields(self))

    @functools.cached_property
    def classes(self) -> Int[np.ndarray, "parts"]:
        return self.token_class.max(axis=1).astype(np.int64) + 1

    @functools.cached_property
    def entries(self) -> int:
        return int(self.row_widths.sum())

    @functools.cached_property
    def row_widths(self) -> Int[np.ndarray, "states"]:
        """The number of classes in each state's row. It is 0 without moves, where `DEAD`'s row serves."""
        widths = self.classes.take(self.part) * (self.row_lengths > 0)
        widths[DEAD] = self.classes.max()
        return widths

    @functools.cached_property
    def row_lengths(self) -> Int[np.ndarray, "states"]:
        """How many moves each state has."""
        return np.bincount(self.source, minlength=self.states)

    @property
    def final(self) -> Bool[np.ndarray, "states"]:
        """Whether each state accepts and no text can follow."""
        final = self.distance == 0
        final[self.source] = False
        return final

    @property
    def is_in_order(self) -> bool:
        """Whether the moves are sorted by source, then by class, and none is there twice."""
        source, column = self.source, self.move_class
        if (source[1:] < source[:-1]).any():
            return False
        return bool(((source[1:] > source[:-1]) | (column[1:] > column[:-1])).all())

    def in_order(self) -> "HostTable":
        if self.is_in_order:
            return self
        # SciPy sorts by counting, which is ten times as fast as `argsort`.
        rows = sparse.csr_array((self.target, (self.source, self.move_class)))
        source = np.arange(rows.shape[0], dtype=self.source.dtype).repeat(np.diff(rows.indptr))
        move_class = rows.indices.astype(self.move_class.dtype)
        return dataclasses.replace(self, source=source, move_class=move_class, target=rows.data)


def free_table(vocab_size: int) -> HostTable:
    """Makes the table of free text, which allows every token, special ones too, and always accepts."""
    loop, zeros = np.array([START]), np.zeros(START + 1, np.uint16)
    distance = np.array([UNREACHABLE, 0, 0], np.int32)
    return HostTable(np.zeros((1, vocab_size), np.uint16), zeros, distance, loop, zeros[:1], loop)


def concatenate(tables: Sequence[HostTable], rows: Sequence[int]) -> HostTable:
    """A stack whose row `i` follows `tables[rows[i]]`. They share `DEAD` and `ENDED`."""
    shifts = np.cumsum([0, *(table.states - START for table in tables)])
    first_parts = np.cumsum([0, *(len(table.token_class) for table in tables)])
    dtype = index_dtype(START + shifts[-1])
    class_dtype = index_dtype(max(table.classes.max() for table in tables))

    def join_states(reserved: list[int], arrays: list[np.ndarray]) -> Int[np.ndarray, "states"]:
        return np.concatenate([reserved, *(array[START:] for array in arrays)], dtype=np.int32)

    def join_shifted(arrays: list[np.ndarray]) -> Int[np.ndarray, "moves"]:
        return np.concatenate(
            [(array + shift).astype(dtype) for array, shift in zip(arrays, shifts[:-1], strict=True)]
        )

    starts = np.array([START if table.start is None else table.start for table in tables])
    items = [np.full(table.states, NO_ITEM) if table.item is None else table.item for table in tables]
    return HostTable(
        token_class=np.concatenate([table.token_class.astype(class_dtype, copy=False) for table in tables]),
        part=join_states([0, 0], [t.part + first for t, first in zip(tables, first_parts[:-1], strict=True)]),
        distance=join_states([UNREACHABLE, 0], [table.distance for table in tables]),
        source=join_shifted([table.source for table in tables]),
        move_class=np.concatenate([table.move_class.astype(class_dtype, copy=False) for table in tables]),
        target=join_shifted([table.target for table in tables]),
        start=np.where(starts == DEAD, DEAD, starts + shifts[:-1])[list(rows)].astype(np.int32),
        item=join_states([NO_ITEM] * 2, items) if any(t.item is not None for t in tables) else None,
        frames=concatenate_frames([table.frames or without_frames(table.distance) for table in tables])
        if any(table.frames for table in tables)
        else None,
    )
