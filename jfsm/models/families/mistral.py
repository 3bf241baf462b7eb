"""Mistral, Ministral 3, and Mixtral's experts."""

import dataclasses

from jfsm.models.config import Attention, Block, Config
from jfsm.models.families.family import (
    FULL,
    LLAMA_NAMES,
    MIXTRAL_EXPERTS,
    SLIDING,
    STACKED_EXPERTS,
    Family,
    all_alike,
    attention,
    experts,
    layer_kinds,
    llama_like,
    sizes,
)
from jfsm.models.families.fields import Fields
from jfsm.models.families.rope import rope_fields, with_query_growth


def _mistral(fields: Fields) -> Config:
    return llama_like(fields, layer_kinds(fields, lambda _: SLIDING if "sliding_window" in fields else FULL))


def _ministral3(fields: Fields) -> Config:
    def mixer(kind: str) -> Attention:
        plain = attention(fields, kind)
        assert plain.rope is not None
        return dataclasses.replace(plain, rope=with_query_growth(plain.rope, rope_fields(fields, kind)))

    return llama_like(fields, list(map(mixer, all_alike(fields, may_slide=True))))


def _mixtral(fields: Fields) -> Config:
    routed, kinds = experts(fields, "intermediate_size"), all_alike(fields, may_slide=True)
    return llama_like(fields, [Block(attention(fields, kind), None, routed) for kind in kinds])


_SIZES = sizes(32000, 131072, 4096, 14336, 32, 32) | {"num_key_value_heads": 8}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}
FAMILIES = {
    "mistral": Family("MistralForCausalLM", _mistral, _SIZES | {"sliding_window": 4096}),
    # What transformers calls a Mistral with layer_types.
    "ministral": Family("MinistralForCausalLM", _mistral, _SIZES | {"sliding_window": 4096}),
    "ministral3": Family(
        "Ministral3ForCausalLM",
        _ministral3,
        _SIZES
        | sizes(131072, 262144, 4096, 14336, 34, 32)
        | {"head_dim": 128, "rms_norm_eps": 1e-5, "rope_parameters": _YARN},
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _mixtral,
        _SIZES | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 2},
        LLAMA_NAMES | MIXTRAL_EXPERTS,
        other_names=STACKED_EXPERTS,
    ),
}
