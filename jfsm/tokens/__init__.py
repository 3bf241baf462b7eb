"""Vocabularies, and the tables that automata become over them.

What only other packages need from a `Vocabulary` or a `TokenFSM` is a function here, and not a method.
"""

from jfsm.tokens.catalogue import from_token_sequences
from jfsm.tokens.chats import encode_chat
from jfsm.tokens.compiler import compile, stack
from jfsm.tokens.continuations import encode_continuations
from jfsm.tokens.encoding import encode, encode_prompts, encoder_digest, special_id, start_id, tokenizer_of
from jfsm.tokens.host_table import NO_ITEM, UNREACHABLE, HostTable
from jfsm.tokens.lowering.classes import token_classes
from jfsm.tokens.token_fsm import (
    State,
    TokenFSM,
    fewest_tokens,
    is_among,
    is_constrained,
    stacked_rows,
    table_from_host,
    with_eos_ids,
)
from jfsm.tokens.vocabulary import Vocabulary, have_same_tokens, longest_token, to_vocabulary, without_bytes
from jfsm.tokens.vocabulary_like import VocabularyLike

__all__ = [
    "NO_ITEM",
    "UNREACHABLE",
    "HostTable",
    "State",
    "TokenFSM",
    "Vocabulary",
    "VocabularyLike",
    "compile",
    "encode",
    "encode_chat",
    "encode_continuations",
    "encode_prompts",
    "encoder_digest",
    "fewest_tokens",
    "from_token_sequences",
    "have_same_tokens",
    "is_among",
    "is_constrained",
    "longest_token",
    "special_id",
    "stack",
    "stacked_rows",
    "start_id",
    "table_from_host",
    "to_vocabulary",
    "token_classes",
    "tokenizer_of",
    "with_eos_ids",
    "without_bytes",
]
