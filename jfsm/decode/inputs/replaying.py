"""Reads the arguments of `score` into the request that `generate` would make, and the rows to score."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jfsm._errors import Error
from jfsm._meshes import gathered
from jfsm.decode.engine.measuring import Completions
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.inputs.call import read_request
from jfsm.decode.inputs.completions import fit_completions, is_ids, read_generation, read_ids, read_strings
from jfsm.decode.inputs.constraints import fitted_to_prompts, read_guide
from jfsm.decode.inputs.contexts import USUAL_TOKENS, Given, read_given
from jfsm.decode.inputs.healing import for_ids, for_strings, healed, tokens_to_heal
from jfsm.decode.inputs.options import Constraints, Options
from jfsm.decode.inputs.remembered import as_sampled, had_context, stored_options, stored_sampler
from jfsm.decode.model import AdaptedModel
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.unpad import result_shape


class Scoring(NamedTuple):
    request: Request
    completions: Completions
    shape: tuple[int, ...]  # of the results, before the tokens' axis
    width: int


class Sampled(NamedTuple):
    """The call that made a `Generation`, with the options that were given in place of its own."""

    fsm: Constraints
    given: Given
    options: Options
    sampler: dict[str, Any]  # each row's own temperature and filters, unless `options` has others
    completions: Completions
    shape: tuple[int, ...]

    def request(self, model: AdaptedModel) -> Request:
        guide = read_guide(self.fsm, len(self.given.unread), model, self.options)
        request = read_request(model, guide, self.given, self.options, may_sample=True)
        return request._replace(sampler=Sampler(**request.sampler._asdict() | self.sampler))


def read_scoring(
    model: AdaptedModel, fsm: Constraints, prompt: Any, generation: Any, options: Options, mask: Any = None
) -> Scoring:
    """`generation` is a `Generation`, strings, or ids. Only ids may have a `mask`."""
    if mask is not None and not is_ids(generation):
        raise Error("`completion_mask` goes with completions that are token ids.")
    if not isinstance(generation, Generation):
        return _read_plain(model, fsm, prompt, generation, mask, options)
    sampled = read_sampled(model, fsm, prompt, generation, options)
    return Scoring(sampled.request(model), sampled.completions, sampled.shape, generation.tokens.shape[-1])


def read_sampled(
    model: AdaptedModel, fsm: Constraints, prompt: Any, generation: Any, asked: Options
) -> Sampled:
    if generation.prompt_tokens is not None and prompt is generation.prompt_tokens:
        # They are padded, and each of a prompt's samples has a copy.
        first = np.s_[:, 0] if generation.lengths.ndim == 2 else ...
        prompt, asked = prompt[first], {**asked, "prompt_mask": generation.prompt_mask[first]}
    generation = jax.tree.map(gathered, dataclasses.replace(generation, context=None))
    options, rows_agree = stored_options(generation, prompt, asked)
    read = read_given(model, prompt, options, fsm, scores=True, may_be_empty=had_context(generation))
    completions, copies = read_generation(generation, read, model.vocabulary)
    given = as_sampled(
        model, prompt, read._replace(prompts=read.prompts.requiring(rows_agree)), generation, options
    )
    given, completions = fit_completions(model, given, completions)
    fsm = fitted_to_prompts(fsm, given if given.prompts.on_host else read, model.vocabulary)
    shape = result_shape(len(given.unread), given.single, copies)
    return Sampled(fsm, given, options, stored_sampler(generation, options), completions, shape)


def _read_plain(
    model: AdaptedModel, fsm: Constraints, prompt: Any, written: Any, mask: Any, options: Options
) -> Scoring:
    """Reads completions that are strings or ids. Unlike a `Generation`, they have no stored options."""
    given, vocabulary = read_given(model, prompt, options, fsm, scores=True), model.vocabulary
    count, fsm = len(given.unread), fitted_to_prompts(fsm, given, vocabulary)
    guide, usual = read_guide(fsm, count, model, options), np.full(count, USUAL_TOKENS, np.int32)
    given = given if "max_tokens" in options else given._replace(max_tokens=usual)
    taken = tokens_to_heal(given, guide, options)
    if is_ids(written):
        completions, copies = read_ids(written, mask, given, vocabulary)
        taken = for_ids(completions, taken, options.get("heal"), vocabulary)
    else:
        taken = for_strings(given, taken, options.get("heal"), vocabulary)
        completions, copies = read_strings(written, given, taken, vocabulary)
    width = completions.tokens.shape[1]
    given = given if "max_tokens" in options else given._replace(max_tokens=usual.clip(width))
    given, completions = fit_completions(model, healed(given, taken), completions)
    request = read_request(model, guide, given, options, may_sample=True)
    return Scoring(request, completions, result_shape(count, given.single, copies), width)
