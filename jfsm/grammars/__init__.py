"""Context-free constraints: `Grammar`, its constructors, and its deterministic pushdown automaton.

`frontends` parses GBNF and Lark, `rules` inlines every rule that needs no stack, and `machine` determinises
the rest. `values` builds the same kind of automaton for JSON values, with a counter and a set of keys in each
stack frame.
"""

from jfsm.grammars.grammar import FoldedAutomaton, Grammar, around_values, new_hole, of_value, pushdown_of
from jfsm.grammars.machine.pushdown import NO_STATE, Pushdown
from jfsm.grammars.quoting import around_quoted
from jfsm.grammars.reading import from_gbnf, looks_like_gbnf, read_lark, warned

__all__ = [
    "NO_STATE",
    "FoldedAutomaton",
    "Grammar",
    "Pushdown",
    "around_quoted",
    "around_values",
    "from_gbnf",
    "looks_like_gbnf",
    "new_hole",
    "of_value",
    "pushdown_of",
    "read_lark",
    "warned",
]
