"""Matchers for stop strings.

A short list becomes a table over tokens, so a step is one lookup. A long list would make that table too
large, so it gets a table over bytes, and a step reads the token byte by byte.
"""

import functools
import itertools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int

from jfsm._tracing import arrays_for
from jfsm.matchers.matcher import Matcher, Status
from jfsm.matchers.search import (
    BYTES,
    Symbols,
    as_symbols,
    search_automaton,
    search_by_tokens,
    special_tokens_in,
)
from jfsm.tokens import Spellings, Vocabulary, spellings

_MIN_ENTRIES = 1 << 16
# The bound on all the strings' bytes together. A table over tokens grows with about the square of this.
_MAX_TABLE_BYTES = 512
_UNROLL = 16


class StopLists(NamedTuple):
    """The different lists of stop strings in a call, and which of them each prompt has."""

    lists: tuple[tuple[bytes, ...], ...]
    chosen: Int[Array | np.ndarray, "prompts"]


class Stops(NamedTuple):
    """Allows every token, and stops a row at the first token that completes a stop string.

    A state is the offset of its row in `entries`, so the next state is `entries[state + column[token]]`. Each
    list of strings has its own start state. A negative state has stopped, and `~state` is the number of bytes
    to cut from the end of the text.
    """

    entries: Int[Array, "entries"]
    column: Int[Array, "vocab"]
    spellings: Spellings
    start: Int[Array | np.ndarray, "*prompts"]

    def init(self, prompts: int) -> Int[Array, "prompts"]:
        return jnp.broadcast_to(self.start, (prompts,))

    def allowed(self, state: Int[Array, "batch"], tokens_left: Int[Array, "batch"] | None) -> None:
        return None

    def advance(self, state: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Int[Array, "batch"]:
        return jnp.where(
            state < 0, state - self.spellings.size[tokens], self.entries[state + self.column[tokens]]
        )

    def status(self, state: Int[Array, "batch"]) -> Status:
        return Status(stopped=state < 0, cut_bytes=jnp.maximum(~state, 0))

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> Self:
        return self._replace(start=self.start[prompts]) if self.start.ndim else self


class ByteStops(Stops):
    """`Stops` with a table over bytes.

    The columns are the 256 bytes, then the special tokens that it searches for, and then one column that
    leaves the state as it is.
    """

    def advance(self, state: Int[Array, "batch"], tokens: Int[Array, "batch"]) -> Int[Array, "batch"]:
        def read(state: Array, byte_and_real: tuple[Array, Array]) -> tuple[Array, None]:
            byte, real = byte_and_real
            return jnp.where(real, jnp.where(state < 0, state - 1, self.entries[state + byte]), state), None

        real = jnp.arange(self.spellings.longest)[:, None] < self.spellings.size[tokens][None]
        state = jnp.where(state < 0, state, self.entries[state + self.column[tokens]])
        return lax.scan(read, state, (self.spellings.window(tokens).T, real), unroll=_UNROLL)[0]


def stop_matchers(stops: StopLists, include_stop: bool, vocabulary: Vocabulary) -> list[Matcher]:
    """Builds the matchers. A special token's name matches both that token and the name spelled as text."""
    search = _by_tokens if sum(map(len, itertools.chain(*stops.lists))) <= _MAX_TABLE_BYTES else _by_bytes
    searches = [search(stops.lists, include_stop, vocabulary)]
    if any(named := tuple(_with_special_tokens(each, vocabulary) for each in stops.lists)):
        searches.append(_by_bytes(named, include_stop, vocabulary))
    chosen = stops.chosen if len(stops.lists) > 1 else 0
    return [each._replace(start=arrays_for(chosen).asarray(each.start)[chosen, ...]) for each in searches]


def stop_beginnings(stops: tuple[bytes, ...], vocabulary: Vocabulary) -> set[bytes]:
    """Returns each stop string without its last symbol, and without special tokens, which have no bytes.

    If a text ends in a prefix of one of these, a stop string may still cut it there, so a stream holds that
    part back.
    """
    unfinished = (stop[:-1] for stop in (*stops, *_with_special_tokens(stops, vocabulary)))
    return {bytes(symbol for symbol in stop if symbol < BYTES) for stop in unfinished}


def _with_special_tokens(stops: tuple[bytes, ...], vocabulary: Vocabulary) -> tuple[Symbols, ...]:
    """Returns the stop strings that name a special token, as symbols."""
    ends = {(BYTES + id_,) for id_ in vocabulary.eos_ids}  # They end a row anyway, as `Finish.END`.
    return tuple(stop for stop in as_symbols(stops, vocabulary) if max(stop) >= BYTES and stop not in ends)


@functools.lru_cache(maxsize=64)
def _by_tokens(lists: tuple[tuple[bytes, ...], ...], include_stop: bool, vocabulary: Vocabulary) -> Stops:
    token_class, next_node = search_by_tokens(lists, not include_stop, vocabulary)
    starts = np.arange(len(lists), dtype=np.int32) * next_node.shape[1]
    return Stops(*_on_device(next_node, token_class), spellings(vocabulary), starts)


@functools.lru_cache(maxsize=4)
def _by_bytes(lists: tuple[tuple[Symbols, ...], ...], include_stop: bool, vocabulary: Vocabulary) -> Stops:
    next_node, found = search_automaton(*lists)
    nodes = np.arange(len(found), dtype=np.int32)
    next_node = np.where(found >= 0, ~(found * (not include_stop)), nodes)[next_node]
    column = np.full(len(vocabulary), next_node.shape[1])
    column[special_tokens_in(list(itertools.chain(*lists)))] = range(BYTES, next_node.shape[1])
    next_node = np.column_stack([next_node, nodes])
    starts = nodes[: len(lists)] * next_node.shape[1]
    return ByteStops(*_on_device(next_node, column), spellings(vocabulary), starts)


def _on_device(
    next_node: Int[np.ndarray, "nodes columns"], column: Int[np.ndarray, "vocab"]
) -> tuple[Int[Array, "entries"], Int[Array, "vocab"]]:
    entries = np.where(next_node < 0, next_node, next_node * next_node.shape[1]).ravel()
    size = _MIN_ENTRIES
    while size < len(entries):
        size *= 4
    with jax.ensure_compile_time_eval():
        return jax.device_put((np.pad(entries, (0, size - len(entries))), column.astype(np.int32)))
