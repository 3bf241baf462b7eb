"""The step over known tokens: the pick is given, and its probability is what is asked."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._programs import program
from jfsm._trees import for_rows, where_rows
from jfsm.decode.engine.reading import Level, cache_after, prefixes_of, read_levels
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.sampling import likeliest_few, log_weights
from jfsm.decode.engine.step import Cursor, Rules, mask_logits
from jfsm.decode.model import AdaptedModel, read_logits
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


# Gives the logits for a chunk of the completions' places, from its first place and a state of its own.
_Logits: TypeAlias = Callable[[PyTree, Int[Array, ""]], tuple[Array, PyTree]]


@program(large=True)
def score_rows(
    model: AdaptedModel,
    request: Request,
    completions: Completions,
    levels: tuple[Level, ...],
    *,
    stepwise: bool,
    top: int = 0,
    were_sampled: bool = False,
) -> Scores:
    """`levels` hold all of the prompts but their last tokens, if those are to be read apart from the rest.

    Tokens that `were_sampled` passed the filters once, so they pass now, however the logits have moved.
    """
    request = lax.stop_gradient(request).for_batch()
    rules, (tokens, lengths) = request.rules, map(jnp.asarray, completions)
    rows, width = tokens.shape
    places = jnp.arange(width, dtype=jnp.int32)[None]
    real = places < lengths[:, None]
    in_range = (tokens >= ANY_END) & (tokens < len(rules.vocabulary))
    given = _Given(jnp.where(real & in_range, tokens, 0), real)
    inputs = jnp.where(places + 1 < lengths[:, None], given.token.clip(0), 0)
    chunk = 1 if stepwise else max(1, min(_CHUNK_ROWS // rows, width // _MIN_CHUNKS))
    if stepwise:
        logits_at, state = _stepping(model, request, inputs)
    else:
        logits_at, state = _at_once(model, request, inputs, lengths, levels, chunk)
    firsts = np.minimum(np.arange(0, width, chunk), width - chunk)  # The last may overlap the one before.

    @jax.checkpoint
    def measure_chunk(carry: tuple[Cursor, PyTree], span: Int[Array, "2"]) -> tuple[tuple, _Figures]:
        """It stops where the next chunk begins."""
        token, real = (lax.dynamic_slice_in_dim(array, span[0], chunk, axis=1) for array in given)
        real &= jnp.arange(chunk)[None] < span[1] - span[0]
        cursor, cursors = lax.scan(
            lambda at, x: (_advance(rules, at, x), at), carry[0], _Given(token.T, real.T)
        )
        flat = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(rows * chunk, *x.shape[2:]), cursors)
        logits, state = logits_at(carry[1], span[0])
        own = _Given(token.ravel(), real.ravel())
        return (cursor, state), _measure(
            request, top, were_sampled, flat, logits.reshape(rows * chunk, -1), own
        )

    start, failed = rules.start(request.prompts, rows // len(request.unread))
    _, chunks = lax.scan(measure_chunk, (start, state), np.column_stack([firsts, [*firsts[1:], width]]))
    which = firsts.searchsorted(np.arange(width), "right") - 1

    def by_row(figure: Array | None, impossible: float, past_end: float) -> Array | None:
        if figure is None:
            return None
        figure = figure.reshape(-1, rows, chunk, *figure.shape[2:])[
            which, :, np.arange(width) - firsts[which]
        ]
        is_bad, is_real = (
            jnp.expand_dims(x, range(2, figure.ndim)) for x in (failed[:, None] | ~in_range, real)
        )
        return jnp.where(is_real, jnp.where(is_bad, impossible, figure.swapaxes(0, 1)), past_end)

    figures: Any = map(by_row, chunks, (-np.inf, -np.inf, 0, -1, -np.inf), (0, 0, 0, rules.filler, 0))
    return Scores(lengths=lengths, **dict(zip(_Figures._fields, figures, strict=True)))


def _at_once(
    model: AdaptedModel,
    request: Request,
    inputs: Int[Array, "batch width"],
    lengths: Int[Array, "batch"],
    levels: tuple[Level, ...],
    chunk: int,
) -> tuple[_Logits, None]:
    """One pass over all the places. Only the head runs a chunk at a time, if the model has it apart."""
    rows, width = inputs.shape
    prompt, mask, _ = for_rows(request.prompts, rows)
    head: Callable[[Array], Array]
    if levels:
        pasts = [past.repeated(rows // len(request.unread)) for past in read_levels(model, levels, ())[1]]
        tokens, cache = jnp.hstack([prompt[:, -1:], inputs[:, :-1]]), cache_after(model, pasts, rows, width)
        hidden, head = model.extend(tokens, cache, prefixes_of(pasts))[0], model.logits
    else:
        assert model.forward is not None
        forward, head = model.forward
        whole = jnp.hstack([prompt, inputs[:, :-1]]), jnp.hstack([mask, jnp.ones((rows, width - 1), bool)])
        hidden = _within_context(forward, *whole, width - lengths.clip(1), model.kind.context_length)
    offset = hidden.shape[1] - width
    return lambda _, first: (
        head(lax.dynamic_slice_in_dim(hidden, offset + first, chunk, axis=1)),
        None,
    ), None


def _within_context(
    forward: Callable[[Array, Array], Array],
    tokens: Int[Array, "batch width"],
    mask: Bool[Array, "batch width"],
    spare: Int[Array, "batch"],
    context: int | None,
) -> Array:
    """If the batch is too wide for the model, each row moves right over the `spare` places at its end."""
    if context is None or (width := tokens.shape[1]) <= context:
        return forward(tokens, mask)
    rows, first = jnp.arange(len(tokens))[:, None], (width - context - spare)[:, None]
    places = first + jnp.arange(context)[None]
    hidden = forward(tokens[rows, places.clip(0)], mask[rows, places.clip(0)] & (places >= 0))
    return hidden[rows, (jnp.arange(width)[None] - first).clip(0, context - 1)]


def _stepping(
    model: AdaptedModel, request: Request, inputs: Int[Array, "batch width"]
) -> tuple[_Logits, PyTree]:
    """Reads each prompt once, and then one place at a time."""
    (tokens, mask, _), (rows, width) = request.prompts, inputs.shape
    logits, cache = model.params.prefill(tokens, mask, tokens.shape[1] + width)
    prompt = jnp.arange(len(tokens)).repeat(rows // len(tokens))
    state = (logits, cache) if rows == len(tokens) else (logits[prompt], model.take(cache, prompt))
    return lambda state, place: (state[0], model.step(inputs[:, place], state[1], ())), state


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
        weights = log_weights(masked, peak, for_rows(sampler, len(token)), token if were_sampled else None)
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
    logprob = jnp.where(~ends & (closed | (cursor.length >= rules.limit(len(token)))), -jnp.inf, logprob)
    logprob = jnp.where(free, jnp.where(closed | status.matched, 0.0, -jnp.inf), logprob)
    mass = jnp.exp(_log_ratio(_log_sum(mask_logits(known, allowed)), raw_total))
    return _Figures(logprob, jnp.where(free, 0.0, model_logprob), mass, *likeliest_few(weights, total, top))


def _log_sum(values: Float[Array, "n k"]) -> Float[Array, "n"]:
    """`logsumexp`, with a gradient of 0 instead of NaN where all the values are -inf."""
    empty = (values == -jnp.inf).all(axis=1)
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(empty[:, None], 0.0, values), axis=1))


def _log_ratio(part: Float[Array, "n"], whole: Float[Array, "n"]) -> Float[Array, "n"]:
    return jnp.where(part == -jnp.inf, -jnp.inf, part - whole)
