import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

import jfsm
from jfsm.models.families import FAMILIES, read_config
from jfsm.models.layers import cache as cache_module
from tests.models.conftest import REFERENCES
from tests.models.test_layers import OnePlatform

CASES = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(REFERENCES.glob("*/reference.json"))
}


@jax.jit
def every_pass(model, tokens):
    """The logits of each way to read `tokens`, with the position of each, in rows of different lengths."""
    lengths, width = jnp.array([7, 2]), len(tokens)
    places = jnp.arange(7)[None] - 7 + lengths[:, None]
    first, cache = model.prefill(tokens[places], places >= 0, width)

    def step(cache, _):
        logits, after = model.step(tokens[cache.position], cache)
        return after, (logits, cache.position)

    def draft(cache, counts):  # What is not kept is a wrong guess.
        offsets = jnp.arange(5)[None]
        places = jnp.where(offsets < counts[:, None], cache.position[:, None] + offsets, -1)
        hidden, extended = model.extend(jnp.where(places < 0, 5, tokens[places]), cache)
        return model.commit(extended, counts), (model.hidden_to_logits(hidden), places)

    def tree(cache):  # Two leaves follow a chain of three, and must leave it as it is.
        places = cache.position[:, None] + jnp.arange(3)[None]
        ids, depths = jnp.pad(tokens[places], ((0, 0), (0, 2))), jnp.array([[0, 1, 2, 1, 2], [0, 1, 2, 1, 1]])
        return model.hidden_to_logits(model.extend(ids, cache, (), depths)[0][:, :3]), places

    padded = jnp.arange(width)[None] - jnp.array([[0], [9]])
    return {
        "prefill": (first, lengths - 1),
        "steps": jax.lax.scan(step, cache, length=7)[1],
        "drafts": jax.lax.scan(draft, cache, jnp.array([[1, 3], [0, 1], [5, 4], [1, 4]]))[1],
        "forward": (model.forward(tokens[padded], padded >= 0), padded),
        **({"tree": tree(cache)} if model.takes_depths else {}),
    }


EACH_KIND_OF_LAYER = ("gpt2", "llama", "phi3", "gemma4", "qwen3_5-moe")
# Another family has the attention and the cache of each of these, so a forward pass is enough for them.
ALIKE = {"gemma3", "gemma4-moe", "glm4-moe-lite", "glm5", "granite-moe", "lfm2-moe", "llama-untied"}
ALIKE |= {"mistral3", "mixtral", "qwen2", "qwen3-moe", "qwen3_5"}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in EACH_KIND_OF_LAYER))
        for name in CASES
        if name not in ALIKE
    ],
)
def test_every_pass_gives_the_logits_of_transformers(family):
    """The rows are ragged, and run past each window and each threshold of RoPE."""
    case = CASES[family][0]
    for name, passed in every_pass(jfsm.load(REFERENCES / family), np.array(case["tokens"])).items():
        logits, places = map(np.asarray, passed)
        expected = np.array(case["logits"])[places[places >= 0]]
        np.testing.assert_allclose(logits[places >= 0][:, case["columns"]], expected, atol=5e-5, err_msg=name)


@pytest.mark.parametrize(
    ("family", "platform"), [("gemma4", "cpu"), ("qwen3_5", "default"), ("phi3", "default")]
)
def test_reordering_moves_only_the_last_tokens(monkeypatch, family, platform):
    """Gemma's ring is shorter than what moves."""
    monkeypatch.setattr(cache_module, "lax", OnePlatform(platform))
    likes = jax.eval_shape(lambda model: model.new_cache(4, 12), jfsm.load(REFERENCES / family))
    random, rows, position = np.random.default_rng(0), np.array([1, 1, 3, 2]), np.array([8, 8, 11, 11])
    cache = jax.tree.map(lambda like: random.integers(0, 99, like.shape).astype(like.dtype), likes)
    cache = cache._replace(position=position + 5, start=np.full(4, 5))
    found = jax.jit(lambda *given: cache_module.reordered(*given, 8))(cache, rows, 6)
    for (path, old), new in zip(jax.tree.leaves_with_path(cache), jax.tree.leaves(found), strict=True):
        expected = old[rows]
        if path[-1].name in ("keys", "values"):
            moves = (position[:, None] - 1 - np.arange(old.shape[2])) % old.shape[2] < 6
            expected = np.where(moves[:, None, :, None], expected, old)
        np.testing.assert_array_equal(new, expected)


@pytest.mark.parametrize(
    ("family", "case"),
    [
        pytest.param(
            family, case, id=f"{family}, {case['name']}", marks=[pytest.mark.slow] * bool(case["changes"])
        )
        for family, cases in CASES.items()
        for case in cases[family in EACH_KIND_OF_LAYER :]
    ],
)
def test_a_forward_pass_gives_the_logits_of_transformers(checkpoint, family, case):
    logits = jfsm.load(checkpoint(family, **case["changes"])).forward(
        [case["tokens"]], np.ones((1, 14), bool)
    )
    np.testing.assert_allclose(np.asarray(logits)[0][:, case["columns"]], case["logits"], atol=5e-5)


def with_trained_adapters(params):
    params, random = jfsm.lora.add(params, key=jax.random.key(0), rank=2), np.random.default_rng(0)
    adapters = nnx.state(params, nnx.LoRAParam)
    nnx.update(params, jax.tree.map(lambda x: random.normal(0, 0.1, x.shape).astype(x.dtype), adapters))
    return params


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v3"])
def test_drafted_samples_of_one_prompt_match_a_forward_pass_in_int8_with_adapters(family):
    params, prompt = with_trained_adapters(jfsm.load(REFERENCES / family, quantize="int8")), [256, 72, 3] * 12
    fsm = jfsm.regex("[a-z]: value=[0-9]{3}")
    out = jfsm.generate(
        params, fsm, prompt, key=jax.random.key(0), num_samples=4, max_tokens=12, draft_tokens=3
    )
    assert np.all(out.steps < 12)
    rows = np.concatenate([np.tile(prompt, (4, 1)), out.tokens], 1)
    logprobs = np.asarray(jax.nn.log_softmax(params.forward(rows, rows >= 0)))[:, len(prompt) - 1 : -1]
    expected = np.take_along_axis(logprobs, np.asarray(out.tokens)[..., None], -1)[..., 0]
    np.testing.assert_allclose(out.model_logprobs, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek-v3", "nemotron-h"])
def test_a_gradient_through_a_shared_cache_equals_that_of_whole_rows(family):
    tokens = np.array(CASES[family][0]["tokens"])[None]

    def whole(params):
        return jnp.sin(params.forward(tokens, tokens >= 0)[:, 6:]).mean()

    def forked(params):
        _, prompt = params.prefill(tokens[:, :6], tokens[:, :6] >= 0, 6)
        hidden, _ = params.extend(tokens[:, 6:], params.fork(prompt, np.zeros(1, int), 8), [(prompt, None)])
        return jnp.sin(params.hidden_to_logits(hidden)).mean()

    params = jfsm.load(REFERENCES / family)
    found, expected = (jax.jit(jax.grad(loss))(params) for loss in (forked, whole))
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-5, equal_nan=False), found, expected)


def test_latent_attention_caches_only_the_latent_and_the_turned_part_of_a_key():
    cache = jax.eval_shape(lambda model: model.new_cache(3, 20), jfsm.load(REFERENCES / "deepseek-v3"))
    assert [array.shape for array in cache.layers[0]] == [(3, 1, 20, 4), (3, 1, 20, 8)]


def test_a_router_that_was_trained_in_float32_stays_in_it():
    half, full = (
        jfsm.load(REFERENCES / "deepseek-v3", dtype=dtype).layers[1] for dtype in ("bfloat16", "float32")
    )
    assert half.experts_up.weight.dtype == jnp.bfloat16
    for part in ("router", "choice_bias"):
        np.testing.assert_array_equal(
            getattr(half, part).weight[...], getattr(full, part).weight[...], strict=True
        )


@pytest.mark.slow
def test_sparse_attention_takes_no_row_in_which_it_would_leave_keys_out():
    params, tokens = jfsm.load(REFERENCES / "deepseek-v32"), np.ones((2, 33), int)
    with pytest.raises(jfsm.LimitError, match="context_length of 32"):
        jfsm.generate(params, None, [1] * 30, max_tokens=8)
    logits = params.forward(tokens, np.arange(33)[None] >= np.array([[0], [1]]))
    assert np.isnan(logits[:, -1]).any(1).tolist() == [True, False]


def test_kimi_k2_and_a_layer_that_guesses_tokens_are_read_as_deepseek_v3(checkpoint):
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    folder = checkpoint("deepseek-v3", model_type="kimi_k2", auto_map=code, num_nextn_predict_layers=1)
    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {"model.layers.2.eh_proj.weight": np.ones(1, np.float32)}, path)
    jax.tree.map(np.testing.assert_array_equal, jfsm.load(folder), jfsm.load(REFERENCES / "deepseek-v3"))

    save_file(tensors | {"model.layers.3.eh_proj.weight": np.ones(1, np.float32)}, path)
    with pytest.raises(jfsm.Error, match=r"Unexpected tensors: model\.layers\.3"):
        jfsm.load(folder)


def skip_unless_transformers_knows(model_type):
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"This transformers is older than {model_type}.")
    if model_type == "olmo3" and "full_attention" not in CONFIG_MAPPING[model_type]().rope_parameters:
        pytest.skip("This transformers gives OLMo 3 one RoPE for all its layers.")


def test_one_rope_for_all_of_olmo3_is_refused():
    """transformers 5.0 writes this and applies it to every layer, and later ones ignore it."""
    rope = {"rope_type": "yarn", "rope_theta": 5e5, "factor": 8.0}
    with pytest.raises(jfsm.UnsupportedError, match="under full_attention and sliding_attention"):
        read_config({"model_type": "olmo3", "rope_parameters": rope})


@pytest.mark.parametrize("family", CASES)
def test_a_config_means_the_same_once_transformers_has_saved_it(checkpoint, family):
    from transformers import AutoConfig

    folder = checkpoint(family)
    before = json.loads((folder / "config.json").read_text())
    skip_unless_transformers_knows(before["model_type"])
    AutoConfig.from_pretrained(folder).save_pretrained(folder)
    after = json.loads((folder / "config.json").read_text())
    assert after != before
    assert read_config(after) == read_config(before)


@pytest.mark.parametrize("model_type", [*FAMILIES, "gemma3", "gemma4", "qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("given", [{}, {"use_sliding_window": True}])
def test_fields_left_out_take_the_defaults_of_transformers(model_type, given):
    from transformers import AutoConfig

    skip_unless_transformers_knows(model_type)
    # With the defaults alone, these two cannot run. transformers 5.0 gave DeepSeek-V2 another vocabulary.
    needed = {"deepseek_v2": {"num_experts_per_tok": 6, "vocab_size": 9}, "glm4_moe": {"head_dim": 128}}
    given = given | needed.get(model_type, {})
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

    save_file(tensors | {f"{other}smell_tower.weight": np.ones(1, np.float32)}, path)
    with pytest.raises(jfsm.Error, match=r"Unexpected tensors: .*smell_tower"):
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
        ("gemma3-text", {"rope_parameters": {"sliding_attention": {"rope_type": "ntk"}}}, "ntk"),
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
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "short_factor must list 2 numbers"),
        ("phi3", {"auto_map": {"AutoModelForCausalLM": "own.Phi3ForCausalLM"}}, "own code"),
        ("gpt-neox", {"rotary_pct": 2}, "partial_rotary_factor=2"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers must list 2"),
        ("mixtral", {"num_experts_per_tok": 5}, "more than the 4 experts"),
        ("mixtral", {"num_local_experts": 3}, r"Unexpected tensors: .*experts\.3"),
        ("qwen3_5-moe", {"linear_num_key_heads": 3}, "not a multiple of linear_num_key_heads"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention='all'"),
        ("gemma4-moe", {"num_kv_shared_layers": 1}, "no keys to share"),
        ("gemma4-moe", {"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config"),
        ("deepseek-v2", {"norm_topk_prob": True}, "norm_topk_prob=True"),
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "topk_method='noaux_tc'"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq=2"),
        ("deepseek-v3", {"topk_group": 1}, "3 of 8 experts cannot be chosen from topk_group=1"),
        ("deepseek-v3", {"auto_map": {"AutoModelForCausalLM": "modeling_deepseek.Other"}}, "own code"),
        ("deepseek-v3", {"model_type": "deepseek_v4"}, r"^The architecture 'deepseek_v4' [^\n]*$"),
        ("glm4-moe-lite", {"first_k_dense_replace": 0}, "first_k_dense_replace=0"),
        ("glm5", {"index_topk_pattern": "FX"}, "indexer_types='X'"),
        ("granite-hybrid", {"position_embedding_type": "alibi"}, "position_embedding_type='alibi'"),
        ("granite-hybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("nemotron-h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act='gelu'"),
        ("minimax-m2", {"attn_type_list": [0, 1]}, "attn_type_list"),
        ("lfm2", {"conv_bias": True}, "conv_bias=True"),
        ("opt", {"do_layer_norm_before": False}, "do_layer_norm_before=False"),
        ("mistral", {"per_layer_config": {"0": {"intermediate_size": 8}}}, "per_layer_config"),
    ],
)
def test_what_cannot_be_honoured_is_refused(checkpoint, family, changes, message):
    with pytest.raises(jfsm.Error, match=message):
        jfsm.load(checkpoint(family, **changes))
