"""Tells on the device whether two rows spell the same text, however each is split into tokens.

A digest is a sum with a term for each byte, mixed from its value and its place. So tokens add to it one at a
time, and the bytes that a stop string cuts can be taken out again. It has 96 bits.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Int, UInt8, UInt32

from jfsm.tokens import Vocabulary

_SEEDS = np.array([0x243F6A88, 0x13198A2E, 0xA4093822], np.uint32)


class Digest(NamedTuple):
    sums: UInt32[Array, "rows 3"]
    size: Int[Array, "rows"]
    tail: UInt8[Array, "rows reach"]  # the last bytes, as many as a stop string can cut from earlier tokens

    @classmethod
    def empty(cls, rows: int, reach: int) -> "Digest":
        return cls(
            jnp.zeros((rows, len(_SEEDS)), jnp.uint32),
            jnp.zeros(rows, jnp.int32),
            jnp.zeros((rows, reach), jnp.uint8),
        )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spellings:
    """The bytes of all the tokens, end to end."""

    data: UInt8[Array, "bytes"]
    start: Int[Array, "vocab+1"]
    longest: int = dataclasses.field(metadata={"static": True})

    def extend(self, digest: Digest, tokens: Int[Array, "rows"], cut: Int[Array, "rows"]) -> Digest:
        """Adds a token to each row, then takes `cut` bytes away. A row that was cut cannot be extended."""
        reach, start = digest.tail.shape[1], self.start[tokens]
        added = self.start[tokens + 1] - start
        window = jnp.hstack(
            [digest.tail, self.data[start[:, None] + np.arange(self.longest, dtype=np.int32)[None]]]
        )
        offsets = np.arange(-reach, self.longest, dtype=np.int32)[None]
        places = (digest.size[:, None] + offsets).astype(jnp.uint32)
        signs = (offsets < (added - cut)[:, None]).astype(jnp.uint32) - (offsets < 0).astype(np.uint32)
        terms = _mix(_mix(places[..., None] ^ _SEEDS[None, None]) + window[..., None].astype(jnp.uint32))
        tail = jax.vmap(lambda row, first: lax.dynamic_slice_in_dim(row, first, reach))(window, added)
        return Digest(
            digest.sums + (signs[..., None] * terms).sum(axis=1, dtype=jnp.uint32),
            digest.size + added - cut,
            tail,
        )


@functools.lru_cache(maxsize=8)
def spellings(vocabulary: Vocabulary) -> Spellings:
    texts = [token or b"" for token in vocabulary.tokens]
    start = np.cumsum([0, *map(len, texts)], dtype=np.int32)
    longest = max(map(len, texts))
    with jax.ensure_compile_time_eval():
        data = np.frombuffer(b"".join(texts) + bytes(longest + 1), np.uint8)
        return Spellings(jnp.asarray(data), jnp.asarray(start), longest)


def _mix(bits: UInt32[Array, "..."]) -> UInt32[Array, "..."]:
    """The finaliser of MurmurHash3."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * np.uint32(factor)
    return bits ^ (bits >> 16)
