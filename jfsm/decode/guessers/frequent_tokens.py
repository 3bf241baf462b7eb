"""Guesses the tokens that the model has picked most often in this call.

These guesses are weak, but they fill the leaves of a tree that no better guess takes.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jfsm.decode.engine.guesser import NO_GUESS, Guesser, Outcome, Proposals, Question
from jfsm.decode.engine.request import Request

_COMMONEST = 5
# Tokens are counted by their id modulo this. Frequent ones have low ids, so they seldom collide.
_BUCKETS = 1 << 12


class _Counts(NamedTuple):
    counts: Int[Array, "buckets"]
    commonest: Int[Array, "commonest"]  # or `NO_GUESS`


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FrequentTokens(Guesser):
    kinds = _COMMONEST

    def new_memory(self) -> _Counts:
        return _Counts(jnp.zeros(_BUCKETS, jnp.int32), jnp.full(_COMMONEST, NO_GUESS, jnp.int32))

    def propose(
        self, memory: _Counts, own: None, request: Request, question: Question
    ) -> tuple[Proposals, None]:
        ranks, shape = jnp.arange(_COMMONEST, dtype=jnp.int32), (len(question.uniforms), _COMMONEST)
        zipf = 0.1 / (ranks + 1).astype(jnp.float32)
        return Proposals(*(jnp.broadcast_to(x, shape) for x in (memory.commonest, ranks, zipf))), None

    def learn(self, memory: _Counts, outcome: Outcome) -> _Counts:
        picks = outcome.picks.ravel()
        counts = memory.counts.at[picks % _BUCKETS].add((picks != NO_GUESS).astype(jnp.int32))
        tokens = jnp.sort(jnp.concatenate([memory.commonest, picks]))
        is_first = (tokens != NO_GUESS) & (tokens != jnp.pad(tokens[:-1], (1, 0), constant_values=NO_GUESS))
        most, places = lax.top_k(jnp.where(is_first, counts[tokens % _BUCKETS], 0), _COMMONEST)
        return _Counts(counts, jnp.where(most > 0, tokens[places], NO_GUESS))
