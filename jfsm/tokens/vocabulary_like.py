"""The types of what may stand for a vocabulary."""

from typing import Protocol, TypeAlias, runtime_checkable

from jfsm.tokens.vocabulary import Vocabulary


@runtime_checkable
class Tokenizer(Protocol):
    """A tokenizer of `transformers` or of `tokenizers`."""

    def get_vocab(self) -> dict[str, int]: ...


@runtime_checkable
class HasVocabulary(Protocol):
    """A model's `params`."""

    @property
    def vocabulary(self) -> Vocabulary: ...


VocabularyLike: TypeAlias = Vocabulary | Tokenizer | HasVocabulary
