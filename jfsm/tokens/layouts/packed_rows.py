"""The layout for large, sparse tables: only the live moves, row after row."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Integer, Shaped, UInt

from jfsm._sizes import round_up
from jfsm.tokens.host_table import DEAD, UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.layouts.class_map import ClassMap
from jfsm.tokens.layouts.layout import check_size, padded

_MIN_STATES, _MIN_MOVES, _MIN_LONG_ROWS, _MIN_COLUMNS = 1 << 16, 1 << 18, 16, 1 << 12
_SHORTEST = 8
_LONG_ROW_ENTRIES = 6  # for each move, so that the long rows take about as much memory as the moves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class PackedRows:
    """A row's moves are sorted by column, so a transition is a binary search.

    A mask is made by scattering a row's moves, which is cheap only while rows are short. The few with more
    than `short` moves, such as those near the root of a trie, are also held in full.
    """

    name: ClassVar[str] = "packed"

    classes: ClassMap | None  # None when each token has its own column
    row_start: Int[Array, "states"]  # with one more for the end
    column: Integer[Array, "moves"]
    target: Integer[Array, "moves"]
    long_row: Integer[Array, "states"]  # 0 for a short row, which stands for a row without moves
    long_distance: UInt[Array, "long_rows columns"]  # each target's distance, or the type's maximum
    distance: Int[Array, "states"]
    final: Bool[Array, "states"]
    shape: Int[Array, "2"]
    short: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_host(cls, table: HostTable, eos_ids: tuple[int, ...]) -> "PackedRows":
        vocab, classes, lengths = table.token_class.shape[1], int(table.classes.max()), table.row_lengths
        by_token = np.array_equal(table.token_class, np.arange(vocab)[None])
        columns = vocab if by_token else min(round_up(classes, _MIN_COLUMNS, per_doubling=2), vocab + 1)
        states = round_up(table.states + 1, _MIN_STATES, per_doubling=4)
        short, room = _SHORTEST, _LONG_ROW_ENTRIES * max(len(table.source), _MIN_MOVES)
        while np.count_nonzero(lengths > short) * columns > room:
            short *= 4
        moves = round_up(len(table.source) + short, _MIN_MOVES, per_doubling=4)
        long = np.flatnonzero(lengths > short)
        long_rows = round_up(len(long) + 1, _MIN_LONG_ROWS, per_doubling=4)
        distance_dtype = np.min_scalar_type(table.distance[1:].max() + 1)
        check_size(
            table,
            states,
            (0 if by_token else ClassMap.nbytes_for(table, states, columns))
            + moves * (index_dtype(columns).itemsize + index_dtype(states).itemsize)
            + states * (4 + index_dtype(long_rows).itemsize)
            + long_rows * columns * distance_dtype.itemsize,
            max(moves, long_rows * columns),
        )

        long_row: Any = np.zeros(states, index_dtype(long_rows))
        long_row[long] = np.arange(1, len(long) + 1)
        never = np.iinfo(distance_dtype).max
        long_distance: Any = np.full((long_rows, columns), never, distance_dtype)
        table = table.in_order()
        places = (long_row[: table.states].astype(np.intp) * columns).repeat(lengths)
        places += table.move_class
        long_distance.ravel()[places] = table.distance.astype(distance_dtype).take(table.target)
        long_distance[0] = never  # The short rows wrote there.
        return cls(
            classes=None if by_token else ClassMap.from_host(table, states, columns),
            row_start=padded(np.cumsum(lengths) - lengths, states, np.int32, len(table.source)),
            column=padded(table.move_class, moves, index_dtype(columns)),
            target=padded(table.target, moves, index_dtype(states)),
            long_row=long_row,
            long_distance=long_distance,
            distance=padded(table.distance, states, np.int32, UNREACHABLE),
            final=padded(table.final, states, bool),
            shape=padded(np.array([table.states, classes]), 2, np.int32),
            short=short,
        )

    def to_host(self) -> HostTable:
        states, classes = self.true_shape()
        source = np.arange(states, dtype=np.int32).repeat(np.diff(np.asarray(self.row_start)[: states + 1]))
        column, target = (np.asarray(array)[: len(source)] for array in (self.column, self.target))
        by_token = np.arange(classes)[None], np.zeros(states, np.uint16)
        token_class, part = by_token if self.classes is None else self.classes.to_host(states)
        return HostTable(token_class, part, np.asarray(self.distance)[:states], source, column, target)

    def true_shape(self) -> tuple[int, int]:
        states, classes = np.asarray(self.shape).tolist()
        return states, classes

    def mask(
        self, states: Int[Array, "batch"], within: Integer[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]:
        moves = self.row_start[states][:, None] + jnp.arange(self.short, dtype=jnp.int32)[None]
        live = moves < self.row_start[states + 1][:, None]
        distances = self.long_distance[self.long_row[states]]
        columns = distances != np.iinfo(distances.dtype).max
        if within is not None:
            live &= self.distance[self.target[moves]] < within[:, None]
            columns &= distances.astype(jnp.int32) < within[:, None]
        places = jnp.where(live, self.column[moves].astype(jnp.int32), columns.shape[1])
        columns = columns.at[jnp.arange(len(states))[:, None], places].set(True, mode="drop")
        return self.spread(states, columns)

    def lookup(self, states: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Integer[Array, "batch"]:
        wanted = tokens if self.classes is None else self.classes.column(states, tokens)
        end = self.row_start[states + 1]

        def try_stride(move: Int[Array, "batch"], stride: Int[Array, ""]) -> tuple[Int[Array, "batch"], None]:
            further = move + stride
            return jnp.where(
                (further < end) & (self.column[further].astype(jnp.int32) <= wanted), further, move
            ), None

        strides = 1 << np.arange(self.long_distance.shape[1].bit_length(), dtype=np.int32)[::-1]
        move, _ = lax.scan(try_stride, self.row_start[states], jnp.asarray(strides), unroll=True)
        return jnp.where(
            (move < end) & (self.column[move].astype(jnp.int32) == wanted), self.target[move], DEAD
        )

    def targets(self, states: Int[Array, "batch"], columns: int) -> Integer[Array, "batch first"]:
        width = min(columns, self.long_distance.shape[1])
        moves = self.row_start[states][:, None] + jnp.arange(width, dtype=jnp.int32)[None]
        live = moves < self.row_start[states + 1][:, None]
        places = jnp.where(live, self.column[moves].astype(jnp.int32), width)
        empty = jnp.zeros(moves.shape, self.target.dtype)
        return empty.at[jnp.arange(len(states))[:, None], places].set(self.target[moves], mode="drop")

    def spread(
        self, states: Int[Array, "batch"], columns: Shaped[Array, "batch first"]
    ) -> Shaped[Array, "batch vocab"]:
        return columns if self.classes is None else self.classes.spread(states, columns)
