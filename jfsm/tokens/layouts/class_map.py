"""Maps each token to its class, which is its column in a row of the table."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Integer, Shaped, UInt32

from jfsm._sizes import round_up
from jfsm.tokens.host_table import HostTable, index_dtype
from jfsm.tokens.layouts.layout import padded

_MIN_PARTS = 16
# A TPU gathers slowly, so there tokens pick their bit out of packed columns. That takes time in proportion
# to the columns, and by the compiler's estimates it stops paying past these numbers of them.
_MAX_PRODUCT_COLUMNS, _MAX_SELECT_COLUMNS = 1 << 14, 1 << 12


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ClassMap:
    token_class: Integer[Array, "*parts vocab"]  # without that axis if there is one part
    part: Integer[Array, "states"] | None  # None if there is one part

    @staticmethod
    def nbytes_for(table: HostTable, states: int, columns: int) -> int:
        parts = _parts(table)
        for_tokens = parts * table.token_class.shape[1] * index_dtype(columns).itemsize
        return for_tokens + (parts > 1) * states * index_dtype(parts).itemsize

    @classmethod
    def from_host(cls, table: HostTable, states: int, columns: int) -> "ClassMap":
        parts = _parts(table)
        part = padded(table.part, states, index_dtype(parts)) if parts > 1 else None
        token_class = padded(table.token_class, parts, index_dtype(columns))
        return cls(token_class if parts > 1 else token_class[0], part)

    def to_host(
        self, states: int
    ) -> tuple[Integer[np.ndarray, "parts vocab"], Integer[np.ndarray, "states"]]:
        part = np.zeros(states, np.uint16) if self.part is None else np.asarray(self.part)[:states]
        return np.atleast_2d(np.asarray(self.token_class))[: int(part.max()) + 1], part

    def column(self, states: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return self.token_class[tokens if self.part is None else (self.part[states], tokens)].astype(
            jnp.int32
        )

    def spread(
        self, states: Int[Array, "batch"], columns: Shaped[Array, "batch columns"]
    ) -> Shaped[Array, "batch vocab"]:
        """Gives every token the value of its column."""
        if self.part is None:
            token_class, gather = self.token_class, jax.vmap(_gather, (0, None))
            on_tpu = _by_product if columns.shape[1] <= _MAX_PRODUCT_COLUMNS else gather
        else:
            token_class, gather = self.token_class[self.part[states]], jax.vmap(_gather)
            on_tpu = _by_selects if columns.shape[1] <= _MAX_SELECT_COLUMNS else gather
        on_tpu = on_tpu if columns.dtype == bool else gather
        return lax.platform_dependent(columns, token_class, tpu=on_tpu, cuda=_by_entries, default=gather)


def _gather(row: Shaped[Array, "columns"], token_class: Integer[Array, "vocab"]) -> Shaped[Array, "vocab"]:
    return row.at[token_class].get(mode="promise_in_bounds")


def _by_entries(
    columns: Shaped[Array, "batch columns"], token_class: Integer[Array, "*rows vocab"]
) -> Shaped[Array, "batch vocab"]:
    """Gathers row by row. On a GPU, a gather of whole columns would make XLA transpose the logits."""
    return jax.vmap(_gather)(columns, jnp.broadcast_to(token_class, (len(columns), token_class.shape[-1])))


def _by_product(
    columns: Bool[Array, "batch columns"], token_class: Integer[Array, "vocab"]
) -> Bool[Array, "batch vocab"]:
    """A one-hot product gives each token the byte that holds its column. bfloat16 holds a byte exactly."""
    packed = _packed(columns, 8).astype(jnp.bfloat16)
    place, bit = jnp.divmod(token_class.astype(jnp.uint32)[None], 8)
    one_hot = (jnp.arange(packed.shape[1], dtype=jnp.uint32)[:, None] == place).astype(jnp.bfloat16)
    return (jnp.dot(packed, one_hot, preferred_element_type=jnp.float32).astype(jnp.uint32) >> bit) & 1 == 1


def _by_selects(
    columns: Bool[Array, "batch columns"], token_class: Integer[Array, "batch vocab"]
) -> Bool[Array, "batch vocab"]:
    """Rows with classes of their own share no product, so each token selects among its row's words."""
    packed = _packed(columns, 32)
    place, bit = jnp.divmod(token_class.astype(jnp.uint32), 32)
    words = (jnp.broadcast_to(word, place.shape) for word in jnp.split(packed, packed.shape[1], axis=1))
    return (lax.select_n(place.astype(jnp.int32), *words) >> bit) & 1 == 1


def _packed(columns: Bool[Array, "batch columns"], bits: int) -> UInt32[Array, "batch words"]:
    columns = jnp.pad(columns, ((0, 0), (0, -columns.shape[1] % bits)))
    groups = columns.reshape(len(columns), columns.shape[1] // bits, bits).astype(jnp.uint32)
    return (groups << jnp.arange(bits, dtype=jnp.uint32)[None, None]).sum(axis=2, dtype=jnp.uint32)


def _parts(table: HostTable) -> int:
    parts = len(table.token_class)
    return 1 if parts == 1 and table.start is None else round_up(parts, _MIN_PARTS, per_doubling=2)
