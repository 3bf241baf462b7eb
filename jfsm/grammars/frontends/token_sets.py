"""Turns the sets of tokens that a grammar gives by name, by id or by exclusion into symbols.

A DFA assumes that different symbols stand for different inputs. So sets that overlap are split into disjoint
parts: `<[1-9]>` beside `<[5]>` becomes `<[1-4]>`, `<[5]>` and `<[6-9]>`. Only a vocabulary can tell whether a
name and an id are the same token, so `compile` checks that.
"""

import itertools
import re
from collections.abc import Iterable

from jfsm._errors import Error
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY
from jfsm.automata.core.specials import TokenSet
from jfsm.automata.core.tree import Chars
from jfsm.grammars.rules.syntax import Symbol, Syntax

_IDS = re.compile(r"\s*([0-9]{1,10})\s*(?:-\s*([0-9]{1,10})\s*)?")


def id_members(listed: str) -> tuple[str, ...]:
    """Parses a list such as `5,10-20` into the members `<[5]>` and `<[10-20]>`."""
    found = [_IDS.fullmatch(part) for part in listed.split(",")]
    ends = [(int(each[1]), int(each[2] or each[1])) for each in found if each]
    if len(ends) < len(found) or any(last < first for first, last in ends):
        raise Error(f"Expected token ids such as `5` or `5,10-20`, not `{listed}`.")
    return tuple(_member(*pair) for pair in ends)


class TokenRules:
    """Each set is a rule, which gets its body once all the sets are known."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax = syntax
        self.sets: dict[Symbol, TokenSet] = {}

    def symbol(self, tokens: TokenSet) -> Symbol:
        """A set that is `special_only` also takes any one character."""
        symbol = self._syntax.symbol(tokens.spelled(), key=tokens)
        self.sets[symbol] = tokens
        return symbol

    def finish(self, budget: Budget) -> None:
        members = sorted({member for tokens in self.sets.values() for member in tokens.members})
        names = [member for member in members if not specials.id_range(member)]
        ranges = _ranges(members)
        budget.spend(3 * len(members) * (len(ranges) + len(self.sets)))
        cuts = sorted({cut for ids in ranges for cut in (ids.start, ids.stop)})
        parts = {
            _member(first, end - 1): first
            for first, end in itertools.pairwise(cuts)
            if any(first in ids for ids in ranges)
        }
        for symbol, tokens in self.sets.items():
            own = _ranges(tokens.members)
            held = {part for part, first in parts.items() if any(first in ids for ids in own)}
            held |= set(tokens.members).intersection(names)
            if tokens.negated:
                known = tuple(parts if own or not names else names)
                labels = {*known} - held | {tokens._replace(members=known).spelled()}
            else:
                labels = held | {tokens._replace(members=(part,)).spelled() for part in held & parts.keys()}
            chars = specials.of(map(specials.symbol_of, labels))
            self._syntax.rules[symbol.number] = Chars(chars | ANY if tokens.special_only else chars)


def _ranges(members: Iterable[str]) -> list[range]:
    return [ids for ids in map(specials.id_range, members) if ids]


def _member(first: int, last: int) -> str:
    return f"<[{first}]>" if first == last else f"<[{first}-{last}]>"
