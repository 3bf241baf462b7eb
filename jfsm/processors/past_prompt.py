"""Hides token healing from the processors. A healed row begins by rewriting its prompt's last token."""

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
    spent: Int[Array, "batch"]  # generated tokens that only repeated the prompt's end
    inner: PyTree


class PastPrompt(NamedTuple):
    """Shows `inner` the prompts as they were given, and hides the tokens that only repeat a prompt's end."""

    inner: Chain
    taken: Int[Array | np.ndarray, "prompts"]  # the token that healing removed, or negative if none
    sizes: Int[Array, "vocab"]  # the number of bytes in each token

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
        # Tokens that only repeat the prompt's end keep the probability that the model gave them. Otherwise
        # a strong bias for "Yes" would suppress the space that must be written before it.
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
