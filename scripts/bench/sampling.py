"""jfsm's samplers beside the usual ways, on 131,072 masked logits."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from bench.timing import Comparison, compare, timer
from jfsm.decode.engine.sampling import Sampler, sample

BATCH, VOCAB = 16, 131_072


@jax.jit
def _ours(logits: Array, key: Array, sampler: Sampler) -> Array:
    return sample(logits, sampler, jax.random.uniform(key, (len(logits), 2))).token


@jax.jit
def _categorical(logits: Array, key: Array, sampler: Sampler) -> Array:
    return jax.random.categorical(key, logits / sampler.temperature)


@jax.jit
def _sorting(logits: Array, key: Array, sampler: Sampler) -> Array:
    ordered = -jnp.sort(-logits, axis=1)
    shares = jax.nn.softmax(ordered / sampler.temperature)
    kept = jnp.cumsum(shares, axis=1) - shares < sampler.top_p
    cutoff = jnp.where(kept, ordered, jnp.inf).min(axis=1, keepdims=True)
    return _categorical(jnp.where(logits >= cutoff, logits, -jnp.inf), key, sampler)


def run(rounds: int) -> Iterator[Comparison]:
    key, for_logits, for_mask = jax.random.split(jax.random.key(0), 3)
    allowed = jax.random.bernoulli(for_mask, 0.5, (BATCH, VOCAB))
    logits = jnp.where(allowed, 3 * jax.random.normal(for_logits, (BATCH, VOCAB)), -jnp.inf)
    cases = {
        "Temperature": (Sampler(jnp.float32(0.8)), "jax.random.categorical", _categorical),
        "Top-p": (Sampler(jnp.float32(0.8), top_p=jnp.float32(0.9)), "sorting", _sorting),
    }
    for title, (sampler, usual_name, usual) in cases.items():
        sides = {
            name: timer(jax.tree_util.Partial(function, logits, key, sampler), 1e6 / BATCH)
            for name, function in {"jfsm": _ours, usual_name: usual}.items()
        }
        yield compare(f"{title}, batch {BATCH}", "µs a row", sides, rounds)
