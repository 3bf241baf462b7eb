"""Writes adapters on a head or an embedding under adapters/, with the logits that PEFT gives for them.

Run it with the `bench` extra installed: `python models/make_adapters.py [NAME ...]`.
"""

import sys

import peft
import torch
import transformers
from make_references import HERE, record, write

# For each: the tiny model that it adapts, whose head is tied, and the options of PEFT's LoraConfig.
ADAPTERS = {
    "own-head": (
        "llama",
        {
            "target_modules": ["embed_tokens", "v_proj"],
            "modules_to_save": ["lm_head", "norm", "input_layernorm"],
        },
    ),
    "tied-lora": ("llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "token-rows": (
        "llama",
        {
            "target_modules": ["model.layers.0.mlp.down_proj", "q_proj"],
            "layers_to_transform": [1],
            "trainable_token_indices": [72, 256, 24],
        },
    ),
}


def record_adapter(name):
    base, options = ADAPTERS[name]

    def model():
        return transformers.AutoModelForCausalLM.from_pretrained(HERE / base, attn_implementation="eager")

    torch.manual_seed(0)
    untrained = model()
    untrained.name_or_path = base
    adapted = peft.get_peft_model(untrained, peft.LoraConfig(r=2, lora_alpha=3, **options))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight += 0.2 * torch.randn_like(weight)
    folder = HERE / "adapters" / name
    adapted.save_pretrained(folder)
    (folder / "README.md").unlink()
    write(
        folder / "reference.json", [record("adapted", peft.PeftModel.from_pretrained(model(), folder).eval())]
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or ADAPTERS:
        record_adapter(name)
