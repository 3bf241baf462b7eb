"""How wide each pass of the model is. No result depends on these choices, only the time."""

import bisect
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jfsm.decode.engine.request import Drafting
from jfsm.decode.model import Model, cursors_of, optional_members


class _Device(NamedTuple):
    draft_rows: int  # a pass drafts only up to this many tokens, of all its rows
    fewest_guesses: int
    rows_per_pass: int | None  # that many more tokens cost as much as a pass, or None if a draft's are free
    chunk_rows: int  # a pass over this many tokens runs at nearly the device's full speed
    longest_chunk: int  # of one row, unless its prompt is long


_CPU = _Device(draft_rows=16, fewest_guesses=3, rows_per_pass=10, chunk_rows=128, longest_chunk=64)
_ACCELERATOR = _Device(
    draft_rows=64, fewest_guesses=1, rows_per_pass=None, chunk_rows=2048, longest_chunk=512
)
_MOST_GUESSES = 7
_WEIGHTS_PER_TOKEN = 512  # With fewer for each token of the vocabulary, picking outweighs the model.
_SHORTEST_CHUNK, _MOST_CHUNKS = 8, 16
_SHORTEST_PREFIX = 16
_STAGE_GROWTH = 4 / 3  # of the bytes that a pass reads, weights included, from one stage to the next
_MOST_STAGES = 4  # Each is one more copy of the model to compile.
_NEGLIGIBLE_BYTES = 128 << 20  # An accelerator reads these in the time of a few kernel launches.
_TILE = 128


def drafting(params: Model, rows: int, asked: int | None, capacity: int) -> Drafting:
    device = _device()
    if cursors_of(params) is None:
        return Drafting()
    guesses = min(_MOST_GUESSES, device.draft_rows // rows - 1) if asked is None else asked
    if asked is None and (guesses < device.fewest_guesses or not _is_large(params)):
        return Drafting()
    guesses = min(guesses, capacity - 1)
    if asked is not None or device.rows_per_pass is None:
        return Drafting(guesses, unroll=device is _ACCELERATOR) if guesses else Drafting()
    cost = (device.rows_per_pass + rows * (guesses + 1)) / (device.rows_per_pass + rows)
    return Drafting(guesses, cost) if guesses else Drafting()


def chunk_sizes(params: Model, prompts: int, width: int) -> tuple[int, ...]:
    """For this many prompts at once, with up to `width` tokens of each to read."""
    if optional_members(params).needs_exact_shapes:
        return (width,)
    device = _device()
    size = max(
        min(device.chunk_rows // prompts, device.longest_chunk), width // _MOST_CHUNKS, _SHORTEST_CHUNK
    )
    size = min(1 << (size.bit_length() - 1), width)
    # A second size is one more copy of the model to compile, so it is only for many small passes.
    are_many = prompts * size <= device.chunk_rows and width > 4 * size
    return (4 * size, max(size // 2, _SHORTEST_CHUNK)) if are_many else (size,)


def staged_prompts(slots: int, width: int) -> int:
    """How many prompts a refilled batch reads at once: enough for speed, and few to spare padding."""
    return max(1, min(slots, 2 * _device().chunk_rows // width))


def is_worth_sharing(prefix: int, prompts: int) -> bool:
    """Reading a prefix apart takes a pass and a program of its own."""
    return prefix >= _SHORTEST_PREFIX and prefix * (prompts - 1) >= _device().chunk_rows


def stages(params: Model, rows: int, width: int, max_len: int) -> tuple[int, ...]:
    """The shorter lengths that a cache has first. A CPU needs none, since it branches within a pass."""
    lengths = range((width // _TILE + 1) * _TILE, max_len, _TILE)
    if _device() is _CPU or not lengths or optional_members(params).needs_exact_shapes:
        return ()
    fixed = sum(_bytes(params)) + _NEGLIGIBLE_BYTES
    slot, whole = (np.array(_bytes(_new_cache.eval_shape(params, rows, length))) for length in (1, max_len))

    def cost(length: int) -> float:
        """The bytes that a pass reads. A layer's stop growing once its sliding window is full."""
        return float(fixed + np.minimum(length * slot, whole).sum())

    growth = cost(max_len) / cost(width)
    count = min(math.ceil(math.log(growth, _STAGE_GROWTH)), _MOST_STAGES)
    places = {
        bisect.bisect_left(lengths, cost(width) * growth ** (n / count), key=cost) for n in range(1, count)
    }
    chosen = (lengths[place] for place in sorted(places) if place < len(lengths))
    return tuple(length for length in chosen if cost(length) < cost(max_len))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _new_cache(params: Model, rows: int, max_len: int) -> PyTree:
    cursors = cursors_of(params)
    return cursors and cursors.new_cache(rows, max_len)


def _bytes(tree: PyTree) -> list[int]:
    return [math.prod(np.shape(leaf)) * jnp.result_type(leaf).itemsize for leaf in jax.tree.leaves(tree)]


def _device() -> _Device:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR


def _is_large(params: Model) -> bool:
    return sum(map(np.size, jax.tree.leaves(params))) >= _WEIGHTS_PER_TOKEN * len(params.vocabulary)
