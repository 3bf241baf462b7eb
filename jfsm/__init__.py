"""Constrained decoding for JAX, in one compiled loop."""

from jfsm._errors import Error, LimitError, UnsatisfiableError, UnsupportedError
from jfsm._limits import limits
from jfsm.automata import Automaton, choice, from_interegular, regex
from jfsm.decode import Finish, Generation, Model, generate
from jfsm.models import bind, load
from jfsm.schema import json_schema
from jfsm.tokens import TokenFSM, Vocabulary, compile, stack

__all__ = [
    "Automaton",
    "Error",
    "Finish",
    "Generation",
    "LimitError",
    "Model",
    "TokenFSM",
    "UnsatisfiableError",
    "UnsupportedError",
    "Vocabulary",
    "bind",
    "choice",
    "compile",
    "from_interegular",
    "generate",
    "json_schema",
    "limits",
    "load",
    "regex",
    "stack",
]
