"""`jax.jit`, on the arguments' mesh, with a bound on how many compiled programs a process keeps.

JAX keeps every program. On a CPU one that holds a model takes hundreds of memory mappings, of the 65,530 that
Linux allows, so a process that met a hundred shapes would die.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh

from jfsm._meshes import Tree, on_mesh, replicated
from jfsm._progress import compiling
from jfsm._tracing import is_traced


def _slot(key: Hashable) -> list[Callable[..., Any]]:
    """Makes the cache entry for one jitted function. When the entry is evicted, JAX frees its program."""
    return []


# Small programs come in many more shapes, and must not push out those that took seconds to compile.
_SLOTS = {True: functools.lru_cache(maxsize=32)(_slot), False: functools.lru_cache(maxsize=128)(_slot)}


def in_place(results: Tree, mesh: AbstractMesh) -> Tree:
    """A `place` that leaves results sharded as they are, for those that are too large to replicate."""
    return results


def program(
    *, large: bool = False, place: Callable[[Any, AbstractMesh], Any] = replicated, donates: int | None = None
) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
    """Compiles a function. Its positional arguments are traced, and its keyword arguments are static.

    Args:
        large: Whether it runs a model.
        place: Puts the results on the mesh.
        donates: The position of an argument that it may overwrite.
    """

    def decorate(function: Callable[..., Tree]) -> Callable[..., Tree]:
        def jitted(static: dict[str, Any]) -> Callable[..., Any]:
            def anchored(*args: Any) -> tuple[Any, Any]:
                # JAX runs a program on the devices of the arguments that it uses. Returning an empty slice of
                # the first argument, such as a weight, makes that one count as used. `keep_unused` would do
                # so too, but JAX then never frees the program.
                return function(*args, **static), [jnp.ravel(x)[:0] for x in jax.tree.leaves(args)[:1]]

            anchored.__name__ = function.__name__
            placed = on_mesh(anchored, lambda pair, mesh: (place(pair[0], mesh), pair[1]))
            return jax.jit(placed, donate_argnums=() if donates is None else donates)

        @functools.wraps(function)
        def run(*args: Any, **static: Any) -> Tree:
            leaves, structure = jax.tree.flatten(args)
            types = tuple(getattr(leaf, "aval", None) or jax.typeof(leaf) for leaf in leaves)
            slot = _SLOTS[large]((function, structure, types, *static.items()))
            with compiling(not slot and not is_traced(leaves)):
                slot[:] = slot or [jitted(static)]
                return slot[0](*args)[0]

        return run

    return decorate
