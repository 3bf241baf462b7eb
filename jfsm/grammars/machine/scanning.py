"""What the next character does to the terminals that some threads are reading, whichever rules they are in.

A *scan* says how far a terminal has been read: it is a situation of the lexer, and the terminal. The threads
of a state are in groups, one for each scan. SQL has tens of thousands of states, but only hundreds of sets of
scans. So the characters are told apart once for each such set, in a `ScanPlan` that only says which group
goes where.
"""

import itertools
from typing import NamedTuple

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.numbering import Numbering
from jfsm.grammars.machine.reader import Reader
from jfsm.grammars.machine.words import Words

NO_TERMINAL = -1

Scan = tuple[int, int]
Label = int  # of an edge in a rule: a mask of characters, or ~terminal
Source = tuple[Scan, tuple[Label, ...]]  # with the label that is being read, or else those that may come
_Outcome = tuple[Scan, int, int]  # of a character: a scan, the place of its group, and the terminal that ends
_Moves = list[tuple[int, tuple[_Outcome, ...]]]  # by masks


class ScanPlan(NamedTuple):
    """It refers to groups by their places in a list.

    The list has two groups for each label of each source, in order: the threads while they read it, and
    those after it. The `unions` follow.
    """

    unions: list[tuple[int, ...]]
    moves: list[tuple[int, int, tuple[int, ...]]]  # a mask, the number of the next scans, and their groups
    work: int  # of following it once


class Scanner(dict[tuple[Source, ...], ScanPlan]):
    """Makes each plan when it is first looked up."""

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
            for scan, place, ended in outcomes:
                if not (is_keyword and ended in self._words.names):
                    groups[scan] = (*groups.get(scan, ()), place)
            places = [own[0] if len(own) == 1 else size + unions[own] for own in groups.values()]
            following = self.scans[tuple(groups)], tuple(places)
            masks[following] = masks.get(following, 0) | mask
        work = size // 2 + 4 * len(masks) + sum(len(places) for _, places in masks)
        plan = self[sources] = ScanPlan(unions.key, [(mask, *key) for key, mask in masks.items()], work)
        return plan

    def _moves(self, scan: Scan, labels: tuple[Label, ...], first: int) -> _Moves:
        """The `_Outcome`s of a source whose groups begin at the place `first`, by disjoint masks."""
        (situation, terminal), reader = scan, self._reader
        moves: _Moves = []
        for place, label in zip(itertools.count(first, 2), labels, strict=False):
            if label >= 0:
                steps = reader.characters(situation, label)
            else:
                is_begun = terminal != NO_TERMINAL
                steps = reader.terminal_moves(situation if is_begun else reader.begun(situation, ~label))
            for mask, after in steps:
                if reader.is_reading(after):
                    moves.append((mask, (((after, ~label), place, NO_TERMINAL),)))
                else:
                    moves.append((mask, (((after, NO_TERMINAL), place + 1, max(~label, NO_TERMINAL)),)))
        self._budget.spend(10 + 8 * len(moves))
        return list(reader.alphabet.split(moves).items())
