"""From turns to `Episodes`. Shapes are rounded up, so that the batches of a training run share programs."""

from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from jfsm._errors import Error
from jfsm._sizes import round_up
from jfsm._tracing import arrays_for, is_traced, on_host
from jfsm.decode.engine.episodes import BLOCK_ROWS, Episodes, Passes, Places, Turns
from jfsm.decode.engine.reading import Level
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.inputs.options import Options
from jfsm.decode.inputs.sharing import scoring_levels
from jfsm.decode.inputs.transcripts import TurnLayout
from jfsm.decode.inputs.turns import TurnRows, concatenated, joined_prompts, read_turns
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts

_MIN_WIDTH = 16


def pack(model: AdaptedModel, turns: Any, num_turns: Any, options: Options) -> Episodes:
    for name in options.keys() - {"processors"}:
        if np.ndim(options[name]):
            raise Error(f"`{name}` must be one value, for all the turns.")
    groups, shape = read_turns(model, turns, options)
    prompts = joined_prompts([group.sampled.given.prompts.take(group.prompt) for group in groups])
    completions, logprobs, episode, number = concatenated(
        [(group.sampled.completions, *group[2:]) for group in groups]
    )
    counts, order = np.bincount(episode), np.lexsort((number, episode))
    present = number < _read_num_turns(num_turns, counts, shape)[episode]
    layout = TurnLayout(
        prompts.take(order), jax.tree.map(lambda x: x[order], completions), present[order], counts
    )
    requests = [_request(model, group) for group in groups]
    passes, places, levels = _passes(model, layout, requests[0])

    # Each group's turns are scored together. `_source` says where each token's scores will lie among those of
    # all the groups.
    ends, sorted_row = np.cumsum([len(group.prompt) for group in groups]), order.argsort()
    packed, sources, size = [], [], 0
    for group, request, end in zip(groups, requests, ends, strict=True):
        rows = np.arange(end - len(group.prompt), end)
        own = jax.tree.map(lambda x, rows=rows: x[sorted_row[rows]], places)
        packed.append(_rounded(model, group, request, own, present[rows]))
        sources.append(size + np.arange(len(rows)) * packed[-1].completions.tokens.shape[1])
        size += packed[-1].completions.tokens.size

    tokens, lengths, mask, turn, column = layout.transcripts()
    xp = arrays_for((mask, logprobs))
    row = xp.asarray(order)[turn]
    fields = {
        "tokens": tokens,
        "mask": mask,
        "turn": xp.where(mask, xp.asarray(number)[row], -1).astype(np.int32),
        "lengths": lengths,
        "sampled_logprobs": xp.where(mask, xp.asarray(logprobs)[row, column], 0),
        "_source": (xp.asarray(np.concatenate(sources))[row] + column).astype(np.int32),
    }
    return Episodes(
        **{name: field.reshape(shape + field.shape[1:]) for name, field in fields.items()},
        _turns=tuple(packed),
        _passes=passes,
        _levels=levels,
        _vocabulary=model.vocabulary,
        _members=model.kind.members,
    )


def _read_num_turns(
    value: Any, counts: Int[np.ndarray, "episodes"], shape: tuple[int, ...]
) -> Int[Array | np.ndarray, "episodes"]:
    if value is None:
        return counts
    given = arrays_for(value).asarray(value)
    if given.dtype.kind not in "iu" or given.shape not in (shape, counts.shape):
        raise Error(
            f"`num_turns` must have an integer for each episode, of shape {shape}, not {given.dtype} of "
            f"{given.shape}."
        )
    given = given.reshape(-1)
    if not is_traced(given) and (is_bad := (given < 0) | (given > counts)).any():
        row = is_bad.argmax()
        raise Error(f"`num_turns` is {given[row]} for episode {row}, which has {counts[row]} turns.")
    return given


def _request(model: AdaptedModel, group: TurnRows) -> Request:
    """Returns the group's request with a prompt for each row, padded to a round number of rows."""
    count = len(group.prompt)
    rows = np.arange(round_up(count, per_doubling=4 if count <= BLOCK_ROWS else 1)).clip(max=count - 1)
    request = group.sampled.request(model)
    sampler = jax.tree.map(lambda x: x[rows] if x.ndim else x, request.sampler)
    return request._replace(sampler=Sampler()).take(group.prompt[rows])._replace(sampler=sampler)


def _passes(
    model: AdaptedModel, layout: TurnLayout, request: Request
) -> tuple[Passes | None, Places, tuple[Level, ...]]:
    """Lays out the passes. Their common prefixes become levels, if that saves enough work."""
    if model.can_fork(0) and not layout.is_traced:
        passes, places = layout.passes(keeps_prompts=True, is_exact=False)
        prompts, (_, rows, width) = Prompts(*(x[0] for x in passes.prompts)), passes.rest.tokens.shape
        fits = prompts.tokens.shape[1] + width <= (model.kind.context_length or np.inf)
        if fits and (levels := scoring_levels(model, request._replace(prompts=prompts), rows, width)):
            return passes, places, levels
    passes, places = layout.passes(keeps_prompts=False, is_exact=model.kind.needs_exact_shapes)
    return passes if model.forward else None, places, ()


def _rounded(model: AdaptedModel, group: TurnRows, request: Request, places: Places, present: Any) -> Turns:
    completions, count = group.sampled.completions, len(request.unread)
    tokens, lengths = completions.tokens, on_host(completions.lengths * present)
    if not is_traced(lengths):
        tokens = tokens[:, : round_up(max(lengths.max(), 1), _MIN_WIDTH)]
    if model.forward and not group.sampled.options.get("processors"):  # Nothing else reads these prompts.
        prompts = request.prompts
        request = request._replace(
            prompts=Prompts(prompts.tokens[:, -1:], prompts.mask[:, -1:], prompts.invalid)
        )

    def padded(leaf: Any) -> Any:
        spare = [(0, count - len(leaf))] + [(0, 0)] * (leaf.ndim - 1)
        return arrays_for(leaf).pad(leaf, spare).astype(np.int32)

    return Turns(
        request, *jax.tree.map(padded, (completions._replace(tokens=tokens, lengths=lengths), places))
    )
