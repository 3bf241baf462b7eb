"""The loop in chunks: `stream` for text as it comes, and `generate_batches` for long runs."""

from collections.abc import Iterator
from typing import Any, Unpack

import jax
import numpy as np
from tqdm.auto import tqdm

from jfsm._errors import Error, raised_by
from jfsm._tracing import is_traced
from jfsm._values import read_count
from jfsm.decode.engine.loop import first_chunk, next_chunk
from jfsm.decode.engine.randomness import row_keys
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.inputs.call import Call, for_batch, read_call, read_whole_call
from jfsm.decode.inputs.constraints import read_stops
from jfsm.decode.inputs.memory import check_memory
from jfsm.decode.inputs.options import Constraints, Keywords, Prompt, refuse_unknown
from jfsm.decode.inputs.shapes import fit_shapes
from jfsm.decode.model import Model
from jfsm.decode.results.generation import RUNNING, Generation
from jfsm.decode.results.growing_text import GrowingText
from jfsm.decode.results.unpad import result_shape, unpad
from jfsm.matchers import stop_beginnings

_TOKENS_BETWEEN_INTERRUPTS = 8


class Stream(Iterator[Any]):
    """Pieces of text that add up to the `.text` of `generate`: strings, or lists of them for a batch.

    Attributes:
        generation: The `Generation`, once the stream has been read to its end. None before that.
    """

    def __init__(self, params: Model, call: Call, chunk_tokens: int) -> None:
        self.generation: Generation | None = None
        self._pieces = self._read(params, call, chunk_tokens)

    def __next__(self) -> Any:
        with raised_by("stream"):
            return next(self._pieces)

    def _read(self, params: Model, call: Call, chunk_tokens: int) -> Iterator[Any]:
        stops = () if call.options.include_stop else read_stops(call.options.stop_at)
        beginnings = sorted(stop_beginnings(stops, params.vocabulary))
        texts = [GrowingText(beginnings) for _ in np.ndindex(call.shape)]
        for chunk in _chunks(params, call.request, call.sizes, chunk_tokens):
            so_far = jax.device_get(chunk)
            pieces = [text.grow(so_far, row) for row, text in enumerate(texts)]
            if any(pieces):
                yield np.array(pieces, object).reshape(call.shape).tolist()
        self.generation = unpad(chunk, call.shape, call.options.max_tokens)


def stream(
    params: Model, fsm: Constraints, prompt: Prompt, *, chunk_tokens: int = 4, **options: Unpack[Keywords]
) -> Stream:
    """As `generate`, with the same options and tokens, but yields the text as it comes.

    A piece never ends in half a character, or in text that a stop string later removes.

    Args:
        chunk_tokens: How many tokens the device writes between two pieces.

    Example:
        >>> pieces = jfsm.stream(params, jfsm.regex("[0-9]{6}"), "Pi is 3.", max_tokens=8, chunk_tokens=2)
        >>> "".join(pieces) == pieces.generation.text
        True
    """
    refuse_unknown("stream", options)
    with raised_by("stream"):
        chunk_tokens = read_count("chunk_tokens", chunk_tokens)
        return Stream(params, _eager(params, read_call(params, fsm, prompt, **options)), chunk_tokens)


def generate_batches(
    params: Model,
    fsm: Constraints,
    prompts: Prompt,
    *,
    batch_size: int = 16,
    progress: bool = True,
    **options: Unpack[Keywords],
) -> Iterator[Generation]:
    """As `generate` over many prompts, but yields a `Generation` for each batch of them, in order.

    All the input is checked before the first batch. An interrupt takes effect within a few tokens.

    Args:
        batch_size: How many prompts run at once.
        progress: Whether to show a progress bar.

    Example:
        >>> year, prompts = jfsm.regex("[0-9]{4}"), ["Born in ", "Died in ", "Built in "]
        >>> batches = jfsm.generate_batches(params, year, prompts, batch_size=2, progress=False)
        >>> [len(batch.text) for batch in batches]
        [2, 1]
    """
    refuse_unknown("generate_batches", options)
    with raised_by("generate_batches"):
        batch_size = read_count("batch_size", batch_size)
        call = _eager(params, read_whole_call(params, fsm, prompts, **options))
        return _batches(params, call, batch_size, progress)


def _batches(params: Model, call: Call, batch_size: int, progress: bool) -> Iterator[Generation]:
    whole, max_tokens = call.request, call.options.max_tokens
    count = len(whole.prompts.tokens)
    batch_size = min(batch_size, count)
    whole = whole._replace(key=None if whole.key is None else row_keys(whole.key, count))
    with tqdm(total=count, unit="prompt", disable=not progress) as bar:
        for first in range(0, count, batch_size):
            # The last batch repeats its last row, so that it runs the same program.
            request = whole.take(np.arange(first, first + batch_size).clip(max=count - 1))
            prompts, capacity = fit_shapes(params, request.prompts, max_tokens)
            request, sizes = request._replace(prompts=prompts), call.sizes._replace(capacity=capacity)
            with raised_by("generate_batches"):
                check_memory(params, prompts, sizes, "Lower `batch_size`, `num_samples` or `max_tokens`.")
                for chunk in _chunks(params, for_batch(request), sizes, _TOKENS_BETWEEN_INTERRUPTS):
                    result = chunk
            done = min(batch_size, count - first)
            bar.update(done)
            yield unpad(result, result_shape(done, False, sizes.samples), max_tokens)


def _eager(params: Model, call: Call) -> Call:
    if is_traced((params, call.request)):
        raise Error("It returns to the host between chunks, so it cannot be traced. Use `generate`.")
    return call


def _chunks(params: Model, request: Request, sizes: Sizes, steps: int) -> Iterator[Generation]:
    """The rows so far, after each chunk. The next one is always under way, so the device does not wait."""
    carry, so_far = first_chunk(params, request, sizes)
    while (np.asarray(so_far.finish_reason) == RUNNING).any():
        ready = so_far
        carry, so_far = next_chunk(params, request, carry, steps)
        yield ready
    yield so_far
