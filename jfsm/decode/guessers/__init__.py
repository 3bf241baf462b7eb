"""The sources of draft tokens for speculative decoding. Each module has one `Guesser`."""

from jfsm.decode.engine.guesser import Guesser
from jfsm.decode.guessers.draft_model import DraftModel
from jfsm.decode.guessers.fixed_text import FixedText
from jfsm.decode.guessers.frequent_tokens import FrequentTokens
from jfsm.decode.guessers.ngram_cache import NgramCache
from jfsm.decode.guessers.prompt_lookup import prompt_lookup
from jfsm.tokens import Vocabulary


def guessers_for(vocabulary: Vocabulary) -> tuple[Guesser, ...]:
    """Returns the guessers that every drafting call uses, which are those that need no draft model."""
    return FixedText(), prompt_lookup(vocabulary), NgramCache(), FrequentTokens()


__all__ = ["DraftModel", "guessers_for"]
