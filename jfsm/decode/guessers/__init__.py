"""The sources of guesses. Each file is one `Guesser`."""

from jfsm.decode.engine.guesser import Guesser
from jfsm.decode.guessers.common import Common
from jfsm.decode.guessers.copying import copying
from jfsm.decode.guessers.draft_model import DraftModel
from jfsm.decode.guessers.fixed_text import FixedText
from jfsm.decode.guessers.recall import Recall
from jfsm.tokens import Vocabulary


def guessers_for(vocabulary: Vocabulary) -> tuple[Guesser, ...]:
    """Those that need no model of their own."""
    return FixedText(), copying(vocabulary), Recall(), Common()


__all__ = ["DraftModel", "guessers_for"]
