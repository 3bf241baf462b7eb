"""The compiled loop: mask, sample, transition and stop check, with nothing left to the host."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int, Key, PyTree

from jfsm._errors import Error
from jfsm.decode.generation import Finish, Generation
from jfsm.decode.options import sampler_is_valid
from jfsm.decode.prompts import Prompts
from jfsm.decode.protocol import Model
from jfsm.decode.sampling import Sampler, greedy, sample
from jfsm.decode.stops import StopTable
from jfsm.tokens import TokenFSM, Vocabulary

_RUNNING = 0


class Request(NamedTuple):
    """What a call asks for. All of it is traced, so that other values run the same program."""

    table: TokenFSM | None
    stops: StopTable | None
    sampler: Sampler
    key: Key[Array, "#batch"] | None
    max_tokens: Int[Array | np.integer, ""]


class _Rows(NamedTuple):
    """Where each row stands. It is frozen once the row has finished."""

    state: Int[Array, "batch"]
    stop_state: Int[Array, "batch"]
    length: Int[Array, "batch"]
    finish: Int[Array, "batch"]


class _Carry(NamedTuple):
    step: Int[Array, ""]
    cache: PyTree
    rows: _Rows
    tokens: Int[Array, "batch capacity"]
    logprobs: Float[Array, "batch capacity"]
    model_logprobs: Float[Array, "batch capacity"]


@functools.partial(jax.jit, static_argnames="capacity")
def decode_loop(params: Model, prompts: Prompts, request: Request, capacity: int) -> Generation:
    params, request = lax.stop_gradient((params, request))
    vocabulary = params.vocabulary
    batch_size, width = prompts.tokens.shape
    uniforms = _uniforms(request.key, batch_size, capacity)

    def emit(carry: _Carry, logits: Float[Array, "batch logits"], cache: PyTree) -> _Carry:
        rows, *emitted = _advance(carry.rows, logits, uniforms[:, carry.step], request, vocabulary)
        outputs = (carry.tokens, carry.logprobs, carry.model_logprobs)
        written = (
            lax.dynamic_update_index_in_dim(output, column, carry.step, axis=1)
            for output, column in zip(outputs, emitted, strict=True)
        )
        return _Carry(carry.step + 1, cache, rows, *written)

    def step(carry: _Carry) -> _Carry:
        return emit(carry, *params.step(carry.tokens[:, carry.step - 1], carry.cache))

    zeros = jnp.zeros((batch_size, capacity), jnp.float32)
    tokens = jnp.full((batch_size, capacity), _filler(vocabulary), jnp.int32)
    carry = _Carry(jnp.int32(0), None, _first_rows(prompts, request), tokens, zeros, zeros)
    # The first token comes from the prefill, so the model never runs after the last one.
    carry = emit(
        carry, *params.prefill(jnp.asarray(prompts.tokens), jnp.asarray(prompts.mask), width + capacity)
    )
    carry = lax.while_loop(lambda carry: (carry.rows.finish == _RUNNING).any(), step, carry)

    rows = carry.rows
    return Generation(
        tokens=carry.tokens,
        lengths=rows.length,
        finish_reason=rows.finish,
        matched=_matched(request.table, rows.state),
        logprobs=carry.logprobs,
        model_logprobs=carry.model_logprobs,
        _cut=jnp.maximum(~rows.stop_state, 0),
        _vocabulary=vocabulary,
    )


def _first_rows(prompts: Prompts, request: Request) -> _Rows:
    zeros = jnp.zeros(len(prompts.tokens), jnp.int32)
    state = zeros if request.table is None else request.table._initial(len(zeros))
    invalid = prompts.invalid | ~sampler_is_valid(request.sampler, request.key is not None)
    finish = _first_that_holds({Finish.ERROR: invalid, Finish.END: _exhausted(request.table, state)})
    return _Rows(state, zeros, zeros, finish)


def _advance(
    rows: _Rows,
    logits: Float[Array, "batch logits"],
    uniforms: Float[Array, "batch 2"],
    request: Request,
    vocabulary: Vocabulary,
) -> tuple[_Rows, Int[Array, "batch"], Float[Array, "batch"], Float[Array, "batch"]]:
    """Picks each row's next token. Gives the rows after it, the token, and its two log-probabilities."""
    table, stops = request.table, request.stops
    logits = _read_logits(logits, len(rows.state), vocabulary)

    masked = logits[:, : len(vocabulary)]
    if table is not None:
        is_eos = _is_eos(jnp.arange(len(vocabulary), dtype=jnp.int32), vocabulary)
        allowed = jnp.where(is_eos[None], _matched(table, rows.state)[:, None], table._text_mask(rows.state))
        masked = jnp.where(allowed, masked, -jnp.inf)

    sampler = request.sampler
    token, logprob = greedy(masked) if sampler.temperature is None else sample(masked, sampler, uniforms)
    model_logprob = logits[jnp.arange(len(token)), token] - jax.nn.logsumexp(logits, axis=1)
    running = rows.finish == _RUNNING
    emits = running & jnp.isfinite(logprob)
    ended = _is_eos(token, vocabulary)

    state, stop_state, length = rows.state, rows.stop_state, rows.length + emits.astype(jnp.int32)
    if table is not None:
        state = jnp.where(emits & ~ended, table._next(state, token), state)
    if stops is not None:
        stop_state = jnp.where(emits, stops.advance(stop_state, token), stop_state)

    finish = _first_that_holds(
        {
            Finish.ERROR: ~emits,
            Finish.STOP: stop_state < 0,
            Finish.END: ended | _exhausted(table, state),
            Finish.LENGTH: length >= request.max_tokens,
        }
    )
    return (
        _Rows(state, stop_state, length, jnp.where(running, finish, rows.finish)),
        jnp.where(emits, token, _filler(vocabulary)),
        jnp.where(emits, logprob, 0.0),
        jnp.where(emits, model_logprob, 0.0),
    )


def _read_logits(
    logits: Float[Array, "batch logits"], batch_size: int, vocabulary: Vocabulary
) -> Float[Array, "batch at_least_vocab"]:
    if logits.ndim != 2 or len(logits) != batch_size:
        raise Error(f"The model must give logits of shape [{batch_size}, V], not {list(logits.shape)}.")
    width = logits.shape[1]
    if any(vocabulary.tokens[width:]):
        raise Error(f"The model gives {width} logits, but its vocabulary has {len(vocabulary)} tokens.")
    # Some tokenizers end in special tokens that the model has no logits for.
    missing = max(len(vocabulary) - width, 0)
    return jnp.pad(logits.astype(jnp.float32), ((0, 0), (0, missing)), constant_values=-jnp.inf)


def _uniforms(key: Key[Array, "#batch"] | None, batch_size: int, steps: int) -> Float[Array, "batch steps 2"]:
    """Every random number of a call, drawn at once. Each depends only on its row's key and its step."""
    if key is None:
        return jnp.zeros((batch_size, steps, 2), jnp.float32)
    keys = key.reshape(batch_size) if key.size == batch_size else jax.random.split(key, batch_size)

    def draw(key: Key[Array, ""], step: Int[Array, ""]) -> Float[Array, "2"]:
        return jax.random.uniform(jax.random.fold_in(key, step), (2,), jnp.float32)

    return jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(keys, jnp.arange(steps))


def _first_that_holds(reasons: dict[Finish, Bool[Array, "batch"]]) -> Int[Array, "batch"]:
    finish = jnp.int32(_RUNNING)
    for reason, holds in reversed(reasons.items()):
        finish = jnp.where(holds, np.int32(reason), finish)
    return finish


def _matched(table: TokenFSM | None, state: Int[Array, "batch"]) -> Bool[Array, "batch"]:
    return jnp.ones(state.shape, bool) if table is None else table._distance_of(state) == 0


def _exhausted(table: TokenFSM | None, state: Int[Array, "batch"]) -> Bool[Array, "batch"]:
    return jnp.zeros(state.shape, bool) if table is None else table._is_final(state)


def _is_eos(tokens: Int[Array, "n"], vocabulary: Vocabulary) -> Bool[Array, "n"]:
    return functools.reduce(jnp.logical_or, (tokens == id_ for id_ in vocabulary.eos_ids), tokens < 0)


def _filler(vocabulary: Vocabulary) -> int:
    return vocabulary.eos_ids[0] if vocabulary.eos_ids else 0
