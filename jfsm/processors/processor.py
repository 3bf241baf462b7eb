"""The protocol that processors follow."""

from typing import NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int, PyTree


class Step(NamedTuple):
    """What a processor's `process` method is told about the token that is being chosen.

    Attributes:
        length: `Int[B]`, how many tokens each row has generated so far.
        allowed: `Bool[B, V]`, the mask that will be applied after the processors.
        is_eos: `Bool[V]`, which ids are end-of-text.
    """

    length: Int[Array, "batch"]
    allowed: Bool[Array, "batch vocab"]
    is_eos: Bool[Array, "vocab"]


class Processor(Protocol):
    """The protocol for a change to the logits: a pytree, such as a `NamedTuple`, with three pure methods.

    Processors run in the order given, before the mask and the sampling options. They apply to greedy and
    sampled rows, and while a row thinks. `logprobs` and `top_logprobs` include their effect, but
    `model_logprobs` and `allowed_mass` do not. If they forbid every token that the constraint allows, the row
    ends in `Finish.ERROR`.

    A processor's fields must be arrays or numbers. They apply to all the rows and may be traced, so new
    values compile nothing. For a static field, such as a size, use a dataclass that is registered with
    `jax.tree_util.register_dataclass`.

    Its state is `None`, or a pytree whose leaves have a leading axis of rows and keep their shapes and
    dtypes. jfsm copies rows for `num_samples`, freezes those that have finished, and in `score` stacks
    several positions of each. The number of rows is therefore not always the number of prompts, and a row's
    result must depend only on its own state. Under `jax.grad`, `score` keeps a copy of the state for each
    chunk of positions.

    In a healed row, processors see the prompt as you gave it. A generated token that lies wholly within the
    prompt does not count as generated, and keeps the probability that the model gave it.

    A processor may also have a method `check(vocabulary)`, which is called before the loop. It may raise
    `jfsm.Error`, or return a boolean, which may be traced. If that is false, every row ends in
    `Finish.ERROR`.
    """

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> PyTree:
        """Returns the first state. The prompts, `tokens[B, T]`, are left-padded where `mask` is false."""

    def process(
        self, state: PyTree, logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        """Returns new logits in the shape of `logits[B, V]`, which are float32. `step` is a `Step`."""

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        """Returns the state after each row has generated its token in `tokens[B]`."""
