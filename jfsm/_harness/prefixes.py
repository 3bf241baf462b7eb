"""Finds the prompts that begin alike, as those of one task with the same examples do."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

Ids: TypeAlias = tuple[int, ...]

_FURTHER = 16  # tokens that a group must share beyond its parent's, to be read apart from it


def by_prefix(prompts: Sequence[Ids], fewest: int) -> Iterator[tuple[Ids, list[int]]]:
    """Each group's prefix, and its indices with the longest prompt first.

    Only `fewest` prompts or more split off as a group, since a group's last batch is seldom full.
    """
    waiting = [list(range(len(prompts)))] if prompts else []
    while waiting:
        members = waiting.pop()
        # What the first and the last in sorted order share, all do.
        low, high = min(prompts[i] for i in members), max(prompts[i] for i in members)
        shared = sum(1 for _ in itertools.takewhile(lambda x: x[0] == x[1], zip(low, high, strict=False)))
        branches, rest = collections.defaultdict(list), []
        for index in members:
            branches[prompts[index][shared : shared + _FURTHER]].append(index)
        for further, branch in branches.items():
            if len(further) == _FURTHER and len(branch) >= fewest:
                waiting.append(branch)
            else:
                rest += branch
        if rest:
            yield low[:shared], sorted(rest, key=lambda index: -len(prompts[index]))
