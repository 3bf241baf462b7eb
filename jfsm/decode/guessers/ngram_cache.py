"""Guesses the token that the model picked earlier in a similar context, in any row of the call.

The memory is a hash table from contexts to tokens. A position has several keys, such as its last two tokens,
or its constraint's state and its last token. The table learns from every pick of a pass, including those
after a wrong guess, which no row writes. A hash collision costs only a wrong guess.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int, UInt32

from jfsm.decode.engine.guesser import NO_GUESS, TOKEN_BITS, Guesser, Node, Outcome, Proposals, Question
from jfsm.decode.engine.request import Request

_KEYS, _SLOT_BITS = 10, 17
# From its high bits down, an entry holds its votes, some more of its key's hash, and its token.
_CHECK_BITS, _MOST_VOTES = 30 - TOKEN_BITS, 3


class _PlaceKey(NamedTuple):
    parts: tuple[Array, ...]
    size: float  # how specific the key is, counted in tokens of context. It sets the prior.
    # Which picks the key stores: all, those that no row wrote, or those that leave the constraint's state, as
    # the quote at the end of a string does.
    keeps: Literal["all", "unwritten", "leaving"] = "all"
    is_known: Array | bool = True


def _keys(node: Node) -> list[_PlaceKey]:
    *_, third, second, last = recent = jnp.unstack(node.recent, axis=-1)
    row, mask = lax.broadcasted_iota(jnp.int32, last.shape, 0), (node.choices, node.longest)
    return [
        # This key finds the pick after a leaf of the last pass's tree, if that leaf was right.
        _PlaceKey((row, node.length, second, last), 64, "unwritten"),
        _PlaceKey((node.state, *recent), 5),
        _PlaceKey((node.state, last), 2),
        _PlaceKey((node.state,), 1),
        _PlaceKey((node.state,), 2, "leaving"),
        # Similar masks recur in other states, and in other schemas.
        _PlaceKey(mask, 2, "all", node.choices > 0),
        _PlaceKey(mask, 1, "leaving", node.choices > 0),
        _PlaceKey((third, second, last), 3),
        _PlaceKey((second, last), 2),
        _PlaceKey((last,), 1),
    ]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class NgramCache(Guesser):
    kinds = _KEYS * (_MOST_VOTES + 1)

    def new_memory(self) -> UInt32[Array, "slots"]:
        return jnp.zeros(1 << _SLOT_BITS, jnp.uint32)

    def propose(
        self, memory: UInt32[Array, "slots"], own: None, request: Request, question: Question
    ) -> tuple[Proposals, None]:
        keys = _keys(question.node)
        token, votes = _looked_up(memory, *_hashed(keys))
        evidence = (votes + 1).astype(jnp.float32) * np.array([[key.size for key in keys]], np.float32)
        kinds = votes + np.arange(_KEYS, dtype=np.int32)[None] * (_MOST_VOTES + 1)
        return Proposals(token, kinds, evidence / (evidence + 10)), None

    def learn(self, memory: UInt32[Array, "slots"], outcome: Outcome) -> UInt32[Array, "slots"]:
        """Stores the picks of a pass.

        A written pick adds a vote if the entry has the same token. Otherwise it takes a vote away, and
        replaces the token once no vote is left. A pick that no row wrote is stored only in an entry without
        votes.
        """
        keys, pick, is_written = _keys(outcome.nodes), outcome.picks[..., None], outcome.is_written[..., None]
        slot, check = _hashed(keys)
        token, votes = _looked_up(memory, slot, check)
        kept = {
            "all": outcome.picks != NO_GUESS,
            "unwritten": ~outcome.is_written,
            "leaving": outcome.changes_state,
        }
        is_taken = jnp.stack([kept[key.keeps] & key.is_known for key in keys], axis=-1) & (
            is_written | (votes == 0)
        )
        stays = (token != pick) & (votes > 1)
        votes = jnp.where(token == pick, jnp.minimum(votes + 1, _MOST_VOTES), jnp.where(stays, votes - 1, 1))
        votes, token = jnp.where(is_written, votes, 0), jnp.where(stays, token, pick)
        entry = (votes.astype(jnp.uint32) << _CHECK_BITS | check) << TOKEN_BITS | token.astype(jnp.uint32)
        slot = jnp.where(is_taken & (pick != NO_GUESS), slot, len(memory))
        # Among several writes to one slot, `set` alone would let a GPU choose differently in each run.
        return memory.at[slot].set(0, mode="drop").at[slot].max(entry, mode="drop")


def _hashed(keys: list[_PlaceKey]) -> tuple[Int[Array, "*nodes keys"], UInt32[Array, "*nodes keys"]]:
    """Returns each key's slot, and more bits of its hash as a check. Only an empty slot has the check 0."""

    def mixed(so_far: Any, value: Array) -> Array:
        product = (so_far + value.astype(jnp.uint32)) * np.uint32(0x9E3779B1)
        return (product ^ (product >> 15)) * np.uint32(0x85EBCA6B)

    hashes = jnp.stack(
        [functools.reduce(mixed, key.parts, jnp.uint32(n << 27)) for n, key in enumerate(keys)], axis=-1
    )
    check = (hashes >> (32 - _SLOT_BITS - _CHECK_BITS)) % (1 << _CHECK_BITS)
    return (hashes >> (32 - _SLOT_BITS)).astype(jnp.int32), jnp.maximum(check, 1)


def _looked_up(
    memory: UInt32[Array, "slots"], slot: Int[Array, "*keys"], check: UInt32[Array, "*keys"]
) -> tuple[Int[Array, "*keys"], Int[Array, "*keys"]]:
    """The token of each key, and its votes."""
    entry = memory[slot]
    is_found = (entry >> TOKEN_BITS) % (1 << _CHECK_BITS) == check
    token, votes = entry % (1 << TOKEN_BITS), entry >> (TOKEN_BITS + _CHECK_BITS)
    return jnp.where(is_found, token.astype(jnp.int32), NO_GUESS), jnp.where(
        is_found, votes.astype(jnp.int32), 0
    )
