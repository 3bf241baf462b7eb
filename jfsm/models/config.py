"""A decoder's shape and arithmetic."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    **dict.fromkeys(["gelu", "gelu_python"], functools.partial(jax.nn.gelu, approximate=False)),
    **dict.fromkeys(["gelu_accurate", "gelu_fast", "gelu_new", "gelu_pytorch_tanh"], jax.nn.gelu),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    **dict.fromkeys(["silu", "swish"], jax.nn.silu),
}


@dataclasses.dataclass(frozen=True)
class Rope:
    """Turns the first features of each head, two for each frequency."""

    frequencies: tuple[float, ...]  # Radians per position.
    gain: float = 1.0  # On the features that turn.
    long_frequencies: tuple[float, ...] | None = None  # For all of a row that outgrows `original_length`.
    query_growth: float = 0.0  # Queries grow with the log of how many `original_length`s lie before them.
    original_length: int = 0


@dataclasses.dataclass(frozen=True)
class Attention:
    scale: float
    rope: Rope | None = None
    window: int | None = None  # How many tokens a token sees, itself included. None: all before it.
    _: dataclasses.KW_ONLY
    heads: int
    kv_heads: int
    head_width: int
    values_are_keys: bool = False  # One product gives both.
    source: int | None = None  # The earlier layer whose keys and values it reads, having none of its own.


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A gated delta rule after a short convolution, in place of attention."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # For each token.
    width: int
    renormalized: bool = True  # The shares of those that are chosen sum to 1.
    gates_mlp: bool = False  # The MLP beside them has a learned share.
    own_norms: bool = False  # They are normed before and after, and scaled, apart from that MLP.


@dataclasses.dataclass(frozen=True)
class Block:
    """What may differ from one layer to the next."""

    mixer: Attention | Recurrence
    mlp_width: int | None
    experts: Experts | None = None


@dataclasses.dataclass(frozen=True)
class Config:
    """Everything in which one family or size of decoder differs from another."""

    family: str
    vocab_size: int
    context_length: int
    width: int
    layers: tuple[Block, ...]
    norm: Literal["layer", "rms"]
    norm_epsilon: float
    activation: str
    gated_mlp: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied_head: bool
    learned_positions: bool = False
    parallel: bool = False  # The MLP reads the layer's input, and not what attention has added to it.
    qkv_by_head: bool = False  # Checkpoints keep them as they are fused here.
    input_norms: bool = True  # Attention and the MLP are normed before,
    output_norms: bool = False  # and after.
    head_norms: Literal["each", "all"] | None = None  # Queries and keys are normed by head, or all together.
    value_norm: bool = False
    gated_attention: bool = False  # Each query comes with a gate for what it finds.
    norm_offset: float = 0.0  # Added to each norm's weight in float32: bfloat16 would round the sum.
    embedding_scale: float = 1.0
    exact_embedding: bool = False  # It is never quantized.
    layer_input_width: int = 0  # Each layer has an embedding of its own, this wide.
    layer_scalars: bool = False  # Each layer scales the whole stream.
    score_cap: float | None = None  # Soft bounds on attention scores and on logits.
    logit_cap: float | None = None

    @property
    def ropes(self) -> list[Rope]:
        mixers = (block.mixer for block in self.layers)
        return list(dict.fromkeys(m.rope for m in mixers if isinstance(m, Attention) and m.rope))

    @property
    def short_length(self) -> int | None:
        """The most tokens that a row holds before LongRoPE changes how all of them are read."""
        return next((rope.original_length for rope in self.ropes if rope.long_frequencies), None)
