"""Products that share an input, as one matrix."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np

AnyArray = TypeVar("AnyArray", np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True)
class Fusion:
    """Each section is cut into groups, which are interleaved, so any even split of the rows is usable alone.

    A checkpoint keeps the sections in one piece or several. The first has those that the others leave.
    """

    sections: tuple[int, ...]  # The outputs of each product.
    groups: int = 1

    def sizes(self, pieces: int) -> tuple[int, ...]:
        first = len(self.sections) - pieces + 1
        return sum(self.sections[:first]), *self.sections[first:]

    def join(self, pieces: Sequence[AnyArray], axis: int) -> AnyArray:
        if len(self.sections) == 1:
            return pieces[0]
        numpy: Any = pieces[0].__array_namespace__()
        cuts: list[int] = list(itertools.accumulate(self.sections[: -len(pieces)]))
        before, after = pieces[0].shape[:axis], pieces[0].shape[axis + 1 :]
        sections = [*numpy.split(pieces[0], cuts, axis), *pieces[1:]]
        grouped = [section.reshape(*before, self.groups, -1, *after) for section in sections]
        return numpy.concatenate(grouped, axis + 1).reshape(*before, -1, *after)

    def split(self, fused: np.ndarray, axis: int, pieces: int) -> list[np.ndarray]:
        if len(self.sections) == 1:
            return [fused]
        before, after = fused.shape[:axis], fused.shape[axis + 1 :]
        grouped = fused.reshape(*before, self.groups, -1, *after)
        cuts = np.cumsum(self.sections[:-1]) // self.groups
        sections = [section.reshape(*before, -1, *after) for section in np.split(grouped, cuts, axis + 1)]
        first = len(sections) - pieces + 1
        return [np.concatenate(sections[:first], axis), *sections[first:]]
