"""The sampling loop, with nothing left to the host."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._meshes import on_mesh, replicated
from jfsm.decode.engine.randomness import draw_uniforms
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import Record, Rows, append, as_generation, first_rows
from jfsm.decode.engine.sampling import pick
from jfsm.decode.model import Model, prefill_copies
from jfsm.decode.results.generation import RUNNING, Generation


class Carry(NamedTuple):
    step: Int[Array, ""]  # passes of the model so far; no row's place depends on it
    cache: PyTree
    token: Int[Array, "batch"]  # the next that the model reads
    rows: Rows
    uniforms: Float[Array, "batch capacity 2"]


def _begin(params: Model, request: Request, sizes: Sizes) -> Carry:
    """The first token comes from the prefill, so the model never runs after the last one."""
    rows = first_rows(request, sizes)
    uniforms = draw_uniforms(request.key, len(request.prompts.tokens), sizes.samples, sizes.capacity)
    logits, cache = prefill_copies(params, request.prompts, sizes.capacity, sizes.samples or 1)
    return Carry(jnp.int32(1), cache, *_step(request, rows, uniforms, logits), uniforms)


def _run(params: Model, request: Request, carry: Carry, until: int | Int[Array, ""]) -> Carry:
    def goes_on(carry: Carry) -> Bool[Array, ""]:
        return (carry.rows.finish == RUNNING).any() & (carry.step < until)

    def body(carry: Carry) -> Carry:
        logits, cache = params.step(carry.token, carry.cache)
        token, rows = _step(request, carry.rows, carry.uniforms, logits)
        return Carry(carry.step + 1, cache, token, rows, carry.uniforms)

    return lax.while_loop(goes_on, body, carry)


def _step(
    request: Request,
    rows: Rows,
    uniforms: Float[Array, "batch capacity 2"],
    logits: Float[Array, "batch logits"],
) -> tuple[Int[Array, "batch"], Rows]:
    """Gives every running row its next token."""
    rules, cursor, each_row = request.rules, rows.cursor, jnp.arange(len(rows.finish))
    candidates = rules.candidates(cursor, logits)
    if candidates.allowed is not None:  # On a GPU, XLA would otherwise gather the mask in every reduction.
        kept = lax.platform_dependent(candidates.masked, cuda=lax.optimization_barrier, default=lambda x: x)
        candidates = candidates._replace(masked=kept)

    top = 0 if rows.history.top_tokens is None else rows.history.top_tokens.shape[-1]
    draw = pick(candidates.masked, request.sampler, uniforms[each_row, cursor.length], top)
    model_logprob = candidates.raw[each_row, draw.token] - jax.nn.logsumexp(candidates.raw, axis=1)
    record = Record(draw.token, draw.logprob, model_logprob, draw.top_tokens, draw.top_logprobs)

    running = rows.finish == RUNNING
    writes = running & jnp.isfinite(draw.logprob)
    rows = rows._replace(forced=rows.forced | (writes & rules.is_forced(cursor, candidates)))
    return jnp.where(writes, draw.token, rules.filler), append(rules, rows, record, writes, running & ~writes)


@functools.partial(jax.jit, static_argnames="sizes")
@on_mesh
def decode_loop(params: Model, request: Request, sizes: Sizes) -> Generation:
    params, request = lax.stop_gradient((params, request))
    carry = _run(params, request, _begin(params, request, sizes), until=sizes.capacity)
    return as_generation(request.rules, carry.rows)


def _share_results(chunk: tuple[Carry, Generation], mesh: AbstractMesh) -> tuple[Carry, Generation]:
    """The carry stays where it lies, for the next chunk."""
    carry, so_far = chunk
    return carry, replicated(so_far, mesh)


@functools.partial(jax.jit, static_argnames="sizes")
@functools.partial(on_mesh, place=_share_results)
def first_chunk(params: Model, request: Request, sizes: Sizes) -> tuple[Carry, Generation]:
    carry = _begin(params, request, sizes)
    return carry, as_generation(request.rules, carry.rows)


@functools.partial(jax.jit, donate_argnames="carry")
@functools.partial(on_mesh, place=_share_results)
def next_chunk(
    params: Model, request: Request, carry: Carry, steps: int | Int[Array, ""]
) -> tuple[Carry, Generation]:
    carry = _run(params, request, carry, until=carry.step + steps)
    return carry, as_generation(request.rules, carry.rows)
