"""LFM2 and 2.5, in which most layers have a short convolution in place of attention. Some have experts."""

from collections.abc import Callable

from jfsm.models.config import Block, Config, Mixer, Routing, ShortConvolution
from jfsm.models.families.family import (
    FULL,
    LLAMA_NAMES,
    Family,
    attention,
    experts,
    layer_kinds,
    llama_like,
    sizes,
)
from jfsm.models.families.fields import Fields, flag, listed, number, refuse_other, size


def _hybrid(fields: Fields, block: Callable[[int, Mixer], Block]) -> Config:
    refuse_other(fields, conv_bias=False, block_use_swiglu=True)
    attending = listed(fields, "full_attn_idxs", list(range(size(fields, "num_hidden_layers"))))
    kinds = layer_kinds(fields, lambda layer: FULL if layer in attending else "conv", [FULL, "conv"])
    mixers: dict[str, Mixer] = {
        FULL: attention(fields, FULL),
        "conv": ShortConvolution(size(fields, "conv_L_cache", 3)),
    }
    return llama_like(
        fields,
        [block(layer, mixers[kind]) for layer, kind in enumerate(kinds)],
        norm_epsilon=number(fields, "norm_eps", 1e-5),
        activation="silu",
        head_norms="each",
        tied_head=flag(fields, "tie_embedding", flag(fields, "tie_word_embeddings", True)),
    )


def _lfm2(fields: Fields) -> Config:
    width = size(fields, "block_ff_dim" if "block_ff_dim" in fields else "intermediate_size")
    if flag(fields, "block_auto_adjust_ff_dim", True):
        width = 2 * width // 3
        if "block_ffn_dim_multiplier" in fields:
            width = int(width * number(fields, "block_ffn_dim_multiplier"))
            width += -width % size(fields, "block_multiple_of", 256)
    return _hybrid(fields, lambda _, mixer: Block(mixer, width))


def _lfm2_moe(fields: Fields) -> Config:
    refuse_other(fields, use_expert_bias=True)
    routed = experts(
        fields,
        "moe_intermediate_size",
        renormalized=flag(fields, "norm_topk_prob", True),
        routing=Routing(sigmoid=True, scale=number(fields, "routed_scaling_factor", 1), epsilon=1e-6),
    )
    dense, width = size(fields, "num_dense_layers", 2, least=0), size(fields, "intermediate_size")
    return _hybrid(fields, lambda n, mixer: Block(mixer, width) if n < dense else Block(mixer, None, routed))


_COMMON = {"num_key_value_heads": 8, "rope_theta": 1e6}
_NAMES = LLAMA_NAMES | {
    "attention_norm": "operator_norm",
    "query_norm": "self_attn.q_layernorm",
    "key_norm": "self_attn.k_layernorm",
    "out": "self_attn.out_proj",
    "recurrence_in": "conv.in_proj",
    "convolution": "conv.conv",
    "recurrence_out": "conv.out_proj",
    "mlp_norm": "ffn_norm",
    "up": "feed_forward.w1 feed_forward.w3",
    "down": "feed_forward.w2",
    "router": "feed_forward.gate",
    "choice_bias": "feed_forward.expert_bias!",
    "experts_up": "feed_forward.experts.{}.w1 feed_forward.experts.{}.w3",
    "experts_down": "feed_forward.experts.{}.w2",
    "norm": "embedding_norm",
}
FAMILIES = {
    "lfm2": Family(
        "Lfm2ForCausalLM",
        _lfm2,
        sizes(65536, 128000, 2560, 12288, 32, 32) | _COMMON | {"block_ffn_dim_multiplier": 1},
        _NAMES,
    ),
    "lfm2_moe": Family(
        "Lfm2MoeForCausalLM",
        _lfm2_moe,
        sizes(65536, 128000, 2048, 7168, 32, 32)
        | _COMMON
        | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 1792},
        _NAMES,
        other_names={
            "experts_up": "feed_forward.experts.gate_up_proj!",
            "experts_down": "feed_forward.experts.down_proj!",
        },
    ),
}
