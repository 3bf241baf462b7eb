"""The one place where a call's arguments become those of a compiled program."""

import contextlib
import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Key, PyTree

from jfsm._errors import Error
from jfsm._meshes import gathered
from jfsm._tracing import is_traced
from jfsm._values import NATURAL, Range, read_flag
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.engine.step import Rules
from jfsm.decode.inputs.constraints import Guide, build_matcher, read_guide
from jfsm.decode.inputs.contexts import context_of
from jfsm.decode.inputs.given import Given, read_given
from jfsm.decode.inputs.healing import healed, tokens_to_heal
from jfsm.decode.inputs.memory import check_memory
from jfsm.decode.inputs.options import Constraints, Options, Prompt, read_options
from jfsm.decode.inputs.passes import plan, unread_width, with_past, with_shared_prefix
from jfsm.decode.inputs.remembered import inputs_to_keep
from jfsm.decode.inputs.shapes import fit_shapes
from jfsm.decode.model import Model, optional_members
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.unpad import Inputs, result_shape, unpad_generation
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
    inputs: Inputs
    max_len: int | None = None  # that of the call's context, unless it grows

    def finished(self, params: Model, written: Generation, cache: PyTree) -> Generation:
        """What a program gave, as the caller is to get it."""
        generation = unpad_generation(
            written, self.inputs, params.vocabulary, self.shape, self.options.max_tokens
        )
        if not self.options.keep_context:
            return generation
        prompts, rows = self.request.prompts, math.prod(self.shape)
        max_len = self.max_len or self.sizes.cache_length(prompts)
        context = context_of(params, prompts, written, cache, max_len, grows=self.max_len is None)
        return dataclasses.replace(
            generation, context=context if rows == len(context.lengths) else context[:rows]
        )


def read_call(params: Model, fsm: Constraints, prompt: Prompt, **keywords: Any) -> Call:
    """Reads the arguments of `generate`."""
    options = read_options(**keywords)
    given, capacity = fit_given(params, read_given(params, prompt, options, options.max_tokens), options)
    given, request = healed_request(params, fsm, given, options)
    return planned(
        params, with_shared_prefix(params, with_past(request, given.past)), given, capacity, options
    )


def healed_request(params: Model, fsm: Constraints, given: Given, options: Options) -> tuple[Given, Request]:
    guide = read_guide(fsm, len(given.prompts.tokens), params.vocabulary, options)
    taken = tokens_to_heal(given, guide, options, params.vocabulary)
    given = healed(given, taken)
    if options.heal:  # Every prompt then runs the same program.
        given = given._replace(taken=taken)
    return given, read_request(params, guide, given, options)


def fit_given(params: Model, given: Given, options: Options) -> tuple[Given, int]:
    prompts, capacity = fit_shapes(params, given.prompts, options.max_tokens)
    return given._replace(prompts=prompts), capacity


def planned(
    params: Model,
    request: Request,
    given: Given,
    capacity: int,
    options: Options,
    all_prompts: int | None = None,
) -> Call:
    """`all_prompts` counts those of a long run, of which this call is a part."""
    sizes = Sizes(capacity, options.num_samples, options.top_logprobs or 0)
    max_len = None if given.context is None or given.context._grows else given.context.tokens.shape[1]
    unread, count = unread_width(params, request, given.width), len(request.prompts.tokens)
    if max_len is not None and options.keep_context and request.past is not None:
        # Every turn then runs one program, and gives a context of the same shapes.
        prompts = request.prompts
        request = request._replace(prompts=prompts.trimmed().widened(max_len) if prompts.on_host else prompts)
        sizes = sizes._replace(max_len=max_len)
    sizes = plan(params, request, sizes, options, unread)
    lower = "Lower `num_samples` or `max_tokens`, or set a smaller `batch_size`."
    check_memory(params, request.prompts, sizes, lower)
    shape = result_shape(count if request.real is None else int(request.real), given.single, sizes.samples)
    inputs = inputs_to_keep(given, request.sampler, options, (all_prompts or count) * (sizes.samples or 1))
    return Call(request if sizes.slots else request.for_batch(), sizes, shape, options, inputs, max_len)


def require_eager(*arguments: Any) -> None:
    if is_traced(arguments):
        raise Error("It returns to the host between chunks, so it cannot be traced. Use `generate`.")


def read_request(
    params: Model, guide: Guide, given: Given, options: Options, *, scoring: bool = False
) -> Request:
    """Raises for a bad value that the host can see. A traced one marks its prompts as invalid instead.

    With `scoring`, nothing is drawn, so a temperature needs no key.
    """
    vocabulary, count = params.vocabulary, len(given.prompts.tokens)
    if (options.top_logprobs or 0) > len(vocabulary):
        raise Error(
            f"`top_logprobs`={options.top_logprobs} is past the vocabulary's {len(vocabulary)} tokens."
        )
    sampler, sampler_is_valid = _read_sampler(options, count, may_sample=scoring or options.key is not None)
    key = None if options.key is None else _read_key(gathered(options.key), count)
    processors, processors_are_valid = _read_processors(options, given, vocabulary)
    close_in_budget = read_flag("close_in_budget", options.close_in_budget)
    matcher, writable = build_matcher(guide, given.taken, vocabulary, options), _writable(params)
    rules = Rules(matcher, processors, np.int32(options.max_tokens), close_in_budget, vocabulary, writable)
    marker_is_valid = guide.marker is None or NATURAL.holds(guide.marker.due)
    return Request(
        given.prompts.requiring(sampler_is_valid, processors_are_valid, marker_is_valid), rules, sampler, key
    )


def _writable(params: Model) -> Bool[np.ndarray, "vocab"] | None:
    suppressed = optional_members(params).suppressed_ids
    return np.isin(np.arange(len(params.vocabulary)), suppressed, invert=True) if len(suppressed) else None


def _read_processors(
    options: Options, given: Given, vocabulary: Vocabulary
) -> tuple[Chain | PastPrompt, Bool[ArrayLike, ""]]:
    processors = read_processors(() if options.processors is None else options.processors)
    valid = processors.check(vocabulary)
    if processors.parts and given.taken is not None:
        return PastPrompt(processors, given.taken, spellings(vocabulary).size), valid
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
