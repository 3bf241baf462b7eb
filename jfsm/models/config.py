"""A decoder's shape and arithmetic."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, TypeAlias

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
    interleaved: bool = False  # Neighbouring features form the pairs, and not the two halves.


@dataclasses.dataclass(frozen=True)
class Indexer:
    """DeepSeek's sparse attention, in which a small scorer picks the 2,048 or so keys that a token sees.

    It picks them all until a row is longer than that. The decoder takes no longer row, so it never runs the
    scorer, and holds its weights only to save them.
    """

    heads: int
    head_width: int


@dataclasses.dataclass(frozen=True)
class Latent:
    """DeepSeek's latent attention: all heads make their keys and values from one short vector per token."""

    width: int
    rope_width: int  # The last features of each key hold its position, and are the same in all heads.
    value_width: int
    query_rank: int | None  # Queries pass through a vector this short too.
    indexer: Indexer | None = None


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
    sinks: bool = False  # Each head's softmax has one more score, which is learned and has no value.
    latent: Latent | None = None


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A gated delta rule after a short convolution, in place of attention."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int
    stored_by_head: bool = False  # Checkpoints keep its inputs' matrices by key head, as they are fused here.


@dataclasses.dataclass(frozen=True)
class StateSpace:
    """Mamba-2, in place of attention. Its groups are key heads here, B the keys, C queries and x values."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int
    convolution_bias: bool


@dataclasses.dataclass(frozen=True)
class ShortConvolution:
    """LFM2's convolution over the last few tokens, between two gates, in place of attention."""

    taps: int


Recurrent: TypeAlias = Recurrence | StateSpace | ShortConvolution  # Those with a memory of a fixed size.
Mixer: TypeAlias = Attention | Recurrent


@dataclasses.dataclass(frozen=True)
class Routing:
    """DeepSeek's ways to choose experts, beyond taking the best of one softmax."""

    # Each expert's score is a sigmoid. A learned bias is added for the choice, but not for the shares.
    sigmoid: bool = False
    groups: int = 1  # The experts form so many groups,
    chosen_groups: int = 1  # and a token chooses only within its best ones.
    scale: float = 1.0  # On the shares.
    epsilon: float = 1e-20  # Added to the sum by which the shares are renormalized.


@dataclasses.dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # For each token.
    width: int
    renormalized: bool = True  # The shares of those that are chosen sum to 1.
    gates_mlp: bool = False  # The MLP beside them has a learned share.
    own_norms: bool = False  # They are normed before and after, and scaled, apart from that MLP.
    routing: Routing | None = None
    biased: bool = False  # The router and each expert's two products have biases.
    clamp: tuple[float, float] | None = None  # gpt-oss's SwiGLU: its inputs' bound, and its sigmoid's slope.
    latent_width: int | None = None  # They read and write a projection of the stream, this wide.


@dataclasses.dataclass(frozen=True)
class Block:
    """What may differ from one layer to the next."""

    mixer: Mixer | None  # In Nemotron-H, a layer has either a mixer or an MLP.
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
    position_offset: int = 0  # The row of the learned positions that a text's first token takes.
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
    residual_scale: float = 1.0  # On all that a layer adds to the stream.
    logit_scale: float = 1.0
    draft_layers: int = 0  # A checkpoint may have so many more layers, which guess tokens and are not read.

    @property
    def has_indexer(self) -> bool:
        mixers = (block.mixer for block in self.layers)
        return any(isinstance(m, Attention) and m.latent and m.latent.indexer for m in mixers)

    @property
    def ropes(self) -> list[Rope]:
        mixers = (block.mixer for block in self.layers)
        return list(dict.fromkeys(m.rope for m in mixers if isinstance(m, Attention) and m.rope))

    @property
    def short_length(self) -> int | None:
        """The most tokens that a row holds before LongRoPE changes how all of them are read."""
        return next((rope.original_length for rope in self.ropes if rope.long_frequencies), None)
