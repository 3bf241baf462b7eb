"""Tells values that are known on the host from those that a JAX transformation is tracing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def arrays_for(tree: Any) -> Any:
    """`jax.numpy` if anything in the tree is traced. Otherwise `numpy`, which compiles nothing."""
    return jnp if is_traced(tree) else np
