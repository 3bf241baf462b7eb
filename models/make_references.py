"""Records what the torch models of `transformers` compute, so that the tests need no torch.

Run it with the `bench` extra installed: `python models/make_references.py [FOLDER_OR_MODEL ...]`.

- Each folder with a config.json gets random weights, a tokenizer of single bytes, and reference.json.
- Some get an adapter under adapters/, which PEFT writes.
- Each real model gets a file under pretrained/, with its logits and its greedy text.
"""

import json
import sys
import tempfile
from pathlib import Path

import peft
import tokenizers
import torch
import transformers

HERE = Path(__file__).parent

# Changes to a tiny config that keep its tensors' shapes. None is JSON's null.
VARIANTS = {
    "gpt2": {
        "unscaled": {"scale_attn_weights": False},
        "scaled by depth": {"scale_attn_by_inverse_layer_idx": True, "reorder_and_upcast_attn": True},
        "exact gelu": {"activation_function": "gelu"},
        "relu": {"activation_function": "relu", "layer_norm_epsilon": 0.01},
    },
    "llama": {
        "linear rope, version 4": {"rope_scaling": {"type": "linear", "factor": 4.0}},
        "tanh gelu": {"hidden_act": "gelu_pytorch_tanh", "rms_norm_eps": 0.01},
        "yarn, fast gelu, a window left over": {
            "rope_scaling": {
                "type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 64,
                "truncate": False,
            },
            "hidden_act": "gelu_fast",
            "sliding_window": 4,
        },
    },
    "llama-untied": {
        "llama3 rope, version 4": {
            "rope_parameters": None,
            "rope_theta": 50.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 4.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    },
    "mistral": {
        "no window": {"sliding_window": None},
        "layer types": {"layer_types": ["full_attention", "sliding_attention"]},
    },
    "qwen2": {"window not in use": {"use_sliding_window": False}},
    "qwen3": {},
    "gemma2": {"no caps": {"attn_logit_softcapping": None, "final_logit_softcapping": None}},
    "gemma3-text": {},
    "gemma3": {},
    "gpt-neox": {"in sequence, quick gelu": {"use_parallel_residual": False, "hidden_act": "quick_gelu"}},
    "smollm3": {},
    "olmo2": {"squared relu": {"hidden_act": "relu2"}},
    "olmo3": {},
    "phi3": {},
    "mistral3": {},
    "mixtral": {},
    "qwen3-moe": {"shares that sum to 1": {"norm_topk_prob": True}},
    "qwen3_5": {},
    "qwen3_5-moe": {},
    "gemma4": {},
    "gemma4-moe": {},
    "gemma4-unified": {},
    "gpt-oss": {},
    "deepseek-v2": {
        "experts in groups": {
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 4.0,
        }
    },
    "deepseek-v3": {
        "rope by halves, shares as they are": {"rope_interleave": False, "norm_topk_prob": False}
    },
    "deepseek-v32": {},
    "glm4": {},
    "glm4-moe": {},
    "glm4-moe-lite": {},
    "glm5": {},
    "granite": {},
    "granite-moe": {},
    "granite-hybrid": {"with rope": {"position_embedding_type": "rope"}},
    "nemotron-h": {},
    "minimax-m2": {},
    "lfm2": {},
    "lfm2-moe": {},
    "qwen3-next": {},
    "opt": {},
}
# Options of PEFT's LoraConfig, by the tiny model that they adapt.
ADAPTERS = {
    "llama-untied": {
        "r": 2,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj", "o_proj", "lm_head"],
        "rank_pattern": {"v_proj": 3},
        "alpha_pattern": {"layers.1.mlp.up_proj": 1},
    },
    "gpt2": {
        "r": 2,
        "fan_in_fan_out": True,
        "target_modules": ["c_attn", "c_proj"],
        "layers_to_transform": 1,
    },
}
TINY_TOKENS = [256, 72, 3, 199, 45, 45, 120, 0, 255, 17, 98, 64, 230, 11]
TINY_COLUMNS = list(range(0, 264, 24))

PRETRAINED = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"]
PROMPTS = ["The three largest planets of the solar system are", "def mean(values):"]


def rounded(logits):
    return logits.double().numpy().round(5).tolist()


def write(path, records):
    path.write_text("[\n" + ",\n".join(json.dumps(record) for record in records) + "\n]\n")


def build(fields):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(fields))
        config = transformers.AutoConfig.from_pretrained(folder)
    is_only_multimodal = config.model_type in ("mistral3", "qwen3_5")
    auto = (
        transformers.AutoModelForImageTextToText if is_only_multimodal else transformers.AutoModelForCausalLM
    )
    return auto.from_config(config, attn_implementation="eager").eval()


def logits_of(model):
    """Each position's from the tokens up to it alone, since in LongRoPE a row's length changes them."""
    prefixes = (torch.tensor([TINY_TOKENS[: end + 1]]) for end in range(len(TINY_TOKENS)))
    return torch.stack(
        [model(input_ids=prefix, use_cache=False).logits[0, -1, TINY_COLUMNS] for prefix in prefixes]
    )


def record(name, model, **more):
    return {
        "name": name,
        **more,
        "tokens": TINY_TOKENS,
        "columns": TINY_COLUMNS,
        "logits": rounded(logits_of(model)),
    }


def save_tokenizer(folder):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|endoftext|>",
        "eos_token": "<|endoftext|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def record_tiny(folder):
    fields = json.loads((folder / "config.json").read_text())
    torch.manual_seed(0)
    model = build(fields)
    # The usual start, with unit norms and no biases, would hide mistakes in how they are applied.
    for name, weight in model.named_parameters():
        weight.normal_(1.0 if weight.ndim == 1 and name.endswith("weight") else 0.0, 0.25)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0.0, 0.25)
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
        (folder / "model.safetensors").write_bytes(Path(saved, "model.safetensors").read_bytes())
    save_tokenizer(folder)

    records = []
    for name, changes in {"plain": {}, **VARIANTS[folder.name]}.items():
        variant = build(fields | changes)
        variant.load_state_dict(model.state_dict())
        records.append(record(name, variant, changes=changes))
    write(folder / "reference.json", records)


def record_adapter(name):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(HERE / name, attn_implementation="eager")
    model.name_or_path = name
    adapted = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **ADAPTERS[name])).eval()
    folder = HERE / "adapters" / name
    adapted.save_pretrained(folder)
    (folder / "README.md").unlink()
    write(folder / "reference.json", [record("adapted", adapted)])


def record_pretrained(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    records = []
    for prompt in PROMPTS:
        inputs = tokenizer(prompt, return_tensors="pt")
        logits = model(**inputs).logits[0, -1]
        columns = [*logits.topk(16).indices.tolist(), *range(0, len(logits), 1024)]
        greedy = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs.input_ids.shape[1] :]
        records.append(
            {
                "prompt": prompt,
                "tokens": inputs.input_ids[0].tolist(),
                "columns": columns,
                "logits": rounded(logits[columns]),
                "greedy_tokens": greedy.tolist(),
                "greedy_text": tokenizer.decode(greedy, clean_up_tokenization_spaces=False),
            }
        )
    write(HERE / "pretrained" / f"{name.split('/')[1]}.json", records)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or [*VARIANTS, *PRETRAINED]:
        if name in VARIANTS:
            record_tiny(HERE / name)
            if name in ADAPTERS:
                record_adapter(name)
        else:
            record_pretrained(name)
