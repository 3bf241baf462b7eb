"""Chooses the prompts to heal, and takes their last token off.

`matchers/healing.py` explains token healing, and makes each row write the taken token's bytes again.
"""

import functools
import inspect
import os
import warnings
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm._errors import UnsupportedError
from jfsm._tracing import arrays_for, is_traced
from jfsm.decode.engine.measuring import Completions
from jfsm.decode.inputs.constraints import Guide
from jfsm.decode.inputs.contexts import Given
from jfsm.decode.inputs.options import Options
from jfsm.decode.prompts import Prompts
from jfsm.matchers import NO_TOKEN
from jfsm.tokens import (
    FREE_START,
    Start,
    Vocabulary,
    is_among,
    spellings,
    token_sizes,
    would_join,
)

Taken: TypeAlias = Int[Array | np.ndarray, "prompts"]  # the token taken from each prompt, or `NO_TOKEN`

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def tokens_to_heal(given: Given, guide: Guide, options: Options) -> Taken:
    if "heal" in options:
        if options["heal"] and guide.begins_with_catalogue:
            raise UnsupportedError(
                "`heal` changes the first tokens, and `from_token_sequences` fixes them. Use `jfsm.choice`."
            )
        return chosen_tokens(given, FREE_START, options["heal"], guide.vocabulary)
    start, max_tokens = guide.start(), given.max_tokens
    taken = chosen_tokens(given, start, None, guide.vocabulary)
    if guide.begins_with_catalogue:
        _warn_of_half_tokens(taken, guide.vocabulary)
        return np.full(len(taken), NO_TOKEN, np.int32)
    # A budget that just holds the shortest match has no token to spare for the prompt's end.
    if options.get("close_in_budget"):
        return _only(taken, start.fewest_tokens < max_tokens)
    return _only(taken, (start.fewest_tokens != max_tokens) | guide.must_cross(taken, max_tokens))


def chosen_tokens(given: Given, start: Start, heal: bool | None, vocabulary: Vocabulary) -> Taken:
    """Returns the token to take from each prompt. If `heal` is None, `start` decides which prompts heal."""
    if heal is None:
        last = last_tokens(given.prompts, vocabulary)
        return _only(last, would_join(last, start, vocabulary) & (given.unread > 1))
    if heal:
        return last_tokens(given.prompts, vocabulary)
    return np.full(len(given.prompts.tokens), NO_TOKEN, np.int32)


def for_strings(given: Given, taken: Taken, heal: bool | None, vocabulary: Vocabulary) -> Taken:
    """Limits healing when strings are scored after a traced prompt.

    Strings are tokenised on the host, which cannot see that prompt's last token. So by default only a space
    is taken.
    """
    if heal is not None or given.prompts.on_host:
        return taken
    return _only(taken, is_among(jnp.asarray(taken), spaces(vocabulary)))


def for_ids(completions: Completions, taken: Taken, heal: bool | None, vocabulary: Vocabulary) -> Taken:
    """Limits healing when ids are scored, since they may come from a sampler that does not heal.

    By default a prompt is healed only if all its completions begin with the bytes of its last token.
    """
    if heal is not None or unless_none(taken) is None:
        return taken
    first, is_written = completions.tokens[:, 0], completions.lengths > 0
    xp, spelled, owed = (
        arrays_for((first, taken)),
        spellings(vocabulary),
        taken.repeat(len(first) // len(taken)),
    )
    spelled = jax.tree.map(xp.asarray, spelled)
    sizes = xp.minimum(spelled.size[first], spelled.size[owed])
    differs = (spelled.window(first) != spelled.window(owed)) & (
        np.arange(spelled.longest)[None] < sizes[:, None]
    )
    spells = ((sizes > 0) & ~differs.any(axis=1)) | ~is_written
    return _only(taken, spells.reshape(len(taken), -1).all(axis=1))


def spaces(vocabulary: Vocabulary) -> tuple[int, ...]:
    return tuple(id_ for id_, token in enumerate(vocabulary.tokens) if token == b" ")


def last_tokens(prompts: Prompts, vocabulary: Vocabulary) -> Taken:
    """Returns each prompt's last token, or `NO_TOKEN` if it is special or is the prompt's only token."""
    last = prompts.tokens[:, -1]
    size = arrays_for(last).asarray(token_sizes(vocabulary))[last]
    return _only(last, (size > 0) & (prompts.mask.sum(axis=1) > 1))


def healed(given: Given, taken: Taken, stays: Bool[Array | np.ndarray, "#prompts"] | bool = False) -> Given:
    """Removes the taken tokens from the prompts. The prompts in `stays` have had theirs removed already."""
    if unless_none(taken) is None:
        return given
    drops = (taken != NO_TOKEN) & arrays_for(stays).logical_not(stays)
    return given._replace(prompts=given.prompts.without_last(drops), unread=given.unread - drops, taken=taken)


def unless_none(taken: Taken) -> Taken | None:
    """Returns `taken`, or None if the host can see that no row heals, so the program needs no healing."""
    return taken if is_traced(taken) or (taken != NO_TOKEN).any() else None


def _only(tokens: Taken, wanted: Bool[Array | np.ndarray, "#prompts"]) -> Taken:
    return arrays_for((tokens, wanted)).where(wanted, tokens, np.int32(NO_TOKEN))


def _warn_of_half_tokens(taken: Taken, vocabulary: Vocabulary) -> None:
    if is_traced(taken) or (taken == NO_TOKEN).all():
        return
    text = (vocabulary.tokens[taken.max()] or b"").decode(errors="replace")
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    _warn_once(
        f"A prompt ends in {text!r}, which this vocabulary would join to the start of a catalogue's items. "
        "Models answer badly after half a token. Move it to the start of each item.",
        frame.f_code.co_filename,
        frame.f_lineno,
        frame.f_globals.get("__name__", ""),
    )


@functools.lru_cache(maxsize=256)
def _warn_once(message: str, file: str, line: int, module: str) -> None:
    """Warns once for each line of the user's code. Python's own record is reset whenever JAX compiles."""
    warnings.warn_explicit(message, UserWarning, file, line, module)
