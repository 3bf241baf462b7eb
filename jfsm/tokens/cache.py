"""A cache of tables, and of their parts, that holds a bounded number of bytes."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import jax

from jfsm import _limits
from jfsm._progress import building


class HasSize(Protocol):
    @property
    def nbytes(self) -> int: ...


Table = TypeVar("Table", bound=HasSize)


class TableCache:
    """Drops the tables used longest ago once they pass `max_bytes`, but always keeps the latest."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: collections.OrderedDict[Hashable, tuple[Any, int]] = collections.OrderedDict()
        self._held = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable, build: Callable[[], Table]) -> Table:
        with self._lock:
            table, nbytes = self._entries.get(key, (None, 0))
        _limits.check("max_table_bytes", nbytes, "The token table")
        # A caller may have donated the table to a jitted function, which deletes the arrays it can reuse.
        if table is None or any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(table)):
            with building():
                table = build()
            nbytes = table.nbytes
        with self._lock:
            self._held += nbytes - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = table, nbytes
            while self._held > self.max_bytes and len(self._entries) > 1:
                self._held -= self._entries.popitem(last=False)[1][1]
        return table

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._held = 0
