"""Qwen2 and Qwen3, and Qwen3-Next and Qwen 3.5, most of whose layers are recurrent."""

from collections.abc import Sequence

from jfsm.models.config import Block, Config, Experts, Mixer, Recurrence
from jfsm.models.families.family import (
    EACH_EXPERT,
    FULL,
    LLAMA_NAMES,
    SLIDING,
    STACKED_EXPERTS,
    Family,
    all_alike,
    attention,
    experts,
    full_once_in,
    layer_kinds,
    llama_like,
    sizes,
)
from jfsm.models.families.fields import Fields, flag, listed, multiple, size

_RECURRENT = "linear_attention"


def _qwen(fields: Fields, **changes: object) -> Config:
    if not flag(fields, "use_sliding_window"):
        fields = {**fields, "sliding_window": None}

    def usual(layer: int) -> str:
        slides = fields.get("sliding_window") is not None and layer >= size(
            fields, "max_window_layers", least=0
        )
        return SLIDING if slides else FULL

    return llama_like(fields, layer_kinds(fields, usual), **changes)


def _blocks(fields: Fields, mixers: Sequence[Mixer], routed: Experts) -> list[Block]:
    """Each layer has experts, unless the config gives it a plain MLP."""
    step, dense = size(fields, "decoder_sparse_step", 1), listed(fields, "mlp_only_layers", [])
    shared = size(fields, "shared_expert_intermediate_size") if routed.gates_mlp else None
    return [
        Block(mixer, size(fields, "intermediate_size"))
        if layer in dense or (layer + 1) % step
        else Block(mixer, shared, routed)
        for layer, mixer in enumerate(mixers)
    ]


def _qwen3_moe(fields: Fields) -> Config:
    routed = experts(fields, "moe_intermediate_size", renormalized=flag(fields, "norm_topk_prob"))
    mixers = [attention(fields, kind) for kind in all_alike(fields, flag(fields, "use_sliding_window"))]
    return llama_like(fields, _blocks(fields, mixers, routed), head_norms="each")


def _hybrid_mixers(fields: Fields, stored_by_head: bool = False) -> list[Mixer]:
    """Qwen 3.5's RoPE has sections for an image's rows and columns, but in text all hold one position."""
    value_heads, key_heads = multiple(fields, "linear_num_value_heads", of="linear_num_key_heads")
    widths = size(fields, "linear_key_head_dim", 128), size(fields, "linear_value_head_dim", 128)
    taps = size(fields, "linear_conv_kernel_dim", 4)
    recurrence = Recurrence(key_heads, value_heads, *widths, taps, stored_by_head)
    usual = full_once_in(size(fields, "full_attention_interval", 4), _RECURRENT)
    return [
        attention(fields, kind, partial_rope=True) if kind == FULL else recurrence
        for kind in layer_kinds(fields, usual, [FULL, _RECURRENT])
    ]


def _hybrid(fields: Fields, layers: Sequence[Mixer | Block]) -> Config:
    return llama_like(fields, layers, head_norms="each", gated_attention=True, norm_offset=1.0)


def _qwen3_next(fields: Fields) -> Config:
    routed = experts(
        fields, "moe_intermediate_size", renormalized=flag(fields, "norm_topk_prob"), gates_mlp=True
    )
    return _hybrid(fields, _blocks(fields, _hybrid_mixers(fields, stored_by_head=True), routed))


def _qwen3_5(fields: Fields) -> Config:
    return _hybrid(fields, _hybrid_mixers(fields))


def _qwen3_5_moe(fields: Fields) -> Config:
    routed = experts(fields, "moe_intermediate_size", gates_mlp=True)
    shared = size(fields, "shared_expert_intermediate_size")
    return _hybrid(fields, [Block(mixer, shared, routed) for mixer in _hybrid_mixers(fields)])


_QWEN2 = sizes(151936, 32768, 4096, 22016, 32, 32) | {
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_QWEN3_5 = sizes(248320, 32768, 4096, 12288, 32, 16) | {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_SHARED_EXPERT = {
    "up": "mlp.shared_expert.gate_proj mlp.shared_expert.up_proj",
    "down": "mlp.shared_expert.down_proj",
    "mlp_gate": "mlp.shared_expert_gate",
}
_RECURRENT_NAMES = LLAMA_NAMES | {
    "recurrence_in": " ".join(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")),
    "convolution": "linear_attn.conv1d",
    "log_rate": "linear_attn.A_log!",
    "interval": "linear_attn.dt_bias!",
    "recurrence_norm": "linear_attn.norm",
    "recurrence_out": "linear_attn.out_proj",
}
FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", lambda fields: _qwen(fields, qkv_bias=True, out_bias=False), _QWEN2),
    "qwen3": Family(
        "Qwen3ForCausalLM", lambda fields: _qwen(fields, head_norms="each"), _QWEN2 | {"head_dim": 128}
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _qwen3_moe,
        sizes(151936, 32768, 2048, 6144, 24, 32)
        | {"num_key_value_heads": 4, "sliding_window": 4096}
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        LLAMA_NAMES | EACH_EXPERT,
        other_names=STACKED_EXPERTS,
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM",
        _qwen3_next,
        _QWEN3_5
        | sizes(151936, 32768, 2048, 5632, 48, 16)
        | {"num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        _RECURRENT_NAMES | EACH_EXPERT | {"recurrence_in": "linear_attn.in_proj_qkvz linear_attn.in_proj_ba"},
        other_names=STACKED_EXPERTS,
        names_beside_experts=_SHARED_EXPERT,
        own_fields=("partial_rotary_factor",),
    ),
    "qwen3_5_text": Family(
        "Qwen3_5ForCausalLM", _qwen3_5, _QWEN3_5, _RECURRENT_NAMES, own_fields=("partial_rotary_factor",)
    ),
    "qwen3_5_moe_text": Family(
        "Qwen3_5MoeForCausalLM",
        _qwen3_5_moe,
        _QWEN3_5
        | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
        | {"num_experts": 256, "num_experts_per_tok": 8}
        | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
        _RECURRENT_NAMES | EACH_EXPERT | _SHARED_EXPERT,
        other_names=STACKED_EXPERTS,
        own_fields=("partial_rotary_factor",),
    ),
}
