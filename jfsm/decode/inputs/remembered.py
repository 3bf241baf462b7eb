"""Stores a call's options in its `Generation`, and reads them back so that `score` uses the same ones."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PyTree

from jfsm._errors import Error, LimitError
from jfsm._programs import program
from jfsm._tracing import arrays_for, is_traced, on_host
from jfsm._trees import array_bytes
from jfsm._values import NATURAL
from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.inputs.call import Call
from jfsm.decode.inputs.contexts import Given
from jfsm.decode.inputs.healing import healed, last_tokens
from jfsm.decode.inputs.options import Options, Prompt
from jfsm.decode.inputs.prompts import count_texts, has_chat, read_prompts
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.context import Context
from jfsm.decode.results.generation import Generation, SampledWith, StaticOptions
from jfsm.matchers import NO_TOKEN, StopLists

_MOST_PROCESSOR_BYTES = 1 << 27  # of all the rows' copies


def sampled_with(call: Call) -> SampledWith:
    """Collects the options to store. `results/unpad.py` later gives each row its copy."""
    options, given = call.options, call.given
    processors, think_until = tuple(options.get("processors", ())), options.get("think_until")
    size = sum(array_bytes(processors)) * call.size * call.copies
    texts = [(repr(own or None), own or None) for own in given.chat_options or [{}]]
    distinct = dict(texts)
    places = {text: place for place, text in enumerate(distinct)}
    sampler = call.request.sampler if "key" in options else Sampler()
    each = {
        # Greedy rows report probabilities at a temperature of 1.
        "temperature": np.float32(1),
        **{name: value for name, value in sampler._asdict().items() if value is not None},
        "max_tokens": given.max_tokens,
        "stop_at": given.stops.chosen,
        "chat_options": np.resize(np.array([places[text] for text, _ in texts], np.int32), call.size),
        "context_lengths": given.context_lengths,
        "chat": given.chats[:, 1],  # the digest of its messages
    }
    shared = {
        "think_tokens": NATURAL.read("think_tokens", options["think_tokens"])
        if "think_tokens" in options
        else None,
        "processors": processors if size <= _MOST_PROCESSOR_BYTES else None,
    }
    static = StaticOptions(
        given.stops.lists,
        options.get("include_stop", True),
        think_until if think_until is None or isinstance(think_until, str) else int(think_until),
        options.get("close_in_budget", False),
        _copied(list(distinct.values())),
        tuple(distinct),
    )
    return SampledWith(each, shared, static)


def _copied(value: Any) -> Any:
    """Copies the lists and dicts, which the caller may change later.

    A deep copy would not do, since a tool may be a method of any object.
    """
    if isinstance(value, Mapping):
        return {name: _copied(each) for name, each in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def stored_options(
    generation: Generation, prompt: Prompt, given: Options
) -> tuple[Options, Bool[Array | np.ndarray, ""]]:
    """Returns the options for `score`: those that were given, and the generation's for the others.

    Also returns whether the rows agree on the options that must be the same for all of them.
    """
    stored = _stored(generation)
    if stored.shared["processors"] is None and "processors" not in given:
        raise LimitError(
            f"This Generation could not keep its processors, since a copy for each row would take over "
            f"{_MOST_PROCESSOR_BYTES:,} bytes. Pass them again, as `processors=`."
        )
    shared = {name: value for name, value in stored.shared.items() if name not in given}
    agree: Any = np.True_
    if jax.tree.leaves(shared):
        shared, agree = _first_row(shared, generation.lengths)
    if not (is_traced(agree) or agree):
        raise Error(
            "The rows of this Generation were sampled with different `processors` or `think_tokens`, and one "
            "call takes one of each. Score them apart."
        )
    shared |= {
        name: getattr(stored.static, name) for name in ("close_in_budget", "include_stop", "think_until")
    }
    if has_chat(prompt) and "chat_options" not in given:
        chats, chosen = stored.static.chat_options, on_host(stored.each["chat_options"])
        if len(chats) > 1 and (is_traced(chosen) or chosen.size % count_texts(prompt)):
            raise Error("This Generation's rows had `chat_options` of their own. Pass those of these chats.")
        shared["chat_options"] = (
            [chats[n] for n in chosen.reshape(count_texts(prompt), -1)[:, 0]] if chats[1:] else chats[0]
        )
    return {name: value for name, value in shared.items() if value is not None} | dict(given), agree


def stored_sampler(generation: Generation, options: Options) -> dict[str, Any]:
    """Returns each row's stored temperature and filters, without those that `options` replaces."""
    each = _stored(generation).each
    return {x: on_host(each[x]).reshape(-1) for x in Sampler._fields if x in each and x not in options}


def had_context(generation: Generation) -> bool:
    return _stored(generation).each["context_lengths"] is not None


def is_sampled_after(generation: Generation, prompts: Prompts) -> Bool[Array | np.ndarray, "prompts"]:
    """Whether each prompt is the one that its rows read. False if the generation has lost its prompts."""
    count, tokens, mask = len(prompts.tokens), generation.prompt_tokens, generation.prompt_mask
    if tokens is None or mask is None:
        return np.zeros(count, bool)
    own = (arrays_for(x).asarray(x).reshape(count, -1, x.shape[-1])[:, 0] for x in (tokens, mask))
    sampled = Prompts._make((*own, prompts.invalid))
    return _ends_with(sampled, prompts) & (sampled.mask.sum(axis=1) == prompts.mask.sum(axis=1))


def _stored(generation: Generation) -> SampledWith:
    assert generation._sampled_with is not None
    return generation._sampled_with


def as_sampled(
    model: AdaptedModel, prompt: Prompt, given: Given, generation: Generation, options: Options
) -> Given:
    """The prompts as the generation's rows read them: after their context, and without a healed token.

    The caller may also have given `generation.prompt_tokens`, or another prompt altogether.
    """
    stored = _stored(generation)
    count, axes = len(given.prompts.tokens), np.ndim(generation.lengths)

    def by_prompt(leaf: Any) -> Any:
        return arrays_for(leaf).asarray(leaf).reshape(count, -1, *leaf.shape[axes:])

    if "max_tokens" not in options:
        given = given._replace(max_tokens=by_prompt(stored.each["max_tokens"])[:, 0])
    if "stop_at" not in options:
        given = given._replace(
            stops=StopLists(stored.static.stop_lists, by_prompt(stored.each["stop_at"])[:, 0])
        )
    prompts, lengths = given.prompts, stored.each["context_lengths"]
    every = by_prompt(generation._taken)
    taken = every[:, 0]
    if generation.prompt_tokens is not None:  # The caller may have dropped them, to join generations.
        tokens, mask = (by_prompt(leaf)[:, 0] for leaf in (generation.prompt_tokens, generation.prompt_mask))
        sampled = Prompts(tokens, mask, prompts.invalid)
        if lengths is not None and "context" not in options:
            follows = _follows_context(model, prompt, options, sampled, taken, by_prompt(lengths)[:, 0])
            chats = by_prompt(stored.each["chat"])[:, 0]
            prompts = sampled.where(follows | ((chats != 0) & (chats == given.chats[:, 1])), prompts)
    elif lengths is not None and "context" not in options:
        raise Error("This Generation followed a context, and has lost its `prompt_tokens`. Pass `context=`.")
    stays = is_sampled_after(generation, prompts) | (prompts.tokens[:, -1] != taken)
    prompts = prompts.requiring(prompts.mask[:, -1])

    agree = (every == taken[:, None]).all(axis=1)
    if not (is_traced(agree) or agree.all()):
        raise Error("Only some of a prompt's rows in this Generation were healed. Score them apart.")
    if options.get("heal"):
        last, is_healed = last_tokens(prompts, model.vocabulary), taken != NO_TOKEN
        taken, stays = arrays_for((taken, last)).where(is_healed, taken, last), stays & is_healed
    elif "heal" in options:
        if not is_traced(taken) and (taken != NO_TOKEN).any():
            raise Error("This Generation was healed, so its tokens spell the prompt's end. Leave `heal` out.")
        return given._replace(prompts=prompts.requiring(every.max(axis=1) == NO_TOKEN))
    return healed(given._replace(prompts=prompts.requiring(agree)), taken, stays)


def _follows_context(
    model: AdaptedModel, prompt: Prompt, options: Options, sampled: Prompts, taken: Any, context_lengths: Any
) -> Bool[Array | np.ndarray, "prompts"]:
    """Whether each prompt is the one that was given after a context, which `sampled` begins with."""
    xp, width, lengths = arrays_for(sampled), sampled.tokens.shape[1], sampled.mask.sum(axis=1)
    places = xp.minimum((width - lengths)[:, None] + np.arange(width + 1)[None], width)
    held = xp.take_along_axis(xp.column_stack([sampled.tokens, taken]), places, axis=1)
    unused: Any = None
    no_chats: Any = np.zeros((len(taken), 6), np.int32)
    context = Context(
        held, context_lengths, unused, unused, no_chats, None, unused, None, model.vocabulary, True
    )
    # A chat is the whole chat, so if it does not follow the context, it is read as it stands.
    with contextlib.suppress(Error):
        own = read_prompts(model, prompt, options, context).prompts
        is_healed, own_lengths = taken != NO_TOKEN, own.mask.sum(axis=1)
        ends_alike = ~is_healed | (own_lengths == 0) | (own.tokens[:, -1] == taken)
        fills_up = context_lengths + own_lengths == lengths + is_healed
        return ends_alike & fills_up & _ends_with(sampled, own.without_last(is_healed))
    return np.zeros(len(taken), bool)


def _ends_with(whole: Prompts, end: Prompts) -> Bool[Array | np.ndarray, "prompts"]:
    width = min(whole.tokens.shape[1], end.tokens.shape[1])
    return ((whole.tokens[:, -width:] == end.tokens[:, -width:]) | ~end.mask[:, -width:]).all(axis=1)


@program()
def _first_row(tree: PyTree, like: Array) -> tuple[PyTree, Bool[Array, ""]]:
    """The first row of each leaf, and whether all the others equal it."""
    rows = jax.tree.map(lambda leaf: leaf.reshape(math.prod(like.shape), *leaf.shape[like.ndim :]), tree)
    same = [((leaf == leaf[:1]) | (leaf != leaf)).all() for leaf in jax.tree.leaves(rows)]
    return jax.tree.map(lambda leaf: leaf[0], rows), jnp.stack(same).all()
