"""Finds the prefixes that a batch's prompts share, so that each is read once and stored once.

It looks for two levels: a prefix of all the prompts, such as a system prompt, and then prefixes of groups,
such as a document with several questions.
"""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Int

from jfsm._sizes import round_up
from jfsm._tracing import is_traced
from jfsm.decode.engine.reading import Level, Past, members_of
from jfsm.decode.engine.request import Request
from jfsm.decode.inputs import tuning
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts

_SHORTEST_PREFIX = 16
_MOST_PADDING = 4  # Groups are padded to the largest. If that multiplies the rows by more, they get copies.

Counts: TypeAlias = Int[np.ndarray, "_n"]


class Sharing(NamedTuple):
    levels: tuple[Level, ...]
    request: Request  # with what is still unread after them
    held: int  # the most tokens of a prompt that lie in no shared cache
    unread: int  # the most that are still to be read


class _Groups(NamedTuple):
    """Runs of sorted prompts that have a common prefix."""

    starts: Counts
    sizes: Counts  # how many prompts each has
    tokens: Counts  # the length of each group's common prefix


def shared_prefixes(
    model: AdaptedModel, request: Request, copies: int, may_fork: bool, slots: int | None, given_width: int
) -> Sharing:
    """Makes a level for the prefix of all the prompts, and one for those of groups, if each saves enough."""
    prompts, (count, width) = request.prompts, request.prompts.tokens.shape
    contexts = max((len(jax.tree.leaves(past.cache)[0]) for past in request.pasts), default=0)
    if not prompts.on_host:
        unread = min(given_width + 2, width)  # A context's cache lacks up to two tokens.
        if not (may_fork and contexts == 1 and tuning.is_worth_forking(width, (slots or count * copies) - 1)):
            return Sharing((), request, width, unread)
        past = dataclasses.replace(request.pasts[0], is_shared=True)
        return Sharing((), request._replace(pasts=(past,)), unread, unread)

    lengths: Any = prompts.mask.sum(axis=1)
    # The cache of a context's failed row must not stand in for a sound row with the same tokens. If
    # the host cannot see which have failed, the rows of a context stay apart.
    valid = np.full(count, contexts < 2) if is_traced(prompts.invalid) else ~np.asarray(prompts.invalid)
    levels, unread, shared = [], np.asarray(request.unread), np.zeros(count, int)
    order, common = _in_order(prompts, np.flatnonzero(valid))
    for is_root in (True, False) if model.is_flexible and len(order) > 1 else ():
        read = lengths - unread
        groups = _groups(common, lengths[order] - 1, 0 if is_root else _best_cut(common))
        rows, first = round_up(len(groups.starts), per_doubling=4), order[groups.starts]
        row = np.full(count, rows, np.int32)
        row[order] = np.arange(len(first)).repeat(groups.sizes)
        own = (groups.tokens - shared[first]).max()
        gained = groups.tokens[row[order]] - read[order]
        is_even = slots is None and rows * groups.sizes.max() <= _MOST_PADDING * count
        saved_rows = (slots or len(order) * copies) - rows
        forks = may_fork and (is_root or is_even) and tuning.is_worth_forking(own, saved_rows)
        is_new = is_root or 1 < len(first) <= min(len(order) - 1, 2 * (slots or count))
        pays = forks or tuning.is_worth_reading_once(gained.sum() - gained[groups.starts].sum())
        if not (is_new and pays and own >= _SHORTEST_PREFIX and gained.min() >= 0):
            continue
        first, tokens = np.resize(first, rows), np.resize(groups.tokens, rows)
        ends = (np.arange(width)[None] - (lengths[first] - tokens)[:, None]).clip(0)
        texts = np.take_along_axis(prompts.tokens[first], ends, 1)
        left = (tokens - read[first]).astype(np.int32)
        past = Past(None, row % rows, bool(forks), _members(row, rows, groups.sizes.max()) if forks else None)
        max_len, chunk = tuning.cache_length(model, rows, own, True), tuning.chunk(model, rows, left.max())
        levels.append(Level(texts, left, first, past, max_len, chunk))
        unread = np.where(valid, lengths - tokens[past.row], 1).astype(np.int32)
        shared = lengths - unread if forks else shared
    return Sharing(
        tuple(levels), request._replace(unread=unread), int((lengths - shared).max()), int(unread.max())
    )


def scoring_levels(model: AdaptedModel, request: Request, rows: int, tokens: int) -> tuple[Level, ...]:
    """Returns levels that hold each prompt without its last token, or none if the rows share too little.

    A gradient cannot pass through a loop of unknown length, so each level is read in one pass.
    """
    prompts, (count, width) = request.prompts, request.prompts.tokens.shape
    if not model.can_fork(width + tokens):
        return ()
    request = request._replace(unread=prompts.mask.sum(axis=1, dtype=np.int32))
    levels, request, held, unread = shared_prefixes(model, request, rows // count, True, None, width)
    if not (levels or tuning.is_worth_reading_once(held * (rows - count))):
        return ()

    def rounded(size: int) -> int:
        return min(round_up(size, 16, per_doubling=2), width)

    each, shorter = np.arange(count), prompts.widened(width + 1).tokens[:, :-1]
    chunks = [rounded(int(level.unread.max())) for level in levels] + [rounded(unread)]
    levels += (Level(shorter, request.unread - 1, each, Past(None, each, True), rounded(held), 0),)
    return tuple(
        dataclasses.replace(level, tokens=level.tokens[:, -chunk:], chunk=chunk)
        for level, chunk in zip(levels, chunks, strict=True)
    )


def prompts_per_document(prompts: Prompts) -> int | None:
    """Returns the mean number of prompts that share a long document, or None if they share none."""
    order, common = _in_order(prompts, np.arange(len(prompts.tokens)))
    if len(order) < 2:
        return None
    groups = _groups(common, np.full(len(order), common.max()), _best_cut(common))
    each, own = len(order) // len(groups.starts), np.median(groups.tokens) - common.min()
    return each if each > 1 and tuning.is_worth_reading_once(own * (each - 1)) else None


def _members(row: Counts, rows: int, largest: int) -> Int[np.ndarray, "rows group"] | None:
    is_in_order = len(row) % rows == 0 and (row == np.arange(len(row)) // (len(row) // rows)).all()
    return None if rows == 1 or is_in_order else np.asarray(members_of(row, rows, round_up(largest)))


def _in_order(prompts: Prompts, chosen: Counts) -> tuple[Counts, Counts]:
    """Sorts the chosen prompts. Returns their order, and how many tokens each shares with the next.

    A prompt's last token never counts as shared.
    """
    places, lengths = np.arange(prompts.tokens.shape[1])[None], prompts.mask.sum(axis=1)[:, None]
    texts = np.take_along_axis(np.asarray(prompts.tokens), (places - lengths) % places.size, axis=1)
    texts = np.where(places < lengths - 1, texts, -1)
    order = np.array(sorted(chosen, key=lambda row: texts[row].tobytes()), int)
    return order, ((texts[order[1:]] != texts[order[:-1]]) | (texts[order[1:]] < 0)).argmax(axis=1)


def _groups(common: Counts, lengths: Counts, cut: int) -> _Groups:
    """Groups neighbours that share at least `cut` tokens. A prompt alone has the prefix in `lengths`."""
    is_joined = np.append(False, common >= cut)
    starts = np.flatnonzero(~is_joined)
    tokens = np.minimum.reduceat(np.where(is_joined, np.append(0, common), lengths), starts)
    return _Groups(starts, np.diff(starts, append=len(lengths)), tokens)


def _best_cut(common: Counts) -> int:
    """Returns the `cut` whose groups save the most tokens, beyond those that all the prompts share."""
    read = common.min()

    def saved(cut: int) -> int:
        groups = _groups(common, np.full(len(common) + 1, common.max()), cut)
        return int((groups.sizes - 1) @ (groups.tokens - read))

    return max((read + (_SHORTEST_PREFIX << n) for n in range(16)), key=saved)
