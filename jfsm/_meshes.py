"""Runs jfsm's programs on any mesh, whether its axes are Explicit or Auto.

Explicit axes make every gather name the sharding of its result. So inside a program they are turned into
Auto ones, and the compiler spreads the work from the shardings of the weights and the model's hints.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar

import jax
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")
Arguments = ParamSpec("Arguments")


def mesh_of(tree: Any) -> AbstractMesh:
    """The mesh that is set, or else the one that these arrays lie on. It is empty if there is none."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    current = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if not mesh.empty), current) if current.empty else current


@contextlib.contextmanager
def auto_axes(tree: Tree) -> Iterator[Tree]:
    """While tracing: sets the arrays' mesh with Auto axes, and gives them as arrays of that mesh."""

    def convert(leaf: Any) -> Any:
        is_explicit = isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.mesh.explicit_axes
        return jax.sharding.reshard(leaf, PartitionSpec()) if is_explicit else leaf

    with jax.sharding.use_abstract_mesh(_as_auto(mesh_of(tree))):
        yield jax.tree.map(convert, tree)


def placed(array: jax.Array, mesh: AbstractMesh, spec: PartitionSpec) -> jax.Array:
    """Moves a result that was traced under `auto_axes` back to the caller's mesh, with this sharding."""
    if mesh.auto_axes or mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(_as_auto(mesh)):
            array = lax.with_sharding_constraint(array, spec)
    if not mesh.explicit_axes:
        return array
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.reshard(array, spec if not mesh.auto_axes else PartitionSpec())


def replicated(tree: Tree, mesh: AbstractMesh) -> Tree:
    """Gives every device a whole copy of traced results, so that every process can read them."""
    return jax.tree.map(lambda leaf: placed(leaf, mesh, PartitionSpec()), tree)


def on_mesh(
    program: Callable[Arguments, Tree], place: Callable[[Any, AbstractMesh], Any] = replicated
) -> Callable[Arguments, Tree]:
    """Wraps a function to run on its arguments' mesh. Apply it inside `jax.jit`.

    `place` chooses the sharding of the results.
    """

    @functools.wraps(program)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Tree:
        mesh = mesh_of((args, kwargs))
        with auto_axes((args, kwargs)) as (args, kwargs):
            results = program(*args, **kwargs)
        return place(results, mesh)

    return run


def gathered(value: Tree) -> Tree:
    """Replicates a small input if it is a sharded array, so that the host can read it too."""
    if isinstance(value, jax.core.Tracer):
        is_sharded = any(jax.typeof(value).sharding.spec)
    else:
        sharding = getattr(value, "sharding", None)
        is_sharded = isinstance(sharding, NamedSharding) and not sharding.is_fully_replicated
    return _gather(value) if is_sharded else value


def _as_auto(mesh: AbstractMesh) -> AbstractMesh:
    return mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))


@jax.jit
@on_mesh
def _gather(array: jax.Array) -> jax.Array:
    return array
