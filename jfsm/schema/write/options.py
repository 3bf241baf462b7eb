"""The options of `json_schema`, and the bounds that are chosen for those left open."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from jfsm._errors import Error, UnsupportedError
from jfsm.schema.shapes.shape import Sized


class Reach(NamedTuple):
    """Bounds on what a schema leaves endless, or too large for an automaton."""

    max_depth: int
    max_free_depth: int
    max_length: int
    max_items: int


# The first is used under which the automaton is comfortable to build, or else the last.
REACHES = (
    Reach(5, 4, 2048, 256),
    Reach(5, 3, 1024, 128),
    Reach(4, 3, 512, 64),
    Reach(3, 2, 256, 32),
    Reach(2, 2, 256, 16),
    Reach(2, 1, 256, 8),
    Reach(2, 1, 128, 8),
    Reach(1, 1, 64, 4),
    Reach(1, 0, 64, 4),
)
_HARSH = 6  # steps from here on cut ordinary documents, so twice the states are borne to avoid them
COMFORTABLE_STATES = 60_000
COMFORTABLE_WORK = 1_500_000  # copied pieces reach the comfortable states with well under this
_WORK_PER_SKIP = 2_000_000
_STRIDE_AFTER_SLOW = 4

_SHORT = 128  # no length is capped below this for its weight alone
_CHOICES = {"key_order": ("declared", "any"), "whitespace": ("default", "compact", "indented")}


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
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise Error(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name, value in self.fixed.items():
            if type(value) is not int or value < 0:
                raise Error(f"{name} must be None or an integer from 0 up, not {value!r}.")

    @property
    def fixed(self) -> dict[str, int]:
        """The parts of the reach that the caller chose."""
        return {name: getattr(self, name) for name in Reach._fields if getattr(self, name) is not None}


class Attempt:
    """A reach to write a document in, and a record of what was left out."""

    def __init__(self, options: Options, step: int = 0) -> None:
        self.options, self.fixed, self._step = options, options.fixed, step
        self.reach = REACHES[step]._replace(**self.fixed)
        self.losses: dict[str, None] = {}  # why valid documents are left out, besides the stated departures
        self.cuts: dict[str, Sized | None] = {}  # the bounds that had an effect, with a shape that they cut
        self.keys: set[str] = set()
        self._next = len(REACHES)  # the first step that would make the automaton smaller

    @property
    def max_states(self) -> float:
        if self._next == len(REACHES):
            return math.inf
        # A table has a column for each class of tokens, and distinct keys are what tell tokens apart.
        return COMFORTABLE_STATES * (2 if self._next >= _HARSH else 1) / (1 + len(self.keys) / 200)

    @property
    def max_work(self) -> float:
        return COMFORTABLE_WORK if self._next < len(REACHES) else math.inf

    def smaller(self, spent: int, *, was_slow: bool) -> "Attempt":
        """The more work that failed attempts have `spent`, the more steps are skipped."""
        step = self._next + spent // _WORK_PER_SKIP
        if was_slow:  # overlapping unions grow so fast with depth that one step down seldom helps
            step = max(step, self._step + _STRIDE_AFTER_SLOW)
        return Attempt(self.options, min(step, len(REACHES) - 1))

    def lose(self, losses: Iterable[UnsupportedError]) -> None:
        for loss in losses:
            self.losses[str(loss)] = None

    def cut_nesting(self, option: str) -> None:
        self.cuts[option] = None
        self._uses(option, getattr(self.reach, option))

    def most(self, shape: Sized, option: str, free: int = 0, weight: int = 1) -> int | None:
        """The greatest length to allow. Each step up to it costs states, so it is capped.

        Args:
            shape: What has the length.
            option: The bound that applies.
            free: Steps that cost nothing.
            weight: How many times the usual cost a step has. It lowers a cap that was not chosen.
        """
        if shape.most is None:
            return None
        cap = getattr(self.reach, option)
        cap = free + (cap if option in self.fixed else max(cap // weight, min(cap, _SHORT)))
        most = min(shape.most, max(cap, shape.least))
        if most > shape.least:
            self._uses(option, (most - free) * (weight if most > _SHORT else 1))
        if most < shape.most:
            self.cuts[option] = shape.but(most=most)
        return most

    def _uses(self, option: str, amount: int) -> None:
        for step in range(self._step + 1, self._next if option not in self.fixed else 0):
            if getattr(REACHES[step], option) < amount:
                self._next = step
                return

    def choices(self) -> list[str]:
        """The bounds that had an effect, if the caller did not choose them and could not expect them."""
        found = []
        for option, shape in self.cuts.items():
            value = getattr(self.reach, option)
            if option in self.fixed:
                continue
            if shape and shape.bounded_by:
                where = f"`max{shape.counted}` at {shape.bounded_by.pointer}"
                found.append(f"{option}={value} lowers {where} to {shape.most:,}, and any others like it.")
            elif value < getattr(REACHES[0], option):
                found.append(f"{option}={value} bounds nesting.")
        return found
