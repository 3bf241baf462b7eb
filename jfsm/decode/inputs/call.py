"""The one place where a call's arguments become a `Request`."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Key, PyTree, UInt32

from jfsm._errors import Error, LimitError, UnsupportedError
from jfsm._meshes import gathered
from jfsm._programs import program
from jfsm._progress import building, quietly, track
from jfsm._tracing import arrays_for, is_traced, on_host
from jfsm._values import NATURAL, Range
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.sampling import THREEFRY, Sampler
from jfsm.decode.engine.step import Rules
from jfsm.decode.inputs import tuning
from jfsm.decode.inputs.constraints import Guide, build_matcher, check_count, fitted_to_prompts, read_guide
from jfsm.decode.inputs.contexts import USUAL_TOKENS, Given, read_given
from jfsm.decode.inputs.healing import Taken, healed, tokens_to_heal, unless_none
from jfsm.decode.inputs.options import Constraints, Options, Prompt
from jfsm.decode.model import AdaptedModel, Model, adapt
from jfsm.processors.chain import read_processors
from jfsm.processors.past_prompt import PastPrompt
from jfsm.tokens import UNREACHABLE, free_text, have_same_tokens, spellings

_MOST_TOKENS = 4096  # of a row with a constraint, without `max_tokens`
MANY_CONSTRAINTS = 128  # More constraints than this are stacked for one window of prompts at a time.

_SAMPLER = {
    "temperature": Range("a finite number, 0 or more", lambda value: (value >= 0) & (value < np.inf)),
    "top_k": Range("an integer, 1 or more", lambda value: value >= 1, np.int32),
    "top_p": Range("a number above 0 and at most 1", lambda value: (value > 0) & (value <= 1)),
    "min_p": Range("a number from 0 to 1", lambda value: (value >= 0) & (value <= 1)),
}

GuideOf: TypeAlias = Callable[[Int[np.ndarray, "n"]], Guide]  # builds the guide of the given prompts


class Call(NamedTuple):
    """A call whose arguments have all been read and checked."""

    model: AdaptedModel
    options: Options
    given: Given
    request: Request
    room: int  # the tokens that a row may write before it needs a larger loop
    guide_of: GuideOf | None  # set if there are too many constraints for `request` to hold them all
    draft_model: AdaptedModel | None
    learnt: list[PyTree]  # what the guessers knew at the end of the last window, if there was one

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
    params: Model, fsm: Constraints, prompt: Prompt, options: Options, resumes: bool = True
) -> Call:
    """Reads and checks a call's arguments.

    `resumes` says that the caller can go on, in a larger loop, with eager rows that have filled their `room`.
    """
    model = adapt(params)
    draft_model = _read_draft_model(model, options["draft_model"]) if "draft_model" in options else None
    given = read_given(model, prompt, options, fsm)
    (count, width), fsm = given.prompts.tokens.shape, fitted_to_prompts(fsm, given, model.vocabulary)
    guide_of = _by_windows(model, fsm, count, options)
    guide = read_guide(None if guide_of else fsm, count, model, options)
    if guide_of:
        given, taken = _check_windows(given, guide_of, options)
    else:
        given, taken = _with_limits(given, guide, options)

    room, left = int(given.max_tokens.max()), (given.bound or UNREACHABLE) - width
    room = room if "max_tokens" in options else min(room, USUAL_TOKENS)
    if room > left and (given.is_traced or not (resumes or model.is_flexible or "max_tokens" not in options)):
        raise _too_long(given, width, room)
    given = healed(given._replace(prompts=tuning.fit_shapes(model, given.prompts, min(room, left))[0]), taken)
    # Each row's own limit keeps it within the context, unless the model counts its padding too.
    room = room if model.is_flexible else min(room, left)
    if not (is_traced(given.unread) or given.unread.all()):
        raise Error(
            "`heal` takes a token from the prompt, which is empty. It cannot take one that the model sampled "
            "from the context, so leave `heal` out."
        )
    given = given._replace(prompts=given.prompts.requiring(given.unread > 0))

    rows = count * options.get("num_samples", 1)
    is_general = resumes and not given.is_traced and tuning.is_general(model, rows)
    if is_general and not guide.tables:
        guide = guide._replace(tables=[free_text(model.vocabulary)])
    # One greedy row is the usual first call, so it keeps the program that is quickest to compile.
    is_general &= rows > 1 or "key" in options or given.taken is not None
    # With healing in it, the general program serves calls that heal and calls that do not.
    if options.get("heal", is_general):
        given = given._replace(taken=taken)
    request = read_request(model, guide, given, options, may_sample="key" in options)
    if is_general and request.keys is None:
        greedy = Sampler(temperature=np.zeros((), np.float32))
        request = request._replace(sampler=greedy, keys=np.zeros((count, 2), np.uint32))
    return Call(model, options, given, request, room, guide_of, draft_model, [])


def _read_draft_model(model: AdaptedModel, given: Model) -> AdaptedModel:
    small = adapt(given, "draft_model")
    if not have_same_tokens(small.vocabulary, model.vocabulary):
        raise UnsupportedError(
            f"`draft_model` has another vocabulary: its {len(small.vocabulary):,} ids do not stand for the "
            f"same text as the {len(model.vocabulary):,} of `params`. Take a model with the same tokenizer."
        )
    for name, each in ("params", model), ("draft_model", small):
        if not each.has_cursors:
            raise UnsupportedError(
                f"`draft_model` needs models that read several tokens in a pass, and `{name}` lacks one of "
                "`new_cache`, `extend`, `commit` and `put`. `jfsm.check_model` says what a model has."
            )
    return small


def _by_windows(model: AdaptedModel, fsm: Constraints, count: int, options: Options) -> GuideOf | None:
    """Returns a builder of guides if the list has too many distinct constraints to stack, or else None."""
    if not (isinstance(fsm, list | tuple) and "batch_size" in options) or is_traced(fsm):
        return None
    each, limits = list(fsm), contextvars.copy_context()
    check_count(len(each), count)

    def guide_of(prompts: Int[np.ndarray, "n"]) -> Guide:
        with quietly():  # The whole run has a bar, and each window would flash another.
            return read_guide([each[n] for n in prompts], len(prompts), model, options, prompts[0])

    def under_limits(prompts: Int[np.ndarray, "n"]) -> Guide:
        """A lazy run builds its windows after the caller's block of `jfsm.limits` has ended."""
        return limits.run(guide_of, prompts)

    return under_limits if len(set(map(id, each))) > MANY_CONSTRAINTS else None


def _check_windows(given: Given, guide_of: GuideOf, options: Options) -> tuple[Given, Taken]:
    """Does `_with_limits` a window of prompts at a time, so that any bad constraint raises before the run."""
    count, parts = len(given.unread), []
    with building():
        for first in track(range(0, count, MANY_CONSTRAINTS), "checking constraints"):
            prompts = np.arange(first, min(first + MANY_CONSTRAINTS, count))
            own, taken = _with_limits(given.take(prompts), guide := guide_of(prompts), options)
            build_matcher(guide, own._replace(taken=unless_none(taken)), options)
            parts.append((own.max_tokens, taken))
    max_tokens, taken = (arrays_for(part).concatenate(part) for part in zip(*parts, strict=True))
    return given._replace(max_tokens=max_tokens), taken


def _with_limits(given: Given, guide: Guide, options: Options) -> tuple[Given, Taken]:
    """Sets each prompt's `max_tokens`, and also returns the token that healing takes from each prompt."""
    limits = np.full(len(given.unread), USUAL_TOKENS) if given.max_tokens is None else given.max_tokens
    if not given.is_traced:
        lengths = np.asarray(given.prompts.mask).sum(axis=1)
        left = (given.bound or UNREACHABLE) - lengths
        if given.max_tokens is None:
            is_usual = guide.is_free | options.get("close_in_budget", False)
            limits = np.minimum(np.where(is_usual, USUAL_TOKENS, _MOST_TOKENS), left.clip(1))
        if (excess := limits - left).max() > 0:
            raise _too_long(given, lengths[excess.argmax()], limits[excess.argmax()])
    given = given._replace(max_tokens=limits.astype(np.int32))
    return given, tokens_to_heal(given, guide, options)


def _too_long(given: Given, length: int, max_tokens: int) -> LimitError:
    if given.max_len is not None:
        return LimitError(
            f"The context is full: its tokens and the prompt's are {length}, and with "
            f"max_tokens={max_tokens} they are past its max_len of {given.max_len}. Give `prefill` a larger "
            "max_len, or lower max_tokens."
        )
    return LimitError(
        f"The prompt's {length} tokens plus max_tokens={max_tokens} are past the model's context_length "
        f"of {given.bound}. Shorten the prompt, or lower max_tokens."
    )


def read_request(
    model: AdaptedModel, guide: Guide, given: Given, options: Options, may_sample: bool
) -> Request:
    """Builds the request. A bad value raises if the host can see it, and else marks its prompts invalid."""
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
    keys = on_host(_split(_read_key(options["key"], count), count=count)) if "key" in options else None
    chain = read_processors(options.get("processors", ()))
    valid += [chain.check(vocabulary), guide.marker is None or NATURAL.holds(guide.marker.think_tokens)]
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
    sampler = Sampler(**values) if may_sample else Sampler()
    pasts = () if given.past is None else (given.past,)
    return Request(given.prompts.requiring(*valid), rules, sampler, keys, given.unread, pasts)


def _read_key(key: Any, prompts: int) -> Key[Array, "*#prompts"]:
    key = gathered(key)
    if getattr(key, "dtype", None) == np.uint32 and key.ndim > 0:
        with contextlib.suppress(TypeError):  # It is refused below.
            key = jax.random.wrap_key_data(key)
    if not (isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)):
        raise Error(f"`key` must be a JAX key or an array of them, such as `jax.random.key(0)`, not {key!r}.")
    if key.shape not in ((), (prompts,)):
        raise Error(f"`key` must be one key, or one for each of {prompts} prompts, not shape {key.shape}.")
    return key


@program()
def _split(key: Key[Array, "*#prompts"], *, count: int) -> UInt32[Array, "prompts 2"]:
    def as_threefry(key: Key[Array, ""]) -> Key[Array, ""]:
        return functools.reduce(
            jax.random.fold_in, jax.random.key_data(key), jax.random.key(0, impl=THREEFRY)
        )

    keys = key.reshape(count) if key.size == count else jax.random.split(key, count)
    return jax.random.key_data(keys if jax.random.key_impl(keys) == THREEFRY else jax.vmap(as_threefry)(keys))
