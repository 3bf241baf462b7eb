"""Pattern trees, free of any syntax. Front ends make them, and `determinize` turns them into DFAs.

Nodes compare by identity, and one node may stand in several places. A `str` is a node that matches itself,
and a finished `DFA` is one too.
"""

import dataclasses
import functools
from typing import TypeAlias

from jfsm.automata.core.charset import ANY, CharSet
from jfsm.automata.core.dfa import DFA


@dataclasses.dataclass(frozen=True, eq=False)
class Chars:
    """One character from a set."""

    chars: CharSet


@dataclasses.dataclass(frozen=True, eq=False)
class Concat:
    items: tuple["Node", ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Either:
    """Any one of the options. With none, it matches nothing."""

    options: tuple["Node", ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    least: int = 0
    most: int | None = None  # no fewer than `least`; None for no bound

    @functools.cached_property
    def needed(self) -> int:
        """How many copies cannot be skipped: none, if a copy may be empty anyway."""
        return self.least if self.least and not _always_matches_empty(self.item) else 0


@dataclasses.dataclass(frozen=True, eq=False)
class Look:
    """Takes no text, and holds where a match of `item` starts, or with `behind`, where one ends."""

    item: "Node"
    behind: bool = False
    negated: bool = False


Node: TypeAlias = str | DFA | Chars | Concat | Either | Repeat | Look

TEXT_START = Look(Chars(ANY), behind=True, negated=True)
TEXT_END = Look(Chars(ANY), negated=True)


def word_boundary(word: CharSet, *, negated: bool = False) -> Node:
    """Holds where just one of the two neighbouring characters is in `word`."""
    letter = Chars(word)
    after_word = Concat((Look(letter, behind=True), Look(letter, negated=not negated)))
    after_other = Concat((Look(letter, behind=True, negated=True), Look(letter, negated=negated)))
    return Either((after_word, after_other))


def _always_matches_empty(node: Node) -> bool:
    match node:
        case str():
            return not node
        case DFA():
            return node.accepts("")
        case Concat():
            return all(map(_always_matches_empty, node.items))
        case Either():
            return any(map(_always_matches_empty, node.options))
        case Repeat():
            return node.needed == 0
    return False
