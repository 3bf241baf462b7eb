"""Grammars whose texts stand inside a quoted string, as the input of a custom tool does in its call."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jfsm.automata.algorithms.determinize import determinize, determinize_nfa
from jfsm.automata.algorithms.nfa import ACCEPT, NFA
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.grammars.grammar import Grammar, build
from jfsm.grammars.machine.unrolling import as_network
from jfsm.grammars.rules import symbols
from jfsm.grammars.rules.network import Network, joined
from jfsm.grammars.values.notation import Quoting
from jfsm.grammars.values.writer import Hole, filled


def around_quoted(
    outline: Callable[..., DFA],
    quoted: Sequence[tuple[Grammar, Quoting]],
    holes: Mapping[int, Hole],
    budget: Budget,
) -> tuple[Grammar, list[str]]:
    """Like `around_values`, for an outline that also holds grammars inside quoted strings.

    `outline` is called with one node for each grammar. The node matches the grammar's texts with their
    escapes, but without the quotes. The grammars must hold no special token.
    """
    networks = [
        _escaped(as_network(grammar._pushdown, budget), quoting, budget) for grammar, quoting in quoted
    ]
    grammar, notices = build(joined(networks, outline, budget), None, budget)
    pushdown, omissions = filled(grammar._pushdown, holes, budget) if holes else (grammar._pushdown, [])
    grammar = dataclasses.replace(grammar, _pushdown=pushdown, _holes=holes, _omissions=tuple(omissions))
    return grammar, notices + omissions


def _escaped(network: Network, quoting: Quoting, budget: Budget) -> Network:
    escapes = [(ord(character), letters) for character, letters in quoting.escapes]
    not_plain = charset.of([*dict(quoting.escapes), *quoting.reserved])

    def rewritten(dfa: DFA) -> DFA:
        nfa = NFA(budget, determinize)
        states = [nfa.state(epsilons=[ACCEPT] * accepts) for accepts in dfa.accepting.tolist()]
        for state, row in zip(states, dfa.rows(), strict=True):
            for chars, target in row:
                text = symbols.split(chars)[0]
                if plain := charset.difference(text, not_plain) | (chars - text):
                    nfa.moves[state].append((plain, states[target]))
                for point, letters in escapes:
                    if any(low <= point <= high for low, high in text):
                        nfa.epsilons[state].append(nfa.add(letters, states[target]))
        return determinize_nfa(nfa, states[0]) if states else dfa

    rules = {
        number: dataclasses.replace(rule, dfa=rewritten(rule.dfa)) for number, rule in network.rules.items()
    }
    return network._replace(rules=rules)
