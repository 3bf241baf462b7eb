"""jfsm's samplers beside the usual ways, on 131,072 masked logits."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from jax import Array, lax

from bench import subjects
from bench.timing import Comparison, compare, timer, warm_together
from jfsm.decode.engine.sampling import Sampler, sample


def _ours(logits: Array, key: Array, sampler: Sampler) -> Array:
    return sample(logits, sampler, jax.random.uniform(key, (len(logits), 2))).token


def _categorical(logits: Array, key: Array, sampler: Sampler) -> Array:
    return jax.random.categorical(key, logits / sampler.temperature)


def _sorting(logits: Array, key: Array, sampler: Sampler) -> Array:
    ordered = -jnp.sort(-logits, axis=1)
    shares = jax.nn.softmax(ordered / sampler.temperature)
    kept = jnp.cumsum(shares, axis=1) - shares < sampler.top_p
    cutoff = jnp.where(kept, ordered, jnp.inf).min(axis=1, keepdims=True)
    return _categorical(jnp.where(logits >= cutoff, logits, -jnp.inf), key, sampler)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _repeated(pick: Callable[..., Array], times: int, logits: Array, key: Array, sampler: Sampler) -> Array:
    """In a loop, as when decoding. A lone call on an accelerator is mostly its launch."""

    def again(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        logits, total = lax.optimization_barrier(carry)  # or XLA would move most of the work out of the loop
        return logits, total + pick(logits, jax.random.fold_in(key, step), sampler)

    return lax.fori_loop(0, times, again, (logits, jnp.zeros(len(logits), jnp.int32)))[1]


def run(rounds: int, tiny: bool = False) -> Iterator[Comparison]:
    key, for_logits, for_mask = jax.random.split(jax.random.key(0), 3)
    times, batches = (1, [16]) if subjects.on_cpu() else (50, [1, 16, 64])
    cases = {
        "Temperature": (Sampler(jnp.float32(0.8)), "jax.random.categorical", _categorical),
        "Top-p": (Sampler(jnp.float32(0.8), top_p=jnp.float32(0.9)), "sorting", _sorting),
    }
    comparisons = {}
    for batch in batches:
        shape = batch, 512 if tiny else 131_072
        allowed = jax.random.bernoulli(for_mask, 0.5, shape)
        logits = jnp.where(allowed, 3 * jax.random.normal(for_logits, shape), -jnp.inf)
        for title, (sampler, usual_name, usual) in cases.items():
            comparisons[f"{title}, batch {batch}"] = {
                name: timer(functools.partial(_repeated, pick, times, logits, key, sampler), 1e6 / times)
                for name, pick in {"jfsm": _ours, usual_name: usual}.items()
            }
    warm_together(side for sides in comparisons.values() for side in sides.values())
    for title, sides in comparisons.items():
        yield compare(title, "µs", sides, rounds)
