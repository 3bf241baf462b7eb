"""Vocabularies, and the tables that automata become over them."""

from jfsm.tokens.catalogue import from_token_sequences
from jfsm.tokens.compiler import compile, stack
from jfsm.tokens.lowering.classes import token_classes
from jfsm.tokens.token_fsm import TokenFSM
from jfsm.tokens.vocabulary import Vocabulary, to_vocabulary

__all__ = [
    "TokenFSM",
    "Vocabulary",
    "compile",
    "from_token_sequences",
    "stack",
    "to_vocabulary",
    "token_classes",
]
