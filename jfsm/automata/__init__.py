"""Regular languages: `Automaton`, its constructors, and its form over bytes.

`frontends` read what users write, `algorithms` turn syntax trees into DFAs and combine those, and `display`
shows them. All three build on `core`, and `automaton` and `building` join them.
"""

from jfsm.automata.automaton import (
    Automaton,
    AutomatonLike,
    NotRegular,
    Text,
    as_built,
    cache_key,
    choice,
    for_tokens,
    from_dfa,
    from_interegular,
    read_counts,
    read_text,
    regex,
    repeated,
    special_names,
    text_dfa,
    to_automaton,
    to_byte_dfa,
    to_dfa,
    to_pattern,
)
from jfsm.automata.building import literal, special, substring, until
from jfsm.automata.core.byte_dfa import DEAD, ENDED, START, ByteDFA

__all__ = [
    "DEAD",
    "ENDED",
    "START",
    "Automaton",
    "AutomatonLike",
    "ByteDFA",
    "NotRegular",
    "Text",
    "as_built",
    "cache_key",
    "choice",
    "for_tokens",
    "from_dfa",
    "from_interegular",
    "literal",
    "read_counts",
    "read_text",
    "regex",
    "repeated",
    "special",
    "special_names",
    "substring",
    "text_dfa",
    "to_automaton",
    "to_byte_dfa",
    "to_dfa",
    "to_pattern",
    "until",
]
