"""Interning: small integers that stand for larger keys while an automaton is built."""

from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


class Numbering(dict[Key, int], Generic[Key]):
    """A dict that gives each new key the next number when it is looked up. `key[number]` is the inverse."""

    def __init__(self, *first: Key) -> None:
        super().__init__((key, number) for number, key in enumerate(first))
        self.key = list(first)

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self.key)
        self.key.append(key)
        return number
