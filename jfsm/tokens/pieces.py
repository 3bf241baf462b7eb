"""Reads the bytes of each token out of a Hugging Face tokenizer."""

import json
import re
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

from jfsm._errors import Error, UnsupportedError

# Byte-level BPE writes a printable Latin-1 byte as itself, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_TO_LATIN_1 = {0x100 + rank: byte for rank, byte in enumerate(_UNPRINTABLE)}
_TO_LATIN_1 |= dict.fromkeys(_UNPRINTABLE, 0xFFFD)  # outside the alphabet, so encoding must fail
_BYTE_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_WAY_OUT = "Give each token's bytes yourself: `jfsm.Vocabulary(tokens, eos_ids)`."


@runtime_checkable
class Tokenizer(Protocol):
    """A tokenizer of `transformers` or of `tokenizers`."""

    def get_vocab(self) -> dict[str, int]: ...


def backend_of(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` behind a `transformers` tokenizer, or that object itself."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if not hasattr(backend, "get_added_tokens_decoder"):
        raise Error(
            "Expected a `tokenizers.Tokenizer` or a `transformers` tokenizer backed by one, "
            f"not {type(tokenizer).__name__}. {_WAY_OUT}"
        )
    return backend


def definition(part: Any) -> bytes:
    """The JSON of one part of a tokenizer, such as its decoder. Far quicker than `to_str()` of it all."""
    return b"null" if part is None else part.__getstate__()


def read_tokens(backend: Any) -> list[bytes | None]:
    """Each id's bytes in the middle of a text; `None` for special tokens and unused ids."""
    if suffix := getattr(backend.model, "end_of_word_suffix", None):
        raise UnsupportedError(f"The end-of-word suffix {suffix!r} is not supported. {_WAY_OUT}")
    steps = list(_flatten(json.loads(definition(backend.decoder))))
    piece_of = {id_: piece for piece, id_ in backend.get_vocab(with_added_tokens=False).items()}
    added = backend.get_added_tokens_decoder()
    tokens: list[bytes | None] = [None] * (max([*piece_of, *added], default=-1) + 1)

    new = {id_: token.content for id_, token in added.items() if id_ not in piece_of}
    # Added tokens are plain text, never written in the byte-level alphabet.
    plain_steps = [step for step in steps if step["type"] != "ByteLevel"]
    for pieces, their_steps in (piece_of, steps), (new, plain_steps):
        for id_, token in zip(pieces, _decode(list(pieces.values()), their_steps), strict=True):
            tokens[id_] = token

    for id_ in (_unknown_id(backend), *(id_ for id_, token in added.items() if token.special)):
        if id_ is not None:
            tokens[id_] = None
    return tokens


def _flatten(decoder: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if decoder is None:
        raise UnsupportedError(f"The tokenizer has no decoder, so its bytes are unknown. {_WAY_OUT}")
    if decoder["type"] == "Sequence":
        for step in decoder["decoders"]:
            yield from _flatten(step)
    else:
        yield decoder


def _decode(pieces: list[str], steps: list[dict[str, Any]]) -> list[bytes]:
    to_bytes: Any = str.encode
    joined = False  # whether later steps see more than one piece at a time
    for step in steps:
        match step:
            case {"type": "Replace", "pattern": {"String": old}, "content": new} if not joined:
                pieces = [piece.replace(old, new) for piece in pieces]
            case {"type": "Metaspace", "replacement": space} if to_bytes is not _from_byte_level:
                pieces = [piece.replace(space, " ") for piece in pieces]
            case {"type": "WordPiece", "prefix": prefix} if not joined:
                pieces = [p.removeprefix(prefix) if p.startswith(prefix) else " " + p for p in pieces]
            case {"type": "ByteLevel"} if not joined:
                to_bytes, joined = _from_byte_level, True
            case {"type": "ByteFallback"} if not joined:
                to_bytes, joined = _from_byte_fallback, True
            case {"type": "Fuse"}:
                joined = True
            case {"type": "Strip"} if joined:
                pass  # It tidies the ends of a whole text, and a continuation is kept as it is.
            case _:
                raise UnsupportedError(
                    f"The tokenizer's decoder step {step['type']} is not supported: {step}. {_WAY_OUT}"
                )
    return list(map(to_bytes, pieces))


def _from_byte_level(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # As in `tokenizers`, a piece outside the alphabet is plain text.
        return piece.encode()


def _from_byte_fallback(piece: str) -> bytes:
    byte = _BYTE_PIECE.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.encode()


def _unknown_id(backend: Any) -> int | None:
    model = backend.model
    if not hasattr(model, "unk_token"):  # Unigram
        return json.loads(definition(model)).get("unk_id")
    return None if model.unk_token is None else model.token_to_id(model.unk_token)
