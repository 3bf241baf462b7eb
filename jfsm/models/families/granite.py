"""Granite: Llama with four scales. Some have experts, and in Granite 4.0 most layers may be Mamba-2."""

import dataclasses
from collections.abc import Sequence

from jfsm.models.config import Attention, Block, Config, StateSpace
from jfsm.models.families.family import (
    FULL,
    LLAMA_NAMES,
    Family,
    all_alike,
    attention,
    experts,
    layer_kinds,
    llama_like,
    sizes,
)
from jfsm.models.families.fields import Fields, number, refuse_other, size, unsupported
from jfsm.models.families.mamba import ATTENTION_KINDS, MAMBA_KINDS, mamba_names, state_space


def _attention(fields: Fields) -> Attention:
    return dataclasses.replace(attention(fields, FULL), scale=number(fields, "attention_multiplier", 1))


def _scaled(fields: Fields, layers: Sequence[Attention | Block]) -> Config:
    return llama_like(
        fields,
        layers,
        embedding_scale=number(fields, "embedding_multiplier", 1),
        residual_scale=number(fields, "residual_multiplier", 1),
        logit_scale=1 / number(fields, "logits_scaling", 1),
    )


def _granite(fields: Fields) -> Config:
    return _scaled(fields, [_attention(fields) for _ in all_alike(fields, may_slide=False)])


def _granite_moe(fields: Fields) -> Config:
    block = Block(_attention(fields), None, experts(fields, "intermediate_size"))
    return _scaled(fields, [block for _ in all_alike(fields, may_slide=False)])


def _mamba(fields: Fields) -> StateSpace:
    refuse_other(fields, mamba_proj_bias=False, hidden_act="silu")
    head_width = size(fields, "mamba_expand") * size(fields, "hidden_size") // size(fields, "mamba_n_heads")
    if fields.get("mamba_d_head") != "auto":
        refuse_other(fields, mamba_d_head=head_width)
    return state_space(
        {**fields, "mamba_d_head": head_width},
        heads="mamba_n_heads",
        groups="mamba_n_groups",
        state="mamba_d_state",
        head_width="mamba_d_head",
        taps="mamba_d_conv",
        bias="mamba_conv_bias",
    )


def _granite_hybrid(fields: Fields) -> Config:
    refuse_other(fields, normalization_function="rmsnorm")
    if (positions := fields.get("position_embedding_type", "nope")) not in ("rope", "nope"):
        raise unsupported("position_embedding_type", positions)
    attends = (
        _attention(fields) if positions == "rope" else dataclasses.replace(_attention(fields), rope=None)
    )
    routed = experts(fields, "intermediate_size") if size(fields, "num_local_experts", least=0) else None
    name = "layers_block_type" if "layers_block_type" in fields else "layer_types"
    kinds = layer_kinds(fields, lambda _: "mamba", ATTENTION_KINDS + MAMBA_KINDS, name)
    mixers = [_mamba(fields) if kind in MAMBA_KINDS else attends for kind in kinds]
    return _scaled(fields, [Block(m, size(fields, "shared_intermediate_size"), routed) for m in mixers])


_SIZES = sizes(32000, 2048, 4096, 11008, 32, 32)
_MOE = _SIZES | {"num_local_experts": 8, "num_experts_per_tok": 2}
_MOE_NAMES = LLAMA_NAMES | {
    "router": "block_sparse_moe.router.layer",
    "experts_up": "block_sparse_moe.input_linear",
    "experts_down": "block_sparse_moe.output_linear",
}
_OTHER_NAMES = {
    "router": "block_sparse_moe.router",
    "experts_up": "block_sparse_moe.experts.gate_up_proj!",
    "experts_down": "block_sparse_moe.experts.down_proj!",
}
FAMILIES = {
    "granite": Family("GraniteForCausalLM", _granite, _SIZES),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe, _MOE, _MOE_NAMES, _OTHER_NAMES),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        _granite_hybrid,
        _MOE
        | {"shared_intermediate_size": 1024, "mamba_n_heads": 128, "mamba_n_groups": 1}
        | {"mamba_d_state": 256, "mamba_d_conv": 4, "mamba_expand": 2},
        _MOE_NAMES
        | mamba_names("mamba")
        | {"up": "shared_mlp.input_linear", "down": "shared_mlp.output_linear"},
        _OTHER_NAMES,
    ),
}
