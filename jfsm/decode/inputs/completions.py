"""The completions that are to be scored, as rows of ids."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jfsm._errors import Error
from jfsm._tracing import is_traced
from jfsm._values import read_flag
from jfsm.decode.engine.replay import ANY_END, Completions
from jfsm.decode.inputs.healing import last_tokens
from jfsm.decode.inputs.shapes import fit_shapes
from jfsm.decode.model import Model, Prompts, optional_members
from jfsm.decode.results.generation import Generation
from jfsm.matchers import NO_TOKEN
from jfsm.tokens import Vocabulary, encode_following, have_same_tokens, is_among

_MIN_WIDTH = 8


def read_completions(
    given: Any, prompts: Prompts, single: bool, heal: bool, vocabulary: Vocabulary
) -> tuple[Completions, int | None]:
    """The rows, and how many each prompt has if they come with an axis for that."""
    heal = read_flag("heal", heal)
    if isinstance(given, Generation):
        if not have_same_tokens(given._vocabulary, vocabulary):
            raise Error("This Generation holds ids of another vocabulary. Score its `.text` instead.")
        shape = given.lengths.shape
        copies = _copies(shape, len(prompts.tokens), single)
        tokens = given.tokens if heal else _unless_healed(given)
        return Completions(jnp.reshape(tokens, (math.prod(shape), -1)), jnp.ravel(given.lengths)), copies
    texts = np.array(() if is_traced(given) else given, object)
    if not texts.size or not all(isinstance(text, str) for text in texts.flat):
        raise Error(
            "`generation` must be a Generation, a string, a list of strings, or equally long lists of them."
        )
    copies, flat = _copies(texts.shape, len(prompts.tokens), single), list(texts.flat)
    if not heal:
        return _as_rows(encode_following(vocabulary, flat)), copies
    taken = last_tokens(prompts, vocabulary).repeat(copies or 1)
    if isinstance(taken, np.ndarray):
        return _as_rows(_encode_after(taken.tolist(), flat, vocabulary)), copies
    return _after_traced(taken, flat, vocabulary), copies


def _unless_healed(given: Generation) -> Int[Array, "*batch width"]:
    """A healed row's tokens do not follow the prompt as given. Traced, it gets ids that score -inf."""
    if is_traced(given._healed):
        return jnp.where(given._healed[..., None] > 0, ANY_END - 1, given.tokens)
    if np.asarray(given._healed).any():
        raise Error("This Generation was made with `heal=True`, so it must be scored with it too.")
    return given.tokens


def _as_rows(encoded: Sequence[Sequence[int]]) -> Completions:
    lengths = np.array([len(ids) + 1 for ids in encoded], np.int32)
    tokens = np.full((len(encoded), lengths.max()), ANY_END, np.int32)
    for row, ids in zip(tokens, encoded, strict=True):
        row[: len(ids)] = ids
    return Completions(tokens, lengths)


def _encode_after(taken: list[int], texts: list[str], vocabulary: Vocabulary) -> list[list[int]]:
    """Each text together with the token that was taken from its prompt."""

    def split(token: int) -> tuple[list[int], str]:
        try:
            return [], "" if token == NO_TOKEN else (vocabulary.tokens[token] or b"").decode()
        except UnicodeDecodeError:  # A tokenizer cannot be given part of a character.
            return [token], ""

    kept, starts = zip(*map(split, taken), strict=True)
    return [
        first + rest for first, rest in zip(kept, encode_following(vocabulary, texts, starts), strict=True)
    ]


def _after_traced(taken: Int[Array, "batch"], texts: list[str], vocabulary: Vocabulary) -> Completions:
    """The host cannot see the token, so each text is tokenised after a space, and alone for any other."""
    alone = encode_following(vocabulary, texts)
    spaces = [id_ for id_, token in enumerate(vocabulary.tokens) if token == b" "]
    spaced = encode_following(vocabulary, texts, [" "] * len(texts)) if spaces else alone
    rows = _as_rows([*alone, *([0, *ids] for ids in alone), *spaced])
    form = jnp.where(taken == NO_TOKEN, 0, 1 + is_among(taken, tuple(spaces)))
    tokens, lengths = (jnp.asarray(array)[form * len(texts) + jnp.arange(len(texts))] for array in rows)
    return Completions(tokens.at[:, 0].set(jnp.where(form == 1, taken, tokens[:, 0])), lengths)


def fit_completions(
    params: Model, prompts: Prompts, completions: Completions, has_context: bool
) -> tuple[Prompts, Completions]:
    """Rounds the widths up, as `generate` does. That of a `Generation` seldom varies, so it stays."""
    tokens = completions.tokens
    room = (optional_members(params).context_length or 0) - tokens.shape[1]
    if has_context and not prompts.on_host and room > 0:  # A traced context is as wide as it may ever be.
        fits = prompts.mask.sum(axis=1) <= room
        prompts = prompts._replace(tokens=prompts.tokens[:, -room:], mask=prompts.mask[:, -room:]).requiring(
            fits
        )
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
