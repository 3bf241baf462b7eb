"""Regular languages: `Automaton`, its constructors, and its form over UTF-8 bytes.

`frontends` parses patterns and other input, `algorithms` turns syntax trees into DFAs and combines them, and
`display` describes and draws them. All three use the data types in `core`. `automaton.py` and `building.py`
hold the public functions.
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
