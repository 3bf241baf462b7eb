"""One try at writing a schema within some bounds, and the choice of tighter ones if it is too large."""

import math
from collections.abc import Iterable

from jfsm._errors import UnsupportedError
from jfsm.schema.shapes.shape import Sized
from jfsm.schema.write.options import Bounds, SchemaOptions
from jfsm.schema.write.parts import Parts

# From loose to tight. The first step whose automaton meets the targets is used, or else the last.
_STEPS = (
    Bounds(5, 4, 2048, 256),
    Bounds(5, 3, 1024, 128),
    Bounds(4, 3, 512, 64),
    Bounds(3, 2, 256, 32),
    Bounds(2, 2, 256, 16),
    Bounds(2, 1, 256, 8),
    Bounds(2, 1, 128, 8),
    Bounds(1, 1, 64, 4),
    Bounds(1, 0, 64, 4),
)
_FIRST_HARSH_STEP = 6  # it rules out ordinary documents, so twice the states are allowed to avoid it
_TARGET_STATES = 60_000
_TARGET_WORK = 1_500_000  # without overlapping unions, the target of states takes well under this
_WORK_PER_SKIP = 2_000_000
_STEPS_AFTER_SLOW = 4
_MIN_WEIGHTED_CAP = 128  # a weight alone lowers no length below this


class Attempt:
    """The bounds to write a document in, and a record of what was left out."""

    def __init__(self, options: SchemaOptions, step: int = 0) -> None:
        self.options, self.fixed, self._step = options, options.fixed, step
        self.bounds = _STEPS[step]._replace(**self.fixed)
        self.omissions: dict[str, None] = {}  # the reasons why valid documents are left out, in order
        self.bounds_hit: dict[str, Sized | None] = {}  # by option; for a size, a shape that it lowered
        self.losses = 0  # how often something has been left out, or has hit a bound on nesting
        self.parts = Parts()
        self.keys: set[str] = set()
        self._next_step = len(_STEPS)  # the first step that would make the automaton smaller

    @property
    def max_states(self) -> float:
        if self._next_step == len(_STEPS):
            return math.inf
        # A table has a column for each class of tokens, and distinct keys are what tell tokens apart.
        return (
            _TARGET_STATES * (2 if self._next_step >= _FIRST_HARSH_STEP else 1) / (1 + len(self.keys) / 200)
        )

    @property
    def max_work(self) -> float:
        return _TARGET_WORK if self._next_step < len(_STEPS) else math.inf

    def smaller(self, spent: int, *, was_slow: bool) -> "Attempt":
        """The more work that failed attempts have `spent`, the more steps are skipped."""
        step = self._next_step + spent // _WORK_PER_SKIP
        if was_slow:  # overlapping unions grow so fast with depth that one step down seldom helps
            step = max(step, self._step + _STEPS_AFTER_SLOW)
        return Attempt(self.options, min(step, len(_STEPS) - 1))

    def omit(self, omissions: Iterable[UnsupportedError]) -> None:
        for omission in omissions:
            self.omissions[str(omission)] = None
            self.losses += 1

    def hit_nesting_bound(self, option: str) -> None:
        self.bounds_hit[option] = None
        self.losses += 1
        self._note_use(option, getattr(self.bounds, option))

    def capped_size(self, shape: Sized, option: str, free: int = 0, weight: int = 1) -> int | None:
        """The greatest length to allow. Each character or item up to it costs states, so it is capped.

        Args:
            shape: What has the length.
            option: The bound that applies.
            free: How many of them have states already, as declared keys do.
            weight: How many times the usual states each takes. It lowers a cap that was not chosen.
        """
        if shape.most is None:
            return None
        cap = getattr(self.bounds, option)
        cap = free + (cap if option in self.fixed else max(cap // weight, min(cap, _MIN_WEIGHTED_CAP)))
        most = min(shape.most, max(cap, shape.least))
        if most > shape.least:
            self._note_use(option, (most - free) * (weight if most > _MIN_WEIGHTED_CAP else 1))
        if most < shape.most:
            self.bounds_hit[option] = shape.replace(most=most)
        return most

    def _note_use(self, option: str, amount: int) -> None:
        """Records that a step which bounds `option` below `amount` would make the automaton smaller."""
        for step in range(self._step + 1, self._next_step if option not in self.fixed else 0):
            if getattr(_STEPS[step], option) < amount:
                self._next_step = step
                return

    def lowered_bounds(self) -> list[str]:
        """A sentence on each bound that had an effect, if the caller neither chose it nor could expect it."""
        found = []
        for option, shape in self.bounds_hit.items():
            value = getattr(self.bounds, option)
            if option in self.fixed:
                continue
            if shape and shape.most_from:
                where = f"`max{shape.keyword_suffix}` at {shape.most_from.pointer}"
                found.append(f"{option}={value} lowers {where} to {shape.most:,}, and any others like it.")
            elif value < getattr(_STEPS[0], option):
                found.append(f"{option}={value} bounds nesting.")
        return found
