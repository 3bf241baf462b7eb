"""Progress bars for builds, shown only once a build has turned out to be slow."""

import contextlib
import contextvars
import math
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_PATIENCE = 2.0  # seconds
_started: contextvars.ContextVar[float | None] = contextvars.ContextVar("jfsm_build_started", default=None)


@contextlib.contextmanager
def building() -> Iterator[None]:
    """Makes the stages inside count as one build, so that several short ones still get a bar."""
    token = _started.set(_started.get() or time.monotonic())
    try:
        yield
    finally:
        _started.reset(token)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """No build inside shows a bar, however slow."""
    token = _started.set(math.inf)
    try:
        yield
    finally:
        _started.reset(token)


def track(items: Iterable[Item], stage: str) -> Iterator[Item]:
    """Yields the items of one stage."""
    now = time.monotonic()
    # A slow build may have thousands of brief stages, which must not each flash a bar.
    deadline = max((_started.get() or now) + _PATIENCE, now + _PATIENCE / 10)
    rest = iter(items)
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() > deadline:
            total = len(items) if isinstance(items, Sized) else None
            yield from tqdm(rest, desc=f"jfsm: {stage}", total=total, initial=done, leave=False)
