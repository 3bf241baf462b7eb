"""Links tokens to the columns of a row."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm.tokens.host_table import HostTable, index_dtype
from jfsm.tokens.layouts.layout import padded, round_up

_MIN_PARTS = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ClassMap:
    token_class: Int[Array, "parts vocab"]
    part: Int[Array, "states"] | None  # None unless the table is a stack

    @staticmethod
    def nbytes_for(table: HostTable, states: int, columns: int) -> int:
        parts = _parts(table)
        for_tokens = parts * table.token_class.shape[1] * index_dtype(columns).itemsize
        return for_tokens + (parts > 1) * states * index_dtype(parts).itemsize

    @classmethod
    def from_host(cls, table: HostTable, states: int, columns: int) -> "ClassMap":
        parts = _parts(table)
        part = padded(table.part, states, index_dtype(parts)) if parts > 1 else None
        arrays: list = [padded(table.token_class, parts, index_dtype(columns)), part]
        return cls(*arrays)

    def to_host(self, states: int) -> tuple[Int[np.ndarray, "parts vocab"], Int[np.ndarray, "states"]]:
        part = np.zeros(states, np.uint16) if self.part is None else np.asarray(self.part)[:states]
        return np.asarray(self.token_class)[: int(part.max()) + 1], part

    def column(self, states: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return self.token_class[0 if self.part is None else self.part[states], tokens].astype(jnp.int32)

    def spread(
        self, states: Int[Array, "batch"], columns: Bool[Array, "batch columns"]
    ) -> Bool[Array, "batch vocab"]:
        """Gives every token the value of its column."""
        if self.part is None:
            return jax.vmap(_gather, (0, None))(columns, self.token_class[0])
        return jax.vmap(_gather)(columns, self.token_class[self.part[states]])


def _gather(row: Bool[Array, "columns"], token_class: Int[Array, "vocab"]) -> Bool[Array, "vocab"]:
    return row.at[token_class].get(mode="promise_in_bounds")


def _parts(table: HostTable) -> int:
    return 1 if table.start is None else round_up(len(table.token_class), _MIN_PARTS, per_doubling=2)
