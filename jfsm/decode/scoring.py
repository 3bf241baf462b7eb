"""`score` and `rank_choices`: the probabilities of known completions."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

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
from jfsm.decode.inputs.constraints import Guide, fitted_to_prompts, read_guide
from jfsm.decode.inputs.contexts import USUAL_TOKENS, read_given
from jfsm.decode.inputs.healing import chosen_tokens, for_strings, healed, tokens_to_heal
from jfsm.decode.inputs.options import Constraints, Options, Prompt, RankingOptions, ScoreOptions, public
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
    model, is_sampled = adapt(params), isinstance(generation, Generation)
    read = _read_sampled if is_sampled else _read_texts
    request, completions, shape, width = read(model, fsm, prompt, generation, dict(options))
    levels = scoring_levels(model, request, *completions.tokens.shape)
    stepwise, top = model.forward is None and not levels, options.get("top_logprobs") or 0
    scores = score_rows(
        model, request, completions, levels, stepwise=stepwise, top=top, were_sampled=is_sampled
    )
    return _shaped(scores, shape=shape, length=width)


class _Scoring(NamedTuple):
    request: Request
    completions: Completions
    shape: tuple[int, ...]  # of the results, before the tokens' axis
    width: int


def _read_sampled(
    model: AdaptedModel, fsm: Constraints, prompt: Any, generation: Any, asked: Options
) -> _Scoring:
    if generation.prompt_tokens is not None and prompt is generation.prompt_tokens:
        # They are padded, and each of a prompt's samples has a copy.
        first = np.s_[:, 0] if generation.lengths.ndim == 2 else ...
        prompt, asked = prompt[first], {**asked, "prompt_mask": generation.prompt_mask[first]}
    generation = jax.tree.map(gathered, dataclasses.replace(generation, context=None))
    options, rows_agree = stored_options(generation, prompt, asked)
    given = read_given(model, prompt, options, fsm, scores=True, may_be_empty=had_context(generation))
    completions, copies = read_generation(generation, given, model.vocabulary)
    given = as_sampled(
        model, prompt, given._replace(prompts=given.prompts.requiring(rows_agree)), generation, options
    )
    given, completions = fit_completions(model, given, completions)
    count, fsm = len(given.unread), fitted_to_prompts(fsm, given, model.vocabulary)
    request = read_request(model, read_guide(fsm, count, model, options), given, options, may_sample=True)
    request = request._replace(sampler=stored_sampler(request.sampler, generation, options))
    return _Scoring(
        request, completions, result_shape(count, given.single, copies), generation.tokens.shape[-1]
    )


def _read_texts(model: AdaptedModel, fsm: Constraints, prompt: Any, texts: Any, options: Options) -> _Scoring:
    given, vocabulary = read_given(model, prompt, options, fsm, scores=True), model.vocabulary
    count, fsm = len(given.unread), fitted_to_prompts(fsm, given, vocabulary)
    guide, usual = read_guide(fsm, count, model, options), np.full(count, USUAL_TOKENS, np.int32)
    given = given if "max_tokens" in options else given._replace(max_tokens=usual)
    taken = for_strings(given, tokens_to_heal(given, guide, options), options.get("heal"), vocabulary)
    completions, copies = read_strings(texts, given, taken, vocabulary)
    width = completions.tokens.shape[1]
    given = given if "max_tokens" in options else given._replace(max_tokens=usual.clip(width))
    given, completions = fit_completions(model, healed(given, taken), completions)
    request = read_request(model, guide, given, options, may_sample=True)
    return _Scoring(request, completions, result_shape(count, given.single, copies), width)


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
    (rows, width), most = completions.tokens.shape, model.kind.context_length or np.inf
    steps = not model.can_fork(0) and given.prompts.tokens.shape[1] + width <= most
    levels = scoring_levels(model, request, rows, width)
    scores = score_rows(
        model, request, completions, levels, stepwise=(steps or model.forward is None) and not levels
    )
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
