"""Lexing rules that make a very ambiguous grammar small enough: longest match, and reserved keywords.

Lark's Earley parser may read `ORDERBY` as two keywords and `FROM` as a name. In SQL, the combinations of such
parses run to millions. When a grammar is too large with them, these rules make it lex as a programming
language would.
"""

import string
from typing import NamedTuple

from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.tree import Chars, Node, Repeat
from jfsm.grammars.rules.network import Network

WORD = -1  # an extra terminal, used by no rule, that matches a run of letters and digits
WORD_PATTERN: Node = Repeat(Chars(charset.of(string.ascii_letters + string.digits + "_")), 1)

_NONSENSE = ("zqxj", "Zqxj", "ZQXJ")  # A terminal that matches one of these is taken to be an identifier.


class Words(NamedTuple):
    """The terminals that the rules apply to.

    With the empty defaults, every way to split a text is allowed.
    """

    # No terminal may end in the middle of a match of one of these that began at the same position.
    unsplittable: frozenset[int] = frozenset()
    names: frozenset[int] = frozenset()  # identifiers
    # Keywords. Text that matches one of these is not also read as a name.
    reserved: frozenset[int] = frozenset()


def plain_words(network: Network, budget: Budget) -> Words:
    """Chooses the `Words` for a flattened network. Words and ignored text are unsplittable.

    A keyword is reserved if a name could stand in its place and a word could follow it. So `rank` stays
    usable as a name if the keyword `rank` always has a bracket after it.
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
        """The terminals that may come next, each with the rule and the state that it leads to."""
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
    unsplittable = {WORD, *(network.ignored & dfas.keys())}
    return Words(frozenset(unsplittable), frozenset(names), frozenset(reserved & words - names))
