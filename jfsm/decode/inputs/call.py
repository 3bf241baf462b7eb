"""The one place where a call's arguments become a `Request`."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key, UInt32

from jfsm._errors import Error, LimitError
from jfsm._meshes import gathered
from jfsm._programs import program
from jfsm._progress import building, quietly, track
from jfsm._tracing import arrays_for, is_traced, on_host
from jfsm._values import NATURAL, Range
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.sampling import THREEFRY, Sampler
from jfsm.decode.engine.step import Rules
from jfsm.decode.inputs import tuning
from jfsm.decode.inputs.constraints import Guide, build_matcher, check_count, read_guide, read_stops
from jfsm.decode.inputs.contexts import USUAL_TOKENS, Given, read_given
from jfsm.decode.inputs.healing import healed, tokens_to_heal, unless_none
from jfsm.decode.inputs.options import Constraints, Options, Prompt
from jfsm.decode.model import AdaptedModel, Model, adapt
from jfsm.processors.chain import read_processors
from jfsm.processors.past_prompt import PastPrompt
from jfsm.tokens import UNREACHABLE, free_text, spellings

_MOST_TOKENS = 4096  # of a row with a constraint, without `max_tokens`
MANY_CONSTRAINTS = 128  # More are stacked a window at a time.

_SAMPLER = {
    "temperature": Range("a finite number, 0 or more", lambda value: (value >= 0) & (value < np.inf)),
    "top_k": Range("an integer, 1 or more", lambda value: value >= 1, np.int32),
    "top_p": Range("a number above 0 and at most 1", lambda value: (value > 0) & (value <= 1)),
    "min_p": Range("a number from 0 to 1", lambda value: (value >= 0) & (value <= 1)),
}


class Call(NamedTuple):
    """A call whose arguments have all been read and checked."""

    model: AdaptedModel
    options: Options
    given: Given
    request: Request
    room: int  # the tokens that a row may write before it needs a larger loop
    guide_of: Callable[[Int[np.ndarray, "n"]], Guide] | None  # if the request lacks the constraints

    @property
    def size(self) -> int:
        return len(self.given.unread)

    @property
    def copies(self) -> int:
        return self.options.get("num_samples", 1)

    def request_for(self, prompts: Int[np.ndarray, "n"]) -> Request:
        request = self.request if np.array_equal(prompts, range(self.size)) else self.request.take(prompts)
        if self.guide_of is None:
            return request
        matcher = build_matcher(self.guide_of(prompts), self.given.take(prompts), self.options)
        return request._replace(rules=dataclasses.replace(request.rules, matcher=matcher))


def read_call(
    params: Model, fsm: Constraints, prompt: Prompt, options: Options, goes_on: bool = True
) -> Call:
    """With `goes_on`, an eager call can take up the rows that have filled their room."""
    model = adapt(params)
    given = read_given(model, prompt, options, fsm)
    count, limits = len(given.unread), contextvars.copy_context()
    given = given._replace(stops=read_stops(options.get("stop_at"), count))
    each = (
        list(fsm) if isinstance(fsm, list | tuple) and "batch_size" in options and not is_traced(fsm) else []
    )

    def guide_of(prompts: Int[np.ndarray, "n"]) -> Guide:
        with quietly():  # The whole run has a bar, and each window would flash another.
            return limits.run(
                read_guide, [each[n] for n in prompts], len(prompts), model, options, prompts[0]
            )

    def read_part(given: Given, guide: Guide) -> tuple[Any, Any]:
        given = given._replace(max_tokens=_read_limits(given, guide, options))
        return given.max_tokens, tokens_to_heal(given, guide, options)

    def check_window(first: int) -> tuple[Any, Any]:
        prompts = np.arange(first, min(first + MANY_CONSTRAINTS, count))
        own, guide = given.take(prompts), guide_of(prompts)
        max_tokens, taken = read_part(own, guide)
        build_matcher(guide, own._replace(max_tokens=max_tokens, taken=unless_none(taken)), options)
        return max_tokens, taken

    are_many = len(set(map(id, each))) > MANY_CONSTRAINTS
    guide = read_guide(None if are_many else fsm, count, model, options)
    if are_many:
        check_count(len(each), count)
        with building():
            parts = list(map(check_window, track(range(0, count, MANY_CONSTRAINTS), "checking constraints")))
        max_tokens, taken = (arrays_for(part).concatenate(part) for part in zip(*parts, strict=True))
    else:
        max_tokens, taken = read_part(given, guide)

    room = int(max_tokens.max() if "max_tokens" in options else min(max_tokens.max(), USUAL_TOKENS))
    left = (given.bound or UNREACHABLE) - given.prompts.tokens.shape[1]
    if room > left and (given.is_traced or not goes_on):
        raise _too_long(given, given.prompts.tokens.shape[1], room)
    prompts, _ = tuning.fit_shapes(model, given.prompts, min(room, left))
    given = healed(given._replace(prompts=prompts, max_tokens=max_tokens), taken)
    # One greedy row is the usual first call, so it keeps the program that is quickest to compile.
    rows = count * options.get("num_samples", 1)
    is_plain = rows == 1 and "key" not in options and given.taken is None
    is_general = goes_on and not (given.is_traced or is_plain) and tuning.is_general(model, rows)
    if options.get("heal", is_general):  # Every prompt then runs the same program.
        given = given._replace(taken=taken)
    if goes_on and not (given.is_traced or guide.tables) and tuning.is_general(model, rows):
        guide = guide._replace(tables=[free_text(model.vocabulary)])
    request = read_request(model, guide, given, options, may_sample="key" in options)
    if is_general and request.keys is None:
        request = request._replace(
            sampler=Sampler(np.zeros((), np.float32)), keys=np.zeros((count, 2), np.uint32)
        )
    has_unread = given.unread > 0
    if not (is_traced(has_unread) or has_unread.all()):
        raise Error(
            "`heal` takes a token from the prompt, which is empty. It cannot take one that the model sampled "
            "from the context, so leave `heal` out."
        )
    request = request._replace(prompts=request.prompts.requiring(has_unread))
    return Call(model, options, given, request, min(room, left), guide_of if are_many else None)


def _read_limits(given: Given, guide: Guide, options: Options) -> Int[np.ndarray, "prompts"]:
    """The most tokens that each prompt's rows may write."""
    limits = (
        np.full(len(given.unread), USUAL_TOKENS, np.int32) if given.max_tokens is None else given.max_tokens
    )
    if given.is_traced:
        return np.asarray(limits)
    lengths = np.asarray(given.prompts.mask).sum(axis=1)
    left = (given.bound or UNREACHABLE) - lengths
    if given.max_tokens is None and not options.get("close_in_budget"):
        limits = np.minimum(np.where(guide.is_free, USUAL_TOKENS, _MOST_TOKENS), left.clip(1))
    if (limits > left).any():
        worst = (limits - left).argmax()
        raise _too_long(given, lengths[worst], limits[worst])
    return np.asarray(limits, np.int32)


def _too_long(given: Given, length: int, max_tokens: int) -> LimitError:
    if given.max_len is not None:
        return LimitError(
            f"The context is full: its tokens and the prompt's are {length}, and with max_tokens={max_tokens} "
            f"they are past its max_len of {given.max_len}. Give `prefill` a larger max_len, or lower max_tokens."
        )
    return LimitError(
        f"The prompt's {length} tokens plus max_tokens={max_tokens} are past the model's context_length "
        f"of {given.bound}. Shorten the prompt, or lower max_tokens."
    )


def read_request(
    model: AdaptedModel, guide: Guide, given: Given, options: Options, may_sample: bool
) -> Request:
    """Raises for a bad value that the host can see. A traced one marks its prompts as invalid instead."""
    vocabulary, count, suppressed = model.vocabulary, len(given.unread), model.kind.suppressed_ids
    if (top := options.get("top_logprobs", 0)) > len(vocabulary):
        raise Error(f"`top_logprobs`={top} is past the vocabulary's {len(vocabulary)} tokens.")
    values = {
        name: each.read(name, options[name], count) for name, each in _SAMPLER.items() if name in options
    }
    temperature = values.setdefault("temperature", np.float32(may_sample))
    valid: list[Any] = [np.True_ if may_sample else temperature == 0]
    if not (is_traced(valid) or valid[0].all()):
        raise Error("A `temperature` above 0 needs a key, such as `key=jax.random.key(0)`.")
    valid += [_SAMPLER[name].holds(value) for name, value in values.items()]
    keys = (
        on_host(_split(_read_key(gathered(options["key"]), count), count=count)) if "key" in options else None
    )
    chain = read_processors(options.get("processors", ()))
    valid += [chain.check(vocabulary), guide.marker is None or NATURAL.holds(guide.marker.due)]
    is_healed = chain.parts and given.taken is not None and unless_none(given.taken) is not None
    rules = Rules(
        build_matcher(guide, given, options),
        PastPrompt(chain, given.taken, spellings(vocabulary).size) if is_healed else chain,
        given.max_tokens,
        np.int32(UNREACHABLE),
        options.get("close_in_budget", False),
        vocabulary,
        np.isin(np.arange(len(vocabulary)), suppressed, invert=True) if suppressed else None,
    )
    sampler, pasts = (
        Sampler(**values) if may_sample else Sampler(),
        () if given.past is None else (given.past,),
    )
    return Request(given.prompts.requiring(*valid), rules, sampler, keys, given.unread, pasts)


def _read_key(key: Any, prompts: int) -> Key[Array, "*#prompts"]:
    if getattr(key, "dtype", None) == np.uint32 and key.ndim > 0:
        with contextlib.suppress(TypeError):  # It is refused below.
            key = jax.random.wrap_key_data(key)
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise Error(f"`key` must be a JAX key or an array of them, such as `jax.random.key(0)`, not {key!r}.")
    if key.shape not in ((), (prompts,)):
        raise Error(f"`key` must be one key, or one for each of {prompts} rows, not shape {key.shape}.")
    return key


@program()
def _split(key: Key[Array, "*#prompts"], *, count: int) -> UInt32[Array, "prompts 2"]:
    def as_threefry(key: Key[Array, ""]) -> Key[Array, ""]:
        return functools.reduce(
            jax.random.fold_in, jax.random.key_data(key), jax.random.key(0, impl=THREEFRY)
        )

    keys = key.reshape(count) if key.size == count else jax.random.split(key, count)
    return jax.random.key_data(keys if jax.random.key_impl(keys) == THREEFRY else jax.vmap(as_threefry)(keys))
