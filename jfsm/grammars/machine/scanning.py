"""The lexer's part of a step of the subset construction, cached apart from the parser's part.

A *scan* is a lexer state together with the terminal that is being read, or `NO_TERMINAL` between terminals.
`subsets.py` puts the threads of a state into groups, one for each scan.

What a character does to those groups depends only on their scans and on the terminals that may come next, and
not on the rules that the threads are in. SQL has tens of thousands of states, but only hundreds of such
combinations. So the alphabet is partitioned once for each combination, and the result is kept as a
`ScanPlan`, which says things such as "on a digit, groups 0 and 2 continue, and group 3 ends its terminal".
"""

import itertools
from typing import NamedTuple

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.numbering import Numbering
from jfsm.grammars.machine.reader import Reader
from jfsm.grammars.machine.words import Words

NO_TERMINAL = -1

Scan = tuple[int, int]  # a lexer state, and the terminal that is being read
Label = int  # the label of an edge in a rule: a mask of characters, or ~terminal
# A scan, with the label that it is reading, or between terminals, with all the labels that may come next.
Source = tuple[Scan, tuple[Label, ...]]
# The result of reading a character: the next scan, the index of its group, and the terminal that has ended.
_Outcome = tuple[Scan, int, int]
_Moves = list[tuple[int, tuple[_Outcome, ...]]]  # masks of characters, each with its outcomes


class ScanPlan(NamedTuple):
    """The transitions of a state, in terms of indices into a list of groups that the caller builds.

    That list has two groups for each label of each source, in order: the threads while they read the label,
    and the threads once they have read it. After those, the caller appends one group for each of `unions`.
    """

    unions: list[tuple[int, ...]]  # the indices of groups that reach the same scan, and so are merged
    # For each mask of characters: the number of the next scans in `Scanner.scans`, and each scan's group.
    moves: list[tuple[int, int, tuple[int, ...]]]
    work: int  # what one use of the plan costs the budget


class Scanner(dict[tuple[Source, ...], ScanPlan]):
    """A cache of plans, which builds each plan when it is first looked up."""

    def __init__(self, reader: Reader, words: Words, budget: Budget) -> None:
        self._reader, self._words, self._budget = reader, words, budget
        self.scans = Numbering[tuple[Scan, ...]]()
        self._known: dict[tuple[Source, int], _Moves] = {}

    def __missing__(self, sources: tuple[Source, ...]) -> ScanPlan:
        moves: _Moves = []
        size = 0
        for source in sources:
            if (key := (source, size)) not in self._known:
                self._known[key] = self._moves(*source, size)
            moves += self._known[key]
            size += 2 * len(source[1])
        self._budget.spend(10 + 10 * len(moves))
        unions, masks = Numbering[tuple[int, ...]](), dict[tuple[int, tuple[int, ...]], int]()
        for mask, found in self._reader.alphabet.split(moves).items():
            outcomes = sorted(found)
            # Text that has just been read as a keyword is not also a name.
            is_keyword = any(ended in self._words.reserved for _, _, ended in outcomes)
            groups: dict[Scan, tuple[int, ...]] = {}
            for scan, index, ended in outcomes:
                if not (is_keyword and ended in self._words.names):
                    groups[scan] = (*groups.get(scan, ()), index)
            indices = [own[0] if len(own) == 1 else size + unions[own] for own in groups.values()]
            following = self.scans[tuple(groups)], tuple(indices)
            masks[following] = masks.get(following, 0) | mask
        work = size // 2 + 4 * len(masks) + sum(len(indices) for _, indices in masks)
        plan = self[sources] = ScanPlan(unions.key, [(mask, *key) for key, mask in masks.items()], work)
        return plan

    def _moves(self, scan: Scan, labels: tuple[Label, ...], first: int) -> _Moves:
        """The outcomes of one source, by disjoint masks. Its groups begin at the index `first`."""
        (lexer_state, terminal), reader = scan, self._reader
        moves: _Moves = []
        for index, label in zip(itertools.count(first, 2), labels, strict=False):
            if label >= 0:
                steps = reader.characters(lexer_state, label)
            else:
                is_begun = terminal != NO_TERMINAL
                steps = reader.terminal_moves(lexer_state if is_begun else reader.begun(lexer_state, ~label))
            for mask, after in steps:
                if reader.is_reading(after):
                    moves.append((mask, (((after, ~label), index, NO_TERMINAL),)))
                else:
                    moves.append((mask, (((after, NO_TERMINAL), index + 1, max(~label, NO_TERMINAL)),)))
        self._budget.spend(10 + 8 * len(moves))
        return list(reader.alphabet.split(moves).items())
