"""Scores the guessers' proposals by how often the model has accepted similar ones in this call.

Each proposal has a *kind*, such as "copied from the prompt after a match of 8 bytes". The call counts the
hits and tries of every kind. A proposal's chance is its kind's hit rate, smoothed towards the prior that its
guesser gave.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jfsm.decode.engine.guesser import NO_GUESS, TOKEN_BITS, Proposals

# Tokens are also counted by their rank among those proposed for one position, and by their score, cut into
# grades.
_RANKS, _GRADES = 4, 8
_FULL_SCORE = (1 << 31 - TOKEN_BITS) - 1
_PRIOR_TRIES = 3.0  # A prior weighs as much as this many tries.
# Each try scales the earlier counts by this, so that the rates follow a run whose rows change.
_DECAY = np.float32(0.995)


class ScoredProposals(NamedTuple):
    """The proposals for one position, each with a score.

    A sort key holds the score in its high bits and the token in its low bits, so `max` finds the best score
    and its token at once.
    """

    sort_keys: Int[Array, "*places proposals"]  # or `NO_GUESS`
    kinds: Int[Array, "*places proposals"]

    @property
    def tokens(self) -> Int[Array, "*places proposals"]:
        return token_of(self.sort_keys)

    @property
    def ranks(self) -> Int[Array, "*places proposals"]:
        """Each proposal's rank by score among the distinct tokens, or -1 if it is empty or a repeat."""
        own, others, each = (
            self.sort_keys[..., None],
            self.sort_keys[..., None, :],
            np.arange(self.kinds.shape[-1]),
        )
        is_earlier = np.expand_dims(each[None] < each[:, None], tuple(range(own.ndim - 2)))
        is_first = (self.sort_keys != NO_GUESS) & ~((own == others) & is_earlier).any(axis=-1)
        return jnp.where(is_first, ((others > own) & is_first[..., None, :]).sum(-1, dtype=jnp.int32), -1)


def token_of(sort_keys: Int[Array, "*shape"]) -> Int[Array, "*shape"]:
    return jnp.where(sort_keys == NO_GUESS, NO_GUESS, sort_keys % (1 << TOKEN_BITS))


class AcceptanceRates(NamedTuple):
    """Hits and tries: a row for each kind of proposal, and then one for each pair of rank and grade."""

    hits_and_tries: Float[Array, "kinds 2"]

    @classmethod
    def new(cls, kinds: int) -> "AcceptanceRates":
        return cls(jnp.zeros((kinds + _RANKS * _GRADES, 2), jnp.float32))

    def scored(self, proposals: Proposals, counts: Sequence[int]) -> ScoredProposals:
        """Gives each proposed token one score, from all the guessers that proposed it.

        The proposals are in order of guesser, and `counts` says how many each made. A guesser's chance for a
        token is that of its best proposal of it. The guessers are then combined as if they were independent:
        chances of 0.5 and 0.5 give a score of 0.75.
        """
        tokens, kinds, priors = proposals
        # The barrier keeps XLA from working each proposal out again for every other.
        tokens, miss_chances = lax.optimization_barrier((tokens, 1 - self._chance(kinds, priors)))
        each = iter(
            [
                jnp.where(tokens == tokens[:, n, None], miss_chances[:, n, None], 1.0)
                for n in range(sum(counts))
            ]
        )
        by_guesser = [functools.reduce(jnp.minimum, [next(each) for _ in range(count)]) for count in counts]
        score = (_FULL_SCORE * (1 - functools.reduce(jnp.multiply, by_guesser))).astype(jnp.int32)
        return ScoredProposals(jnp.where(tokens == NO_GUESS, NO_GUESS, score << TOKEN_BITS | tokens), kinds)

    def chance(
        self, sort_keys: Int[Array, "*shape"], ranks: Int[Array, "*shape"] | int
    ) -> Float[Array, "*shape"]:
        """Estimates the chance that the model picks each token.

        Guessers are not independent, so the combined score is too high. It serves only as the prior for the
        hit rate of the tokens with the same rank and grade.
        """
        chance = self._chance(
            self._graded(sort_keys, ranks), _score(sort_keys) / jnp.maximum(ranks + 1, 1).astype(jnp.float32)
        )
        return jnp.where((sort_keys != NO_GUESS) & (ranks >= 0), chance, 0.0)

    def updated(
        self, scored: ScoredProposals, picks: Int[Array, "*places"], counts: Bool[Array, "*places"]
    ) -> "AcceptanceRates":
        """Adds a try for each proposal at the positions in `counts`, and a hit if it equals the pick."""
        ranks, is_hit = scored.ranks, scored.tokens == picks[..., None]
        kinds = jnp.stack([scored.kinds, self._graded(scored.sort_keys, ranks)])
        is_tried = jnp.stack([counts[..., None] & x for x in (scored.sort_keys != NO_GUESS, ranks >= 0)])
        outcomes = jnp.stack([is_tried & is_hit[None], is_tried], axis=-1).astype(jnp.float32)
        new = jnp.zeros_like(self.hits_and_tries).at[kinds].add(outcomes)
        return AcceptanceRates(_DECAY ** new[:, 1:] * self.hits_and_tries + new)

    def _graded(
        self, sort_keys: Int[Array, "*shape"], ranks: Int[Array, "*shape"] | int
    ) -> Int[Array, "*shape"]:
        grade = jnp.clip((_score(sort_keys) * _GRADES).astype(jnp.int32), 0, _GRADES - 1)
        return len(self.hits_and_tries) - (jnp.clip(ranks, 0, _RANKS - 1) + 1) * _GRADES + grade

    def _chance(self, kinds: Int[Array, "*shape"], priors: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        hits, tries = jnp.unstack(self.hits_and_tries[kinds], axis=-1)
        return (hits + _PRIOR_TRIES * priors) / (tries + _PRIOR_TRIES)


def _score(sort_keys: Int[Array, "*shape"]) -> Float[Array, "*shape"]:
    return (sort_keys >> TOKEN_BITS).astype(jnp.float32) / _FULL_SCORE
