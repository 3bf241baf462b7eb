"""The bytes of every token, on the device."""

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Array, Int, UInt8

from jfsm.tokens.vocabulary import Vocabulary


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spellings:
    """All the tokens end to end. A place is an index into `data`."""

    data: UInt8[Array, "places"]
    start: Int[Array, "vocab"]
    size: Int[Array, "vocab"]  # 0 for a special token
    longest: int = dataclasses.field(metadata={"static": True})

    def window(self, tokens: Int[Array, "batch"]) -> UInt8[Array, "batch longest"]:
        """Returns `longest` bytes from the start of each token. Those past the token's size are arbitrary."""
        return self.data[self.start[tokens][:, None] + np.arange(self.longest, dtype=np.int32)[None]]


@functools.lru_cache(maxsize=8)
def spellings(vocabulary: Vocabulary) -> Spellings:
    size = token_sizes(vocabulary)
    longest = int(size.max())
    data = np.frombuffer(b"".join(filter(None, vocabulary.tokens)) + bytes(longest + 1), np.uint8)
    start = size.cumsum(dtype=np.int32) - size
    with jax.ensure_compile_time_eval():
        return Spellings(jax.device_put(data), jax.device_put(start), jax.device_put(size), longest)


@functools.lru_cache(maxsize=8)
def token_sizes(vocabulary: Vocabulary) -> Int[np.ndarray, "vocab"]:
    return np.array([len(token or b"") for token in vocabulary.tokens], np.int32)
