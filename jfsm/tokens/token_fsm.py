"""`TokenFSM`, a constraint as device arrays, with the pure functions that step through it."""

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
    """The position of each row in a `TokenFSM`. To users it is an opaque pytree with a leading batch axis."""

    position: Int[Array, "*batch"]
    stack: Stack | None = None  # Only for a table with frames.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class TokenFSM:
    """A token table: a constraint that is compiled for one vocabulary, as a pytree of device arrays.

    `compile`, `stack` and `from_token_sequences` make one. Pass it to a jitted function as an argument, so
    that tables of a similar size share one XLA compilation.

    The methods that take a state are pure, and work under `jit`, `scan` and `vmap`. A state is an opaque
    pytree whose leaves have a leading batch axis, so `jax.tree.map(lambda leaf: leaf[rows], state)` selects
    or reorders rows.

    A table from `stack` has a constraint for each row, and `table[index]` selects among them by an integer, a
    slice or an array. A traced index that is out of range gives a row that allows no token.

    Example:
        >>> table = jfsm.compile(jfsm.regex("ab+"), jfsm.Vocabulary([None, b"a", b"b"], eos_ids=0))
        >>> state = table.advance(table.init(1), [1])
        >>> table.allowed(state).tolist(), table.distance(state).tolist()
        ([[False, False, True]], [1])

    Size:
        Tokens that have the same effect in every state form a class, and share one column of the table. A
        table therefore has about states × classes entries, plus one for each token. Its `repr` shows these
        numbers. The arrays are padded to one of a few sizes:

        - The smallest size takes at least 2.2 MB. It holds about 1 million entries, 8,192 states and 2,048
          classes.
        - The next size takes at least 7.6 MB. It holds about 3.6 million entries, 32,768 states and 4,096
          classes.
        - Larger tables start at 12.6 million entries, with two sizes in each doubling. Their states and
          classes are rounded up to powers of two.

        The states of a large automaton are split into a few groups, each with classes of its own. That way
        the many states inside JSON strings do not need columns for the classes that only keys tell apart.

        Classes do not help when nearly every token has a different effect, as in a long list of names. If a
        table is larger than the first two sizes and under an eighth full, `compile` stores only its allowed
        transitions, at 4 to 8 bytes each. Such a table behaves like any other, and its `repr` says `packed`.
    """

    _layout: Layout
    _start: Int[Array, "*rows"] | None  # Each row's start state, if the table comes from `jfsm.stack`.
    _item: Int[Array, "states"] | None
    _token_digest: str = dataclasses.field(metadata={"static": True})
    _vocab_size: int = dataclasses.field(metadata={"static": True})
    _eos_ids: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    _frames: Frames | None = None  # The pushes and pops, if the constraint needs a stack.
    # The sizes of the stack's arrays in a state. They may be larger than this table needs.
    _room: Room | None = dataclasses.field(default=None, metadata={"static": True})

    def init(self, batch_size: int) -> State:
        """Returns the state of `batch_size` rows before their first token."""
        _check_size("batch_size", batch_size)
        if self._rows not in (None, batch_size):
            raise Error(f"This table has a constraint for each of {self._rows} rows, not {batch_size}.")
        start = jnp.full(batch_size, self.start, jnp.int32)
        return State(start, self._room and empty_stack(_at(self._layout.distance, start), self._room))

    def allowed(
        self, state: State, width: int | None = None, *, tokens_left: Int[ArrayLike, "*#batch"] | None = None
    ) -> Bool[Array, "*batch width"]:
        """Returns a `Bool[B, V]` mask of the tokens that may come next in each row.

        Args:
            state: A state from `init` or `advance`.
            width: The width of your logits, if that differs from the vocabulary's size. The mask is cut to
                this width, or padded with False.
            tokens_left: How many tokens may still be written, including the next one, as one number or one
                for each row. A token is then allowed only if a match can be completed within that budget.
        """
        states, width = self._position(state), self._vocab_size if width is None else width
        _check_size("width", width)
        left = None if tokens_left is None else jnp.asarray(tokens_left)
        if left is not None and (left.shape not in ((), states.shape) or left.dtype.kind not in "iu"):
            raise Error(f"`tokens_left` must be an integer, or one for each row, not {tokens_left!r}.")
        return _allowed(self, state, left, int(width))

    def advance(self, state: State, tokens: Int[ArrayLike, "*batch"] | Sequence[int]) -> State:
        """Returns the state after each row has written one more token.

        A token that is forbidden or out of range leads to the dead state. That state allows no token, and a
        row never leaves it.
        """
        states = self._position(state)
        ids = jnp.asarray(tokens) if is_traced(tokens) or isinstance(tokens, Array) else np.asarray(tokens)
        if ids.shape != states.shape or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise Error(f"Expected integer tokens of shape {states.shape}, not {ids.dtype} of {ids.shape}.")
        if isinstance(ids, np.ndarray):  # JAX would wrap 64-bit ids around into range.
            ids = ids.astype(np.int64).clip(-1, self._vocab_size).astype(np.int32)
        return _advance(self, state, ids)

    def accepting(self, state: State) -> Bool[Array, "*batch"]:
        """Returns whether each row's text so far is a full match."""
        return _accepting(self, self._position(state))

    def distance(self, state: State) -> Int[Array, "*batch"]:
        """Returns the fewest tokens that each row needs to reach a match.

        The distance is 0 at a match, and the largest int32 in the dead state. For a grammar or a schema it
        can be a few tokens too high, because it counts a separate token for each bracket that is still open.
        """
        self._position(state)
        return _distance(self, state)

    def exhausted(self, state: State) -> Bool[Array, "*batch"]:
        """Returns whether each row's text is a match that only end-of-text can follow."""
        return _at(self._layout.final, self._position(state))

    def item(self, state: State) -> Int[Array, "*batch"]:
        """Returns the index of the item of `from_token_sequences` that each row has written, or -1.

        Call it before you advance by an end-of-text id, after which it returns -1.
        """
        states = self._position(state)
        return jnp.full_like(states, NO_ITEM) if self._item is None else _at(self._item, states)

    def dense(self) -> "TokenFSM":
        """Returns the same constraint as a plain transition matrix, with one column for each token.

        The result has the same methods and works in `generate`. It also exposes its arrays as `next_state`
        and `allow`. It takes 5 bytes for each pair of a state and a token, and raises `LimitError` past
        `max_table_bytes`. A schema needs a state for each count and each set of keys here, so a large one may
        not fit. A dense table is not padded, so each new number of states costs an XLA compilation.

        Example:
            >>> table = jfsm.compile(jfsm.regex("ab"), jfsm.Vocabulary([None, b"a", b"b"], eos_ids=0)).dense()
            >>> table.allow[table.next_state[table.start, 1]].tolist()
            [False, False, True]
        """
        if isinstance(self._layout, DenseRows):
            return self
        table = self._to_host("dense")
        if self._frames is not None:
            table = without_stack(table, self.init(self._rows or 1), functools.partial(_moved, self))
        return self._from_host(table, self._token_digest, self._eos_ids, DenseRows)

    def __getitem__(self, index: int | slice | Sequence[int] | Int[ArrayLike, "*rows"]) -> "TokenFSM":
        """Selects rows of a table from `jfsm.stack`, by an integer, a slice or an array of indices."""
        if self._start is None or self._rows is None:
            raise Error("Only a table from `jfsm.stack` has rows to pick from.")
        picked = index if isinstance(index, slice) else _read_index(index, self._rows)
        return dataclasses.replace(self, _start=self._start.at[picked].get(mode="fill", fill_value=DEAD))

    __iter__ = None  # Otherwise Python would iterate by calling `__getitem__`.

    @property
    def next_state(self) -> Int[Array, "states vocab"]:
        """For a dense table, the `Int[S, V]` array of the state that each token leads to from each state.

        State 0 is the dead state, and an end-of-text id leads from a match to state 1.
        """
        return self._dense_layout("next_state").next_state

    @property
    def allow(self) -> Bool[Array, "states vocab"]:
        """For a dense table, the `Bool[S, V]` array of allowed tokens. It equals `next_state != 0`."""
        return self._dense_layout("allow").allow

    @property
    def start(self) -> int | Int[Array, "*rows"]:
        """The start state's index in `next_state` and `allow`. A table from `stack` has one per row."""
        return START if self._start is None else self._start

    @property
    def nbytes(self) -> int:
        """The table's size on the device in bytes, including padding."""
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the table to one safetensors file.

        The data goes to a temporary file, `.jfsm-<random>.partial`, in the same folder, which is synced to
        disk and then renamed to `path`. So a reader sees either the old file or the new one, and a failure
        leaves the old file as it was. A symbolic link is followed, and the old file's permissions are kept. A
        pipe or a device is written to directly.
        """
        header = file_format.Header(self._layout.name, self._token_digest, self._eos_ids)
        file_format.write(path, header, self._to_host("save"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "TokenFSM":
        """Reads and checks a file that `save` wrote. It runs no code from the file.

        Unknown arrays and metadata fields are ignored, although the checksum covers those fields. Distances
        are checked to be in range, but are not computed again.

        Raises:
            OSError: The file cannot be opened.
            LimitError: The file, or its table on the device, is larger than `max_table_bytes`.
            Error: The file is truncated, is not a jfsm table, or has a newer version or an unknown layout. It
                is also raised if the checksum differs, if a type, shape, index or distance is out of range,
                or if the transitions are not sorted.
        """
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
        """A key for this table in caches. The table itself would keep its arrays alive there."""
        return object()

    @functools.cached_property
    def _fewest_tokens(self) -> Int[np.ndarray, "*rows"]:
        """The length of the shortest match, on the host."""
        with jax.ensure_compile_time_eval():
            return np.asarray(self._layout.distance[self.start])

    @functools.cached_property
    def _memo(self) -> dict[type, Any]:
        """A cache in which other modules keep what they have computed about this table, keyed by type."""
        return {}

    def _position(self, state: State) -> Int[Array, "*batch"]:
        if not isinstance(state, State):
            raise Error(f"Expected a state from `init` or `advance`, not {type(state).__name__}.")
        if self._frames and (state.stack is None or not self._frames.fits(state.stack)):
            raise Error("This state is another table's. Get one from this table's `init`.")
        return state.position

    def _next(self, states: Int[Array, "batch"], tokens: Integer[Array, "batch"]) -> Int[Array, "batch"]:
        """Looks up stored transitions. End-of-text has one only in a free row, or through `special`."""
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
    """Returns the same table with the end-of-text ids of another vocabulary that has the same tokens."""
    return table if table._eos_ids == eos_ids else dataclasses.replace(table, _eos_ids=eos_ids)


def with_equal_states(tables: Sequence[TokenFSM]) -> list[TokenFSM]:
    """Gives every table a stack that is large enough for any of them, so their states have one shape."""
    rooms = [table._room for table in tables if table._room]
    room = Room(*map(max, zip(*rooms, strict=True))) if rooms else None
    return [table if table._room == room else dataclasses.replace(table, _room=room) for table in tables]


def stacked_rows(table: TokenFSM) -> int | None:
    """How many rows have a constraint of their own, or None if one serves any batch."""
    return table._rows


def is_from_stack(table: TokenFSM) -> bool:
    """Returns whether the table comes from `jfsm.stack`, directly or by indexing."""
    return table._start is not None


def stack_identity(table: TokenFSM) -> Hashable:
    """Returns a key that is equal for tables indexed from one `jfsm.stack`, for as long as they live."""
    return tuple(map(id, jax.tree.leaves(table._layout)))


def joined_rows(tables: Sequence[TokenFSM], counts: Sequence[int]) -> TokenFSM:
    """Returns one table with `counts[i]` rows of `tables[i]`. The tables must share a `stack_identity`."""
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
    """Returns whether the table holds a catalogue, which allows only one tokenisation of each item."""
    return table._item is not None


def has_frames(table: TokenFSM) -> bool:
    """Returns whether the table uses a stack, in which case its distances may be too high."""
    return table._frames is not None


def is_constrained(table: TokenFSM, state: State) -> Bool[Array, "*batch"]:
    """Returns False for the rows that `jfsm.stack` was given `None` for, and True for the others.

    Only the state of such a free row has a transition to itself on end-of-text.
    """
    if not table._eos_ids:
        return jnp.ones_like(state.position, bool)
    if isinstance(table._layout, DenseRows):
        # In a dense table end-of-text always leads to `ENDED`, so look at where the other tokens lead.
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
    if ids.dtype.itemsize < 4:  # Such a dtype may be too narrow to hold the vocabulary's size.
        ids = ids.astype(jnp.int32)
    rows, stack = _in_one_axis(state)
    ends = is_among(ids.ravel(), table._eos_ids) & _accepting(table, rows)
    following = jnp.where(ends, ENDED, table._next(rows, ids.ravel()))
    after = _entered(table, State(rows, stack), ids.ravel(), following)
    return jax.tree.map(lambda new, old: new.reshape(old.shape), after, state)


@jax.jit
def _moved(table: TokenFSM, state: State, ids: Integer[Array, "batch"]) -> State:
    """Like `_advance`, but follows only stored transitions, so end-of-text does not end a match."""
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
