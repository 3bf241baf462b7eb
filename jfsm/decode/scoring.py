"""`score`: the log-probabilities that the loop would have given to known completions."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax

from jfsm._errors import raised_by
from jfsm._meshes import gathered
from jfsm.decode.engine.replay import score_rows
from jfsm.decode.inputs.call import read_given, read_request
from jfsm.decode.inputs.completions import fit_completions, read_completions
from jfsm.decode.inputs.options import (
    Constraints,
    Contexts,
    Count,
    Floats,
    Integers,
    Options,
    Prompt,
    PromptMask,
    options_among,
    read_options,
)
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
    include_stop: bool = Options.include_stop,
    prompt_mask: PromptMask | None = None,
    chat_options: Mapping[str, object] | None = None,
    temperature: Floats | None = None,
    top_k: Integers | None = None,
    top_p: Floats | None = None,
    min_p: Floats | None = None,
    processors: Sequence[Processor] | None = None,
    top_logprobs: int | None = None,
    close_in_budget: bool = Options.close_in_budget,
    think_until: str | int | None = None,
    think_tokens: Count | None = None,
    heal: bool = Options.heal,
    context: Contexts | None = None,
) -> Scores:
    """Scores completions in one forward pass, under the masks of `generate`. Differentiable in `params`.

    The other arguments are those of `generate`. The temperature is 1 by default.

    Args:
        generation: A `Generation`, or strings: one for each prompt, or a list for each. A string takes the
            tokenizer's own tokenisation, and one more position, which pays for ending. With `heal`, it is
            tokenised together with the prompt's last token.
        max_tokens: By default the width of a `Generation`. For strings it is 256, or the longest's length.
        context: Its tokens are read again, so that the gradient reaches them, and any weights will do.

    Example:
        >>> scores = jfsm.score(params, jfsm.regex("[0-9]{4}"), "Born in ", ["1969", "soon"])
        >>> jnp.isfinite(scores.logprobs.sum(axis=-1)).tolist()
        [True, False]
    """
    with raised_by("score"):
        reading = Options(prompt_mask=prompt_mask, chat_options=chat_options, context=context)
        prompts, single, *_ = read_given(params, prompt, reading, max_tokens=None)
        if isinstance(generation, Generation):
            generation = dataclasses.replace(generation, context=None)
        count = len(prompts.tokens)
        completions, copies = read_completions(
            jax.tree.map(gathered, generation), prompts, single, heal, params.vocabulary
        )
        width = completions.tokens.shape[1]
        if max_tokens is None:
            max_tokens = width if isinstance(generation, Generation) else max(width, Options.max_tokens)
        options = read_options(**options_among(locals()))
        prompts, completions = fit_completions(params, prompts, completions, context is not None)
        request = read_request(params.vocabulary, fsm, prompts, options, scoring=True).for_batch()
        stepwise = optional_members(params).forward is None
        scores = score_rows(params, request, completions, stepwise, options.top_logprobs or 0)
        return unpad(scores, result_shape(count, single, copies), width)
