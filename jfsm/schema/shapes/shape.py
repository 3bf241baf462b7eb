"""The base classes of shapes.

A *shape* is a set of values of one JSON type, in a form that can be turned into an automaton: for example,
"the strings of 2 to 5 characters that match this DFA". A shape starts as its whole type, and each schema
narrows it.

Every step under-approximates: it may lose valid values, but it never lets in an invalid one.
"""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Protocol, Self

from jfsm._errors import UnsupportedError
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.schema.read.document import Demands, SchemaNode


class ShapeContext(Protocol):
    """What shapes need to know of the rest of the document."""

    budget: Budget
    additional_properties: bool
    max_violating_members: int  # the most `ViolatingMember`s that one object may be given

    def automaton(self, node: SchemaNode) -> DFA: ...

    def pattern(self, node: SchemaNode, keyword: str, pattern: str) -> DFA:
        """The DFA of the strings that contain a match of `pattern`."""

    def is_empty(self, demands: Demands) -> bool:
        """Whether no value meets the demands. This is a heuristic: a wrong answer can only lose values."""


class Covering(NamedTuple):
    """A violation that holds all or nearly all of the shape, so that the other violations are not needed."""

    shape: "Shape"


@dataclasses.dataclass(frozen=True, eq=False)
class Shape:
    type: ClassVar[str]

    def narrow(self, node: SchemaNode, context: ShapeContext) -> Self | None:
        """The subset that passes the node's own keywords for this type, or None if that is empty."""
        raise NotImplementedError

    def violations(self, node: SchemaNode, context: ShapeContext) -> Iterator["Violation"]:
        """For each way to fail the node's own keywords, yields the subset that fails in that way.

        For example, numbers fail `{"minimum": 0, "maximum": 9}` by being below 0, or by being above 9. None
        stands for an empty subset, and an error for one that cannot be expressed.
        """
        raise NotImplementedError

    def is_empty(self, context: ShapeContext) -> bool:
        return False

    def replace(self, **changes: object) -> Self:
        # As `dataclasses.replace`, at a fifth of the cost.
        changed = object.__new__(self.__class__)
        changed.__dict__.update(self.__dict__, **changes)
        return changed


Violation = Shape | Covering | UnsupportedError | None


@dataclasses.dataclass(frozen=True, eq=False)
class Sized(Shape):
    """A shape whose values have from `least` to `most` characters, items or members."""

    keyword_suffix: ClassVar[str]  # what follows "min" and "max" in its keywords
    least: int = 0
    most: int | None = None
    most_from: SchemaNode | None = None  # the schema that `most` comes from

    def with_size(self, least: int, most: int | None, node: SchemaNode) -> Self | None:
        shape = self.replace(least=least) if least > self.least else self
        if most is not None and (self.most is None or most < self.most):
            shape = shape.replace(most=most, most_from=node)
        return shape if shape.most is None or shape.least <= shape.most else None

    def narrow_size(self, node: SchemaNode) -> Self | None:
        least, most = (
            node.keywords.get("min" + self.keyword_suffix, 0),
            node.keywords.get("max" + self.keyword_suffix),
        )
        return self.with_size(int(least), None if most is None else int(most), node)

    def size_violations(self, node: SchemaNode) -> Iterator[Violation]:
        least, most = (
            node.keywords.get("min" + self.keyword_suffix),
            node.keywords.get("max" + self.keyword_suffix),
        )
        shorter = self.with_size(0, int(least) - 1, node) if least else None
        longer = self.with_size(int(most) + 1, None, node) if most is not None else None
        for shape in shorter, longer:
            yield Covering(self) if shape is self else shape


def listed_values(keywords: dict[str, object]) -> Iterator[list]:
    """The lists of values that `enum` and `const` allow."""
    if isinstance(values := keywords.get("enum"), list):
        yield values
    if "const" in keywords:
        yield [keywords["const"]]


def type_of(value: object) -> str:
    return _TYPES[type(value)]


_TYPES = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
