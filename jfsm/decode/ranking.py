"""`rank_choices`: the probability of each whole option of a question."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jfsm._errors import Error, raised_by
from jfsm.decode.engine.replay import score_rows
from jfsm.decode.inputs.call import read_request
from jfsm.decode.inputs.completions import fit_completions, read_strings
from jfsm.decode.inputs.constraints import Guide
from jfsm.decode.inputs.given import read_given
from jfsm.decode.inputs.healing import chosen_tokens, for_strings, healed
from jfsm.decode.inputs.options import Contexts, Options, Prompt, PromptMask
from jfsm.decode.model import Model
from jfsm.decode.results.scores import Ranking
from jfsm.tokens import start_of_texts


def rank_choices(
    params: Model,
    options: Sequence[str] | Sequence[Sequence[str]],
    prompt: Prompt,
    *,
    prompt_mask: PromptMask | None = None,
    chat_options: Mapping[str, object] | None = None,
    heal: bool | None = None,
    context: Contexts | None = None,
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
    with raised_by("rank_choices"):
        reading = Options(prompt_mask=prompt_mask, chat_options=chat_options, context=context)
        given, vocabulary = read_given(params, prompt, reading, max_tokens=None), params.vocabulary
        questions = _read_questions(options, len(given.prompts.tokens))
        counts = np.array([len(question) for question in questions])
        texts = [[*question, *[""] * (counts.max() - len(question))] for question in questions]
        taken = for_strings(
            given, chosen_tokens(given, start_of_texts(questions), heal, vocabulary), heal, vocabulary
        )
        completions, _ = read_strings(texts, given._replace(single=False), taken, vocabulary)
        given, completions = fit_completions(params, given, completions)
        free = Options(max_tokens=completions.tokens.shape[1])
        request = read_request(params, Guide([], None, 0), healed(given, taken), free)
        scores = score_rows(params, request.for_batch(), completions, stepwise=True)
    return _rank(scores.model_logprobs, np.arange(counts.max())[None] < counts[:, None], given.single)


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


@functools.partial(jax.jit, static_argnames="single")
def _rank(by_token: Float[Array, "rows width"], real: Bool[Array, "batch options"], single: bool) -> Ranking:
    logprobs = jnp.where(real, by_token.sum(axis=1).reshape(real.shape), -jnp.inf)
    logprobs = logprobs[0] if single else logprobs
    possible = (logprobs != -jnp.inf).any(axis=-1, keepdims=True)
    probs = jnp.where(possible, jax.nn.softmax(jnp.where(possible, logprobs, 0.0)), 0.0)
    return Ranking(logprobs, probs, jnp.where(possible[..., 0], logprobs.argmax(axis=-1), -1))
