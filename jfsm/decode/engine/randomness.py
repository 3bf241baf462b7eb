"""Every random number of a call, drawn at once. Each depends only on its row's key and its token's index."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int, Key

_THREEFRY = "threefry2x32"


def row_keys(key: Key[Array, "*#prompts"], prompts: int) -> Key[Array, "prompts"]:
    return key.reshape(prompts) if key.size == prompts else jax.random.split(key, prompts)


def draw_uniforms(
    key: Key[Array, "*#prompts"] | None, prompts: int, samples: int | None, steps: int
) -> Float[Array, "batch steps 2"]:
    if key is None:
        return jnp.zeros((prompts * (samples or 1), steps, 2), jnp.float32)
    keys = row_keys(key, prompts)
    if jax.random.key_impl(keys) != _THREEFRY:  # Under `vmap`, the other kinds use the first key for all.
        keys = jax.vmap(_as_threefry)(keys)
    if samples is not None:
        keys = _for_each(jax.random.fold_in, keys, samples).ravel()

    def draw(key: Key[Array, ""], step: Int[Array, ""]) -> Float[Array, "2"]:
        return jax.random.uniform(jax.random.fold_in(key, step), (2,), jnp.float32)

    return _for_each(draw, keys, steps)


def _for_each(function: Callable[[Array, Array], Array], keys: Key[Array, "rows"], count: int) -> Array:
    return jax.vmap(jax.vmap(function, (None, 0)), (0, None))(keys, jnp.arange(count))


def _as_threefry(key: Key[Array, ""]) -> Key[Array, ""]:
    return functools.reduce(jax.random.fold_in, jax.random.key_data(key), jax.random.key(0, impl=_THREEFRY))
