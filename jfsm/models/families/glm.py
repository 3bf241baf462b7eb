"""GLM-4, and the later ones, which have DeepSeek's experts and from GLM-4.7-Flash on its attention too."""

import dataclasses

from jfsm.models.config import Config
from jfsm.models.families import deepseek
from jfsm.models.families.family import FULL, LLAMA_NAMES, Family, all_alike, attention, llama_like, sizes
from jfsm.models.families.fields import Fields, flag, size, unsupported


def _glm4(fields: Fields) -> Config:
    mixer = attention(fields, FULL, partial_rope=True)
    assert mixer.rope is not None
    mixer = dataclasses.replace(mixer, rope=dataclasses.replace(mixer.rope, interleaved=True))
    layers = [mixer] * len(all_alike(fields, may_slide=False))
    return llama_like(fields, layers, out_bias=False, output_norms=True)


def _glm4_moe(fields: Fields) -> Config:
    mixers = [attention(fields, kind, partial_rope=True) for kind in all_alike(fields, may_slide=False)]
    head_norms = "each" if flag(fields, "use_qk_norm") else None
    routed = deepseek.routed_experts(fields)
    return deepseek.with_shared_experts(fields, mixers, routed, out_bias=False, head_norms=head_norms)


def _glm4_moe_lite(fields: Fields) -> Config:
    if "mlp_layer_types" not in fields and fields["first_k_dense_replace"] != 1:
        hint = "transformers ignores it here. List the layers' kinds in mlp_layer_types."
        raise unsupported("first_k_dense_replace", fields["first_k_dense_replace"], hint)
    return deepseek.deepseek_v3(fields)


def _glm5(fields: Fields) -> Config:
    """Without indexer_types, a pattern or a period says which layers choose keys of their own."""
    pattern = fields.get("index_topk_pattern")
    period, offset = (
        max(size(fields, "index_topk_freq", 1, 0), 1),
        size(fields, "index_skip_topk_offset", 2, 0),
    )
    if pattern is None:
        layers = range(size(fields, "num_hidden_layers"))
        pattern = ["shared" if max(layer + 1 - offset, 0) % period else "full" for layer in layers]
    elif isinstance(pattern, str):
        pattern = [{"F": "full", "S": "shared"}.get(letter, letter) for letter in pattern]
    return deepseek.deepseek_v32({"indexer_types": pattern, **fields})


_GLM4 = (
    sizes(151552, 131072, 4096, 13696, 40, 32)
    | {"num_key_value_heads": 2, "head_dim": 128, "partial_rotary_factor": 0.5}
    | {"rms_norm_eps": 1.5625e-7, "attention_bias": True}
)
_NAMES = LLAMA_NAMES | {
    "up": "mlp.gate_up_proj",
    "attention_output_norm": "post_self_attn_layernorm",
    "mlp_output_norm": "post_mlp_layernorm",
}
_LATER = {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
_WIDE_HEADS = {"qk_nope_head_dim": 192, "v_head_dim": 256}
_PARTIAL = ("partial_rotary_factor",)
FAMILIES = {
    "glm4": Family("Glm4ForCausalLM", _glm4, _GLM4, _NAMES, own_fields=_PARTIAL),
    "glm4_moe": deepseek.deepseek_like(
        "Glm4MoeForCausalLM",
        _glm4_moe,
        deepseek.V3_DEFAULTS
        | _LATER
        | sizes(151552, 131072, 4096, 10944, 46, 96)
        | {"num_key_value_heads": 8, "partial_rotary_factor": 0.5, "first_k_dense_replace": 1}
        | {"n_routed_experts": 128, "moe_intermediate_size": 1408, "routed_scaling_factor": 1.0},
        own_fields=_PARTIAL,
    ),
    "glm4_moe_lite": deepseek.deepseek_like(
        "Glm4MoeLiteForCausalLM",
        _glm4_moe_lite,
        deepseek.V3_DEFAULTS
        | _LATER
        | _WIDE_HEADS
        | sizes(154880, 202752, 2048, 10240, 47, 20)
        | {"q_lora_rank": 768, "first_k_dense_replace": 1, "routed_scaling_factor": 1.8}
        | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536},
    ),
    "glm_moe_dsa": deepseek.deepseek_like(
        "GlmMoeDsaForCausalLM",
        _glm5,
        deepseek.V32_DEFAULTS
        | _LATER
        | _WIDE_HEADS
        | sizes(154880, 202752, 6144, 12288, 78, 64)
        | {"q_lora_rank": 2048, "index_n_heads": 32},
    ),
}
