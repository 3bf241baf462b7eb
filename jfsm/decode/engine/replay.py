"""Runs the model over known completions, in passes that a gradient can go back through."""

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
    """`levels` hold all of the prompts but their last tokens, if those are to be read apart from the rest."""
    if stepwise:
        return measure(request, completions, *_stepping(model, request.prompts, completions), 1, top)
    hidden = hidden_before(model, request.prompts, completions, levels)
    return measure_hidden(request, completions, hidden, head_of(model, levels), top)


def hidden_before(
    model: AdaptedModel, prompts: Prompts, completions: Completions, levels: tuple[Level, ...]
) -> Float[Array, "batch _time features"]:
    """One pass over all the places. Its last ones are those that come before the completions' tokens."""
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
    """Makes logits of any part of what `hidden_before` gives."""
    return model.logits if levels or model.forward is None else model.forward[1]


def _inputs(model: AdaptedModel, completions: Completions) -> Int[Array, "batch width"]:
    """The tokens that another follows, and 0 for the rest and for any that the model cannot read."""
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
    """If the batch is too wide for the model, each row moves right over the `spare` places at its end."""
    if context is None or (width := tokens.shape[1]) <= context:
        return forward(tokens, mask)
    rows, first = jnp.arange(len(tokens))[:, None], (width - context - spare)[:, None]
    places = first + jnp.arange(context)[None]
    hidden = forward(tokens[rows, places.clip(0)], mask[rows, places.clip(0)] & (places >= 0))
    return hidden[rows, (jnp.arange(width)[None] - first).clip(0, context - 1)]


def _stepping(model: AdaptedModel, prompts: Prompts, completions: Completions) -> tuple[Logits, PyTree]:
    """Reads each prompt once, and then one place at a time."""
    (tokens, mask, _), (rows, width), inputs = prompts, completions.tokens.shape, _inputs(model, completions)
    logits, cache = model.params.prefill(tokens, mask, tokens.shape[1] + width)
    prompt = jnp.arange(len(tokens)).repeat(rows // len(tokens))
    state = (logits, cache) if rows == len(tokens) else (logits[prompt], model.take(cache, prompt))
    return lambda state, place: (state[0], model.step(inputs[:, place], state[1], ())), state
