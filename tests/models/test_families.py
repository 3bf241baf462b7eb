import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jfsm
from jfsm.models.checkpoints.families import read_config

WINDOWED = ["mistral", "qwen2", "qwen3", "gemma2", "gemma3-text", "gemma3"]


@pytest.mark.parametrize("family", WINDOWED)
def test_padded_cached_rows_past_the_window_are_those_of_transformers(references, family):
    case = json.loads((references / family / "reference.json").read_text())[0]
    model, tokens, lengths = jfsm.load(references / family), case["tokens"], [7, 2]
    assert 0 < max(layer.window or 0 for layer in model._config.attention) < 7
    prompts = np.array([[-1] * (7 - length) + tokens[:length] for length in lengths])
    following = np.array([tokens[length : length + 7] for length in lengths])

    logits, cache = model.prefill(prompts, prompts >= 0, 14)
    found = [logits]
    for token in following.T:
        logits, cache = model.step(token, cache)
        found.append(logits)
    expected = [case["logits"][length - 1 : length + 7] for length in lengths]
    np.testing.assert_allclose(np.stack(found, axis=1)[:, :, case["columns"]], expected, atol=5e-5)


@pytest.mark.parametrize("family", ["gpt2", "llama", "llama-untied", *WINDOWED])
def test_a_config_means_the_same_once_transformers_has_saved_it(checkpoint, family):
    from transformers import AutoConfig

    folder = checkpoint(family)
    before = json.loads((folder / "config.json").read_text())
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    after = json.loads((folder / "config.json").read_text())
    assert after != before
    assert read_config(after) == read_config(before)


@pytest.mark.parametrize(
    "model_type",
    ["gpt2", "llama", "mistral", "ministral", "qwen2", "qwen3", "gemma2", "gemma3_text", "gemma3"],
)
@pytest.mark.parametrize("given", [{}, {"use_sliding_window": True}])
def test_fields_left_out_take_the_defaults_of_transformers(model_type, given):
    from transformers import AutoConfig

    complete = AutoConfig.for_model(model_type, **given).to_dict()
    assert read_config({"model_type": model_type, **given}) == read_config(complete)


@pytest.mark.parametrize(
    ("text", "other"), [("language_model.model.", ""), ("model.language_model.", "model.")]
)
def test_both_namings_of_multimodal_gemma(checkpoint, references, text, other):
    def rename(name):
        name = name.removeprefix("model.")
        if name.startswith("language_model."):
            return text + name.removeprefix("language_model.").removeprefix("model.")
        return other + name

    path = checkpoint("gemma3") / "model.safetensors"
    tensors = {rename(name): tensor for name, tensor in load_file(path).items()}
    assert any("vision_tower" in name for name in tensors)
    save_file(tensors, path)
    jax.tree.map(np.testing.assert_array_equal, jfsm.load(path.parent), jfsm.load(references / "gemma3"))

    save_file(tensors | {f"{other}audio_tower.weight": np.ones(1, np.float32)}, path)
    with pytest.raises(jfsm.Error, match=r"Unexpected tensors: .*audio_tower"):
        jfsm.load(path.parent)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"hidden_activation": "mish"}, "hidden_activation='mish'"),
        ("gemma2", {"sliding_window": None}, "sliding_window must be a positive integer"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping must be a positive number"),
        ("gemma3-text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3-text", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        ("gemma3-text", {"rope_parameters": {"sliding_attention": {"rope_type": "yarn"}}}, "yarn"),
        ("gemma3", {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ("gemma3", {"text_config": {"use_bidirectional_attention": True}}, "use_bidirectional_attention"),
        ("gemma3", {"text_config": {"final_logit_softcapping": 30.0}}, "final_logit_softcapping"),
        ("gemma3", {"text_config": {"model_type": "llama"}}, "text_config.model_type"),
        ("gemma3", {"text_config": "text"}, "text_config must be an object"),
        ("gemma3", {"tie_word_embeddings": False}, "Missing tensors: lm_head.weight"),
        ("qwen3", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        ("qwen3", {"layer_types": ["full_attention"]}, "must list 2 layers"),
        ("qwen3", {"use_sliding_window": False}, "sliding_window must be a positive integer"),
        ("qwen3", {"attention_bias": False}, r"Unexpected tensors: .*bias"),
        ("qwen2", {"model_type": "qwen3"}, r"Missing tensors: .*k_norm"),
        ("mistral", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
    ],
)
def test_what_cannot_be_honoured_is_refused(checkpoint, family, changes, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.load(checkpoint(family, **changes))
