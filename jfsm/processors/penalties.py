"""Processors that make tokens less likely once they have been seen."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jfsm._errors import raised_by
from jfsm._values import Range
from jfsm.processors.processor import Processor, Step
from jfsm.tokens import Vocabulary

_POSITIVE = Range("a finite number above 0", lambda value: (value > 0) & (value < np.inf))
_FINITE = Range("a finite number", lambda value: abs(value) < np.inf)


class _RepetitionPenalty(NamedTuple):
    penalty: Float[Array | np.ndarray, ""]

    def check(self, vocabulary: Vocabulary) -> Bool[ArrayLike, ""]:
        return _POSITIVE.holds(self.penalty)

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> Bool[Array, "prompts vocab"]:
        places = jnp.arange(len(tokens))[:, None], jnp.where(mask, tokens, vocab_size)
        return jnp.zeros((len(tokens), vocab_size), bool).at[places].set(True, mode="drop")

    def process(
        self, state: Bool[Array, "batch vocab"], logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        return jnp.where(state, jnp.where(logits < 0, logits * self.penalty, logits / self.penalty), logits)

    def advance(
        self, state: Bool[Array, "batch vocab"], tokens: Int[Array, "batch"]
    ) -> Bool[Array, "batch vocab"]:
        return state | _one_hot(tokens, state.shape[1])


class _PresencePenalty(NamedTuple):
    penalty: Float[Array | np.ndarray, ""]

    def check(self, vocabulary: Vocabulary) -> Bool[ArrayLike, ""]:
        return _FINITE.holds(self.penalty)

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> Bool[Array, "prompts vocab"]:
        return jnp.zeros((len(tokens), vocab_size), bool)

    def process(
        self, state: Bool[Array, "batch vocab"], logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        return jnp.where(state, logits - self.penalty, logits)

    def advance(
        self, state: Bool[Array, "batch vocab"], tokens: Int[Array, "batch"]
    ) -> Bool[Array, "batch vocab"]:
        return state | _one_hot(tokens, state.shape[1])


class _FrequencyPenalty(NamedTuple):
    penalty: Float[Array | np.ndarray, ""]

    def check(self, vocabulary: Vocabulary) -> Bool[ArrayLike, ""]:
        return _FINITE.holds(self.penalty)

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> Int[Array, "prompts vocab"]:
        return jnp.zeros((len(tokens), vocab_size), jnp.int32)

    def process(
        self, state: Int[Array, "batch vocab"], logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        return logits - self.penalty * state.astype(logits.dtype)

    def advance(
        self, state: Int[Array, "batch vocab"], tokens: Int[Array, "batch"]
    ) -> Int[Array, "batch vocab"]:
        return state + _one_hot(tokens, state.shape[1]).astype(state.dtype)


def repetition_penalty(penalty: Float[ArrayLike, ""]) -> Processor:
    """Returns a processor that penalises every token that occurs in a row's prompt or output.

    It divides the token's logit by `penalty` if the logit is positive, and multiplies it if it is negative,
    so a penalty of 1 changes nothing. This is the penalty of `transformers`, except that a prompt's padding
    does not count. Like all penalties, it also affects tokens that a format must repeat, such as quotes and
    commas, wherever the constraint leaves a choice. Its state takes one byte for each row and token of the
    vocabulary.

    Example:
        >>> vocabulary = jfsm.Vocabulary([b"a", b"b", None], eos_ids=2)
        >>> prefers_a = jfsm.bind(lambda table, ids: table[ids], jnp.array([[3.0, 2, 0]] * 3), vocabulary)
        >>> penalty = jfsm.processors.repetition_penalty(2)
        >>> jfsm.generate(prefers_a, None, [0], max_tokens=3, processors=[penalty]).text
        'baa'
    """
    with raised_by("repetition_penalty"):
        return _RepetitionPenalty(_POSITIVE.read("penalty", penalty))


def presence_penalty(penalty: Float[ArrayLike, ""]) -> Processor:
    """Returns a processor that subtracts `penalty` from the logit of every token that a row has generated.

    As in OpenAI's API, the prompt does not count. Its state takes one byte for each row and token of the
    vocabulary.

    Example:
        >>> once = jfsm.processors.presence_penalty(1e4)
        >>> out = jfsm.generate(params, jfsm.regex("[a-z ]{99}"), "Fruit:", max_tokens=8, processors=[once])
        >>> len(set(out.tokens.tolist()))
        8
    """
    with raised_by("presence_penalty"):
        return _PresencePenalty(_FINITE.read("penalty", penalty))


def frequency_penalty(penalty: Float[ArrayLike, ""]) -> Processor:
    """Returns a processor that subtracts `penalty` from a token's logit for each time a row generated it.

    The prompt does not count. Its state takes four bytes for each row and token of the vocabulary.

    Example:
        >>> vocabulary = jfsm.Vocabulary([b"a", b"b", None], eos_ids=2)
        >>> prefers_a = jfsm.bind(lambda table, ids: table[ids], jnp.array([[3.0, 2, 0]] * 3), vocabulary)
        >>> penalty = jfsm.processors.frequency_penalty(0.6)
        >>> jfsm.generate(prefers_a, None, [0], max_tokens=5, processors=[penalty]).text
        'aabab'
    """
    with raised_by("frequency_penalty"):
        return _FrequencyPenalty(_FINITE.read("penalty", penalty))


def _one_hot(tokens: Int[Array, "batch"], size: int) -> Bool[Array, "batch vocab"]:
    """Uses a comparison, which XLA fuses with the select that freezes finished rows, unlike a scatter."""
    return tokens[:, None] == jnp.arange(size, dtype=jnp.int32)[None]
