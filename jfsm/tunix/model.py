"""Adapts tunix's language models to the `Model` protocol. They run unchanged, on their own arrays."""

import dataclasses
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree
from tunix.models.gemma.model import Gemma
from tunix.models.llama3.model import Llama3
from tunix.models.qwen2.model import Qwen2
from tunix.models.qwen3.model import Qwen3

from jfsm._errors import UnsupportedError
from jfsm.decode import Model
from jfsm.tokens import Vocabulary, VocabularyLike
from jfsm.tunix.cpu_products import on_stored, stored
from jfsm.tunix.vocabulary import read_vocabulary

# These models locate a token by `positions` and the mask alone. The others have sliding windows or recurrent
# layers, which depend on the token's slot in the cache.
_FOLLOW_THE_MASK = (Llama3, Qwen2, Qwen3)


class _Slots(NamedTuple):
    """The cache of a `TunixModel`. All its rows write at the same slot, as tunix's layers require."""

    layers: PyTree
    visible: Bool[Array, "batch lanes slots"]  # the slots that each sample's next token attends to
    position: Int[Array, "batch"]  # the position of the next token
    cursor: Int[Array, ""]  # the slot of the next token


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class TunixModel:
    """One of tunix's language models as a `Model`.

    If `lanes` is above 1, that many samples of a prompt are interleaved in one row of the cache, so that a
    step reads the prompt's keys once for all of them. Such a model works only in a call of `generate` whose
    `num_samples` is a multiple of `lanes`.
    """

    weights: nnx.State
    graph: nnx.GraphDef = dataclasses.field(metadata={"static": True})
    vocabulary: Vocabulary = dataclasses.field(metadata={"static": True})
    num_input_ids: int = dataclasses.field(metadata={"static": True})
    lanes: int = dataclasses.field(default=1, metadata={"static": True})

    def prefill(
        self, tokens: Int[Array, "batch width"], mask: Bool[Array, "batch width"], max_len: int
    ) -> tuple[Float[Array, "batch logits"], _Slots]:
        module, (rows, width) = self._module(), tokens.shape
        slots, positions = width + self.lanes * (max_len - width), _positions(module, mask)
        # With a cache, tunix stores all the attention scores, so the prompt is read in chunks.
        read, chunk = (width, _chunk(width)) if isinstance(module, _FOLLOW_THE_MASK) else (slots, width)

        def read_chunk(layers: PyTree, first: Int[Array, ""]) -> tuple[PyTree, Array]:
            ids, places = (lax.dynamic_slice_in_dim(x, first, chunk, axis=1) for x in (tokens, positions))
            visible = _causal(mask, first + jnp.arange(chunk), read)
            hidden, layers = on_stored(
                lambda own: self._module()(ids, places, own, visible, skip_lm_head=True), layers
            )
            return layers, hidden[:, -1:]

        empty = stored(_empty_layers(module, rows, read))
        layers, hidden = lax.scan(read_chunk, empty, jnp.arange(0, width, chunk))
        if read < slots:
            longer = stored(_empty_layers(module, rows, slots))
            layers = jax.tree.map(
                lambda new, old: lax.dynamic_update_slice(new, old, [0] * old.ndim), longer, layers
            )
        visible = jnp.pad(mask, ((0, 0), (0, slots - width)))[:, None].repeat(self.lanes, axis=1)
        cache = _Slots(layers, visible, positions[:, -1] + 1, jnp.int32(width))
        return self.hidden_to_logits(hidden[-1])[:, 0], cache

    def step(self, token: Int[Array, "batch"], cache: _Slots) -> tuple[Float[Array, "batch logits"], _Slots]:
        own = cache.cursor + jnp.arange(self.lanes)[:, None] == jnp.arange(cache.visible.shape[2])[None]
        positions, visible = cache.position[:, None].repeat(self.lanes, axis=1), cache.visible | own[None]

        def read(layers: PyTree) -> tuple[Array, PyTree]:
            tokens = token.reshape(-1, self.lanes)
            hidden, layers = self._module()(tokens, positions, layers, visible, skip_lm_head=True)
            return self.hidden_to_logits(hidden).reshape(len(token), -1), layers

        logits, layers = on_stored(read, cache.layers)
        return logits, _Slots(layers, visible, cache.position + 1, cache.cursor + self.lanes)

    def take(self, cache: _Slots, rows: Int[Array, "rows"]) -> _Slots:
        return jax.tree.map(lambda leaf: leaf[rows[:: self.lanes]] if leaf.ndim else leaf, cache)

    def forward(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> Float[Array, "batch time logits"]:
        return self.hidden_to_logits(self.forward_hidden(tokens, mask))

    def forward_hidden(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> Float[Array, "batch time width"]:
        module, visible = self._module(), _causal(mask, jnp.arange(mask.shape[1]), mask.shape[1])
        # tunix's attention kernels and recurrent layers tell padding by its segment.
        has_segments = "segment_ids" in inspect.signature(module.__call__).parameters
        segments = {"segment_ids": mask.astype(jnp.int32)} if has_segments else {}
        return module(tokens, _positions(module, mask), None, visible, skip_lm_head=True, **segments)[0]

    def hidden_to_logits(self, hidden: Float[Array, "batch time width"]) -> Float[Array, "batch time logits"]:
        return self._module().compute_final_logits(hidden)

    def _module(self) -> Any:
        return nnx.merge(self.graph, self.weights)


def as_model(module: nnx.Module, vocabulary: VocabularyLike) -> Model:
    """Wraps one of tunix's language models as `params`, for `generate`, `score` and the other functions.

    The result shares the arrays that the module holds now, and does not follow later updates to the module.

    Args:
        module: A model such as tunix's `Qwen3`, with or without qwix's adapters.
        vocabulary: A `Vocabulary`, or a tokenizer from Hugging Face, SentencePiece or tunix.
    """
    if missing := [name for name in ("config", "compute_final_logits") if not hasattr(module, name)]:
        raise UnsupportedError(
            f"A {type(module).__name__} without {' and '.join(missing)} is not one of tunix's language "
            "models. Make it follow the `jfsm.Model` protocol."
        )
    config = module.config  # type: ignore[attr-defined]
    size = config.vocab_size if hasattr(config, "vocab_size") else config.num_embed
    graph, weights = nnx.split(module)
    # The state holds the module's own variables, which training changes in place.
    return TunixModel(jax.tree.map(lambda leaf: leaf, weights), graph, read_vocabulary(vocabulary), size)


def as_policy(module: Any, vocabulary: Vocabulary) -> Any:
    """Converts an actor or a reference to `params`, whether it is a tunix model or a jfsm one."""
    if not isinstance(module, Model):
        return as_model(module, vocabulary)
    if missing := [name for name in ("forward_hidden", "hidden_to_logits") if not hasattr(module, name)]:
        raise UnsupportedError(f"A model that tunix is to train needs {' and '.join(missing)}.")
    if module.vocabulary == vocabulary:
        return module
    own: Any = nnx.clone(module)
    own.vocabulary = vocabulary
    return own


def for_groups(model: Model, samples: int, width: int, max_tokens: int) -> Model:
    """Chooses how many of a prompt's `samples` share one row of the cache.

    Attention also runs over the masked slots of the other samples in the row, so those slots must not
    outnumber the prompt's.
    """
    if not (isinstance(model, TunixModel) and isinstance(model._module(), _FOLLOW_THE_MASK)):
        return model
    lanes = max(n for n in range(1, samples + 1) if samples % n == 0 and (n - 1) * max_tokens <= width)
    return dataclasses.replace(model, lanes=lanes)


def _positions(module: Any, mask: Bool[Array, "batch time"]) -> Int[Array, "batch time"]:
    # Gemma 2's window compares positions with slots, so its positions must count the padding. That shifts
    # all of a row's positions equally, which does not affect RoPE.
    mask = mask | isinstance(module, Gemma)
    return (mask.cumsum(axis=1, dtype=jnp.int32) - 1).clip(0)


def _causal(
    mask: Bool[Array, "batch width"], places: Int[Array, "time"], slots: int
) -> Bool[Array, "batch time slots"]:
    real = jnp.pad(mask, ((0, 0), (0, slots - mask.shape[1])))
    return real[:, None] & (jnp.arange(slots)[None, None] <= places[None, :, None])


def _chunk(width: int) -> int:
    """Chooses a chunk size that divides the width. `generate` rounds the width unless prompts are traced."""
    most = 64 if jax.default_backend() == "cpu" else 512
    return next((size for size in range(most, most // 4, -1) if width % size == 0), width)


def _empty_layers(module: Any, rows: int, slots: int) -> PyTree:
    config = module.config
    dtype = config.dtype if hasattr(config, "dtype") else jax.tree.leaves(nnx.state(module))[0].dtype
    if hasattr(module, "init_cache"):
        return module.init_cache(rows, slots, dtype)
    empty = jnp.zeros((rows, slots, config.num_kv_heads, config.head_dim), dtype)
    layer = {"k": empty, "v": empty, "end_index": jnp.zeros(rows, jnp.int32)}
    return {f"layer_{index}": layer for index in range(config.num_layers)}
