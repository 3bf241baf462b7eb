"""The bytes that each token stands for."""

import copy
import functools
import hashlib
import operator
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from jaxtyping import Bool

from jfsm._errors import Error
from jfsm.tokens.pieces import Tokenizer, backend_of, definition, read_tokens
from jfsm.tokens.trie import Trie, trie_of_tokens


class Vocabulary:
    """The bytes that each token stands for, and the ids that end a text.

    You rarely need to make one, since `params.vocabulary` holds the model's. A vocabulary that is made from a
    list of bytes has no tokenizer, so prompts for it must be token ids. Two vocabularies are equal, and hash
    alike, if they have the same `tokens` and `eos_ids`. `len(vocabulary)` is the number of tokens.

    Args:
        tokens: `tokens[id]` is that token's bytes, or `None` for a special token.
        eos_ids: The end-of-text id, or several. They count as special tokens whatever their bytes.

    Example:
        >>> jfsm.Vocabulary([b"a", b"b", b"ab", None], eos_ids=3)
        Vocabulary(4 tokens, eos_ids=(3,))
    """

    def __init__(self, tokens: Iterable[bytes | None], eos_ids: int | Iterable[int]) -> None:
        listed = _checked_tokens(tokens)
        self._eos_ids = _as_ids(eos_ids)
        for id_ in self._eos_ids:
            if not 0 <= id_ < len(listed):
                raise Error(
                    f"`eos_ids` holds {id_}, which is outside the vocabulary of {len(listed):,} tokens."
                )
            listed[id_] = None
        self._tokens = tuple(listed)
        lengths = np.array([-1 if token is None else len(token) for token in listed], "<i8")
        content = len(listed).to_bytes(8, "little") + lengths.tobytes() + b"".join(filter(None, listed))
        self._token_digest = hashlib.sha256(content).hexdigest()
        self._tokenizer: Any = None
        self._bos_id: int | None = None

    @staticmethod
    def from_tokenizer(tokenizer: Tokenizer, *, eos_ids: int | Iterable[int] = ()) -> "Vocabulary":
        r"""Reads the vocabulary of a tokenizer from `transformers` or `tokenizers`.

        Each token gets the bytes that it has in the middle of a text:

        - In byte-level BPE, `Ġb` is `b" b"`.
        - In SentencePiece, `▁b` is `b" b"`, and the byte fallback `<0xE2>` is `b"\xe2"`.
        - In WordPiece, `b` is `b" b"`, and `##b` is `b"b"`.
        - A special token, the unknown token and an unused id are `None`.
        - An added token that is not special is plain text, even in a byte-level vocabulary.

        jfsm drops no leading space and tidies no punctuation. With SentencePiece and WordPiece, a pattern for
        a new word should therefore allow a space before it, as in ` ?(yes|no)`.

        Args:
            tokenizer: The tokenizer to read.
            eos_ids: End-of-text ids to add to the tokenizer's own. A bare `tokenizers.Tokenizer` has none of
                its own.

        Raises:
            UnsupportedError: The tokenizer has another kind of decoder, no decoder, or an end-of-word suffix.
                Give its tokens' bytes to `Vocabulary(tokens, eos_ids)` instead.

        Example:
            >>> jfsm.Vocabulary.from_tokenizer(params.tokenizer, eos_ids=0)
            Vocabulary(49,152 tokens, eos_ids=(2, 0))
        """
        backend = backend_of(tokenizer)
        own_eos = getattr(tokenizer, "eos_token_id", None)
        all_eos = _as_ids(() if own_eos is None else own_eos) + _as_ids(eos_ids)
        return _read_tokenizer(_ByIdentity(tokenizer), all_eos, _settings(tokenizer, backend))

    @property
    def tokens(self) -> tuple[bytes | None, ...]:
        """The bytes of each token, indexed by id, with `None` for special tokens."""
        return self._tokens

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The ids of the tokens that end a text."""
        return self._eos_ids

    def __len__(self) -> int:
        return len(self._tokens)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Vocabulary):
            return NotImplemented
        return self._token_digest == other._token_digest and self._eos_ids == other._eos_ids

    def __hash__(self) -> int:
        return hash((self._token_digest, self._eos_ids))

    def __repr__(self) -> str:
        return f"Vocabulary({len(self):,} tokens, eos_ids={self._eos_ids})"

    @functools.cached_property
    def _trie(self) -> Trie:
        return trie_of_tokens(self._tokens)

    @functools.cached_property
    def _encoder_digest(self) -> str:
        """A digest of how prompts are turned into ids, which `==` ignores. Empty without a tokenizer."""
        if self._tokenizer is None:
            return ""
        backend = backend_of(self._tokenizer)
        settings = repr(_settings(self._tokenizer, backend)).encode()
        return hashlib.sha256(definition(backend.model) + settings).hexdigest()

    @functools.cached_property
    def _tokenizer_without_padding(self) -> Any:
        tokenizer = copy.deepcopy(self._tokenizer)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer


@runtime_checkable
class HasVocabulary(Protocol):
    """An object that has a vocabulary, such as a model's `params`."""

    @property
    def vocabulary(self) -> Vocabulary: ...


VocabularyLike: TypeAlias = Vocabulary | Tokenizer | HasVocabulary


def to_vocabulary(source: Any) -> Vocabulary:
    """The vocabulary of a `Vocabulary`, of `params` or of a tokenizer."""
    source = getattr(source, "vocabulary", source)
    if isinstance(source, Vocabulary):
        return source
    if not hasattr(source, "get_vocab"):
        raise Error(f"Expected a `Vocabulary`, a tokenizer or `params`, not {type(source).__name__}.")
    return Vocabulary.from_tokenizer(source)


def have_same_tokens(first: Vocabulary, second: Vocabulary) -> bool:
    """Whether ids stand for the same bytes in both, whatever their end-of-text ids."""
    return first._token_digest == second._token_digest


def longest_token(vocabulary: Vocabulary) -> int:
    """Returns the length of the longest token, in bytes."""
    return len(vocabulary._trie.levels)


def without_bytes(vocabulary: Vocabulary) -> Bool[np.ndarray, "vocab"]:
    """Which tokens are special or empty."""
    return vocabulary._trie.end_node == 0


def _checked_tokens(tokens: Iterable[bytes | None]) -> list[bytes | None]:
    if isinstance(tokens, Mapping) or not isinstance(tokens, Iterable):
        raise Error(
            f"`tokens` must list each id's bytes in order, not be a {type(tokens).__name__}. "
            "For a tokenizer, use `Vocabulary.from_tokenizer`."
        )
    listed = list(tokens)
    if not listed:
        raise Error("A vocabulary needs at least one token.")
    for id_, token in enumerate(listed):
        if token is not None and not isinstance(token, bytes):
            raise Error(f"Token {id_} must be bytes or None, not {token!r}.")
    return listed


def _as_ids(ids: Any) -> tuple[int, ...]:
    try:
        listed = ids if isinstance(ids, Iterable) and getattr(ids, "ndim", None) != 0 else [ids]
        return tuple(dict.fromkeys(map(operator.index, listed)))
    except TypeError:
        raise Error(f"`eos_ids` must be a token id or several, not {ids!r}.") from None


def _settings(tokenizer: Any, backend: Any) -> tuple[Any, ...]:
    """Returns the settings that can change on a loaded tokenizer. They are cheap to read on every call."""
    parts = backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder
    return (
        backend.get_vocab_size(with_added_tokens=False),
        tuple(sorted((id_, t.content, t.special) for id_, t in backend.get_added_tokens_decoder().items())),
        *map(definition, parts),
        *(repr(getattr(tokenizer, name, None)) for name in ("bos_token_id", "chat_template")),
    )


class _ByIdentity:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@functools.lru_cache(maxsize=8)
def _read_tokenizer(key: _ByIdentity, eos_ids: tuple[int, ...], settings: tuple[Any, ...]) -> Vocabulary:
    """`settings` is only part of the cache's key: a tokenizer that has been changed is read again."""
    tokenizer = key.value
    vocabulary = Vocabulary(read_tokens(backend_of(tokenizer)), eos_ids)
    vocabulary._tokenizer = tokenizer
    vocabulary._bos_id = getattr(tokenizer, "bos_token_id", None)
    return vocabulary
