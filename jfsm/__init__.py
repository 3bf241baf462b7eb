"""Constrained decoding for JAX, in one compiled loop."""

from jfsm import lora, processors
from jfsm._errors import Error, LimitError, UnsatisfiableError, UnsupportedError
from jfsm._limits import limits
from jfsm.automata import Automaton, choice, from_interegular, literal, regex, special, substring, until
from jfsm.decode import (
    Context,
    Finish,
    Generation,
    Model,
    Ranking,
    Scores,
    Stream,
    beam_search,
    check_model,
    generate,
    generate_batches,
    prefill,
    rank_choices,
    score,
    smc,
    stream,
)
from jfsm.grammars import Grammar, from_gbnf
from jfsm.models import bind, load, save
from jfsm.schema import from_lark, json_schema, schema_text
from jfsm.tokens import TokenFSM, Vocabulary, compile, from_token_sequences, stack
from jfsm.tools import tool_calls

__all__ = [
    "Automaton",
    "Context",
    "Error",
    "Finish",
    "Generation",
    "Grammar",
    "LimitError",
    "Model",
    "Ranking",
    "Scores",
    "Stream",
    "TokenFSM",
    "UnsatisfiableError",
    "UnsupportedError",
    "Vocabulary",
    "beam_search",
    "bind",
    "check_model",
    "choice",
    "compile",
    "from_gbnf",
    "from_interegular",
    "from_lark",
    "from_token_sequences",
    "generate",
    "generate_batches",
    "json_schema",
    "limits",
    "literal",
    "load",
    "lora",
    "prefill",
    "processors",
    "rank_choices",
    "regex",
    "save",
    "schema_text",
    "score",
    "smc",
    "special",
    "stack",
    "stream",
    "substring",
    "tool_calls",
    "until",
]
