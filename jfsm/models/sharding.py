"""Where the axes of a decoder's arrays meet those of a mesh.

Data axes split the rows of a batch, and tensor axes split the weights. No result depends on these choices.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jfsm._errors import Error
from jfsm._meshes import Arguments, Tree, on_mesh, placed

DATA_NAMES = ("data", "batch", "dp", "fsdp", "replica")
TENSOR_NAMES = ("model", "tensor", "tp")

# For each kind of array, the axes that tensor shards may split, best first. The first that they divide is
# taken, and if there is none, each shard holds the whole.
_WEIGHTS = {
    # A product that is split by its outputs feeds one that is split by its inputs, so a pair needs one sum.
    "qkv": (0,),
    "out": (1,),
    "up": (0,),
    "down": (1,),
    "recurrence_in": (0,),
    "convolution": (0,),
    "recurrence_out": (1,),
    # Each expert is split as an MLP is, so every device has the same work, whichever experts are chosen.
    "experts_up": (1,),
    "experts_down": (2,),
    "layer_embedding": (0, 1),
    "embedding": (0, 1),
    "head": (0, 1),
}
_ACTIVATIONS = {
    "stream": (),  # [batch, ...]
    "heads": (1, 0, -1),  # [batch, kv_heads, ..., head_width]
    "outputs": (-1,),  # [batch, ..., outputs]
    "logits": (0,),  # [batch, ..., vocab], in whole rows, so that masking and sampling need no collective
}


def check_mesh(mesh: Any) -> None:
    if mesh is None:
        return
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise Error(f"`mesh` must be a jax.sharding.Mesh with devices, as from jax.make_mesh, not {mesh!r}.")
    for name, size in mesh.shape.items():
        if size > 1 and name not in DATA_NAMES + TENSOR_NAMES:
            raise Error(
                f"It is unclear what the mesh's axis {name!r} should split. To split the batch, name it one "
                f"of {', '.join(DATA_NAMES)}. To split the weights, name it one of {', '.join(TENSOR_NAMES)}."
            )


def weight_sharding(mesh: Mesh, path: tuple[Any, ...], shape: tuple[int, ...]) -> NamedSharding:
    """For the weight at this path in the tree of weights."""
    tensor = _named(mesh, TENSOR_NAMES)
    splits = (axis for axis in _WEIGHTS.get(path[-2].key, ()) if axis < len(shape))
    split = next((axis for axis in splits if shape[axis] % _size(mesh, tensor) == 0), None)
    return NamedSharding(
        mesh, PartitionSpec(*(tensor if axis == split else None for axis in range(len(shape))))
    )


def activation_spec(mesh: AbstractMesh, kind: str, shape: tuple[int, ...], *, even: bool) -> PartitionSpec:
    """Within a program, rows may be shared out unevenly. Its results need `even` shards."""
    if not shape:
        return PartitionSpec()
    data, tensor = _named(mesh, DATA_NAMES), _named(mesh, TENSOR_NAMES)
    names: list[tuple[str, ...]] = [()] * len(shape)
    if shape[0] % _size(mesh, data) == 0 or (shape[0] > 1 and not even):
        names[0] = data
    for axis in _ACTIVATIONS[kind]:
        if shape[axis] % _size(mesh, names[axis] + tensor) == 0:
            names[axis] += tensor
            break
    return PartitionSpec(*names)


def hint(kind: str, array: jax.Array) -> jax.Array:
    """Tells the compiler where an activation belongs. Without a mesh it does nothing."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _named(mesh, DATA_NAMES + TENSOR_NAMES):
        return array
    return lax.with_sharding_constraint(array, activation_spec(mesh, kind, array.shape, even=False))


def whole_heads(array: jax.Array, like: tuple[int, ...] | None = None) -> jax.Array:
    """Gathers an activation on its way to or from a cache, shaped `like` it, that is split by width.

    XLA knows no short way between that split and a product's, and would rematerialise whatever lies between.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_split_by_width = activation_spec(mesh, "heads", like or array.shape, even=False)[-1]
    return hint("stream", array) if is_split_by_width else array


def keeps_shards(program: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
    """As `on_mesh`, for a decoder's own programs, whose results are too large to replicate."""

    def place(results: Tree, mesh: AbstractMesh) -> Tree:
        def place_leaf(leaf: jax.Array) -> jax.Array:
            kind = "heads" if leaf.ndim == 4 else "stream"
            return placed(leaf, mesh, activation_spec(mesh, kind, leaf.shape, even=True))

        return jax.tree.map(place_leaf, results) if mesh.explicit_axes else results

    return on_mesh(program, place)


def _named(mesh: Mesh | AbstractMesh, names: tuple[str, ...]) -> tuple[str, ...]:
    """Leaves out the axes that a caller's `shard_map` has already split."""
    return tuple(name for name in mesh.axis_names if name in names and name not in mesh.manual_axes)


def _size(mesh: Mesh | AbstractMesh, names: tuple[str, ...]) -> int:
    return math.prod(mesh.shape[name] for name in names)
