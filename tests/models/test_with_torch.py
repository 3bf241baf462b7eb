"""`transformers` and PEFT open what jfsm trained and wrote. These need the `bench` extra."""

import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

import jfsm
from tests.models.test_dequantizing import FORMS
from tests.models.test_families import CASES

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
pytestmark = pytest.mark.slow
PROMPT = [256, 72, 3]


def opened(folder):
    import transformers

    is_multimodal = transformers.AutoConfig.from_pretrained(folder).model_type == "mistral3"
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"]
    return model, report


def assert_generates_and_scores_as(model, params):
    """The literal text is drafted, and the row runs past each window and each threshold of RoPE."""
    call = params, jfsm.regex("[a-z]: value=[0-9]{3}"), PROMPT
    out = jfsm.generate(*call, max_tokens=12, draft_tokens=3)
    assert out.steps < 12
    tokens = [*PROMPT, *np.asarray(out.tokens).tolist()]
    with torch.no_grad():
        logits = [
            model(input_ids=torch.tensor([tokens[:n]]), use_cache=False).logits[0, -1] for n in range(3, 15)
        ]
    expected = [row.log_softmax(-1)[token].item() for row, token in zip(logits, tokens[3:], strict=True)]
    np.testing.assert_allclose(out.model_logprobs, expected, atol=1e-4)
    np.testing.assert_allclose(jfsm.score(*call, out).model_logprobs[:12], expected, atol=1e-4)


@pytest.mark.parametrize("family", CASES)
def test_a_trained_model_and_its_adapters_give_the_same_there(references, tmp_path, family):
    import transformers

    base, tokens = jfsm.load(references / family), np.array([CASES[family][0]["tokens"]])
    params = jfsm.lora.add(base, key=jax.random.key(0), rank=2, alpha=3)
    gradient = jax.jit(jax.grad(lambda params: params.forward(tokens, tokens >= 0).std()))(params)
    trained = jax.tree.map(lambda w, g: np.asarray(w) - 0.1 * np.sign(g), params, gradient)
    for path, leaf in jax.tree.leaves_with_path(nnx.state(gradient, nnx.Not(nnx.LoRAParam))):
        # These only choose experts and keys, and a choice has no gradient.
        assert np.any(leaf) != any(name in jax.tree_util.keystr(path) for name in ("choice_bias", "index_"))

    jfsm.save(trained, tmp_path / "whole", max_shard_bytes=20_000)
    model, report = opened(tmp_path / "whole")
    assert not report["unexpected_keys"]
    assert_generates_and_scores_as(model, trained)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "whole").encode(
        "é"
    ) == base.tokenizer.encode("é")

    nnx.update(params, nnx.state(trained, nnx.LoRAParam))
    jfsm.lora.save(params, tmp_path / "adapter")
    adapted = peft.PeftModel.from_pretrained(opened(references / family)[0], tmp_path / "adapter")
    with torch.no_grad():  # The last logits, which are the same in both even with LongRoPE.
        expected = adapted(input_ids=torch.tensor(tokens)).logits[0, -1]
    np.testing.assert_allclose(params.forward(tokens, tokens >= 0)[0, -1], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": ["lm_head"]}),
        ("llama", {"target_modules": ["lm_head"], "trainable_token_indices": [72, 5]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head"], "ensure_weight_tying": True}),
        ("llama", {"trainable_token_indices": {"embed_tokens": [72], "lm_head": [5]}}),
        ("llama-untied", {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]}),
        ("gemma2", {"target_modules": ["embed_tokens"]}),
        ("gemma2", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {"target_modules": ["wte"], "modules_to_save": ["wpe", "ln_f", "c_fc"]}),
        ("gpt-neox", {"target_modules": ["embed_in"], "modules_to_save": ["lm_head"]}),
    ],
    ids=str,
)
def test_adapters_on_a_head_or_an_embedding_go_both_ways(references, tmp_path, family, options):
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(opened(references / family)[0], config)
    with torch.no_grad():
        for weight in adapted.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(tmp_path / "theirs")
    params, ids = jfsm.lora.load(jfsm.load(references / family), tmp_path / "theirs"), np.array([PROMPT])
    jfsm.lora.save(params, tmp_path / "ours")
    jfsm.save(params, tmp_path / "whole")
    models = [
        peft.PeftModel.from_pretrained(opened(references / family)[0], tmp_path / n)
        for n in ("theirs", "ours")
    ]
    for model in (*models, opened(tmp_path / "whole")[0]):
        with torch.no_grad():
            expected = model(input_ids=torch.tensor(ids)).logits
        np.testing.assert_allclose(params.forward(ids, ids >= 0), expected, atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_a_quantized_checkpoint_is_saved_as_an_ordinary_one(checkpoint, tmp_path, form):
    folder = checkpoint(f"quantized/{form}")
    jfsm.save(jfsm.load(folder), tmp_path / "saved")
    (model, report), (case,) = opened(tmp_path / "saved"), json.loads((folder / "reference.json").read_text())
    assert not report["unexpected_keys"]
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([case["tokens"]])).logits[0]
    np.testing.assert_allclose(logits[:, case["columns"]], case["logits"], atol=1e-4)


def test_a_folder_with_a_model_and_its_adapter_gives_the_same_there(references, checkpoint):
    folder = checkpoint("llama-untied")
    shutil.copytree(references / "adapters/llama-untied", folder, dirs_exist_ok=True)
    tokens = np.array([PROMPT])
    with torch.no_grad():
        expected = opened(folder)[0](input_ids=torch.tensor(tokens)).logits
    params = jfsm.lora.load(jfsm.load(folder, ignore_adapter=True), folder)
    np.testing.assert_allclose(params.forward(tokens, tokens >= 0), expected, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.5},
        {
            "sequence_bias": [[[72], 9.0]],
            "repetition_penalty": 2.0,
            "bad_words_ids": [[5]],
            "min_new_tokens": 1,
        },
    ],
)
def test_the_generation_options_give_the_same_distribution_there(checkpoint, settings):
    folder = checkpoint(eos_token_id=256)
    fields = settings | {"do_sample": True, "max_new_tokens": 1, "eos_token_id": 256}
    (folder / "generation_config.json").write_text(json.dumps(fields))
    # jfsm never writes the ids that the tokenizer lacks.
    options = {
        "suppress_tokens": list(range(257, 264)),
        "output_scores": True,
        "return_dict_in_generate": True,
    }
    expected = (
        opened(folder)[0].generate(torch.tensor([PROMPT]), **options).scores[0][0].log_softmax(-1).numpy()
    )
    params = jfsm.load(folder)
    out = jfsm.generate(
        params, None, PROMPT, key=jax.random.key(0), top_logprobs=60, **params.generation_options
    )
    np.testing.assert_allclose(out.top_logprobs[0], np.sort(expected)[::-1][:60], atol=1e-4)
