"""A decoder's shape and arithmetic."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True)
class Attention:
    """What may differ from one layer to the next."""

    scale: float
    rope_frequencies: tuple[float, ...] | None = None  # Radians per position. None: positions are learned.
    window: int | None = None  # How many tokens a token sees, itself included. None: all before it.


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
    attention: tuple[Attention, ...]  # One per layer.
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    activation: str
    gated_mlp: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied_head: bool
    learned_positions: bool = False
    head_norms: bool = False  # Each head's queries and keys are normed.
    output_norms: bool = False  # Attention and the MLP are normed after as well as before.
    norm_offset: float = 0.0  # Added to each norm's weight in float32: bfloat16 would round the sum.
    embedding_scale: float = 1.0
    score_cap: float | None = None  # Soft bounds on attention scores and on logits.
    logit_cap: float | None = None

    @property
    def layers(self) -> int:
        return len(self.attention)
