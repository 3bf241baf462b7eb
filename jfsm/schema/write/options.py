"""The options of `json_schema`."""

import dataclasses
from typing import NamedTuple

from jfsm._errors import Error


class Bounds(NamedTuple):
    """The limits on nesting and sizes, which a schema may leave endless or too large for an automaton."""

    max_depth: int
    max_free_depth: int
    max_length: int
    max_items: int


_CHOICES = {
    "dialect": ("json-schema", "openapi"),
    "key_order": ("declared", "any"),
    "whitespace": ("default", "compact", "indented"),
}


@dataclasses.dataclass(frozen=True)
class Options:
    dialect: str
    additional_properties: bool
    key_order: str
    whitespace: str
    max_depth: int | None
    max_free_depth: int | None
    max_length: int | None
    max_items: int | None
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
            if type(value) is not int or value < 0:
                raise Error(f"{name} must be None or an integer from 0 up, not {value!r}.")

    @property
    def costly(self) -> list[str]:
        """A sentence on each choice of the caller's that makes automata larger."""
        found = ['`key_order="any"` doubles the states with each key of an object.'] * (
            self.key_order == "any"
        )
        found += [
            "`additional_properties=True` adds a free value to each object."
        ] * self.additional_properties
        return found + [f"`{name}={value}` is never lowered to fit." for name, value in self.fixed.items()]

    @property
    def fixed(self) -> dict[str, int]:
        """The bounds that the caller chose."""
        return {name: getattr(self, name) for name in Bounds._fields if getattr(self, name) is not None}
