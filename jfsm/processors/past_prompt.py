"""Processors for a row that begins by spelling its prompt's last token again."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import where_rows
from jfsm.processors.chain import Chain
from jfsm.processors.processor import Step

_LEAST = -1e30  # in place of -inf, whose logsumexp has no gradient


class _PastPromptState(NamedTuple):
    owed: Int[Array, "batch"]  # bytes of the prompt that the row has yet to spell
    spent: Int[Array, "batch"]  # tokens that lay wholly in the prompt
    inner: PyTree


class PastPrompt(NamedTuple):
    """Shows `inner` the prompts as they were given, and keeps from it the tokens that lie wholly in them."""

    inner: Chain
    taken: Int[Array | np.ndarray, "prompts"]  # negative where no token was
    sizes: Int[Array, "vocab"]  # each token's bytes

    def init(
        self, tokens: Int[Array, "prompts width"], mask: Bool[Array, "prompts width"], vocab_size: int
    ) -> _PastPromptState:
        taken = jnp.asarray(self.taken)
        is_healed = taken >= 0
        given = where_rows(
            is_healed,
            (jnp.column_stack([tokens, taken]), jnp.column_stack([mask, is_healed])),
            (jnp.pad(tokens, ((0, 0), (1, 0))), jnp.pad(mask, ((0, 0), (1, 0)))),
        )
        owed = jnp.where(is_healed, self.sizes[taken], 0).astype(jnp.int32)
        return _PastPromptState(owed, jnp.zeros_like(owed), self.inner.init(*given, vocab_size))

    def process(
        self, state: _PastPromptState, logits: Float[Array, "batch vocab"], step: Step
    ) -> Float[Array, "batch vocab"]:
        processed = self.inner.process(state.inner, logits, step._replace(length=step.length - state.spent))
        # The tokens that the processors do not see keep their raw share of the probability. So a shift of all
        # the logits changes nothing, and a strong bias for "Yes" still brings the space before it.
        shift = logsumexp(processed.clip(_LEAST), axis=1) - logsumexp(logits.clip(_LEAST), axis=1)
        return jnp.where(_fits(self.sizes[None], state.owed[:, None]), logits + shift[:, None], processed)

    def advance(self, state: _PastPromptState, tokens: Int[Array, "batch"]) -> _PastPromptState:
        size = self.sizes[tokens]
        within = _PastPromptState(state.owed - size, state.spent + 1, state.inner)
        past = _PastPromptState(
            jnp.zeros_like(state.owed), state.spent, self.inner.advance(state.inner, tokens)
        )
        return where_rows(_fits(size, state.owed), within, past)

    def take(self, prompts: Int[Array | np.ndarray, "rows"]) -> "PastPrompt":
        return self._replace(taken=self.taken[prompts])


def _fits(size: Int[Array, "..."], owed: Int[Array, "..."]) -> Bool[Array, "..."]:
    return (size > 0) & (size <= owed)
