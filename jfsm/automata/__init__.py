"""Regular languages: `Automaton`, its constructors, and its form over bytes.

`frontends` read what users write, `algorithms` turn syntax trees into DFAs and combine those, and `display`
shows them. All three build on `core`, and `automaton` joins them.
"""

from jfsm.automata.automaton import (
    Automaton,
    AutomatonLike,
    cache_key,
    choice,
    from_dfa,
    from_interegular,
    regex,
    to_automaton,
    to_byte_dfa,
    to_dfa,
    to_pattern,
)
from jfsm.automata.core.byte_dfa import DEAD, ENDED, START, ByteDFA

__all__ = [
    "DEAD",
    "ENDED",
    "START",
    "Automaton",
    "AutomatonLike",
    "ByteDFA",
    "cache_key",
    "choice",
    "from_dfa",
    "from_interegular",
    "regex",
    "to_automaton",
    "to_byte_dfa",
    "to_dfa",
    "to_pattern",
]
