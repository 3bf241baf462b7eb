"""`score`: the log-probabilities that the loop would have given to known completions."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int, PyTree

from jfsm._meshes import gathered, on_mesh
from jfsm.decode.call import result_shape, unpad
from jfsm.decode.completions import ANY_END, Completions, read_completions
from jfsm.decode.generation import Generation
from jfsm.decode.options import fit_shapes, read_count, read_sampler, sampler_is_valid
from jfsm.decode.prompts import Prompts, read_prompts
from jfsm.decode.protocol import Model, prefill_copies, read_logits, require_model
from jfsm.decode.rules import Position, Rules, read_rules
from jfsm.decode.sampling import Sampler, log_weights

_DEFAULT_MAX_TOKENS = 256
_MIN_WIDTH = 8
# A chunk has enough rows for an efficient product with the head, but is a small share of all the logits.
_CHUNK_ROWS, _MIN_CHUNKS = 512, 16

_Figures = tuple[Float[Array, "..."], Float[Array, "..."], Float[Array, "..."]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Scores:
    """Figures for each token of some completions, as a pytree. All are 0 past a row's length.

    Attributes:
        logprobs: Under the distribution that `generate` samples. -inf for a token that it cannot give.
        model_logprobs: Under the raw model.
        allowed_mass: The probability that the raw model put on the allowed tokens.
        lengths: The tokens in each row. For a string, the last one is its ending.
    """

    logprobs: Float[Array, "*batch width"]
    model_logprobs: Float[Array, "*batch width"]
    allowed_mass: Float[Array, "*batch width"]
    lengths: Int[Array, "*batch"]


def score(
    params: Model,
    fsm: Any,
    prompt: Any,
    generation: Generation | str | Sequence[str] | Sequence[Sequence[str]],
    *,
    max_tokens: int | None = None,
    stop_at: str | Sequence[str] | None = None,
    include_stop: bool = True,
    prompt_mask: Any = None,
    temperature: ArrayLike | None = None,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    close_in_budget: bool = False,
    think_until: str | int | None = None,
    think_tokens: ArrayLike | None = None,
) -> Scores:
    """Scores completions in one forward pass, under the masks of `generate`. Differentiable in `params`.

    The other arguments are those of `generate`. The temperature is 1 by default.

    Args:
        generation: A `Generation`, or strings: one for each prompt, or a list for each. A string takes the
            tokenizer's own tokenisation, and one more position, which pays for ending.
        max_tokens: By default the width of a `Generation`. For strings it is 256, or the longest's length.
    """
    require_model(params)
    sampler = read_sampler(True, temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    prompts, single = read_prompts(prompt, prompt_mask, params)
    batch_size = len(prompts.tokens)
    generation = jax.tree.map(gathered, generation)
    completions, copies = read_completions(generation, batch_size, single, params.vocabulary)
    width = completions.tokens.shape[1]
    if max_tokens is None:
        max_tokens = width if isinstance(generation, Generation) else max(width, _DEFAULT_MAX_TOKENS)
    rules = read_rules(
        fsm,
        batch_size,
        params.vocabulary,
        max_tokens=read_count("max_tokens", max_tokens),
        stop_at=stop_at,
        include_stop=include_stop,
        close_in_budget=close_in_budget,
        think_until=think_until,
        think_tokens=think_tokens,
    )
    prompts, completions = fit_completions(params, prompts, completions)
    scores = score_rows(params, prompts, completions, rules, sampler, stepwise=not hasattr(params, "forward"))
    return unpad(scores, result_shape(batch_size, single, copies), width)


def fit_completions(params: Model, prompts: Prompts, completions: Completions) -> tuple[Prompts, Completions]:
    """Rounds the widths up, as `generate` does. That of a `Generation` seldom varies, so it stays."""
    tokens = completions.tokens
    prompts, width = fit_shapes(params, prompts, tokens.shape[1], _MIN_WIDTH)
    if isinstance(tokens, np.ndarray):
        tokens = np.pad(tokens, ((0, 0), (0, width - tokens.shape[1])))
    return prompts, completions._replace(tokens=tokens)


@functools.partial(jax.jit, static_argnames="stepwise")
@on_mesh
def score_rows(
    params: Model, prompts: Prompts, completions: Completions, rules: Rules, sampler: Sampler, stepwise: bool
) -> Scores:
    """With `stepwise`, the model reads each prompt once and then steps, instead of reading whole rows."""
    sampler = lax.stop_gradient(sampler)
    tokens, lengths = jnp.asarray(completions.tokens), jnp.asarray(completions.lengths)
    rows, width = tokens.shape
    copies = rows // len(prompts.tokens)
    steps = jnp.arange(width, dtype=jnp.int32)[None]
    real = steps < lengths[:, None]
    in_range = (tokens >= ANY_END) & (tokens < len(rules.vocabulary))
    tokens = jnp.where(real & in_range, tokens, 0)
    inputs = jnp.where(steps + 1 < lengths[:, None], tokens.clip(0), 0)[:, :-1]

    def walk(position: Position, token: Int[Array, "batch"]) -> tuple[Position, Position]:
        return rules.after(position, token, jnp.ones(rows, bool)), position

    start = rules.begin(len(prompts.tokens), copies)
    _, positions = lax.scan(walk, start, tokens.T)
    run = _by_steps if stepwise else _by_chunks
    measure = functools.partial(_measure, rules, sampler)
    figures = run(params, prompts, inputs, (jax.tree.map(jnp.transpose, positions), tokens, real), measure)

    failed = jnp.repeat(prompts.invalid, copies) | rules.is_invalid(start) | ~sampler_is_valid(sampler, True)
    failed = failed[:, None] | ~in_range
    logprobs, model_logprobs, mass = (
        jnp.where(real, jnp.where(failed, instead, figure), 0.0)
        for figure, instead in zip(figures, (-jnp.inf, -jnp.inf, 0.0), strict=True)
    )
    return Scores(logprobs, model_logprobs, mass, lengths)


def _by_chunks(
    params: Any,
    prompts: Prompts,
    inputs: Int[Array, "batch width-1"],
    given: PyTree,
    measure: Callable[..., _Figures],
) -> _Figures:
    rows, width = len(inputs), inputs.shape[1] + 1
    prompt, mask = (jnp.repeat(array, rows // len(array), axis=0) for array in (prompts.tokens, prompts.mask))
    whole = jnp.hstack([prompt, inputs]), jnp.hstack([mask, jnp.ones(inputs.shape, bool)])
    # jfsm's decoders can stop short of the head, so that only one chunk of logits ever exists.
    has_head = hasattr(params, "_features") and hasattr(params, "_head")
    features = (params._features if has_head else params.forward)(*whole)
    chunk = max(1, min(_CHUNK_ROWS // rows, width // _MIN_CHUNKS))
    firsts = np.minimum(np.arange(0, width, chunk), width - chunk)  # The last may overlap the one before.

    @jax.checkpoint
    def measure_chunk(first: Int[Array, ""]) -> _Figures:
        part = lax.dynamic_slice_in_dim(features, prompt.shape[1] - 1 + first, chunk, axis=1)
        logits = params._head(part) if has_head else part
        flat = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, chunk, axis=1).ravel(), given)
        return measure(logits.reshape(rows * chunk, -1), *flat)

    which = np.arange(width) // chunk
    place = np.arange(width) - firsts[which]
    figures = lax.map(measure_chunk, jnp.asarray(firsts))
    return jax.tree.map(lambda figure: figure.reshape(-1, rows, chunk)[which, :, place].T, figures)


def _by_steps(
    params: Model,
    prompts: Prompts,
    inputs: Int[Array, "batch width-1"],
    given: PyTree,
    measure: Callable[..., _Figures],
) -> _Figures:
    @jax.checkpoint
    def step(cache: PyTree, column: PyTree) -> tuple[PyTree, _Figures]:
        logits, cache = params.step(column[0], cache)
        return cache, measure(logits, *column[1])

    logits, cache = prefill_copies(params, prompts, inputs.shape[1] + 1, len(inputs) // len(prompts.tokens))
    first = measure(logits, *jax.tree.map(lambda x: x[:, 0], given))
    _, rest = lax.scan(step, cache, (inputs.T, jax.tree.map(lambda x: x[:, 1:].T, given)))
    return jax.tree.map(lambda one, others: jnp.vstack([one, others]).T, first, rest)


def _measure(
    rules: Rules,
    sampler: Sampler,
    logits: Float[Array, "n logits"],
    position: Position,
    token: Int[Array, "n"],
    real: Bool[Array, "n"],
) -> _Figures:
    """The three figures of `Scores` for one token in each row."""
    # Past its end a row's logits may be anything, and a NaN there would reach the gradient.
    logits = jnp.where(real[:, None], read_logits(logits, len(token), rules.vocabulary), 0.0)
    known = logits[:, : len(rules.vocabulary)]
    masked = jnp.where(rules.allowed(position), known, -jnp.inf)
    peak = lax.stop_gradient(masked.max(axis=1))
    peak = jnp.where(peak == -jnp.inf, 0.0, peak)
    weights = masked if sampler.temperature is None else log_weights(masked, peak, sampler)

    def of_token(values: Float[Array, "n vocab"]) -> Float[Array, "n"]:
        endings = _log_sum(values[:, np.array(rules.vocabulary.eos_ids, int)])
        return jnp.where(token == ANY_END, endings, values[jnp.arange(len(token)), token])

    ends = token == ANY_END
    total = _log_sum(logits)
    logprob = _log_ratio(of_token(weights), _log_sum(weights))
    model_logprob = _log_ratio(of_token(known), total)
    # A row that has ended, or has no way to say so, pays nothing for ending. It can take no more tokens.
    closed = position.stopped | position.ended
    free = ends & (closed | (not rules.vocabulary.eos_ids))
    logprob = jnp.where(~ends & (closed | (position.length >= rules.max_tokens)), -jnp.inf, logprob)
    logprob = jnp.where(free, jnp.where(closed | rules.matched(position), 0.0, -jnp.inf), logprob)
    return logprob, jnp.where(free, 0.0, model_logprob), jnp.exp(_log_ratio(_log_sum(masked), total))


def _log_sum(values: Float[Array, "n k"]) -> Float[Array, "n"]:
    """`logsumexp`, with a gradient of 0 instead of NaN where all the values are -inf."""
    empty: Bool[Array, "n"] = (values == -jnp.inf).all(axis=1)
    return jnp.where(empty, -jnp.inf, jax.nn.logsumexp(jnp.where(empty[:, None], 0.0, values), axis=1))


def _log_ratio(part: Float[Array, "n"], whole: Float[Array, "n"]) -> Float[Array, "n"]:
    return jnp.where(part == -jnp.inf, -jnp.inf, part - whole)
