"""DeepSeek-V2 to V3.2, with latent attention and shared experts. Other families borrow both from here."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jfsm._errors import Error
from jfsm.models.config import Attention, Block, Config, Experts, Indexer, Latent, Routing
from jfsm.models.families.family import (
    EACH_EXPERT,
    FULL,
    LLAMA_NAMES,
    STACKED_EXPERTS,
    Family,
    all_alike,
    experts,
    layer_kinds,
    llama_like,
    sizes,
)
from jfsm.models.families.fields import Fields, flag, multiple, number, refuse_other, size, unsupported
from jfsm.models.families.rope import read_rope, rope_fields, yarn_sharpening


def latent_attention(fields: Fields, interleaved: bool = True) -> Attention:
    heads, rope_width = size(fields, "num_attention_heads"), size(fields, "qk_rope_head_dim")
    refuse_other(fields, num_key_value_heads=heads)
    head_width, given = size(fields, "qk_nope_head_dim") + rope_width, rope_fields(fields, FULL)
    query_rank = size(fields, "q_lora_rank") if "q_lora_rank" in fields else None
    return Attention(
        head_width**-0.5 * yarn_sharpening(given),
        dataclasses.replace(read_rope(given, rope_width, may_be_partial=False), interleaved=interleaved),
        heads=heads,
        kv_heads=heads,
        head_width=head_width,
        latent=Latent(size(fields, "kv_lora_rank"), rope_width, size(fields, "v_head_dim"), query_rank),
    )


def routed_experts(fields: Fields, sigmoid: bool = True, grouped: bool = True) -> Experts:
    refuse_other(fields, scoring_func="sigmoid" if sigmoid else "softmax", moe_layer_freq=1)
    if sigmoid:
        refuse_other(fields, topk_method="noaux_tc")
    routed = experts(
        fields, "moe_intermediate_size", count="n_routed_experts", renormalized=flag(fields, "norm_topk_prob")
    )
    routing = Routing(sigmoid, scale=number(fields, "routed_scaling_factor"))
    if grouped:
        chosen_groups, (_, groups) = (
            size(fields, "topk_group"),
            multiple(fields, "n_routed_experts", "n_group"),
        )
        each = routed.count // groups
        if chosen_groups > groups or chosen_groups * each < routed.chosen or each < 1 + sigmoid:
            raise Error(
                f"In config.json, {routed.chosen} of {routed.count} experts cannot be chosen from "
                f"topk_group={chosen_groups} of n_group={groups} groups."
            )
        routing = dataclasses.replace(routing, groups=groups, chosen_groups=chosen_groups)
    return dataclasses.replace(routed, routing=routing)


def with_shared_experts(
    fields: Fields, mixers: Sequence[Attention], routed: Experts, **changes: object
) -> Config:
    """The first layers have an MLP. In the others, the shared experts are an MLP beside the routed ones."""
    first = size(fields, "first_k_dense_replace", least=0)
    kinds = layer_kinds(
        fields, lambda n: "dense" if n < first else "sparse", ["dense", "sparse"], "mlp_layer_types"
    )
    shared = routed.width * size(fields, "n_shared_experts")
    blocks = [
        Block(mixer, size(fields, "intermediate_size")) if kind == "dense" else Block(mixer, shared, routed)
        for mixer, kind in zip(mixers, kinds, strict=True)
    ]
    drafts = size(fields, "num_nextn_predict_layers", fields.get("num_mtp_layers", 1), least=0)
    return llama_like(fields, blocks, draft_layers=drafts, **changes)


def _deepseek_v2(fields: Fields) -> Config:
    if (method := fields.get("topk_method")) not in ("greedy", "group_limited_greedy"):
        raise unsupported("topk_method", method)
    refuse_other(fields, norm_topk_prob=False)  # transformers ignores it, and DeepSeek's own code does not.
    routed = routed_experts(fields, sigmoid=False, grouped=method != "greedy")
    return with_shared_experts(fields, [latent_attention(fields)] * len(all_alike(fields, False)), routed)


def deepseek_v3(fields: Fields) -> Config:
    mixer = latent_attention(fields, flag(fields, "rope_interleave"))
    return with_shared_experts(fields, [mixer] * len(all_alike(fields, False)), routed_experts(fields))


def deepseek_v32(fields: Fields) -> Config:
    """Its context is cut to `index_topk`, within which its sparse attention sees every key."""
    refuse_other(fields, rope_interleave=True, num_experts=fields.get("n_routed_experts"))
    layer_kinds(fields, lambda _: "indexed_attention", ["indexed_attention", "deepseek_sparse_attention"])
    size(fields, "q_lora_rank")
    borrowing = latent_attention(fields)  # In GLM-5.2, most layers reuse an earlier layer's choice of keys.
    assert borrowing.latent is not None
    indexer = Indexer(size(fields, "index_n_heads"), size(fields, "index_head_dim"))
    choosing = dataclasses.replace(borrowing, latent=dataclasses.replace(borrowing.latent, indexer=indexer))
    kinds = layer_kinds(fields, lambda _: "full", ["full", "shared"], "indexer_types")
    mixers = [choosing if kind == "full" else borrowing for kind in kinds]
    config = with_shared_experts(fields, mixers, routed_experts(fields))
    return dataclasses.replace(config, context_length=min(config.context_length, size(fields, "index_topk")))


def deepseek_like(
    architecture: str, read: Callable[[Fields], Config], defaults: Fields, **changes: Any
) -> Family:
    """A family whose tensors have DeepSeek's names."""
    shared = {
        "up": "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj",
        "down": "mlp.shared_experts.down_proj",
    }
    never_run = "index_query", "index_key", "index_heads"
    return Family(
        architecture,
        read,
        defaults,
        _NAMES,
        STACKED_EXPERTS,
        names_beside_experts=shared,
        without_default_lora=never_run,
        **changes,
    )


_NAMES = (
    LLAMA_NAMES
    | EACH_EXPERT
    | {
        "choice_bias": "mlp.gate.e_score_correction_bias!",
        "query": "self_attn.q_proj",
        "query_down": "self_attn.q_a_proj",
        "query_down_norm": "self_attn.q_a_layernorm",
        "query_up": "self_attn.q_b_proj",
        "latent_down": "self_attn.kv_a_proj_with_mqa",
        "latent_norm": "self_attn.kv_a_layernorm",
        "latent_up": "self_attn.kv_b_proj",
        "index_query": "self_attn.indexer.wq_b",
        "index_key": "self_attn.indexer.wk",
        "index_key_norm": "self_attn.indexer.k_norm",
        "index_heads": "self_attn.indexer.weights_proj",
    }
)
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512} | {
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
V3_DEFAULTS = (
    sizes(129280, 4096, 7168, 18432, 61, 128)
    | _LATENT
    | {
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "n_shared_experts": 1,
        "moe_intermediate_size": 2048,
    }
    | {"n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    | {"first_k_dense_replace": 3, "rope_interleave": True}
)
V32_DEFAULTS = V3_DEFAULTS | {
    "max_position_embeddings": 163840,
    "index_topk": 2048,
    "index_n_heads": 64,
    "index_head_dim": 128,
}
FAMILIES = {
    "deepseek_v2": deepseek_like(
        "DeepseekV2ForCausalLM",
        _deepseek_v2,
        sizes(102400, 2048, 4096, 11008, 32, 32)
        | _LATENT
        | {"n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1407}
        | {"topk_method": "greedy", "routed_scaling_factor": 1.0, "first_k_dense_replace": 0},
        adopted_code="modeling_deepseek",
    ),
    "deepseek_v3": deepseek_like(
        "DeepseekV3ForCausalLM", deepseek_v3, V3_DEFAULTS, adopted_code="modeling_deepseek"
    ),
    "deepseek_v32": deepseek_like("DeepseekV32ForCausalLM", deepseek_v32, V32_DEFAULTS),
}
