"""Runs the model over known completions (teacher forcing), in passes that can be differentiated."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._programs import program
from jfsm._trees import for_rows
from jfsm.decode.engine.measuring import Completions, Logits, measure, measure_hidden
from jfsm.decode.engine.reading import Level, cache_after, prefixes_of, read_levels
from jfsm.decode.engine.request import Request
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.scores import Scores


@program(large=True)
def score_rows(
    model: AdaptedModel,
    request: Request,
    completions: Completions,
    levels: tuple[Level, ...],
    *,
    stepwise: bool,
    top: int = 0,
) -> Scores:
    """Scores the completions, in one pass, or with `stepwise` in a pass for each token.

    If there are `levels`, they hold the prompts without their last tokens, and are read first, so that
    completions can share them.
    """
    if stepwise:
        return measure(request, completions, *_stepping(model, request.prompts, completions), 1, top)
    hidden = hidden_before(model, request.prompts, completions, levels)
    return measure_hidden(request, completions, hidden, head_of(model, levels), top)


def hidden_before(
    model: AdaptedModel, prompts: Prompts, completions: Completions, levels: tuple[Level, ...]
) -> Float[Array, "batch _time features"]:
    """Runs one pass over prompts and completions. The last hidden states predict the completions' tokens."""
    (rows, width), inputs = completions.tokens.shape, _inputs(model, completions)[:, :-1]
    prompt, mask, _ = for_rows(prompts, rows)
    if levels:
        pasts = [past.repeated(rows // len(prompts.tokens)) for past in read_levels(model, levels, ())[1]]
        tokens, cache = jnp.hstack([prompt[:, -1:], inputs]), cache_after(model, pasts, rows, width)
        return model.extend(tokens, cache, prefixes_of(pasts))[0]
    assert model.forward is not None
    whole = jnp.hstack([prompt, inputs]), jnp.hstack([mask, jnp.ones(inputs.shape, bool)])
    spare = width - jnp.maximum(completions.lengths, 1)
    return _within_context(model.forward[0], *whole, spare, model.kind.context_length)


def head_of(model: AdaptedModel, levels: tuple[Level, ...]) -> Callable[[Array], Array]:
    """Returns the function that turns any slice of the result of `hidden_before` into logits."""
    return model.logits if levels or model.forward is None else model.forward[1]


def _inputs(model: AdaptedModel, completions: Completions) -> Int[Array, "batch width"]:
    """Returns the completions as model inputs: with 0 for last tokens, padding and unreadable ids."""
    tokens, readable = completions.tokens, model.kind.num_input_ids or len(model.vocabulary)
    is_followed = jnp.arange(1, tokens.shape[1] + 1)[None] < completions.lengths[:, None]
    return jnp.where(is_followed & (tokens >= 0) & (tokens < min(readable, len(model.vocabulary))), tokens, 0)


def _within_context(
    forward: Callable[[Array, Array], Array],
    tokens: Int[Array, "batch width"],
    mask: Bool[Array, "batch width"],
    spare: Int[Array, "batch"],
    context: int | None,
) -> Array:
    """Runs `forward` on a batch that may be wider than the model's context, though each row fits.

    Each row is shifted right over the `spare` padding at its end, the batch is cut to the context, and the
    results are shifted back.
    """
    if context is None or (width := tokens.shape[1]) <= context:
        return forward(tokens, mask)
    rows, first = jnp.arange(len(tokens))[:, None], (width - context - spare)[:, None]
    places = first + jnp.arange(context)[None]
    hidden = forward(tokens[rows, places.clip(0)], mask[rows, places.clip(0)] & (places >= 0))
    return hidden[rows, (jnp.arange(width)[None] - first).clip(0, context - 1)]


def _stepping(model: AdaptedModel, prompts: Prompts, completions: Completions) -> tuple[Logits, PyTree]:
    """Prefills each prompt once. Returns a `Logits` that steps a token at a time, and its first state."""
    (tokens, mask, _), (rows, width), inputs = prompts, completions.tokens.shape, _inputs(model, completions)
    logits, cache = model.params.prefill(tokens, mask, tokens.shape[1] + width)
    prompt = jnp.arange(len(tokens)).repeat(rows // len(tokens))
    state = (logits, cache) if rows == len(tokens) else (logits[prompt], model.take(cache, prompt))
    return lambda state, place: (state[0], model.step(inputs[:, place], state[1], ())), state
