"""`score`: the log-probabilities that the loop would have given to known completions."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jfsm._errors import raised_by
from jfsm._meshes import gathered
from jfsm.decode.engine.replay import Completions, score_rows
from jfsm.decode.engine.request import Request
from jfsm.decode.inputs.call import read_request
from jfsm.decode.inputs.completions import fit_completions, read_generation, read_strings
from jfsm.decode.inputs.constraints import read_guide
from jfsm.decode.inputs.given import read_given
from jfsm.decode.inputs.healing import for_strings, healed, tokens_to_heal
from jfsm.decode.inputs.options import (
    Constraints,
    Contexts,
    Count,
    Floats,
    Integers,
    Prompt,
    PromptMask,
    options_among,
    read_options,
)
from jfsm.decode.inputs.remembered import as_sampled, had_context, with_stored_options, with_stored_sampler
from jfsm.decode.model import Model, optional_members
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.scores import Scores
from jfsm.decode.results.unpad import result_shape, unpad
from jfsm.processors import Processor


def score(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    generation: Generation | str | Sequence[str] | Sequence[Sequence[str]],
    *,
    max_tokens: int | None = None,
    stop_at: str | Sequence[str] | None = None,
    include_stop: bool | None = None,
    prompt_mask: PromptMask | None = None,
    chat_options: Mapping[str, object] | None = None,
    temperature: Floats | None = None,
    top_k: Integers | None = None,
    top_p: Floats | None = None,
    min_p: Floats | None = None,
    processors: Sequence[Processor] | None = None,
    top_logprobs: int | None = None,
    close_in_budget: bool | None = None,
    think_until: str | int | None = None,
    think_tokens: Count | None = None,
    heal: bool | None = None,
    context: Contexts | None = None,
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
    with raised_by("score"):
        asked = {name: value for name, value in options_among(locals()).items() if value is not None}
        if isinstance(generation, Generation):
            request, completions, shape, width = _read_generation(params, fsm, prompt, generation, asked)
        else:
            request, completions, shape, width = _read_strings(params, fsm, prompt, generation, asked)
        is_sampled = isinstance(generation, Generation)
        stepwise, top = optional_members(params).forward is None, int(top_logprobs or 0)
        return unpad(
            score_rows(params, request.for_batch(), completions, stepwise, top, is_sampled), shape, width
        )


class _Scoring(NamedTuple):
    request: Request
    completions: Completions
    shape: tuple[int, ...]  # of the results, before the tokens' axis
    width: int


def _read_generation(
    params: Model, fsm: Constraints, prompt: Any, generation: Generation, asked: dict[str, Any]
) -> _Scoring:
    tokens: Any = generation.prompt_tokens
    mask: Any = generation.prompt_mask
    if tokens is not None and prompt is tokens:
        # They are padded, and each of a prompt's samples has a copy.
        first: Any = np.s_[:, 0] if generation.lengths.ndim == 2 else ...
        prompt, asked = tokens[first], asked | {"prompt_mask": mask[first]}
    generation = jax.tree.map(gathered, dataclasses.replace(generation, context=None))
    asked, rows_agree = with_stored_options(generation, prompt, asked)
    options, width = read_options(**asked), generation.tokens.shape[-1]
    given = read_given(params, prompt, options, max_tokens=None, may_be_empty=had_context(generation))
    completions, copies = read_generation(generation, given, params.vocabulary)
    given = as_sampled(
        params, prompt, given._replace(prompts=given.prompts.requiring(rows_agree)), generation, options
    )
    given, completions = fit_completions(params, given, completions)
    count = len(given.prompts.tokens)
    request = read_request(
        params, read_guide(fsm, count, params.vocabulary, options), given, options, scoring=True
    )
    request = request._replace(sampler=with_stored_sampler(request.sampler, generation, options))
    return _Scoring(request, completions, result_shape(count, given.single, copies), width)


def _read_strings(
    params: Model, fsm: Constraints, prompt: Prompt, strings: Any, asked: dict[str, Any]
) -> _Scoring:
    options, vocabulary = read_options(**asked), params.vocabulary
    given = read_given(params, prompt, options, max_tokens=None)
    count = len(given.prompts.tokens)
    guide = read_guide(fsm, count, vocabulary, options)
    taken = for_strings(given, tokens_to_heal(given, guide, options, vocabulary), options.heal, vocabulary)
    completions, copies = read_strings(strings, given, taken, vocabulary)
    width = completions.tokens.shape[1]
    if "max_tokens" not in asked:
        options = dataclasses.replace(options, max_tokens=max(width, options.max_tokens))
    given, completions = fit_completions(params, given, completions)
    request = read_request(params, guide, healed(given, taken), options, scoring=True)
    return _Scoring(request, completions, result_shape(count, given.single, copies), width)
