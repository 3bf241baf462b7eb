"""Experts and the recurrence beside plain loops in NumPy, at sizes that the tiny checkpoints do not reach."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jfsm.models.layers import experts
from jfsm.models.layers.recurrence import Memory, Writes, recall
from tests.models.accelerators import running_kernels


def mixed(chip, up, down, x, chosen, first=0, **more):
    """The sum of each token's experts."""
    x, chosen = jnp.asarray(x, jnp.float32)[None], jnp.asarray(chosen)[None]
    parts = {"weight": up, **more}, {"weight": down}
    return experts.mix_experts(chip, jnp.tanh, *parts, first, x, chosen, jnp.ones(chosen.shape))[0]


KERNEL_CASES = [
    pytest.param(*case, marks=pytest.mark.slow) for case in [("hopper", 70), ("hopper", 1), ("tpu", 70)]
]


@pytest.mark.parametrize(("chip", "tokens"), [(None, 70), *KERNEL_CASES])
def test_a_shard_of_the_experts_gives_its_own_part_and_its_gradient(chip, tokens):
    """It holds experts 2 to 5 of 8, and no token chooses the second of them."""
    random = np.random.default_rng(0)
    shapes = [(4, 256, 128), (4, 128, 256), (tokens, 128)]
    up, down, x = ((random.normal(size=shape) / 12).astype(jnp.bfloat16) for shape in shapes)
    chosen = np.stack([[2, 7], *(random.choice([0, 1, 2, 4, 5, 6, 7], 2, False) for _ in range(tokens - 1))])
    is_chosen = (chosen[:, :, None] == np.arange(2, 6)).any(1)

    def densely(*arrays):
        up, down, x = (array.astype(jnp.float32) for array in arrays)
        hidden = jnp.tanh(jnp.einsum("eoi,ti->teo", up, x, precision="highest"))
        return jnp.einsum("eoi,tei,te->to", down, hidden, is_chosen.astype(np.float32), precision="highest")

    def results(function):
        gradient = jax.grad(lambda *arrays: jnp.sin(9 * function(*arrays)).sum(), (0, 1, 2))
        return jax.device_get([jax.jit(function)(up, down, x), *jax.jit(gradient)(up, down, x)])

    with running_kernels(chip) if chip else contextlib.nullcontext():
        found = results(lambda *arrays: mixed(chip, *arrays, chosen, 2))
    for ours, wanted in zip(map(np.float32, found), map(np.float32, results(densely)), strict=True):
        assert np.linalg.norm(ours - wanted) < 0.012 * np.linalg.norm(wanted)


@pytest.mark.parametrize(("platform", "tokens"), [("cpu", 1), ("cpu", 50), ("default", 1), ("default", 50)])
def test_each_token_runs_its_own_experts_and_reads_no_others(monkeypatch, platform, tokens):
    monkeypatch.setattr(experts, "_GATHERED_BYTES", 500)
    monkeypatch.setattr(experts, "lax", OnePlatform(platform))
    random = np.random.default_rng(0)
    up, down, x = (
        random.normal(size=shape).astype(np.float32) for shape in [(7, 5, 3), (7, 3, 5), (tokens, 3)]
    )
    chosen = np.stack([random.choice(5, 2, False, [0.6, 0.2, 0.1, 0.05, 0.05]) + 1 for _ in range(tokens)])
    unchosen = np.setdiff1d(range(7), chosen)
    up[unchosen] = down[unchosen] = np.nan

    def run(up, down):
        return mixed(None, up, down, x, chosen)

    expected = np.einsum("tkoi,tki->to", down[chosen], np.tanh(np.einsum("tkoi,ti->tko", up[chosen], x)))
    np.testing.assert_allclose(jax.jit(run)(up, down), expected, atol=1e-5)
    up, down = np.nan_to_num(up), np.nan_to_num(down)
    gradient = jax.jit(jax.grad(lambda *both: run(*both).sum(), 1))(up, down)
    by_hand = np.zeros_like(down)
    np.add.at(by_hand, chosen, np.tanh(np.einsum("tkoi,ti->tko", up[chosen], x))[:, :, None])
    np.testing.assert_allclose(gradient, by_hand, atol=1e-4)
    # The outputs are linear in `down`, so their derivative along it equals them.
    both = jax.jit(lambda down: jax.jvp(functools.partial(run, up), (down,), (down,)))(down)
    np.testing.assert_allclose(both, [expected, expected], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("chip", "tokens"), [(None, 1), ("hopper", 9)])
def test_each_expert_adds_its_own_bias_on_an_accelerator(monkeypatch, chip, tokens):
    monkeypatch.setattr(experts, "lax", OnePlatform("default"))
    random = np.random.default_rng(0)
    shapes = [(4, 64, 64), (4, 64), (4, 64, 64), (tokens, 64)]
    up, bias, down, x = ((random.normal(size=shape) / 8).astype(jnp.bfloat16) for shape in shapes)
    chosen = np.stack([random.choice(4, 2, False) for _ in range(tokens)])
    with running_kernels(chip) if chip else contextlib.nullcontext():
        found = jax.device_get(jax.jit(lambda: mixed(chip, up, down, x, chosen, bias=jnp.asarray(bias)))())
    up, bias, down, x = map(np.float32, (up, bias, down, x))
    hidden = np.tanh(np.einsum("tkoi,ti->tko", up[chosen], x) + bias[chosen])
    np.testing.assert_allclose(found, np.einsum("tkoi,tki->to", down[chosen], hidden), atol=0.01)


@pytest.mark.parametrize("weights", ["trained", "frozen"])
def test_a_gradient_through_experts_needs_no_more_memory_for_few_tokens_than_for_many(monkeypatch, weights):
    monkeypatch.setattr(experts, "_GATHERED_BYTES", 1 << 18)
    monkeypatch.setattr(experts, "lax", OnePlatform("default"))
    part = jnp.zeros((16, 128, 128))

    def loss(x, up, down, chosen):
        return jnp.square(mixed(None, up, down, x, chosen)).sum()

    def temporaries(tokens):
        gradient = jax.jit(jax.grad(loss, (0, 1, 2) if weights == "trained" else 0))
        lowered = gradient.lower(jnp.zeros((tokens, 128)), part, part, jnp.zeros((tokens, 2), int))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    most_without_tiles = experts._FEW_PAIRS * 16 // 2
    assert temporaries(most_without_tiles) <= temporaries(8 * most_without_tiles)


class OnePlatform:
    """`jax.lax`, but it takes one branch on every platform."""

    def __init__(self, name):
        self.platform_dependent = lambda *arguments, **branches: branches[name](*arguments)

    __getattr__ = staticmethod(functools.partial(getattr, jax.lax))


@pytest.mark.parametrize("rule", ["delta", pytest.param("mamba", marks=pytest.mark.slow)])
def test_chunks_of_a_recurrence_equal_its_steps_and_a_nan_reaches_only_later_tokens(rule):
    random, time, counts = np.random.default_rng(0), 150, np.array([150, 70, 0, 150])
    queries, keys, values, inputs = (random.normal(size=(4, 2, time, 3)).astype(np.float32) for _ in range(4))
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    strength, decay = random.uniform(0.5, 1, (2, 4, 2, time, 1)).astype(np.float32)
    values[[1, 3], :, 100] = np.nan
    start = Memory(inputs[:, :, :2] + 1, random.normal(size=(4, 2, 3, 3)).astype(np.float32))
    found, memory = jax.jit(recall)(
        start,
        Writes(inputs, keys, values, strength if rule == "delta" else None, np.log(decay)),
        queries,
        counts,
    )
    for row, head in np.ndindex(4, 2):
        matrix = start.matrix[row, head].astype(float)
        for t in range(counts[row]):
            at = row, head, t
            matrix = matrix * decay[at]
            added = strength[at] * (values[at] - keys[at] @ matrix) if rule == "delta" else values[at]
            matrix += np.outer(keys[at], added)
            np.testing.assert_allclose(np.asarray(found)[at], queries[at] @ matrix, atol=1e-4)
        np.testing.assert_allclose(np.asarray(memory.matrix)[row, head], matrix, atol=1e-4)
        seen = np.concatenate([start.recent[row, head], inputs[row, head, : counts[row]]])
        np.testing.assert_array_equal(np.asarray(memory.recent)[row, head], seen[-2:])
