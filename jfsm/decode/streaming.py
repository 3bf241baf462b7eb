"""`stream`: the text as it comes."""

from collections.abc import Iterator
from typing import Any, Unpack

import jax
import numpy as np

from jfsm._errors import raised_by
from jfsm._values import read_count
from jfsm.decode.engine.programs import in_chunks
from jfsm.decode.inputs.call import Call, read_call, require_eager
from jfsm.decode.inputs.constraints import read_stops
from jfsm.decode.inputs.options import Constraints, Keywords, Prompt, refuse_unknown
from jfsm.decode.model import Model
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.growing_text import GrowingText
from jfsm.matchers import stop_beginnings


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
        for chunk in in_chunks(params, call.request, call.sizes, chunk_tokens):
            so_far = jax.device_get(chunk[0])
            pieces = [text.grow(so_far, row) for row, text in enumerate(texts)]
            if any(pieces):
                yield np.array(pieces, object).reshape(call.shape).tolist()
        self.generation = call.finished(params, *chunk)


def stream(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    *,
    chunk_tokens: int = 4,
    batch_size: int | None = None,
    **options: Unpack[Keywords],
) -> Stream:
    """As `generate`, with the same options and tokens, but yields the text as it comes.

    A piece never ends in half a character, or in text that a stop string later removes.

    Args:
        chunk_tokens: How many passes the device makes between two pieces. Each writes at least one token.

    Example:
        >>> pieces = jfsm.stream(params, jfsm.regex("[0-9]{6}"), "Pi is 3.", max_tokens=8, chunk_tokens=2)
        >>> "".join(pieces) == pieces.generation.text
        True
    """
    refuse_unknown("stream", options)
    with raised_by("stream"):
        chunk_tokens = read_count("chunk_tokens", chunk_tokens)
        call = read_call(params, fsm, prompt, batch_size=batch_size, **options)
        require_eager(params, call.request)
        return Stream(params, call, chunk_tokens)
