"""Checks that need 8 devices. `test_sharding.py` runs them in a process that simulates as many."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jfsm
from jfsm.decode.inputs import tuning
from jfsm.models import sharding
from jfsm.models.loading import random_model
from scripts.bench.hlo import Program
from tests import test_features

MODELS = Path(__file__).parents[2] / "models"
FOLDER = MODELS / "llama-untied"  # 4 query heads and 2 key-value heads
FSM = jfsm.regex(r"[a-z]{3,9}[0-9]+")
PROMPTS = ["Once", "upon a", "time, there", "was"]
IDS = np.arange(32, dtype=np.int32).reshape(4, 8) * 5
MASK = np.arange(8)[None] < np.array([8, 3, 5, 1])[:, None]
KEY = jax.random.key(0)


def mesh_of(kind=AxisType.Explicit, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (kind,) * len(sizes))


@functools.cache
def model(mesh=None):
    return jfsm.load(FOLDER, mesh=mesh)


def by_rows(mesh, *arrays):
    return jax.device_put(arrays, NamedSharding(mesh, PartitionSpec("data")))


def assert_same(found, expected):
    """Exactly for tokens, and up to the order of sums for floats."""
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


SQUARE = mesh_of(data=2, model=2)


@pytest.mark.parametrize(
    ("mesh", "rows"),
    [
        (SQUARE, 4),
        (mesh_of(dp=8), 4),
        (mesh_of(AxisType.Auto, fsdp=2, tp=4), 3),
    ],
    ids=["square", "more devices than rows", "auto axes, an odd batch and more shards than kv heads"],
)
def test_greedy_tokens_equal_one_devices(mesh, rows):
    found, expected = (jfsm.generate(p, FSM, PROMPTS[:rows], max_tokens=12) for p in (model(mesh), model()))
    assert_same(found, expected)
    assert found.text == expected.text
    assert found.tokens.sharding.device_set == set(mesh.devices.flat)


def test_8_bit_weights_give_one_devices_tokens():
    split, whole = (jfsm.load(FOLDER, quantize="int8", mesh=mesh) for mesh in (SQUARE, None))
    assert_same(*(jfsm.generate(params, FSM, PROMPTS, max_tokens=12) for params in (split, whole)))
    assert any(leaf.dtype == jnp.int8 and not leaf.is_fully_replicated for leaf in jax.tree.leaves(split))


def test_sharded_prompts_are_read_eagerly():
    ids, mask = by_rows(SQUARE, IDS, MASK)
    found = jfsm.generate(model(SQUARE), FSM, ids, prompt_mask=mask, max_tokens=12)
    assert_same(found, jfsm.generate(model(), FSM, IDS, prompt_mask=MASK, max_tokens=12))


def test_what_is_built_under_set_mesh_serves_other_devices_too():
    call = functools.partial(
        jfsm.generate, fsm=jfsm.regex("[x-z]+"), prompt=PROMPTS, max_tokens=12, stop_at="zz"
    )
    with jax.set_mesh(SQUARE):
        found = call(jfsm.load(FOLDER, mesh=SQUARE))
    assert_same(found, call(model()))


@jax.jit
def training_step(params, table, ids, mask, keys):
    options = {"prompt_mask": mask}
    samples = jfsm.generate(params, table, ids, key=keys, num_samples=2, max_tokens=4, **options)
    loss = lambda params: jfsm.score(params, table, ids, samples, **options).logprobs.sum()  # noqa: E731
    return samples, jax.value_and_grad(loss)(params)


def test_samples_scores_and_gradients_under_a_users_jit():
    table, keys = jfsm.compile(FSM, model()), jax.random.split(KEY, 4)
    found = training_step(model(SQUARE), table, *by_rows(SQUARE, IDS, MASK, keys))
    assert_same(found, training_step(model(), table, IDS, MASK, keys))
    for gradient, weight in zip(jax.tree.leaves(found[1][1]), jax.tree.leaves(model(SQUARE)), strict=True):
        assert gradient.sharding.is_equivalent_to(weight.sharding, weight.ndim)


@pytest.mark.parametrize(
    ("family", "sizes", "share"),
    [
        ("llama-untied", {"kind": AxisType.Auto, "data": 2, "fsdp": 2, "model": 2}, 4),
        ("qwen3-moe", {"expert": 2, "fsdp": 2}, 4),
        ("qwen3_5-moe", {"data": 2, "expert": 2, "model": 2}, 4),
    ],
    ids=str,
)
def test_weights_and_their_gradients_are_split_along_each_new_axis(monkeypatch, capfd, family, sizes, share):
    """Scoring gathers the weights, as it would for thousands of tokens, and the loop does not."""
    monkeypatch.setattr(sharding, "_MANY_TOKENS", 0)
    monkeypatch.setattr(sharding, "_LONG_ROWS", 4)
    whole, split = (jfsm.load(MODELS / family, mesh=mesh) for mesh in (None, mesh_of(**sizes)))
    call = jfsm.compile(FSM, whole), IDS, MASK, jax.random.split(KEY, 4)
    program = training_step.lower(split, *call).compile()
    found = program(split, *call)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, training_step(whole, *call))), strict=True):
        assert np.linalg.norm(np.float64(ours) - np.float64(theirs)) <= 3e-4 * np.linalg.norm(theirs) + 1e-5
    assert "rematerialization" not in capfd.readouterr().err
    shapes = set()
    for (path, weight), gradient in zip(
        jax.tree.leaves_with_path(split), jax.tree.leaves(found[1][1]), strict=True
    ):
        assert gradient.sharding.is_equivalent_to(weight.sharding, weight.ndim)
        if weight.ndim > 1 and re.search("qkv|up|down|embedding", jax.tree_util.keystr(path)):
            assert weight.addressable_shards[0].data.size * share == weight.size
            shapes.add(weight.shape)
    in_step = {shape for _, each in Program(program.as_text()).collectives() for _, shape, _ in each.arrays}
    assert in_step
    assert not in_step & shapes


def test_8_bit_experts_and_drafts_on_an_expert_axis():
    meshes = mesh_of(AxisType.Auto, ep=2, tp=2), None
    split, whole = (jfsm.load(MODELS / "qwen3-moe", quantize="int8", mesh=mesh) for mesh in meshes)
    assert_same(*(jfsm.generate(p, FSM, PROMPTS[:3], max_tokens=8, draft_tokens=2) for p in (split, whole)))


@pytest.mark.parametrize(("axis", "rows"), [("model", 4), ("fsdp", 4), ("model", 1)])
def test_a_step_has_two_sums_a_layer_and_gathers_no_embedding(axis, rows):
    program = jax.jit(lambda params, ids: jfsm.generate(params, None, ids, max_tokens=5, draft_tokens=0))
    params = model(mesh_of(**{axis: 2}))
    found = Program(program.lower(params, IDS[:rows]).compile().as_text()).collectives()
    assert not [each for _, each in found if each.arrays[0][1] == params.embedding.weight.shape]
    assert [kind for kind, each in found if "apply_layer" in each.rest] == ["all-reduce"] * 2 * len(
        params.layers
    )


@pytest.mark.parametrize(
    ("name", "way"),
    [("a constraint for each row, stops, healing and a budget", test_features.searched)]
    + [("a grammar among the rows, healing and a budget", test_features.weighed)]
    + [("everything", way) for way in test_features.WAYS],
)
def test_the_features_give_what_they_do_on_one_device(name, way):
    way(name, model(SQUARE))


def test_drafts_a_shared_prefix_and_contexts_on_a_mesh():
    def talk(params, ids):
        options = {"max_tokens": 6, "keep_context": True}
        first = jfsm.generate(
            params, FSM, ids, context=jfsm.prefill(params, IDS[0], max_len=80), draft_tokens=3, **options
        )
        return jfsm.generate(
            params, FSM, IDS[:2, :3], context=first.context[np.array([3, 0])], batch_size=1, **options
        )

    ids = np.hstack([np.tile(np.arange(45), (4, 1)), IDS[:, :2]])
    expected = talk(model(), ids)
    for found in (talk(model(SQUARE), ids), jax.jit(talk)(model(SQUARE), ids)):
        assert_same((found.logprobs, found.context.tokens), (expected.logprobs, expected.context.tokens))
        assert not jax.tree.leaves(found.context._cache)[0].sharding.is_fully_replicated


def test_a_draft_model_on_a_mesh():
    small, options = model(SQUARE), {"max_tokens": 9, "key": KEY, "batch_size": 2}
    found = jfsm.generate(model(SQUARE), None, IDS, draft_model=small, draft_tokens=3, **options)
    expected = jfsm.generate(model(), None, IDS, draft_tokens=0, **options)
    assert_same((found.tokens, found.logprobs), (expected.tokens, expected.logprobs))
    assert found.steps.max() == 3


def test_the_last_rows_of_a_batch_go_on_alone_on_a_mesh(monkeypatch):
    monkeypatch.setattr(tuning, "_is_large", lambda _: True)
    call, options = (jfsm.regex("(abc)+"), np.tile(IDS, (4, 1))), {"max_tokens": [2] * 15 + [40]}
    found, expected = (jfsm.generate(params, *call, **options) for params in (model(SQUARE), model()))
    assert_same(found, expected)
    assert found.steps[-1] < found.lengths[-1]


@pytest.mark.parametrize(
    "sizes",
    [{"model": 8}, {"fsdp": 2, "model": 2}],
    ids=["by a head's width", "by heads and rows"],
)
def test_contexts_documents_and_samples_are_shared_without_rematerialising(sizes, capfd):
    def ask(params):
        ids = np.random.default_rng(0).integers(30, 90, (3, 210))
        context = jfsm.prefill(params, ids[2], max_len=512)
        prompts = np.hstack([ids[[0, 1, 1, 0]], IDS[:, 1:3]])
        return jfsm.generate(params, FSM, prompts, context=context, key=KEY, num_samples=4, max_tokens=4)

    assert_same(ask(model(mesh_of(**sizes))), ask(model()))
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("sizes", "kv_heads", "rows"),
    [
        ({"model": 8}, 2, 2),
        ({"data": 4, "model": 2}, 2, 8),
        ({"fsdp": 4}, 4, 8),
        ({"fsdp": 2, "model": 2}, 1, 2),
    ],
    ids=["fewer rows than shards", "fewer prefixes than shards", "rows become heads", "one head"],
)
def test_no_pass_or_gradient_rematerialises(monkeypatch, capfd, sizes, kv_heads, rows):
    def passes(params, ids):
        def loss(params):
            prefix = params.prefill(ids[:2], ids[:2] > 0, 16)[1]
            forked = params.fork(prefix, np.arange(rows) // (rows // 2), 16)
            return params.extend(ids, forked, [(prefix, None)])[0].sum()

        prefix = params.prefill(ids, ids > 0, 32)[1]
        forked = params.fork(prefix, np.arange(2 * rows) // 2, 16)
        return jax.grad(loss)(params), params.step(ids[:, 0].repeat(2), forked, [(prefix, None)])

    monkeypatch.setattr(sharding, "_MANY_TOKENS", 0)
    monkeypatch.setattr(sharding, "_LONG_ROWS", 8)
    fields = {
        "model_type": "qwen3",
        "vocab_size": 264,
        "hidden_size": 32,
        "intermediate_size": 32,
        "head_dim": 16,
    }
    fields |= {"num_hidden_layers": 1, "num_attention_heads": 2 * kv_heads, "num_key_value_heads": kv_heads}
    params = random_model(fields, model().vocabulary, KEY, mesh=mesh_of(**sizes))
    jax.jit(passes).lower(params, np.zeros((rows, 8), np.int32)).compile()
    assert "rematerialization" not in capfd.readouterr().err


def test_rankings_equal_one_devices():
    assert_same(*(jfsm.rank_choices(p, ["a", "bc", "d"], PROMPTS[:3]) for p in (model(SQUARE), model())))


@pytest.mark.parametrize(
    ("sizes", "rows", "shard"),
    [
        ({"data": 2, "model": 2}, 4, (2, 1, 16, 8)),
        ({"model": 4}, 4, (1, 2, 16, 8)),
        ({"model": 4}, 1, (1, 2, 16, 2)),
    ],
)
def test_each_device_holds_its_share_of_the_cache(sizes, rows, shard):
    _, cache = jax.eval_shape(lambda p: p.prefill(IDS[:rows], MASK[:rows], 16), model(mesh_of(**sizes)))
    for leaf in jax.tree.leaves(cache.layers):
        assert leaf.sharding.shard_shape(leaf.shape) == shard


def test_the_loop_holds_only_shards_of_the_cache_and_the_weights():
    program = jax.jit(lambda params, ids: jfsm.generate(params, None, ids, max_tokens=5))
    text = program.lower(model(SQUARE), IDS).compile().as_text()
    assert set(re.findall(r"f32\[(\d+),(\d+),13,8\]", text)) == {("2", "1")}
    assert "f32[132,16]" in text
    assert "f32[264,16]" not in text


@pytest.mark.parametrize("family", ["gpt2", "llama-untied", "gemma3-text"])
def test_loading_splits_the_matrices_and_keeps_the_dtype(family):
    whole, split = (jfsm.load(MODELS / family, dtype="bfloat16", mesh=mesh) for mesh in (None, SQUARE))
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(split), jax.tree.leaves(whole), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        is_split = ours.ndim == 2 and "positions" not in jax.tree_util.keystr(path)
        assert not is_split or {shard.data.size for shard in ours.addressable_shards} == {ours.size // 2}


@pytest.mark.parametrize(("family", "part"), [("qwen3_5-moe", "experts_up"), ("phi3", "up")])
def test_other_kinds_of_layer_run_with_adapters_and_are_saved(tmp_path, family, part):
    whole, split = (jfsm.lora.add(jfsm.load(MODELS / family, mesh=mesh), key=KEY) for mesh in (None, SQUARE))
    weight = getattr(split.layers[1], part).weight.get_value()
    assert {shard.data.size for shard in weight.addressable_shards} == {weight.size // 2}
    whole, split = (jax.tree.map(lambda leaf: leaf + 0.01, params) for params in (whole, split))
    assert_same(*(params.prefill(IDS, MASK[:, ::-1], 12)[0] for params in (split, whole)))
    jfsm.save(split, tmp_path)
    assert_same(jfsm.load(tmp_path), jfsm.lora.merge(whole))
    assert jfsm.lora.merge(split).layers[1].qkv.weight.sharding == split.layers[1].qkv.weight.sharding


@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v3"])
def test_experts_with_biases_and_a_cache_of_latents_give_one_devices_logits(family):
    @jax.jit
    def logits(params):
        first, cache = params.prefill(IDS, MASK[:, ::-1], 12)
        return first, params.step(IDS[:, 0], cache)[0]

    assert_same(*(logits(jfsm.load(MODELS / family, mesh=mesh)) for mesh in (SQUARE, None)))


def test_a_random_model_is_the_same_on_a_mesh():
    fields = {"model_type": "gpt2", "vocab_size": 265, "n_embd": 8, "n_head": 2, "n_layer": 1}
    whole, split = (random_model(fields, model().vocabulary, KEY, mesh=mesh) for mesh in (None, SQUARE))
    assert_same(split, whole)
    embedding = jax.tree.leaves(split)[0]
    assert embedding.sharding.shard_shape(embedding.shape) == (265, 4)


def test_a_bound_function_with_sharded_weights():
    def bigram(weights, tokens):
        return jnp.take(weights, tokens, axis=0)

    weights = np.random.default_rng(0).normal(size=(264, 264)).astype(np.float32)
    models = (jfsm.bind(bigram, each, model().vocabulary) for each in (*by_rows(SQUARE, weights), weights))
    assert_same(*(jfsm.generate(params, FSM, PROMPTS, max_tokens=6) for params in models))


def test_a_sharded_model_is_consistent_when_called_directly():
    jfsm.check_model(model(SQUARE), length=4)


def test_an_unclear_mesh_is_refused():
    with pytest.raises(jfsm.Error, match="unclear what the mesh's axis 'x'"):
        jfsm.load(FOLDER, mesh=mesh_of(x=2, model=2))
    with pytest.raises(jfsm.Error, match=r"must be a jax\.sharding\.Mesh"):
        jfsm.load(FOLDER, mesh=(2, 2))
    jfsm.load(FOLDER, mesh=mesh_of(stage=1, model=2))
