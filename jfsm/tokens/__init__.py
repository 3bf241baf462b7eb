"""Vocabularies, and the token tables that automata are compiled to.

`Vocabulary` and `TokenFSM` are public classes. So whatever only jfsm's other packages need from them is a
function here, and not a method.
"""

from jfsm.tokens.boundaries import (
    FREE_START,
    Start,
    joins_every_byte,
    start_of_table,
    start_of_texts,
    would_join,
)
from jfsm.tokens.catalogue import from_token_sequences
from jfsm.tokens.compiler import compile, free_text, stack, stack_from
from jfsm.tokens.frames import Stack
from jfsm.tokens.host_table import NO_ITEM, UNREACHABLE, HostTable
from jfsm.tokens.lowering.classes import token_classes
from jfsm.tokens.spellings import Spellings, spellings, token_sizes
from jfsm.tokens.suffixes import Suffixes, suffixes
from jfsm.tokens.text.chats import check_chat, is_continued, rest_after_turn, rest_of_chat, write_chat
from jfsm.tokens.text.continuations import encode_continuations, encode_following
from jfsm.tokens.text.control_tokens import as_data, escape_chat
from jfsm.tokens.text.encoding import (
    check_encodable,
    encode,
    encode_prompts,
    encoder_digest,
    special_id,
    start_id,
    tokenizer_of,
)
from jfsm.tokens.text.escaped_text import ESCAPE, encode_escaped
from jfsm.tokens.text.special_tokens import named_ids, special_ids, text_with_names
from jfsm.tokens.token_fsm import (
    State,
    TokenFSM,
    fewest_tokens,
    has_frames,
    has_items,
    is_among,
    is_constrained,
    is_from_stack,
    joined_rows,
    stack_identity,
    stacked_rows,
    table_from_host,
    with_eos_ids,
    with_equal_states,
)
from jfsm.tokens.vocabulary import (
    Vocabulary,
    VocabularyLike,
    have_same_tokens,
    longest_token,
    to_vocabulary,
    without_bytes,
)

__all__ = [
    "ESCAPE",
    "FREE_START",
    "NO_ITEM",
    "UNREACHABLE",
    "HostTable",
    "Spellings",
    "Stack",
    "Start",
    "State",
    "Suffixes",
    "TokenFSM",
    "Vocabulary",
    "VocabularyLike",
    "as_data",
    "check_chat",
    "check_encodable",
    "compile",
    "encode",
    "encode_continuations",
    "encode_escaped",
    "encode_following",
    "encode_prompts",
    "encoder_digest",
    "escape_chat",
    "fewest_tokens",
    "free_text",
    "from_token_sequences",
    "has_frames",
    "has_items",
    "have_same_tokens",
    "is_among",
    "is_constrained",
    "is_continued",
    "is_from_stack",
    "joined_rows",
    "joins_every_byte",
    "longest_token",
    "named_ids",
    "rest_after_turn",
    "rest_of_chat",
    "special_id",
    "special_ids",
    "spellings",
    "stack",
    "stack_from",
    "stack_identity",
    "stacked_rows",
    "start_id",
    "start_of_table",
    "start_of_texts",
    "suffixes",
    "table_from_host",
    "text_with_names",
    "to_vocabulary",
    "token_classes",
    "token_sizes",
    "tokenizer_of",
    "with_eos_ids",
    "with_equal_states",
    "without_bytes",
    "would_join",
    "write_chat",
]
