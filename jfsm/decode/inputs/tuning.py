"""Chooses the sizes of passes, drafts and caches for the device. They affect only time and memory."""

from typing import NamedTuple

import jax
import numpy as np

from jfsm._errors import LimitError
from jfsm._meshes import mesh_of
from jfsm._sizes import round_up
from jfsm.decode.engine.request import Drafting
from jfsm.decode.engine.sampling import NO_FILTERS, Sampler
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts


class _Device(NamedTuple):
    draft_rows: int  # the most tokens, over all its rows, in a pass with guesses
    guesses: tuple[int, int]  # the fewest that are worth a pass, and the most
    guesses_of_a_model: int
    rows_per_pass: int  # this many more tokens in a pass cost as much as another pass
    chunk_rows: int  # a pass over this many tokens runs at nearly the device's full speed
    products: float  # weights times tokens that it gets through in a quarter of a second
    lengths: tuple[int, ...]  # the lengths to which the caches of a small batch are rounded up
    tile: int  # Its attention kernel, in `models/kernels/flash.py`, reads this many slots at a time.


_CPU = _Device(16, (3, 15), 3, 10, 128, 2.5e10, (128, 512, 1024, 2048), 1)
_ACCELERATOR = _Device(64, (1, 7), 4, 256, 2048, 1e14, (512, 1024, 2048), 128)
_LEAST_REACH = 0.05  # A chain ends where its chance falls to this.
_GROWTH = 0.4  # Up to 16 tokens, the time of a CPU's pass grows about as their number to this power.
_SHORT_ROOM = 16  # With room for no more tokens than this, a batch needs no `Tail`.
# A model is large if it has this many weights for each token of its vocabulary. In a smaller one, picking a
# token costs more than the model.
_WEIGHTS_PER_TOKEN = 512
_FEW_ROWS, _FEW_SLOTS = 8, 8192  # Up to these, shapes are rounded up far, since padding costs little.
_MOST_PASSES = 64  # the most passes between two checks of the progress


def fit_shapes(
    model: AdaptedModel, prompts: Prompts, max_tokens: int, floor: int = 64
) -> tuple[Prompts, int]:
    """Rounds the prompts' width and the room for new tokens up, within the model's context."""
    width, context = prompts.tokens.shape[1], model.kind.context_length
    if context is not None and width + max_tokens > context:
        raise LimitError(
            f"The prompt's {width} tokens plus max_tokens={max_tokens} are past the model's context_length "
            f"of {context}. Shorten the prompt, or lower max_tokens."
        )
    if not prompts.on_host or model.kind.needs_exact_shapes:
        return prompts, max_tokens
    padded, capacity = (round_up(n, least, 1 + (n > 256)) for n, least in ((width, 16), (max_tokens, floor)))
    if context is not None and padded + capacity > context:
        # The context is shared out at a round place, so that near its end calls still share programs.
        places = (context - capacity, padded, *(-(-width // step) * step for step in (64, 16, 4, 1)))
        padded = next(place for place in places if width <= place <= context - max_tokens)
        capacity = context - padded
    return prompts.widened(padded), capacity


def rounded_rows(model: AdaptedModel, rows: int) -> int:
    """Rounds a number of rows up, so that similar batches share a program.

    A step of two rows costs nearly as much as one of four. Past 16 rows, under a fifth are padding.
    """
    rounded = round_up(rows, 1 if rows == 1 else 4, per_doubling=1 if rows <= 2 * _FEW_ROWS else 4)
    return rounded if model.is_flexible and rounded % max(mesh_of(model).size, 1) == 0 else rows


def cache_length(model: AdaptedModel, rows: int, tokens: int, is_tight: bool = False) -> int:
    coarse = (n for n in _device().lengths if rows <= _FEW_ROWS and tokens <= n <= _FEW_SLOTS // rows)
    tight = round_up(tokens, 32, per_doubling=4)
    length = tight if is_tight else next(coarse, tight)
    return in_whole_tiles(model, min(length, model.kind.context_length or length))


def in_whole_tiles(model: AdaptedModel, length: int) -> int:
    """A cache's length, rounded up so that an attention kernel can read it, unless the model has no room."""
    rounded = length + -length % _device().tile
    return rounded if rounded <= (model.kind.context_length or rounded) else length


def is_general(model: AdaptedModel, rows: int) -> bool:
    """Whether to run the general program, which has a table, healing and every filter, needed or not.

    Different calls then share one compilation. A CPU branches past what a call does not use, and for a few
    rows of a large model the remaining cost is slight.
    """
    return _device() is _CPU and rows <= _FEW_ROWS and model.is_flexible and _is_large(model)


def sampler(asked: Sampler, prompts: int) -> Sampler:
    """Broadcasts the sampler to a value for each prompt.

    On a CPU it also fills in the filters that are off. The program skips those, so any set of filters shares
    it.
    """
    if asked.temperature is not None and _device() is _CPU:
        asked = Sampler(*(off if x is None else x for x, off in zip(asked, NO_FILTERS, strict=True)))
    return jax.tree.map(lambda value: np.broadcast_to(value, prompts), asked)


def drafting(
    model: AdaptedModel, rows: int, asked: int | None, room: int, draft_model: AdaptedModel | None = None
) -> Drafting:
    device = _device()
    guesses = min(device.guesses[1], device.draft_rows // rows - 1)
    is_worth_it = guesses >= device.guesses[0] and _is_large(model)
    if draft_model is not None:  # Each guess costs a pass of it.
        guesses, is_worth_it = min(max(guesses, 1), device.guesses_of_a_model), True
    guesses = min(guesses if asked is None else asked, room - 1)
    if not (model.has_cursors and guesses > 0 and (asked or is_worth_it)):
        return Drafting()
    is_tree = model.kind.takes_depths and guesses > 1
    if device is _ACCELERATOR:
        return Drafting(guesses, None, is_tree, unroll=draft_model is None)
    if asked:
        return Drafting(guesses, None, is_tree, 0.0)
    if draft_model is not None:
        return Drafting(guesses, None, is_tree, min(_LEAST_REACH + 2 * draft_model.size / model.size, 0.5))
    return Drafting(guesses, (guesses + 1) ** _GROWTH, is_tree, _LEAST_REACH)


def tail(model: AdaptedModel, rows: int, room: int) -> tuple[int, Drafting]:
    """Returns how many of a batch's last rows move to a `Tail`, and how they draft.

    With its guesses, the tail's pass is no wider than the batch's was.
    """
    device = _device()
    if not (model.is_flexible and _is_large(model) and rows >= device.draft_rows and room > _SHORT_ROOM):
        return 0, Drafting()
    fewest, most = device.guesses
    # An accelerator's width is nearly free, but a CPU pays for every token.
    width, guesses = (device.draft_rows, fewest) if device is _CPU else (rows, most)
    return width // (guesses + 1), drafting(model, width // (guesses + 1), guesses, room)


def chunk(model: AdaptedModel, rows: int, tokens: int) -> int:
    """How many tokens of each row a pass reads, when the longest has this many."""
    device = _device()
    if not model.is_flexible:
        return tokens if model.has_cursors else 1
    short = round_up(device.rows_per_pass // rows, 16 if rows <= _FEW_ROWS else 8)
    long = round_up(max(min(device.chunk_rows // rows, 512), min(tokens // 16, 64)), short)
    return min(long, round_up(tokens, short))


def passes_at_once(model: AdaptedModel, rows: int) -> int:
    """Returns how many passes an eager call runs between checks of its progress.

    That depends on sizes and not on a clock, since all the processes of a mesh must make the same calls.
    """
    device = _device()
    return int(np.clip(device.products / (model.size * (device.rows_per_pass + rows) + 1), 1, _MOST_PASSES))


def staged_prompts(most: int, width: int) -> int:
    """How many prompts a refilled batch reads at once: enough for speed, and few to spare padding."""
    return max(1, min(most, 2 * _device().chunk_rows // width))


def is_worth_reading_once(saved_tokens: int) -> bool:
    """Whether a shared prefix saves enough tokens to pay for a pass and a program of its own."""
    return saved_tokens >= _device().chunk_rows


def is_worth_forking(tokens: int, saved_rows: int) -> bool:
    """Whether sharing a cache pays. Its extra kernels cost as much as reading a thousand tokens' keys."""
    return tokens * saved_rows >= 1024


def _device() -> _Device:
    return _CPU if jax.default_backend() == "cpu" else _ACCELERATOR


def _is_large(model: AdaptedModel) -> bool:
    return model.size >= _WEIGHTS_PER_TOKEN * len(model.vocabulary)
