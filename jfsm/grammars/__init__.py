"""Languages that take a stack: `Grammar`, its constructors, and its form as a deterministic automaton.

`frontends` read what users write, `rules` reduce it to the parts that need the stack, and `machine` makes one
automaton of those. `values` adds JSON values to such an automaton, with a counter and a set of keys in a
frame.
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
