"""Prompts in all their forms, as left-padded rows of ids."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jfsm._errors import Error
from jfsm._meshes import gathered
from jfsm._tracing import is_traced
from jfsm.decode.model import Model, Prompts, optional_members, require_model
from jfsm.tokens import Vocabulary, encode, encode_chat, start_id

_FORMS = "a string, chat messages, token ids, or a list of one of those"


class _Ids(NamedTuple):
    size: int
    start: int | None


def read_prompts(params: Model, prompt: Any, mask: Any) -> tuple[Prompts, bool]:
    """The rows, and whether the prompt was a single one, whose results have no batch axis."""
    require_model(params)
    prompt, mask, vocabulary = gathered(prompt), gathered(mask), params.vocabulary
    readable = optional_members(params).num_input_ids or len(vocabulary)
    known = _Ids(min(len(vocabulary), readable), start_id(vocabulary))
    if _is_text(prompt) or (_is_list(prompt) and any(map(_is_text, prompt))):
        if mask is not None:
            raise Error("`prompt_mask` goes with token ids only. Text is padded for you.")
        single = _is_text(prompt)
        return _pad(_encode([prompt] if single else prompt, vocabulary), known), single
    if is_traced((prompt, mask)):
        if _is_list(prompt) and len({jnp.asarray(row).shape for row in prompt}) > 1:
            raise Error("Traced rows of ids must have one width. Pad them, and give a `prompt_mask`.")
        tokens, mask, single = _as_batch(jnp.asarray(prompt), None if mask is None else jnp.asarray(mask))
        return _align_traced(tokens, mask, known), single
    if mask is None and _is_list(prompt) and any(_is_list(row) or np.ndim(row) for row in prompt):
        return _pad([_as_ids(row, ndims=(1,)) for row in prompt], known), False
    tokens, mask, single = _as_batch(
        _as_ids(prompt, ndims=(1, 2)), None if mask is None else _as_array("prompt_mask", mask)
    )
    if not np.isin(mask, (0, 1)).all():
        raise Error("`prompt_mask` must hold booleans, or 0 and 1.")
    return _pad([row[kept != 0] for row, kept in zip(tokens, mask, strict=True)], known), single


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OUT")


def _is_text(value: Any) -> bool:
    """A string or one chat."""
    return isinstance(value, str) or (_is_list(value) and len(value) > 0 and isinstance(value[0], Mapping))


def _encode(texts: Sequence[Any], vocabulary: Vocabulary) -> list[list[int]]:
    if not all(map(_is_text, texts)):
        raise Error(f"`prompt` mixes text with something else. It must be {_FORMS}.")
    strings = [str(text) for text in texts if isinstance(text, str)]
    encoded = iter(encode(vocabulary, strings) if strings else ())
    return [next(encoded) if isinstance(text, str) else encode_chat(vocabulary, list(text)) for text in texts]


def _as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise Error(
            f"`{name}` holds lists of unequal shapes. Rows of ids must be flat, and if they come with a "
            "`prompt_mask`, must all have its width."
        ) from None


def _as_ids(value: Any, ndims: tuple[int, ...]) -> Int[np.ndarray, "..."]:
    ids = _as_array("prompt", value)
    if ids.ndim not in ndims or (ids.size and ids.dtype.kind not in "iu"):
        raise Error(
            f"`prompt` must be {_FORMS}, not a {type(value).__name__} of {ids.dtype} with shape {ids.shape}."
        )
    return ids.astype(np.int64)


def _as_batch(tokens: Any, mask: Any) -> tuple[Any, Any, bool]:
    if tokens.ndim not in (1, 2) or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise Error(
            f"The ids of `prompt` must be Int[T] or Int[B, T], not {tokens.dtype}{list(tokens.shape)}."
        )
    if mask is None:
        mask = np.ones(tokens.shape, bool)
    if mask.shape != tokens.shape:
        raise Error(f"`prompt_mask` has shape {mask.shape}, but the prompt has shape {tokens.shape}.")
    if tokens.ndim == 1:
        return tokens[None], mask[None], True
    if len(tokens) == 0:
        raise Error("The batch of prompts is empty.")
    return tokens, mask, False


def _pad(rows: Sequence[Any], known: _Ids) -> Prompts:
    width = max(1, *map(len, rows))
    tokens = np.zeros((len(rows), width), np.int64)
    mask = np.zeros(tokens.shape, bool)
    for index, row in enumerate(rows):
        if len(row) == 0:
            if known.start is None:
                raise Error(f"Prompt {index} is empty, and the model has no start token to begin from.")
            row = [known.start]
        tokens[index, -len(row) :] = row
        mask[index, -len(row) :] = True
    outside = np.argwhere((tokens < 0) | (tokens >= known.size))
    if len(outside):
        raise Error(
            f"Prompt {outside[0, 0]} holds the id {tokens[tuple(outside[0])]}, which is out of range: "
            f"`prompt` takes ids 0 to {known.size - 1}. Mark padding with `prompt_mask`."
        )
    return Prompts(tokens.astype(np.int32), mask, np.zeros(len(rows), bool))


def _align_traced(
    tokens: Int[Array, "batch width"], given_mask: Int[Array, "batch width"], known: _Ids
) -> Prompts:
    """What `_pad` does, on the device, with invalid rows marked instead of raised."""
    if tokens.shape[1] == 0:
        return _pad([[]] * len(tokens), known)
    mask = jnp.asarray(given_mask, bool)
    invalid = (mask.astype(given_mask.dtype) != given_mask).any(axis=1)
    order = jnp.argsort(mask, axis=1, stable=True)
    tokens, mask = (jnp.take_along_axis(array, order, axis=1) for array in (tokens.astype(jnp.int32), mask))
    in_range = (tokens >= 0) & (tokens < known.size)
    invalid |= (mask & ~in_range).any(axis=1)
    empty = ~mask[:, -1]
    if known.start is None:
        invalid |= empty
    tokens = jnp.where(mask & in_range, tokens, 0)
    last = jnp.where(empty, known.start or 0, tokens[:, -1])
    return Prompts(tokens.at[:, -1].set(last), mask.at[:, -1].set(True), invalid)
