"""Context-free languages: `Grammar`, its constructors, and its form as an automaton with a stack.

`frontends` read what users write, `rules` reduce it to the parts that need the stack, and `machine` makes one
deterministic automaton of those.
"""

from jfsm.grammars.grammar import Grammar, build, simplest, to_pushdown
from jfsm.grammars.machine.pushdown import NO_STATE, Pushdown
from jfsm.grammars.reading import from_gbnf, from_lark, looks_like_gbnf
from jfsm.grammars.rules.network import Network, Rule, call_of

__all__ = [
    "NO_STATE",
    "Grammar",
    "Network",
    "Pushdown",
    "Rule",
    "build",
    "call_of",
    "from_gbnf",
    "from_lark",
    "looks_like_gbnf",
    "simplest",
    "to_pushdown",
]
