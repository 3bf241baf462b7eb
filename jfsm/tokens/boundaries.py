"""Decides whether a prompt's last token should be healed.

That is so if the vocabulary would usually join the token to the text that the constraint begins with, as it
joins " " to "Paris". A set of bytes is held as 256 bits in eight words, so that the host and the device can
run the same test.
"""

import contextlib
import functools
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt32

from jfsm._programs import program
from jfsm._tracing import arrays_for, is_traced, is_under_jit
from jfsm.tokens.token_fsm import State, TokenFSM, stacked_rows
from jfsm.tokens.vocabulary import Vocabulary

ByteSets: TypeAlias = UInt32[Array | np.ndarray, "#rows 8"]

# A stack of tables may have thousands of rows, and each makes a mask of the whole vocabulary.
_ROWS_AT_ONCE = 32


class Start(NamedTuple):
    """How the texts of each row's constraint begin."""

    first_bytes: ByteSets
    is_free: Bool[Array | np.ndarray, "#rows"]
    fewest_tokens: Int[Array | np.ndarray, "#rows"]


FREE_START = Start(np.zeros((1, 8), np.uint32), np.ones(1, bool), np.zeros(1, np.int32))


def start_of_texts(rows: Iterable[Iterable[str]]) -> Start:
    """Returns the `Start` of rows that each choose from a list of texts."""
    sets = [
        _as_sets(np.array([[*text[:1].encode(errors="replace"), -1][0] for text in texts])) for texts in rows
    ]
    return FREE_START._replace(
        first_bytes=np.stack(list(map(np.bitwise_or.reduce, sets))), is_free=np.zeros(1, bool)
    )


def start_of_table(table: TokenFSM, vocabulary: Vocabulary) -> Start:
    """Returns the `Start` of each row of a table, as NumPy arrays unless the table is traced."""
    if is_traced(table):
        return _start(table, _token_ends(vocabulary).first_byte)
    if Start not in table._memo:
        # `ensure_compile_time_eval` compiles a program for each constant, so it is used only under `jit`.
        with jax.ensure_compile_time_eval() if is_under_jit() else contextlib.nullcontext():
            table._memo[Start] = jax.device_get(_start(table, _token_ends(vocabulary).first_byte))
    return table._memo[Start]


def would_join(
    tokens: Int[Array | np.ndarray, "rows"], start: Start, vocabulary: Vocabulary
) -> Bool[Array | np.ndarray, "rows"]:
    """Whether longer tokens continue each token with over half of the bytes that its row may begin with.

    Free text may begin with any byte. For it, the test is whether the token ends in a space.
    """
    xp, ends = arrays_for((tokens, start)), _token_ends(vocabulary)
    next_bytes, ends_in_space = (xp.asarray(array)[tokens] for array in (ends.next_bytes, ends.ends_in_space))
    joined, every = (
        xp.bitwise_count(sets).sum(axis=1) for sets in (next_bytes & start.first_bytes, start.first_bytes)
    )
    return xp.where(start.is_free, ends_in_space, 2 * joined > every)


def joins_every_byte(
    tokens: Int[Array | np.ndarray, "rows"], start: Start, vocabulary: Vocabulary
) -> Bool[Array | np.ndarray, "rows"]:
    """Whether each token plus any first byte of its row is a token too, as " " and "A" give " A"."""
    pairs = arrays_for((tokens, start)).asarray(_token_ends(vocabulary).paired_bytes)[tokens]
    return (pairs & start.first_bytes == start.first_bytes).all(axis=1) & start.first_bytes.any(axis=1)


class _TokenEnds(NamedTuple):
    first_byte: Int[np.ndarray, "vocab"]  # -1 for a token without bytes
    ends_in_space: Bool[np.ndarray, "vocab"]
    next_bytes: UInt32[np.ndarray, "vocab 8"]  # the bytes that follow the token in any longer token
    paired_bytes: UInt32[np.ndarray, "vocab 8"]  # the bytes that make a token when added to it


@functools.lru_cache(maxsize=4)
def _token_ends(vocabulary: Vocabulary) -> _TokenEnds:
    trie = vocabulary._trie

    def following(nodes: Int[np.ndarray, "nodes"]) -> UInt32[np.ndarray, "vocab 8"]:
        """For each token, the bytes that lead from it to any of these nodes."""
        sets = np.zeros((len(trie.parent), 8), np.uint32)
        np.bitwise_or.at(sets, trie.parent[nodes], _as_sets(trie.symbol[nodes].astype(np.int32)))
        return sets[trie.end_node]

    return _TokenEnds(
        first_byte=np.array([token[0] if token else -1 for token in vocabulary.tokens], np.int32),
        ends_in_space=trie.symbol[trie.end_node] == ord(" "),
        next_bytes=following(np.arange(1, len(trie.parent))),
        paired_bytes=following(trie.end_node[trie.end_node > 0]),
    )


@program()
def _start(table: TokenFSM, first_byte: Int[Array, "vocab"]) -> Start:
    def of_row(state: State) -> Start:
        allowed = table.allowed(state)
        sets = _as_sets(jnp.where(allowed, first_byte, -1))
        return Start(
            lax.reduce(sets, np.uint32(0), lax.bitwise_or, [0]), allowed.all(), table.distance(state)
        )

    rows = stacked_rows(table) or 1
    return lax.map(of_row, table.init(rows), batch_size=min(rows, _ROWS_AT_ONCE))


def _as_sets(byte: Int[Array | np.ndarray, "n"]) -> UInt32[Array | np.ndarray, "n 8"]:
    """Each byte as a set of one. -1 gives the empty set."""
    word, bit = byte[:, None] >> 5, (byte[:, None] & 31).astype(np.uint32)
    return (word == np.arange(8, dtype=np.int32)[None]).astype(np.uint32) << bit
