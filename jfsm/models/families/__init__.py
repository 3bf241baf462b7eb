"""Reads the `config.json` of each family of models."""

from typing import Any

from jfsm._errors import UnsupportedError
from jfsm.models.config import Config
from jfsm.models.families import (
    deepseek,
    gemma,
    glm,
    gpt,
    gpt_oss,
    granite,
    lfm,
    llama,
    minimax,
    mistral,
    nemotron,
    qwen,
)
from jfsm.models.families.family import Family
from jfsm.models.families.fields import Fields, nested, refuse_ignored, unsupported, without_nulls

FAMILIES: dict[str, Family] = {
    name: family
    for module in (deepseek, gemma, glm, gpt, gpt_oss, granite, lfm, llama, minimax, mistral, nemotron, qwen)
    for name, family in module.FAMILIES.items()
}
_ALIASES = {"kimi_k2": "deepseek_v3"}  # The same architecture under another model_type.

# The text models that each multimodal one may hold, the usual one first.
_MULTIMODAL = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "mistral3": ("mistral", "ministral3"),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
}

# Fields that change the arithmetic in ways that most families lack. Each must be null or hold this value.
_NEUTRAL: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}


def read_config(fields: Fields) -> Config:
    """Reads the fields as `transformers` 4 or 5 saves them. Those left out take its defaults."""
    fields = text_fields(fields)
    family = FAMILIES[fields["model_type"]]
    _check_neutral(fields, family)
    return family.read(without_nulls({**family.defaults, **fields}))


def text_fields(fields: Fields) -> dict[str, Any]:
    """Of a multimodal checkpoint, those of its text model, as that model alone would have them."""
    name = fields.get("model_type")
    known = sorted([*FAMILIES, *_ALIASES, *_MULTIMODAL])
    if not isinstance(name, str) or name not in known:
        raise UnsupportedError(
            f"The architecture {name!r} (model_type in config.json) is not supported. For such a model, use "
            f"jfsm.bind or write a jfsm.Model. jfsm.load knows {', '.join(known)}."
        )
    if name not in _MULTIMODAL:
        return {**fields, "model_type": _ALIASES.get(name, name)}
    _check_neutral(fields)
    text = {"model_type": _MULTIMODAL[name][0]} | nested(fields, "text_config")
    if text["model_type"] not in _MULTIMODAL[name]:
        raise unsupported("text_config.model_type", text["model_type"])
    if name == "gemma3":
        refuse_ignored(text, "final_logit_softcapping")
    return text | without_nulls({key: fields.get(key) for key in ("tie_word_embeddings", "eos_token_id")})


def module_prefix(fields: Fields) -> str:
    """Where the text model lies in the one that `transformers` makes of this checkpoint."""
    name: str = fields["model_type"]
    if name in _MULTIMODAL:  # Of Qwen, transformers too takes only the text model.
        return "model." if name.startswith("qwen") else "model.language_model."
    # It renames Nemotron's tensors as it loads them.
    return FAMILIES[_ALIASES.get(name, name)].prefix.replace("backbone.", "model.")


def _check_neutral(fields: Fields, family: Family | None = None) -> None:
    own = family.own_fields if family else ()
    for name, neutral in _NEUTRAL.items():
        if name not in own and fields.get(name) not in (None, neutral):
            raise unsupported(name, fields[name])
    code = nested(fields, "auto_map").get("AutoModelForCausalLM")
    if code and not (family and str(code).endswith(f"{family.adopted_code}.{family.architecture}")):
        raise unsupported("auto_map", fields["auto_map"], "The model brings its own code.")
