"""Text that follows other text, as tokens that spell exactly its bytes.

A tokenizer is made for whole texts: it may put a space in front, normalise, and read a special token's name
as that token. Each of those would change what a continuation says.
"""

import functools
import json
from collections.abc import Iterator, Sequence, Set
from typing import Any

from jfsm._errors import Error
from jfsm.tokens.pieces import backend_of
from jfsm.tokens.text.encoding import check_encodable, encoder_digest, require_tokenizer
from jfsm.tokens.text.special_tokens import split_at_special
from jfsm.tokens.vocabulary import Vocabulary


def encode_continuations(vocabulary: Vocabulary, texts: Sequence[str]) -> list[list[int]]:
    """Tokenises each text as if it stood in the middle of a longer one, without any special token.

    If the tokenizer's own tokens would spell other bytes, as few other tokens as possible replace them.
    """
    require_tokenizer(vocabulary)
    for text in texts:
        check_encodable(text)
    encoder = _encoder(vocabulary, encoder_digest(vocabulary))
    return [
        encoder.mended(text, row.ids)
        for text, row in zip(texts, encoder.tokenizer.encode_batch(list(texts)), strict=True)
    ]


def encode_following(
    vocabulary: Vocabulary, texts: Sequence[str], starts: Sequence[str] = ()
) -> list[list[int]]:
    """As `encode_continuations`, but a special token's name stands for that token.

    Each of `starts` is put before its text, and is always plain text.
    """
    rows = [split_at_special(vocabulary, text) for text in texts]
    for row, start in zip(rows, starts, strict=False):
        row[0] = f"{start}{row[0]}"
    plain = [part for row in rows for part in row if isinstance(part, str)]
    encoded = iter(encode_continuations(vocabulary, plain))
    return [
        [id_ for part in row for id_ in (next(encoded) if isinstance(part, str) else [part])] for row in rows
    ]


class _Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokenizer = _verbatim(backend_of(require_tokenizer(vocabulary)))
        self.bytes_of = {id_: token for id_, token in enumerate(vocabulary.tokens) if token}

    def mended(self, text: str, ids: list[int]) -> list[int]:
        pieces = [self.bytes_of.get(id_, b"") for id_ in ids]
        if all(pieces) and b"".join(pieces) == text.encode():
            return ids
        return self._spell(text, self.bytes_of.keys() & ids)

    @functools.cached_property
    def _id_of(self) -> dict[bytes, int]:
        """Of equal tokens the last wins, as SentencePiece lists its pieces for raw bytes first."""
        return {token: id_ for id_, token in self.bytes_of.items()}

    @functools.cached_property
    def _longest(self) -> int:
        return max(map(len, self._id_of), default=0)

    def _spell(self, text: str, own: Set[int]) -> list[int]:
        """A shortest path over the bytes: the fewest tokens that are not in `own`, then the fewest in all."""
        data = text.encode()
        own_id_of = {self.bytes_of[id_]: id_ for id_ in own}
        best = {0: (0, 0, -1)}  # for the bytes up to here: tokens not in `own`, all tokens, the last token
        for start in range(len(data)):
            if start not in best:
                continue
            others, count, _ = best[start]
            for end in range(start + 1, min(start + self._longest, len(data)) + 1):
                piece = data[start:end]
                if piece in self._id_of:
                    id_ = own_id_of.get(piece, self._id_of[piece])
                    path = others + (id_ not in own), count + 1, id_
                    best[end] = min(best.get(end, path), path)
        if len(data) not in best:
            index = len(data[: max(best)].decode(errors="ignore"))
            raise Error(
                f"No tokens of this vocabulary spell {text[:80]!r}: none fits at index {index}, "
                f"where it has {text[index]!r}."
            )
        ids, end = [], len(data)
        while end:
            ids.append(best[end][2])
            end -= len(self.bytes_of[ids[-1]])
        return ids[::-1]


@functools.lru_cache(maxsize=8)
def _encoder(vocabulary: Vocabulary, digest: str) -> _Encoder:
    """`digest` is only part of the cache's key: equal vocabularies may split a text differently."""
    return _Encoder(vocabulary)


def _verbatim(backend: Any) -> Any:
    """A copy of a tokenizer without the steps that add, drop or change text."""
    fields = json.loads(backend.to_str())
    normalizers = list(filter(_is_undone_by_decoding, _steps(fields["normalizer"], "normalizers")))
    splitters = list(_steps(fields["pre_tokenizer"], "pretokenizers"))
    if any(step["type"] == "Metaspace" for step in splitters):
        # T5 drops the spaces, and then gives each word a prefix in their place.
        splitters = [step for step in splitters if step["type"] != "WhitespaceSplit"]
    for step in splitters:
        if step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"
        elif step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
    for token in fields["added_tokens"]:
        token.update(lstrip=False, rstrip=False)
    fields.update(
        normalizer={"type": "Sequence", "normalizers": normalizers},
        pre_tokenizer={"type": "Sequence", "pretokenizers": splitters},
        post_processor=None,
        padding=None,
        truncation=None,
    )
    tokenizer = type(backend).from_str(json.dumps(fields))
    tokenizer.encode_special_tokens = True  # This means "as plain text".
    return tokenizer


def _steps(part: dict[str, Any] | None, members: str) -> Iterator[dict[str, Any]]:
    if part is not None and part["type"] == "Sequence":
        for member in part[members]:
            yield from _steps(member, members)
    elif part is not None:
        yield part


def _is_undone_by_decoding(normalizer: dict[str, Any]) -> bool:
    """Whether it only writes text in the tokens' alphabet, as with SentencePiece's mark for a space."""
    return normalizer["type"] == "ByteLevel" or normalizer.get("pattern") == {"String": " "}
