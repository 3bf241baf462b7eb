"""The options of `json_schema`."""

import dataclasses
import math
from typing import Any, NamedTuple

from jfsm._errors import Error, UnsupportedError
from jfsm.automata import Automaton
from jfsm.schema.read import dialects


class Bounds(NamedTuple):
    """The limits on nesting and sizes, which a schema may leave endless or too large for an automaton."""

    max_depth: float
    max_free_depth: float
    max_length: int
    max_items: int


DEPTHS = ("max_depth", "max_free_depth")
_CHOICES = {
    "dialect": dialects.NAMES,
    "key_order": ("declared", "any"),
    "whitespace": ("default", "compact", "indented"),
}


@dataclasses.dataclass(frozen=True)
class SchemaOptions:
    dialect: dialects.DialectName
    additional_properties: bool
    key_order: str
    whitespace: str
    max_depth: float | None
    max_free_depth: float | None
    max_length: int | None
    max_items: int | None
    _: dataclasses.KW_ONLY
    max_witnesses: int = 0  # see `ShapeContext`
    is_python_type: bool = False  # see `Dialect`
    automata: tuple[Automaton, ...] = ()  # those that stand in the schema, by number
    # For tool calls, which follow a chat template:
    always_spaces: bool = False  # the space that whitespace="default" allows
    sorts_keys: bool = False  # as Jinja's `dictsort` does

    def __post_init__(self) -> None:
        if not isinstance(self.additional_properties, bool):
            raise Error(f"additional_properties must be True or False, not {self.additional_properties!r}.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise Error(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name, value in self.fixed.items():
            if (type(value) is not int or value < 0) and name not in self.endless:
                kinds = "None, math.inf" if name in DEPTHS else "None"
                raise Error(f"{name} must be {kinds} or an integer from 0 up, not {value!r}.")
        if self.endless and self.whitespace == "indented":
            raise UnsupportedError(
                f'{self.endless[0]}=math.inf does not go with whitespace="indented", in which each level is '
                "written differently. Give a number."
            )

    @property
    def endless(self) -> list[str]:
        """The bounds that are left to the stack."""
        return [
            name for name in DEPTHS if isinstance(value := getattr(self, name), float) and value == math.inf
        ]

    @property
    def costly(self) -> list[str]:
        """A sentence on each choice of the caller's that makes automata larger."""
        found = ['`key_order="any"` doubles the states with each key of an object.'] * (
            self.key_order == "any"
        )
        found += [
            "`additional_properties=True` adds a free value to each object."
        ] * self.additional_properties
        return found + [
            f"`{name}={value}` is never lowered to fit."
            for name, value in self.fixed.items()
            if name not in self.endless
        ]

    @property
    def fixed(self) -> dict[str, Any]:
        """The bounds that the caller chose."""
        return {name: getattr(self, name) for name in Bounds._fields if getattr(self, name) is not None}
