"""Writes the tiny checkpoints under quantized/, with their logits once `transformers` dequantizes them.

Run it with the `bench` extra and `compressed-tensors`: `python models/make_quantized.py [NAME ...]`.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from make_references import HERE, build, record, write
from safetensors.torch import load_file, save_file

MATRICES = r"(?!.*vision).*layers\.\d+\..*_proj\.weight"
FP8_WEIGHTS = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "channel", "dynamic": False}
GPT_OSS = {
    "model_type": "gpt_oss",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "num_hidden_layers": 1,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "sliding_window": 4,
    "tie_word_embeddings": True,
    "vocab_size": 264,
    "eos_token_id": 256,
    "pad_token_id": None,
}


def to_fp8(matrix, rows, columns, dtype):
    """8-bit floats, and a scale for each block."""
    blocks = matrix.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).to(dtype)
    values = (blocks / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return values.reshape(matrix.shape), scales[:, 0, :, 0].contiguous()


def by_blocks(name, matrix):
    values, scales = to_fp8(matrix, 4, 2, torch.float32)
    return {name: values, f"{name}_scale_inv": scales}


def by_tensors(name, matrix):
    values, scales = to_fp8(matrix, *matrix.shape, torch.bfloat16)
    activations = name.replace(".weight", ".activation_scale")
    return {name: values, f"{name}_scale_inv": scales[0, 0], activations: torch.tensor(0.5).bfloat16()}


def by_rows(name, matrix):
    values, scales = to_fp8(matrix, 1, matrix.shape[1], torch.bfloat16)
    return {name: values, f"{name}_scale": scales}


def random_mxfp4(name, experts):
    """Any bytes are valid MXFP4."""
    count, inputs, outputs = experts.shape
    return {
        f"{name}_blocks": torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8),
        f"{name}_scales": torch.randint(120, 124, (count, outputs, inputs // 32), dtype=torch.uint8),
    }


# For each: the folder or the config of its model, the tensors to quantize, how, and its quantization_config.
CHECKPOINTS = {
    "fp8-blocks": (
        "qwen3-moe",
        MATRICES,
        by_blocks,
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [4, 2]},
    ),
    "fp8-tensors": (
        "mistral3",
        MATRICES,
        by_tensors,
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "fp8-rows": (
        "qwen3-moe",
        MATRICES,
        by_rows,
        {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": FP8_WEIGHTS}},
            "ignore": ["lm_head"],
        },
    ),
    "mxfp4": (GPT_OSS, r".*experts\.(gate_up|down)_proj", random_mxfp4, {"quant_method": "mxfp4"}),
}


def original(model):
    """The fields and the tensors of an ordinary checkpoint."""
    if isinstance(model, str):
        return json.loads((HERE / model / "config.json").read_text()), load_file(
            HERE / model / "model.safetensors"
        )
    built = build(model)
    for name, weight in built.named_parameters():
        weight.normal_(1.0 if weight.ndim == 1 and name.endswith("weight") else 0.0, 0.25)
    with tempfile.TemporaryDirectory() as saved:
        built.save_pretrained(saved)
        return model, {name: t.clone() for name, t in load_file(Path(saved, "model.safetensors")).items()}


def dequantized(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    is_multimodal = config.model_type == "mistral3"
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder, config=config, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return model.eval()


def record_quantized(name):
    model, pattern, quantize, settings = CHECKPOINTS[name]
    torch.manual_seed(0)
    fields, tensors = original(model)
    for key in [key for key in tensors if re.fullmatch(pattern, key)]:
        tensors |= quantize(key, tensors.pop(key))
    folder = HERE / "quantized" / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps(fields | {"quantization_config": settings}, indent=2) + "\n"
    )
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    write(folder / "reference.json", [record("dequantized", dequantized(folder))])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[1:] or CHECKPOINTS:
        record_quantized(name)
