"""What a `Generation` remembers of its call: writing that down, and reading it back for `score`."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jfsm._errors import Error, LimitError
from jfsm._meshes import on_mesh
from jfsm._tracing import arrays_for, is_traced
from jfsm._values import NATURAL, read_flag
from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.inputs.constraints import read_stops
from jfsm.decode.inputs.given import Given
from jfsm.decode.inputs.healing import healed, last_tokens
from jfsm.decode.inputs.options import Options, Prompt
from jfsm.decode.inputs.prompts import has_chat, read_prompts
from jfsm.decode.model import Model, Prompts
from jfsm.decode.results.context import Context
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.sampled_with import SampledWith, StaticOptions
from jfsm.decode.results.unpad import Inputs
from jfsm.matchers import NO_TOKEN

_MOST_PROCESSOR_BYTES = 1 << 27  # of all the rows' copies


def inputs_to_keep(given: Given, sampler: Sampler, options: Options, rows: int) -> Inputs:
    """Of options that have been checked. `rows` counts those of the whole run."""
    processors = tuple(options.processors or ())
    size = sum(np.size(leaf) * jax.typeof(leaf).dtype.itemsize for leaf in jax.tree.leaves(processors))
    think_until, think_tokens = options.think_until, options.think_tokens
    static = StaticOptions(
        stop_at=tuple(stop.decode() for stop in read_stops(options.stop_at)),
        include_stop=bool(options.include_stop),
        think_until=think_until if think_until is None or isinstance(think_until, str) else int(think_until),
        max_tokens=options.max_tokens,
        close_in_budget=bool(options.close_in_budget),
        chat_options=_copied(options.chat_options or None),
        chat_options_text=repr(options.chat_options or None),
    )
    values = {name: value for name, value in sampler._asdict().items() if value is not None}
    sampled_with = SampledWith(
        sampler={"temperature": np.float32(1)} | values,  # Greedy rows report probabilities at 1.
        context_lengths=given.context_lengths,
        think_tokens=None if think_tokens is None else NATURAL.read("think_tokens", think_tokens),
        processors=processors if rows * size <= _MOST_PROCESSOR_BYTES else None,
        static=static,
    )
    return Inputs(given.prompts, sampled_with)


def _copied(value: Any) -> Any:
    """Only the lists and dicts, which the caller may change later. A tool may be a method of any object."""
    if isinstance(value, Mapping):
        return {name: _copied(each) for name, each in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def with_stored_options(
    generation: Generation, prompt: Prompt, given: dict[str, Any]
) -> tuple[dict[str, Any], Bool[Array | np.ndarray, ""]]:
    """The options of a call to `score`, with the generation's in place of those that it left out.

    Also whether the rows agree on the options that must be the same for all.
    """
    stored = generation._sampled_with
    assert stored is not None
    static = stored.static
    assert static is not None
    if stored.processors is None and "processors" not in given:
        raise LimitError(
            f"This Generation could not keep its processors, since a copy for each row would take over "
            f"{_MOST_PROCESSOR_BYTES:,} bytes. Pass them again, as `processors=`."
        )
    shared = {name: getattr(stored, name) for name in ("think_tokens", "processors") if name not in given}
    agree: Any = np.True_
    if jax.tree.leaves(shared):
        shared, agree = _first_row(shared, generation.lengths)
    if not (is_traced(agree) or agree):
        raise Error(
            "The rows of this Generation were sampled with different `processors` or `think_tokens`, and one "
            "call takes one of each. Score them apart."
        )
    return shared | {
        "max_tokens": static.max_tokens,
        "close_in_budget": static.close_in_budget,
        "stop_at": static.stop_at,
        "include_stop": static.include_stop,
        "think_until": static.think_until,
        "chat_options": static.chat_options if has_chat(prompt) else None,
    } | given, agree


def with_stored_sampler(sampler: Sampler, generation: Generation, options: Options) -> Sampler:
    """Each row keeps its own temperature and filters, unless the call gives others."""
    assert generation._sampled_with is not None
    stored = generation._sampled_with.sampler.items()
    return sampler._replace(
        **{name: _flat(value) for name, value in stored if getattr(options, name) is None}
    )


def had_context(generation: Generation) -> bool:
    return generation._sampled_with is not None and generation._sampled_with.context_lengths is not None


def as_sampled(
    params: Model, prompt: Prompt, given: Given, generation: Generation, options: Options
) -> Given:
    """The prompts as the generation's rows read them: after their context, and without a healed token.

    The caller may also have given `generation.prompt_tokens`, or another prompt altogether.
    """
    assert generation._sampled_with is not None
    count, axes = len(given.prompts.tokens), np.ndim(generation.lengths)

    def by_prompt(leaf: Any) -> Any:
        return arrays_for(leaf).asarray(leaf).reshape(count, -1, *leaf.shape[axes:])

    prompts, lengths = given.prompts, generation._sampled_with.context_lengths
    every = by_prompt(generation._taken)
    taken, is_sampled = every[:, 0], np.False_
    if generation.prompt_tokens is not None:  # The caller may have dropped them, to join generations.
        tokens, mask = (by_prompt(leaf)[:, 0] for leaf in (generation.prompt_tokens, generation.prompt_mask))
        sampled = Prompts(tokens, mask, prompts.invalid)
        if lengths is not None and options.context is None:
            follows = _follows_context(params, prompt, options, sampled, taken, by_prompt(lengths)[:, 0])
            prompts = sampled.where(follows, prompts)
        is_sampled = _ends_with(sampled, prompts) & (mask.sum(axis=1) == prompts.mask.sum(axis=1))
    elif lengths is not None and options.context is None:
        raise Error("This Generation followed a context, and has lost its `prompt_tokens`. Pass `context=`.")
    prompts, stays = prompts.requiring(prompts.mask[:, -1]), is_sampled | (prompts.tokens[:, -1] != taken)

    agree = (every == taken[:, None]).all(axis=1)
    if not (is_traced(agree) or agree.all()):
        raise Error("Only some of a prompt's rows in this Generation were healed. Score them apart.")
    if options.heal is not None and read_flag("heal", options.heal):
        last, is_healed = last_tokens(prompts, params.vocabulary), taken != NO_TOKEN
        taken, stays = arrays_for((taken, last)).where(is_healed, taken, last), stays & is_healed
    elif options.heal is not None:
        if not is_traced(taken) and (taken != NO_TOKEN).any():
            raise Error("This Generation was healed, so its tokens spell the prompt's end. Leave `heal` out.")
        return given._replace(prompts=prompts.requiring(every.max(axis=1) == NO_TOKEN))
    return healed(given._replace(prompts=prompts.requiring(agree)), taken, stays)


def _follows_context(
    params: Model, prompt: Prompt, options: Options, sampled: Prompts, taken: Any, context_lengths: Any
) -> Bool[Array | np.ndarray, "prompts"]:
    """Whether each prompt is the one that was given after a context, which `sampled` begins with."""
    xp, width, lengths = arrays_for(sampled), sampled.tokens.shape[1], sampled.mask.sum(axis=1)
    places = xp.minimum((width - lengths)[:, None] + np.arange(width + 1)[None], width)
    held = xp.take_along_axis(xp.column_stack([sampled.tokens, taken]), places, axis=1)
    unused: Any = None
    context = Context(held, context_lengths, unused, unused, None, unused, None, params.vocabulary, True)
    # A chat is the whole chat, so if it does not follow the context, it is read as it stands.
    with contextlib.suppress(Error):
        own, _ = read_prompts(params, prompt, options.prompt_mask, options.chat_options, context)
        is_healed, own_lengths = taken != NO_TOKEN, own.mask.sum(axis=1)
        ends_alike = ~is_healed | (own_lengths == 0) | (own.tokens[:, -1] == taken)
        fills_up = context_lengths + own_lengths == lengths + is_healed
        return ends_alike & fills_up & _ends_with(sampled, own.without_last(is_healed))
    return np.zeros(len(taken), bool)


def _ends_with(whole: Prompts, end: Prompts) -> Bool[Array | np.ndarray, "prompts"]:
    width = min(whole.tokens.shape[1], end.tokens.shape[1])
    return ((whole.tokens[:, -width:] == end.tokens[:, -width:]) | ~end.mask[:, -width:]).all(axis=1)


def _flat(leaf: Any) -> Any:
    return arrays_for(leaf).asarray(leaf).reshape(-1)


@jax.jit
@on_mesh
def _first_row(tree: PyTree, like: Array) -> tuple[PyTree, Bool[Array, ""]]:
    """The first row of each leaf, and whether all the others equal it."""
    rows = jax.tree.map(lambda leaf: leaf.reshape(math.prod(like.shape), *leaf.shape[like.ndim :]), tree)
    same = [((leaf == leaf[:1]) | (leaf != leaf)).all() for leaf in jax.tree.leaves(rows)]
    return jax.tree.map(lambda leaf: leaf[0], rows), jnp.stack(same).all()
