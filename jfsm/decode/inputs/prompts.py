"""Prompts in all their forms, as left-padded rows of ids."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jfsm._errors import Error, LimitError, UnsupportedError
from jfsm._meshes import gathered
from jfsm._tracing import is_traced
from jfsm._values import as_list
from jfsm.decode.inputs.options import Options
from jfsm.decode.model import AdaptedModel
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.context import Context
from jfsm.tokens import Vocabulary, encode_following, encode_prompts, start_id
from jfsm.tools import ChatDigest, Conversation, HeldChat

_FORMS = "a string, chat messages, token ids, a tokenizer's output, or a list of one of those"
# What else a tokenizer may give. None of it changes what a causal model reads.
_BOOKKEEPING = {"assistant_masks", "length", "offset_mapping", "special_tokens_mask", "token_type_ids"}


class _Ids(NamedTuple):
    size: int
    start: int | None
    may_be_empty: bool
    context_length: int | None


class PromptRows(NamedTuple):
    prompts: Prompts
    single: bool  # whether it was one prompt, whose results have no batch axis
    chats: Int[np.ndarray, "prompts 3"]  # each one's `ChatDigest`
    chat_options: Sequence[Mapping[str, Any]] = ()  # each one's, with those that its constraint added


def read_prompts(
    model: AdaptedModel,
    prompt: Any,
    options: Options,
    context: Context | None = None,
    may_be_empty: bool = False,
    fsm: Any = None,
) -> PromptRows:
    """Reads any form of prompt into left-padded rows of ids.

    A prompt that follows a context gets no start token, and may be empty. If a chat's constraint in `fsm` has
    tools, their declarations are added to the chat.
    """
    prompt, mask = as_list(prompt), options.get("prompt_mask")
    if isinstance(prompt, Mapping) or (_is_list(prompt) and any(map(_is_encoded, prompt))):
        prompt, mask = _ids_and_mask(prompt, mask)
    chat_options = read_chat_options(options.get("chat_options"), prompt)
    prompt, mask, vocabulary = gathered(prompt), gathered(mask), model.vocabulary
    readable = model.kind.num_input_ids or len(vocabulary)
    known = _Ids(
        min(len(vocabulary), readable),
        start_id(vocabulary),
        may_be_empty or context is not None,
        model.kind.context_length,
    )
    if _is_text(prompt) or (_is_list(prompt) and any(map(_is_text, prompt))):
        if mask is not None:
            raise Error("`prompt_mask` goes with token ids only. Text is padded for you.")
        single = _is_text(prompt)
        texts = [prompt] if single else prompt
        encoded, chats, used = zip(*_encode(texts, vocabulary, chat_options, context, fsm), strict=True)
        return PromptRows(_pad(list(encoded), known), single, np.array(chats, np.int32), used)
    if is_traced((prompt, mask)):
        if _is_list(prompt) and len({jnp.asarray(row).shape for row in prompt}) > 1:
            raise Error("Traced rows of ids must have one width. Pad them, and give a `prompt_mask`.")
        tokens, mask, single = _as_batch(jnp.asarray(prompt), None if mask is None else jnp.asarray(mask))
        return _without_chats(_align_traced(tokens, mask, known), single)
    if _is_rows(prompt) and (mask is None or (_is_rows(mask) and len(mask) == len(prompt))):
        masks = [None] * len(prompt) if mask is None else mask
        rows = [_unmasked(ids, kept, ndims=(1,))[0][0] for ids, kept in zip(prompt, masks, strict=True)]
        return _without_chats(_pad(rows, known), False)
    rows, single = _unmasked(prompt, mask, ndims=(1, 2))
    return _without_chats(_pad(rows, known), single)


def _without_chats(prompts: Prompts, single: bool) -> PromptRows:
    return PromptRows(prompts, single, np.full((len(prompts.tokens), len(ChatDigest())), 0, np.int32))


def has_chat(prompt: Any) -> bool:
    return _is_chat(prompt := as_list(prompt)) or (_is_list(prompt) and any(map(_is_chat, prompt)))


def count_texts(prompt: Any) -> int:
    return 1 if _is_text(prompt := as_list(prompt)) or not _is_list(prompt) else len(prompt)


def _unmasked(ids: Any, mask: Any, ndims: tuple[int, ...]) -> tuple[list[Int[np.ndarray, "_length"]], bool]:
    tokens, mask, single = _as_batch(
        _as_ids(ids, ndims), None if mask is None else _as_array("prompt_mask", mask)
    )
    if not np.isin(mask, (0, 1)).all():
        raise Error("`prompt_mask` must hold booleans, or 0 and 1.")
    return [row[kept != 0] for row, kept in zip(tokens, mask, strict=True)], single


def _ids_and_mask(prompt: Any, mask: Any) -> tuple[Any, Any]:
    """Takes apart a tokenizer's output, or a list with one for each row."""
    rows = [prompt] if isinstance(prompt, Mapping) else prompt
    for row in rows:
        if not _is_encoded(row):
            raise Error(
                f"`prompt` must be {_FORMS}. A tokenizer's output has 'input_ids', and a chat is a list of "
                "messages, even if there is only one."
            )
        if unknown := row.keys() - {"input_ids", "attention_mask"} - _BOOKKEEPING:
            raise Error(
                f"`prompt` has {min(map(repr, unknown))}, which jfsm cannot give to a model. "
                "Keep only 'input_ids' and 'attention_mask'."
            )
    ids, masks = [row["input_ids"] for row in rows], [row.get("attention_mask") for row in rows]
    if all(own is None for own in masks):
        return ids[0] if isinstance(prompt, Mapping) else ids, mask
    if mask is not None:
        raise Error("`prompt` has its own 'attention_mask', so it takes no `prompt_mask`.")
    if any(own is None for own in masks):
        raise Error("Either every row of `prompt` has an 'attention_mask', or none does.")
    return (ids[0], masks[0]) if isinstance(prompt, Mapping) else (ids, masks)


def read_chat_options(options: Any, prompt: Any) -> list[Mapping[str, Any]]:
    """Returns the chat template's options for each prompt."""
    count = count_texts(prompt)
    each: list[Any] = [
        {} if own is None else own for own in (options if _is_list(options) else [options] * count)
    ]
    if not all(isinstance(own, Mapping) and all(isinstance(name, str) for name in own) for own in each):
        raise Error(
            "`chat_options` must be a dict of the chat template's arguments, or one for each prompt, "
            f"not {options!r}."
        )
    if any(each) and not has_chat(prompt):
        raise Error("`chat_options` go to the chat template, but `prompt` holds no chat messages.")
    if any(each) and len(each) != count:
        raise Error(f"`chat_options` has {len(each)} dicts for {count} prompts. Give one, or one for each.")
    return each if any(each) else [{}] * count


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OUT")


def _is_rows(value: Any) -> bool:
    return _is_list(value) and any(_is_list(row) or np.ndim(row) for row in value)


def _is_encoded(value: Any) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value


def _is_chat(value: Any) -> bool:
    return _is_list(value) and len(value) > 0 and isinstance(value[0], Mapping)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) or _is_chat(value)


def _encode(
    texts: Sequence[Any],
    vocabulary: Vocabulary,
    chat_options: list[Mapping[str, Any]],
    context: Context | None,
    fsm: Any,
) -> Iterator[tuple[list[int], ChatDigest, Mapping[str, Any]]]:
    if not all(map(_is_text, texts)):
        raise Error(f"`prompt` mixes text with something else. It must be {_FORMS}.")
    strings = [str(text) for text in texts if isinstance(text, str)]
    encode = encode_prompts if context is None else encode_following
    encoded = iter(encode(vocabulary, strings) if strings else ())
    for row, text in enumerate(texts):
        if isinstance(text, str):
            yield next(encoded), ChatDigest(), chat_options[row]
            continue
        # A list of constraints that has the wrong length is refused later.
        constraint = fsm[row % len(fsm)] if isinstance(fsm, list | tuple) and fsm else fsm
        chat = Conversation(vocabulary, list(text), chat_options[row], constraint)
        held = None if context is None else _held(context, row)
        yield chat.encode(held), chat.digest(held), chat.options


def _held(context: Context, row: int) -> HeldChat:
    if is_traced(fields := (context.tokens, context.lengths, context._chat)):
        raise UnsupportedError("Chat messages cannot follow a traced context. Give text or ids.")
    tokens, length, chat = (np.asarray(field)[row % len(field)].tolist() for field in fields)
    return HeldChat(tokens[:length], ChatDigest(*chat[:3]), *chat[3:])


def _as_array(name: str, value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:
        raise Error(
            f"`{name}` holds lists of unequal shapes. Rows of ids must be flat, and a `prompt_mask` must "
            "have their shape."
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
    if width > (known.context_length or width):  # Padding every row to it could take all the memory.
        name = f"Prompt {np.argmax(list(map(len, rows)))}" if len(rows) > 1 else "The prompt"
        raise LimitError(
            f"{name} has {width:,} tokens, which is past the model's context_length of "
            f"{known.context_length}. Shorten it."
        )
    tokens = np.zeros((len(rows), width), np.int64)
    mask = np.zeros(tokens.shape, bool)
    for index, row in enumerate(rows):
        if len(row) == 0 and not known.may_be_empty:
            if known.start is None:
                raise Error(f"Prompt {index} is empty, and the model has no start token to begin from.")
            row = [known.start]
        tokens[index, width - len(row) :] = row
        mask[index, width - len(row) :] = True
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
    tokens, empty = jnp.where(mask & in_range, tokens, 0), ~mask[:, -1]
    if known.may_be_empty:
        return Prompts(tokens, mask, invalid)
    if known.start is None:
        invalid |= empty
    last = jnp.where(empty, known.start or 0, tokens[:, -1])
    return Prompts(tokens.at[:, -1].set(last), mask.at[:, -1].set(True), invalid)
