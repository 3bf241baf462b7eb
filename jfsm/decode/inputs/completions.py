"""The completions that are to be scored, as rows of ids."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from jfsm._errors import Error
from jfsm._tracing import is_traced, on_host
from jfsm.decode.engine.replay import ANY_END, Completions
from jfsm.decode.inputs.contexts import Given
from jfsm.decode.inputs.healing import Taken, last_tokens, spaces
from jfsm.decode.inputs.tuning import fit_shapes
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.generation import Generation
from jfsm.matchers import NO_TOKEN
from jfsm.tokens import UNREACHABLE, Vocabulary, encode_following, have_same_tokens, is_among

_MIN_WIDTH = 8


def read_generation(
    generation: Generation, given: Given, vocabulary: Vocabulary
) -> tuple[Completions, int | None]:
    """The rows, and how many each prompt has if they come with an axis for that."""
    if not have_same_tokens(generation._vocabulary, vocabulary):
        raise Error("This Generation holds ids of another vocabulary. Score its `.text` instead.")
    shape = generation.lengths.shape
    rows = Completions(jnp.reshape(generation.tokens, (math.prod(shape), -1)), jnp.ravel(generation.lengths))
    return rows, _copies(shape, len(given.prompts.tokens), given.single)


def read_strings(
    strings: Any, given: Given, taken: Taken, vocabulary: Vocabulary
) -> tuple[Completions, int | None]:
    """As `read_generation`. Each is tokenised together with the token that is `taken` from its prompt."""
    texts = np.array(() if is_traced(strings) else strings, object)
    if not texts.size or not all(isinstance(text, str) for text in texts.flat):
        raise Error(
            "`generation` must be a Generation, a string, a list of strings, or equally long lists of them."
        )
    copies, flat = _copies(texts.shape, len(given.prompts.tokens), given.single), list(texts.flat)
    taken, last = (each.repeat(copies or 1) for each in (taken, last_tokens(given.prompts, vocabulary)))
    if not is_traced(taken):
        return _as_rows(_encode_after(taken.tolist(), flat, vocabulary)), copies
    if is_traced(last):
        return _after_traced(taken, flat, vocabulary), copies
    forms = [encode_following(vocabulary, flat), _encode_after(last.tolist(), flat, vocabulary)]
    return _picked(forms, taken != NO_TOKEN), copies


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


def _after_traced(taken: Taken, texts: list[str], vocabulary: Vocabulary) -> Completions:
    """The host cannot see the token, so each text is tokenised after a space, and alone for any other."""
    alone = encode_following(vocabulary, texts)
    space_ids = spaces(vocabulary)
    spaced = encode_following(vocabulary, texts, [" "] * len(texts)) if space_ids else alone
    form = jnp.where(taken == NO_TOKEN, 0, 1 + is_among(jnp.asarray(taken), space_ids))
    tokens, lengths = _picked([alone, [[0, *ids] for ids in alone], spaced], form)
    return Completions(jnp.asarray(tokens).at[:, 0].set(jnp.where(form == 1, taken, tokens[:, 0])), lengths)


def _picked(forms: list[list[list[int]]], form: Shaped[Array | np.ndarray, "batch"]) -> Completions:
    """Each row in the tokenisation that a traced value chooses."""
    rows = form * len(form) + jnp.arange(len(form))
    return Completions(*(jnp.asarray(array)[rows] for array in _as_rows(list(itertools.chain(*forms)))))


def fit_completions(model: AdaptedModel, given: Given, completions: Completions) -> tuple[Given, Completions]:
    """Rounds the widths up, as `generate` does. That of a `Generation` seldom varies, so it stays."""
    prompts, tokens = given.prompts, completions.tokens
    context = model.kind.context_length or UNREACHABLE
    if prompts.tokens.shape[1] + tokens.shape[1] > context:
        # A model that steps reads every row's padding too. Any other needs each row alone to fit.
        longest = on_host(completions.lengths).reshape(len(given.unread), -1).max(axis=1)
        needed = tokens.shape[1] if model.forward is None else longest
        fits = prompts.mask.sum(axis=1) + needed <= context
        room = context - tokens.shape[1] * (model.forward is None)
        if room > 0 and (is_traced(fits) or fits.all()):
            prompts = Prompts(prompts.tokens[:, -room:], prompts.mask[:, -room:], prompts.invalid)
            return given._replace(prompts=prompts.requiring(fits)), completions
    prompts, width = fit_shapes(model, prompts, tokens.shape[1], _MIN_WIDTH)
    if isinstance(tokens, np.ndarray):
        tokens = np.pad(tokens, ((0, 0), (0, width - tokens.shape[1])))
    return given._replace(prompts=prompts), completions._replace(tokens=tokens)


def _copies(shape: tuple[int, ...], prompts: int, single: bool) -> int | None:
    expected = () if single else (prompts,)
    if shape[: len(expected)] != expected or len(shape) > len(expected) + 1:
        raise Error(
            f"The completions in `generation` have the shape {shape}, but the prompts have the shape "
            f"{expected}. Give one completion for each prompt, or the same number for each."
        )
    return shape[-1] if len(shape) > len(expected) else None
