"""The compiled programs that run the loop: whole, or a few passes at a time."""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh
from jaxtyping import Array, Int, PyTree

from jfsm._meshes import on_mesh, replicated
from jfsm.decode.engine import loop, refill
from jfsm.decode.engine.reading import read
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.stages import holds_a_pass
from jfsm.decode.model import Model, Past, Prompts
from jfsm.decode.results.generation import RUNNING, Generation

State: TypeAlias = loop.Carry | refill.Queue


def _schedule(sizes: Sizes) -> ModuleType:
    """Each has `begin`, `run`, `grow` and `results`."""
    return loop if sizes.slots is None else refill


def _share_results(pair: tuple[Generation, PyTree], mesh: AbstractMesh) -> tuple[Generation, PyTree]:
    """What comes with them holds a cache, and stays where it lies."""
    return replicated(pair[0], mesh), pair[1]


@functools.partial(jax.jit, static_argnames="sizes")
@functools.partial(on_mesh, place=_share_results)
def decode_loop(params: Model, request: Request, sizes: Sizes) -> tuple[Generation, PyTree]:
    """The rows, and with `keep_cache` their cache."""
    (params, request), schedule = lax.stop_gradient((params, request)), _schedule(sizes)
    state, never = schedule.begin(params, request, sizes), jnp.int32(np.iinfo(np.int32).max)
    state = schedule.run(params, request, sizes, state, until=never)
    while sizes.stages:
        sizes = sizes.next_stage()
        state = schedule.grow(params, request, sizes, state)
        state = schedule.run(params, request, sizes, state, until=never)
    return schedule.results(request, state), state.kept if sizes.keep_cache else None


# A refilled call begins without reading the weights, but only they say which devices it runs on.
@functools.partial(jax.jit, static_argnames="sizes", keep_unused=True)
@functools.partial(on_mesh, place=_share_results)
def first_chunk(params: Model, request: Request, sizes: Sizes) -> tuple[Generation, State]:
    state = _schedule(sizes).begin(params, request, sizes)
    return _schedule(sizes).results(request, state), state


@functools.partial(jax.jit, static_argnames="sizes", donate_argnames="state")
@functools.partial(on_mesh, place=_share_results)
def next_chunk(
    params: Model, request: Request, sizes: Sizes, state: State, steps: int | Int[Array, ""]
) -> tuple[Generation, State]:
    state = _schedule(sizes).run(params, request, sizes, state, until=state.step + steps)
    return _schedule(sizes).results(request, state), state


@functools.partial(jax.jit, static_argnames="sizes")
@functools.partial(on_mesh, place=lambda state, _: state)
def _grow(params: Model, request: Request, sizes: Sizes, state: State) -> State:
    return _schedule(sizes).grow(params, request, sizes, state)


def in_chunks(
    params: Model, request: Request, sizes: Sizes, steps: int
) -> Iterator[tuple[Generation, PyTree]]:
    """The rows so far, after each chunk. The last comes with the cache, if that is kept.

    The next chunk is always under way, so the device does not wait.
    """
    rows = None if request.real is None else request.real * (sizes.samples or 1)
    so_far, state = first_chunk(params, request, sizes)
    while (np.asarray(so_far.finish_reason)[:rows] == RUNNING).any():
        ready = so_far
        while sizes.stages and not holds_a_pass(sizes, request.prompts, int(np.asarray(ready.lengths).max())):
            sizes = sizes.next_stage()
            state = _grow(params, request, sizes, state)
        so_far, state = next_chunk(params, request, sizes, state, steps)
        yield ready, None
    if sizes.keep_cache and sizes.stages:
        state = _grow(params, request, sizes._replace(stages=()), state)
    yield so_far, state.kept if sizes.keep_cache else None


@functools.partial(jax.jit, static_argnames=("max_len", "chunks", "spare_last"))
@functools.partial(on_mesh, place=lambda cache, _: cache)
def read_ahead(
    params: Model,
    prompts: Prompts,
    past: Past | None,
    max_len: int,
    chunks: tuple[int, ...],
    spare_last: bool,
) -> PyTree:
    """The cache of these prompts, for other programs to go on from."""
    spared = jnp.full(len(prompts.tokens), spare_last)
    return read(lax.stop_gradient(params), prompts, lax.stop_gradient(past), max_len, chunks, spared)[1]
