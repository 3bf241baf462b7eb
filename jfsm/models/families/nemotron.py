"""Nemotron-H and Nemotron 3, in which a layer is just one of Mamba-2, attention, an MLP and experts."""

import dataclasses

from jfsm.models.config import Block, Config
from jfsm.models.families.deepseek import routed_experts
from jfsm.models.families.family import FULL, Family, attention, layer_kinds, llama_like
from jfsm.models.families.fields import Fields, activation, listed, number, refuse_ignored, refuse_other, size
from jfsm.models.families.mamba import ATTENTION_KINDS, MAMBA_KINDS, mamba_names, state_space

_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}
# transformers takes these older names in place of the newer.
_ALIASES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "layer_types": "layers_block_type",
}


def _nemotron_h(fields: Fields) -> Config:
    fields = {**fields, **{new: fields[old] for old, new in _ALIASES.items() if old in fields}}
    refuse_other(fields, attention_bias=False, mlp_bias=False, use_bias=False, mamba_hidden_act="silu")
    refuse_other(fields, attention_head_dim=fields.get("head_dim"))
    refuse_ignored(fields, "sliding_window")
    pattern = [_LETTERS.get(letter, letter) for letter in str(fields.get("hybrid_override_pattern"))]
    given = listed(fields, "layers_block_type", pattern)
    fields = {**fields, "layers_block_type": given, "num_hidden_layers": len(given)}
    kinds = layer_kinds(fields, str, [*MAMBA_KINDS, *ATTENTION_KINDS, "mlp", "moe"], "layers_block_type")
    return llama_like(
        fields,
        [_block(fields, kind) for kind in kinds],
        norm_epsilon=number(fields, "layer_norm_epsilon", 1e-5),
        activation=activation(fields, "mlp_hidden_act", "relu2"),
        gated_mlp=False,
    )


def _block(fields: Fields, kind: str) -> Block:
    if kind == "mlp":
        return Block(None, size(fields, "intermediate_size"))
    if kind == "moe":
        latent_width = size(fields, "moe_latent_size") if "moe_latent_size" in fields else None
        routed = dataclasses.replace(routed_experts(fields), latent_width=latent_width)
        return Block(None, size(fields, "moe_shared_expert_intermediate_size"), routed)
    if kind in ATTENTION_KINDS:
        return Block(dataclasses.replace(attention(fields, FULL), rope=None), None)
    mamba = state_space(
        fields,
        heads="mamba_num_heads",
        groups="n_groups",
        state="ssm_state_size",
        head_width="mamba_head_dim",
        taps="conv_kernel",
        bias="use_conv_bias",
    )
    return Block(mamba, None)


FAMILIES = {
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        _nemotron_h,
        {
            "vocab_size": 131072,
            "max_position_embeddings": 4096,
            "hidden_size": 4096,
            "intermediate_size": 21504,
        }
        | {
            "hybrid_override_pattern": "ME*-",
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "head_dim": 128,
        }
        | {
            "mamba_num_heads": 128,
            "mamba_head_dim": 64,
            "n_groups": 8,
            "ssm_state_size": 128,
            "conv_kernel": 4,
        }
        | {
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "n_group": 1,
            "topk_group": 1,
            "norm_topk_prob": True,
        }
        | {
            "moe_intermediate_size": 7688,
            "moe_shared_expert_intermediate_size": 7688,
            "routed_scaling_factor": 1,
        },
        mamba_names("mixer")
        | {
            "embedding": "embeddings",
            "layers": "layers",
            "attention_norm": "norm",
            "qkv": "mixer.q_proj mixer.k_proj mixer.v_proj",
            "out": "mixer.o_proj",
            "mlp_norm": "norm",
            "up": "mixer.up_proj",
            "down": "mixer.down_proj",
            "router": "mixer.gate",
            "choice_bias": "mixer.gate.e_score_correction_bias!",
            "to_experts": "mixer.fc1_latent_proj",
            "experts_up": "mixer.experts.{}.up_proj",
            "experts_down": "mixer.experts.{}.down_proj",
            "from_experts": "mixer.fc2_latent_proj",
            "norm": "norm_f",
            "head": "lm_head",
        },
        other_names={"experts_up": "mixer.experts.up_proj!", "experts_down": "mixer.experts.down_proj!"},
        names_beside_experts={"up": "mixer.shared_experts.up_proj", "down": "mixer.shared_experts.down_proj"},
        prefix="backbone.",
        without_default_lora=("recurrence_out",),  # PEFT refuses a file that has an adapter for it.
        adopted_code="modeling_nemotron_h",
    )
}
