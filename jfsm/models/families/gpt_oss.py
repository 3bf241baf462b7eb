"""gpt-oss, whose attention has sinks, and whose experts have biases and a clamped SwiGLU."""

import dataclasses

from jfsm.models.config import Block, Config
from jfsm.models.families.family import (
    LLAMA_NAMES,
    STACKED_EXPERTS,
    Family,
    attention,
    experts,
    full_once_in,
    layer_kinds,
    llama_like,
    sizes,
)
from jfsm.models.families.fields import Fields, number


def _gpt_oss(fields: Fields) -> Config:
    clamp = number(fields, "swiglu_limit"), number(fields, "swiglu_alpha")
    routed = experts(fields, "intermediate_size", biased=True, clamp=clamp)
    mixers = [attention(fields, kind) for kind in layer_kinds(fields, full_once_in(2))]
    return llama_like(fields, [Block(dataclasses.replace(m, sinks=True), None, routed) for m in mixers])


_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
FAMILIES = {
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _gpt_oss,
        sizes(201088, 131072, 2880, 2880, 36, 64)
        | {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "attention_bias": True}
        | {"rope_theta": 150000.0, "rope_parameters": _YARN, "rms_norm_eps": 1e-5}
        | {"num_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        LLAMA_NAMES | STACKED_EXPERTS | {"router": "mlp.router", "sinks": "self_attn.sinks!"},
        transposed_experts=True,
    )
}
