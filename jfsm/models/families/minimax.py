"""MiniMax-M2, whose experts have Mixtral's names and are chosen as DeepSeek-V3's are."""

from jfsm.models.config import Block, Config, Routing
from jfsm.models.families.family import (
    LLAMA_NAMES,
    MIXTRAL_EXPERTS,
    STACKED_EXPERTS,
    Family,
    all_alike,
    attention,
    experts,
    llama_like,
    sizes,
)
from jfsm.models.families.fields import Fields, refuse_ignored, refuse_other, size


def _minimax_m2(fields: Fields) -> Config:
    kinds = all_alike(fields, may_slide=False)
    refuse_other(fields, use_qk_norm=True, qk_norm_type="per_layer", attn_type_list=[1] * len(kinds))
    refuse_other(fields, scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
    refuse_ignored(fields, "sliding_window")
    if "rotary_dim" in fields:
        fields = {"partial_rotary_factor": size(fields, "rotary_dim") / size(fields, "head_dim"), **fields}
    routed = experts(fields, "intermediate_size", routing=Routing(sigmoid=True))
    blocks = [Block(attention(fields, kind, partial_rope=True), None, routed) for kind in kinds]
    return llama_like(fields, blocks, head_norms="all")


FAMILIES = {
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM",
        _minimax_m2,
        sizes(200064, 196608, 3072, 1536, 62, 48)
        | {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}
        | {"num_experts": 256, "num_experts_per_tok": 8},
        LLAMA_NAMES | MIXTRAL_EXPERTS | {"choice_bias": "block_sparse_moe.e_score_correction_bias!"},
        other_names=STACKED_EXPERTS | {"choice_bias": "mlp.e_score_correction_bias!"},
        own_fields=("partial_rotary_factor",),
        adopted_code="modeling_minimax_m2",
    )
}
