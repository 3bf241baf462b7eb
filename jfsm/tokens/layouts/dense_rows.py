"""The literal table: an entry for every state and token."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, Integer, Shaped

from jfsm import _limits
from jfsm.tokens.host_table import DEAD, ENDED, HostTable


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DenseRows:
    """Unlike the other layouts, this one stores the moves of end-of-text ids too, and has no padding."""

    name: ClassVar[str] = "dense"

    next_state: Int[Array, "states vocab"]
    allow: Bool[Array, "states vocab"]
    distance: Int[Array, "states"]
    final: Bool[Array, "states"]

    @classmethod
    def from_host(cls, table: HostTable, eos_ids: tuple[int, ...]) -> "DenseRows":
        states, vocab = table.states, table.token_class.shape[1]
        what = f"A dense table of {states:,} states by {vocab:,} tokens"
        _limits.check("max_table_bytes", 5 * states * (vocab + 1), what)
        by_class = np.zeros((states, table.classes.max()), np.int32)
        by_class[table.source, table.move_class] = table.target
        next_state = np.empty((states, vocab), np.int32)
        for row, columns, part in zip(next_state, by_class, table.part, strict=True):
            columns.take(table.token_class[part], out=row)
        next_state[np.ix_(table.distance == 0, np.array(eos_ids, int))] = ENDED
        arrays: list = [next_state, next_state != DEAD, table.distance.astype(np.int32), table.final]
        return cls(*arrays)

    def to_host(self) -> HostTable:
        states, vocab = self.true_shape()
        next_state = np.asarray(self.next_state)
        live = next_state > ENDED
        source, token = (
            np.broadcast_to(axis, live.shape)[live] for axis in np.indices(live.shape, np.int32, True)
        )
        part, distance = np.zeros(states, np.uint16), np.asarray(self.distance)
        return HostTable(np.arange(vocab)[None], part, distance, source, token, next_state[live])

    def true_shape(self) -> tuple[int, int]:
        states, vocab = self.next_state.shape
        return states, vocab

    def mask(
        self, states: Int[Array, "batch"], within: Integer[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]:
        rows = self.next_state[states]
        return rows > ENDED if within is None else (rows > ENDED) & (self.distance[rows] < within[:, None])

    def lookup(self, states: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return self.next_state[states, tokens]

    def targets(self, states: Int[Array, "batch"], columns: int) -> Integer[Array, "batch first"]:
        return self.next_state[states]

    def spread(
        self, states: Int[Array, "batch"], columns: Shaped[Array, "batch first"]
    ) -> Shaped[Array, "batch vocab"]:
        return columns
