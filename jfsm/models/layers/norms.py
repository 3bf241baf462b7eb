"""Layer and RMS norms."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jfsm.models.config import Config
from jfsm.models.weights import Part


def norm(
    config: Config, part: Part | None, x: Float[Array, "*leading width"]
) -> Float[Array, "*leading width"]:
    """A norm that a family lacks is None, and changes nothing."""
    if part is None:
        return x
    x = unit(config, x) * jnp.broadcast_to(part["weight"].astype(jnp.float32) + config.norm_offset, x.shape)
    return x + jnp.broadcast_to(part["bias"].astype(jnp.float32), x.shape) if "bias" in part else x


def unit(config: Config, x: Float[Array, "*leading width"]) -> Float[Array, "*leading width"]:
    """A norm without weights."""
    if config.norm == "layer":
        x -= x.mean(-1, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + config.norm_epsilon)
