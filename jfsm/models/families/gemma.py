"""Gemma 2, 3 and 4, in which most layers see a window, and all are normed after as well as before."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jfsm._errors import Error
from jfsm.models.config import Attention, Block, Config
from jfsm.models.families.family import (
    FULL,
    LLAMA_NAMES,
    OUTPUT_NORMS,
    SLIDING,
    Family,
    attention,
    experts,
    full_once_in,
    layer_kinds,
    llama_like,
    ropes_by_kind,
    sizes,
)
from jfsm.models.families.fields import (
    Fields,
    activation,
    flag,
    nested,
    number,
    optional_number,
    refuse_ignored,
    size,
    unsupported,
    without_nulls,
)


def _gemma(fields: Fields, layers: Sequence[Attention | Block], **changes: Any) -> Config:
    return llama_like(
        {**fields, "hidden_act": activation(fields, "hidden_activation", "gelu_pytorch_tanh")},
        layers,
        output_norms=True,
        embedding_scale=size(fields, "hidden_size") ** 0.5,
        score_cap=optional_number(fields, "attn_logit_softcapping"),
        logit_cap=optional_number(fields, "final_logit_softcapping"),
        **changes,
    )


def _gemma2(fields: Fields, period: int = 2, **changes: Any) -> Config:
    scale, kinds = number(fields, "query_pre_attn_scalar") ** -0.5, layer_kinds(fields, full_once_in(period))
    mixers = [dataclasses.replace(attention(fields, kind), scale=scale) for kind in kinds]
    return _gemma(fields, mixers, norm_offset=1.0, **changes)


def _gemma3(fields: Fields) -> Config:
    refuse_ignored(fields, "attn_logit_softcapping")
    fields = ropes_by_kind(fields, fields.get("rope_theta", 1e6), fields.get("rope_local_base_freq", 1e4))
    return _gemma2(fields, size(fields, "sliding_window_pattern", 6), head_norms="each")


def _gemma4(fields: Fields) -> Config:
    refuse_ignored(fields, "attn_logit_softcapping")
    if fields.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise unsupported("use_bidirectional_attention", fields["use_bidirectional_attention"])
    input_width = size(fields, "hidden_size_per_layer_input", 0, least=0)
    if input_width and size(fields, "vocab_size_per_layer_input") != size(fields, "vocab_size"):
        raise unsupported(
            "vocab_size_per_layer_input", fields["vocab_size_per_layer_input"], "It is not vocab_size."
        )
    kinds = [*layer_kinds(fields, full_once_in(6))[:-1], FULL]
    with_keys = kinds[: max(len(kinds) - size(fields, "num_kv_shared_layers", 0, least=0), 0)]
    if set(with_keys) != set(kinds):
        raise Error("In config.json, num_kv_shared_layers leaves a kind of layer with no keys to share.")
    sources, own = {kind: layer for layer, kind in enumerate(with_keys)}, _per_layer(fields, kinds)
    has_experts = flag(fields, "enable_moe_block")
    routed = (
        experts(fields, "moe_intermediate_size", "top_k_experts", own_norms=True) if has_experts else None
    )

    def block(layer: int, kind: str) -> Block:
        borrows = layer >= len(with_keys)
        mixer = dataclasses.replace(
            attention({**fields, **own.get(layer, {})}, kind),
            scale=1.0,
            values_are_keys=kind == FULL and flag(fields, "attention_k_eq_v"),
            source=sources[kind] if borrows else None,
        )
        is_wide = borrows and flag(fields, "use_double_wide_mlp")
        return Block(mixer, size(fields, "intermediate_size") * (1 + is_wide), routed)

    blocks = [block(*layer) for layer in enumerate(kinds)]
    return _gemma(
        fields, blocks, head_norms="each", value_norm=True, layer_input_width=input_width, layer_scalars=True
    )


def _per_layer(fields: Fields, kinds: list[str]) -> dict[int, Fields]:
    """The full layers have wider heads, and may have fewer."""
    if "per_layer_config" not in fields:
        fewer = fields.get("num_global_key_value_heads") if flag(fields, "attention_k_eq_v") else None
        own = without_nulls({"head_dim": size(fields, "global_head_dim", 512), "num_key_value_heads": fewer})
        return {layer: own for layer, kind in enumerate(kinds) if kind == FULL}
    given = nested(fields, "per_layer_config")
    for layer in given:
        if not str(layer).isdecimal() or nested(given, layer).keys() - {"head_dim", "num_key_value_heads"}:
            raise unsupported("per_layer_config", {layer: given[layer]}, "Only a layer's heads may differ.")
    return {int(layer): nested(given, layer) for layer in given}


_GEMMA2 = sizes(256000, 8192, 2304, 9216, 26, 8) | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA4 = (
    _GEMMA2
    | sizes(262144, 131072, 2304, 9216, 30, 8)
    | {
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        }
    }
)
_NAMES = (
    LLAMA_NAMES
    | OUTPUT_NORMS
    | {
        "scalar": "layer_scalar!",
        "layer_embedding": "embed_tokens_per_layer",
        "layer_projection": "per_layer_model_projection",
        "layer_projection_norm": "per_layer_projection_norm",
        "input_gate": "per_layer_input_gate",
        "input_out": "per_layer_projection",
        "input_output_norm": "post_per_layer_input_norm",
        "router": "router.proj",
        "router_norm": "router.scale!",
        "experts_scalar": "router.per_expert_scale!",
        "experts_up": "experts.gate_up_proj!",
        "experts_down": "experts.down_proj!",
        "experts_norm": "pre_feedforward_layernorm_2",
        "dense_output_norm": "post_feedforward_layernorm_1",
        "experts_output_norm": "post_feedforward_layernorm_2",
    }
)
_OWN = ("per_layer_config", "use_bidirectional_attention")
FAMILIES = {
    "gemma2": Family(
        "Gemma2ForCausalLM",
        _gemma2,
        _GEMMA2 | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        _NAMES,
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        _gemma3,
        _GEMMA2 | {"vocab_size": 262208, "max_position_embeddings": 131072},
        _NAMES,
    ),
    "gemma4_text": Family(
        "Gemma4ForCausalLM",
        _gemma4,
        _GEMMA4
        | {"sliding_window": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144},
        _NAMES,
        own_fields=_OWN,
    ),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM",
        _gemma4,
        _GEMMA4 | {"sliding_window": 1024, "max_position_embeddings": 262144},
        _NAMES,
        own_fields=_OWN,
    ),
}
