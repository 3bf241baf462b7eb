"""What jfsm needs from a model, and what it gives one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree, Shaped

from jfsm._errors import Error
from jfsm._tracing import arrays_for
from jfsm.tokens import Vocabulary


@runtime_checkable
class Model(Protocol):
    """A causal language model: a pytree whose leaves are its weights.

    The cache is opaque to jfsm. It owns the positions and attention masks, and keeps its shapes from step
    to step. A model may also have these members, and jfsm looks for no others:

    - `context_length`: the most positions that it can take.
    - `num_input_ids`: how many ids it can read, if the last tokens of the vocabulary have no embedding.
    - `suppressed_ids`: tokens that it must never write.
    - `needs_exact_shapes`: if true, the prompts' width and `max_tokens` are not rounded up.
    - `take(cache, rows)`: the cache of those rows. By default, every leaf but a scalar is indexed on axis 0.
    - `forward(tokens, mask) -> logits[B, T, V]`: without it, `score` scans `step`.
    - `forward_hidden(tokens, mask) -> hidden[B, T, D]` and `hidden_to_logits(hidden)`: the two halves of
      `forward`. With all three, `score` holds only a chunk of the logits at a time.
    - `new_cache(batch_size, max_len)`, `extend(tokens, cache)`, `commit(extended, counts)` and
      `put(cache, rows, source)`: a cursor for each row. With all four, jfsm drafts, refills rows, reads
      prompts in chunks and keeps the cache of a context.
    - `reorder(cache, rows, count, most)`, beside those four: `take`, for rows that differ from those they
      replace only in their last `count` tokens. Beams and particles then leave the prompt's cache in place.

    Example:
        >>> isinstance(params, jfsm.Model)
        True
    """

    @property
    def vocabulary(self) -> Vocabulary: ...

    def prefill(
        self, tokens: Int[Array, "batch width"], mask: Bool[Array, "batch width"], max_len: int
    ) -> tuple[Float[Array, "batch logits"], PyTree]:
        """Reads left-padded prompts. Gives the next token's logits and a cache of `max_len` positions."""
        ...

    def step(self, token: Int[Array, "batch"], cache: PyTree) -> tuple[Float[Array, "batch logits"], PyTree]:
        """Reads one more token in each row. Gives the next token's logits and the updated cache."""
        ...


_ReadsRows: TypeAlias = Callable[[Int[Array, "b t"], Bool[Array, "b t"]], Float[Array, "b t outputs"]]


class OptionalMembers(NamedTuple):
    """Those of a `Model`, with what stands for each when it is missing."""

    context_length: int | None = None
    num_input_ids: int | None = None
    suppressed_ids: Sequence[int] = ()
    needs_exact_shapes: bool = False
    take: Callable[[PyTree, Int[Array, "rows"]], PyTree] | None = None
    forward: _ReadsRows | None = None
    forward_hidden: _ReadsRows | None = None
    hidden_to_logits: Callable[[Float[Array, "b t hidden"]], Float[Array, "b t logits"]] | None = None


def optional_members(params: Model) -> OptionalMembers:
    members = OptionalMembers(
        **{name: getattr(params, name) for name in OptionalMembers._fields if hasattr(params, name)}
    )
    # A wrapper may have a `forward` of its own, and pass other names on to the model in it.
    owner = getattr(members.forward_hidden, "__self__", params)
    if owner is not params and owner is not getattr(members.forward, "__self__", None):
        return members._replace(forward_hidden=None, hidden_to_logits=None)
    return members


class Cursors(NamedTuple):
    """The optional members that give each row of a cache a cursor. The first four come together."""

    new_cache: Callable[[int, int], PyTree]
    extend: Callable[[Int[Array, "b t"], PyTree], tuple[Float[Array, "b t outputs"], PyTree]]
    commit: Callable[[PyTree, Int[Array, "b"]], PyTree]
    put: Callable[[PyTree, Int[Array, "rows"], PyTree], PyTree]
    hidden_to_logits: Callable[[Float[Array, "b t outputs"]], Float[Array, "b t logits"]] = lambda x: x
    reorder: Callable[[PyTree, Int[Array, "rows"], Int[Array, ""], int], PyTree] | None = None


def cursors_of(params: Model) -> Cursors | None:
    """None too for a wrapper or subclass with a `prefill` or `step` of its own, which they would bypass."""
    owner = getattr(params.step, "__self__", params)
    found = {name: getattr(owner, name) for name in Cursors._fields if hasattr(owner, name)}
    if not found.keys() >= set(Cursors._fields) - Cursors._field_defaults.keys():
        return None
    if any(getattr(method, "__self__", owner) is not owner for method in (params.prefill, *found.values())):
        return None
    own = (vars(kind).keys() & {"prefill", "step", "extend"} for kind in type(owner).__mro__)
    return Cursors(**found) if "extend" in next(filter(None, own), {"extend"}) else None


class Prompts(NamedTuple):
    """NumPy arrays when the prompts are known on the host, and traced arrays when they are not."""

    tokens: Int[Array | np.ndarray, "batch width"]  # padded on the left with 0
    mask: Bool[Array | np.ndarray, "batch width"]
    invalid: Bool[Array | np.ndarray, "batch"]  # a traced input would have raised on the host

    @property
    def on_host(self) -> bool:
        return isinstance(self.tokens, np.ndarray)

    def requiring(self, *conditions: Bool[ArrayLike, "..."]) -> "Prompts":
        """Marks as invalid the prompts for which a condition fails. Each is a scalar, or one for each."""
        invalid: Any = self.invalid
        for holds in conditions:
            invalid = invalid | arrays_for(holds).logical_not(holds)
        return self._replace(invalid=invalid)

    def widened(self, width: int) -> "Prompts":
        if width == self.tokens.shape[1]:
            return self
        xp, padding = arrays_for(self.tokens), ((0, 0), (width - self.tokens.shape[1], 0))
        return Prompts(xp.pad(self.tokens, padding), xp.pad(self.mask, padding), self.invalid)

    def where(self, chosen: Bool[Array | np.ndarray, "batch"], others: "Prompts") -> "Prompts":
        """These prompts in the chosen rows, and `others` in the rest."""
        width = max(self.tokens.shape[1], others.tokens.shape[1])
        xp = arrays_for((chosen, self.tokens, others.tokens))
        pairs = zip(self.widened(width)[:2], others.widened(width)[:2], strict=True)
        tokens, mask = (xp.where(chosen[:, None], *pair) for pair in pairs)
        return Prompts(tokens, mask, self.invalid)

    def without_last(self, rows: Bool[Array | np.ndarray, "batch"]) -> "Prompts":
        """With the last token of these rows taken away."""
        shorter = Prompts(self.tokens[:, :-1], self.mask[:, :-1], self.invalid)
        return shorter.where(rows, self)

    def take(self, rows: Int[Array | np.ndarray, "rows"]) -> "Prompts":
        return Prompts(self.tokens[rows], self.mask[rows], self.invalid[rows])

    def trimmed(self) -> "Prompts":
        """Of prompts on the host: without the padding that all of them have."""
        width = self.mask.sum(axis=1).max()
        return Prompts(self.tokens[:, -width:], self.mask[:, -width:], self.invalid)


class Past(NamedTuple):
    """The start of each prompt that the model has read already: a context, or a prefix that they share."""

    cache: PyTree
    row: Int[Array | np.ndarray, "batch"]  # of the cache
    length: Int[Array | np.ndarray, "batch"]

    def take(self, rows: Int[Array | np.ndarray, "rows"]) -> "Past":
        return Past(self.cache, self.row[rows], self.length[rows])


def require_model(params: Any) -> None:
    missing = [name for name in ("vocabulary", "prefill", "step") if not hasattr(params, name)]
    if missing:
        raise Error(
            f"`params` is a {type(params).__name__} without {', '.join(missing)}, so it is not a model. Use "
            "`jfsm.load(name)`, wrap bare weights with `jfsm.bind(apply_fn, weights, vocabulary)`, or "
            "follow the `jfsm.Model` protocol."
        )
    if not isinstance(params.vocabulary, Vocabulary):
        raise Error(
            f"`params.vocabulary` must be a jfsm.Vocabulary, not a {type(params.vocabulary).__name__}. "
            "Make one with `jfsm.Vocabulary.from_tokenizer(tokenizer)`."
        )
    leaves = jax.tree.leaves(params)
    if any(leaf is params for leaf in leaves):
        raise Error(
            f"A {type(params).__name__} is not a pytree, so `jit` cannot take it. Make it an NNX module, or "
            "register it with `jax.tree_util.register_dataclass`, with `vocabulary` as a static field."
        )
    if not all(map(_is_array, leaves)):
        path, leaf = next(pair for pair in jax.tree.leaves_with_path(params) if not _is_array(pair[1]))
        raise Error(
            f"`params{jax.tree_util.keystr(path)}` is a {type(leaf).__name__}, but `jit` takes only arrays "
            "as leaves. Make it a static field, or a pytree if it holds arrays."
        )


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)


def take_rows(params: Model, cache: PyTree, rows: Int[Array, "batch"]) -> PyTree:
    if (take := optional_members(params).take) is not None:
        return take(cache, rows)
    return jax.tree.map(lambda leaf: leaf[rows] if jnp.ndim(leaf) else leaf, cache)


def read_logits(
    logits: Shaped[Array, "*given"], batch_size: int, vocabulary: Vocabulary
) -> Float[Array, "batch at_least_vocab"]:
    if logits.ndim != 2 or len(logits) != batch_size:
        raise Error(f"The model must give logits of shape [{batch_size}, V], not {list(logits.shape)}.")
    width = logits.shape[1]
    if any(vocabulary.tokens[width:]):
        raise Error(f"The model gives {width} logits, but its vocabulary has {len(vocabulary)} tokens.")
    # Some tokenizers end in special tokens that the model has no logits for.
    missing = max(len(vocabulary) - width, 0)
    return jnp.pad(logits.astype(jnp.float32), ((0, 0), (0, missing)), constant_values=-jnp.inf)
