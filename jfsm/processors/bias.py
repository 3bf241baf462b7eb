"""Processors that favour or forbid some tokens, and need no state."""

import numbers
import reprlib
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jfsm._errors import Error, raised_by
from jfsm._sizes import round_up
from jfsm._tracing import is_traced
from jfsm._values import NATURAL, Range
from jfsm.processors.processor import Processor, Step
from jfsm.tokens import Vocabulary

_BIAS = Range("a finite number or -inf", lambda value: value < np.inf)
_MIN_ENTRIES = 64


class _LogitBias(NamedTuple):
    """The arrays are padded with zeros to a round size, so that other biases reuse the compiled program."""

    ids: Int[Array | np.ndarray, "entries"]
    biases: Float[Array | np.ndarray, "entries"]

    def check(self, vocabulary: Vocabulary) -> Bool[ArrayLike, ""]:
        known = self.ids.max() < len(vocabulary)
        if not is_traced(known) and not known:
            raise Error(
                f"`logit_bias` has the id {self.ids.max()}, which is out of range: ids are 0 to "
                f"{len(vocabulary) - 1}."
            )
        return known & _BIAS.holds(self.biases.max())

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> None:
        return None

    def process(
        self, state: None, logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        return logits + jnp.zeros(logits.shape[1], logits.dtype).at[self.ids].add(self.biases)[None]

    def advance(self, state: None, tokens: Int[Array, "batch"]) -> None:
        return None


class _MinTokens(NamedTuple):
    least: Int[Array | np.ndarray, ""]

    def check(self, vocabulary: Vocabulary) -> Bool[ArrayLike, ""]:
        return NATURAL.holds(self.least)

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> None:
        return None

    def process(
        self, state: None, logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        can_go_on = (step.allowed & ~step.is_eos[None] & (logits > -jnp.inf)).any(axis=1)
        must_go_on = can_go_on & (step.length < self.least)
        return jnp.where(must_go_on[:, None] & step.is_eos[None], -jnp.inf, logits)

    def advance(self, state: None, tokens: Int[Array, "batch"]) -> None:
        return None


def logit_bias(biases: Mapping[int, Float[ArrayLike, ""]]) -> Processor:
    """Returns a processor that adds a number to the logit of each given token id.

    A bias of -inf forbids the token. No bias can allow a token that the constraint forbids. Up to 64 ids
    share one compiled program, and beyond that each power of two has its own.

    Example:
        >>> seven = jfsm.processors.logit_bias({params.vocabulary.tokens.index(b"7"): 100.0})
        >>> jfsm.generate(params, jfsm.regex("[0-9]"), "Pick: ", processors=[seven]).text
        '7'
        >>> jfsm.generate(params, jfsm.regex("[0-5]"), "Pick: ", processors=[seven]).text < "6"
        True
    """
    with raised_by("logit_bias"):
        if not isinstance(biases, Mapping):
            raise Error(f"`biases` must be a dict from token ids to numbers, not {reprlib.repr(biases)}.")
        for id_ in biases:
            if isinstance(id_, bool) or not isinstance(id_, numbers.Integral) or not 0 <= id_ < 2**31:
                raise Error(f"The keys of `biases` must be token ids, not {id_!r}.")
        try:  # All at once, since there may be one for every token.
            values = _BIAS.read("biases", list(biases.values()), len(biases))
        except Error:
            values = [_BIAS.read(f"biases[{id_}]", value) for id_, value in biases.items()]
    padding = (0, round_up(len(values), _MIN_ENTRIES) - len(values))
    arrays = jnp if is_traced(values) else np
    return _LogitBias(
        np.pad(np.array(list(biases), np.int32), padding),
        arrays.pad(arrays.array(values, np.float32), padding),
    )


def min_tokens(count: Int[ArrayLike, ""]) -> Processor:
    """Returns a processor that forbids end-of-text until a row has `count` tokens, counting its thinking.

    It still allows end-of-text where no other token can follow, so list it after any processors that forbid
    tokens. A stop string can still end the row earlier.

    Example:
        >>> options = {"max_tokens": 8, "processors": [jfsm.processors.min_tokens(8)]}
        >>> int(jfsm.generate(params, jfsm.regex("[a-z ]+"), "Bye", **options).lengths)
        8
        >>> jfsm.generate(params, jfsm.regex("!"), "Bye", **options).text
        '!'
    """
    with raised_by("min_tokens"):
        return _MinTokens(NATURAL.read("count", count))
