"""Builds a `Vocabulary` from any tokenizer that tunix accepts."""

from collections.abc import Sequence
from typing import Any

from sentencepiece import SentencePieceProcessor
from tunix.generate.tokenizer_adapter import TokenizerAdapter

from jfsm._errors import Error
from jfsm.tokens import Vocabulary, to_vocabulary, tokenizer_of


def read_vocabulary(source: Any) -> Vocabulary:
    while isinstance(source, TokenizerAdapter):
        source = source.tokenizer
    if isinstance(source, SentencePieceProcessor):
        ends = [source.eos_id()] if source.eos_id() >= 0 else []
        return Vocabulary([_piece(source, id_) for id_ in range(source.get_piece_size())], ends)
    try:
        return to_vocabulary(source)
    except Error as error:
        raise Error(f"{error} For a tokenizer of your own, pass `vocabulary=jfsm.Vocabulary(...)`.") from None


def ending_at(vocabulary: Vocabulary, eos_ids: Sequence[int]) -> Vocabulary:
    """Replaces a vocabulary's end-of-text ids. The result keeps the tokenizer, which names special tokens."""
    if set(eos_ids) == set(vocabulary.eos_ids):
        return vocabulary
    if (tokenizer := tokenizer_of(vocabulary)) is None:
        return Vocabulary(vocabulary.tokens, eos_ids)
    # A `transformers` tokenizer would add its own end-of-text id, but its backend tokenizer has none.
    adds_none = getattr(tokenizer, "eos_token_id", None) in (None, *eos_ids)
    return Vocabulary.from_tokenizer(tokenizer if adds_none else tokenizer.backend_tokenizer, eos_ids=eos_ids)


def _piece(tokenizer: SentencePieceProcessor, id_: int) -> bytes | None:
    if tokenizer.is_control(id_) or tokenizer.is_unknown(id_) or tokenizer.is_unused(id_):
        return None
    piece = tokenizer.id_to_piece(id_)
    return bytes.fromhex(piece[3:5]) if tokenizer.is_byte(id_) else piece.replace("▁", " ").encode()
