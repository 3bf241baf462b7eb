"""Groups prompts by their common prefix, such as the few-shot examples of one task."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

Ids: TypeAlias = tuple[int, ...]

_FURTHER = 16  # A group splits off only if it shares this many more tokens than its parent group.


def by_prefix(prompts: Sequence[Ids], fewest: int) -> Iterator[tuple[Ids, list[int]]]:
    """Yields each group's common prefix and the indices of its prompts, longest prompt first.

    A group splits off only if it has at least `fewest` prompts, because its last batch is seldom full.
    """
    waiting = [list(range(len(prompts)))] if prompts else []
    while waiting:
        members = waiting.pop()
        # The common prefix of the first and the last prompt in sorted order is common to all of them.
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
