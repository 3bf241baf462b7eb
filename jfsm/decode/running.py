"""Runs a call, from its plan to its results.

A long call is cut into *windows* of prompts, which the device holds one at a time. Each row first gets *room*
for a fixed number of new tokens. In an eager call, the rows that fill their room and may go on are planned
again, with more.
"""

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import Int

from jfsm._errors import LimitError
from jfsm._sizes import round_up
from jfsm._tracing import on_host
from jfsm.decode.engine.driver import Loop, Plan, Snapshot, run_eagerly, run_traced
from jfsm.decode.inputs import memory, tuning
from jfsm.decode.inputs.call import MANY_CONSTRAINTS, Call
from jfsm.decode.inputs.contexts import context_of, joined, with_chats
from jfsm.decode.inputs.plan import planned, resumed
from jfsm.decode.inputs.remembered import sampled_with
from jfsm.decode.inputs.sharing import prompts_per_document
from jfsm.decode.results.generation import RUNNING, Finish, Generation
from jfsm.decode.results.unpad import concatenated, finished, result_shape, with_width

# The number of batches in a window. Slots stand idle only at a window's end, while its last rows finish.
_BATCHES, _BATCHES_OF_CONSTRAINTS = 32, 4

Window: TypeAlias = Int[np.ndarray, "prompts"]


def windows(call: Call, batch: int | None = None) -> list[Window]:
    """The prompts that the device holds at a time. With `batch`, results are wanted that many at a time."""
    most, size = call.options.get("batch_size"), call.size
    if most is not None and most < size * call.copies:
        unit, batches = batch or -(-most // call.copies), [_BATCHES if batch else size]
        if call.guide_of:
            batches.append(max(_BATCHES_OF_CONSTRAINTS, MANY_CONSTRAINTS // unit))
        # A window holds the cache of every row that it keeps, and that of every document.
        if call.options.get("keep_context") and (batch or call.guide_of):
            batches.append(1)
        if call.model.is_flexible and not call.given.is_traced:
            batches.append(prompts_per_document(call.given.prompts) or size)
        size = min(size, unit * min(batches))
    return [np.arange(first, min(first + size, call.size)) for first in range(0, call.size, size)]


def checked_plan(
    call: Call,
    window: Window,
    room: int,
    size: int,
    search: Loop | None = None,
    advice: str = "",
    unit: int = 1,
) -> Plan:
    """Plans a window, and raises if it cannot fit in memory.

    The error suggests a `batch_size` that would fit, counted in groups of `unit` rows.
    """
    plan, available = planned(call, window, room, size, search), memory.device_bytes()
    # A traced call may be meant for other devices than these.
    if call.given.is_traced or (needed := memory.needed_bytes(call.model, plan)) <= available:
        return plan
    advice = (
        advice or "No `batch_size` would fit: lower `num_samples` or `max_tokens`, or give fewer prompts."
    )
    for batch in () if search else (1 << n for n in reversed(range((plan.rows // unit - 1).bit_length()))):
        smaller = call._replace(options={**call.options, "batch_size": batch * unit})
        if memory.fits(call.model, planned(smaller, window, room, size, None)):
            advice = f"`batch_size={batch}` would fit."
            break
    raise LimitError(
        f"{plan.rows:,} rows at once, with {room:,} new tokens each, need at least {needed:,} bytes, and the "
        f"devices have {available:,}. {advice}"
    )


def run(call: Call, plan: Plan, rows: int, passes: int | None = None) -> Iterator[Snapshot]:
    """Runs a plan, and yields its first `rows` at the end. With `passes`, it also yields that often."""
    if call.given.is_traced:
        snapshots: Iterator[Snapshot] = iter([run_traced(call.model, plan)])
    else:
        most = tuning.passes_at_once(call.model, plan.rows)
        snapshots = run_eagerly(call.model, plan, min(passes or most, most))
    for now in snapshots:
        context = None
        if now.learnt is not None:
            call.learnt[:] = [now.learnt]
        if now.is_last and call.options.get("keep_context"):
            fixed, prompts = call.given.max_len, plan.request.prompts
            context = context_of(call.model, prompts, now.rows, now.cache, fixed or now.max_len, not fixed)
            context = context if rows == len(context.lengths) else context[:rows]
        if now.is_last or passes:
            own = _rows(on_host(now.rows), slice(rows))
            yield now._replace(rows=dataclasses.replace(own, context=context), cache=None)


def rows_so_far(
    call: Call, window: Window, size: int, passes: int | None = None, unit: int = 1
) -> Iterator[Generation]:
    """Runs a window, and yields its flat rows as they grow.

    The rows that fill their room go on afterwards, in a batch with fewer rows and more room.
    """
    first = run(
        call, checked_plan(call, window, call.room, size, unit=unit), len(window) * call.copies, passes
    )
    if call.given.is_traced:
        yield next(first).rows
        return
    limits = call.given.max_tokens[window].repeat(call.copies)

    def with_pauses(rows: Generation) -> Generation:
        goes_on = (rows.finish_reason == Finish.LENGTH) & (rows.lengths < limits)
        reasons: Any = np.where(goes_on, np.int32(RUNNING), rows.finish_reason)
        return dataclasses.replace(rows, finish_reason=reasons)

    for now in first:
        yield (whole := with_pauses(now.rows))
    while (whole.finish_reason == RUNNING).any():
        before, order = whole, np.arange(len(limits))
        chosen, plan = _next_to_go_on(call, whole, window[0] * call.copies)
        order[chosen] = len(limits) + np.arange(len(chosen))
        for now in run(call, plan, len(chosen), passes):
            contexts = [each.context for each in (before, now.rows) if each.context is not None]
            context = joined(call.model, contexts)[order] if len(contexts) == 2 else None
            merged = _rows(concatenated([before, now.rows]), order)
            yield (whole := with_pauses(dataclasses.replace(merged, context=context)))


def _next_to_go_on(call: Call, whole: Generation, first_row: int) -> tuple[Int[np.ndarray, "n"], Plan]:
    """Chooses as many as fit in memory of the shortest paused rows, and plans their run."""
    paused, lengths = np.flatnonzero(whole.finish_reason == RUNNING), np.asarray(whole.lengths)
    done = int(lengths[paused].min())
    chosen = paused[lengths[paused] == done][: call.options.get("batch_size")]
    written = with_width(dataclasses.replace(whole, context=None), done)
    while True:
        room = longer_room(call, (first_row + chosen) // call.copies, done)
        plan = resumed(call, first_row + chosen, _rows(written, chosen), room)
        if len(chosen) == 1 or memory.fits(call.model, plan):
            return chosen, plan
        chosen = chosen[: len(chosen) // 2]


def longer_room(call: Call, prompts: Window, room: int) -> int:
    """Returns the room for rows that have filled theirs.

    It grows by less for a model that needs exact shapes, since that pays for all its room in every pass.
    """
    given, growth = call.given, 2 if call.model.kind.needs_exact_shapes else 4
    longer = min(growth * round_up(room, 64), given.max_tokens[prompts].max())
    if given.bound and not call.model.is_flexible:  # Its padding counts towards the bound too.
        longer = min(longer, given.bound - given.prompts.mask[prompts].sum(axis=1).max())
    return int(longer)


def results(call: Call, single: bool) -> Callable[[list[Generation], Window], Generation]:
    """Gives a function that makes what the caller gets, from the flat rows of some prompts."""
    given, options = call.given, sampled_with(call)

    def shaped(parts: list[Generation], prompts: Window) -> Generation:
        rows = concatenated(parts)
        width = int(given.max_tokens.max()) if "max_tokens" in call.options else call.room
        if not given.is_traced and (longest := int(rows.lengths.max())) > width:
            width = min(round_up(longest, per_doubling=2), int(given.max_tokens[prompts].max()))
        shape = result_shape(len(prompts), single, call.options.get("num_samples"))
        own = range(prompts[0], prompts[-1] + 1)
        whole = finished(call.model, rows, given.prompts, options, own, shape, width)
        contexts = [part.context for part in parts if part.context is not None]
        context = with_chats(joined(call.model, contexts), given.chats[prompts], rows) if contexts else None
        return dataclasses.replace(whole, context=context)

    return shaped


def _rows(rows: Generation, index: Any) -> Generation:
    return jax.tree.map(operator.itemgetter(index), rows)
