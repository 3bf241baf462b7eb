"""Attention beside one softmax over all the keys, in its plain form and as each kernel."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jfsm
from jfsm.models.config import Attention
from jfsm.models.layers.attention import Groups, SharedKeys, attend_causally, attend_from
from jfsm.models.layers.cache import KeysValues, from_prompts
from jfsm.models.loading import random_model
from tests.models.accelerators import ON_GPU, running_kernels

SCALE = 0.2
# Key-value heads, the queries that share each, and their width. The interpreter is slow, so it gets one.
HEADS = [(2, 4, 128), (3, 1, 64), (1, 7, 256)] if ON_GPU else [(1, 3, 64)]
FORMS = ["plain", pytest.param("hopper", marks=() if ON_GPU else pytest.mark.slow)]


def windowed(window):
    """Attention takes its heads from the shapes of its arrays."""
    return Attention(SCALE, window=window, heads=0, kv_heads=0, head_width=0)


def arrays(batch, heads, time, slots, dtype=jnp.bfloat16):
    rng, (kv_heads, group, width) = np.random.default_rng(0), heads
    shapes = [(batch, kv_heads, group, time, width), *[(batch, kv_heads, slots, width)] * 2]
    queries, keys, values = (rng.normal(size=shape).astype(dtype) for shape in shapes)
    return queries, KeysValues(keys, values)


def softmax_attention(queries, seen, own, window, cap, sinks):
    """`own` is each query's position among the keys."""
    queries, keys, values = (array.astype(jnp.float32) for array in (queries, *seen))
    scores = SCALE * jnp.einsum("bkgth,bksh->bkgts", queries, keys, precision="highest")
    scores = scores if cap is None else cap * jnp.tanh(scores / cap)
    distance = own[:, None, None, :, None] - np.arange(seen.slots)[None, None, None, None]
    scores = jnp.where((distance >= 0) & (distance < (window or seen.slots)), scores, -jnp.inf)
    last = -np.inf if sinks is None else sinks.reshape(1, *scores.shape[1:3], 1, 1)
    shares = jax.nn.softmax(jnp.append(scores, jnp.broadcast_to(last, (*scores.shape[:4], 1)), -1))[..., :-1]
    return jnp.einsum("bkgts,bksh->bkgth", shares, values, precision="highest")


def check(form, attend, queries, whole, own, window=None, cap=None, expand=lambda whole: whole, sinks=None):
    """The results, row by row, and the gradients of the queries, the keys and the values."""

    def results(attend, *inputs):
        found, pull_back = jax.vjp(lambda *inputs: attend(*inputs).astype(jnp.float32), *inputs)
        return [*found, *jax.tree.leaves(pull_back(weights))]

    def reference(queries, whole):
        return softmax_attention(queries, expand(whole), own, window, cap, sinks)

    weights = np.random.default_rng(1).normal(size=queries.shape).astype(np.float32)
    with contextlib.nullcontext() if form == "plain" else running_kernels(form):
        traced = jax.jit(results, static_argnums=0).trace(attend, queries, whole)
        assert form == "plain" or "tokamax" in traced.lower().as_text(debug_info=True)
        found = jax.device_get(jax.jit(results, static_argnums=0)(attend, queries, whole))
    expected = jax.jit(results, static_argnums=0)(reference, queries, whole)
    for ours, wanted in zip(found, expected, strict=True):
        ours, wanted = np.float32(ours), np.float32(wanted)
        assert np.linalg.norm(ours - wanted) < 0.012 * np.linalg.norm(wanted)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize(("time", "window", "cap"), [(37, None, 3.0), (37, 5, None), (150, 130, None)])
def test_a_prompts_tokens_see_those_before_them(form, heads, time, window, cap):
    def attend(queries, seen):
        return attend_causally(queries, seen, windowed(window), cap)

    check(form, attend, *arrays(1, (2, *heads[1:]), time, time), np.arange(time)[None], window, cap)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("has_cache", [False, True])
def test_a_sink_takes_its_share_of_each_heads_softmax(form, has_cache):
    sinks, position = jnp.array([-1.0, 2.0, 5.0]), jnp.array([90 * has_cache])
    time, slots = (2, 128) if has_cache else (37, 37)

    def attend(queries, seen):
        if has_cache:
            return attend_from(queries, seen, None, position, windowed(None), None, 0, sinks=sinks)
        return attend_causally(queries, seen, windowed(None), None, sinks)

    check(
        form, attend, *arrays(1, (1, 3, 64), time, slots), 90 * has_cache + np.arange(time)[None], sinks=sinks
    )


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_model_with_the_kernels_gives_the_logits_of_one_without(form):
    fields = {
        "model_type": "qwen3",
        "hidden_size": 32,
        "intermediate_size": 8,
        "vocab_size": 9,
        "head_dim": 64,
    }
    fields |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    params = random_model(fields, jfsm.Vocabulary([b"a"], []), jax.random.key(0), jnp.bfloat16)
    tokens, mask = (
        np.random.default_rng(0).integers(0, 9, (2, 35)),
        np.arange(35)[None] >= np.array([[0], [30]]),
    )

    def logits(params):
        cache = params.prefill(tokens, mask, 128)[1]
        return params.forward(tokens, mask)[:, 30:], params.step(tokens[:, 0], cache)[0]

    with running_kernels(form):
        found = jax.device_get(jax.jit(logits)(params))
    for ours, wanted in zip(
        found, logits(jax.tree.map(lambda x: x.astype(jnp.float32), params)), strict=True
    ):
        np.testing.assert_allclose(ours, wanted, atol=0.06)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="It runs in the interpreter.")
@pytest.mark.parametrize("cap", [None, 3.0])
def test_a_tpus_kernel_reads_prompts(cap):
    """Its interpreter takes only one row."""

    def attend(queries, seen):
        return attend_causally(queries, seen, windowed(None), cap)

    check("tpu", attend, *arrays(1, (2, 2, 128), 256, 256), np.arange(256)[None], cap=cap)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("heads", HEADS, ids=str)
@pytest.mark.parametrize(
    ("positions", "time", "slots", "dtype"),
    [
        ([0, 127, 128, 255], 1, 256, jnp.bfloat16),
        ([2, 300], 1, 512, jnp.float16),
        ([509, 9], 5, 1024, jnp.bfloat16),
    ],
    ids=["a step", "a step, in pieces", "a draft across two pieces"],
)
def test_new_tokens_see_the_filled_slots_of_their_own_row(form, heads, positions, time, slots, dtype):
    position = np.array(positions, np.int32)
    own = position[:, None] + np.arange(time)[None]

    def attend(queries, seen):
        is_stale = (np.arange(slots)[None] > own[:, -1:])[:, None, :, None]
        seen = seen._replace(keys=jnp.where(is_stale, 1e4, seen.keys))
        return attend_from(queries, seen, None, jnp.asarray(position), windowed(None), None, 0)

    check(form, attend, *arrays(len(position), heads, time, slots, dtype), own)


@pytest.mark.parametrize("form", FORMS)
def test_new_tokens_see_their_window_of_a_ring(form):
    position, time, window = np.array([0, 125, 450], np.int32), 4, 128
    own = position[:, None] + np.arange(time)[None]

    def attend(queries, whole):
        ring = from_prompts(whole, jnp.asarray(position), window)
        waiting = jax.tree.map(lambda x: jnp.take_along_axis(x, own[:, None, :, None], 2), whole)
        return attend_from(queries, ring, waiting, jnp.asarray(position), windowed(window), None, 0)

    check(form, attend, *arrays(3, HEADS[0], time, 460), own, window)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("window", "members"), [(None, None), (200, [[0, 3, 4], [2, 1, 4]]), (128, None)])
def test_rows_see_the_prefix_that_they_share(form, window, members):
    """With a window of 128, the prefixes are rings."""
    filled, written, time = (
        np.array([120, 0 if window is None else 100], np.int32),
        np.array([0, 9, 90, 3]),
        3,
    )
    filled[0] += 200 * (window == 128)
    prefix = np.array([0, 1, 1, 0] if members else [0, 0, 1, 1])
    queries, tails = arrays(4, HEADS[0], time, 128)
    documents = jax.tree.map(lambda x: x[::-1], arrays(2, HEADS[0], 1, 320)[1])
    places = (filled[prefix] + written).astype(np.int32)
    seats = members and jnp.array([np.ravel(members).tolist().index(row) for row in range(4)])
    groups = Groups(jnp.asarray(filled), jnp.asarray(places), members and jnp.array(members), seats)

    def attend(queries, both):
        shared = SharedKeys(from_prompts(both[0], groups.filled, 128), groups)
        return attend_from(queries, both[1], None, jnp.asarray(written), windowed(window), None, 0, [shared])

    def expand(both):
        def row(documents, tails, index):
            whole = jnp.concatenate([documents[prefix[index], :, : filled[prefix[index]]], tails[index]], 1)
            return jnp.pad(whole, [(0, 0), (0, 448 - whole.shape[1]), (0, 0)])

        return jax.tree.map(lambda *pair: jnp.stack([row(*pair, index) for index in range(4)]), *both)

    check(
        form,
        attend,
        queries,
        (documents, tails),
        places[:, None] + np.arange(time)[None],
        window,
        None,
        expand,
    )
