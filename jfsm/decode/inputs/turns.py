"""Reads each turn of `score_turns` as `score` would, and joins those that can share a request."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jfsm._errors import Error, raised_by
from jfsm._meshes import gathered
from jfsm._tracing import arrays_for, is_traced, on_host
from jfsm.decode.engine.measuring import Completions
from jfsm.decode.engine.sampling import NO_FILTERS
from jfsm.decode.inputs.completions import widened
from jfsm.decode.inputs.constraints import check_count
from jfsm.decode.inputs.options import Constraints, Options
from jfsm.decode.inputs.remembered import is_sampled_after
from jfsm.decode.inputs.replaying import Sampled, read_sampled
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.generation import Generation
from jfsm.matchers import NO_TOKEN, StopLists
from jfsm.tokens import TokenFSM, has_items, is_from_stack, joined_rows, stack, stack_identity, stacked_rows

_SHARED = "close_in_budget", "include_stop", "think_until", "think_tokens", "processors"


class TurnRows(NamedTuple):
    """One call of `generate`, or several that were joined. Each row belongs to an episode."""

    sampled: Sampled
    prompt: Int[np.ndarray, "rows"]  # each row's, in `sampled.given`
    logprobs: Float[Array | np.ndarray, "rows width"]
    episode: Int[np.ndarray, "rows"]
    number: Int[np.ndarray, "rows"]  # within the episode


class _TurnKind(NamedTuple):
    """Turns of one kind can share a request, since they differ only in what it holds for each prompt."""

    options: str
    structure: Hashable  # of the options
    table: Hashable


def read_turns(model: AdaptedModel, given: Any, options: Options) -> tuple[list[TurnRows], tuple[int, ...]]:
    """Returns the turns, joined into as few groups as possible, and the shape of the batch of episodes."""
    is_nested = _is_list(given) and len(given) > 0 and all(_is_list(x) and not _is_turn(x) for x in given)
    episodes = given if is_nested and any(_is_turn(x) for own in given for x in own) else [given]
    groups: dict[_TurnKind, list[TurnRows]] = {}
    shapes = []
    for index, episode in enumerate(episodes):
        if not (_is_list(episode) and episode and all(map(_is_turn, episode))):
            raise Error(
                f"{'`turns`' if episode is given else f'Episode {index}'} must be a list of one or more "
                "turns, each `(fsm, prompt, generation)`. For several episodes, give a list of such lists."
            )
        for number, (fsm, prompt, generation) in enumerate(episode):
            with raised_by(f"Turn {number}" + f" of episode {index}" * (episode is not given)):
                sampled, logprobs = _read_turn(model, fsm, prompt, generation, options)
                shapes.append(sampled.shape)
                if (rows := len(logprobs)) != math.prod(shapes[0]):
                    raise Error(
                        f"Its Generation has {rows} rows, but the first turn's has {math.prod(shapes[0])}. "
                        "Give `num_turns` for rows that ended early, or a list of turns for each episode."
                    )
            prompt = np.arange(rows) // (rows // len(sampled.given.unread))
            own = TurnRows(sampled, prompt, logprobs, index * rows + np.arange(rows), np.full(rows, number))
            groups.setdefault(_kind(sampled), []).append(own)
    shape = (len(episodes),) * (episodes is given) + shapes[0]
    # They are sorted, so that the same episodes in another order run the same program.
    return [_joined(model, groups[kind]) for kind in sorted(groups, key=lambda kind: kind.options)], shape


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _is_turn(value: Any) -> bool:
    return _is_list(value) and len(value) == 3 and isinstance(value[2], Generation)


def _read_turn(
    model: AdaptedModel, fsm: Constraints, prompt: Any, generation: Generation, options: Options
) -> tuple[Sampled, Float[Array | np.ndarray, "rows width"]]:
    is_own = prompt is None or prompt is generation.prompt_tokens
    generation = on_host(jax.tree.map(gathered, dataclasses.replace(generation, context=None)))
    if is_own and generation.prompt_tokens is None:
        raise Error("Its Generation has lost its `prompt_tokens`, so give the prompt in place of None.")
    sampled = read_sampled(model, fsm, generation.prompt_tokens if is_own else prompt, generation, options)
    given, count = sampled.given, len(sampled.given.unread)
    if rows := len(fsm) if _is_list(fsm) else isinstance(fsm, TokenFSM) and stacked_rows(fsm):  # type: ignore[arg-type]
        check_count(rows, count)
    # An agent's loop appends to its chat or its ids. A turn that kept the list would follow its own answer.
    is_same = is_sampled_after(generation, given.prompts) | (generation.prompt_tokens is None)
    if not (is_traced(is_same) or is_same.all()):
        raise Error(
            "Its prompt is not the one that its Generation was sampled after. If it is a list that has grown "
            "since, keep a copy, as in `list(chat)`. Or give None, which stands for the Generation's own."
        )
    sampled = sampled._replace(given=given._replace(prompts=given.prompts.requiring(is_same)))
    tokens = sampled.completions.tokens
    return sampled, widened(generation.logprobs.reshape(len(tokens), -1), tokens.shape[1])


def _kind(sampled: Sampled) -> _TurnKind:
    leaves, structure = jax.tree.flatten([sampled.options.get(name) for name in _SHARED])
    if is_traced(leaves) or (_is_list(sampled.fsm) and is_traced(sampled.fsm)):
        return _TurnKind("", structure, object())
    options = repr([(np.shape(leaf), np.asarray(leaf).tobytes()) for leaf in leaves])
    return _TurnKind(options, structure, _table_of(sampled.fsm))


def _table_of(fsm: Constraints) -> Hashable:
    """Identifies a table that is not to be stacked with others, such as a catalogue, which may be large.

    Returns None for a constraint that can be stacked.
    """
    if not isinstance(fsm, TokenFSM) or not (is_from_stack(fsm) or has_items(fsm) or is_traced(fsm)):
        return None
    return stack_identity(fsm)


def _joined(model: AdaptedModel, turns: Sequence[TurnRows]) -> TurnRows:
    if len(turns) == 1:
        return turns[0]
    each = [turn.sampled for turn in turns]
    givens, counts = [own.given for own in each], [len(own.given.unread) for own in each]
    lists = list(dict.fromkeys(stops for given in givens for stops in given.stops.lists))
    chosen = [
        arrays_for(stops.chosen).asarray(list(map(lists.index, stops.lists)), np.int32)[stops.chosen]
        for stops in (given.stops for given in givens)
    ]
    taken = [np.full(len(x.unread), NO_TOKEN, np.int32) if x.taken is None else x.taken for x in givens]
    given = givens[0]._replace(
        prompts=joined_prompts([given.prompts for given in givens]),
        unread=concatenated([given.unread for given in givens]),
        max_tokens=concatenated([given.max_tokens for given in givens]),
        stops=StopLists(tuple(lists), concatenated(chosen)),
        taken=None if all(given.taken is None for given in givens) else concatenated(taken),
    )
    sampler = {
        name: concatenated(
            [own.sampler.get(name, np.broadcast_to(off, len(own.completions.tokens))) for own in each]
        )
        for name, off in NO_FILTERS._asdict().items()
        if any(name in own.sampler for own in each)
    }
    fsm = _joined_constraints(model, [own.fsm for own in each], counts)
    completions: Completions = concatenated([own.completions for own in each])
    firsts = np.cumsum(counts) - counts
    rows = [(turn.prompt + first, *turn[2:]) for turn, first in zip(turns, firsts, strict=True)]
    return TurnRows(Sampled(fsm, given, each[0].options, sampler, completions, ()), *concatenated(rows))


def _joined_constraints(model: AdaptedModel, each: list[Any], counts: list[int]) -> Constraints:
    if _table_of(each[0]) is not None:
        return joined_rows(each, counts)
    rows = [x for own, n in zip(each, counts, strict=True) for x in (own if _is_list(own) else [own] * n)]
    distinct = {id(own): own for own in rows}
    if len(distinct) == 1:
        return rows[0]
    # The stack of the distinct ones is the same from batch to batch, so it is built once.
    places = {key: place for place, key in enumerate(distinct)}
    return stack(distinct.values(), model.vocabulary)[np.array([places[id(own)] for own in rows])]


def joined_prompts(parts: Sequence[Prompts]) -> Prompts:
    width = max(part.tokens.shape[1] for part in parts)
    return concatenated([part.widened(width) for part in parts])


def concatenated(parts: Sequence[Any]) -> Any:
    """The rows of pytrees that have one structure. Rows of tokens are padded on the right."""

    def join(*leaves: Any) -> Any:
        if leaves[0].ndim == 2:
            width = max(leaf.shape[1] for leaf in leaves)
            leaves = tuple(widened(leaf, width) for leaf in leaves)
        return arrays_for(leaves).concatenate(leaves)

    return jax.tree.map(join, *parts)
