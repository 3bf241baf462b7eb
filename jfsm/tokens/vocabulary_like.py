"""The types of what may stand for a vocabulary."""

from typing import Protocol, TypeAlias, runtime_checkable

from jfsm.tokens.pieces import Tokenizer
from jfsm.tokens.vocabulary import Vocabulary


@runtime_checkable
class HasVocabulary(Protocol):
    """A model's `params`."""

    @property
    def vocabulary(self) -> Vocabulary: ...


VocabularyLike: TypeAlias = Vocabulary | Tokenizer | HasVocabulary
