"""Writes a Llama checkpoint as llama.cpp reads it, so that both sides run the very same weights."""

import json
from pathlib import Path

import gguf
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download


def write(name: str, path: Path, kind: str) -> None:
    """`kind` is that of the matrices, such as F32 or Q8_0."""
    fields = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
    heads, kv_heads = fields["num_attention_heads"], fields["num_key_value_heads"]
    file = gguf.GGUFWriter(path, "llama")
    file.add_context_length(fields["max_position_embeddings"])
    file.add_embedding_length(fields["hidden_size"])
    file.add_feed_forward_length(fields["intermediate_size"])
    file.add_block_count(fields["num_hidden_layers"])
    file.add_head_count(heads)
    file.add_head_count_kv(kv_heads)
    file.add_layer_norm_rms_eps(fields["rms_norm_eps"])
    file.add_rope_freq_base(fields["rope_theta"])
    _add_tokenizer(file, name, fields["eos_token_id"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, fields["num_hidden_layers"])
    for stored, tensor in safetensors.numpy.load_file(hf_hub_download(name, "model.safetensors")).items():
        values = tensor.astype(jnp.float32)
        if rotated := {"q_proj": heads, "k_proj": kv_heads}.get(stored.split(".")[-2]):
            values = _halves_interleaved(values, rotated)
        form = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        file.add_tensor(names.get_name(stored, [".weight"]), gguf.quantize(values, form), raw_dtype=form)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def _add_tokenizer(file: gguf.GGUFWriter, name: str, eos_id: int) -> None:
    """Prompts are given as ids, so only the tokens' bytes matter, to the grammar."""
    fields = json.loads(Path(hf_hub_download(name, "tokenizer.json")).read_bytes())
    ids, special = fields["model"]["vocab"], {token["id"] for token in fields["added_tokens"]}
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(ids, key=ids.get))
    file.add_token_types(
        [gguf.TokenType.CONTROL if id_ in special else gguf.TokenType.NORMAL for id_ in range(len(ids))]
    )
    file.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in fields["model"]["merges"]]
    )
    file.add_eos_token_id(eos_id)


def _halves_interleaved(matrix: np.ndarray, heads: int) -> np.ndarray:
    """llama.cpp rotates neighbours within a head, where `transformers` pairs its two halves."""
    return np.stack(np.split(matrix.reshape(heads, -1, matrix.shape[1]), 2, axis=1), axis=2).reshape(
        matrix.shape
    )
