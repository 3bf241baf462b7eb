"""The names of a vocabulary's special tokens."""

import functools
import re

from jfsm.tokens.pieces import backend_of
from jfsm.tokens.text.encoding import encoder_digest, require_tokenizer, tokenizer_of
from jfsm.tokens.vocabulary import Vocabulary


def special_ids(vocabulary: Vocabulary) -> dict[bytes, int]:
    """By name. Empty if the vocabulary was made from bytes."""
    return _read(vocabulary, encoder_digest(vocabulary))


def split_at_special(vocabulary: Vocabulary, text: str) -> list[str | int]:
    """Texts, some perhaps empty, and between them the id of each special token that `text` names."""
    ids, pattern = _added(vocabulary, encoder_digest(vocabulary))
    return [ids[part] if index % 2 else part for index, part in enumerate(pattern.split(text))]


@functools.lru_cache(maxsize=8)
def _added(vocabulary: Vocabulary, digest: str) -> tuple[dict[str, int], re.Pattern[str]]:
    """Those that the tokenizer looks for in a text."""
    added = backend_of(require_tokenizer(vocabulary)).get_added_tokens_decoder()
    ids = {token.content: id_ for id_, token in added.items() if vocabulary.tokens[id_] is None}
    return ids, re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")


@functools.lru_cache(maxsize=8)
def _read(vocabulary: Vocabulary, digest: str) -> dict[bytes, int]:
    """`digest` is only part of the cache's key: equal vocabularies may name their tokens differently."""
    if (tokenizer := tokenizer_of(vocabulary)) is None:
        return {}
    name_of = backend_of(tokenizer).id_to_token
    ids = (id_ for id_, token in enumerate(vocabulary.tokens) if token is None)
    return {name.encode(): id_ for id_ in ids if (name := name_of(id_))}
