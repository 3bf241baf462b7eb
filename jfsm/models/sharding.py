"""Where the axes of a decoder's arrays meet those of a mesh.

Data axes split the rows of a batch. The others split the weights, and in a pass of few tokens, such as a
step, each device multiplies by its own share of them. A pass of many tokens would send more activations that
way than there are weights. So there the `fsdp` and `expert` axes split the rows, and each layer gathers its
weights along them, as in fully sharded training. No result depends on these choices.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Shaped

from jfsm._errors import Error
from jfsm._meshes import Arguments, Tree, on_mesh, placed

AnyMesh: TypeAlias = Mesh | AbstractMesh
Names: TypeAlias = tuple[str, ...]  # of a mesh's axes

DATA_NAMES = ("data", "batch", "dp", "replica")
TENSOR_NAMES = ("model", "tensor", "tp")
EXPERT_NAMES = ("expert", "ep")
_GATHERED_NAMES = (*EXPERT_NAMES, "fsdp")
_WEIGHT_NAMES = TENSOR_NAMES + _GATHERED_NAMES
_MANY_TOKENS, _LONG_ROWS = 8192, 32  # A pass with both gathers weights. None in the decoding loop has.

# For each kind of array, the axes that a mesh's axis may split, best first. The first that it divides is
# taken, and if there is none, each shard holds the whole.
_WEIGHTS = {
    # A product that is split by its outputs feeds one that is split by its inputs, so a pair needs one sum.
    "qkv": (0,),
    "query": (0,),
    "query_up": (0,),
    "latent_up": (0,),
    "out": (1,),
    "up": (0,),
    "down": (1,),
    "recurrence_in": (0,),
    "convolution": (0,),
    "recurrence_out": (1,),
    # An `expert` axis deals out whole experts. The others split each as they do an MLP.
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
# Kinds and ranks whose last axes are [time, width]. A cache has four axes, and keeps its split in every pass.
_OF_A_PASS = (("stream", 3), ("stream", 5), ("heads", 5), ("outputs", 3))


def check_mesh(mesh: Any) -> None:
    if mesh is None:
        return
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise Error(f"`mesh` must be a jax.sharding.Mesh with devices, as from jax.make_mesh, not {mesh!r}.")
    for name, size in mesh.shape.items():
        if size > 1 and name not in DATA_NAMES + _WEIGHT_NAMES:
            raise Error(
                f"It is unclear what the mesh's axis {name!r} should split. To split the batch, name it one "
                f"of {', '.join(DATA_NAMES)}. To split the weights, use {', '.join(_WEIGHT_NAMES)}."
            )


def weight_sharding(mesh: AnyMesh, path: tuple[Any, ...], shape: tuple[int, ...]) -> NamedSharding:
    """For the weight at this path in the tree of weights."""
    return NamedSharding(mesh, _weight_spec(mesh, path[-2].key, shape, _weight_axes(mesh)))


def _weight_spec(mesh: AnyMesh, part: str, shape: tuple[int, ...], axes: Names) -> PartitionSpec:
    names: list[Names] = [()] * len(shape)
    for name in axes:
        whole_experts = (0,) if name in EXPERT_NAMES and part.startswith("experts_") else ()
        _split(mesh, names, shape, (name,), whole_experts + _WEIGHTS[part] if part in _WEIGHTS else ())
    return PartitionSpec(*names)


def activation_spec(mesh: AbstractMesh, kind: str, shape: tuple[int, ...], *, even: bool) -> PartitionSpec:
    """Within a program, rows may be shared out unevenly. Its results need `even` shards."""
    if not shape:
        return PartitionSpec()
    names: list[Names] = [()] * len(shape)
    data = _named(mesh, DATA_NAMES)
    if shape[0] % _size(mesh, data) == 0 or (shape[0] > 1 and not even):
        names[0] = data
    gathered = _gathered_axes(mesh, shape) if (kind, len(shape)) in _OF_A_PASS else ()
    names[0] += gathered
    axes, tensor = _ACTIVATIONS[kind], _weight_axes(mesh) if kind == "logits" else _named(mesh, TENSOR_NAMES)
    _split(mesh, names, shape, tensor, axes)
    if not gathered:  # They split heads only beside the tensor axes, since XLA could not trade the two.
        rest = axes[1:] if kind == "heads" and names[1] != tensor else axes
        _split(mesh, names, shape, _weight_axes(mesh)[len(tensor) :], rest)
    return PartitionSpec(*names)


def _split(
    mesh: AnyMesh, names: list[Names], shape: tuple[int, ...], more: Names, axes: Iterable[int]
) -> None:
    """Gives `more` of the mesh's axes to the first of the array's `axes` that they divide."""
    for axis in axes:
        if axis < len(shape) and shape[axis] % _size(mesh, names[axis] + more) == 0:
            names[axis] += more
            return


def gathers_weights(x: Float[Array, "batch time width"]) -> bool:
    return bool(_gathered_axes(jax.sharding.get_abstract_mesh(), x.shape))


def with_split_gradients(weights: Tree) -> Tree:
    """The same weights. On Auto axes, XLA would otherwise leave each device with whole gradients."""
    mesh = jax.sharding.get_abstract_mesh()

    def marked(path: tuple[Any, ...], weight: Array) -> Array:
        if path[-2].key not in _WEIGHTS:
            return weight
        return _with_tangent_at(weight_sharding(mesh, path, weight.shape).spec, weight)

    return jax.tree.map_with_path(marked, weights) if _weight_axes(mesh) else weights


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_tangent_at(spec: PartitionSpec, weight: Array) -> Array:
    return weight


_with_tangent_at.defjvp(
    lambda spec, given, tangents: (given[0], lax.with_sharding_constraint(tangents[0], spec))
)


def by_experts(
    mix: Callable[..., Array],
    up: dict[str, Array],
    down: dict[str, Array],
    *tokens: Shaped[Array, "batch time _"],
) -> Array:
    """Sums `mix(up, down, index of their first expert, *tokens)` over the shards of the experts.

    Left to itself, XLA would gather the experts to pick the chosen ones out.
    """
    mesh, shape = jax.sharding.get_abstract_mesh(), down["weight"].shape
    if mesh.size <= 1 or mesh.manual_axes:
        return mix(up, down, 0, *tokens)
    gathered = _gathered_axes(mesh, tokens[0].shape)  # Along an `expert` axis, it is the tokens that move.
    kept = tuple(name for name in _weight_axes(mesh) if name in EXPERT_NAMES or name not in gathered)
    experts, _, hidden = _weight_spec(mesh, "experts_down", shape, kept)
    summed = _flat(experts) + _flat(hidden)
    stream = activation_spec(mesh, "stream", tokens[0].shape, even=True)
    rows = tuple(name for name in _flat(stream[0]) if name not in summed)
    up_spec = PartitionSpec(experts, hidden)
    down_specs = jax.tree.map(lambda array: PartitionSpec(*(experts, None, hidden)[: array.ndim]), down)
    return jax.shard_map(
        lambda up, down, ids, *tokens: mix(up, down, ids[0], *tokens)[None],
        in_specs=(up_spec, down_specs, PartitionSpec(experts), *[PartitionSpec(rows)] * len(tokens)),
        out_specs=PartitionSpec(summed, rows),
        check_vma=False,
    )(up, down, jnp.arange(shape[0]), *tokens).sum(0)


def has_whole_heads(shape: tuple[int, ...]) -> bool:
    """Whether every device holds as many whole heads of a cache with this shape as every other."""
    mesh = jax.sharding.get_abstract_mesh()
    even, inside = (activation_spec(mesh, "heads", shape, even=each) for each in (True, False))
    return even == inside and not even[-1]


def by_heads(attend: Callable[..., Tree], like: tuple[int, ...], *arrays: Any) -> Tree:
    """Runs a kernel, which XLA cannot split, on each device's rows and heads, as an array `like` has them."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.size <= 1:
        return attend(*arrays)
    spec = PartitionSpec(*activation_spec(mesh, "heads", like, even=True)[:2])
    return jax.shard_map(attend, in_specs=spec, out_specs=spec, check_vma=False)(*arrays)


def hint(kind: str, array: jax.Array) -> jax.Array:
    """Tells the compiler where an activation belongs. Without a mesh it does nothing."""
    mesh = jax.sharding.get_abstract_mesh()
    if not _named(mesh, DATA_NAMES + _WEIGHT_NAMES):
        return array
    return lax.with_sharding_constraint(array, activation_spec(mesh, kind, array.shape, even=False))


def whole_heads(array: jax.Array, like: tuple[int, ...] | None = None) -> jax.Array:
    """Puts an activation, on its way to or from a cache shaped `like` it, where it can be reshaped.

    XLA would rematerialise whatever lies between a product's split and an awkward one of the cache: by width,
    or by heads along one axis of the weights and by rows along another. So it is gathered along those.
    """
    mesh, shape = jax.sharding.get_abstract_mesh(), like or array.shape
    if not _named(mesh, DATA_NAMES + _WEIGHT_NAMES):
        return array
    rows, heads, width = activation_spec(mesh, "heads", (*shape[:2], shape[-1]), even=bool(like))
    if width or (heads and set(_flat(rows)).intersection(_weight_axes(mesh))):
        spec = activation_spec(mesh, "stream", like or array.shape, even=bool(like))[:1]
        return lax.with_sharding_constraint(array, PartitionSpec(*spec))
    return lax.with_sharding_constraint(array, PartitionSpec(rows, heads)) if like else array


def keeps_shards(program: Callable[Arguments, Tree]) -> Callable[Arguments, Tree]:
    """As `on_mesh`, for a decoder's own programs, whose results are too large to replicate."""

    def place(results: Tree, mesh: AbstractMesh) -> Tree:
        def place_leaf(leaf: jax.Array) -> jax.Array:
            kind = "heads" if leaf.ndim == 4 else "stream"
            return placed(leaf, mesh, activation_spec(mesh, kind, leaf.shape, even=True))

        return jax.tree.map(place_leaf, results) if mesh.explicit_axes else results

    return on_mesh(program, place)


def _weight_axes(mesh: AnyMesh) -> Names:
    """Those that are gathered come last, so that a gather leaves a device one block of rows."""
    return (*_named(mesh, TENSOR_NAMES), *_named(mesh, EXPERT_NAMES), *_named(mesh, ("fsdp",)))


def _gathered_axes(mesh: AbstractMesh, stream: tuple[int, ...]) -> Names:
    """The axes of the weights that split the rows instead, in a pass over a stream of this shape."""
    (batch, *_, time, _), names = stream, _named(mesh, _GATHERED_NAMES)
    is_large = batch * time >= _MANY_TOKENS and time >= _LONG_ROWS
    return names if is_large and batch % _size(mesh, _named(mesh, DATA_NAMES) + names) == 0 else ()


def _flat(entry: str | Names | None) -> Names:
    """The names in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else entry or ()


def _named(mesh: AnyMesh, names: Names) -> Names:
    """Leaves out the axes that a caller's `shard_map` has already split, and those that split nothing."""
    split = (name for name in mesh.axis_names if mesh.shape[name] > 1 and name not in mesh.manual_axes)
    return tuple(name for name in split if name in names)


def _size(mesh: AnyMesh, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)
