"""The syntax tree of a language. Patterns, numbers and the rules of grammars are all written in it.

Nodes compare by identity, and one node may stand in several places. A `str` is a node that matches itself,
and a finished `DFA` is one too. No node changes once it is made.
"""

import dataclasses
import functools
from typing import TypeAlias

from jfsm.automata.core.charset import ANY, CharSet
from jfsm.automata.core.dfa import DFA

# A large pattern has a node for each of its characters, and frozen classes are slower to make.


@dataclasses.dataclass(eq=False, slots=True)
class Chars:
    """One character from a set."""

    chars: CharSet


@dataclasses.dataclass(eq=False, slots=True)
class Concat:
    """The items one after another. With none, it matches the empty text."""

    items: tuple["Node", ...]


@dataclasses.dataclass(eq=False, slots=True)
class Either:
    """Any one of the options. With none, it matches nothing."""

    options: tuple["Node", ...]


@dataclasses.dataclass(eq=False, slots=True)
class Without:
    """What `left` matches and `right` does not. A lookaround in a side sees only the text of that side."""

    left: "Node"
    right: "Node"


@dataclasses.dataclass(eq=False)
class Repeat:
    item: "Node"
    least: int = 0
    most: int | None = None  # no fewer than `least`; None for no bound
    lazy: bool = False  # changes which match is found first, not whether one is

    @functools.cached_property
    def needed(self) -> int:
        """How many copies cannot be skipped: none, if a copy may be empty anyway."""
        return self.least if self.least and not _always_matches_empty(self.item) else 0


@dataclasses.dataclass(eq=False, slots=True)
class Look:
    """A lookaround, which reads no text. It holds where a match of `item` starts, or with `behind`, ends."""

    item: "Node"
    behind: bool = False
    negated: bool = False


Node: TypeAlias = str | DFA | Chars | Concat | Either | Without | Repeat | Look


class _Nothing(Either):
    def __bool__(self) -> bool:
        return False


NOTHING: Node = _Nothing(())  # it is false, so `if node` asks whether a node may match
EMPTY_TEXT: Node = Concat(())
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
