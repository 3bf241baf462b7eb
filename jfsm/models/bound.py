"""`bind`: any causal function as a model, without a cache."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jfsm._errors import Error
from jfsm._values import read_count
from jfsm.models.settings import KeyPath, find_settings, hide_settings, show_settings
from jfsm.tokens import Vocabulary, VocabularyLike, encoder_digest, to_vocabulary

ApplyFn = Callable[[PyTree, Int[Array, "batch width"]], Float[Array, "batch width logits"]]


class _History(NamedTuple):
    tokens: Int[Array, "batch max_len"]  # padded on the right
    lengths: Int[Array, "batch"]


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class Bound:
    """A `Model` that runs `apply_fn` on the whole of each row at every step."""

    weights: PyTree = dataclasses.field(repr=False)
    vocabulary: Vocabulary
    _apply_fn: ApplyFn
    # Two tokenizers with the same tokens can split text differently, so `jit` must tell them apart.
    _encoder_digest: str = dataclasses.field(repr=False)
    _settings: frozenset[KeyPath] = frozenset()  # the leaves of `weights` that are static
    context_length: int | None = None

    # The function may not accept more than the prompt's width plus max_tokens, so no shape is padded.
    needs_exact_shapes: ClassVar[bool] = True

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], tuple[Any, ...]]:
        weights = hide_settings(self.weights, self._settings) if self._settings else self.weights
        static = self.vocabulary, self._apply_fn, self._encoder_digest, self._settings, self.context_length
        return [(jax.tree_util.GetAttrKey("weights"), weights)], static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[PyTree]) -> "Bound":
        [weights], settings = children, static[3]
        return cls(show_settings(weights) if settings else weights, *static)

    def prefill(
        self, tokens: Int[Array, "batch width"], mask: Bool[Array, "batch width"], max_len: int
    ) -> tuple[Float[Array, "batch logits"], _History]:
        tokens = jnp.pad(_pad_on_right(tokens, mask), ((0, 0), (0, max_len - tokens.shape[1])))
        return self._predict(_History(tokens, mask.sum(axis=1, dtype=jnp.int32)))

    def step(
        self, token: Int[Array, "batch"], cache: _History
    ) -> tuple[Float[Array, "batch logits"], _History]:
        tokens = cache.tokens.at[jnp.arange(len(token)), cache.lengths].set(token)
        return self._predict(_History(tokens, cache.lengths + 1))

    def new_cache(self, batch_size: int, max_len: int) -> _History:
        return _History(jnp.zeros((batch_size, max_len), jnp.int32), jnp.zeros(batch_size, jnp.int32))

    def extend(
        self, tokens: Int[Array, "batch time"], cache: _History
    ) -> tuple[Float[Array, "batch time logits"], _History]:
        offsets = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
        places = jnp.arange(len(tokens))[:, None], cache.lengths[:, None] + offsets
        written = cache.tokens.at[places].set(tokens, mode="drop")
        return self._apply(written)[places], _History(written, cache.lengths)

    def commit(self, extended: _History, counts: Int[Array, "batch"]) -> _History:
        lengths = extended.lengths + counts
        kept = jnp.arange(extended.tokens.shape[1])[None] < lengths[:, None]
        return _History(jnp.where(kept, extended.tokens, 0), lengths)

    def put(self, cache: _History, rows: Int[Array, "rows"], source: _History) -> _History:
        max_len = cache.tokens.shape[1]
        tokens = jnp.pad(source.tokens, ((0, 0), (0, max_len)))[:, :max_len]
        return _History(cache.tokens.at[rows].set(tokens), cache.lengths.at[rows].set(source.lengths))

    def forward(
        self, tokens: Int[Array, "batch width"], mask: Bool[Array, "batch width"]
    ) -> Float[Array, "batch width logits"]:
        places = jnp.maximum(jnp.cumsum(mask, axis=1, dtype=jnp.int32) - 1, 0)
        return self._apply(_pad_on_right(tokens, mask))[jnp.arange(len(tokens))[:, None], places]

    def __repr__(self) -> str:
        # The function goes by its name alone, since a partial or a method would print what it holds.
        name = getattr(self._apply_fn, "__name__", type(self._apply_fn).__name__)
        size = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(self.weights))
        return f"Bound({name}, {size:,} weights, {len(self.vocabulary):,} tokens)"

    def _predict(self, history: _History) -> tuple[Float[Array, "batch logits"], _History]:
        return self._apply(history.tokens)[jnp.arange(len(history.tokens)), history.lengths - 1], history

    def _apply(self, tokens: Int[Array, "batch width"]) -> Float[Array, "batch width logits"]:
        logits = self._apply_fn(self.weights, tokens)
        shape = getattr(logits, "shape", None)
        if shape is None or shape[:-1] != tokens.shape:
            found = f"a {type(logits).__name__}" if shape is None else f"shape {list(shape)}"
            raise Error(
                f"For tokens of shape {list(tokens.shape)}, `apply_fn` must give logits[B, T, V], "
                f"not {found}."
            )
        return jnp.asarray(logits)


def _pad_on_right(
    tokens: Int[Array, "batch width"], mask: Bool[Array, "batch width"]
) -> Int[Array, "batch width"]:
    return jnp.take_along_axis(jnp.where(mask, tokens, 0), jnp.argsort(~mask, axis=1, stable=True), axis=1)


def bind(
    apply_fn: ApplyFn, weights: PyTree, vocabulary: VocabularyLike, *, context_length: int | None = None
) -> Bound:
    """Makes `params` from a causal `apply_fn(weights, tokens[B, T]) -> logits[B, T, V]`.

    Rows are padded on the right, so the function needs no mask. There is no cache, and each step costs a
    whole forward pass: for a large model, follow the `Model` protocol instead.

    Args:
        apply_fn: The model's function. Programs are cached by its identity, so define it once.
        weights: Any pytree of arrays. They are the leaves of the result, and its `.weights`. Functions,
            strings and an Equinox module's other settings may be among them, and are static.
        vocabulary: A `Vocabulary` or a tokenizer.
        context_length: The most tokens that the function can take, if it has a bound.

    Example:
        >>> def bigram(weights, tokens):
        ...     return weights[tokens]
        >>> vocabulary = jfsm.Vocabulary([b"a", b"b", None], eos_ids=2)
        >>> toy = jfsm.bind(bigram, jnp.array([[0.0, 1, 0], [1, 0, 0], [0, 0, 0]]), vocabulary)
        >>> jfsm.generate(toy, None, [0], max_tokens=3).text
        'bab'
    """
    if not callable(apply_fn):
        raise Error(f"`apply_fn` must be a function of (weights, tokens), not a {type(apply_fn).__name__}.")
    vocabulary = to_vocabulary(vocabulary)
    most = None if context_length is None else read_count("context_length", context_length)
    return Bound(weights, vocabulary, apply_fn, encoder_digest(vocabulary), find_settings(weights), most)
