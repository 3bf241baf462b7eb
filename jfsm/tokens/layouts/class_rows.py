"""The usual layout: an entry for every state and class of tokens."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Integer, Shaped

from jfsm._sizes import round_up
from jfsm.tokens.host_table import DEAD, UNREACHABLE, HostTable, index_dtype
from jfsm.tokens.layouts.class_map import ClassMap
from jfsm.tokens.layouts.layout import check_size, padded

# Sizes as (entries, states, row width). Each set of shapes costs an XLA compilation of the loop, so ordinary
# constraints share these two; past them, memory counts for more and each size is rounded on its own.
_TIERS = ((1 << 20, 1 << 13, 1 << 11), (7 << 19, 1 << 15, 1 << 12))
_LARGE_FLOOR = (3 << 22, 1 << 16, 1 << 12)
_LANE = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ClassRows:
    """Stores the rows end to end in one flat array, so that tall tables and wide ones have equal shapes.

    A step always reads `width` entries. Those past the row's true length come from later rows, but no token
    has those columns.
    """

    name: ClassVar[str] = "classes"

    classes: ClassMap
    next_state: Integer[Array, "entries"]
    row_start: Int[Array, "states"]
    distance: Int[Array, "states"]
    final: Bool[Array, "states"]
    shape: Int[Array, "2"]  # An array, since static sizes would make every table compile anew.
    width: int = dataclasses.field(metadata={"static": True})

    @staticmethod
    def is_ordinary(table: HostTable) -> bool:
        return _padded_sizes(table) in _TIERS

    @classmethod
    def from_host(cls, table: HostTable, eos_ids: tuple[int, ...]) -> "ClassRows":
        entries, states, width = _padded_sizes(table)
        dtype = index_dtype(states)
        nbytes = entries * dtype.itemsize + ClassMap.nbytes_for(table, states, width) + 4 * states
        check_size(table, states, nbytes, entries)
        widths = table.row_widths
        row_start = (widths.cumsum() - widths) * (widths > 0)
        next_state: Any = np.zeros(entries, dtype)
        next_state[row_start.take(table.source) + table.move_class] = table.target
        return cls(
            classes=ClassMap.from_host(table, states, width),
            next_state=next_state,
            row_start=padded(row_start, states, np.int32),
            distance=padded(table.distance, states, np.int32, UNREACHABLE),
            final=padded(table.final, states, bool),
            shape=padded(np.array([table.states, table.classes.max()]), 2, np.int32),
            width=min(width, table.token_class.shape[1] + 1),
        )

    def to_host(self) -> HostTable:
        states, _ = self.true_shape()
        next_state, row_start = np.asarray(self.next_state), np.asarray(self.row_start)[:states]
        live = np.flatnonzero(next_state[: row_start.max() + self.width])
        with_moves = np.flatnonzero(row_start)
        source = with_moves[row_start[with_moves].searchsorted(live, "right") - 1]
        distance = np.asarray(self.distance)[:states]
        return HostTable(
            *self.classes.to_host(states), distance, source, live - row_start[source], next_state[live]
        )

    def true_shape(self) -> tuple[int, int]:
        states, classes = np.asarray(self.shape).tolist()
        return states, classes

    def mask(
        self, states: Int[Array, "batch"], within: Integer[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]:
        def is_allowed(rows: Integer[Array, "batch columns"]) -> Bool[Array, "batch columns"]:
            return rows != DEAD if within is None else self.distance[rows] < within[:, None]

        def by_slices(starts: Int[Array, "batch"]) -> Bool[Array, "batch columns"]:
            return is_allowed(
                jax.vmap(lambda at: lax.dynamic_slice_in_dim(self.next_state, at, self.width))(starts)
            )

        def by_lanes(starts: Int[Array, "batch"]) -> Bool[Array, "batch columns"]:
            """A TPU makes a loop of unaligned slices, so it reads whole lanes and then shifts them."""
            count = -(-self.width // _LANE) + 1
            lanes = (starts // _LANE)[:, None] + jnp.arange(count, dtype=jnp.int32)[None]
            rows = self.next_state.reshape(-1, _LANE).take(lanes, axis=0, mode="clip")
            return _shifted(is_allowed(rows.reshape(len(starts), -1)), starts % _LANE)[:, : self.width]

        columns = lax.platform_dependent(self.row_start[states], tpu=by_lanes, default=by_slices)
        return self.classes.spread(states, columns)

    def lookup(self, states: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Integer[Array, "batch"]:
        return self.next_state[self.row_start[states] + self.classes.column(states, tokens)]

    def targets(self, states: Int[Array, "batch"], columns: int) -> Integer[Array, "batch first"]:
        places = self.row_start[states][:, None] + jnp.arange(min(columns, self.width), dtype=jnp.int32)[None]
        return self.next_state[places]

    def spread(
        self, states: Int[Array, "batch"], columns: Shaped[Array, "batch first"]
    ) -> Shaped[Array, "batch vocab"]:
        return self.classes.spread(states, columns)


def _shifted(flags: Bool[Array, "batch n"], by: Int[Array, "batch"]) -> Bool[Array, "batch fewer"]:
    """Shifts each row left by less than a lane. A product with a permutation rotates all lanes at once."""
    source = jnp.arange(_LANE, dtype=jnp.int32)[None, None] + by[:, None, None]
    turn = jnp.arange(_LANE, dtype=jnp.int32)[None, :, None] == source % _LANE
    turned = flags.reshape(len(flags), -1, _LANE).astype(jnp.bfloat16) @ turn.astype(jnp.bfloat16) > 0
    return jnp.where(source < _LANE, turned[:, :-1], turned[:, 1:]).reshape(len(flags), -1)


def _padded_sizes(table: HostTable) -> tuple[int, int, int]:
    needed, classes = table.entries, int(table.classes.max())
    for entries, states, width in _TIERS:
        if needed + width <= entries and table.states <= states and classes <= width:
            return entries, states, width
    entries, states, width = _LARGE_FLOOR
    width = round_up(classes, width)
    return round_up(needed + width, entries, per_doubling=2), round_up(table.states, states), width
