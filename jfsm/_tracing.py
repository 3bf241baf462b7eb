"""Tells values that are known on the host from those that a JAX transformation is tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_under_jit() -> bool:
    """A jitted function may give jfsm only values that it has closed over, but its results are traced."""
    return is_traced(jax.device_put(False))


def on_host(tree: Any) -> Any:
    """As NumPy arrays, unless anything in it is traced."""
    return tree if is_traced(tree) else jax.device_get(tree)


def arrays_for(tree: Any) -> Any:
    """`jax.numpy` if anything in the tree is traced. Otherwise `numpy`, which compiles nothing."""
    return jnp if is_traced(tree) else np
