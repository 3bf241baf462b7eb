"""Sets of characters, and their form as bit masks."""

import bisect
import functools
from collections.abc import Iterable
from typing import TypeVar

from jfsm.automata.core.budget import Budget

# Inclusive ranges of code points that neither touch nor hold a surrogate, so equal sets compare equal.
# A frozenset remembers its hash, which matters for the hundreds of ranges in a class such as \w.
CharSet = frozenset[tuple[int, int]]

Target = TypeVar("Target")

LAST = 0x10FFFF
ANY: CharSet = frozenset({(0, 0xD7FF), (0xE000, LAST)})


def from_ranges(ranges: Iterable[tuple[int, int]]) -> CharSet:
    """The characters in any of these inclusive ranges."""
    merged: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(high, merged[-1][1]))
        else:
            merged.append((low, high))
    return frozenset(
        (max(low, first), min(high, last))
        for low, high in merged
        for first, last in ANY
        if low <= last and high >= first
    )


def of(characters: Iterable[str]) -> CharSet:
    return from_ranges((point, point) for point in map(ord, characters))


@functools.lru_cache(maxsize=4096)
def single(character: str) -> CharSet:
    return of(character)


def complement(chars: CharSet) -> CharSet:
    gaps, start = [], 0
    for low, high in [*sorted(chars), (LAST + 1, LAST + 1)]:
        if start < low:
            gaps.append((start, low - 1))
        start = high + 1
    return from_ranges(gaps)


def difference(chars: CharSet, unwanted: CharSet) -> CharSet:
    return complement(from_ranges(complement(chars) | unwanted))


class Alphabet:
    """Splits the code points into intervals at the bounds of some sets, and gives each interval a bit.

    Each set is then an integer, its *mask*, and a union or an intersection is one operation on integers. For
    the sets [a-f] and [d-z], the intervals are a-c, d-f and g-z, and the masks are 0b011 and 0b110.
    """

    def __init__(self, sets: Iterable[CharSet], budget: Budget) -> None:
        distinct = set(sets)
        ranges = sum(map(len, distinct))
        budget.spend(3 * ranges)
        self._cuts = sorted({cut for chars in distinct for low, high in chars for cut in (low, high + 1)})
        self._budget = budget
        self.weight = 1 + len(self._cuts) // 1024  # the work of one operation on a mask
        budget.spend((ranges + 2 * len(distinct)) * self.weight)
        bit = {cut: index for index, cut in enumerate(self._cuts)}
        self.masks = {
            chars: sum((1 << bit[high + 1]) - (1 << bit[low]) for low, high in chars) for chars in distinct
        }
        self._sets = {mask: chars for chars, mask in self.masks.items()}

    @property
    def size(self) -> int:
        """An upper bound on the bit length of every mask."""
        return len(self._cuts)

    def bit(self, point: int) -> int:
        """The mask of the interval that holds a code point."""
        return 1 << bisect.bisect(self._cuts, point) >> 1

    def charset(self, mask: int) -> CharSet:
        if mask in self._sets:
            return self._sets[mask]
        changes, cuts = mask ^ (mask << 1), []
        self._budget.spend(changes.bit_count() * (2 + self.weight))
        while changes:
            bit = changes.bit_length() - 1
            cuts.append(self._cuts[bit])
            changes ^= 1 << bit
        return frozenset((low, end - 1) for end, low in zip(cuts[::2], cuts[1::2], strict=True))

    def split(self, moves: Iterable[tuple[int, tuple[Target, ...]]]) -> dict[int, tuple[Target, ...]]:
        """Makes (mask, targets) pairs disjoint. Each part has the targets of all the moves that cover it."""
        by_mask: dict[int, list[Target]] = {}
        steps = copied = 0
        for mask, targets in moves:
            by_mask.setdefault(mask, []).extend(targets)
            steps += 1
        self._budget.spend(steps * self.weight)
        parts: dict[int, tuple[Target, ...]] = {}
        covered = 0
        for mask, gathered in by_mask.items():
            targets = tuple(gathered)
            shared = mask & covered
            if shared:
                steps = 1 if shared in parts else len(parts)
                for part in [shared] if shared in parts else [part for part in parts if part & shared]:
                    before = parts.pop(part)
                    if part & ~shared:
                        parts[part & ~shared] = before
                    parts[part & shared] = before + targets
                    steps += 6
                    copied += len(before) + len(targets)
                self._budget.spend(steps * self.weight // 2 + copied // 8)
                copied = 0
            if mask != shared:
                parts[mask ^ shared] = targets
                covered |= mask
        return parts
