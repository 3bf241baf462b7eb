"""Runs a plan: reads the prompts, then runs its loop.

A traced call does all of that in one program. An eager call runs the same parts as programs of their own, a
few passes at a time. So it compiles only the parts that it reaches, shows progress, and can be interrupted.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jfsm._meshes import replicated
from jfsm._programs import in_place, program
from jfsm._progress import report
from jfsm._tracing import is_traced, is_under_jit, on_host
from jfsm._trees import Tree, repeat_rows
from jfsm.decode.engine.passes import read_and_guess
from jfsm.decode.engine.reading import Level, cache_after, leaving_out_last, read, read_levels
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.model import AdaptedModel
from jfsm.decode.results.generation import RUNNING, Generation

_NEVER = np.int32(np.iinfo(np.int32).max)


class Progress(NamedTuple):
    is_active: Bool[Array, ""]
    step: Int[Array, ""]  # passes of the model so far
    longest: Int[Array, ""]  # the most tokens that a running row has written
    finished: Int[Array, ""] | None = None  # how many rows have finished, if rows wait for slots
    hands_over: Bool[Array, ""] | None = None  # whether the plan's `tail` is to take over, if it has one


class Until(NamedTuple):
    """The number of passes at which a loop pauses, so that the host can look at its rows."""

    step: Int[Array, ""] | np.int32

    def allows(self, progress: Progress) -> Bool[Array, ""]:
        return progress.is_active & (progress.step < self.step)


def repeat_while(goes_on: Callable[[Tree], Array], body: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`lax.while_loop`, with the test at the end of the body, where it is part of the body's CUDA graph."""

    def tested(state: Tree) -> tuple[Bool[Array, ""], Tree]:
        return goes_on(state), state

    return lax.while_loop(lambda pair: pair[0], lambda pair: tested(body(pair[1])), tested(state))[1]


class Loop(Protocol):
    """A decoding strategy, such as sampling or beam search, as a pytree.

    Its state is a NamedTuple with a field `cache`, for the model's cache of the running rows. With
    `keep_cache`, the state also has `kept`, which at the end is the cache of all the rows.
    """

    def begin(self, model: AdaptedModel, request: Request, sizes: Sizes, start: Any, /) -> Any:
        """Returns the first state, from the logits after each row's prompt or from another loop's state."""

    def run(
        self, model: AdaptedModel, request: Request, sizes: Sizes, state: Any, until: Until, /
    ) -> Any: ...

    def progress(self, sizes: Sizes, state: Any) -> Progress: ...

    def results(self, request: Request, sizes: Sizes, state: Any) -> Generation: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """A request, and the choices of how to run it. Those choices change results only by rounding."""

    request: Request
    loop: Loop
    sizes: Sizes
    levels: tuple[Level, ...]  # The last level is the prompts themselves, unless the loop reads those.
    rows: int = dataclasses.field(metadata={"static": True})  # how many run at once
    max_len: int = dataclasses.field(metadata={"static": True})  # of their cache
    # The tokens of `request.written` that one pass reads.
    chunk: int = dataclasses.field(default=0, metadata={"static": True})
    reads_prompts: bool = dataclasses.field(default=True, metadata={"static": True})
    tail: Loop | None = None  # the loop that takes over the last few rows


class Snapshot(NamedTuple):
    rows: Generation
    step: int
    is_last: bool = False
    cache: PyTree = None  # with `keep_cache`, at the end
    max_len: int = 0
    learnt: PyTree = None  # what the guessers have learnt, at the end


def _results_everywhere(results: tuple[Any, Any], mesh: Any) -> tuple[Any, Any]:
    return replicated(results[0], mesh), results[1]


def run_traced(model: AdaptedModel, plan: Plan) -> Snapshot:
    rows, (cache, learnt) = _whole_run(model, plan)
    return Snapshot(rows, 0, True, cache, plan.max_len, learnt)


@program(large=True, place=_results_everywhere)
def _whole_run(model: AdaptedModel, plan: Plan) -> tuple[Generation, tuple[PyTree, PyTree]]:
    model, plan = lax.stop_gradient((model, plan))
    (request, _, state), loop, sizes = _start(model, plan), plan.loop, plan.sizes
    state = loop.run(model, request, sizes, state, Until(_NEVER))
    if plan.tail is not None:
        loop, state = plan.tail, plan.tail.begin(model, request, sizes, state)
        state = loop.run(model, request, sizes, state, Until(_NEVER))
    return loop.results(request, sizes, state), _left_by(sizes, state)


def run_eagerly(model: AdaptedModel, plan: Plan, passes: int) -> Iterator[Snapshot]:
    """Yields the rows after every few passes.

    The next passes are dispatched before each yield, so the device does not wait for the caller.
    """
    request, (rows, progress), state = _start(model, plan)
    request = request._replace(prompts=jax.device_put(request.prompts))  # once, since they may be many
    loop, sizes = plan.loop, plan.sizes
    while (now := jax.device_get(progress)).is_active or now.hands_over:
        if plan.tail is not None and now.hands_over:
            loop = plan.tail
            _, state = _begin(model, request, loop, sizes, state)
        if now.finished is None:
            report("tokens", int(now.longest), int(request.rules.limit(len(request.unread)).max()))
        else:
            report("rows", int(now.finished), len(rows.lengths))
        ready, until = rows, Until(np.int32(now.step + passes))
        (rows, progress), state = _run(model, state, request, loop, sizes, until)
        yield Snapshot(ready, now.step)
    cache, learnt = _left_by(sizes, state)
    yield Snapshot(rows, now.step, True, cache, plan.max_len, learnt)


def _left_by(sizes: Sizes, state: Any) -> tuple[PyTree, PyTree]:
    """Returns what outlives a run: the cache that is to be kept, and what the guessers learnt."""
    return state.kept if sizes.keep_cache else None, state.drafter.learnt if sizes.drafting.tokens else None


def read_ahead(model: AdaptedModel, level: Level) -> PyTree:
    """Reads prompts into the cache of a `Context`, which leaves out each row's last token."""
    if is_under_jit() or is_traced((model, level)):
        return program(large=True, place=in_place)(_read_ahead)(lax.stop_gradient(model), level)
    return _read_ahead(model, level)


def _read_ahead(model: AdaptedModel, level: Level) -> PyTree:
    return read_levels(model, [level], (), leaving_out_last(1))[1][0].cache


def _start(model: AdaptedModel, plan: Plan) -> tuple[Request, tuple[Generation, Progress], Any]:
    """Reads the prompts, and begins the loop. Returns the request, the results so far, and the state."""
    request, sizes, cache = plan.request, plan.sizes, None
    request = request.for_batch() if plan.reads_prompts else request
    if plan.reads_prompts and sizes.drafting.in_prefill:
        start, pasts = read_and_guess(
            model, request._replace(learnt=None), sizes, plan.levels, request.learnt
        )
    else:
        left_out = on_host(ends_at_once(request)) if sizes.keep_cache and plan.reads_prompts else 0
        start, pasts = read_levels(model, plan.levels, request.pasts, leaving_out_last(left_out))
    if plan.reads_prompts:
        pasts = tuple(past.repeated(sizes.copies) for past in pasts)
        is_ready = sizes.copies == 1 and not pasts[-1].is_shared
        cache = pasts[-1].cache if is_ready else cache_after(model, pasts, plan.rows, plan.max_len)
        pasts = tuple(past for past in pasts if past.is_shared)
    if (written := request.written) is not None:
        start, cache = read(model, written.tokens, written.lengths, cache, pasts, plan.chunk)
    request = request._replace(pasts=pasts)
    shown, state = _begin(model, request, plan.loop, sizes, start)
    state = state._replace(cache=cache) if plan.reads_prompts else state
    return request._replace(written=None, learnt=None), shown, state


@program()
def ends_at_once(request: Request) -> Int[Array, "prompts"]:
    """Returns 1 for each prompt whose rows finish before their first token, and 0 for the others.

    A kept cache leaves out each row's last token. For these rows, that is the last token of the prompt.
    """
    return (request.rules.finish(*request.rules.start(request.prompts, 1)) != RUNNING).astype(np.int32)


@program(place=_results_everywhere)
def _begin(model: AdaptedModel, request: Request, loop: Loop, sizes: Sizes, start: Any) -> tuple[Any, Any]:
    is_logits = isinstance(start, jax.Array)
    state = loop.begin(model, request, sizes, repeat_rows(start, sizes.copies) if is_logits else start)
    return (loop.results(request, sizes, state), loop.progress(sizes, state)), state


@program(large=True, place=_results_everywhere, donates=1)
def _run(
    model: AdaptedModel, state: Any, request: Request, loop: Loop, sizes: Sizes, until: Until
) -> tuple[Any, Any]:
    state = loop.run(model, request, sizes, state, until)
    return (loop.results(request, sizes, state), loop.progress(sizes, state)), state
