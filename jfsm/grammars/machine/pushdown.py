"""Deterministic automata with a stack, whose frames may each hold a counter and a set of keys."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from jfsm.automata.core.dfa import DFA

NO_STATE = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """A DFA that many automata hold a copy of, such as that of a JSON string.

    What the tokens of a vocabulary do inside it is worked out only once. Its accepting states have no edges.
    """

    dfa: DFA
    counts: tuple[int, ...] = ()  # if any: what entering each state takes from the top frame's counter
    # Not 0 for an item of an array whose items must differ: no such array has more items than this. The last
    # character of the piece then follows the item, as a comma does, and is not a part of it.
    capacity: int = 0

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(f"{self.dfa.fingerprint} {self.counts} {self.capacity}".encode()).hexdigest()

    def __repr__(self) -> str:
        return f"Piece({self.fingerprint})"


class Copy(NamedTuple):
    """A piece in one place."""

    piece: Piece
    exits: dict[int, int]  # for each accepting state of the piece, the state that it stands for


class Push(NamedTuple):
    """Pushes a frame."""

    then: int
    returns: tuple[int, ...]  # where each exit leads once the frame is popped, or `NO_STATE`
    budget: int = 0  # what its counter starts at. A text that takes the counter below 0 is rejected.
    keys: int = 0  # the keys that may come first, as bits
    required: int = 0  # the keys that must come before it is popped
    key_start: int = NO_STATE  # if there are any: the state in which every key can begin


class Exit(NamedTuple):
    """Pops a frame, and goes on to that frame's return of this number."""

    number: int


class Update(NamedTuple):
    """Changes the top frame."""

    then: int
    spends: int = 0  # from the counter
    key: int = 0  # the bit of a key that has been written. It must be in the frame's set, and leaves it.
    opens: int = 0  # the keys that then join the set
    is_sure: bool = False  # whether the set holds the key whenever this state is reached
    key_start: int = NO_STATE  # that of the frame, if the key is one of its `required`


class EndItem(NamedTuple):
    """Ends an item, which must differ from the earlier ones of its array."""

    then: int
    is_last: bool
    earlier: int  # how many items are sure to have come before it


class Enter(NamedTuple):
    """Stands for a state of a copy."""

    copy: int
    state: int


Action: TypeAlias = Push | Exit | Update | EndItem | Enter


@dataclasses.dataclass(frozen=True, eq=False)
class Pushdown:
    """A DFA in which some states stand for an action, which is taken as soon as the state is reached.

    The other states are *plain*, and only they have edges. A frame returns to a plain state, and those that
    accept are met only with an empty stack.
    """

    dfa: DFA
    actions: Mapping[int, Action] = dataclasses.field(default_factory=dict)
    copies: tuple[Copy, ...] = ()
    # For each state inside a key, or between a comma and a key: the keys that it can still become, as bits,
    # and the `key_start` of its frame.
    candidates: Mapping[int, tuple[int, int]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def frames(self) -> int:
        return sum(type(action) is Push for action in self.actions.values())

    @functools.cached_property
    def dfas(self) -> list[DFA]:
        """Its own, and those of its pieces."""
        return [self.dfa, *dict.fromkeys(copy.piece.dfa for copy in self.copies)]

    @functools.cached_property
    def specials(self) -> list[int]:
        return sorted({symbol for dfa in self.dfas for symbol in dfa.specials})

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal ones accept the same texts, but not the other way round."""
        return hashlib.sha256(f"{self.dfa.fingerprint} {self.actions} {self.copies}".encode()).hexdigest()
