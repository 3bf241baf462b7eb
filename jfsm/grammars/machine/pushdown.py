"""Deterministic pushdown automata, in which each stack frame may hold a counter and a set of keys.

An automaton is stored as a DFA in which some states stand for actions on the stack. For `"(" root* ")"`, the
edge for `(` leads to a `Push` state and the edge for `)` to an `Exit` state, which pops. JSON also uses the
frame's counter, for bounds such as `maxLength`, and its set of keys, so that no key of an object comes twice.

The `repr` of the actions goes into `Pushdown.fingerprint`, so renaming one of their fields changes it.
"""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from jfsm.automata.core.dfa import DFA

NO_STATE = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """A small DFA that many automata share, such as the DFA of a JSON string.

    What each token of a vocabulary does inside a piece is worked out only once. A piece's accepting states
    have no edges.
    """

    dfa: DFA
    # For a counted string: how much entering each state subtracts from the top frame's counter.
    counts: tuple[int, ...] = ()
    # If the piece is an item of an array with `uniqueItems`: the most items that such an array can hold, and
    # else 0. Such a piece also reads the character after the item, such as the comma.
    capacity: int = 0

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.dfa.fingerprint} {self.counts} {self.capacity}".encode()).hexdigest()

    def __repr__(self) -> str:
        return f"Piece({self.fingerprint})"


class Copy(NamedTuple):
    """One use of a piece in an automaton."""

    piece: Piece
    exits: dict[int, int]  # For each accepting state of the piece, the automaton's state to continue in.


class Push(NamedTuple):
    """Pushes a frame, and continues in the state `then`."""

    then: int
    returns: tuple[int, ...]  # by exit number: the state to return to after the pop, or `NO_STATE`
    budget: int = 0  # The counter's initial value. A text that takes the counter below 0 is rejected.
    keys: int = 0  # the keys that may come first, as bits
    required: int = 0  # the keys that must be written before the frame is popped, as bits
    key_start: int = NO_STATE  # If keys are required: the state from which any of the keys can begin.


class Exit(NamedTuple):
    """Pops the top frame, and continues in the state `returns[number]` of the `Push` that made it."""

    number: int


class Update(NamedTuple):
    """Changes the top frame's counter or its set of keys, and continues in the state `then`."""

    then: int
    spends: int = 0  # how much to subtract from the counter
    key: int = 0  # the bit of a key that has been written. It must be in the frame's set, and leaves it.
    opens: int = 0  # the keys that then join the set
    is_sure: bool = False  # whether the set holds the key whenever this state is reached
    key_start: int = NO_STATE  # the frame's `key_start`, if `key` is one of its required keys


class EndItem(NamedTuple):
    """Ends an item of an array with `uniqueItems`. The text is rejected if the item is a repeat."""

    then: int
    is_last: bool
    earlier: int  # how many items are sure to have come before it


class Enter(NamedTuple):
    """Continues inside a piece: in the state `state` of `Pushdown.copies[copy]`."""

    copy: int
    state: int


Action: TypeAlias = Push | Exit | Update | EndItem | Enter


@dataclasses.dataclass(frozen=True, eq=False)
class Pushdown:
    """A DFA in which some states stand for an action, which is taken as soon as the state is reached.

    The other states are *plain*, and only they have edges. A pop always returns to a plain state. Accepting
    states are reached only with an empty stack.
    """

    dfa: DFA
    actions: Mapping[int, Action] = dataclasses.field(default_factory=dict)
    copies: tuple[Copy, ...] = ()
    # For each state inside a key, or between a comma and a key: the keys that can still be completed from
    # there, as bits, and the `key_start` of the object's frame.
    candidates: Mapping[int, tuple[int, int]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def frames(self) -> int:
        return sum(type(action) is Push for action in self.actions.values())

    @functools.cached_property
    def dfas(self) -> list[DFA]:
        """The automaton's own DFA, followed by the DFAs of its pieces."""
        return [self.dfa, *dict.fromkeys(copy.piece.dfa for copy in self.copies)]

    @functools.cached_property
    def specials(self) -> list[int]:
        return sorted({symbol for dfa in self.dfas for symbol in dfa.specials})

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the structure. Equal hashes mean equal languages, but the converse does not hold."""
        return hashlib.sha256(f"{self.dfa.fingerprint} {self.actions} {self.copies}".encode()).hexdigest()
