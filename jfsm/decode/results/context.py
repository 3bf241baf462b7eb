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
    """Rows of tokens together with the model's cache of them, as a pytree.

    `prefill` returns one, and so does `generate` with `keep_context=True`. Pass it as `context=` to continue
    its rows. The call gives what a fresh call on all the tokens would, and processors see all of them as the
    prompt. No call modifies a context, so it can be reused.

    A context has one row that all the prompts follow, or one row for each prompt. `context[rows]` copies some
    rows, and a list of contexts stands for their rows in order. After `num_samples`, a prompt's samples are
    consecutive rows. A kept context holds everything that was sampled, including an end-of-text id, the
    thinking, and what a stop string cut from `.text`.

    `generate`, `stream`, `generate_batches`, `beam_search` and `smc` use the cache. `score` and
    `rank_choices` read the tokens again, so that gradients reach them, and therefore accept a context from
    other weights.

    Attributes:
        tokens: Each row's ids, padded on the right with 0. There is an axis of rows even for a single prompt.
        lengths: How many tokens each row holds.

    Example:
        >>> context = jfsm.prefill(params, ["One, two,", "A, B,"], max_len=32)
        >>> context.tokens.shape, context[1].tokens.shape
        ((2, 32), (1, 32))

    Prompts:
        A string that follows a context gets no start token, and is tokenised separately, so split your text
        before a space or at a special token. An empty prompt continues from the context's end. The end of a
        `prefill` is healed as a prompt's would be. jfsm never takes back a sampled token, so it refuses
        `heal=True` for an empty prompt after one.

    Chats:
        Pass the whole chat, with the answer and the new messages appended. jfsm reads only the new messages.
        The model continues from the tokens that it sampled, even if the template would now write that turn
        differently, as when it drops the thinking. If the earlier messages, the tools or the template differ,
        the error shows where. The context's tools stay declared in a turn that has none. A chat cannot follow
        a traced context.

    Size:
        The `max_len` that was given to `prefill` bounds a row's context, prompt and `max_tokens` together. If
        the context has a row for each prompt, the contexts that are kept from it have the same shapes, so
        turns can run in `lax.scan`. A context that was kept by a call without `context=` has no `max_len`,
        and grows up to the model's `context_length`.

    Errors:
        jfsm checks a context before it uses the cache.

        - A full context raises `LimitError`. Under `jit`, its row ends in `Finish.ERROR`.
        - A context from a model with another vocabulary, checkpoint, shape or dtype raises `Error`.
        - A context from other weights, as from before a training step, raises `Error`. Under `jit`, every row
          ends in `Finish.ERROR`. The weights are compared by a 32-bit checksum of each array. Eager calls
          compute these once for a model, but under `jit`, every call that takes or makes a context reads the
          weights once more.
        - A row that ended in `Finish.ERROR` ends that way again in every call that continues it.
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
        """Copies these rows, in this order. A traced index that is out of range gives a failed row."""
        if not (index := read_index(rows, np.shape(self.lengths), "a context")).size:
            raise Error(f"The index {rows!r} picks no row of this context.")
        return self._take(index.reshape(-1))

    def _take(self, index: Int[Array | np.ndarray, "picked"]) -> "Context":
        return _picked(self, index)

    __iter__ = None  # or Python would make one from `__getitem__`

    def __repr__(self) -> str:
        return f"Context(tokens={list(getattr(self.tokens, 'shape', ['...']))})"


def shared_out(context: Context, mesh: AbstractMesh) -> Context:
    """Inside a program, replicates a context on the mesh, except for the cache, which keeps its sharding."""
    return dataclasses.replace(
        replicated(dataclasses.replace(context, _cache=None), mesh), _cache=context._cache
    )


@program(place=shared_out)
def _picked(context: Context, index: Int[Array, "picked"]) -> Context:
    picked = pick_rows(context, context.lengths.shape, index)  # Under `vmap` or `scan` it gains an axis.
    return dataclasses.replace(picked, _failed=picked._failed | (index < 0))


def read_index(rows: Any, shape: tuple[int, ...], owner: str) -> Int[Array | np.ndarray, "*picked"]:
    """Converts an index to flat row numbers, with -1 for a traced index that is out of range."""
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    try:
        if is_traced(rows):
            return jnp.asarray(places).at[rows].get(mode="fill", fill_value=-1)
        return np.asarray(places[jax.device_get(gathered(rows))])
    except (IndexError, TypeError):
        size = " × ".join(map(str, shape)) or "one prompt, with no axis of"
        raise Error(f"{rows!r} is no index, or is out of range for {owner} of {size} rows.") from None
