"""Counts the work of one build against the limits."""

import contextlib
import contextvars
import itertools
from collections.abc import Iterator

from jfsm import _limits
from jfsm._progress import building, track

_TICK = 100_000  # the work for which a progress bar moves by one
_bar: contextvars.ContextVar[Iterator[int] | None] = contextvars.ContextVar("jfsm_work_bar", default=None)


@contextlib.contextmanager
def showing_progress(stage: str) -> Iterator[None]:
    """If the block turns out to be slow, a bar counts the work of every budget in it."""
    ticks = track(itertools.count(), stage)
    token = _bar.set(ticks)
    try:
        with building():
            yield
    finally:
        _bar.reset(token)
        ticks.close()  # type: ignore[attr-defined]


class Budget:
    """Callers weigh their steps so that a unit is about one Python operation, or up to 50 bytes kept."""

    def __init__(self) -> None:
        self._limits = _limits.current()
        self._next_look = min(_TICK, self._limits.max_work)
        self.spent = 0

    def spend(self, work: int) -> None:
        self.spent += work
        if self.spent > self._next_look:
            self.foresee(0)
            self._next_look = min(self.spent + _TICK, self._limits.max_work)
            if ticks := _bar.get():
                next(ticks)

    def foresee(self, work: int) -> None:
        """Fails now if `work` that is sure to come will not fit."""
        _limits.check("max_work", self.spent + work, "The work of building this automaton")

    def check_states(self, states: int) -> None:
        if states > self._limits.max_states:
            _limits.check("max_states", states, "The number of states in this automaton")
