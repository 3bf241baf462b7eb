"""A constraint as device arrays, and the pure functions that step through it."""

import dataclasses
import functools
import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, Integer, Shaped

from jfsm._errors import Error
from jfsm._tracing import arrays_for, is_traced, on_host
from jfsm.tokens import file_format
from jfsm.tokens.frames import Frames, Room, Stack, empty_stack
from jfsm.tokens.host_table import DEAD, ENDED, NO_ITEM, START, HostTable
from jfsm.tokens.layouts import LAYOUTS, DenseRows, Layout, best_layout
from jfsm.tokens.layouts.layout import padded
from jfsm.tokens.unrolling import without_stack
from jfsm.tokens.vocabulary import Vocabulary


class State(NamedTuple):
    """Where each row is in a `TokenFSM`. Opaque: a pytree whose leaves have a leading batch axis."""

    position: Int[Array, "*batch"]
    stack: Stack | None = None  # of a grammar


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TokenFSM:
    """A constraint compiled for one vocabulary, as a pytree of device arrays. Made by `jfsm.compile`.

    Pass it to jitted functions as an argument: tables of a similar size then share one compilation.

    Example:
        >>> table = jfsm.compile(jfsm.regex("ab+"), jfsm.Vocabulary([None, b"a", b"b"], eos_ids=0))
        >>> state = table.advance(table.init(1), [1])
        >>> table.allowed(state).tolist(), table.distance(state).tolist()
        ([[False, False, True]], [1])
    """

    _layout: Layout
    _start: Int[Array, "*rows"] | None  # None unless it is a stack, or was picked from one
    _item: Int[Array, "states"] | None
    _token_digest: str = dataclasses.field(metadata={"static": True})
    _vocab_size: int = dataclasses.field(metadata={"static": True})
    _eos_ids: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    _frames: Frames | None = None  # of a grammar
    # The sizes of its stacks, which may be more than its frames need.
    _room: Room | None = dataclasses.field(default=None, metadata={"static": True})

    def init(self, batch_size: int) -> State:
        """The state of `batch_size` rows before their first token."""
        _check_size("batch_size", batch_size)
        if self._rows not in (None, batch_size):
            raise Error(f"This table has a constraint for each of {self._rows} rows, not {batch_size}.")
        start = jnp.full(batch_size, self.start, jnp.int32)
        return State(start, self._room and empty_stack(_at(self._layout.distance, start), self._room))

    def allowed(
        self, state: State, width: int | None = None, *, tokens_left: Int[ArrayLike, "*#batch"] | None = None
    ) -> Bool[Array, "*batch width"]:
        """The tokens that may come next.

        Args:
            state: From `init` or `advance`.
            width: Cuts the mask, or pads it with False, to fit the logits.
            tokens_left: Keeps only the tokens after which a match fits in this many, the next one included.
        """
        states, width = self._position(state), self._vocab_size if width is None else width
        _check_size("width", width)
        left = None if tokens_left is None else jnp.asarray(tokens_left)
        if left is not None and (left.shape not in ((), states.shape) or left.dtype.kind not in "iu"):
            raise Error(f"`tokens_left` must be an integer, or one for each row, not {tokens_left!r}.")
        return _allowed(self, state, left, int(width))

    def advance(self, state: State, tokens: Int[ArrayLike, "*batch"] | Sequence[int]) -> State:
        """The state after one token per row. A forbidden token leads to the dead state, for good."""
        states = self._position(state)
        ids = jnp.asarray(tokens) if is_traced(tokens) or isinstance(tokens, Array) else np.asarray(tokens)
        if ids.shape != states.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise Error(f"Expected integer tokens of shape {states.shape}, not {ids.dtype} of {ids.shape}.")
        if isinstance(ids, np.ndarray):  # JAX would wrap 64-bit ids around into range.
            ids = ids.astype(np.int64).clip(-1, self._vocab_size).astype(np.int32)
        return _advance(self, state, ids)

    def accepting(self, state: State) -> Bool[Array, "*batch"]:
        """Whether each row's text so far is a full match."""
        return _accepting(self, self._position(state))

    def distance(self, state: State) -> Int[Array, "*batch"]:
        """The fewest tokens from each row to a match: 0 when accepting, and the largest int32 when dead.

        With a stack it may be too many, since it counts a token for each bracket that is to be closed.
        """
        self._position(state)
        return _distance(self, state)

    def exhausted(self, state: State) -> Bool[Array, "*batch"]:
        """Whether each row is a match that only end-of-text can follow."""
        return _at(self._layout.final, self._position(state))

    def item(self, state: State) -> Int[Array, "*batch"]:
        """The index of the item of `from_token_sequences` that each row spells, or -1. Ending forgets it."""
        states = self._position(state)
        return jnp.full_like(states, NO_ITEM) if self._item is None else _at(self._item, states)

    def dense(self) -> "TokenFSM":
        """The same constraint with one column per token, which has `.next_state` and `.allow`.

        It has a state for each count and each set of keys, so a large schema may be past the limits.
        """
        if isinstance(self._layout, DenseRows):
            return self
        table = self._to_host("dense")
        if self._frames is not None:
            table = without_stack(table, self.init(self._rows or 1), functools.partial(_moved, self))
        return self._from_host(table, self._token_digest, self._eos_ids, DenseRows)

    def __getitem__(self, index: int | slice | Sequence[int] | Int[ArrayLike, "*rows"]) -> "TokenFSM":
        """Of a stack: the constraint at an index, or one for each row by an array of them or a slice.

        A traced index that is out of range gives a row that is dead from the start.
        """
        if self._start is None or self._rows is None:
            raise Error("Only a table from `jfsm.stack` has rows to pick from.")
        picked = index if isinstance(index, slice) else _read_index(index, self._rows)
        return dataclasses.replace(self, _start=self._start.at[picked].get(mode="fill", fill_value=DEAD))

    __iter__ = None  # or Python would make one from `__getitem__`

    @property
    def next_state(self) -> Int[Array, "states vocab"]:
        """Of a dense table: where each token leads from each state. State 0 is dead."""
        return self._dense_layout("next_state").next_state

    @property
    def allow(self) -> Bool[Array, "states vocab"]:
        """Of a dense table: whether each token may come next in each state."""
        return self._dense_layout("allow").allow

    @property
    def start(self) -> int | Int[Array, "*rows"]:
        """The start state's row in `next_state` and `allow`. A stack has one for each of its rows."""
        return START if self._start is None else self._start

    @property
    def nbytes(self) -> int:
        """The size on the device, padding included."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file. If that fails, a file already at `path` is left as it was."""
        header = file_format.Header(self._layout.name, self._token_digest, self._eos_ids)
        file_format.write(path, header, self._to_host("save"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "TokenFSM":
        """Reads and checks a file that `save` wrote."""
        header, table = file_format.read(path)
        return cls._from_host(table, header.token_digest, header.eos_ids, LAYOUTS[header.layout])

    def __repr__(self) -> str:
        if not all(isinstance(leaf, Array) for leaf in jax.tree.leaves(self)) or is_traced(self):
            return f"TokenFSM({self._vocab_size:,} tokens)"
        states, columns = self._layout.true_shape()
        kind = "dense" if isinstance(self._layout, DenseRows) else f"{columns:,} classes"
        kind += ", packed" if self._layout.name == "packed" else ""
        kind += "" if self._frames is None else f", {int(self._frames.sizes[0]):,} levels"
        rows = "" if self._rows is None else f"{self._rows:,} rows, "
        return (
            f"TokenFSM({rows}{states:,} states, {self._vocab_size:,} tokens, {kind}, {self.nbytes:,} bytes)"
        )

    @property
    def _rows(self) -> int | None:
        """How many rows have a constraint of their own, or None if one serves any batch."""
        return None if self._start is None or not self._start.ndim else len(self._start)

    @functools.cached_property
    def _identity(self) -> object:
        """Stands for this table in the keys of a cache, which must not keep its arrays alive."""
        return object()

    @functools.cached_property
    def _fewest_tokens(self) -> Int[np.ndarray, "*rows"]:
        """The length of the shortest match, on the host."""
        with jax.ensure_compile_time_eval():
            return np.asarray(self._layout.distance[self.start])

    @functools.cached_property
    def _memo(self) -> dict[type, Any]:
        """What other modules have worked out about this table, by its type."""
        return {}

    def _position(self, state: State) -> Int[Array, "*batch"]:
        if not isinstance(state, State):
            raise Error(f"Expected a state from `init` or `advance`, not {type(state).__name__}.")
        if self._frames and (state.stack is None or not self._frames.fits(state.stack)):
            raise Error("This state is another table's. Get one from this table's `init`.")
        return state.position

    def _next(self, states: Int[Array, "batch"], tokens: Integer[Array, "batch"]) -> Int[Array, "batch"]:
        """Where tokens lead by their moves. End-of-text has one only in a free row, or as a `special`."""
        in_range = tokens.clip(0, self._vocab_size - 1).astype(jnp.int32)
        following = self._layout.lookup(states, in_range).astype(jnp.int32)
        return jnp.where((tokens >= 0) & (tokens < self._vocab_size) & (following > ENDED), following, DEAD)

    def _check_fits(self, vocabulary: Vocabulary) -> None:
        if vocabulary._token_digest != self._token_digest:
            raise Error(
                f"This table was compiled for another vocabulary: its {self._vocab_size:,} tokens are not "
                f"the same bytes as these {len(vocabulary):,}. Compile it with `jfsm.compile(fsm, params)`."
            )

    @classmethod
    def _from_host(
        cls, table: HostTable, token_digest: str, eos_ids: tuple[int, ...], layout: type[Layout] | None = None
    ) -> "TokenFSM":
        rows = (layout or best_layout(table)).from_host(table, eos_ids)
        item = None if table.item is None else padded(table.item, len(rows.distance), np.int32, NO_ITEM)
        frames = table.frames and Frames.from_host(table.frames, len(rows.distance), int(table.classes.max()))
        with jax.ensure_compile_time_eval():  # Tables are cached, so they must never hold a caller's tracer.
            rows, start, items, frames = jax.device_put((rows, table.start, item, frames))
        return cls(
            rows,
            start,
            items,
            token_digest,
            table.token_class.shape[1],
            eos_ids,
            frames,
            frames and frames.room,
        )

    def _to_host(self, method: str) -> HostTable:
        if is_traced(self):
            raise Error(f"`{method}` needs the table's values, so call it outside `jax.jit`.")
        table = self._layout.to_host()
        start, item = jax.device_get((self._start, self._item))
        item = None if item is None else item[: table.states]
        frames = None if self._frames is None else self._frames.to_host(table.states)
        return dataclasses.replace(table, start=start, item=item, frames=frames)

    def _dense_layout(self, attribute: str) -> DenseRows:
        if not isinstance(self._layout, DenseRows):
            raise AttributeError(f"Only a dense table has `.{attribute}`: use `table.dense().{attribute}`.")
        return self._layout


def table_from_host(table: HostTable, vocabulary: Vocabulary, eos_ids: tuple[int, ...]) -> TokenFSM:
    return TokenFSM._from_host(table, vocabulary._token_digest, eos_ids)


def with_eos_ids(table: TokenFSM, eos_ids: tuple[int, ...]) -> TokenFSM:
    """The same arrays, under the end-of-text ids of another vocabulary with the same tokens."""
    return table if table._eos_ids == eos_ids else dataclasses.replace(table, _eos_ids=eos_ids)


def with_equal_states(tables: Sequence[TokenFSM]) -> list[TokenFSM]:
    """The same tables, with states of one shape: each has a stack that is large enough for any."""
    rooms = [table._room for table in tables if table._room]
    room = Room(*map(max, zip(*rooms, strict=True))) if rooms else None
    return [table if table._room == room else dataclasses.replace(table, _room=room) for table in tables]


def stacked_rows(table: TokenFSM) -> int | None:
    """How many rows have a constraint of their own, or None if one serves any batch."""
    return table._rows


def is_from_stack(table: TokenFSM) -> bool:
    """Whether it is a stack, or was picked from one."""
    return table._start is not None


def stack_identity(table: TokenFSM) -> Hashable:
    """The same for tables that were picked from one stack, for as long as they live."""
    return tuple(map(id, jax.tree.leaves(table._layout)))


def joined_rows(tables: Sequence[TokenFSM], counts: Sequence[int]) -> TokenFSM:
    """So many rows of each of these tables, which have one `stack_identity`."""
    if tables[0]._start is None:
        return tables[0]
    starts = on_host([table._start for table in tables])
    xp = arrays_for(starts)
    return dataclasses.replace(
        tables[0], _start=jnp.asarray(xp.concatenate([*map(xp.broadcast_to, starts, counts)]))
    )


def fewest_tokens(table: TokenFSM) -> Int[np.ndarray, "*rows"]:
    """The length of the shortest match of a table that is not traced."""
    return table._fewest_tokens


def has_items(table: TokenFSM) -> bool:
    """Whether it holds a catalogue, which allows its texts only in their own tokens."""
    return table._item is not None


def has_frames(table: TokenFSM) -> bool:
    """Whether it holds a grammar, whose distances may be too long."""
    return table._frames is not None


def is_constrained(table: TokenFSM, state: State) -> Bool[Array, "*batch"]:
    """False for the rows of a stack that were given `None`. Only they stay put on end-of-text."""
    if not table._eos_ids:
        return jnp.ones_like(state.position, bool)
    if isinstance(table._layout, DenseRows):  # There end-of-text leads on, so all the other tokens must tell.
        targets = table._layout.next_state[state.position]
        return ((targets != state.position[..., None]) & (targets != ENDED)).any(axis=-1) | (
            state.position == DEAD
        )
    following = table._next(state.position, jnp.full_like(state.position, table._eos_ids[0]))
    return (following == DEAD) | (following != state.position)


def is_among(tokens: Integer[Array, "*shape"], ids: tuple[int, ...]) -> Bool[Array, "*shape"]:
    """`isin` for a few static ids, as comparisons that fuse with whatever reads them."""
    return functools.reduce(jnp.logical_or, (tokens == id_ for id_ in ids), jnp.zeros_like(tokens, bool))


@functools.partial(jax.jit, static_argnames="width")
def _allowed(
    table: TokenFSM, state: State, tokens_left: Integer[Array, "*#batch"] | None, width: int
) -> Bool[Array, "*batch width"]:
    (rows, stack), shape, size = _in_one_axis(state), state.position.shape, table._vocab_size
    within = None if tokens_left is None else jnp.broadcast_to(tokens_left, shape).ravel()
    if table._frames and stack:
        mask = table._frames.mask(table._layout, rows, stack, within)
    else:
        mask = table._layout.mask(rows, within)
    is_eos = is_among(jnp.arange(size, dtype=jnp.int32), table._eos_ids)
    mask = (is_eos[None] & _accepting(table, rows)[:, None]) | mask
    return jnp.pad(mask[:, :width], ((0, 0), (0, max(0, width - size)))).reshape(*shape, width)


@jax.jit
def _advance(table: TokenFSM, state: State, ids: Integer[Array, "*batch"]) -> State:
    if ids.dtype.itemsize < 4:  # too narrow to compare with the vocabulary's size
        ids = ids.astype(jnp.int32)
    rows, stack = _in_one_axis(state)
    ends = is_among(ids.ravel(), table._eos_ids) & _accepting(table, rows)
    following = jnp.where(ends, ENDED, table._next(rows, ids.ravel()))
    after = _entered(table, State(rows, stack), ids.ravel(), following)
    return jax.tree.map(lambda new, old: new.reshape(old.shape), after, state)


@jax.jit
def _moved(table: TokenFSM, state: State, ids: Integer[Array, "batch"]) -> State:
    """As `_advance`, by the tokens' moves alone."""
    return _entered(table, state, ids, table._next(state.position, ids))


def _entered(
    table: TokenFSM, state: State, ids: Integer[Array, "batch"], targets: Int[Array, "batch"]
) -> State:
    if table._frames and state.stack:
        return State(*table._frames.entered(state.position, ids, targets, state.stack))
    return State(targets, state.stack)


@jax.jit
def _distance(table: TokenFSM, state: State) -> Int[Array, "*batch"]:
    if table._frames and state.stack:
        return table._frames.distance(state.position, state.stack)
    return table._layout.distance[state.position]


@jax.jit
def _accepting(table: TokenFSM, states: Int[Array, "*batch"]) -> Bool[Array, "*batch"]:
    return table._layout.distance[states] == 0


@jax.jit
def _at(values: Shaped[Array, "states"], states: Int[Array, "*batch"]) -> Shaped[Array, "*batch"]:
    return values[states]


def _in_one_axis(state: State) -> State:
    rows, axes = state.position.size, state.position.ndim
    return jax.tree.map(lambda leaf: leaf.reshape(rows, *leaf.shape[axes:]), state)


def _read_index(given: Any, rows: int) -> Integer[Array | np.ndarray, "*picked"]:
    index = jnp.asarray(given) if is_traced(given) else np.asarray(given)
    if index.ndim > 1 or not jnp.issubdtype(index.dtype, jnp.integer):
        raise Error(f"Pick rows by an integer or an Int[B], not {index.dtype}{list(index.shape)}.")
    if not is_traced(index) and ((index < -rows) | (index >= rows)).any():
        raise Error(f"An index is out of range for a stack of {rows} constraints: {index}.")
    return index.astype(np.int32) if index.dtype.itemsize < 4 else index


def _check_size(name: str, size: int) -> None:
    if not isinstance(size, int | np.integer) or size < 0:
        raise Error(f"{name} must be an integer of 0 or more, known outside `jax.jit`, not {size!r}.")
