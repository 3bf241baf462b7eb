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
from jfsm.models.config import Attention, Config
from jfsm.models.generation_config import generation_options, read_settings
from jfsm.models.layers.cache import Cache, Extended, Prefix
from jfsm.models.modules import Group, plain
from jfsm.models.origin import Identity, Origin
from jfsm.models.weights import Weights
from jfsm.tokens import Vocabulary, encoder_digest, tokenizer_of


class Decoder(Group):
    """A language model as a pytree whose leaves are its weights. It follows the `Model` protocol."""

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
        return tokenizer_of(self.vocabulary)

    @property
    def context_length(self) -> int:
        return self._config.context_length

    @property
    def num_input_ids(self) -> int:
        return self._config.vocab_size

    @property
    def suppressed_ids(self) -> tuple[int, ...]:
        """The `suppress_tokens` of the checkpoint's generation config, in order."""
        origin = self._identity.origin
        return origin.suppressed_ids if origin else ()

    @property
    def generation_options(self) -> dict[str, Any]:
        """Options with which `generate` follows the checkpoint's generation config, as transformers does.

        It warns of any setting that they leave out.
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
        return all(isinstance(block.mixer, Attention) for block in self._config.layers)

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
