"""Text to ids, by the tokenizer that a vocabulary was read from."""

from collections.abc import Sequence
from typing import Any

from jfsm._errors import Error
from jfsm.tokens.pieces import backend_of
from jfsm.tokens.vocabulary import Vocabulary


def tokenizer_of(vocabulary: Vocabulary) -> Any:
    """Returns the vocabulary's tokenizer, or None if the vocabulary was made from bytes."""
    return vocabulary._tokenizer


def encoder_digest(vocabulary: Vocabulary) -> str:
    """Tells apart equal vocabularies that turn prompts into different ids."""
    return vocabulary._encoder_digest


def start_id(vocabulary: Vocabulary) -> int | None:
    return vocabulary._bos_id


def special_id(vocabulary: Vocabulary, name: str) -> int | None:
    """The id of the special token of this name, if there is one."""
    check_encodable(name)
    id_ = None if vocabulary._tokenizer is None else backend_of(vocabulary._tokenizer).token_to_id(name)
    return id_ if id_ is not None and vocabulary.tokens[id_] is None else None


def require_tokenizer(vocabulary: Vocabulary) -> Any:
    if vocabulary._tokenizer is None:
        raise Error(
            "This vocabulary has no encoder, so text must be given as token ids. "
            "`Vocabulary.from_tokenizer` makes one that takes strings."
        )
    return vocabulary._tokenizer


def encode(vocabulary: Vocabulary, texts: Sequence[str], add_special_tokens: bool = True) -> list[list[int]]:
    tokenizer = require_tokenizer(vocabulary)
    for text in texts:
        check_encodable(text)
    if not texts:
        return []
    if tokenizer is not backend_of(tokenizer):
        batch = tokenizer(list(texts), add_special_tokens=add_special_tokens, padding=False, truncation=False)
        return batch["input_ids"]
    if tokenizer.padding or tokenizer.truncation:
        tokenizer = vocabulary._tokenizer_without_padding
    return [row.ids for row in tokenizer.encode_batch(list(texts), add_special_tokens=add_special_tokens)]


def encode_prompts(vocabulary: Vocabulary, texts: Sequence[str]) -> list[list[int]]:
    """Encodes with the special tokens that the tokenizer adds, unless a text has the start token already."""
    rows = encode(vocabulary, texts)
    for index, ids in enumerate(rows):
        if len(ids) > 1 and ids[0] == ids[1] and vocabulary.tokens[ids[0]] is None:
            [rows[index]] = encode(vocabulary, [texts[index]], add_special_tokens=False)
    return rows


def check_encodable(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"Text with a lone surrogate (at index {error.start}) cannot be encoded.") from None
