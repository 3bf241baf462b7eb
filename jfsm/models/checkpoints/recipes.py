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
            shapes |= dict.fromkeys(self._tensors(name), _swapped(shape) if self.transposed else shape)
        return shapes

    def fuse(self, read: Callable[[str], np.ndarray]) -> np.ndarray:
        def piece(name: str) -> np.ndarray:
            array = np.stack(list(map(read, self._tensors(name)))) if "{}" in name else read(name)
            return array.mT if self.transposed else array

        fused = self.layout.outputs.join(list(map(piece, self.names)), self._axis)
        return np.ascontiguousarray(fused).reshape(self.layout.shape)

    def unfuse(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        pieces = self.layout.outputs.split(weight, self._axis, len(self.names))
        tensors: dict[str, np.ndarray] = {}
        for name, piece in zip(self.names, pieces, strict=True):
            arrays = list(piece) if "{}" in name else [piece.mT if self.transposed else piece]
            tensors |= dict(zip(self._tensors(name), arrays, strict=True))
        return {
            name: np.ascontiguousarray(tensors[name]).reshape(shape) for name, shape in self.shapes.items()
        }

    @property
    def _axis(self) -> int:
        return 1 if self.layout.experts else 0

    def _tensors(self, name: str) -> list[str]:
        return list(map(name.format, range(self.layout.experts or 0))) if "{}" in name else [name]


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return *shape[:-2], shape[-1], shape[-2]


def recipes(config: Config, stored: Collection[str] = ()) -> Weights:
    """The tree of weights with a `Recipe` for each, under the names that the `stored` tensors use."""
    family = FAMILIES[config.family]

    def part(path: tuple[Any, ...], layout: PartLayout) -> dict[str, Recipe]:
        name = path[-1].key
        scope = f"{family.names['layers']}.{path[1].idx}." if len(path) > 1 else ""

        def recipe(modules: str, kind: str, layout: PartLayout) -> Recipe:
            used = modules.split()[: len(layout.outputs.sections)]
            ending = "_bias" if kind == "bias" else ""
            names = (scope + (m[:-1] + ending if m[-1] == "!" else f"{m}.{kind}") for m in used)
            is_matrix = bool(scope and layout.inputs)
            transposed = family.transposed or (family.transposed_experts and bool(layout.experts))
            return Recipe(layout, tuple(names), transposed and is_matrix, name == "convolution" and is_matrix)

        has_experts = scope and config.layers[path[1].idx].experts
        own = family.names | family.names_beside_experts if has_experts else family.names
        modules, other = own[name], family.other_names.get(name)
        if other and recipe(other, "weight", layout).names[0].format(0) in stored:
            modules = other
        found = {"weight": recipe(modules, "weight", layout)}
        return found | {"bias": recipe(modules, "bias", layout.of_bias)} if layout.bias else found

    return jax.tree.map_with_path(part, layouts(config))
