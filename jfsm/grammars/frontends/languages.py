"""Regular languages that llguidance and XGrammar both have a construct for."""

from collections.abc import Sequence

from jfsm.automata.algorithms.determinize import determinize, determinize_nfa
from jfsm.automata.algorithms.nfa import ACCEPT, NFA
from jfsm.automata.automaton import checked_text
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Chars, Concat, Node, Repeat, Without


def shortest_matches(pattern: Node, budget: Budget) -> DFA:
    """The texts of `pattern` that have no shorter match as a prefix."""
    return determinize(Without(pattern, Concat((pattern, Repeat(Chars(ANY), 1)))), budget)


def runs_of(chunks: Sequence[str], budget: Budget) -> DFA:
    """`"".join(chunks[first:end])` for any `first` and `end`, so the empty text too."""
    nfa, starts = NFA(budget, determinize), [ACCEPT]
    for chunk in reversed(chunks):
        starts.append(nfa.add(checked_text("A substring", chunk), nfa.state(epsilons=[starts[-1], ACCEPT])))
    return determinize_nfa(nfa, nfa.state(epsilons=starts))
