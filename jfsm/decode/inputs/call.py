"""The one place where a call's arguments become those of a compiled program."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Key

from jfsm._errors import Error
from jfsm._meshes import gathered
from jfsm._tracing import is_traced
from jfsm._values import Range, read_flag
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.engine.step import Rules
from jfsm.decode.inputs.constraints import read_matcher
from jfsm.decode.inputs.healing import last_tokens
from jfsm.decode.inputs.memory import check_memory
from jfsm.decode.inputs.options import Constraints, Options, Prompt, read_options
from jfsm.decode.inputs.prompts import read_prompts
from jfsm.decode.inputs.shapes import fit_shapes
from jfsm.decode.model import Model, Prompts
from jfsm.decode.results.unpad import result_shape
from jfsm.matchers import bridged
from jfsm.processors.chain import Chain, read_processors
from jfsm.processors.past_prompt import PastPrompt
from jfsm.tokens import Vocabulary, spellings

_SAMPLER = {
    "temperature": Range("a finite number, 0 or more", lambda value: (value >= 0) & (value < np.inf)),
    "top_k": Range("an integer, 1 or more", lambda value: value >= 1, np.int32),
    "top_p": Range("a number above 0 and at most 1", lambda value: (value > 0) & (value <= 1)),
    "min_p": Range("a number from 0 to 1", lambda value: (value >= 0) & (value <= 1)),
}


class Call(NamedTuple):
    request: Request
    sizes: Sizes
    shape: tuple[int, ...]  # the axes of the results that come before the tokens'
    options: Options


def read_call(params: Model, fsm: Constraints, prompt: Prompt, **given: Any) -> Call:
    """Reads the arguments of `generate`, for one batch."""
    call = read_whole_call(params, fsm, prompt, **given)
    advice = "Lower `num_samples` or `max_tokens`, or use `generate_batches`."
    check_memory(params, call.request.prompts, call.sizes, advice)
    return call._replace(request=for_batch(call.request))


def read_whole_call(params: Model, fsm: Constraints, prompt: Prompt, **given: Any) -> Call:
    """For any number of prompts. Each batch of them must go through `for_batch`."""
    options = read_options(**given)
    prompts, single = read_prompts(params, prompt, options.prompt_mask, options.chat_options)
    prompts, capacity = fit_shapes(params, prompts, options.max_tokens)
    request = read_request(params.vocabulary, fsm, prompts, options)
    sizes = Sizes(capacity, options.num_samples, options.top_logprobs or 0)
    return Call(request, sizes, result_shape(len(prompts.tokens), single, options.num_samples), options)


def for_batch(request: Request) -> Request:
    """Does the work before the loop that takes too much memory for more than a batch."""
    rules = request.rules
    matcher = bridged(rules.matcher, len(request.prompts.tokens), rules.vocabulary)
    return request._replace(rules=dataclasses.replace(rules, matcher=matcher))


def read_request(
    vocabulary: Vocabulary, fsm: Constraints, prompts: Prompts, options: Options, *, scoring: bool = False
) -> Request:
    """Raises for a bad value that the host can see. A traced one marks its prompts as invalid instead.

    With `scoring`, nothing is drawn, so a temperature needs no key.
    """
    count = len(prompts.tokens)
    if (options.top_logprobs or 0) > len(vocabulary):
        raise Error(
            f"`top_logprobs`={options.top_logprobs} is past the vocabulary's {len(vocabulary)} tokens."
        )
    sampler, sampler_is_valid = _read_sampler(options, count, may_sample=scoring or options.key is not None)
    key = None if options.key is None else _read_key(gathered(options.key), count)
    processors, processors_are_valid = _read_processors(options, prompts, vocabulary)
    close_in_budget = read_flag("close_in_budget", options.close_in_budget)
    matcher, prompts = read_matcher(fsm, prompts, vocabulary, options)
    rules = Rules(matcher, processors, np.int32(options.max_tokens), close_in_budget, vocabulary)
    return Request(prompts.requiring(sampler_is_valid, processors_are_valid), rules, sampler, key)


def _read_processors(
    options: Options, prompts: Prompts, vocabulary: Vocabulary
) -> tuple[Chain | PastPrompt, Bool[ArrayLike, ""]]:
    processors = read_processors(() if options.processors is None else options.processors)
    valid = processors.check(vocabulary)
    if processors.parts and read_flag("heal", options.heal):
        return PastPrompt(processors, last_tokens(prompts, vocabulary), spellings(vocabulary).size), valid
    return processors, valid


def _read_sampler(
    options: Options, prompts: int, may_sample: bool
) -> tuple[Sampler, Bool[ArrayLike, "*#prompts"]]:
    given = {name: value for name in _SAMPLER if (value := getattr(options, name)) is not None}
    values = {name: _SAMPLER[name].read(name, value, prompts) for name, value in given.items()}
    temperature = values.setdefault("temperature", np.float32(may_sample))
    valid: Any = np.True_ if may_sample else temperature == 0
    if not (is_traced(valid) or valid.all()):
        raise Error("A `temperature` above 0 needs a key, such as `key=jax.random.key(0)`.")
    for name, value in values.items():
        valid = valid & _SAMPLER[name].holds(value)
    return Sampler(**values) if may_sample else Sampler(), valid


def _read_key(key: Any, prompts: int) -> Key[Array, "*#prompts"]:
    if getattr(key, "dtype", None) == np.uint32 and key.ndim > 0:
        with contextlib.suppress(TypeError):  # It is refused below.
            key = jax.random.wrap_key_data(key)
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise Error(f"`key` must be a JAX key or an array of them, such as `jax.random.key(0)`, not {key!r}.")
    if key.shape not in ((), (prompts,)):
        raise Error(f"`key` must be one key, or one for each of {prompts} rows, not shape {key.shape}.")
    return key
