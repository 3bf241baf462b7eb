"""What all shapes have in common.

A *shape* is a set of values of one JSON type, in a form that can be written as an automaton. Each step from
a schema to shapes keeps a subset of the values that it should, so no step can let in an invalid one.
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
    max_witnesses: int  # undeclared members that one object may be made to have, so as to break schemas

    def automaton(self, node: SchemaNode) -> DFA: ...

    def pattern(self, node: SchemaNode, keyword: str, pattern: str) -> DFA:
        """The strings in which a pattern is found."""

    def is_empty(self, demands: Demands) -> bool:
        """Whether no value meets them. It only guides choices, so a wrong answer loses values at worst."""


class Covering(NamedTuple):
    """A violation that covers all of a shape, or nearly all, so that no other violation is needed."""

    shape: "Shape"


@dataclasses.dataclass(frozen=True, eq=False)
class Shape:
    type: ClassVar[str]

    def narrow(self, node: SchemaNode, context: ShapeContext) -> Self | None:
        """The values that pass the node's own keywords for this type."""
        raise NotImplementedError

    def violations(self, node: SchemaNode, context: ShapeContext) -> Iterator["Violation"]:
        """For each way to fail those keywords, the values that do. An error stands for an omitted way."""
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
