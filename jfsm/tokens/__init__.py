"""Vocabularies, and the tables that automata become over them."""

from jfsm.tokens.vocabulary import Vocabulary, to_vocabulary

__all__ = ["Vocabulary", "to_vocabulary"]
