"""The names of a vocabulary's special tokens."""

import functools

from jfsm.tokens.encoding import encoder_digest, tokenizer_of
from jfsm.tokens.pieces import backend_of
from jfsm.tokens.vocabulary import Vocabulary


def special_ids(vocabulary: Vocabulary) -> dict[bytes, int]:
    """By name. Empty if the vocabulary was made from bytes."""
    return _read(vocabulary, encoder_digest(vocabulary))


@functools.lru_cache(maxsize=8)
def _read(vocabulary: Vocabulary, digest: str) -> dict[bytes, int]:
    """`digest` is only part of the cache's key: equal vocabularies may name their tokens differently."""
    if (tokenizer := tokenizer_of(vocabulary)) is None:
        return {}
    name_of = backend_of(tokenizer).id_to_token
    ids = (id_ for id_, token in enumerate(vocabulary.tokens) if token is None)
    return {name.encode(): id_ for id_ in ids if (name := name_of(id_))}
