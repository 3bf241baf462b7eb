"""What a model keeps of its checkpoint besides the weights, and how that passes through `jit`.

A jitted function returns the static data of the call that it traced. If the models of two checkpoints had
equal tree structures, the second would come back with the first one's name, configs and tokenizer. But
`jax.tree.map` must accept the two together, for example to average them. So their structures have to be
unequal for `jit` and equal for `jax.tree.map`.

The two compare at different times. `jax.tree.map` compares a node before it visits the node's children, and
`jit` compares trees that are flattened to the end. So `Identity` has one child, `_End`, which marks its
`_Key` when it is visited, and keys differ only once both are marked.
"""

import dataclasses
import itertools
from typing import Any

import jax

from jfsm.tokens import Vocabulary, tokenizer_of


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Which of a module's weights came from an adapter, and not from the checkpoint."""

    is_whole: bool = False
    is_trained: bool = False  # They are `nnx.LoRAParam`s. PEFT calls these `modules_to_save`.
    tokens: tuple[int, ...] = ()  # The rows of these tokens.

    def covers(self, other: "Replacement") -> bool:
        """Whether this replaces all the weights that the other does."""
        return self.is_whole or (not other.is_whole and set(other.tokens) <= set(self.tokens))


@dataclasses.dataclass(frozen=True)
class Origin:
    """The checkpoint that a decoder came from."""

    name: str
    config: dict[str, Any]
    generation_config: dict[str, Any] | None = None
    suppressed_ids: tuple[int, ...] = ()
    replaced: dict[str, Replacement] = dataclasses.field(default_factory=dict)  # by module


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """A pytree with no leaves. `jit` shares a program between two only if `save` would write the same."""

    origin: Origin | None
    vocabulary: Vocabulary

    def tree_flatten(self) -> tuple[tuple["_End"], "_Key"]:
        key = _Key(self)
        return (_End(key),), key

    @classmethod
    def tree_unflatten(cls, key: "_Key", children: Any) -> "Identity":
        return key.identity


@dataclasses.dataclass(eq=False)
class _Key:
    identity: Identity
    is_flattened: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Key):
            return NotImplemented
        ours, theirs = self.identity, other.identity
        if ours is theirs or not (self.is_flattened and other.is_flattened):
            return True
        return ours.origin == theirs.origin and (
            ours.vocabulary is theirs.vocabulary or _settings(ours.vocabulary) == _settings(theirs.vocabulary)
        )

    def __hash__(self) -> int:
        return 0  # A tokenizer may change while its key is in a cache.

    def __repr__(self) -> str:
        return f"Checkpoint({getattr(self.identity.origin, 'name', None)!r})"


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(eq=False)
class _End:
    key: _Key | None = None

    def tree_flatten(self) -> tuple[tuple[()], None]:
        if self.key is not None:
            self.key.is_flattened = True
        return (), None

    @classmethod
    def tree_unflatten(cls, static: None, children: Any) -> "_End":
        return cls()


def _settings(vocabulary: Vocabulary) -> tuple[Any, ...]:
    """What a user may have changed on the tokenizer. Each call reads it, so it lists only added tokens."""
    tokenizer = tokenizer_of(vocabulary)
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return ()
    parts = backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder
    return (
        vars(tokenizer) | dict.fromkeys(["_tokenizer", "init_kwargs", "deprecation_warnings"]),
        tokenizer.init_kwargs | {"added_tokens_decoder": None},
        [part.__getstate__() for part in parts],
        list(itertools.takewhile(bool, map(backend.id_to_token, itertools.count(len(vocabulary))))),
    )
