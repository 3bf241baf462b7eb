"""Long rows a few tokens at a time, so that what is large for each token never exists for all of them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

_BYTES = 1 << 30  # on each device
_FEWEST_TOKENS = 32


def in_chunks(
    function: Callable[[Array, Int[Array, ""] | int], Array],
    x: Float[Array, "*leading time width"],
    bytes_per_token: int,
    kept_bytes: int = _BYTES,
) -> Float[Array, "*leading time outputs"]:
    """Applies `function(chunk, index of its first token)`, whose temporaries take `bytes_per_token`.

    A gradient works the temporaries out again, unless they take no more than `kept_bytes` on a device.
    """
    *leading, time, width = x.shape
    devices = max(jax.sharding.get_abstract_mesh().size, 1)
    count = -(-time // max(_BYTES * devices // bytes_per_token, _FEWEST_TOKENS))
    if count == 1:
        is_kept = time == 1 or bytes_per_token * time <= kept_bytes * devices
        return function(x, 0) if is_kept else jax.checkpoint(function, static_argnums=1)(x, 0)
    size = -(-time // count)
    padded = jnp.pad(x, [*[(0, 0)] * len(leading), (0, count * size - time), (0, 0)])
    chunks = jnp.moveaxis(padded.reshape(*leading, count, size, width), -3, 0)
    results = lax.map(jax.checkpoint(lambda pair: function(*pair)), (chunks, size * jnp.arange(count)))
    return jnp.moveaxis(results, 0, -3).reshape(*padded.shape[:-1], -1)[..., :time, :]
