"""How each weight is made of a checkpoint's tensors, and those of it."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np

from jfsm.models.config import Config
from jfsm.models.families import FAMILIES
from jfsm.models.weights import PartLayout, Weights, layouts


@dataclasses.dataclass(frozen=True)
class Recipe:
    layout: PartLayout
    names: tuple[str, ...]  # A tensor for each piece, without the family's prefix. {} is an expert's index.
    transposed: bool
    is_convolution: bool

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors, as they are stored."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, outputs in zip(self.names, self.layout.outputs.sizes(len(self.names)), strict=True):
            stacked = None if "{}" in name else self.layout.experts
            shape = tuple(filter(None, (stacked, outputs, int(self.is_convolution), self.layout.inputs)))
            shapes |= dict.fromkeys(self._tensors(name), shape[::-1] if self.transposed else shape)
        return shapes

    def fuse(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        def piece(name: str) -> np.ndarray:
            array = np.stack(list(map(read, self._tensors(name)))) if "{}" in name else read(name)
            return array.T if self.transposed else array

        fused = self.layout.outputs.join(list(map(piece, self.names)), self._axis)
        return np.ascontiguousarray(fused).reshape(self.layout.shape)

    def unfuse(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        pieces = self.layout.outputs.split(weight, self._axis, len(self.names))
        tensors: dict[str, np.ndarray] = {}
        for name, piece in zip(self.names, pieces, strict=True):
            arrays = list(piece) if "{}" in name else [piece.T if self.transposed else piece]
            tensors |= dict(zip(self._tensors(name), arrays, strict=True))
        return {
            name: np.ascontiguousarray(tensors[name]).reshape(shape) for name, shape in self.shapes.items()
        }

    @property
    def _axis(self) -> int:
        return 1 if self.layout.experts else 0

    def _tensors(self, name: str) -> list[str]:
        return list(map(name.format, range(self.layout.experts or 0))) if "{}" in name else [name]


def recipes(config: Config, stored: Collection[str] = ()) -> Weights:
    """The tree of weights with a `Recipe` for each, under the names that the `stored` tensors use."""
    family = FAMILIES[config.family]

    def part(path: tuple[Any, ...], layout: PartLayout) -> dict[str, Recipe]:
        name = path[-1].key
        scope = f"{family.names['layers']}.{path[1].idx}." if len(path) > 1 else ""

        def recipe(modules: str, kind: str, layout: PartLayout) -> Recipe:
            used = modules.split()[: len(layout.outputs.sections)]
            names = (scope + (module[:-1] if module[-1] == "!" else f"{module}.{kind}") for module in used)
            return Recipe(layout, tuple(names), family.transposed and bool(scope), name == "convolution")

        modules, other = family.names[name], family.other_names.get(name)
        if other and recipe(other, "weight", layout).names[0].format(0) in stored:
            modules = other
        found = {"weight": recipe(modules, "weight", layout)}
        return found | {"bias": recipe(modules, "bias", PartLayout(layout.outputs))} if layout.bias else found

    return jax.tree.map_with_path(part, layouts(config))
