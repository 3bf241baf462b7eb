"""The loop in chunks: `stream` for text as it comes, and `generate_batches` for long runs."""

import codecs
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Int
from tqdm.auto import tqdm

from jfsm._errors import Error
from jfsm._tracing import is_traced
from jfsm.decode.call import Call, read_call, result_shape, unpad
from jfsm.decode.generation import Generation, token_bytes
from jfsm.decode.loop import Request, Sizes, first_chunk, next_chunk
from jfsm.decode.options import fit_shapes, read_count
from jfsm.decode.protocol import Model
from jfsm.decode.randomness import row_keys
from jfsm.decode.rules import RUNNING
from jfsm.decode.stops import read_stops
from jfsm.tokens import TokenFSM

_TOKENS_BETWEEN_INTERRUPTS = 8


class Stream(Iterator[Any]):
    """Pieces of text that add up to the `.text` of `generate`: strings, or lists of them for a batch.

    Attributes:
        generation: The `Generation`, once the stream has been read to its end. None before that.
    """

    def __init__(
        self, params: Model, call: Call, chunk_tokens: int, removed_stops: tuple[bytes, ...]
    ) -> None:
        self.generation: Generation | None = None
        self._pieces = self._read(params, call, chunk_tokens, removed_stops)

    def __next__(self) -> Any:
        return next(self._pieces)

    def _read(self, params: Model, call: Call, chunk_tokens: int, stops: tuple[bytes, ...]) -> Iterator[Any]:
        texts = [_GrowingText(stops) for _ in np.ndindex(call.shape)]
        for chunk in _chunks(params, call.request, call.sizes, chunk_tokens):
            so_far = jax.device_get(chunk)
            pieces = [text.grow(so_far, row) for row, text in enumerate(texts)]
            if any(pieces):
                yield np.array(pieces, object).reshape(call.shape).tolist()
        self.generation = unpad(chunk, call.shape, call.max_tokens)


def stream(params: Model, fsm: Any, prompt: Any, *, chunk_tokens: int = 4, **options: Any) -> Stream:
    """As `generate`, with the same options and tokens, but yields the text as it comes.

    A piece never ends in half a character, or in text that a stop string later removes.

    Args:
        chunk_tokens: How many tokens the device writes between two pieces.
    """
    chunk_tokens = read_count("chunk_tokens", chunk_tokens)
    call = _read_eager_call("stream", params, fsm, prompt, options)
    removed_stops = () if options.get("include_stop", True) else read_stops(options.get("stop_at"))
    return Stream(params, call, chunk_tokens, removed_stops)


def generate_batches(
    params: Model, fsm: Any, prompts: Any, *, batch_size: int = 16, progress: bool = True, **options: Any
) -> Iterator[Generation]:
    """As `generate` over many prompts, but yields a `Generation` for each batch of them, in order.

    All the input is checked before the first batch. An interrupt takes effect within a few tokens.

    Args:
        batch_size: How many prompts run at once.
        progress: Whether to show a progress bar.
    """
    batch_size = read_count("batch_size", batch_size)
    call = _read_eager_call("generate_batches", params, fsm, prompts, options)
    count = len(call.request.prompts.tokens)
    batch_size = min(batch_size, count)
    keys = None if call.request.key is None else row_keys(call.request.key, count)

    def batches() -> Iterator[Generation]:
        with tqdm(total=count, unit="prompt", disable=not progress) as bar:
            for first in range(0, count, batch_size):
                # The last batch repeats its last row, so that it runs the same program.
                rows = np.arange(first, first + batch_size).clip(max=count - 1)
                request, sizes = _select(params, call._replace(request=call.request._replace(key=keys)), rows)
                for chunk in _chunks(params, request, sizes, _TOKENS_BETWEEN_INTERRUPTS):
                    result = chunk
                done = min(batch_size, count - first)
                bar.update(done)
                yield unpad(result, result_shape(done, False, sizes.samples), call.max_tokens)

    return batches()


def _read_eager_call(name: str, params: Model, fsm: Any, prompt: Any, options: dict[str, Any]) -> Call:
    call = read_call(params, fsm, prompt, **options)
    if is_traced((params, call.request)):
        raise Error(f"`{name}` returns to the host between chunks, so it cannot be traced. Use `generate`.")
    return call


def _select(params: Model, call: Call, rows: Int[np.ndarray, "batch"]) -> tuple[Request, Sizes]:
    prompts, rules, sampler, keys = call.request
    prompts, capacity = fit_shapes(params, prompts.select(rows), call.max_tokens)
    if isinstance(rules.table, TokenFSM) and rules.table._rows is not None:
        rules = dataclasses.replace(rules, table=rules.table[rows])
    request = Request(prompts, rules, sampler, None if keys is None else keys[rows])
    return request, call.sizes._replace(capacity=capacity)


def _chunks(params: Model, request: Request, sizes: Sizes, steps: int) -> Iterator[Generation]:
    """The rows so far, after each chunk. The next one is always under way, so the device does not wait."""
    carry, so_far = first_chunk(params, request, sizes)
    while (np.asarray(so_far.finish_reason) == RUNNING).any():
        ready = so_far
        carry, so_far = next_chunk(params, request, carry, steps)
        yield ready
    yield so_far


class _GrowingText:
    """One row's text. It holds back an unfinished character, and what may yet become a stop string."""

    def __init__(self, removed_stops: tuple[bytes, ...]) -> None:
        self._stops = removed_stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = b""
        self._tokens_read = 0

    def grow(self, so_far: Generation, row: int) -> str:
        first, length = max(self._tokens_read, int(so_far._thought[row])), int(so_far.lengths[row])
        data = self._held + token_bytes(so_far._vocabulary, so_far.tokens[row, first:length])
        if so_far.finish_reason[row] == RUNNING:
            sure = len(data) - self._unsure(data)
            self._held = data[sure:]
        else:
            sure = max(len(data) - int(so_far._cut[row]), 0)
            self._held = b""
        self._tokens_read = length
        return self._decoder.decode(data[:sure])

    def _unsure(self, data: bytes) -> int:
        """The length of the longest ending that a stop string begins with."""
        return max(
            (n for stop in self._stops for n in range(len(stop)) if data.endswith(stop[:n])), default=0
        )
