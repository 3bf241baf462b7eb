"""Reads the `config.json` of each family of models."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

from jfsm._errors import Error, UnsupportedError
from jfsm.models.config import ACTIVATIONS, Attention, Config

# Fields that change the arithmetic in ways that the decoder lacks. Each must be null or hold this value.
_NEUTRAL: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "pruned_heads": {},
    "quantization_config": None,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
    "use_mrope": False,
}

# What transformers takes for a field that is left out. A null is another matter: it turns a window or a
# cap off, and gives each query head its own keys.
_LLAMA: dict[str, Any] = {
    "vocab_size": 32000,
    "max_position_embeddings": 2048,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_MISTRAL = _LLAMA | {
    "max_position_embeddings": 131072,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "sliding_window": 4096,
}
_QWEN2 = _LLAMA | {
    "vocab_size": 151936,
    "max_position_embeddings": 32768,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA: dict[str, Any] = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_GEMMA2 = _GEMMA | {
    "vocab_size": 256000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072}

_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_config(fields: Mapping[str, Any]) -> Config:
    """Reads the fields as `transformers` 4 or 5 saves them. Those left out take its defaults."""
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise UnsupportedError(
            f"The architecture {family!r} (model_type in config.json) is not supported. jfsm.load knows "
            f"{', '.join(_FAMILIES)}. For another model, use jfsm.bind or write a jfsm.Model."
        )
    _check_neutral(fields)
    read, defaults = _FAMILIES[family]
    return read(_without_nulls({**defaults, **fields}))


def _check_neutral(fields: Mapping[str, Any]) -> None:
    for name, neutral in _NEUTRAL.items():
        if fields.get(name) not in (None, neutral):
            advice = ['Load the original model, with quantize="int8".'] * (name == "quantization_config")
            raise _unsupported(name, fields[name], *advice)
    if "AutoModelForCausalLM" in (fields.get("auto_map") or ()):
        raise _unsupported("auto_map", fields["auto_map"], "The model brings its own code.")


def _gpt2(fields: Mapping[str, Any]) -> Config:
    _refuse_windows(fields)
    # transformers takes these four under either name. reorder_and_upcast_attn asks for attention scores
    # in float32, which they always are.
    width = _size(fields, "hidden_size", _size(fields, "n_embd", 768))
    heads = _size(fields, "num_attention_heads", _size(fields, "n_head", 12))
    layers = _size(fields, "num_hidden_layers", _size(fields, "n_layer", 12))
    context_length = _size(fields, "max_position_embeddings", _size(fields, "n_positions", 1024))
    if width % heads:
        raise Error(f"In config.json, n_embd={width} is not a multiple of n_head={heads}.")
    scale = (width // heads) ** -0.5 if _flag(fields, "scale_attn_weights", True) else 1.0
    by_depth = _flag(fields, "scale_attn_by_inverse_layer_idx", False)
    return Config(
        family="gpt2",
        vocab_size=_size(fields, "vocab_size", 50257),
        context_length=context_length,
        width=width,
        mlp_width=_size(fields, "n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
        attention=tuple(Attention(scale / (layer + 1) if by_depth else scale) for layer in range(layers)),
        norm="layer",
        norm_epsilon=_number(fields, "layer_norm_epsilon", 1e-5),
        activation=_activation(fields, "activation_function", "gelu_new"),
        gated_mlp=False,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        tied_head=_flag(fields, "tie_word_embeddings", True),
        learned_positions=True,
    )


def _llama(fields: Mapping[str, Any]) -> Config:
    _refuse_windows(fields)
    return _llama_like(fields, slides=lambda layer: False)


def _mistral(fields: Mapping[str, Any]) -> Config:
    return _llama_like(fields, slides=lambda layer: "sliding_window" in fields)


def _qwen(fields: Mapping[str, Any]) -> Config:
    if not _flag(fields, "use_sliding_window", False):
        fields = {**fields, "sliding_window": None}
    return _llama_like(
        fields,
        slides=lambda layer: (
            fields.get("sliding_window") is not None and layer >= _size(fields, "max_window_layers", least=0)
        ),
    )


def _qwen2(fields: Mapping[str, Any]) -> Config:
    return dataclasses.replace(_qwen(fields), qkv_bias=True, out_bias=False)


def _qwen3(fields: Mapping[str, Any]) -> Config:
    return dataclasses.replace(_qwen(fields), head_norms=True)


def _gemma(fields: Mapping[str, Any], period: int) -> Config:
    """The last layer of every `period` sees everything, and the others see a window."""
    activation = _activation(fields, "hidden_activation", "gelu_pytorch_tanh")
    config = _llama_like({**fields, "hidden_act": activation}, slides=lambda layer: (layer + 1) % period > 0)
    scale = _number(fields, "query_pre_attn_scalar") ** -0.5
    return dataclasses.replace(
        config,
        attention=tuple(dataclasses.replace(attention, scale=scale) for attention in config.attention),
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=config.width**0.5,
        score_cap=_number(fields, "attn_logit_softcapping") if "attn_logit_softcapping" in fields else None,
        logit_cap=_number(fields, "final_logit_softcapping") if "final_logit_softcapping" in fields else None,
    )


def _gemma2(fields: Mapping[str, Any]) -> Config:
    return _gemma(fields, period=2)


def _gemma3_text(fields: Mapping[str, Any]) -> Config:
    _refuse_ignored(fields, "attn_logit_softcapping")
    # transformers 5 saves RoPE by kind of layer. In 4, rope_theta and rope_scaling are the full layers'.
    ropes = _object(fields, "rope_parameters")
    if ropes.keys() - {_FULL, _SLIDING}:
        raise _unsupported("rope_parameters", ropes, f"Gemma 3 takes them under {_FULL} and {_SLIDING}.")
    full = {"rope_theta": fields.get("rope_theta", 1e6)} | _object(ropes, _FULL)
    sliding = {"rope_theta": fields.get("rope_local_base_freq", 1e4)} | _object(ropes, _SLIDING)
    by_kind = {_FULL: full | _object(fields, "rope_scaling"), _SLIDING: sliding}
    period = _size(fields, "sliding_window_pattern", 6)
    config = _gemma({**fields, "rope_scaling": None, "rope_parameters": by_kind}, period)
    return dataclasses.replace(config, head_norms=True)


def _gemma3(fields: Mapping[str, Any]) -> Config:
    """The text model of a multimodal checkpoint."""
    text = _GEMMA3 | _object(fields, "text_config")
    if text.get("model_type", "gemma3_text") != "gemma3_text":
        raise _unsupported("text_config.model_type", text["model_type"])
    _check_neutral(text)
    _refuse_ignored(text, "final_logit_softcapping")
    text["tie_word_embeddings"] = fields.get("tie_word_embeddings", text["tie_word_embeddings"])
    return _gemma3_text(_without_nulls(text) | {"model_type": "gemma3"})


_FAMILIES: dict[str, tuple[Callable[[Mapping[str, Any]], Config], dict[str, Any]]] = {
    "gpt2": (_gpt2, {}),
    "llama": (_llama, _LLAMA),
    "mistral": (_mistral, _MISTRAL),
    "ministral": (_mistral, _MISTRAL),  # What transformers calls a Mistral with layer_types.
    "qwen2": (_qwen2, _QWEN2),
    "qwen3": (_qwen3, _QWEN2 | {"head_dim": 128}),
    "gemma2": (_gemma2, _GEMMA2),
    "gemma3_text": (_gemma3_text, _GEMMA3),
    "gemma3": (_gemma3, {}),
}


def _llama_like(fields: Mapping[str, Any], slides: Callable[[int], bool]) -> Config:
    """What the families with RoPE share. Without layer_types, `slides` says which layers have a window."""
    width, heads = _size(fields, "hidden_size"), _size(fields, "num_attention_heads")
    kv_heads = _size(fields, "num_key_value_heads", heads)
    head_width = _size(fields, "head_dim", width // heads)
    if heads % kv_heads:
        raise Error(
            f"In config.json, num_attention_heads={heads} is not a multiple of "
            f"num_key_value_heads={kv_heads}."
        )
    if head_width % 2:
        raise Error(f"In config.json, head_dim={head_width} is odd, but RoPE turns pairs of features.")
    layers = _size(fields, "num_hidden_layers")
    kinds = fields.get("layer_types", [_SLIDING if slides(layer) else _FULL for layer in range(layers)])
    if not isinstance(kinds, list) or len(kinds) != layers:
        raise Error(f"In config.json, layer_types must list {layers} layers, not {kinds!r}.")
    return Config(
        family=fields["model_type"],
        vocab_size=_size(fields, "vocab_size"),
        context_length=_size(fields, "max_position_embeddings"),
        width=width,
        mlp_width=_size(fields, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        attention=tuple(_attention(fields, kind, head_width) for kind in kinds),
        norm="rms",
        norm_epsilon=_number(fields, "rms_norm_eps", 1e-6),
        activation=_activation(fields, "hidden_act", "silu"),
        gated_mlp=True,
        qkv_bias=_flag(fields, "attention_bias", False),
        out_bias=_flag(fields, "attention_bias", False),
        mlp_bias=_flag(fields, "mlp_bias", False),
        tied_head=_flag(fields, "tie_word_embeddings", False),
    )


def _attention(fields: Mapping[str, Any], kind: str, head_width: int) -> Attention:
    if kind not in (_FULL, _SLIDING):
        raise _unsupported("layer_types", kind, f"jfsm knows {_FULL} and {_SLIDING}.")
    # transformers 4 saves rope_theta beside rope_scaling, and 5 saves both in rope_parameters.
    rope = _object(fields, "rope_scaling") or _object(fields, "rope_parameters")
    if rope.keys() & {_FULL, _SLIDING}:
        rope = _object(rope, kind)
    window = _size(fields, "sliding_window") if kind == _SLIDING else None
    return Attention(head_width**-0.5, _rope_frequencies(fields, rope, head_width), window)


def _rope_frequencies(
    fields: Mapping[str, Any], rope: Mapping[str, Any], head_width: int
) -> tuple[float, ...]:
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise _unsupported("partial_rotary_factor", rope["partial_rotary_factor"])
    theta = _number(rope, "rope_theta", _number(fields, "rope_theta", 10000.0))
    frequencies = tuple(theta ** (-feature / head_width) for feature in range(0, head_width, 2))
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    if kind == "linear":
        return tuple(frequency / _number(rope, "factor") for frequency in frequencies)
    if kind == "llama3":
        name = "original_max_position_embeddings"
        rope = {**rope, name: fields.get(name, rope.get(name, fields["max_position_embeddings"]))}
        return tuple(_llama3_frequency(frequency, rope) for frequency in frequencies)
    raise _unsupported("rope_type", kind, "jfsm knows default, linear and llama3.")


def _llama3_frequency(frequency: float, rope: Mapping[str, Any]) -> float:
    """Slows the waves that turn few times in the original context, keeps fast ones, and blends between."""
    turns = _number(rope, "original_max_position_embeddings") * frequency / math.tau
    low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    kept = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / _number(rope, "factor"))


def _refuse_windows(fields: Mapping[str, Any]) -> None:
    if "sliding_window" in fields:
        raise _unsupported("sliding_window", fields["sliding_window"], "This family has no window.")
    if any(kind != _FULL for kind in fields.get("layer_types", ())):
        raise _unsupported("layer_types", fields["layer_types"], "This family has no window.")


def _refuse_ignored(fields: Mapping[str, Any], name: str) -> None:
    if fields.get(name) is not None:
        raise _unsupported(
            name, fields[name], "transformers ignores it here. To do the same, set it to null."
        )


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _object(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    value = fields.get(name) or {}
    if not isinstance(value, Mapping):
        raise Error(f"In config.json, {name} must be an object, not {value!r}.")
    return dict(value)


def _size(fields: Mapping[str, Any], name: str, default: int | None = None, least: int = 1) -> int:
    value = fields.get(name, default)
    if type(value) is not int or value < least:
        kind = "a positive integer" if least else "an integer from 0 up"
        raise Error(f"In config.json, {name} must be {kind}, not {value!r}.")
    return value


def _flag(fields: Mapping[str, Any], name: str, default: bool) -> bool:
    value = fields.get(name, default)
    if value not in (True, False):
        raise Error(f"In config.json, {name} must be true or false, not {value!r}.")
    return bool(value)


def _number(fields: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = fields.get(name, default)
    if not isinstance(value, int | float) or not value > 0:
        raise Error(f"In config.json, {name} must be a positive number, not {value!r}.")
    return float(value)


def _activation(fields: Mapping[str, Any], name: str, default: str) -> str:
    value = fields.get(name, default)
    if not isinstance(value, str) or value not in ACTIVATIONS:
        raise _unsupported(name, value, f"jfsm knows {', '.join(ACTIVATIONS)}.")
    return value


def _unsupported(name: str, value: object, hint: str = "") -> UnsupportedError:
    return UnsupportedError(f"{name}={value!r} in config.json is not supported. {hint}".rstrip())
