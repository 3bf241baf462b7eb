import json
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jfsm._errors import Error, UnsupportedError
from jfsm.models import load

EMBEDDING = "model.embed_tokens.weight"


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def assert_same(model, other):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), model, other)


def test_the_leaves_are_the_weights_and_the_repr_is_short(references):
    model = load(str(references / "llama"))
    size = sum(tensor.size for tensor in load_file(references / "llama/model.safetensors").values())
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == size
    assert (
        str(model)
        == repr(model)
        == f"Decoder(llama, 2 layers, {size:,} float32 weights, 264 tokens, context 512)"
    )
    assert model.context_length == 512
    assert model.tokenizer.decode(model.tokenizer.encode("héllo")) == "héllo"


def test_loading_twice_does_not_retrace(references):
    traces = []
    traced = jax.jit(lambda model: traces.append(model.context_length))
    for family in ("llama", "llama", "gpt2"):
        traced(load(references / family))
    assert traces == [512, 128]


def test_sharded_files(checkpoint, references):
    assert_same(load(shard(checkpoint())), load(references / "llama"))


def test_a_bfloat16_checkpoint_is_float32_on_cpu_and_keeps_its_dtype_elsewhere(
    checkpoint, references, monkeypatch
):
    folder = rewrite(checkpoint(), lambda tensors: {k: v.astype(jnp.bfloat16) for k, v in tensors.items()})
    half = load(references / "llama", dtype=jnp.bfloat16)
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert_same(load(folder), jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), half))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert_same(load(folder), half)


def test_old_gpt2_files_have_no_prefix_and_hold_masks(checkpoint, references):
    def age(tensors):
        masks = {"h.0.attn.bias": np.ones((1, 1, 4, 4), bool), "h.0.attn.masked_bias": np.array(-1e4)}
        return {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()} | masks

    assert_same(load(rewrite(checkpoint("gpt2"), age)), load(references / "gpt2"))


@pytest.mark.parametrize("take", [dict.get, dict.pop])
def test_a_tied_matrix_may_be_saved_as_the_head(checkpoint, references, take):
    folder = rewrite(checkpoint(), lambda tensors: {"lm_head.weight": take(tensors, EMBEDDING)} | tensors)
    assert_same(load(folder), load(references / "llama"))


def test_end_of_text_ids_are_the_union(checkpoint):
    folder = checkpoint(eos_token_id=3)
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 3]}')
    assert set(load(folder).vocabulary.eos_ids) == {3, 5, 256}


def test_an_end_of_text_id_that_is_no_token_is_left_out(checkpoint):
    with pytest.warns(UserWarning, match="In config.json, eos_token_id has 999"):
        assert load(checkpoint(eos_token_id=[2, 999, -1])).vocabulary.eos_ids == (256, 2)


def test_a_value_head_is_left_unread(checkpoint, references):
    head = {
        "v_head.summary.weight": np.ones((1, 24), np.float32),
        "v_head.summary.bias": np.ones(1, np.float32),
    }
    folder = rewrite(
        checkpoint(), lambda tensors: {f"pretrained_model.{k}": v for k, v in tensors.items()} | head
    )
    assert_same(load(folder), load(references / "llama"))


def test_keys_that_a_layer_never_makes_are_left_unread(checkpoint, references):
    spare = {"model.language_model.layers.3.self_attn.k_norm.weight": np.ones(16, np.float32)}
    assert_same(
        load(rewrite(checkpoint("gemma4"), lambda tensors: tensors | spare)), load(references / "gemma4")
    )


def test_fields_that_transformers_adds_when_it_saves(checkpoint, references):
    assert_same(load(checkpoint("gpt-neox", partial_rotary_factor=0.5)), load(references / "gpt-neox"))
    assert_same(
        load(folder := checkpoint("mistral3", tie_word_embeddings=True)), load(references / "mistral3")
    )
    rewrite(
        folder, lambda tensors: {name: tensor for name, tensor in tensors.items() if "lm_head" not in name}
    )
    assert not hasattr(load(folder), "head")


def test_experts_may_be_stacked(checkpoint, references):
    def stack(tensors):
        def stacked(layer, name):
            scope = f"model.layers.{layer}.block_sparse_moe.experts"
            return np.stack([tensors.pop(f"{scope}.{expert}.{name}.weight") for expert in range(4)])

        for layer in range(2):
            gate, down, up = (stacked(layer, name) for name in ("w1", "w2", "w3"))
            tensors[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = np.concatenate([gate, up], 1)
            tensors[f"model.layers.{layer}.mlp.experts.down_proj"] = down
        return {name.replace("block_sparse_moe", "mlp"): tensor for name, tensor in tensors.items()}

    assert_same(load(rewrite(checkpoint("mixtral"), stack)), load(references / "mixtral"))


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("llama", {"model_type": "mamba"}, "architecture 'mamba'"),
        ("llama", {"model_type": None}, "architecture None"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish'"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        ("llama", {"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "own code"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
    ],
)
def test_what_is_unsupported_is_refused_before_the_weights_are_sought(checkpoint, family, changes, named):
    folder = checkpoint(family, **changes)
    (folder / "model.safetensors").unlink()
    with pytest.raises(UnsupportedError, match=named):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, r"Missing tensors: layers\.2\..* and 5 more"),
        ({"num_hidden_layers": 1}, r"Unexpected tensors: model\.layers\.1\."),
        ({"tie_word_embeddings": False}, "Missing tensors: lm_head.weight"),
        ({"intermediate_size": 41}, r"shape \(24, 40\), but config.json implies \(24, 41\)"),
        ({"num_key_value_heads": 4}, "not a multiple"),
        ({"head_dim": 3}, "odd"),
        ({"hidden_size": "24"}, "hidden_size must be a positive integer"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor must be a positive number"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"eos_token_id": "2"}, "In config.json, eos_token_id must be"),
    ],
)
def test_a_config_that_does_not_fit(checkpoint, changes, message):
    with pytest.raises(Error, match=message):
        load(checkpoint(**changes))


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        (EMBEDDING, np.int8, "stored as I8"),
        ("lm_head.weight", np.float32, "lm_head.weight differs"),
        ("embed_tokens.weight", np.float32, "twice"),
    ],
)
def test_a_tensor_that_does_not_fit(checkpoint, name, dtype, message):
    with pytest.raises(Error, match=message):
        load(rewrite(checkpoint(), lambda tensors: tensors | {name: np.ones((264, 24), dtype)}))


@pytest.mark.parametrize(
    ("filename", "when_missing", "when_cut"),
    [
        ("config.json", "has no config.json", "not valid JSON"),
        ("model.safetensors.index.json", "only safetensors", "not valid JSON"),
        ("part-1.safetensors", "lacks part-1", "part-1.safetensors is truncated"),
        ("tokenizer.json", "has no tokenizer", "tokenizer .* could not be loaded"),
    ],
)
def test_a_truncated_or_missing_file(checkpoint, filename, when_missing, when_cut):
    path = shard(checkpoint()) / filename
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(Error, match=when_cut):
        load(path.parent)
    path.unlink()
    with pytest.raises(Error, match=when_missing):
        load(path.parent)


@pytest.mark.parametrize("family", ["llama", "llama-untied"])
@pytest.mark.parametrize("shape", [(263, 24), (24, 264), (264,), ()])
def test_a_head_of_the_wrong_shape(checkpoint, family, shape):
    folder = rewrite(checkpoint(family), lambda found: found | {"lm_head.weight": np.ones(shape, np.float32)})
    with pytest.raises(Error, match=r"lm_head\.weight has the shape"):
        load(folder)


def test_a_config_as_windows_saves_it(checkpoint, references):
    path = checkpoint() / "config.json"
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert_same(load(path.parent), load(references / "llama"))


@pytest.mark.parametrize(
    "filename", ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"]
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_that_transformers_cannot_read(checkpoint, filename, encoding):
    path = checkpoint() / filename
    path.write_text(path.read_text("utf-8") if path.exists() else "{}", encoding)
    with pytest.raises(Error, match=rf"{filename} .* byte-order mark|byte-order mark.*\{path.suffix}"):
        load(path.parent)


def test_a_broken_link_is_not_a_missing_file(checkpoint):
    path = checkpoint() / "generation_config.json"
    path.symlink_to("../blobs/gone")
    with pytest.raises(Error, match=r"generation_config\.json is not a file"):
        load(path.parent)


def test_a_subfolder(references):
    assert_same(load(references, subfolder="llama"), load(references / "llama"))


@pytest.mark.parametrize(
    "options",
    [{"revision": "v1"}, {"revision": 1}, {"subfolder": "../gpt2"}, {"subfolder": 1}, {"token": b"secret"}],
)
def test_bad_options(references, options):
    with pytest.raises(Error, match=f"`{next(iter(options))}`"):
        load(references / "llama", **options)


def test_what_is_no_folder(tmp_path, references):
    for name in (tmp_path / "absent", "./absent", "a/b/absent", str(references / "llama/config.json")):
        with pytest.raises(Error, match="is not a folder"):
            load(name)
    with pytest.raises(Error, match="not a dict"):
        load({})


@pytest.mark.parametrize("dtype", ["int8", jnp.float64, "fast", 3])
def test_a_bad_dtype(references, dtype):
    with pytest.raises(Error, match="dtype must be"):
        load(references / "llama", dtype=dtype)


def test_transformers_is_imported_late_and_quietly(references):
    script = "import sys, jfsm; assert 'transformers' not in sys.modules; jfsm.load(sys.argv[1])"
    command = [sys.executable, "-c", script, references / "llama"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=references.parent, env=environment)
    assert result.returncode == 0, result.stderr
    assert "PyTorch" not in result.stderr
