"""Tells values that are known on the host from those that a JAX transformation is tracing."""

from typing import Any

import jax


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
