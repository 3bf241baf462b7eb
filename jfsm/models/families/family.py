"""What describes a family, and what most of them share with Llama."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jfsm._errors import Error
from jfsm.models.config import Attention, Block, Config, Experts, Mixer
from jfsm.models.families.fields import Fields, activation, flag, multiple, nested, number, size, unsupported
from jfsm.models.families.rope import read_rope, rope_fields, stretched_context

FULL, SLIDING = "full_attention", "sliding_attention"

# For each part of the weights, the modules of a checkpoint that make it up, with spaces between them.
# {} is an expert's index, and ! marks a tensor's whole name, which has no ".weight". Its bias adds "_bias".
LLAMA_NAMES = {
    "embedding": "embed_tokens",
    "layers": "layers",
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
    "norm": "norm",
    "head": "lm_head",
}
EACH_EXPERT = {
    "router": "mlp.gate",
    "experts_up": "mlp.experts.{}.gate_proj mlp.experts.{}.up_proj",
    "experts_down": "mlp.experts.{}.down_proj",
}
MIXTRAL_EXPERTS = {
    "router": "block_sparse_moe.gate",
    "experts_up": "block_sparse_moe.experts.{}.w1 block_sparse_moe.experts.{}.w3",
    "experts_down": "block_sparse_moe.experts.{}.w2",
}
# As transformers 5 holds them, and may save them.
STACKED_EXPERTS = {
    "router": "mlp.gate",
    "experts_up": "mlp.experts.gate_up_proj!",
    "experts_down": "mlp.experts.down_proj!",
}
OUTPUT_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}


@dataclasses.dataclass(frozen=True)
class Family:
    architecture: str  # Its class in transformers.
    read: Callable[[Fields], Config]
    # What transformers takes for a field that is left out. A null is another matter: it turns a window or a
    # cap off, and gives each query head its own keys.
    defaults: Fields
    names: dict[str, str] = dataclasses.field(default_factory=lambda: LLAMA_NAMES)
    other_names: dict[str, str] = dataclasses.field(default_factory=dict)  # Those that some checkpoints use.
    # Those that differ in a layer with experts, where the MLP is called a shared expert.
    names_beside_experts: dict[str, str] = dataclasses.field(default_factory=dict)
    prefix: str = "model."  # Of every name but the head's.
    transposed: bool = False  # A layer's matrices are stored as [in, out].
    transposed_experts: bool = False  # Only the experts' are.
    own_fields: tuple[str, ...] = ()  # Those that it reads, and that other families refuse.
    without_default_lora: tuple[str, ...] = ()  # Parts that get an adapter only if they are asked for.
    adopted_code: str | None = (
        None  # Its checkpoints still name this file of theirs, which transformers now has.
    )


def sizes(vocab: int, context: int, width: int, mlp_width: int, layers: int, heads: int) -> dict[str, Any]:
    return {
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def layer_kinds(
    fields: Fields,
    usual: Callable[[int], str],
    known: Sequence[str] = (FULL, SLIDING),
    name: str = "layer_types",
) -> list[str]:
    """Without the field `name`, each layer is of its `usual` kind."""
    layers = size(fields, "num_hidden_layers")
    kinds = fields[name] if name in fields else list(map(usual, range(layers)))
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise Error(f"In config.json, {name} must list {layers} layers, not {kinds!r}.")
    for kind in kinds:
        if kind not in known:
            raise unsupported(name, kind, f"This family has {' and '.join(known)}.")
    return list(kinds)


def full_once_in(period: int, otherwise: str = SLIDING) -> Callable[[int], str]:
    return lambda layer: otherwise if (layer + 1) % period else FULL


def all_alike(fields: Fields, may_slide: bool) -> list[str]:
    """For a family whose layers have no kinds of their own."""
    kind = SLIDING if may_slide and fields.get("sliding_window") is not None else FULL
    return layer_kinds(fields, lambda _: kind, [kind])


def ropes_by_kind(fields: Fields, full_theta: object, sliding_theta: object) -> Fields:
    """transformers 5 saves RoPE for each kind of layer. In 4, rope_scaling is the full layers'."""
    ropes = nested(fields, "rope_parameters")
    if ropes.keys() - {FULL, SLIDING}:
        raise unsupported("rope_parameters", ropes, f"This family takes them under {FULL} and {SLIDING}.")
    full = {"rope_theta": full_theta} | nested(ropes, FULL) | nested(fields, "rope_scaling")
    sliding = {"rope_theta": sliding_theta} | nested(ropes, SLIDING)
    return {**fields, "rope_scaling": None, "rope_parameters": {FULL: full, SLIDING: sliding}}


def attention(fields: Fields, kind: str, partial_rope: bool = False) -> Attention:
    heads, kv_heads = multiple(fields, "num_attention_heads", of="num_key_value_heads")
    head_width = size(fields, "head_dim", size(fields, "hidden_size") // heads)
    rope = read_rope(rope_fields(fields, kind), head_width, partial_rope)
    window = size(fields, "sliding_window") if kind == SLIDING else None
    return Attention(head_width**-0.5, rope, window, heads=heads, kv_heads=kv_heads, head_width=head_width)


def experts(
    fields: Fields,
    width: str,
    chosen: str = "num_experts_per_tok",
    count: str = "num_experts",
    **options: Any,
) -> Experts:
    """The arguments are the names of fields. transformers also takes num_local_experts for any `count`."""
    total = size(fields, "num_local_experts" if "num_local_experts" in fields else count)
    if size(fields, chosen) > total:
        raise Error(f"In config.json, {chosen}={fields[chosen]} is more than the {total} experts.")
    return Experts(total, size(fields, chosen), size(fields, width), **options)


def llama_like(fields: Fields, layers: Sequence[str | Mixer | Block], **changes: Any) -> Config:
    """Each layer is given whole, or by its mixer, or by its kind of attention."""

    def block(layer: str | Mixer | Block) -> Block:
        layer = attention(fields, layer) if isinstance(layer, str) else layer
        return layer if isinstance(layer, Block) else Block(layer, size(fields, "intermediate_size"))

    config = Config(
        family=fields["model_type"],
        vocab_size=size(fields, "vocab_size"),
        context_length=max(
            size(fields, "max_position_embeddings"), stretched_context(rope_fields(fields, FULL))
        ),
        width=size(fields, "hidden_size"),
        layers=tuple(map(block, layers)),
        norm="rms",
        norm_epsilon=number(fields, "rms_norm_eps", 1e-6),
        activation=activation(fields, "hidden_act", "silu"),
        gated_mlp=True,
        qkv_bias=flag(fields, "attention_bias"),
        out_bias=flag(fields, "attention_bias"),
        mlp_bias=flag(fields, "mlp_bias"),
        tied_head=flag(fields, "tie_word_embeddings"),
    )
    return dataclasses.replace(config, **changes)
