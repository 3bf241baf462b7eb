"""Computes the log-probabilities of given tokens, under the processors and masks that sampling applies.

The logits of all the positions at once would be too large, so the work goes a chunk of positions at a time.
"""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import for_rows, where_rows
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.sampling import likeliest_few, log_weights
from jfsm.decode.engine.step import Candidates, Cursor, Rules
from jfsm.decode.model import read_logits
from jfsm.decode.results.generation import RUNNING
from jfsm.decode.results.scores import Scores

ANY_END = -1  # stands for all the end-of-text ids together

# A chunk has enough rows for an efficient product with the head, but is a small share of all the logits.
_CHUNK_ROWS, _MIN_CHUNKS = 512, 16


@jax.tree_util.register_static
class GivenAs(enum.Enum):
    """What the caller gave as completions."""

    STRINGS = enum.auto()
    # These tokens passed top-k, top-p and min-p when they were sampled. So the filters keep them now, even if
    # the logits have changed.
    GENERATION = enum.auto()
    # The filters keep these too. A last end-of-text id, after a row had finished, counts as padding.
    IDS = enum.auto()


class Completions(NamedTuple):
    """The rows of tokens to score, padded on the right. The rows of one prompt are adjacent."""

    tokens: Int[Array | np.ndarray, "batch width"]
    lengths: Int[Array | np.ndarray, "batch"]
    given_as: GivenAs = GivenAs.STRINGS


class _Given(NamedTuple):
    token: Int[Array, "*places"]
    real: Bool[Array, "*places"]  # False past a row's end


class _TokenScores(NamedTuple):
    logprobs: Float[Array, "*places"]
    model_logprobs: Float[Array, "*places"]
    allowed_mass: Float[Array, "*places"]
    entropy: Float[Array, "*places"]
    top_tokens: Int[Array, "*places top"] | None
    top_logprobs: Float[Array, "*places top"] | None


# A function from its own state and the first position of a chunk to that chunk's logits and its next state.
Logits: TypeAlias = Callable[[PyTree, Int[Array, ""]], tuple[Array, PyTree]]


def measure_hidden(
    request: Request,
    completions: Completions,
    hidden: Float[Array, "batch _time features"],
    head: Callable[[Array], Array],
    top: int = 0,
) -> Scores:
    """Scores completions from hidden states, and applies the output head a chunk at a time.

    If the completions are `width` tokens wide, the last `width` positions of `hidden` predict them.
    """
    (rows, width), offset = completions.tokens.shape, hidden.shape[1] - completions.tokens.shape[1]
    # Up to half as many rows as features, a chunk's logits are small beside the head that it has to read.
    chunk_rows = min(_CHUNK_ROWS, max(rows * width // _MIN_CHUNKS, hidden.shape[2] // 2))
    chunk = math.ceil(width / math.ceil(width / max(chunk_rows // rows, 1)))

    def logits_at(_: None, first: Int[Array, ""]) -> tuple[Array, None]:
        return head(lax.dynamic_slice_in_dim(hidden, offset + first, chunk, axis=1)), None

    return measure(request, completions, logits_at, None, chunk, top)


def measure(
    request: Request, completions: Completions, logits_at: Logits, state: PyTree, chunk: int, top: int = 0
) -> Scores:
    request = lax.stop_gradient(request).for_batch()
    rules, (rows, width) = request.rules, completions.tokens.shape
    given, in_range = _given(rules, completions)
    start, failed = rules.start(request.prompts, rows // len(request.unread))
    firsts = np.minimum(np.arange(0, width, chunk), width - chunk)  # The last may overlap the one before.

    def measure_chunk(carry: tuple[Cursor, PyTree], span: Int[Array, "2"]) -> tuple[tuple, tuple]:
        """Scores one chunk. The cursor advances only to the start of the next, which may overlap it."""
        token, real = (lax.dynamic_slice_in_dim(array, span[0], chunk, axis=1) for array in given)
        cursor, cursors = _walk(
            rules, carry[0], _Given(token, real & (jnp.arange(chunk)[None] < span[1] - span[0]))
        )
        flat, own = jax.tree.map(lambda x: x.reshape(rows * chunk, *x.shape[2:]), (cursors, (token, real)))
        logits, state = logits_at(carry[1], span[0])
        figures = _token_scores(
            request, top, completions.given_as, flat, logits.reshape(rows * chunk, -1), *own
        )
        return (cursor, state), (figures, rules.finish(flat, jnp.zeros(rows * chunk, bool)) != RUNNING)

    def skip_chunk(carry: tuple[Cursor, PyTree], span: Int[Array, "2"]) -> tuple[tuple, tuple]:
        return carry, jax.tree.map(jnp.zeros_like, jax.eval_shape(measure_chunk, carry, span)[1])

    @jax.checkpoint
    def unless_all_ended(carry: tuple[Cursor, PyTree], span: Int[Array, "2"]) -> tuple[tuple, tuple]:
        return lax.cond(span[0] < jnp.max(completions.lengths), measure_chunk, skip_chunk, carry, span)

    _, chunks = lax.scan(unless_all_ended, (start, state), np.column_stack([firsts, [*firsts[1:], width]]))
    which = firsts.searchsorted(np.arange(width), "right") - 1
    places = which, slice(None), np.arange(width) - firsts[which]
    figures, had_finished = jax.tree.map(
        lambda x: x.reshape(-1, rows, chunk, *x.shape[2:])[places].swapaxes(0, 1), chunks
    )
    real = given.real
    if completions.given_as is GivenAs.IDS:
        is_last = jnp.arange(1, width + 1)[None] == completions.lengths[:, None]
        real &= ~(is_last & had_finished & in_range & rules.is_eos()[given.token] & ~failed[:, None])

    def settled(figure: Array | None, impossible: float, past_end: float) -> Array | None:
        if figure is None:
            return None
        is_bad, is_real = (
            jnp.expand_dims(x, range(2, figure.ndim)) for x in (failed[:, None] | ~in_range, real)
        )
        return jnp.where(is_real, jnp.where(is_bad, impossible, figure), past_end)

    fields: Any = map(settled, figures, (-np.inf, -np.inf, 0, 0, -1, -np.inf), (0, 0, 0, 0, rules.filler, 0))
    lengths = real.sum(axis=1, dtype=jnp.int32)
    return Scores(lengths=lengths, **dict(zip(_TokenScores._fields, fields, strict=True)))


def cursors_along(request: Request, completions: Completions) -> Cursor:
    """Returns each row's cursor before each of its tokens. The leaves begin with `[batch, width]`."""
    rules = request.for_batch().rules
    start, _ = rules.start(request.prompts, len(completions.tokens) // len(request.unread))
    return _walk(rules, start, _given(rules, completions)[0])[1]


def sampled_log_weights(
    request: Request, cursor: Cursor, logits: Float[Array, "n logits"], token: Int[Array, "n"]
) -> Float[Array, "n vocab"]:
    """Returns the log-probabilities that `generate` samples from, up to a constant for each row.

    Top-k, top-p and min-p always keep the row's `token`.
    """
    return _log_weights(request, request.for_batch().rules.candidates(cursor, logits), token)


def _given(rules: Rules, completions: Completions) -> tuple[_Given, Bool[Array, "batch width"]]:
    """Returns the tokens with 0 in place of padding and bad ids, and which of the ids were in range."""
    tokens = jnp.asarray(completions.tokens)
    real = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None] < completions.lengths[:, None]
    in_range = (tokens >= ANY_END) & (tokens < len(rules.vocabulary))
    return _Given(jnp.where(real & in_range, tokens, 0), real), in_range


def _walk(rules: Rules, start: Cursor, given: _Given) -> tuple[Cursor, Cursor]:
    """Advances the cursor by the given tokens. Returns the last cursor, and the one before each token."""

    def advance(cursor: Cursor, own: _Given) -> tuple[Cursor, Cursor]:
        token = jnp.where(own.token == ANY_END, rules.filler, own.token)
        return rules.advance(cursor, token, own.real), cursor

    end, cursors = lax.scan(advance, start, _Given(given.token.T, given.real.T))
    return end, jax.tree.map(lambda x: x.swapaxes(0, 1), cursors)


def _log_weights(
    request: Request, candidates: Candidates, spared: Int[Array, "n"] | None
) -> Float[Array, "n vocab"]:
    masked = candidates.masked
    if request.sampler.temperature is None:
        return masked
    peak = lax.stop_gradient(masked.max(axis=1))
    peak = jnp.where(peak == -jnp.inf, 0.0, peak)
    return log_weights(masked, peak, for_rows(request.sampler, len(masked)), spared)


def _token_scores(
    request: Request,
    top: int,
    given_as: GivenAs,
    cursor: Cursor,
    logits: Float[Array, "n logits"],
    token: Int[Array, "n"],
    real: Bool[Array, "n"],
) -> _TokenScores:
    """Computes the fields of `Scores` for one token in each row."""
    rules = request.rules
    logits = read_logits(logits, len(token), rules.vocabulary)
    # Past its end a row's logits may be anything, and a NaN there would reach the gradient.
    candidates = rules.candidates(cursor, where_rows(real, logits, jnp.zeros_like(logits)))
    raw, known = candidates.raw, candidates.raw[:, : len(rules.vocabulary)]
    weights = _log_weights(request, candidates, None if given_as is GivenAs.STRINGS else token)
    ends = token == ANY_END

    def of_token(values: Float[Array, "n vocab"]) -> Float[Array, "n"]:
        endings = _softmax(values[:, np.array(rules.vocabulary.eos_ids, int)]).log_total
        return jnp.where(ends, endings, values[jnp.arange(len(token)), token])

    sampled, unmasked = _softmax(weights), _softmax(raw)
    logprob = _log_ratio(of_token(weights), sampled.log_total)
    model_logprob = _log_ratio(of_token(known), unmasked.log_total)
    # Ending costs nothing if the row has already ended, or if the vocabulary has no end-of-text id. Any other
    # token is impossible after the row's end.
    status = rules.status(cursor)
    closed = status.stopped | status.ended
    free = ends & (closed | (not rules.vocabulary.eos_ids))
    logprob = jnp.where(~ends & (closed | (cursor.length >= rules.limit(len(token)))), -jnp.inf, logprob)
    logprob = jnp.where(free, jnp.where(closed | status.matched, 0.0, -jnp.inf), logprob)
    mass = unmasked.mass_of(len(rules.vocabulary), candidates.allowed)
    entropy = jnp.where(closed, 0.0, sampled.entropy())
    likeliest = likeliest_few(weights, sampled.log_total, top)
    return _TokenScores(logprob, jnp.where(free, 0.0, model_logprob), mass, entropy, *likeliest)


class _Softmax(NamedTuple):
    """The terms of a softmax. All its figures share them, since exponentials are the costliest work here."""

    shifted: Float[Array, "n k"]  # the logits less their maximum
    terms: Float[Array, "n k"]  # their exponentials
    total: Float[Array, "n"]  # the sum of the terms, or 1 where every logit is -inf
    log_total: Float[Array, "n"]  # the log-sum-exp of the logits

    def entropy(self) -> Float[Array, "n"]:
        possible = self.shifted != -jnp.inf
        # The inner `where` keeps 0 times -inf out of the gradient. Without the outer one, XLA hands the
        # product to the CPU's library for reductions, which takes five times as long.
        products = jnp.where(possible, self.terms * jnp.where(possible, self.shifted, 0.0), 0.0)
        return jnp.log(self.total) - products.sum(axis=1) / self.total

    def mass_of(self, size: int, allowed: Bool[Array, "n vocab"] | None) -> Float[Array, "n"]:
        """The probability of the first `size` tokens, or of those among them that are allowed."""
        return (
            jnp.where(True if allowed is None else allowed, self.terms[:, :size], 0.0).sum(axis=1)
            / self.total
        )


def _softmax(logits: Float[Array, "n k"]) -> _Softmax:
    """Where all the logits are -inf, each figure has a gradient of 0 instead of NaN."""
    peak = lax.stop_gradient(logits.max(axis=1, initial=-jnp.inf))
    shifted = logits - jnp.where(jnp.isfinite(peak), peak, 0.0)[:, None]
    terms = jnp.exp(shifted)
    total = jnp.where(peak == -jnp.inf, 1.0, terms.sum(axis=1))
    return _Softmax(shifted, terms, total, peak + jnp.log(total))


def _log_ratio(part: Float[Array, "n"], whole: Float[Array, "n"]) -> Float[Array, "n"]:
    return jnp.where(part == -jnp.inf, -jnp.inf, part - whole)
