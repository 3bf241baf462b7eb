"""Llama, and the families that change a little of it: SmolLM3, OLMo and Phi-3."""

import dataclasses

from jfsm._errors import Error
from jfsm.models.config import Config
from jfsm.models.families.family import (
    FULL,
    LLAMA_NAMES,
    OUTPUT_NORMS,
    SLIDING,
    Family,
    all_alike,
    attention,
    full_once_in,
    layer_kinds,
    llama_like,
    ropes_by_kind,
    sizes,
)
from jfsm.models.families.fields import Fields, flag, listed, size
from jfsm.models.families.rope import rope_fields


def _llama(fields: Fields) -> Config:
    """A sliding_window is left over from another family's config: Llama's attention has none."""
    return llama_like(fields, all_alike(fields, may_slide=False))


def _smollm3(fields: Fields) -> Config:
    """Some layers have no positions. Despite its name, no_rope_layers marks those that do."""
    layers, interval = size(fields, "num_hidden_layers"), size(fields, "no_rope_layer_interval", 4)
    turns = listed(fields, "no_rope_layers", [(layer + 1) % interval for layer in range(layers)])
    if len(turns) < layers:
        raise Error(f"In config.json, no_rope_layers must list {layers} layers, not {turns!r}.")
    slides = flag(fields, "use_sliding_window") and "sliding_window" in fields
    kinds = layer_kinds(fields, lambda layer: SLIDING if slides and not turns[layer] else FULL)
    mixers = [attention(fields, kind) for kind in kinds]
    return llama_like(
        fields, [m if turns[n] else dataclasses.replace(m, rope=None) for n, m in enumerate(mixers)]
    )


def _olmo(fields: Fields, kinds: list[str]) -> Config:
    return llama_like(fields, kinds, head_norms="all", input_norms=False, output_norms=True)


def _olmo2(fields: Fields) -> Config:
    return _olmo(fields, all_alike(fields, may_slide=False))


def _olmo3(fields: Fields) -> Config:
    return _olmo(
        ropes_by_kind(fields, fields.get("rope_theta", 5e5), 5e5), layer_kinds(fields, full_once_in(4))
    )


def _phi3(fields: Fields) -> Config:
    rope = rope_fields(fields, FULL)
    if rope["rope_type"] in ("su", "yarn"):  # Its first configs call LongRoPE so.
        fields = {**fields, "rope_scaling": rope | {"rope_type": "longrope"}}
    kinds = all_alike(fields, may_slide=True)
    return llama_like(fields, [attention(fields, kind, partial_rope=True) for kind in kinds])


_OLMO = sizes(50304, 2048, 4096, 11008, 32, 32) | {"rms_norm_eps": 1e-5}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", _llama, sizes(32000, 2048, 4096, 11008, 32, 32)),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        _smollm3,
        sizes(128256, 32768, 2048, 11008, 36, 16)
        | {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    ),
    "olmo2": Family("Olmo2ForCausalLM", _olmo2, _OLMO, LLAMA_NAMES | OUTPUT_NORMS),
    "olmo3": Family(
        "Olmo3ForCausalLM",
        _olmo3,
        _OLMO | {"sliding_window": 4096},
        LLAMA_NAMES | OUTPUT_NORMS,
    ),
    "phi3": Family(
        "Phi3ForCausalLM",
        _phi3,
        sizes(32064, 4096, 3072, 8192, 32, 32)
        | {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        LLAMA_NAMES | {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"},
        own_fields=("partial_rotary_factor",),
        adopted_code="modeling_phi3",
    ),
}
