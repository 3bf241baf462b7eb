"""What `prefill` returns: text that the model has read, for later calls to go on from."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree, UInt32

from jfsm._errors import Error
from jfsm._meshes import on_mesh, replicated
from jfsm._tracing import arrays_for, is_traced
from jfsm.tokens import Vocabulary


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
    _cache: PyTree  # None for a model without cursors
    _weights: UInt32[Array, "rows arrays"]  # a checksum of each of the model's arrays
    _model: Hashable = dataclasses.field(metadata={"static": True})  # its structure and shapes
    _vocabulary: Vocabulary = dataclasses.field(metadata={"static": True})
    _grows: bool = dataclasses.field(metadata={"static": True})  # no `max_len` was asked for

    def __getitem__(self, rows: int | slice | Sequence[int] | Int[ArrayLike, "*rows"]) -> "Context":
        """A copy of these rows, in this order. A traced index that is out of range fails its row."""
        count = len(self.lengths)
        index = np.arange(count)[rows] if isinstance(rows, slice) else rows
        index = arrays_for(index).asarray(index)
        if index.ndim > 1 or index.dtype.kind not in "iu" or not index.size:
            raise Error(f"Pick a context's rows by an integer, a slice or an Int[B], not {rows!r}.")
        index = index.reshape(-1)
        outside = (index < -count) | (index >= count)
        if not is_traced(outside) and outside.any():
            raise Error(f"An index is out of range for a context of {count} rows: {rows}.")
        return _picked(self, index, outside)

    __iter__ = None  # or Python would make one from `__getitem__`

    def __repr__(self) -> str:
        return f"Context(tokens={list(getattr(self.tokens, 'shape', ['...']))})"


def shared_out(context: Context, mesh: AbstractMesh) -> Context:
    """While tracing: every device holds all of it but the cache, which stays where it lies."""
    return dataclasses.replace(
        replicated(dataclasses.replace(context, _cache=None), mesh), _cache=context._cache
    )


@jax.jit
@functools.partial(on_mesh, place=shared_out)
def _picked(context: Context, rows: Int[Array, "picked"], outside: Bool[Array, "picked"]) -> Context:
    picked = jax.tree.map(lambda leaf: leaf[rows], context)
    return dataclasses.replace(picked, _failed=picked._failed | outside)
