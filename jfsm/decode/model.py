"""The `Model` protocol, and the adapter that fills in whichever optional members a model lacks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree, Shaped

from jfsm._errors import Error
from jfsm.tokens import Vocabulary


@runtime_checkable
class Model(Protocol):
    """The protocol for a causal language model: a pytree whose leaves are the model's weights.

    A model needs only a static `vocabulary` and the methods `prefill` and `step`. jfsm never looks inside the
    cache, which must keep track of positions and attention masks, and keep its shapes from step to step. Test
    a new model with `check_model`.

    A model may also have the optional members that are listed after the example. jfsm looks for no others. A
    wrapper or a subclass that defines its own `prefill` or `step` does not inherit the cursor methods or
    those that need them, because they would bypass its own code.

    Example:
        >>> isinstance(params, jfsm.Model)
        True

    Settings:
        These optional attributes describe the model.

        - `context_length` is the most positions that the model can take.
        - `num_input_ids` is how many ids it can read, if the vocabulary's last tokens have no embedding. A
          prompt with a later id is refused.
        - `suppressed_ids` is a tuple of ids that are masked in every call.
        - `needs_exact_shapes`, if true, stops jfsm from rounding up the rows, the prompts' width and
          `max_tokens`. Each new size then compiles again.

    Copying:
        `take(cache, rows)` returns the cache of those rows, for samples, beams and particles. Without it,
        jfsm indexes every leaf that is not a scalar on axis 0.

    Scoring:
        `forward(tokens, mask)` returns `logits[B, T, V]` for left-padded rows. Without it, `score` calls
        `step` for each token. A model with `forward` may also split it into `forward_hidden(tokens, mask)`,
        which returns `hidden[B, T, D]`, and `hidden_to_logits(hidden)`, which accepts any run of positions.
        `score` then holds only a chunk of the logits at a time.

    Cursors:
        These four cursor methods let each row of the cache stand at its own position. With all four, jfsm can
        draft, refill rows, read prompts in chunks and keep the cache of a context. Every leaf of the cache
        must then have a leading axis of rows. Padding takes no position, so `max_len` counts a row's real
        tokens.

        - `new_cache(batch_size, max_len)` returns an empty cache, in the form that `prefill` returns.
        - `extend(tokens, cache)` reads `tokens[B, T]` at each row's own position. It returns the
          `hidden[B, T, D]` that `hidden_to_logits` takes, or logits if the model has no such method, and any
          pytree for `commit`. It also receives wrong guesses and filler, which may run past `max_len`. Those
          must not change its results for earlier tokens, or what `commit` keeps.
        - `commit(extended, counts)` returns the cache with only the first `counts[B]` of those tokens, from 0
          to T.
        - `put(cache, rows, source)` returns the cache with these rows replaced by all the rows of `source`,
          which may have another `max_len`. The new rows always fit, and nothing of the old rows may remain.

        Without them, the results are the same, but `batch_size` runs fixed batches and a context's tokens are
        read again in every call.

        A model with cursors may also have `reorder(cache, rows, count, most)`. It does the job of `take` for
        rows that stand at the same position as those they replace, and differ from them only in their last
        `count` tokens. `count` is traced, and `most` is a static bound on it. Beams and particles then leave
        the prompt's cache in place.

    Forks:
        A model with cursors may have `fork(cache, rows, max_len)`, so that a prompt is stored once for all
        its rows. It returns a cache that continues these rows of `cache`, with room for `max_len` more tokens
        and no copy of their keys and values. `take`, `put`, `commit` and `reorder` must work on such a cache
        too. `max_forked_length`, if present, bounds the tokens of a row that may be forked.

        `step` and `extend` then receive `prefixes=`, a pair `(cache, members)` for each cache that the rows
        were forked from, earliest first. `members[P, G]` lists the rows of the batch that continue each of
        that cache's P rows, and `None` stands for P equal groups in order. An unused entry holds a number
        past the end of the batch. The results of a row that is not listed are ignored.

    Trees:
        A model with `fork` may set `takes_depths = True`, so that one pass can check a tree of guesses and
        not only a chain. `extend` then also receives `depths[B, T]`. Each token attends to the cache and to
        the first `depths` of the T tokens, and takes the position after those. A token whose depth equals its
        index must get the same result as without `depths`. The other tokens are never committed and serve
        only as guesses, so their results need not be exact.
    """

    @property
    def vocabulary(self) -> Vocabulary: ...

    def prefill(
        self, tokens: Int[Array, "batch width"], mask: Bool[Array, "batch width"], max_len: int
    ) -> tuple[Float[Array, "batch logits"], PyTree]:
        """Reads left-padded prompts. Returns the next token's logits and a cache of `max_len` positions."""
        ...

    def step(self, token: Int[Array, "batch"], cache: PyTree) -> tuple[Float[Array, "batch logits"], PyTree]:
        """Reads one more token in each row. Returns the next token's logits and the updated cache."""
        ...


# A cache that rows were forked from, and which of them continue each of its rows.
Prefix: TypeAlias = tuple[PyTree, Int[Array | np.ndarray, "prefixes group"] | None]

_CURSORS = frozenset({"new_cache", "extend", "commit", "put"})
_WITH_CURSORS = _CURSORS | {"reorder", "fork"}


class _Kind(NamedTuple):
    """The static part of a model."""

    structure: Any
    members: frozenset[str]  # the optional methods that may be used
    vocabulary: Vocabulary
    context_length: int | None
    num_input_ids: int | None
    suppressed_ids: Sequence[int]
    needs_exact_shapes: bool
    max_forked_length: int | None
    takes_depths: bool


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AdaptedModel:
    """A user's model with a fallback for each optional member. The engine uses models only through this.

    A model without cursor methods extends by one token at a time, and its rows are replaced all at once.
    """

    weights: list[Any]  # flat, since an eager call gives them to many programs
    kind: _Kind = dataclasses.field(metadata={"static": True})

    @functools.cached_property
    def params(self) -> Any:
        return jax.tree.unflatten(self.kind.structure, self.weights)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.kind.vocabulary

    @functools.cached_property
    def size(self) -> int:
        return sum(getattr(leaf, "size", 1) for leaf in self.weights)

    @property
    def has_cursors(self) -> bool:
        return "extend" in self.kind.members

    @property
    def is_flexible(self) -> bool:
        """Whether jfsm may choose the shapes of its passes and caches freely."""
        return self.has_cursors and not self.kind.needs_exact_shapes

    def can_fork(self, length: int) -> bool:
        most = self.kind.max_forked_length or length
        return "fork" in self.kind.members and self.is_flexible and length <= most

    def step(
        self, token: Int[Array, "batch"], cache: PyTree, prefixes: Sequence[Prefix]
    ) -> tuple[Array, PyTree]:
        return self.params.step(token, cache, **({"prefixes": prefixes} if prefixes else {}))

    def extend(
        self,
        tokens: Int[Array, "batch time"],
        cache: PyTree,
        prefixes: Sequence[Prefix],
        depths: Int[Array, "batch time"] | None = None,
    ) -> tuple[Array, PyTree]:
        if self.has_cursors:
            given = {"prefixes": prefixes or None, "depths": depths}
            return self._owner.extend(
                tokens, cache, **{name: x for name, x in given.items() if x is not None}
            )
        logits, cache = self.params.step(tokens.squeeze(1), cache)
        return logits[:, None], cache

    def commit(self, extended: PyTree, counts: Int[Array, "batch"]) -> PyTree:
        return self._owner.commit(extended, counts) if self.has_cursors else extended

    def logits(self, hidden: Array) -> Array:
        """Converts the first result of `extend` to logits."""
        return self._owner.hidden_to_logits(hidden) if "hidden_to_logits" in self.kind.members else hidden

    def new_cache(self, rows: int, max_len: int) -> PyTree:
        return self._owner.new_cache(rows, max_len)

    def put(self, cache: PyTree, rows: Int[Array, "rows"], source: PyTree) -> PyTree:
        return self._owner.put(cache, rows, source)

    def fork(self, cache: PyTree, rows: Int[Array | np.ndarray, "rows"], max_len: int) -> PyTree:
        return self._owner.fork(cache, rows, max_len)

    def take(self, cache: PyTree, rows: Int[Array | np.ndarray, "rows"]) -> PyTree:
        if "take" in self.kind.members:
            return self.params.take(cache, rows)
        return jax.tree.map(lambda leaf: leaf[rows] if jnp.ndim(leaf) else leaf, cache)

    def resized(self, cache: PyTree, rows: int, max_len: int) -> PyTree:
        """Copies a cache into one of `max_len` positions. Without cursors, a cache is always full size."""
        return self.put(self.new_cache(rows, max_len), jnp.arange(rows), cache) if self.has_cursors else cache

    def reorder(self, cache: PyTree, rows: Int[Array, "rows"], count: Int[Array, ""], most: int) -> PyTree:
        if "reorder" in self.kind.members:
            return self._owner.reorder(cache, rows, count, most)
        return self.take(cache, rows)

    def replace(
        self,
        cache: PyTree,
        rows: Int[Array, "n"],
        wanted: Bool[Array, "n"],
        source: Callable[[Array], PyTree],
    ) -> PyTree:
        """Writes `source(i)` to `rows[i]` for each wanted i, one row at a time, since few are wanted."""
        order = jnp.argsort(~wanted)

        def put(index: Int[Array, ""], cache: PyTree) -> PyTree:
            if not self.has_cursors:
                return source(jnp.arange(len(rows)))
            return self.put(cache, rows[order[index]][None], source(order[index][None]))

        return lax.fori_loop(0, wanted.sum().clip(max=len(rows) if self.has_cursors else 1), put, cache)

    @property
    def forward(self) -> tuple[Callable[[Array, Array], Array], Callable[[Array], Array]] | None:
        """A function for a pass over whole rows, and one that turns any slice of its result into logits."""
        if "forward_hidden" in self.kind.members:
            return self.params.forward_hidden, self.params.hidden_to_logits
        return (self.params.forward, lambda logits: logits) if "forward" in self.kind.members else None

    @property
    def _owner(self) -> Any:
        return _owner(self.params.step, self.params)


def adapt(params: Model, name: str = "params") -> AdaptedModel:
    """Checks a user's model and wraps it. No other code looks for a model's optional members."""
    if missing := [each for each in ("vocabulary", "prefill", "step") if not hasattr(params, each)]:
        raise Error(
            f"`{name}` is a {type(params).__name__} without {', '.join(missing)}, so it is not a model. Use "
            "`jfsm.load(name)`, wrap bare weights with `jfsm.bind(apply_fn, weights, vocabulary)`, or "
            "follow the `jfsm.Model` protocol."
        )
    if not isinstance(params.vocabulary, Vocabulary):
        raise Error(
            f"`{name}.vocabulary` must be a jfsm.Vocabulary, not a {type(params.vocabulary).__name__}. "
            "Make one with `jfsm.Vocabulary.from_tokenizer(tokenizer)`."
        )
    leaves, structure = jax.tree.flatten(params)
    if any(leaf is params for leaf in leaves):
        raise Error(
            f"A {type(params).__name__} is not a pytree, so `jit` cannot take it. Make it an NNX module, or "
            "register it with `jax.tree_util.register_dataclass`, with `vocabulary` as a static field."
        )
    if not all(map(_is_array, leaves)):
        path, leaf = next(pair for pair in jax.tree.leaves_with_path(params) if not _is_array(pair[1]))
        raise Error(
            f"`{name}{jax.tree_util.keystr(path)}` is a {type(leaf).__name__}, but `jit` takes only arrays "
            "as leaves. Make it a static field, or a pytree if it holds arrays."
        )
    members = _members(params)
    kind = _Kind(
        structure,
        members,
        params.vocabulary,
        getattr(params, "context_length", None),
        getattr(params, "num_input_ids", None),
        tuple(getattr(params, "suppressed_ids", ())),
        getattr(params, "needs_exact_shapes", False),
        getattr(params, "max_forked_length", None),
        "fork" in members and getattr(params, "takes_depths", False),
    )
    return AdaptedModel(leaves, kind)


def _members(params: Any) -> frozenset[str]:
    """Finds the usable optional methods, leaving out any that would bypass a wrapper's or subclass's own."""
    found = {name for name in ("take", "forward") if hasattr(params, name)}
    if all(hasattr(params, name) for name in ("forward", "forward_hidden", "hidden_to_logits")):
        owner = _owner(params.forward_hidden, params)
        found |= {"forward_hidden"} if owner is params or owner is _owner(params.forward, None) else set()
    owner = _owner(params.step, params)
    cursors = {name for name in (*_WITH_CURSORS, "hidden_to_logits") if hasattr(owner, name)}
    methods = params.prefill, *(getattr(owner, name) for name in cursors)

    def depth(*names: str) -> int:
        """Returns the position in the MRO of the first class that defines one of these names."""
        classes = type(owner).__mro__
        return next((n for n, each in enumerate(classes) if vars(each).keys() & set(names)), len(classes))

    is_bypassed = any(_owner(each, owner) is not owner for each in methods)
    if not cursors >= _CURSORS or is_bypassed or depth("extend") > depth("prefill", "step"):
        return frozenset(found)
    # A subclass's own `step` and `extend` may not take prefixes.
    return frozenset(found | cursors - ({"fork"} if depth("fork") > depth("step", "extend") else set()))


def _owner(method: Any, default: Any) -> Any:
    return getattr(method, "__self__", default)


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)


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
