"""Tells on the device whether two rows spell the same text, however each is split into tokens.

A digest is a sum with a term for each byte, mixed from its value and its place. So tokens add to it one at a
time, and the bytes that a stop string cuts can be taken out again. It has 96 bits. A special token that a
constraint asks for is part of the answer, so it adds a term too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int, UInt8, UInt32

from jfsm.tokens import Spellings

_SEEDS = np.array([0x243F6A88, 0x13198A2E, 0xA4093822], np.uint32)


class Digest(NamedTuple):
    sums: UInt32[Array, "rows 3"]
    size: Int[Array, "rows"]
    specials: UInt32[Array, "rows"]  # how many have been counted
    tail: UInt8[Array, "rows reach"]  # the last bytes, as many as a stop string can cut from earlier tokens

    @classmethod
    def empty(cls, rows: int, reach: int) -> "Digest":
        return cls(
            jnp.zeros((rows, len(_SEEDS)), jnp.uint32),
            jnp.zeros(rows, jnp.int32),
            jnp.zeros(rows, jnp.uint32),
            jnp.zeros((rows, reach), jnp.uint8),
        )


def extended(
    digest: Digest, spellings: Spellings, tokens: Int[Array, "rows"], cut: Int[Array, "rows"]
) -> Digest:
    """Adds a token to each row, then takes `cut` bytes away. A row that was cut cannot be extended."""
    reach, added = digest.tail.shape[1], spellings.size[tokens]
    window = jnp.hstack([digest.tail, spellings.window(tokens)])
    offsets = np.arange(-reach, spellings.longest, dtype=np.int32)[None]
    places = (digest.size[:, None] + offsets).astype(jnp.uint32)
    signs = (offsets < (added - cut)[:, None]).astype(jnp.uint32) - (offsets < 0).astype(np.uint32)
    terms = _mix(_mix(places[..., None] ^ _SEEDS[None, None]) + window[..., None].astype(jnp.uint32))
    tail = jax.vmap(lambda row, first: lax.dynamic_slice_in_dim(row, first, reach))(window, added)
    sums = digest.sums + (signs[..., None] * terms).sum(axis=1, dtype=jnp.uint32)
    return Digest(sums, digest.size + added - cut, digest.specials, tail)


def with_special(digest: Digest, tokens: Int[Array, "rows"], counts: Bool[Array, "rows"]) -> Digest:
    """Adds a token without bytes to the rows in `counts`."""
    place = _mix(_mix(~digest.size.astype(jnp.uint32)[:, None] ^ _SEEDS[None]) + digest.specials[:, None])
    terms = jnp.where(counts[:, None], _mix(place + tokens.astype(jnp.uint32)[:, None]), 0)
    return digest._replace(sums=digest.sums + terms, specials=digest.specials + counts)


def _mix(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """The finaliser of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)
