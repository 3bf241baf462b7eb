"""The completions that are to be scored, as rows of ids."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jfsm._errors import Error
from jfsm.decode.generation import Generation
from jfsm.tokens import Vocabulary

ANY_END = -1  # stands for all the end-of-text ids together


class Completions(NamedTuple):
    """The rows of one prompt lie together."""

    tokens: Int[Array | np.ndarray, "batch width"]
    lengths: Int[Array | np.ndarray, "batch"]


def read_completions(
    given: Any, prompts: int, single: bool, vocabulary: Vocabulary
) -> tuple[Completions, int | None]:
    """The rows, and how many each prompt has if they come with an axis for that."""
    if isinstance(given, Generation):
        if given._vocabulary._token_digest != vocabulary._token_digest:
            raise Error("This Generation holds ids of another vocabulary. Score its `.text` instead.")
        shape = given.lengths.shape
        copies = _copies(shape, prompts, single)
        rows = jnp.reshape(given.tokens, (math.prod(shape), -1)), jnp.ravel(given.lengths)
        return Completions(*rows), copies
    texts = np.array(given, object)
    if not texts.size or not all(isinstance(text, str) for text in texts.flat):
        raise Error(
            "Completions must be a Generation, a string, a list of strings, or equally long lists of them."
        )
    copies = _copies(texts.shape, prompts, single)
    encoded = vocabulary._encode(list(texts.flat), add_special_tokens=False)
    lengths = np.array([len(ids) + 1 for ids in encoded], np.int32)
    tokens = np.full((len(encoded), lengths.max()), ANY_END, np.int32)
    for row, ids in zip(tokens, encoded, strict=True):
        row[: len(ids)] = ids
    return Completions(tokens, lengths), copies


def _copies(shape: tuple[int, ...], prompts: int, single: bool) -> int | None:
    expected = () if single else (prompts,)
    if shape[: len(expected)] != expected or len(shape) > len(expected) + 1:
        raise Error(
            f"The completions have the shape {shape}, but the prompts have the shape {expected}. "
            "Give one completion for each prompt, or the same number for each."
        )
    return shape[-1] if len(shape) > len(expected) else None
