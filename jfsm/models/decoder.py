"""One decoder for every family. `Config` says where they differ."""

import copy
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jfsm._errors import Error, UnsupportedError
from jfsm._tracing import is_traced
from jfsm.models import passes
from jfsm.models.config import Config, Recurrent
from jfsm.models.generation_config import generation_options, read_settings
from jfsm.models.layers.cache import Cache, Extended, Prefix
from jfsm.models.modules import Group, plain
from jfsm.models.origin import Identity, Origin
from jfsm.models.weights import Weights
from jfsm.tokens import Vocabulary, encoder_digest, tokenizer_of


class Decoder(Group):
    """What `jfsm.load` returns: a Flax NNX module, and a pytree whose leaves are the model's weights.

    It follows the `Model` protocol, optional members included. Whatever the weights' dtype, norms, softmax
    and logits are float32. So are the routers of DeepSeek, GLM, MiniMax, Nemotron and LFM2.

    Cache:
        Each row has its own cursor and holds no padding, so the token at position p lies in slot p. Rows that
        share a prompt hold only their own tokens. They attend to the prompt's cache and to their own
        separately, and the two results are weighted by their shares of the softmax.

        A step reads little more of the cache than is filled. A GPU would have to wait for the host to choose
        how much, so it skips empty slots only with the attention kernel, and otherwise reads them all.

    Experts:
        A token runs only the experts that it chose, and none is dropped. With a few tokens, an accelerator
        reads those experts in place. With more, and always on a CPU or under a derivative, tokens are sorted
        by expert. A kernel then reads each expert in place, while plain XLA copies it for its products.

    Kernels:
        They need tokamax 0.0.16 to 0.0.18. Whatever is not listed here runs as plain XLA.

        - Attention on Hopper: prompts, steps, drafts and shared prompts, in bfloat16 or float16, with heads
          of width 64, 128 or 256. That leaves out Gemma 4's global layers and a cache of latents. A pass of
          under 32 tokens a row needs a cache whose length is a multiple of 128. jfsm chooses such lengths,
          unless a sliding window, the model's context or a kept context's `max_len` sets another.
        - Attention on TPU v5 and later: whole rows with no sliding window or sinks, as in `score` and
          `prefill`, in bfloat16, with heads of width 128 or 256. A row's length must be a multiple of 128,
          to which `score` pads rows of 1,024 tokens or more.
        - Experts: bfloat16, with widths that are multiples of 64 on Hopper and of 128 on a TPU.

        No kernel runs with `jax_enable_x64`, inside your own `shard_map`, or on a cache whose rows and heads
        a mesh cannot split evenly. So under `jit`, give a batch that the mesh's data axes divide. jfsm hides
        tokamax's warning that a shape has not been tuned.

    Configs:
        `config.json` is read as `transformers` 4 or 5 saves it, and a missing field takes the default
        of `transformers`. Llama has no window, so a `sliding_window` in its config changes nothing. Among the
        fields that are refused by name are:

        - Bidirectional or chunked attention, cross-attention, and a `per_layer_config` for anything but
          Gemma 4's heads.
        - `dynamic` RoPE, and partial or interleaved RoPE in a family that has none.
        - OLMo 3 with one `rope_parameters` for all layers, as `transformers` 5.0 saves it and later releases
          ignore it. Put them under `full_attention`, and `rope_theta` alone under `sliding_attention`.
        - A field that `transformers` would ignore, such as a soft cap on attention in Gemma 3 and 4.
    """

    def __init__(
        self, config: Config, weights: Weights, vocabulary: Vocabulary, origin: Origin | None = None
    ) -> None:
        super().__init__(weights)
        self._identity = nnx.data(Identity(origin, vocabulary))
        self._config = config
        self.vocabulary = vocabulary
        # Equal vocabularies may encode prompts differently, and jit must not swap one for the other.
        self._encoder_digest = encoder_digest(vocabulary)

    @property
    def tokenizer(self) -> Any:
        """A `transformers` tokenizer that gives the ids of the checkpoint's own `tokenizer.json`.

        `AutoTokenizer` may give others, since it picks a class that splits text in its own way. Only a
        checkpoint without that file goes through `AutoTokenizer`. The tokenizer's files must be UTF-8 with no
        byte order mark.
        """
        return tokenizer_of(self.vocabulary)

    @property
    def context_length(self) -> int:
        return self._config.context_length

    @property
    def num_input_ids(self) -> int:
        return self._config.vocab_size

    @property
    def suppressed_ids(self) -> tuple[int, ...]:
        """The `suppress_tokens` of the checkpoint's generation config, which every call masks.

        A row whose constraint needs one of them ends in `ERROR`.
        """
        origin = self._identity.origin
        return origin.suppressed_ids if origin else ()

    @property
    def generation_options(self) -> dict[str, Any]:
        """Options with which `generate` follows the checkpoint's generation config, as transformers does.

        The settings come from `generation_config.json`, or without that file from `config.json`.

        - `do_sample`, if false or absent, becomes `temperature=0`, which is greedy.
        - With `do_sample`, `temperature`, `top_k`, `top_p` and `min_p` keep their names. As in
          `transformers`, `top_k` is 50 unless it is set, and 0 turns it off.
        - `repetition_penalty`, `min_new_tokens`, and single tokens in `sequence_bias` and `bad_words_ids`
          become `processors`.
        - `max_new_tokens` becomes `max_tokens`, and `num_return_sequences` becomes `num_samples`.
        - `stop_strings` becomes `stop_at`, with `include_stop`.

        Reading it warns of any other setting that shapes the output, such as `num_beams`.
        """
        origin = self._identity.origin
        settings = read_settings(origin.config, origin.generation_config) if origin else {}
        return generation_options(copy.deepcopy(settings), self.context_length, self.vocabulary.eos_ids)

    def forward(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> Float[Array, "batch time vocab"]:
        """The logits after each token. `mask` is false on padding, which may be on either side."""
        return self.hidden_to_logits(self.forward_hidden(tokens, mask))

    def forward_hidden(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"]
    ) -> Float[Array, "batch time width"]:
        return passes.features(self._config, plain(self), *_checked(tokens, mask))

    def hidden_to_logits(
        self, features: Float[Array, "batch time width"]
    ) -> Float[Array, "batch time vocab"]:
        return passes.logits(self._config, plain(self), features)

    def prefill(
        self, tokens: Int[Array, "batch time"], mask: Bool[Array, "batch time"], max_len: int
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        """The logits after left-padded prompts, and a cache of `max_len` slots, the prompts' included."""
        tokens, mask = _checked(tokens, mask)
        if max_len < tokens.shape[1]:
            raise Error(f"max_len={max_len} must include the prompt's width, {tokens.shape[1]}.")
        return passes.prefill(self._config, plain(self), tokens, mask, max_len)

    def step(
        self, token: Int[Array, "batch"], cache: Cache, prefixes: Sequence[Prefix] = ()
    ) -> tuple[Float[Array, "batch vocab"], Cache]:
        """The logits after one more token in each row. They are NaN in a row whose cache was full."""
        token = jnp.asarray(token)
        if token.shape != cache.position.shape:
            raise Error(f"step takes one token per row, of shape {cache.position.shape}, not {token.shape}.")
        return passes.step(self._config, plain(self), token, cache, tuple(prefixes))

    def take(self, cache: Cache, rows: Int[Array, "rows"]) -> Cache:
        """The cache of these rows."""
        return passes.take(cache, rows)

    def reorder(self, cache: Cache, rows: Int[Array, "batch"], count: Int[Array, ""], most: int) -> Cache:
        """`take`, for rows that differ from those they replace only in the last `count` <= `most` tokens."""
        return passes.reorder(cache, rows, count, most)

    def new_cache(self, batch_size: int, max_len: int) -> Cache:
        """One that has read nothing."""
        return passes.new_cache(self._config, plain(self), batch_size, max_len)

    def extend(
        self,
        tokens: Int[Array, "batch time"],
        cache: Cache,
        prefixes: Sequence[Prefix] = (),
        depths: Int[Array, "batch time"] | None = None,
    ) -> tuple[Float[Array, "batch time width"], Extended]:
        """The features after each of several more tokens in each row. They are NaN past the cache's end.

        With `depths`, a token follows only that many of the first tokens. One that passes over some is a
        leaf. It does not attend to itself, so its features serve only to guess, and it must not be committed.
        """
        tokens = jnp.asarray(tokens)
        if tokens.shape[:-1] != cache.position.shape:
            raise Error(f"extend takes tokens of shape [{len(cache.position)}, time], not {tokens.shape}.")
        return passes.extend(self._config, plain(self), tokens, cache, tuple(prefixes), depths)

    def commit(self, extended: Extended, counts: Int[Array, "batch"]) -> Cache:
        """The cache with the first `counts` of the tokens that `extend` gave each row."""
        return passes.commit(self._config, plain(self), extended, counts)

    def put(self, cache: Cache, rows: Int[Array, "rows"], source: Cache) -> Cache:
        """The cache with these rows replaced by those of `source`, whose `max_len` may be another."""
        return passes.put(cache, rows, source)

    def fork(self, cache: Cache, rows: Int[Array, "rows"], max_len: int) -> Cache:
        """A cache for `max_len` tokens after these rows of `cache`, which its passes take as a prefix."""
        return passes.fork(self._config, plain(self), cache, rows, max_len)

    @property
    def takes_depths(self) -> bool:
        """A recurrent layer reads its tokens in turn, so none can pass over another."""
        return not any(isinstance(block.mixer, Recurrent) for block in self._config.layers)

    @property
    def max_forked_length(self) -> int:
        """LongRoPE reads all of a row again when it outgrows its short length, so no prefix outlasts it."""
        return self._config.short_length or self.context_length

    def __repr__(self) -> str:
        config, leaves = self._config, jax.tree.leaves(self)
        size = sum(getattr(leaf, "size", 0) for leaf in leaves)
        dtypes = "/".join(sorted({str(leaf.dtype) for leaf in leaves if hasattr(leaf, "dtype")}))
        return (
            f"Decoder({config.family}, {len(config.layers)} layers, {size:,} {dtypes} weights, "
            f"{config.vocab_size:,} tokens, context {config.context_length:,})"
        )

    __str__ = __repr__


def loaded(params: Any, function: str, may_be_traced: bool = False) -> tuple[Config, Weights, Origin]:
    """The pieces of a model that came from a checkpoint. Its weights are in containers of their own."""
    if not isinstance(params, Decoder) or params._identity.origin is None:
        raise UnsupportedError(
            f"jfsm.{function} takes a model from jfsm.load, not a {type(params).__name__}. "
            "Any other is a pytree, which Flax and Orbax can adapt and save."
        )
    if is_traced(params) and not may_be_traced:
        raise Error(f"jfsm.{function} runs on the host, so call it outside jit.")
    return params._config, plain(params), params._identity.origin


def _checked(tokens: Any, mask: Any) -> tuple[Int[Array, "batch time"], Bool[Array, "batch time"]]:
    tokens, mask = jnp.asarray(tokens), jnp.asarray(mask, bool)
    if tokens.ndim != 2 or tokens.shape != mask.shape or not tokens.size:
        raise Error(
            f"tokens and mask must share one shape [batch, time] that is not empty, "
            f"but have {tokens.shape} and {mask.shape}."
        )
    return tokens, mask
