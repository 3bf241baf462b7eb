"""The step over known tokens: the pick is given, and its probability is what is asked."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm._meshes import on_mesh
from jfsm._trees import where_rows
from jfsm.decode.engine.reading import read_copies
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.sampling import likeliest_few, log_weights
from jfsm.decode.engine.step import Cursor, Rules, mask_logits
from jfsm.decode.model import Model, Prompts, optional_members, read_logits
from jfsm.decode.results.scores import Scores

ANY_END = -1  # stands for all the end-of-text ids together

# A chunk has enough rows for an efficient product with the head, but is a small share of all the logits.
_CHUNK_ROWS, _MIN_CHUNKS = 512, 16


class Completions(NamedTuple):
    """The rows of one prompt lie together."""

    tokens: Int[Array | np.ndarray, "batch width"]
    lengths: Int[Array | np.ndarray, "batch"]


class _Given(NamedTuple):
    token: Int[Array, "*places"]
    real: Bool[Array, "*places"]  # False past a row's end


class _Figures(NamedTuple):
    logprobs: Float[Array, "*places"]
    model_logprobs: Float[Array, "*places"]
    allowed_mass: Float[Array, "*places"]
    top_tokens: Int[Array, "*places top"] | None = None
    top_logprobs: Float[Array, "*places top"] | None = None


_Measure: TypeAlias = Callable[[Cursor, Array, _Given], _Figures]


@functools.partial(jax.jit, static_argnames=("stepwise", "top", "were_sampled"))
@on_mesh
def score_rows(
    params: Model,
    request: Request,
    completions: Completions,
    stepwise: bool,
    top: int = 0,
    were_sampled: bool = False,
) -> Scores:
    """With `stepwise`, the model reads each prompt once and then steps, instead of reading whole rows.

    Tokens that `were_sampled` passed the filters once, so they pass now, however the logits have moved.
    """
    request = lax.stop_gradient(request)
    rules, prompts = request.rules, request.prompts
    tokens, lengths = jnp.asarray(completions.tokens), jnp.asarray(completions.lengths)
    places = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
    real = places < lengths[:, None]
    in_range = (tokens >= ANY_END) & (tokens < len(rules.vocabulary))
    tokens = jnp.where(real & in_range, tokens, 0)
    inputs = jnp.where(places + 1 < lengths[:, None], tokens.clip(0), 0)[:, :-1]

    start, failed = rules.start(prompts, len(tokens) // len(prompts.tokens))
    run, measure = (
        _by_steps if stepwise else _by_chunks,
        functools.partial(_measure, request, top, were_sampled),
    )
    figures = run(params, rules, prompts, start, inputs, _Given(tokens, real), measure)

    def fill(where: Bool[Array, "batch width"], values: tuple[float, ...]) -> _Figures:
        def put(figure: Array | None, value: float) -> Array | None:
            return (
                figure
                if figure is None
                else jnp.where(jnp.expand_dims(where, range(2, figure.ndim)), value, figure)
            )

        return _Figures(*map(put, figures, values))  # type: ignore[arg-type]

    figures = fill(failed[:, None] | ~in_range, (-np.inf, -np.inf, 0, -1, -np.inf))
    return Scores(lengths=lengths, **fill(~real, (0, 0, 0, rules.filler, 0))._asdict())


def _by_chunks(
    params: Model,
    rules: Rules,
    prompts: Prompts,
    start: Cursor,
    inputs: Int[Array, "batch inputs"],
    given: _Given,
    measure: _Measure,
) -> _Figures:
    rows, width = given.token.shape
    prompt, mask = (jnp.repeat(array, rows // len(array), axis=0) for array in (prompts.tokens, prompts.mask))
    whole = jnp.hstack([prompt, inputs]), jnp.hstack([mask, jnp.ones(inputs.shape, bool)])
    # A model that can stop short of its head lets only one chunk of logits exist at a time.
    members = optional_members(params)
    read, head = members.forward_hidden, members.hidden_to_logits
    if read is None or head is None:
        read, head = members.forward, lambda logits: logits
    assert read is not None
    hidden = read(*whole)
    chunk = max(1, min(_CHUNK_ROWS // rows, width // _MIN_CHUNKS))
    firsts = np.minimum(np.arange(0, width, chunk), width - chunk)  # The last may overlap the one before.

    def walk(cursor: Cursor, column: _Given) -> tuple[Cursor, Cursor]:
        return _advance(rules, cursor, column), cursor

    @jax.checkpoint
    def measure_chunk(cursor: Cursor, span: Int[Array, "2"]) -> tuple[Cursor, _Figures]:
        """It stops where the next chunk begins."""
        token, real = (lax.dynamic_slice_in_dim(array, span[0], chunk, axis=1) for array in given)
        real &= jnp.arange(chunk)[None] < span[1] - span[0]
        cursor, cursors = lax.scan(walk, cursor, _Given(token.T, real.T))
        flat = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows * chunk, *x.shape[2:]), cursors)
        logits = head(lax.dynamic_slice_in_dim(hidden, prompt.shape[1] - 1 + span[0], chunk, axis=1))
        return cursor, measure(flat, logits.reshape(rows * chunk, -1), _Given(token.ravel(), real.ravel()))

    _, figures = lax.scan(measure_chunk, start, np.column_stack([firsts, [*firsts[1:], width]]))
    which = firsts.searchsorted(np.arange(width), "right") - 1
    place = np.arange(width) - firsts[which]
    return jax.tree.map(
        lambda x: x.reshape(-1, rows, chunk, *x.shape[2:])[which, :, place].swapaxes(0, 1), figures
    )


def _by_steps(
    params: Model,
    rules: Rules,
    prompts: Prompts,
    start: Cursor,
    inputs: Int[Array, "batch inputs"],
    given: _Given,
    measure: _Measure,
) -> _Figures:
    @jax.checkpoint
    def step(carry: tuple, columns: tuple[Int[Array, "batch"], _Given]) -> tuple[tuple, _Figures]:
        (cache, cursor), (token, column) = carry, columns
        logits, cache = params.step(token, cache)
        return (cache, _advance(rules, cursor, column)), measure(cursor, logits, column)

    sizes = Sizes(inputs.shape[1] + 1, len(inputs) // len(prompts.tokens))
    logits, cache = read_copies(params, prompts, None, sizes)
    first, later = _Given(*(x[:, 0] for x in given)), _Given(*(x[:, 1:].T for x in given))
    _, rest = lax.scan(step, (cache, _advance(rules, start, first)), (inputs.T, later))
    return jax.tree.map(
        lambda one, others: jnp.concatenate([one[None], others]).swapaxes(0, 1),
        measure(start, logits, first),
        rest,
    )


def _advance(rules: Rules, cursor: Cursor, given: _Given) -> Cursor:
    return rules.advance(cursor, jnp.where(given.token == ANY_END, rules.filler, given.token), given.real)


def _measure(
    request: Request,
    top: int,
    were_sampled: bool,
    cursor: Cursor,
    logits: Float[Array, "n logits"],
    given: _Given,
) -> _Figures:
    """The figures of `Scores` for one token in each row."""
    rules, sampler, token = request.rules, request.sampler, given.token
    logits = read_logits(logits, len(token), rules.vocabulary)
    # Past its end a row's logits may be anything, and a NaN there would reach the gradient.
    raw, _, masked, allowed = rules.candidates(cursor, where_rows(given.real, logits, jnp.zeros_like(logits)))
    known = raw[:, : len(rules.vocabulary)]
    peak = lax.stop_gradient(masked.max(axis=1))
    peak = jnp.where(peak == -jnp.inf, 0.0, peak)
    weights = masked
    if sampler.temperature is not None:
        weights = log_weights(masked, peak, sampler.for_rows(len(token)), token if were_sampled else None)
    ends = token == ANY_END

    def of_token(values: Float[Array, "n vocab"]) -> Float[Array, "n"]:
        endings = _log_sum(values[:, np.array(rules.vocabulary.eos_ids, int)])
        return jnp.where(ends, endings, values[jnp.arange(len(token)), token])

    total, raw_total = _log_sum(weights), _log_sum(raw)
    logprob, model_logprob = _log_ratio(of_token(weights), total), _log_ratio(of_token(known), raw_total)
    # A row that has ended, or has no way to say so, pays nothing for ending. It can take no more tokens.
    status = rules.status(cursor)
    closed = status.stopped | status.ended
    free = ends & (closed | (not rules.vocabulary.eos_ids))
    logprob = jnp.where(~ends & (closed | (cursor.length >= rules.max_tokens)), -jnp.inf, logprob)
    logprob = jnp.where(free, jnp.where(closed | status.matched, 0.0, -jnp.inf), logprob)
    mass = jnp.exp(_log_ratio(_log_sum(mask_logits(known, allowed)), raw_total))
    return _Figures(logprob, jnp.where(free, 0.0, model_logprob), mass, *likeliest_few(weights, total, top))


def _log_sum(values: Float[Array, "n k"]) -> Float[Array, "n"]:
    """`logsumexp`, with a gradient of 0 instead of NaN where all the values are -inf."""
    empty = (values == -jnp.inf).all(axis=1)
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(empty[:, None], 0.0, values), axis=1))


def _log_ratio(part: Float[Array, "n"], whole: Float[Array, "n"]) -> Float[Array, "n"]:
    return jnp.where(part == -jnp.inf, -jnp.inf, part - whole)
