"""What `prefill` returns: text that the model has read, for later calls to go on from."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree, UInt32

from jfsm._errors import Error
from jfsm._meshes import gathered, replicated
from jfsm._programs import program
from jfsm._tracing import is_traced
from jfsm._trees import pick_rows
from jfsm.tokens import Vocabulary

Index: TypeAlias = int | slice | Sequence[int] | Int[ArrayLike, "*rows"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Context:
    """Rows of tokens with the model's cache of them, as a pytree. No call changes one, so it can be reused.

    Every leaf has a leading axis of rows.

    Attributes:
        tokens: Each row's ids, filled up with 0. Even a single prompt has the axis of rows.
        lengths: How many each row has.

    Example:
        >>> context = jfsm.prefill(params, ["One, two,", "A, B,"], max_len=32)
        >>> context.tokens.shape, context[1].tokens.shape
        ((2, 32), (1, 32))
    """

    tokens: Int[Array, "rows max_len"]
    lengths: Int[Array, "rows"]
    _failed: Bool[Array, "rows"]  # the row ended in `Finish.ERROR`, and so does whatever follows it
    # How many of the last tokens the cache lacks: one, whose logits an empty prompt needs, and after
    # `prefill` a second, since healing may take one back.
    _unread: Int[Array, "rows"]
    _chat: Int[
        Array, "rows 6"
    ]  # what lets a chat go on: the fields of `jfsm.tools.HeldChat` after its tokens
    _cache: PyTree  # None for a model without cursors
    _weights: UInt32[Array, "rows arrays"]  # a checksum of each of the model's arrays
    _model: Hashable = dataclasses.field(metadata={"static": True})  # its structure and shapes
    _vocabulary: Vocabulary = dataclasses.field(metadata={"static": True})
    _grows: bool = dataclasses.field(metadata={"static": True})  # no `max_len` was asked for

    def __getitem__(self, rows: Index) -> "Context":
        """A copy of these rows, in this order. A traced index that is out of range fails its row."""
        if not (index := read_index(rows, np.shape(self.lengths), "a context")).size:
            raise Error(f"The index {rows!r} picks no row of this context.")
        return self._take(index.reshape(-1))

    def _take(self, index: Int[Array | np.ndarray, "picked"]) -> "Context":
        return _picked(self, index)

    __iter__ = None  # or Python would make one from `__getitem__`

    def __repr__(self) -> str:
        return f"Context(tokens={list(getattr(self.tokens, 'shape', ['...']))})"


def shared_out(context: Context, mesh: AbstractMesh) -> Context:
    """While tracing: every device holds all of it but the cache, which stays where it lies."""
    return dataclasses.replace(
        replicated(dataclasses.replace(context, _cache=None), mesh), _cache=context._cache
    )


@program(place=shared_out)
def _picked(context: Context, index: Int[Array, "picked"]) -> Context:
    picked = pick_rows(context, context.lengths.shape, index)  # Under `vmap` or `scan` it gains an axis.
    return dataclasses.replace(picked, _failed=picked._failed | (index < 0))


def read_index(rows: Any, shape: tuple[int, ...], owner: str) -> Int[Array | np.ndarray, "*picked"]:
    """The places of these rows among all. -1 stands for a traced index that is out of range."""
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    try:
        if is_traced(rows):
            return jnp.asarray(places).at[rows].get(mode="fill", fill_value=-1)
        return np.asarray(places[jax.device_get(gathered(rows))])
    except (IndexError, TypeError):
        size = " × ".join(map(str, shape)) or "one prompt, with no axis of"
        raise Error(f"{rows!r} is no index, or is out of range for {owner} of {size} rows.") from None
