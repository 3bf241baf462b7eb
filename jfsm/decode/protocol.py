"""What the loop needs from a model."""

from typing import Any, Protocol, runtime_checkable

from jax import Array
from jaxtyping import Bool, Float, Int, PyTree

from jfsm._errors import Error
from jfsm.tokens import Vocabulary


@runtime_checkable
class Model(Protocol):
    """A causal language model: a pytree whose leaves are its weights.

    The cache is opaque to jfsm. It owns the positions and attention masks, and keeps its shapes from step
    to step. A model may also have `context_length`, the most positions that it can take.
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


def check_model(params: Any) -> None:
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
