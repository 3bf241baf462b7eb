"""Tells values that are known on the host from those that a JAX transformation is tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_under_jit() -> bool:
    """Whether the caller is being traced by `jit`.

    The arguments cannot tell: a jitted function may pass only concrete values that it has closed over, and
    the results are still traced.
    """
    return is_traced(jax.device_put(False))


def on_host(tree: Any) -> Any:
    """Returns the tree with NumPy leaves, or unchanged if any leaf is traced."""
    return tree if is_traced(tree) else jax.device_get(tree)


def arrays_for(tree: Any) -> Any:
    """Returns `jax.numpy` if any leaf is traced, and otherwise `numpy`, which compiles nothing."""
    return jnp if is_traced(tree) else np
