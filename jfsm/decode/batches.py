"""`generate_batches`: a long run, whose results come as they are ready."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Unpack

import numpy as np
from tqdm.auto import tqdm

from jfsm._errors import raised_by
from jfsm._progress import quietly
from jfsm._values import read_count
from jfsm.decode.engine.programs import in_chunks
from jfsm.decode.inputs.call import Call, require_eager
from jfsm.decode.inputs.options import Constraints, Keywords, Prompt, read_options, refuse_unknown
from jfsm.decode.inputs.windows import Windows
from jfsm.decode.model import Model
from jfsm.decode.results.generation import RUNNING, Generation
from jfsm.decode.results.unpad import unpad_generation

_PASSES_BETWEEN_INTERRUPTS = 8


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

    A finished row's place goes to the next prompt, so no batch waits for its longest row. All the input is
    checked before the first batch. An interrupt takes effect within a few passes of the model.

    Args:
        batch_size: How many prompts run at once, each with all its samples, and how many a result holds.
        progress: Whether to show a progress bar.

    Example:
        >>> year, prompts = jfsm.regex("[0-9]{4}"), ["Born in ", "Died in ", "Built in "]
        >>> batches = jfsm.generate_batches(params, year, prompts, batch_size=2, progress=False)
        >>> [len(batch.text) for batch in batches]
        [2, 1]
    """
    refuse_unknown("generate_batches", options)
    with raised_by("generate_batches"), contextlib.nullcontext() if progress else quietly():
        batch_size, checked = read_count("batch_size", batch_size), read_options(**options)
        checked = dataclasses.replace(checked, batch_size=batch_size * (checked.num_samples or 1))
        windows = Windows(params, fsm, prompts, checked, batch_size)
        require_eager(params, windows.request)
        return _batches(params, windows, batch_size, progress)


def _batches(params: Model, windows: Windows, batch_size: int, progress: bool) -> Iterator[Generation]:
    with (
        tqdm(total=windows.prompts, unit="prompt", disable=not progress) as bar,
        raised_by("generate_batches"),
    ):
        for call in windows:
            yield from _window(params, call, batch_size, bar)


def _window(params: Model, call: Call, batch_size: int, bar: tqdm) -> Iterator[Generation]:
    (count, *samples), copies = call.shape, call.sizes.samples or 1
    first = counted = 0
    for so_far, cache in in_chunks(params, call.request, call.sizes, _PASSES_BETWEEN_INTERRUPTS):
        is_done = (np.asarray(so_far.finish_reason) != RUNNING).reshape(-1, copies)[:count].all(axis=1)
        bar.update(int(is_done.sum()) - counted)
        counted = int(is_done.sum())
        while first < count and is_done[first : first + batch_size].all():
            if call.options.keep_context:  # The window is then one batch.
                yield call.finished(params, so_far, cache)
            else:
                shape = (min(batch_size, count - first), *samples)
                yield unpad_generation(
                    so_far, call.inputs, params.vocabulary, shape, call.options.max_tokens, first * copies
                )
            first += batch_size
