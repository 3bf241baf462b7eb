"""Describes sets of JSON values, as a graph that has a cycle wherever a schema recurses.

A `Value` is a union of scalars and of *forms*. A form describes a set of arrays or of objects, and refers to
further values for its entries. For example, `list[int] | None` is a `Value` with the word "null" and one
`ArrayForm`, whose items are a `Value` with one DFA of numbers. Values and forms compare by identity.
"""

import dataclasses
from typing import NamedTuple

from jfsm.automata.core.dfa import DFA


class Strings(NamedTuple):
    language: DFA  # of the decoded strings
    most: int | None = None  # the most characters


@dataclasses.dataclass(eq=False)
class Value:
    """A set of JSON values: the union of what all its fields allow. It is false if it is empty."""

    words: tuple[str, ...] = ()  # any of "true", "false" and "null"
    numerals: tuple[str, ...] = ()  # listed numbers, as JSON spells them
    numbers: tuple[DFA, ...] = ()
    texts: tuple[str, ...] = ()  # listed strings
    strings: tuple[Strings, ...] = ()
    arrays: tuple["ArrayForm", ...] = ()
    objects: tuple["ObjectForm", ...] = ()
    is_free: bool = False  # whether it allows every JSON value

    @property
    def kinds(self) -> set[str]:
        """The kinds that it allows: "number", "string", "array", "object", and each of its `words`.

        Values of different kinds never begin with the same character.
        """
        found = {
            "number": self.numerals or self.numbers,
            "string": self.texts or self.strings,
            "array": self.arrays,
            "object": self.objects,
        }
        return {*self.words, *(kind for kind, parts in found.items() if parts)}

    def only(self, kinds: set[str]) -> "Value":
        """The subset of its values that are of these `kinds`."""
        fields = {
            "number": "numerals numbers",
            "string": "texts strings",
            "array": "arrays",
            "object": "objects",
        }
        kept = {name: getattr(self, name) for kind in kinds & fields.keys() for name in fields[kind].split()}
        return Value(words=tuple(word for word in self.words if word in kinds), **kept)

    def __bool__(self) -> bool:
        return bool(
            self.strings
            or self.objects
            or self.numbers
            or self.texts
            or self.arrays
            or self.words
            or self.numerals
        )


@dataclasses.dataclass(eq=False, kw_only=True)
class Form:
    """A set of arrays or of objects."""

    indent: int = 0  # the spaces before its entries, if each has a line of its own
    is_recursive: bool = False  # true of at least one form on every cycle
    most: int | None = None  # the most entries


class Position(NamedTuple):
    """A state of an automaton over the items of an array. Position 0 is before the first item."""

    may_end: bool
    items: tuple[tuple[Value, int], ...]  # what may come next, each with the number of the position after it


@dataclasses.dataclass(eq=False, kw_only=True)
class ArrayForm(Form):
    """A set of arrays. If `most` is set and an array may end at a position, it may end at all later ones."""

    positions: list[Position]
    # With `uniqueItems`: how many items a row can remember, which is at least `most`. Otherwise 0. All the
    # items then come from one `Value`, which has no arrays or objects, and one spelling of each number.
    capacity: int = 0
    pointer: str = ""  # the JSON pointer of the schema that has `uniqueItems`


class Member(NamedTuple):
    key: str
    value: Value
    is_required: bool


class Undeclared(NamedTuple):
    """Members under keys that are not among an object's `names`."""

    keys: DFA
    value: Value
    meets: int = 0  # which of the object's `conditions` such a member meets, as bits


@dataclasses.dataclass(eq=False, kw_only=True)
class ObjectForm(Form):
    members: list[Member]
    undeclared: list[Undeclared]
    names: dict[str, None]  # the keys of `members`, and the keys that are forbidden
    order: str  # "any", "required" or "declared", as in `json_schema`
    # The fewest members. Undeclared members may all have the same key, so together they count as one.
    least: int = 0
    # Conditions that some undeclared member must meet, as bits. They come from negated schemas.
    conditions: int = 0
