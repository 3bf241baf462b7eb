"""Counts the work of one build against the limits."""

import contextlib
import contextvars
import gc
import itertools
from collections.abc import Iterator

from jfsm import _limits
from jfsm._errors import LimitError
from jfsm._progress import building, track

_WORK_PER_TICK = 100_000  # the work for which a progress bar moves by one
_bar: contextvars.ContextVar[Iterator[int] | None] = contextvars.ContextVar("jfsm_work_bar", default=None)


@contextlib.contextmanager
def showing_progress(stage: str) -> Iterator[None]:
    """Shows a progress bar if the block turns out to be slow. It counts the work of all budgets in it."""
    ticks = track(itertools.count(), stage)
    token = _bar.set(ticks)
    try:
        with building():
            yield
    finally:
        _bar.reset(token)
        ticks.close()  # type: ignore[attr-defined]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would scan the million objects of a large build many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Budget:
    """The work spent on one build. A unit is about one Python operation, or up to 50 bytes kept."""

    def __init__(self, most: int | None = None) -> None:
        """`most` is a lower limit than `max_work`, for an attempt that the caller is ready to abandon."""
        self._limits = _limits.current()
        self._most = self._limits.max_work if most is None else min(most, self._limits.max_work)
        self._next_check = min(_WORK_PER_TICK, self._most)
        self.spent = 0

    def spend(self, work: int) -> None:
        self.spent += work
        if self.spent > self._next_check:
            self.check_ahead(0)
            self._next_check = min(self.spent + _WORK_PER_TICK, self._most)
            if ticks := _bar.get():
                next(ticks)

    def check_ahead(self, work: int) -> None:
        """Fails early if `work`, which is sure to be spent later, will not fit."""
        _limits.check("max_work", self.spent + work, "The work of building this automaton")
        if self.spent + work > self._most:
            raise LimitError(f"This try at building the automaton takes more work than {self._most:,}.")

    def check_states(self, states: int) -> None:
        if states > self._limits.max_states:
            _limits.check("max_states", states, "The number of states in this automaton")
