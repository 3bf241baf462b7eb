"""The compiled loop: mask, sample, transition and stop check, with nothing left to the host."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh
from jaxtyping import Bool, Float, Int, Key, PyTree

from jfsm._meshes import on_mesh, replicated
from jfsm.decode.generation import Generation
from jfsm.decode.options import sampler_is_valid
from jfsm.decode.prompts import Prompts
from jfsm.decode.protocol import Model, prefill_copies, read_logits
from jfsm.decode.randomness import draw_uniforms
from jfsm.decode.rules import RUNNING, Position, Rules
from jfsm.decode.sampling import Sampler, greedy, sample


class Request(NamedTuple):
    """What a call asks for. All of it is traced, so that other values run the same program."""

    prompts: Prompts
    rules: Rules
    sampler: Sampler
    key: Key[Array, "#prompts"] | None


class Sizes(NamedTuple):
    capacity: int  # the room for new tokens
    samples: int | None


class Rows(NamedTuple):
    """What has been written so far. A row is frozen once it has finished."""

    position: Position
    finish: Int[Array, "batch"]
    forced: Bool[Array, "batch"]
    tokens: Int[Array, "batch capacity"]
    logprobs: Float[Array, "batch capacity"]
    model_logprobs: Float[Array, "batch capacity"]


class Carry(NamedTuple):
    step: Int[Array, ""]
    cache: PyTree
    rows: Rows
    uniforms: Float[Array, "batch capacity 2"]


@functools.partial(jax.jit, static_argnames="sizes")
@on_mesh
def decode_loop(params: Model, request: Request, sizes: Sizes) -> Generation:
    params, request = lax.stop_gradient((params, request))
    carry = _run(params, request, _begin(params, request, sizes), until=sizes.capacity)
    return as_generation(carry.rows, request.rules)


def _share_results(chunk: tuple[Carry, Generation], mesh: AbstractMesh) -> tuple[Carry, Generation]:
    """The carry stays where it lies, for the next chunk."""
    carry, so_far = chunk
    return carry, replicated(so_far, mesh)


@functools.partial(jax.jit, static_argnames="sizes")
@functools.partial(on_mesh, place=_share_results)
def first_chunk(params: Model, request: Request, sizes: Sizes) -> tuple[Carry, Generation]:
    carry = _begin(params, request, sizes)
    return carry, as_generation(carry.rows, request.rules)


@functools.partial(jax.jit, donate_argnames="carry")
@functools.partial(on_mesh, place=_share_results)
def next_chunk(params: Model, request: Request, carry: Carry, steps: int) -> tuple[Carry, Generation]:
    carry = _run(params, request, carry, until=carry.step + steps)
    return carry, as_generation(carry.rows, request.rules)


def first_rows(prompts: Prompts, rules: Rules, copies: int, capacity: int, valid: Bool[Array, ""]) -> Rows:
    position = rules.begin(len(prompts.tokens), copies)
    failed = jnp.repeat(prompts.invalid, copies) | rules.is_invalid(position) | ~valid
    zeros = jnp.zeros((len(failed), capacity), jnp.float32)
    tokens = jnp.full(zeros.shape, rules.filler, jnp.int32)
    return Rows(position, rules.finish(position, failed), jnp.zeros_like(failed), tokens, zeros, zeros)


def as_generation(rows: Rows, rules: Rules) -> Generation:
    position = rows.position
    return Generation(
        tokens=rows.tokens,
        lengths=position.length,
        finish_reason=rows.finish,
        matched=rules.matched(position),
        forced=rows.forced,
        item=rules.item(position),
        logprobs=rows.logprobs,
        model_logprobs=rows.model_logprobs,
        _cut=position.cut,
        _thought=position.thought,
        _marker_size=jnp.where(
            rules.is_thinking(position), 0, jnp.int32(0 if rules.marker is None else rules.marker.size)
        ),
        _vocabulary=rules.vocabulary,
    )


def _begin(params: Model, request: Request, sizes: Sizes) -> Carry:
    """The first token comes from the prefill, so the model never runs after the last one."""
    prompts, copies = request.prompts, sizes.samples or 1
    valid = sampler_is_valid(request.sampler, request.key is not None)
    rows = first_rows(prompts, request.rules, copies, sizes.capacity, valid)
    uniforms = draw_uniforms(request.key, len(prompts.tokens), sizes.samples, sizes.capacity)
    logits, cache = prefill_copies(params, prompts, sizes.capacity, copies)
    return _write(request, Carry(jnp.int32(0), cache, rows, uniforms), logits)


def _run(params: Model, request: Request, carry: Carry, until: int | Int[Array, ""]) -> Carry:
    def goes_on(carry: Carry) -> Bool[Array, ""]:
        return (carry.rows.finish == RUNNING).any() & (carry.step < until)

    def step(carry: Carry) -> Carry:
        logits, cache = params.step(carry.rows.tokens[:, carry.step - 1], carry.cache)
        return _write(request, carry._replace(cache=cache), logits)

    return lax.while_loop(goes_on, step, carry)


def _write(request: Request, carry: Carry, logits: Float[Array, "batch logits"]) -> Carry:
    """Picks the next token of every row that is still running."""
    rules, sampler, rows = request.rules, request.sampler, carry.rows
    running, each_row = rows.finish == RUNNING, jnp.arange(len(rows.finish))
    logits = read_logits(logits, len(each_row), rules.vocabulary)
    known = logits[:, : len(rules.vocabulary)]
    masked = jnp.where(rules.allowed(rows.position), known, -jnp.inf)
    if rules.table is not None:  # On a GPU, XLA would otherwise gather the mask again in every reduction.
        masked = lax.platform_dependent(masked, cuda=lax.optimization_barrier, default=lambda same: same)
    uniforms = carry.uniforms[:, carry.step]
    token, logprob = greedy(masked) if sampler.temperature is None else sample(masked, sampler, uniforms)
    writes = running & jnp.isfinite(logprob)

    forced = rows.forced
    if rules.close_in_budget:
        forced |= writes & rules.overrules(rows.position, known, masked)

    def record(history: Array, values: Array, blank: float) -> Array:
        return lax.dynamic_update_index_in_dim(history, jnp.where(writes, values, blank), carry.step, axis=1)

    position = rules.after(rows.position, token, writes)
    model_logprob = logits[each_row, token] - jax.nn.logsumexp(logits, axis=1)
    rows = Rows(
        position=position,
        finish=jnp.where(running, rules.finish(position, failed=~writes), rows.finish),
        forced=forced,
        tokens=record(rows.tokens, token, rules.filler),
        logprobs=record(rows.logprobs, logprob, 0.0),
        model_logprobs=record(rows.model_logprobs, model_logprob, 0.0),
    )
    return carry._replace(step=carry.step + 1, rows=rows)
