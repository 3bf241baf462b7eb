"""Adapters, beside those that PEFT wrote and the logits that it gave."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jfsm
from tests.models.test_loading import assert_same
from tests.models.test_saving import assert_is_refused, files_in

KEY = jax.random.key(0)


@pytest.fixture
def adapter(references, tmp_path):
    """Copies one that PEFT wrote, with changes to its config."""

    def copy(family="llama-untied", **changes):
        path = shutil.copytree(references / "adapters" / family, tmp_path / "adapter") / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
        return path.parent

    return copy


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("llama-untied", "llama-untied"),
        ("gpt2", "gpt2"),
        ("own-head", "llama"),
        ("tied-lora", "llama"),
        ("token-rows", "llama"),
    ],
)
def test_an_adapter_from_peft_runs_merges_and_is_written_back(references, adapter, tmp_path, name, family):
    base, folder = jfsm.load(references / family), references / "adapters" / name
    tuned, (case,) = jfsm.lora.load(base, folder), json.loads((folder / "reference.json").read_text())
    tokens, mask = np.array([case["tokens"]]), np.ones((1, 14), bool)
    adapter(name)
    merged = jfsm.lora.merge(tuned)
    for params in (tuned, merged):
        logits = np.asarray(params.forward(tokens, mask))
        np.testing.assert_allclose(logits[0][:, case["columns"]], case["logits"], atol=5e-5)
    assert (jax.tree.structure(merged) == jax.tree.structure(base)) == (name != "own-head")
    assert_same(base, jfsm.load(references / family))

    for _ in range(2):  # over PEFT's files, and then over jfsm's
        jfsm.lora.save(tuned, tmp_path / "adapter")
    written, expected = (
        load_file(each / "adapter_model.safetensors") for each in (tmp_path / "adapter", folder)
    )
    expected = {name: tensor for name, tensor in expected.items() if "base_layer" not in name}
    jax.tree.map(np.testing.assert_array_equal, written, expected)
    again = jfsm.lora.merge(jfsm.lora.load(base, tmp_path / "adapter"))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), again, merged)
    jfsm.save(tuned, tmp_path / "whole")
    assert_same(jfsm.load(tmp_path / "whole"), merged)


def test_modules_to_save_train_with_the_adapter_and_are_saved_with_it(references, adapter):
    base, folder = jfsm.load(references / "llama", quantize="int8"), adapter("own-head")
    graph, adapters, frozen = nnx.split(jfsm.lora.load(base, folder), nnx.LoRAParam, ...)
    assert {path[-2] for path, _ in nnx.to_flat_state(adapters)} == {
        *("embed_tokens", "v_proj", "head", "norm", "attention_norm")
    }
    assert frozen["embedding"]["weight"].dtype == np.int8
    trained = jax.jit(lambda params: params)(nnx.merge(graph, jax.tree.map(np.negative, adapters), frozen))
    jfsm.lora.save(trained, folder)
    assert_same(jfsm.lora.load(base, folder), trained)
    path = folder / "adapter_config.json"  # Older versions of PEFT took any ending of a name.
    path.write_text(json.dumps(json.loads(path.read_text()) | {"modules_to_save": ["lm_head", "norm"]}))
    assert_same(jfsm.lora.load(base, folder), trained)
    lora_alone = jfsm.lora.add(base, key=KEY, rank=2, alpha=3, targets=["embed_tokens", "v_proj"])
    assert_is_refused(jfsm.lora.save, lora_alone, folder, "holds something else")


def test_rows_for_a_tied_head_alone_untie_it_and_are_refused_beside_a_new_embedding(references, adapter):
    folder = adapter("token-rows", trainable_token_indices={"lm_head": [72, 256, 24]})
    base, path = jfsm.load(references / "llama"), folder / "adapter_model.safetensors"
    tensors = {name.replace("model.embed_tokens", "lm_head"): t for name, t in load_file(path).items()}
    save_file(tensors, path)
    tuned = jfsm.lora.load(base, folder)
    np.testing.assert_array_equal(tuned.embedding.weight[...], base.embedding.weight[...])
    assert np.flatnonzero((tuned.head.weight[...] != base.embedding.weight[...]).any(1)).tolist() == [
        24,
        72,
        256,
    ]
    save_file(tensors | {"base_model.model.model.embed_tokens.weight": np.ones((264, 24), np.float32)}, path)
    with pytest.raises(jfsm.UnsupportedError, match="other trainable_token_indices"):
        jfsm.lora.load(base, folder)


def test_a_head_that_an_adapter_untied_is_saved_untied_under_both_of_lfm2s_names(checkpoint, tmp_path):
    base = jfsm.load(checkpoint("lfm2", tie_embedding=True))
    jfsm.save(jfsm.lora.add(base, key=jax.random.key(0), rank=2, targets=["lm_head"]), tmp_path / "saved")
    np.testing.assert_array_equal(jfsm.load(tmp_path / "saved").head.weight[...], base.embedding.weight[...])


def test_a_frozen_copy_that_differs_replaces_the_models_own_and_is_kept(references, adapter, tmp_path):
    base, path = jfsm.load(references / "llama"), adapter("tied-lora") / "adapter_model.safetensors"
    expected = {name: t + ("base_layer" in name) for name, t in load_file(path).items()}
    save_file(expected, path)
    tuned = jfsm.lora.load(base, path.parent)
    np.testing.assert_array_equal(tuned.embedding.weight[...], base.embedding.weight[...] + 1)
    jfsm.lora.save(tuned, tmp_path / "again")
    jax.tree.map(np.testing.assert_array_equal, load_file(tmp_path / "again" / path.name), expected)
    save_file({name: np.pad(t, ((0, 2 * (len(t) == 264)), (0, 0))) for name, t in expected.items()}, path)
    with pytest.raises(jfsm.UnsupportedError, match=r"resized vocabulary: .* 266 tokens"):
        jfsm.lora.load(base, path.parent)


@pytest.mark.slow
def test_adapters_learn_on_frozen_8_bit_weights_and_generate_uses_them(references):
    base = jfsm.load(references / "llama", quantize="int8")
    call = jfsm.choice(["yes", "no"]), "Say"
    graph, adapters, frozen = nnx.split(jfsm.lora.add(base, key=KEY, rank=2), nnx.LoRAParam, ...)
    assert len(jax.tree.leaves(adapters)) == 2 * 7 * 2
    answer = jfsm.generate(nnx.merge(graph, adapters, frozen), *call, max_tokens=4).text
    optimizer, wanted = optax.adam(0.03), "no" if answer == "yes" else "yes"

    @jax.jit
    def update(adapters, state, frozen):
        def loss(adapters):
            return -jfsm.score(nnx.merge(graph, adapters, frozen), *call, wanted).logprobs.sum()

        value, gradient = jax.value_and_grad(loss)(adapters)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(adapters, updates), state, value

    state, losses = optimizer.init(adapters), []
    for _ in range(20):
        adapters, state, loss = update(adapters, state, frozen)
        losses.append(loss)
    assert losses[-1] < 0.1 < losses[0]
    tuned = nnx.merge(graph, adapters, frozen)
    assert jfsm.generate(tuned, *call, max_tokens=4).text == wanted
    with pytest.raises(jfsm.UnsupportedError, match="quantized"):
        jfsm.lora.merge(tuned)


@pytest.mark.parametrize("family", ["phi3", "gpt-neox", "qwen3_5", "gemma4"])
def test_an_adapter_adds_to_the_tensor_that_it_names(references, tmp_path, family):
    random, base = np.random.default_rng(0), jfsm.load(references / family)
    graph, adapters, frozen = nnx.split(jfsm.lora.add(base, key=KEY, rank=2, alpha=3), nnx.LoRAParam, ...)
    adapters = jax.tree.map(lambda leaf: random.normal(size=leaf.shape).astype(np.float32), adapters)
    tuned = nnx.merge(graph, adapters, frozen)
    for save, params, name in (jfsm.save, base, "a"), (jfsm.save, tuned, "b"), (jfsm.lora.save, tuned, "low"):
        save(params, tmp_path / name)
    before, after, low = (load_file(next((tmp_path / n).glob("*.safetensors"))) for n in ("a", "b", "low"))
    for name in [name for name in low if "lora_A" in name]:
        own = name.removeprefix("base_model.model.").replace("lora_A.", "").replace("language_model.", "")
        before[own] += 1.5 * low[name.replace("lora_A", "lora_B")] @ low[name]
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5), after, before)
    assert_same(jfsm.lora.load(base, tmp_path / "low"), tuned)


def test_new_adapters_change_nothing(references):
    base = jfsm.load(references / "llama")
    tuned = jfsm.lora.add(base, key=KEY, targets=["v_proj", "1.mlp.up_proj"])
    paths = [path for path, _ in nnx.to_flat_state(nnx.state(tuned, nnx.LoRAParam)) if path[-1] == "a"]
    assert [(path[1], path[4]) for path in paths] == [(0, "v_proj"), (1, "v_proj"), (1, "up_proj")]
    assert jnp.any(tuned.layers[0].qkv.lora.v_proj.a[...] != tuned.layers[1].qkv.lora.v_proj.a[...])
    assert_same(jfsm.lora.merge(tuned), base)
    with pytest.raises(jfsm.Error, match="has adapters already"):
        jfsm.lora.add(tuned, key=KEY)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ["w1"]}, "has 'w1', but .* are embed_tokens, k_proj, lm_head, o_proj, q_proj, v_proj"),
        ({"targets": []}, r"`targets` has \[\]"),
        ({"rank": 0}, "`rank` must be"),
        ({"alpha": "8"}, "`alpha` must be"),
        ({"key": 0}, "`key` must be"),
    ],
)
def test_bad_options(references, options, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.lora.add(jfsm.load(references / "mixtral"), **{"key": KEY} | options)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {}, "made for llama-untied, does not fit this model, in which nothing takes"),
        ("llama", {}, "has the shape"),
        ("llama-untied", {"target_modules": ".*_proj|lm_head"}, "Missing tensors: .*down_proj"),
        ("llama-untied", {"r": 4}, "has the shape"),
        ("llama-untied", {"lora_alpha": "8"}, "cannot be read"),
        ("llama-untied", {"use_dora": True}, "use_dora=True"),
        ("llama-untied", {"init_lora_weights": "pissa"}, "pissa"),
        ("llama-untied", {"modules_to_save": ["norm"]}, "Missing tensors: norm.weight"),
        ("llama-untied", {"modules_to_save": ["mlp"]}, "modules_to_save .* fuses"),
        ("llama-untied", {"trainable_token_indices": [264]}, "must list tokens of embed_tokens"),
        ("llama-untied", {"peft_type": "IA3"}, "IA3"),
        ("llama-untied", {"from_next_year": 2}, "from_next_year=2"),
    ],
)
def test_an_adapter_that_does_not_fit(references, adapter, family, changes, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.lora.load(jfsm.load(references / family), adapter(**changes))


def test_other_spellings_of_the_targets(references, adapter, tmp_path):
    base = jfsm.load(references / "llama-untied", quantize="int8")
    expected = jfsm.lora.load(base, references / "adapters" / "llama-untied")
    assert_same(jfsm.lora.load(base, adapter(target_modules="all-linear")), expected)
    neox = jfsm.load(references / "gpt-neox")
    jfsm.lora.save(tuned := jfsm.lora.add(neox, key=KEY, targets="embed_out"), tmp_path / "head")
    assert_same(jfsm.lora.load(neox, tmp_path / "head"), tuned)


def test_an_adapter_beside_its_model_is_neither_ignored_nor_doubled(references, checkpoint, adapter):
    folder, base = checkpoint("llama-untied"), jfsm.load(references / "llama-untied")
    tuned = jfsm.lora.load(base, alone := adapter())
    assert_is_refused(jfsm.lora.save, tuned, folder, "holds a model")
    shutil.copytree(alone, folder, dirs_exist_ok=True)
    again = jfsm.lora.load(jfsm.load(folder, ignore_adapter=True), folder)
    assert_same(jax.tree.leaves(again), jax.tree.leaves(tuned))
    for params in (base, tuned, jfsm.lora.merge(tuned)):
        assert_is_refused(jfsm.save, params, folder, "holds an adapter")
    assert_is_refused(jfsm.lora.save, tuned, folder, "holds a model")
    with pytest.raises(jfsm.Error, match="also holds an adapter"):
        jfsm.load(folder)


@pytest.mark.parametrize("name", ["v_head.summary.weight", "vision_tower.q_proj.lora_A.weight"])
def test_the_other_tensors_of_an_adapter_are_never_dropped(references, adapter, name):
    path = adapter() / "adapter_model.safetensors"
    save_file(load_file(path) | {f"base_model.model.{name}": np.ones(2, np.float32)}, path)
    tuned = jfsm.lora.load(jfsm.load(references / "llama-untied"), path.parent)
    assert_is_refused(jfsm.lora.save, tuned, path.parent, f"would lose .*{name}")


@pytest.mark.parametrize(
    ("made_for", "folder", "is_named"),
    [
        ("us/other", "tiny", True),
        ("other", "tiny", True),
        ("/gone/other", "tiny", True),
        ("run-1/final", "run-2/final", True),
        ("us/other", "models--us--tiny/snapshots/abc", True),
        ("us/tiny", "models--us--tiny/snapshots/abc", False),
        ("us/Tiny", "tiny", False),
        ("./run-2/final/", "run-2/final", False),
        (None, "tiny", False),
    ],
)
def test_an_adapter_for_another_model_is_named(
    references, adapter, tmp_path, monkeypatch, recwarn, made_for, folder, is_named
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run-1/final").mkdir(parents=True)
    base = jfsm.load(shutil.copytree(references / "llama-untied", tmp_path / folder))
    jfsm.lora.load(base, adapter(base_model_name_or_path=made_for))
    named = [each.filename for each in recwarn if f"made for {made_for}, not" in str(each.message)]
    assert named == [__file__] * is_named


def test_a_folder_is_taken_only_for_what_it_holds(references, adapter):
    folder, base = adapter(), jfsm.load(references / "llama-untied")
    before = files_in(folder)
    with pytest.raises(jfsm.Error, match=r"holds an adapter: .*jfsm\.lora\.load"):
        jfsm.load(folder)
    with pytest.raises(jfsm.Error, match=r"has no adapter_config\.json"):
        jfsm.lora.load(base, references / "llama")
    with pytest.raises(jfsm.Error, match="has no adapters"):
        jfsm.lora.save(base, folder)
    with pytest.raises(jfsm.Error, match="holds something else"):
        jfsm.lora.save(jfsm.lora.add(base, key=KEY), folder)
    assert files_in(folder) == before
    jfsm.lora.save(jfsm.lora.add(jfsm.load(references / "olmo2"), key=KEY), other := folder.parent / "other")
    with pytest.raises(jfsm.Error, match="holds something else"):
        jfsm.lora.save(jfsm.lora.add(jfsm.load(references / "llama"), key=KEY), other)
    graph, adapters, frozen = nnx.split(jfsm.lora.load(base, folder), nnx.LoRAParam, ...)
    jfsm.lora.save(nnx.merge(graph, jax.tree.map(np.zeros_like, adapters), frozen), folder)
    assert not any(map(np.any, load_file(folder / "adapter_model.safetensors").values()))
