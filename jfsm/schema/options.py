"""How documents are laid out, and how far they may reach."""

import dataclasses
from typing import NamedTuple

from jfsm._errors import Error


class Reach(NamedTuple):
    """Bounds on what a schema leaves endless, or too large for an automaton."""

    max_depth: int
    max_free_depth: int
    max_length: int
    max_items: int


# The first of these is used under which the automaton has at most `COMFORTABLE_STATES`, or else the last.
REACHES = (
    Reach(5, 4, 2048, 256),
    Reach(5, 3, 1024, 128),
    Reach(4, 3, 512, 64),
    Reach(3, 2, 256, 32),
    Reach(2, 2, 256, 16),
    Reach(2, 1, 128, 16),
    Reach(1, 1, 64, 8),
)
COMFORTABLE_STATES = 60_000


@dataclasses.dataclass(frozen=True)
class Options:
    additional_properties: bool
    key_order: str
    whitespace: str
    max_depth: int | None
    max_free_depth: int | None
    max_length: int | None
    max_items: int | None

    def __post_init__(self) -> None:
        if not isinstance(self.additional_properties, bool):
            raise Error(f"additional_properties must be True or False, not {self.additional_properties!r}.")
        for name, choices in (
            ("key_order", ("declared", "any")),
            ("whitespace", ("default", "compact", "indented")),
        ):
            if getattr(self, name) not in choices:
                raise Error(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name, value in self.fixed.items():
            if type(value) is not int or value < 0:
                raise Error(f"{name} must be None or an integer from 0 up, not {value!r}.")

    @property
    def fixed(self) -> dict[str, int]:
        """The parts of the reach that the caller chose."""
        return {name: getattr(self, name) for name in Reach._fields if getattr(self, name) is not None}
