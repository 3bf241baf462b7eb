"""GPT-2, GPT-NeoX and OPT, which have layer norms, biases and a plain MLP."""

from jfsm.models.config import Attention, Block, Config
from jfsm.models.families.family import LLAMA_NAMES, Family, all_alike, attention, llama_like, sizes
from jfsm.models.families.fields import Fields, activation, flag, multiple, number, refuse_other, size

# transformers takes each of these under either name.
_ALIASES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "n_positions": "max_position_embeddings",
}


def _gpt2(fields: Fields) -> Config:
    """reorder_and_upcast_attn asks for attention scores in float32, which they always are."""
    fields = {**fields, **{own: fields.get(common, fields[own]) for own, common in _ALIASES.items()}}
    (width, heads), layers = multiple(fields, "n_embd", of="n_head"), size(fields, "n_layer")
    all_alike({**fields, "num_hidden_layers": layers}, may_slide=False)
    scale = (width // heads) ** -0.5 if flag(fields, "scale_attn_weights", True) else 1.0

    def block(depth: int) -> Block:
        own = scale / depth if flag(fields, "scale_attn_by_inverse_layer_idx") else scale
        mixer = Attention(own, heads=heads, kv_heads=heads, head_width=width // heads)
        return Block(mixer, size(fields, "n_inner", 4 * width))

    return Config(
        family="gpt2",
        vocab_size=size(fields, "vocab_size", 50257),
        context_length=size(fields, "n_positions"),
        width=width,
        layers=tuple(map(block, range(1, layers + 1))),
        norm="layer",
        norm_epsilon=number(fields, "layer_norm_epsilon", 1e-5),
        activation=activation(fields, "activation_function", "gelu_new"),
        gated_mlp=False,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied_head=flag(fields, "tie_word_embeddings", True),
        learned_positions=True,
        # A few of its last features are huge, so 8 bits in its head would cost 50 times all the other error.
        exact_embedding=True,
    )


def _neox(fields: Fields) -> Config:
    fields = {
        **fields,
        "rope_theta": number(fields, "rotary_emb_base", 1e4),
        "partial_rotary_factor": number(fields, "rotary_pct", 0.25),
    }
    return llama_like(
        fields,
        [attention(fields, kind, partial_rope=True) for kind in all_alike(fields, may_slide=False)],
        norm="layer",
        norm_epsilon=number(fields, "layer_norm_eps", 1e-5),
        gated_mlp=False,
        mlp_bias=True,
        parallel=flag(fields, "use_parallel_residual", True),
        qkv_by_head=True,
    )


def _opt(fields: Fields) -> Config:
    """OPT-350M, which alone is normed after each layer and has a narrower embedding, is refused."""
    width, heads = multiple(fields, "hidden_size", of="num_attention_heads")
    refuse_other(fields, do_layer_norm_before=True, word_embed_proj_dim=width, enable_bias=True)
    refuse_other(fields, layer_norm_elementwise_affine=True, _remove_final_layer_norm=False)
    mixer = Attention((width // heads) ** -0.5, heads=heads, kv_heads=heads, head_width=width // heads)
    return llama_like(
        fields,
        [Block(mixer, size(fields, "ffn_dim")) for _ in all_alike(fields, may_slide=False)],
        norm="layer",
        norm_epsilon=1e-5,
        activation=activation(fields, "activation_function", "relu"),
        gated_mlp=False,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        learned_positions=True,
        position_offset=2,
    )


FAMILIES = {
    "gpt2": Family(
        "GPT2LMHeadModel",
        _gpt2,
        {"n_embd": 768, "n_head": 12, "n_layer": 12, "n_positions": 1024},
        {
            "embedding": "wte",
            "positions": "wpe",
            "layers": "h",
            "attention_norm": "ln_1",
            "qkv": "attn.c_attn",
            "out": "attn.c_proj",
            "mlp_norm": "ln_2",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
            "norm": "ln_f",
            "head": "lm_head",
        },
        prefix="transformer.",
        transposed=True,
    ),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        _neox,
        sizes(50432, 2048, 6144, 24576, 44, 64) | {"hidden_act": "gelu", "attention_bias": True},
        LLAMA_NAMES
        | {
            "embedding": "embed_in",
            "qkv": "attention.query_key_value",
            "out": "attention.dense",
            "up": "mlp.dense_h_to_4h",
            "down": "mlp.dense_4h_to_h",
            "norm": "final_layer_norm",
            "head": "embed_out",
        },
        other_names={"head": "lm_head"},
        prefix="gpt_neox.",
        own_fields=("partial_rotary_factor",),
    ),
    "opt": Family(
        "OPTForCausalLM",
        _opt,
        sizes(50272, 2048, 768, 3072, 12, 12) | {"ffn_dim": 3072, "tie_word_embeddings": True},
        LLAMA_NAMES
        | {
            "embedding": "decoder.embed_tokens",
            "positions": "decoder.embed_positions",
            "layers": "decoder.layers",
            "attention_norm": "self_attn_layer_norm",
            "out": "self_attn.out_proj",
            "mlp_norm": "final_layer_norm",
            "up": "fc1",
            "down": "fc2",
            "norm": "decoder.final_layer_norm",
        },
    ),
}
