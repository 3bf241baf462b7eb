"""Progress bars for builds and calls, shown only once one has turned out to be slow."""

import contextlib
import contextvars
import dataclasses
import math
import threading
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")

_PATIENCE, _REDRAW = 2.0, 0.5  # seconds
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
    """Turns off the progress bars of every build and call inside the block."""
    token = _started.set(math.inf)
    try:
        yield
    finally:
        _started.reset(token)


def track(items: Iterable[Item], stage: str) -> Iterator[Item]:
    """Yields the items of one stage of a build, and starts a progress bar if the build is slow.

    A loop that usually stops early should pass an iterator, so that the bar promises no total.
    """
    now = time.monotonic()
    # A slow build may have thousands of brief stages, which must not each flash a bar.
    deadline = max((_started.get() or now) + _PATIENCE, now + _PATIENCE / 10)
    rest = iter(items)
    for done, item in enumerate(rest, 1):
        yield item
        if time.monotonic() > deadline:
            total = len(items) if isinstance(items, Sized) else None
            yield from tqdm(rest, desc=f"jfsm: {stage}", total=total, initial=done, leave=False)


@dataclasses.dataclass
class _Activity:
    stage: str = ""
    done: int = 0
    total: int = 0
    is_compiling: bool = False


_activity: contextvars.ContextVar[_Activity | None] = contextvars.ContextVar("jfsm_activity", default=None)


@contextlib.contextmanager
def showing() -> Iterator[None]:
    """Shows a bar for the calls of `report` and `compiling` inside the block, once it has proved slow.

    Another thread draws the bar, since the calling thread may be waiting for XLA.
    """
    if _activity.get() is not None or _started.get() == math.inf:
        yield
        return
    activity, is_over = _Activity(), threading.Event()
    token = _activity.set(activity)
    thread = threading.Thread(target=_draw, args=(activity, is_over), daemon=True)
    try:
        thread.start()
        yield
    finally:
        is_over.set()
        _activity.reset(token)
        thread.join()


def report(stage: str, done: int, total: int) -> None:
    if activity := _activity.get():
        activity.stage, activity.done, activity.total = stage, done, total


@contextlib.contextmanager
def compiling(is_so: bool) -> Iterator[None]:
    activity = _activity.get() or _Activity()
    before = activity.is_compiling
    activity.is_compiling |= is_so and _started.get() != math.inf
    try:
        yield
    finally:
        activity.is_compiling = before


def _draw(activity: _Activity, is_over: threading.Event) -> None:
    is_over.wait(_PATIENCE)
    while not is_over.is_set():
        stage, is_compiling = shown = activity.stage, activity.is_compiling
        if is_compiling or stage:
            with tqdm(
                desc=f"jfsm: {'XLA is compiling' if is_compiling else stage}",
                total=None if is_compiling else activity.total,
                initial=activity.done,
                bar_format="{desc} [{elapsed}]" if is_compiling else None,
                leave=False,
            ) as bar:
                while not is_over.wait(_REDRAW) and shown == (activity.stage, activity.is_compiling):
                    bar.n, bar.total = activity.done, bar.total and activity.total
                    bar.refresh()
        else:
            is_over.wait(_REDRAW)
