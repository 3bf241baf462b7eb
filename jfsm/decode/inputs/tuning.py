"""How wide each pass of the model is. No result depends on these choices, only the time."""

from typing import NamedTuple

import jax
import numpy as np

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


def in_stages() -> bool:
    """A CPU branches within a pass at no cost, so it needs no more copies of the model."""
    return _device() is _ACCELERATOR


def _device() -> _Device:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR


def _is_large(params: Model) -> bool:
    return sum(map(np.size, jax.tree.leaves(params))) >= _WEIGHTS_PER_TOKEN * len(params.vocabulary)
