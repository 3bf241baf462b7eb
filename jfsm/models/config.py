"""A decoder's shape and arithmetic, read from a Hugging Face `config.json`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax

from jfsm._errors import Error, UnsupportedError

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}

# Fields that change the arithmetic in ways that the decoder lacks. Each must be null or hold this value.
_NEUTRAL: dict[str, Any] = {
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    "quantization_config": None,
    "rope_interleaved": False,
    "sliding_window": None,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything in which one family or size of decoder differs from another."""

    family: str
    vocab_size: int
    context_length: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_width: int
    attention_scales: tuple[float, ...]  # One per layer.
    rope_frequencies: tuple[float, ...] | None  # Radians per position. None: positions are learned.
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    activation: str
    gated_mlp: bool
    attention_bias: bool
    mlp_bias: bool
    tied_head: bool

    @property
    def layers(self) -> int:
        return len(self.attention_scales)


def read_config(fields: Mapping[str, Any]) -> Config:
    """Reads the fields as `transformers` 4 or 5 saves them. Those left out take its defaults."""
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise UnsupportedError(
            f"The architecture {family!r} (model_type in config.json) is not supported. jfsm.load knows "
            f"{' and '.join(_FAMILIES)}. For another model, use jfsm.bind or write a jfsm.Model."
        )
    for name, neutral in _NEUTRAL.items():
        if fields.get(name) not in (None, neutral):
            raise _unsupported(name, fields[name])
    if set(fields.get("layer_types") or ()) - {"full_attention"}:
        raise _unsupported("layer_types", fields["layer_types"])
    if "AutoModelForCausalLM" in (fields.get("auto_map") or ()):
        raise _unsupported("auto_map", fields["auto_map"], "The model brings its own code.")
    return _FAMILIES[family]({name: value for name, value in fields.items() if value is not None})


def _gpt2(fields: Mapping[str, Any]) -> Config:
    # transformers takes these four under either name. reorder_and_upcast_attn asks for attention scores
    # in float32, which they always are.
    width = _size(fields, "hidden_size", _size(fields, "n_embd", 768))
    heads = _size(fields, "num_attention_heads", _size(fields, "n_head", 12))
    layers = _size(fields, "num_hidden_layers", _size(fields, "n_layer", 12))
    context_length = _size(fields, "max_position_embeddings", _size(fields, "n_positions", 1024))
    if width % heads:
        raise Error(f"In config.json, n_embd={width} is not a multiple of n_head={heads}.")
    scale = (width // heads) ** -0.5 if fields.get("scale_attn_weights", True) else 1.0
    by_depth = fields.get("scale_attn_by_inverse_layer_idx", False)
    return Config(
        family="gpt2",
        vocab_size=_size(fields, "vocab_size", 50257),
        context_length=context_length,
        width=width,
        mlp_width=_size(fields, "n_inner", 4 * width),
        heads=heads,
        kv_heads=heads,
        head_width=width // heads,
        attention_scales=tuple(scale / (layer + 1) if by_depth else scale for layer in range(layers)),
        rope_frequencies=None,
        norm="layer",
        norm_epsilon=_number(fields, "layer_norm_epsilon", 1e-5),
        activation=_activation(fields, "activation_function", "gelu_new"),
        gated_mlp=False,
        attention_bias=True,
        mlp_bias=True,
        tied_head=bool(fields.get("tie_word_embeddings", True)),
    )


def _llama(fields: Mapping[str, Any]) -> Config:
    width = _size(fields, "hidden_size", 4096)
    heads = _size(fields, "num_attention_heads", 32)
    kv_heads = _size(fields, "num_key_value_heads", heads)
    head_width = _size(fields, "head_dim", width // heads)
    if heads % kv_heads:
        raise Error(
            f"In config.json, num_attention_heads={heads} is not a multiple of "
            f"num_key_value_heads={kv_heads}."
        )
    if head_width % 2:
        raise Error(f"In config.json, head_dim={head_width} is odd, but RoPE turns pairs of features.")
    return Config(
        family="llama",
        vocab_size=_size(fields, "vocab_size", 32000),
        context_length=_size(fields, "max_position_embeddings", 2048),
        width=width,
        mlp_width=_size(fields, "intermediate_size", 11008),
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        attention_scales=(head_width**-0.5,) * _size(fields, "num_hidden_layers", 32),
        rope_frequencies=_rope_frequencies(fields, head_width),
        norm="rms",
        norm_epsilon=_number(fields, "rms_norm_eps", 1e-6),
        activation=_activation(fields, "hidden_act", "silu"),
        gated_mlp=True,
        attention_bias=bool(fields.get("attention_bias", False)),
        mlp_bias=bool(fields.get("mlp_bias", False)),
        tied_head=bool(fields.get("tie_word_embeddings", False)),
    )


_FAMILIES = {"gpt2": _gpt2, "llama": _llama}


def _rope_frequencies(fields: Mapping[str, Any], head_width: int) -> tuple[float, ...]:
    # transformers 4 saves rope_theta beside rope_scaling, and 5 saves both in rope_parameters.
    rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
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
        return tuple(_llama3_frequency(frequency, {**fields, **rope}) for frequency in frequencies)
    raise _unsupported("rope_type", kind, "jfsm knows default, linear and llama3.")


def _llama3_frequency(frequency: float, rope: Mapping[str, Any]) -> float:
    """Slows the waves that turn few times in the original context, keeps fast ones, and blends between."""
    turns = _number(rope, "original_max_position_embeddings") * frequency / math.tau
    low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    kept = 0 if turns <= low else 1 if turns >= high else (turns - low) / (high - low)
    return frequency * (kept + (1 - kept) / _number(rope, "factor"))


def _size(fields: Mapping[str, Any], name: str, default: int) -> int:
    value = fields.get(name, default)
    if type(value) is not int or value < 1:
        raise Error(f"In config.json, {name} must be a positive integer, not {value!r}.")
    return value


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
