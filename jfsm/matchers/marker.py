"""Matches the free text of `think_until`, up to and including its marker, such as "</think>".

The search for the marker is a small token table. When the row has used up `think_tokens`, the table allows
only the tokens that finish the marker.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm._errors import LimitError, UnsatisfiableError
from jfsm._sizes import round_up
from jfsm.automata import DEAD, START
from jfsm.matchers.matcher import EVERY_TOKEN, Count, Remainders, Status, Tokens
from jfsm.matchers.search import (
    BYTES,
    Symbols,
    as_edges,
    as_symbols,
    search_automaton,
    search_by_tokens,
    special_tokens_in,
)
from jfsm.tokens import (
    UNREACHABLE,
    HostTable,
    Spellings,
    State,
    TokenFSM,
    Vocabulary,
    spellings,
    table_from_host,
    token_classes,
    token_sizes,
    without_bytes,
)

_MAX_BYTES = 1024
_MIN_LAYERS, _MIN_SLOTS, _MIN_STATES = 4, 256, 128  # floors, so that markers share a program


class _MarkerState(NamedTuple):
    search: State
    length: Count
    size: Int[Array, "batch"]  # the bytes written so far, without any past the marker's end


class _Crossings(NamedTuple):
    """The tokens that run past the marker's end, such as ">The" after "</think".

    `slot[layer[state], token]` is a token's slot, or 0 if it does not cross. States that have the same
    crossing tokens share a layer.
    """

    layer: Int[Array, "states"]
    slot: Int[Array, "layers vocab"]
    remainders: Remainders
    end: Int[Array | np.ndarray, ""]  # the state after the whole marker


class Marker(NamedTuple):
    """Matches any text that ends at the first marker. None of that text is part of a result's `.text`.

    The table has two states for each n, where the text so far ends in the marker's first n symbols. The free
    state, `START + 2 * n`, allows any token. The strict state, one higher, allows only the rest of the
    marker. Both have the strict state's distance, so the marker can be forced from wherever a row stands.
    """

    table: TokenFSM
    crossings: _Crossings | None
    spellings: Spellings
    size: Int[Array, ""] | np.int32  # the marker's bytes in the text. A special token has none.
    think_tokens: Int[Array, ""] | np.int32  # the marker is forced after this many tokens

    def init(self, prompts: int) -> _MarkerState:
        zeros = jnp.zeros(prompts, jnp.int32)
        return _MarkerState(State(zeros + START + (self.think_tokens <= 0)), Count(zeros), zeros)

    def allowed(
        self, state: _MarkerState, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]:
        within = jnp.where(
            state.length.tokens >= self.think_tokens, self.table.distance(state.search), UNREACHABLE
        )
        within = within if tokens_left is None else jnp.minimum(within, tokens_left)
        return self.table.allowed(State(self._position(state)), tokens_left=within)

    def advance(self, state: _MarkerState, tokens: Int[Array, "batch"]) -> _MarkerState:
        search, size = self.table.advance(state.search, tokens), state.size + self.spellings.size[tokens]
        if self.crossings is not None:
            slot = self.slot(state, tokens[:, None])[:, 0]
            search = State(jnp.where(slot > 0, self.crossings.end, search.position))
            size -= self.crossings.remainders.size[0, slot]
        return _MarkerState(search, Count(state.length.tokens + 1), size)

    def status(self, state: _MarkerState) -> Status:
        distance = self.table.distance(state.search)
        return Status(
            distance=distance,
            tag=state.search.position,
            text_start=state.size,
            marker_bytes=jnp.where(distance == 0, self.size, 0),
        )

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Marker":
        return self

    @property
    def may_be_crossed(self) -> bool:
        return self.crossings is not None

    def slot(self, state: _MarkerState, tokens: Tokens) -> Int[Array, "batch n"]:
        assert self.crossings is not None
        layer = self.crossings.layer[self._position(state)]
        return (
            self.crossings.slot[layer]
            if tokens is EVERY_TOKEN
            else self.crossings.slot[layer[:, None], tokens]
        )

    def remainders(self, prompts: int) -> Remainders:
        assert self.crossings is not None
        return self.crossings.remainders

    def _position(self, state: _MarkerState) -> Int[Array, "batch"]:
        """Returns each row's state in the table, which is the strict one once `think_tokens` are used up."""
        return state.search.position | (state.length.tokens >= self.think_tokens)


def marker_matcher(
    marker: bytes | int, think_tokens: Int[Array, ""] | np.int32, may_be_crossed: bool, vocabulary: Vocabulary
) -> Marker:
    """Builds a `Marker` from a token's id or a text. In a text, a special token's name means that token."""
    if isinstance(marker, int):
        (table, size), crossings = _for_token(marker, vocabulary), None
    elif len(marker) > _MAX_BYTES:
        raise LimitError(f"`think_until` has {len(marker):,} bytes, and may have at most {_MAX_BYTES:,}.")
    else:
        [symbols] = as_symbols([marker], vocabulary)
        table, size = _for_text(symbols, marker, vocabulary), sum(symbol < BYTES for symbol in symbols)
        crossings = _crossings(symbols, vocabulary) if may_be_crossed and symbols[-1] < BYTES else None
    return Marker(table, crossings, spellings(vocabulary), np.int32(size), think_tokens)


@functools.lru_cache(maxsize=8)
def _crossings(marker: Symbols, vocabulary: Vocabulary) -> _Crossings | None:
    token_class, next_node = search_by_tokens([[marker]], False, vocabulary)
    past, size = np.maximum(~next_node[: len(marker)], 0), token_sizes(vocabulary)
    if not past.any():
        return None
    # All the tokens of a class have the same number of bytes past the marker. In a strict state, the bytes
    # before those must also be exactly the rest of the marker.
    layers = {bytes(4 * len(size)): 0}
    layer = np.zeros(START + 2 * len(marker) + 2, int)
    for seen in np.flatnonzero(past.any(axis=1)):
        free = past[seen, token_class].astype(np.int32)
        for is_strict, cuts in enumerate([free, free * (size - free == len(marker) - seen)]):
            layer[START + 2 * seen + is_strict] = layers.setdefault(cuts.tobytes(), len(layers))
    cuts = np.frombuffer(b"".join(layers), np.int32).reshape(len(layers), -1)
    places, first, slot = np.unique(np.where(cuts, size.cumsum() - cuts, 0), True, True)

    def padded(array: np.ndarray, least: int) -> Any:
        spare = round_up(len(array), least) - len(array)
        return np.pad(array, [(0, spare), *[(0, 0)] * (array.ndim - 1)]).astype(np.int32)

    remainders = Remainders(*(padded(array, _MIN_SLOTS)[None] for array in (places, cuts.flat[first])))
    slots, end = padded(slot.reshape(cuts.shape), _MIN_LAYERS), np.array(START + 2 * len(marker), np.int32)
    with jax.ensure_compile_time_eval():
        return jax.device_put(_Crossings(padded(layer, _MIN_STATES), slots, remainders, end))


@functools.lru_cache(maxsize=8)
def _for_token(marker: int, vocabulary: Vocabulary) -> tuple[TokenFSM, int]:
    token_class = np.zeros(len(vocabulary), np.int32)
    token_class[marker] = 1
    next_state = np.array([[START, START + 2], [DEAD, START + 2]])
    return _table(token_class, next_state, [marker], marker, vocabulary), len(
        vocabulary.tokens[marker] or b""
    )


@functools.lru_cache(maxsize=8)
def _for_text(symbols: Symbols, marker: bytes, vocabulary: Vocabulary) -> TokenFSM:
    size, named_ids, seen = len(symbols), special_tokens_in([symbols]), np.arange(len(symbols))
    search = search_automaton([symbols])[0][:size]
    columns = (search == seen[:, None] + 1).argmax(axis=1)  # of the marker's own symbols
    # Nothing follows the whole marker: a token that runs past it is for the next matcher to judge.
    following = np.zeros((2 * size + 1, search.shape[1]), np.int32)
    following[:-1:2] = START + 2 * search
    following[1 + 2 * seen, columns] = START + 3 + 2 * seen
    following[-2, columns[-1]] = START + 2 * size
    token_class, targets = token_classes(as_edges(following[:, :BYTES]), vocabulary)
    # Each special token of the marker gets a class. Other tokens without bytes leave the search where it was.
    staying = np.zeros(2 * size, int)
    staying[::2] = START + 2 * seen
    token_class[without_bytes(vocabulary)] = targets.shape[1]
    token_class[named_ids] = targets.shape[1] + 1 + np.arange(len(named_ids))
    next_state = np.column_stack([targets[START:-1], staying, following[:-1, BYTES:]])
    return _table(token_class, next_state, named_ids, marker, vocabulary)


def _table(
    token_class: Int[np.ndarray, "vocab"],
    next_state: Int[np.ndarray, "states_before_the_end classes"],
    named_ids: list[int],
    marker: bytes | int,
    vocabulary: Vocabulary,
) -> TokenFSM:
    distance = np.full(START + len(next_state) + 1, UNREACHABLE)
    distance[-1] = 0
    for row in range(len(next_state) - 2, -1, -2):
        distance[START + row : START + row + 2] = min(distance[next_state[row + 1]].min() + 1, UNREACHABLE)
    if distance[START] == UNREACHABLE:
        raise UnsatisfiableError(f"The vocabulary cannot spell the marker {marker!r} of `think_until`.")
    rows, columns = np.nonzero(distance[next_state] != UNREACHABLE)
    # A row may not end before its answer, so end-of-text ids get a class without moves.
    token_class[[id_ for id_ in vocabulary.eos_ids if id_ not in named_ids]] = next_state.shape[1]
    part = np.zeros(len(distance), np.uint16)
    table = HostTable(token_class[None], part, distance, START + rows, columns, next_state[rows, columns])
    return table_from_host(table, vocabulary, eos_ids=())  # The marker itself may be end-of-text.
