"""`score` and `rank_choices`: the probabilities of known completions."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jfsm._errors import Error
from jfsm._meshes import gathered
from jfsm._programs import program
from jfsm.decode.engine.replay import Completions, score_rows
from jfsm.decode.engine.request import Request
from jfsm.decode.inputs.call import read_request
from jfsm.decode.inputs.completions import fit_completions, read_generation, read_strings
from jfsm.decode.inputs.constraints import Guide, read_guide, read_stops
from jfsm.decode.inputs.contexts import USUAL_TOKENS, read_given
from jfsm.decode.inputs.healing import chosen_tokens, for_strings, healed, tokens_to_heal
from jfsm.decode.inputs.options import Constraints, Prompt, RankingOptions, ScoreOptions, public
from jfsm.decode.inputs.remembered import as_sampled, had_context, stored_options, stored_sampler
from jfsm.decode.inputs.sharing import scoring_levels
from jfsm.decode.model import AdaptedModel, Model, adapt
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.scores import Ranking, Scores
from jfsm.decode.results.unpad import result_shape, unpad
from jfsm.tokens import start_of_texts


@public()
def score(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    generation: Generation | str | Sequence[str] | Sequence[Sequence[str]],
    **options: Unpack[ScoreOptions],
) -> Scores:
    """Scores completions in one forward pass, under the masks of `generate`. Differentiable in `params`.

    The other arguments are those of `generate`. A `Generation` is scored with the options that it was sampled
    with, and an option given here replaces the stored one. For strings, the temperature is 1 by default.

    Args:
        generation: A `Generation`, or strings: one for each prompt, or a list for each. A string takes the
            tokenizer's own tokenisation, and one more position, which pays for ending. If its prompt is
            healed, it is tokenised together with the prompt's last token.
        max_tokens: By default that of a `Generation`. For strings it is 256, or the longest's length.
        context: Its tokens are read again, so that the gradient reaches them, and any weights will do.

    Example:
        >>> scores = jfsm.score(params, jfsm.regex("[0-9]{4}"), "Born in ", ["1969", "soon"])
        >>> jnp.isfinite(scores.logprobs.sum(axis=-1)).tolist()
        [True, False]
    """
    model, asked, is_sampled = adapt(params), dict(options), isinstance(generation, Generation)
    if isinstance(generation, Generation):
        prompt, generation, asked, rows_agree = _with_stored(prompt, generation, asked)
    may_be_empty = isinstance(generation, Generation) and had_context(generation)
    given = read_given(model, prompt, asked, fsm, scores=True, may_be_empty=may_be_empty)
    count = len(given.unread)
    given, guide = (
        given._replace(stops=read_stops(asked.get("stop_at"), count)),
        read_guide(fsm, count, model, asked),
    )
    if isinstance(generation, Generation):
        completions, copies = read_generation(generation, given, model.vocabulary)
        given = given._replace(prompts=given.prompts.requiring(rows_agree))
        given = as_sampled(model, prompt, given, generation, asked)
    else:
        usual = np.full(count, USUAL_TOKENS, np.int32)
        limited = given if "max_tokens" in asked else given._replace(max_tokens=usual)
        taken = for_strings(
            given, tokens_to_heal(limited, guide, asked), options.get("heal"), model.vocabulary
        )
        completions, copies = read_strings(generation, given, taken, model.vocabulary)
        if "max_tokens" not in asked:
            given = given._replace(max_tokens=usual.clip(completions.tokens.shape[1]))
        given = healed(given, taken)
    width = completions.tokens.shape[1]
    given, completions = fit_completions(model, given, completions)
    request = read_request(model, guide, given, asked, may_sample=True)
    if isinstance(generation, Generation):
        request = request._replace(sampler=stored_sampler(request.sampler, generation, asked))
    scores = _scores(
        model, request, completions, model.forward is None, options.get("top_logprobs") or 0, is_sampled
    )
    return _shaped(scores, shape=result_shape(count, given.single, copies), length=width)


def _with_stored(
    prompt: Any, generation: Generation, asked: dict[str, Any]
) -> tuple[Any, Generation, Any, Any]:
    tokens: Any = generation.prompt_tokens
    mask: Any = generation.prompt_mask
    if tokens is not None and prompt is tokens:
        # They are padded, and each of a prompt's samples has a copy.
        first: Any = np.s_[:, 0] if generation.lengths.ndim == 2 else ...
        prompt, asked = tokens[first], asked | {"prompt_mask": mask[first]}
    generation = jax.tree.map(gathered, dataclasses.replace(generation, context=None))
    return prompt, generation, *stored_options(generation, prompt, asked)


def _scores(
    model: AdaptedModel,
    request: Request,
    completions: Completions,
    stepwise: bool,
    top: int = 0,
    were_sampled: bool = False,
) -> Scores:
    levels = scoring_levels(model, request, *completions.tokens.shape)
    return score_rows(
        model,
        request,
        completions,
        levels,
        stepwise=stepwise and not levels,
        top=top,
        were_sampled=were_sampled,
    )


_shaped = program()(unpad)


@public()
def rank_choices(
    params: Model,
    options: Sequence[str] | Sequence[Sequence[str]],
    prompt: Prompt,
    **reading: Unpack[RankingOptions],
) -> Ranking:
    """Compares whole options, where greedy decoding of a `choice` commits to one at its first token.

    Each prompt is read once. The result is differentiable in `params`.

    Args:
        params: The model.
        options: Strings for all the prompts, or a list of them for each. Those may differ in length.
        prompt: As in `generate`.
        prompt_mask: As in `generate`.
        chat_options: As in `generate`.
        heal: Tokenises each option together with the prompt's last token, whose probability it then includes.
            By default it does so where the vocabulary would join that token to most of the options.
        context: As in `score`.

    Example:
        >>> ranking = jfsm.rank_choices(params, [" Paris", " Rome"], "The capital of France is")
        >>> ranking.probs.shape, round(float(ranking.probs.sum()), 3)
        ((2,), 1.0)
    """
    model, heal, vocabulary = adapt(params), reading.get("heal"), params.vocabulary
    given = read_given(model, prompt, reading, None, scores=True)
    questions = _read_questions(options, len(given.unread))
    counts = np.array([len(question) for question in questions])
    texts = [[*question, *[""] * (counts.max() - len(question))] for question in questions]
    taken = for_strings(
        given, chosen_tokens(given, start_of_texts(questions), heal, vocabulary), heal, vocabulary
    )
    completions, _ = read_strings(texts, given._replace(single=False), taken, vocabulary)
    given, completions = fit_completions(model, healed(given, taken), completions)
    given = given._replace(max_tokens=np.full(len(counts), completions.tokens.shape[1], np.int32))
    request = read_request(model, Guide([], None, vocabulary), given, {}, may_sample=False)
    # A model that cannot fork steps, so that it still reads each prompt once.
    fits = given.prompts.tokens.shape[1] + completions.tokens.shape[1] <= (
        model.kind.context_length or np.inf
    )
    scores = _scores(model, request, completions, model.forward is None or (fits and not model.can_fork(0)))
    return _rank(scores.model_logprobs, np.arange(counts.max())[None] < counts[:, None], single=given.single)


def _read_questions(options: Any, prompts: int) -> list[Sequence[str]]:
    def is_list_of(kind: Any, value: Any) -> bool:
        return isinstance(value, list | tuple) and len(value) > 0 and all(isinstance(x, kind) for x in value)

    if is_list_of(str, options):
        return [options] * prompts
    if not (is_list_of(list | tuple, options) and all(is_list_of(str, each) for each in options)):
        raise Error("`options` must be a list of strings, or such a list for each prompt. None may be empty.")
    if len(options) != prompts:
        raise Error(f"`options` has {len(options)} lists of options for {prompts} prompts.")
    return list(options)


@program()
def _rank(
    by_token: Float[Array, "rows width"], real: Bool[Array, "batch options"], *, single: bool
) -> Ranking:
    logprobs = jnp.where(real, by_token.sum(axis=1).reshape(real.shape), -jnp.inf)
    logprobs = logprobs[0] if single else logprobs
    possible = (logprobs != -jnp.inf).any(axis=-1, keepdims=True)
    probs = jnp.where(possible, jax.nn.softmax(jnp.where(possible, logprobs, 0.0)), 0.0)
    return Ranking(logprobs, probs, jnp.where(possible[..., 0], logprobs.argmax(axis=-1), -1))
