"""Attention beside NumPy in float64. On a GPU these run cuDNN, and elsewhere JAX's stand-in for it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm.models.config import Attention
from jfsm.models.layers import attention, cudnn
from jfsm.models.layers.cache import KeysValues, from_prompts
from jfsm.models.loading import random_model

ON_GPU = jax.default_backend() == "gpu"
SCALE = 0.2
# Key-value heads, the queries that share each, and their width.
HEADS = [(2, 4, 128), (3, 1, 64), (1, 7, 256), (3, 3, 8)] if ON_GPU else [(2, 3, 8)]
DTYPES = [jnp.bfloat16, jnp.float16] if ON_GPU else [jnp.bfloat16]


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    monkeypatch.setenv("JFSM_CUDNN", "1")
    if not ON_GPU:
        monkeypatch.setattr(cudnn, "_IMPLEMENTATION", "xla")


def windowed(window):
    """Attention takes its heads from the shapes of its arrays."""
    return Attention(SCALE, window=window, heads=0, kv_heads=0, head_width=0)


def arrays(batch, heads, time, slots, dtype=jnp.bfloat16):
    rng, (kv_heads, group, width) = np.random.default_rng(0), heads
    shapes = [(batch, kv_heads, group, time, width), *[(batch, kv_heads, slots, width)] * 2]
    queries, keys, values = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    return queries, KeysValues(keys, values)


def assert_attends(found, queries, seen, visible):
    queries, keys, values = (array.astype(float) for array in (queries, *seen))
    weights = np.exp(SCALE * queries @ keys[:, :, None].swapaxes(-1, -2)) * visible[:, None, None]
    expected = weights / weights.sum(-1, keepdims=True) @ values[:, :, None]
    for row, wanted in zip(np.asarray(found, float), expected, strict=True):
        assert np.linalg.norm(row - wanted) < 0.01 * np.linalg.norm(wanted)


@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize(("time", "window"), [(2, None), (37, None), (37, 5), (37, 1), (300, 130)])
def test_a_prompts_tokens_see_those_before_them(heads, time, window):
    queries, seen = arrays(2, heads, time, time)
    ones = np.ones((1, time, time))
    visible = np.tril(ones) - np.tril(ones, -(window or time))
    for attend in (cudnn.attend_causally, functools.partial(attention.attend_causally, cap=None)):
        found = jax.jit(attend, static_argnums=2)(queries, seen, windowed(window))
        assert_attends(found, queries, seen, visible)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize("filled", [[1], [3, 2], [1, 64, 65, 601]], ids=str)
def test_a_step_sees_the_filled_slots_of_its_own_row(heads, filled, dtype):
    filled, slots = np.array(filled, np.int32), max(*filled, 2)
    queries, seen = arrays(len(filled), heads, 1, slots, dtype)
    visible = np.arange(slots)[None, None] < filled[:, None, None]
    chosen = functools.partial(attention.attend_to_filled, cap=None, negligible_bytes=0)
    for attend, setting in ((cudnn.attend_to_filled, SCALE), (chosen, windowed(None))):
        found = jax.jit(attend, static_argnums=3)(queries, seen, filled, setting)
        assert_attends(found, queries, seen, visible)


@pytest.mark.parametrize("window", [None, 300])
@pytest.mark.parametrize("start", [0, 125, 253, 450])
def test_new_tokens_see_a_prefix_of_the_cache_or_of_a_ring(window, start):
    position, time = np.array([start, start // 2], np.int32), 4
    queries, whole = arrays(2, HEADS[0], time, 600)
    seen, waiting = whole, None
    if window:
        seen = from_prompts(jax.tree.map(jnp.asarray, whole), jnp.asarray(position), window)
        waiting = KeysValues(
            *(np.stack([x[row, :, at : at + time] for row, at in enumerate(position)]) for x in whole)
        )
    distance = (position[:, None] + np.arange(time))[..., None] - np.arange(600)
    attend = jax.jit(attention.attend_from, static_argnums=(4, 5, 6))
    found = attend(queries, seen, waiting, position, windowed(window), None, 0)
    assert_attends(found, queries, whole, (distance >= 0) & (distance < (window or 600)))


def test_cudnn_is_used_only_where_it_can_run(monkeypatch):
    queries = jnp.zeros((1, 128), jnp.bfloat16)
    assert cudnn.can_attend(queries, None) == ON_GPU
    monkeypatch.setattr(cudnn, "_widest_head", lambda: 128)
    assert cudnn.can_attend(queries, None)
    assert not cudnn.can_attend(queries, 50.0)
    for other in (queries.astype(jnp.float32), jnp.zeros((1, 512), jnp.bfloat16), queries[:, :12]):
        assert not cudnn.can_attend(other, None)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("model",))):
        assert not cudnn.can_attend(queries, None)
    monkeypatch.delenv("JFSM_CUDNN")
    assert not cudnn.can_attend(queries, None)


def test_a_model_with_the_kernel_maps_and_differentiates_as_one_without(monkeypatch):
    monkeypatch.setattr(cudnn, "_widest_head", lambda: 128)
    fields = {"model_type": "mistral", "hidden_size": 64, "intermediate_size": 8, "vocab_size": 9}
    fields |= {
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "sliding_window": 5,
    }
    half = random_model(fields, jfsm.Vocabulary([b"a"], []), jax.random.key(0), jnp.bfloat16)
    full = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), half)
    tokens = np.random.default_rng(0).integers(0, 9, (3, 2, 7))

    def logits(model, tokens):
        _, cache = model.prefill(tokens, np.arange(7) >= np.array([[0], [4]]), 9)
        return model.step(tokens[:, 0], cache)[0]

    @jax.jit
    def results(model):
        mapped = jax.vmap(logits, (None, 0))(model, tokens)
        slope = jax.jvp(lambda model: logits(model, tokens[0]), (model,), (model,))[1]
        gradient = jax.grad(lambda model: logits(model, tokens[0])[:, 0].sum())(model)
        return mapped, slope, jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(gradient)])

    assert "custom_jvp_call" in str(jax.make_jaxpr(logits)(half, tokens[0]))
    for found, expected in zip(results(half), results(full), strict=True):
        assert np.linalg.norm(np.asarray(found, np.float32) - expected) < 0.05 * np.linalg.norm(expected)
