"""Every random number of a row, drawn at once. Each depends only on its row's key and its token's index."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, Key

_THREEFRY = "threefry2x32"


def row_keys(key: Key[Array, "*#prompts"], prompts: int) -> Key[Array, "prompts"]:
    return key.reshape(prompts) if key.size == prompts else jax.random.split(key, prompts)


def draw_uniforms(
    keys: Key[Array, "batch"] | None, sample: Int[Array, "batch"] | None, rows: int, steps: int
) -> Float[Array, "batch steps 2"]:
    """From the key of each row's prompt, and with `num_samples`, from which of its samples the row is."""
    if keys is None:
        return jnp.zeros((rows, steps, 2), jnp.float32)
    if jax.random.key_impl(keys) != _THREEFRY:  # Under `vmap`, the other kinds use the first key for all.
        keys = jax.vmap(_as_threefry)(keys)
    if sample is not None:
        keys = jax.vmap(jax.random.fold_in)(keys, sample)

    def draw(key: Key[Array, ""], step: Int[Array, ""]) -> Float[Array, "2"]:
        return jax.random.uniform(jax.random.fold_in(key, step), (2,), jnp.float32)

    return jax.vmap(jax.vmap(draw, (None, 0)), (0, None))(keys, jnp.arange(steps))


def _as_threefry(key: Key[Array, ""]) -> Key[Array, ""]:
    return functools.reduce(jax.random.fold_in, jax.random.key_data(key), jax.random.key(0, impl=_THREEFRY))
