"""Manages a rollout's weights: the actor's own arrays, or a copy on other devices or in another dtype."""

import math
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding
from tunix.rl import utils


def can_share(actor: nnx.Module, mesh: Mesh | None, dtype: Any) -> bool:
    weights = jax.tree.leaves(nnx.state(actor, nnx.Param))
    return _lies_on(actor, mesh) and all(leaf.dtype == _dtype_for(leaf, dtype) for leaf in weights)


def own_copy(actor: nnx.Module, mesh: Mesh | None, dtype: Any) -> nnx.Module:
    copy = nnx.clone(actor)
    weights = nnx.state(copy, nnx.Param)
    nnx.update(copy, jax.tree.map(lambda leaf: leaf.astype(_dtype_for(leaf, dtype)), weights))
    if mesh is not None and not _lies_on(actor, mesh):
        nnx.update(copy, jax.tree.map(lambda leaf: _moved(leaf, _sharding_on(mesh, leaf)), nnx.state(copy)))
    return copy


def update(module: nnx.Module, weights: nnx.State) -> None:
    """Replaces weights. Each new array takes the old one's dtype and sharding, so nothing compiles again."""
    held = dict(nnx.to_flat_state(nnx.state(module)))
    old, structure = jax.tree.flatten(
        nnx.from_flat_state([(path, held[path]) for path, _ in nnx.to_flat_state(weights)])
    )
    pairs = zip(jax.tree.leaves(weights), old, strict=True)
    new = [_moved(leaf.astype(like.dtype), like.sharding) for leaf, like in pairs]
    nnx.update(module, jax.tree.unflatten(structure, new))


def _moved(leaf: jax.Array, target: Sharding) -> jax.Array:
    own = leaf.sharding
    if not isinstance(target, NamedSharding) or own.shard_shape(leaf.shape) == target.shard_shape(leaf.shape):
        return leaf if own == target else jax.device_put(leaf, target)
    # `device_put` would reshard through the host. So one program gathers the array, it moves whole to the
    # other devices, and a second program splits it there.
    whole = _laid_out(leaf, own.update(spec=PartitionSpec())) if isinstance(own, NamedSharding) else leaf
    return _laid_out(jax.device_put(whole, target.update(spec=PartitionSpec())), target)


def _laid_out(leaf: jax.Array, sharding: NamedSharding) -> jax.Array:
    with cast(Mesh, sharding.mesh):  # tunix may have entered another mesh.
        return jax.jit(_same, out_shardings=sharding)(leaf)


def _same(leaf: jax.Array) -> jax.Array:
    return leaf


def _lies_on(actor: nnx.Module, mesh: Mesh | None) -> bool:
    return mesh is None or mesh.empty or utils.get_pytree_mesh_info(nnx.state(actor)) == mesh


def _dtype_for(leaf: jax.Array, dtype: Any) -> Any:
    return leaf.dtype if dtype is None or not jnp.issubdtype(leaf.dtype, jnp.floating) else jnp.dtype(dtype)


def _sharding_on(mesh: Mesh, leaf: jax.Array) -> NamedSharding:
    """Keeps the array's current sharding along those axes that this mesh has and that divide it."""

    def kept(axes: Any, size: int) -> tuple[str, ...] | None:
        names = tuple(name for name in (axes if isinstance(axes, tuple) else [axes]) if name in mesh.shape)
        return names if names and size % math.prod(mesh.shape[name] for name in names) == 0 else None

    spec = getattr(leaf.sharding, "spec", ())
    return NamedSharding(mesh, PartitionSpec(*map(kept, spec, leaf.shape)))
