"""Sets of JSON values, as a graph that may have cycles. Values and forms compare by identity."""

import dataclasses
from typing import NamedTuple

from jfsm.automata.core.dfa import DFA


class Strings(NamedTuple):
    language: DFA  # of the decoded strings
    most: int | None = None  # characters


@dataclasses.dataclass(eq=False)
class Value:
    """The union of all its fields."""

    words: tuple[str, ...] = ()  # of "true", "false" and "null"
    numerals: tuple[str, ...] = ()  # listed numbers, as JSON spells them
    numbers: tuple[DFA, ...] = ()
    texts: tuple[str, ...] = ()  # listed strings
    strings: tuple[Strings, ...] = ()
    arrays: tuple["ArrayForm", ...] = ()
    objects: tuple["ObjectForm", ...] = ()
    is_free: bool = False  # whether it is any JSON at all

    @property
    def kinds(self) -> set[str]:
        """Two values that share none of these share no first character."""
        found = {
            "number": self.numerals or self.numbers,
            "string": self.texts or self.strings,
            "array": self.arrays,
            "object": self.objects,
        }
        return {*self.words, *(kind for kind, parts in found.items() if parts)}

    def only(self, kinds: set[str]) -> "Value":
        """Its values of these `kinds`."""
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
    most: int | None = None  # entries


class Position(NamedTuple):
    """A place between the items of an array."""

    may_end: bool
    items: tuple[tuple[Value, int], ...]  # what may come next, each with the number of the position after it


@dataclasses.dataclass(eq=False, kw_only=True)
class ArrayForm(Form):
    """With `most`, an array that may end at some position may also end at all that follow it."""

    positions: list[Position]
    # Not 0 if the items must differ, and then at least `most`. They are all from one value, which holds no
    # array or object, and has one spelling of each number.
    capacity: int = 0
    pointer: str = ""  # to the schema that asks for that


class Member(NamedTuple):
    key: str
    value: Value
    is_required: bool


class Undeclared(NamedTuple):
    """Members under keys that are not among an object's `names`."""

    keys: DFA
    value: Value
    meets: int = 0  # the conditions that such a member meets, as bits


@dataclasses.dataclass(eq=False, kw_only=True)
class ObjectForm(Form):
    members: list[Member]
    undeclared: list[Undeclared]
    names: dict[str, None]  # the keys of `members`, and those that must not come
    order: str  # "any", "required" or "declared", as in `json_schema`
    least: int = 0  # Undeclared members may all have the same key, so together they count as one.
    conditions: int = 0  # as bits. Each must be met by an undeclared member.
