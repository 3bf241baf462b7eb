"""The names of a vocabulary's special tokens."""

import difflib
import functools
import re
from collections.abc import Iterable

from jfsm._errors import Error
from jfsm.tokens.pieces import backend_of
from jfsm.tokens.text.encoding import encoder_digest, require_tokenizer, tokenizer_of
from jfsm.tokens.vocabulary import Vocabulary


def special_ids(vocabulary: Vocabulary) -> dict[bytes, int]:
    """Returns the id of each special token, by name. It is empty if the vocabulary was made from bytes."""
    return _read(vocabulary, encoder_digest(vocabulary))


def named_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """The tokens that `special` can name: special ones, and those added to the tokenizer as text."""
    return _named(vocabulary, encoder_digest(vocabulary))


def named_id(vocabulary: Vocabulary, name: str) -> int:
    if (id_ := named_ids(vocabulary).get(name)) is not None:
        return id_
    if tokenizer_of(vocabulary) is None:
        hint = "It was made from bytes, so its tokens have no names. Use `Vocabulary.from_tokenizer`."
    elif close := difflib.get_close_matches(name, named_ids(vocabulary), 1):
        hint = f"The nearest is {close[0]!r}. For text, use `jfsm.literal`."
    else:
        hint = "For text, use `jfsm.literal`."
    raise Error(f"The vocabulary has no special token {name!r}. {hint}")


def text_with_names(vocabulary: Vocabulary, ids: Iterable[int]) -> str:
    """Decodes the ids, and writes each special token as its name."""
    names = _names(vocabulary, encoder_digest(vocabulary))
    return b"".join(vocabulary.tokens[id_] or names.get(id_, b"") for id_ in ids).decode(errors="ignore")


def split_at_special(vocabulary: Vocabulary, text: str) -> list[str | int]:
    """Texts, some perhaps empty, and between them the id of each special token that `text` names."""
    ids, pattern = _added(vocabulary, encoder_digest(vocabulary))
    return [ids[part] if index % 2 else part for index, part in enumerate(pattern.split(text))]


@functools.lru_cache(maxsize=8)
def _added(vocabulary: Vocabulary, digest: str) -> tuple[dict[str, int], re.Pattern[str]]:
    """Returns the special tokens that the tokenizer looks for in a text, and a pattern of their names."""
    added = backend_of(require_tokenizer(vocabulary)).get_added_tokens_decoder()
    ids = {token.content: id_ for id_, token in added.items() if vocabulary.tokens[id_] is None}
    return ids, re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")


@functools.lru_cache(maxsize=8)
def _names(vocabulary: Vocabulary, digest: str) -> dict[int, bytes]:
    return {id_: name for name, id_ in special_ids(vocabulary).items()}


@functools.lru_cache(maxsize=8)
def _named(vocabulary: Vocabulary, digest: str) -> dict[str, int]:
    tokenizer = tokenizer_of(vocabulary)
    added = {} if tokenizer is None else backend_of(tokenizer).get_added_tokens_decoder()
    ids = {token.content: id_ for id_, token in added.items() if id_ < len(vocabulary)}
    return ids | {name.decode(): id_ for name, id_ in special_ids(vocabulary).items()}


@functools.lru_cache(maxsize=8)
def _read(vocabulary: Vocabulary, digest: str) -> dict[bytes, int]:
    """`digest` is only part of the cache's key: equal vocabularies may name their tokens differently."""
    if (tokenizer := tokenizer_of(vocabulary)) is None:
        return {}
    name_of = backend_of(tokenizer).id_to_token
    ids = (id_ for id_, token in enumerate(vocabulary.tokens) if token is None)
    return {name.encode(): id_ for id_ in ids if (name := name_of(id_))}
