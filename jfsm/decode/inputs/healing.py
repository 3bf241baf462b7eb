"""The end of a prompt: taking its last token back, or warning that it will split a token."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable, Set
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jfsm.decode.model import Prompts
from jfsm.matchers import NO_TOKEN
from jfsm.tokens import Vocabulary, next_bytes, spellings, token_sizes

_PROMPTS_CHECKED = 32
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def last_tokens(prompts: Prompts, vocabulary: Vocabulary) -> Int[Array | np.ndarray, "prompts"]:
    """Those that healing takes back. A special token stays, and so does a prompt's only one."""
    xp: Any = np if prompts.on_host else jnp
    sizes = token_sizes(vocabulary) if prompts.on_host else spellings(vocabulary).size
    last = prompts.tokens[:, -1]
    return xp.where((sizes[last] > 0) & (prompts.mask.sum(axis=1) > 1), last, np.int32(NO_TOKEN))


def without_last(prompts: Prompts, taken: Int[Array | np.ndarray, "prompts"]) -> Prompts:
    xp: Any = np if prompts.on_host else jnp

    def shifted(rows: Any) -> Any:
        return xp.where(taken[:, None] == NO_TOKEN, rows, xp.pad(rows[:, :-1], ((0, 0), (1, 0))))

    return prompts._replace(tokens=shifted(prompts.tokens), mask=shifted(prompts.mask))


def warn_of_split_tokens(
    prompts: Prompts, first_bytes: Callable[[int], Set[int]], vocabulary: Vocabulary, can_heal: bool = True
) -> None:
    """If most of the bytes that may follow a prompt would share a token with its end."""
    if not prompts.on_host:
        return
    for row, token in enumerate(last_tokens(prompts, vocabulary)[:_PROMPTS_CHECKED].tolist()):
        joining = set() if token == NO_TOKEN else next_bytes(vocabulary, token)
        if joining and 2 * len(joining & first_bytes(row)) > len(first_bytes(row)):
            text = (vocabulary.tokens[token] or b"").decode(errors="replace")
            advice = "Pass `heal=True`." if can_heal else "Move it to the start of each item."
            _warn_once(
                f"A prompt ends in {text!r}, which this vocabulary would join to the start of the answer. "
                f"Models answer badly after half a token. {advice}"
            )
            return


def _warn_once(message: str) -> None:
    """For each line of the user's. Python forgets what it has shown whenever JAX compiles."""
    frame: Any = inspect.currentframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    _warn_at(message, frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__", ""))


@functools.lru_cache(maxsize=256)
def _warn_at(message: str, file: str, line: int, module: str) -> None:
    warnings.warn_explicit(message, UserWarning, file, line, module)
