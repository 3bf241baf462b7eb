"""The completions that are to be scored, as rows of ids."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from jfsm._errors import Error
from jfsm.decode.engine.replay import ANY_END, Completions
from jfsm.decode.inputs.shapes import fit_shapes
from jfsm.decode.model import Model, Prompts
from jfsm.decode.results.generation import Generation
from jfsm.tokens import Vocabulary, encode, have_same_tokens

_MIN_WIDTH = 8


def read_completions(
    given: Any, prompts: int, single: bool, vocabulary: Vocabulary
) -> tuple[Completions, int | None]:
    """The rows, and how many each prompt has if they come with an axis for that."""
    if isinstance(given, Generation):
        if not have_same_tokens(given._vocabulary, vocabulary):
            raise Error("This Generation holds ids of another vocabulary. Score its `.text` instead.")
        shape = given.lengths.shape
        copies = _copies(shape, prompts, single)
        rows = jnp.reshape(given.tokens, (math.prod(shape), -1)), jnp.ravel(given.lengths)
        return Completions(*rows), copies
    texts = np.array(given, object)
    if not texts.size or not all(isinstance(text, str) for text in texts.flat):
        raise Error(
            "`generation` must be a Generation, a string, a list of strings, or equally long lists of them."
        )
    copies = _copies(texts.shape, prompts, single)
    encoded = encode(vocabulary, list(texts.flat), add_special_tokens=False)
    lengths = np.array([len(ids) + 1 for ids in encoded], np.int32)
    tokens = np.full((len(encoded), lengths.max()), ANY_END, np.int32)
    for row, ids in zip(tokens, encoded, strict=True):
        row[: len(ids)] = ids
    return Completions(tokens, lengths), copies


def fit_completions(params: Model, prompts: Prompts, completions: Completions) -> tuple[Prompts, Completions]:
    """Rounds the widths up, as `generate` does. That of a `Generation` seldom varies, so it stays."""
    tokens = completions.tokens
    prompts, width = fit_shapes(params, prompts, tokens.shape[1], _MIN_WIDTH)
    if isinstance(tokens, np.ndarray):
        tokens = np.pad(tokens, ((0, 0), (0, width - tokens.shape[1])))
    return prompts, completions._replace(tokens=tokens)


def _copies(shape: tuple[int, ...], prompts: int, single: bool) -> int | None:
    expected = () if single else (prompts,)
    if shape[: len(expected)] != expected or len(shape) > len(expected) + 1:
        raise Error(
            f"The completions in `generation` have the shape {shape}, but the prompts have the shape "
            f"{expected}. Give one completion for each prompt, or the same number for each."
        )
    return shape[-1] if len(shape) > len(expected) else None
