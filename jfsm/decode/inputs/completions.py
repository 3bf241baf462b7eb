"""The completions that are to be scored, as rows of ids."""

import itertools
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Shaped

from jfsm._errors import Error
from jfsm._meshes import gathered
from jfsm._tracing import arrays_for, is_traced, on_host
from jfsm._values import as_list
from jfsm.decode.engine.measuring import ANY_END, Completions, GivenAs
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
    """Returns the rows, and the number for each prompt, or None if there is no axis of samples."""
    if not have_same_tokens(generation._vocabulary, vocabulary):
        raise Error("This Generation holds ids of another vocabulary. Score its `.text` instead.")
    shape = generation.lengths.shape
    tokens, lengths = generation.tokens.reshape(math.prod(shape), -1), generation.lengths.reshape(-1)
    return Completions(tokens, lengths, GivenAs.GENERATION), _copies(shape, given)


def is_ids(written: Any) -> bool:
    """Whether these completions are numbers or arrays of them, in any nest of lists."""
    if _is_list(written := as_list(written)):
        return all(map(is_ids, written[:1]))
    return isinstance(written, jax.Array) or np.asarray(written).dtype.kind in "biuf"


def read_ids(ids: Any, mask: Any, given: Given, vocabulary: Vocabulary) -> tuple[Completions, int | None]:
    """As `read_generation`, for token ids. Under `jit`, a bad id or mask becomes an id that scores -inf."""
    tokens, real = _padded(ids, "generation")
    if tokens.size and not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise Error(f"The ids in `generation` must be integers, not {tokens.dtype}.")
    shape, width, copies = tokens.shape[:-1], tokens.shape[-1], _copies(tokens.shape[:-1], given)
    xp, places = arrays_for((tokens, mask)), np.broadcast_to(np.arange(width), tokens.shape)
    kept = real if mask is None else _padded(mask, "completion_mask")[0]
    if kept.shape != tokens.shape:
        raise Error(f"`completion_mask` has shape {kept.shape}, but the ids have shape {tokens.shape}.")
    ends = xp.isin(tokens, np.array(vocabulary.eos_ids, int)) & real & (kept != 0)
    kept = xp.where(ends.cumsum(axis=-1) > ends, 0, kept)
    lengths = xp.where(kept != 0, places + 1, 0).max(axis=-1).astype(np.int32)
    inside = places < lengths[..., None]
    has_gap, outside = inside & ((kept != 1) | ~real), inside & ((tokens < 0) | (tokens >= len(vocabulary)))
    if xp is np and (is_bad := has_gap | outside).any():
        *row, place = np.argwhere(is_bad)[0].tolist()
        name = f"Completion {row}" if row else "The completion"
        raise Error(
            f"{name} has a gap in its `completion_mask`, which must be ones and then zeros. Pad on the right."
            if has_gap[*row, place]
            else f"{name} holds the id {tokens[*row, place]}, which is out of range: ids are 0 to "
            f"{len(vocabulary) - 1}. Mark padding with `completion_mask`."
        )
    tokens = xp.where(has_gap | outside, len(vocabulary), xp.where(inside, tokens, 0).astype(np.int32))
    return Completions(tokens.reshape(math.prod(shape), width), lengths.reshape(-1), GivenAs.IDS), copies


def _padded(rows: Any, name: str) -> tuple[Shaped[Any, "*batch width"], Bool[np.ndarray, "*batch width"]]:
    """Ragged rows as one array, which is at least one place wide, and which of its places were given."""
    rows = as_list(gathered(rows))
    if _is_list(rows) and any(not isinstance(row, int) and (_is_list(row) or np.ndim(row)) for row in rows):
        parts = [_padded(row, name) for row in rows]
        if len({array.shape[:-1] for array, _ in parts}) > 1:
            raise Error(f"`{name}` must have the same number of completions for each prompt.")
        width = max(array.shape[-1] for array, _ in parts)
        arrays, given = zip(*([widened(x, width) for x in part] for part in parts), strict=True)
        return arrays_for(arrays).stack(arrays), np.stack(given)
    array = arrays_for(rows).asarray(list(rows) if _is_list(rows) else rows)
    if not array.ndim or not (array.dtype.kind in "biuf" and math.prod(array.shape[:-1])):
        raise Error(f"`{name}` must hold rows of numbers, not {reprlib.repr(rows)}.")
    if not array.size:
        return np.zeros((*array.shape[:-1], 1), np.uint8), np.zeros((*array.shape[:-1], 1), bool)
    if array.dtype.kind in "iu":  # A narrow type may not hold the vocabulary's size.
        array = array.astype(jnp.result_type(int) if is_traced(array) else np.int64)
    return array, np.ones(array.shape, bool)


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype == object)


def widened(rows: Shaped[Any, "*batch given"], width: int) -> Shaped[Any, "*batch width"]:
    return arrays_for(rows).pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, width - rows.shape[-1])])


def read_strings(
    strings: Any, given: Given, taken: Taken, vocabulary: Vocabulary
) -> tuple[Completions, int | None]:
    """As `read_generation`, for strings. Each is tokenised together with its prompt's `taken` token."""
    if isinstance(strings, Mapping):
        raise Error(
            "`generation` cannot be a tokenizer's output. Give its 'input_ids', and its 'attention_mask' as "
            "`completion_mask`."
        )
    texts = np.array(() if is_traced(strings) else strings, object)
    if not texts.size or not all(isinstance(text, str) for text in texts.flat):
        raise Error(
            "`generation` must be a Generation, or completions that are all strings or all token ids: one, a "
            "list of them, or equally long lists of them."
        )
    copies, flat = _copies(texts.shape, given), list(texts.flat)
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
    """Tokenises each text with the bytes of its prompt's taken token in front."""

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
    """Tokenises texts whose taken token is traced, so that the host cannot see it.

    Each text is tokenised both alone and after a space. The device uses the second form if the taken token is
    a space. For any other taken token, it puts that token before the first form.
    """
    alone = encode_following(vocabulary, texts)
    space_ids = spaces(vocabulary)
    spaced = encode_following(vocabulary, texts, [" "] * len(texts)) if space_ids else alone
    form = jnp.where(taken == NO_TOKEN, 0, 1 + is_among(jnp.asarray(taken), space_ids))
    tokens, lengths, _ = _picked([alone, [[0, *ids] for ids in alone], spaced], form)
    return Completions(jnp.asarray(tokens).at[:, 0].set(jnp.where(form == 1, taken, tokens[:, 0])), lengths)


def _picked(forms: list[list[list[int]]], form: Shaped[Array | np.ndarray, "batch"]) -> Completions:
    """Selects, for each row, one of several tokenisations by a traced index."""
    rows = form * len(form) + jnp.arange(len(form))
    return jax.tree.map(lambda array: jnp.asarray(array)[rows], _as_rows(list(itertools.chain(*forms))))


def fit_completions(model: AdaptedModel, given: Given, completions: Completions) -> tuple[Given, Completions]:
    """Rounds the widths up, as `generate` does. A `Generation`'s width seldom varies, so it is kept."""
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
        tokens = widened(tokens, width)
    return given._replace(prompts=prompts), completions._replace(tokens=tokens)


def _copies(shape: tuple[int, ...], given: Given) -> int | None:
    expected = () if given.single else (len(given.prompts.tokens),)
    if shape[: len(expected)] != expected or len(shape) > len(expected) + 1:
        raise Error(
            f"The completions in `generation` have the shape {shape}, but the prompts have the shape "
            f"{expected}. Give one completion for each prompt, or the same number for each."
        )
    return shape[-1] if len(shape) > len(expected) else None
