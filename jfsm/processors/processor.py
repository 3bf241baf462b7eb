"""The protocol that processors follow."""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int, PyTree


class Step(NamedTuple):
    """What a processor may know of the token that is being chosen.

    Attributes:
        length: The tokens that each row has generated so far.
        allowed: The mask that will be applied after the processors.
        is_eos: Which ids are end-of-text.
    """

    length: Int[Array, "batch"]
    allowed: Bool[Array, "batch vocab"]
    is_eos: Bool[Array, "vocab"]


class Processor(Protocol):
    """A pytree, such as a `NamedTuple`, whose methods are pure. Its leaves are traced, and serve all rows.

    Its state is a pytree whose leaves have a leading axis of rows, and keep their shapes and dtypes. Rows get
    copied and reordered, so a row's result must depend on its own state alone.

    It may also have `check(vocabulary)`, which is called before the loop. That raises `jfsm.Error`, or for
    traced values gives a boolean: if it is false, every row ends in `Finish.ERROR`.
    """

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> PyTree:
        """The state before the first token. The prompts are padded on the left, where `mask` is false."""

    def process(
        self, state: PyTree, logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        """The new logits. They come in float32, with one for each token of the vocabulary."""

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        """The state after one more token in each row."""
