"""Rules out the odd ways to split a text into terminals, for a grammar that is too ambiguous with them.

Lark's Earley parser may read `ORDERBY` as two keywords and `FROM` as a name, and in SQL the combinations of
such readings run to millions. Without them a grammar reads as a programming language's lexer would have it.
"""

import string
from typing import NamedTuple

from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.tree import Chars, Node, Repeat
from jfsm.grammars.rules.network import Network

WORD = -1  # a terminal that no rule has, for a run of letters and digits
WORD_PATTERN: Node = Repeat(Chars(charset.of(string.ascii_letters + string.digits + "_")), 1)

_NONSENSE = ("zqxj", "Zqxj", "ZQXJ")  # A terminal that takes one of these is for names.


class Words(NamedTuple):
    """Sets of terminals. With none, every split is read."""

    whole: frozenset[int] = frozenset()  # No terminal stops short of one of these that begins where it does.
    names: frozenset[int] = frozenset()
    reserved: frozenset[int] = frozenset()  # Text that can be read as one of these is not read as a name.


def plain_words(network: Network, budget: Budget) -> Words:
    """For a flat network. Words and ignored text are whole.

    A keyword is reserved if a name could stand in its place and a word could follow it. So `rank` stays a
    name where the keyword always has a bracket after it.
    """
    dfas = {
        symbol: determinize(tree, budget) for symbol, tree in network.terminals.items() if tree is not None
    }
    names = {symbol for symbol, dfa in dfas.items() if any(map(dfa.accepts, _NONSENSE))}
    words = {
        symbol
        for symbol, dfa in dfas.items()
        if dfa.states and any(dfa.after(0, letter) is not None for letter in string.ascii_letters)
    }

    def following(rule: int, state: int) -> list[tuple[int, int, int]]:
        """The next terminals, each with the rule and the state that it leads to."""
        found = []
        for symbol, target in network.rules[rule].rows[state].symbols:
            is_box = symbol in network.rules and network.rules[symbol].dfa.states
            found += following(symbol, 0) if is_box else [(symbol, rule, target)]
        budget.spend(5 * len(found))
        return found

    reserved: set[int] = set()
    for number, rule in network.rules.items():
        for state in range(rule.dfa.states):
            options = following(number, state)
            for symbol, *after in options if any(option[0] in names for option in options) else ():
                if symbol not in reserved and any(option[0] in words for option in following(*after)):
                    reserved.add(symbol)
    whole = {WORD, *(network.ignored & dfas.keys())}
    return Words(frozenset(whole), frozenset(names), frozenset(reserved & words - names))
