"""Beams as rows of arrays: the same number for each prompt, one prompt after another."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, UInt32

from jfsm.decode.engine.rows import Rows
from jfsm.decode.engine.step import Rules
from jfsm.decode.search.text_digest import Digest


class Beams(NamedTuple):
    rows: Rows
    digest: Digest
    score: Float[Array, "prompts n"]  # -inf in an empty slot

    def flat(self, index: Int[Array, "prompts k"]) -> Int[Array, "prompts*k"]:
        """The rows of the beams at these places among each prompt's own."""
        firsts = jnp.arange(0, self.score.size, self.score.shape[1], dtype=jnp.int32)
        return (firsts[:, None] + index.astype(jnp.int32)).ravel()

    def take(self, index: Int[Array, "prompts k"]) -> "Beams":
        flat = self.flat(index)
        rows, digest = jax.tree.map(lambda leaf: leaf[flat], (self.rows, self.digest))
        return Beams(rows, digest, jnp.take_along_axis(self.score, index, axis=1))

    def by_prompt(self, values: Array) -> Array:
        """Reshapes a leading axis of rows to [prompts, beams]."""
        return values.reshape(*self.score.shape, *values.shape[1:])

    def only(self, kept: Bool[Array, "prompts n"]) -> "Beams":
        return self._replace(score=jnp.where(kept, self.score, -jnp.inf))

    def texts(self, tag: Int[Array, "rows"]) -> "Texts":
        return Texts(self.by_prompt(jnp.column_stack([self.digest.sums, tag.astype(jnp.uint32)])), self.score)


class Texts(NamedTuple):
    key: UInt32[Array, "prompts n 4"]  # the digest, and a tag that tells apart items with the same text
    score: Float[Array, "prompts n"]

    def is_beaten_by(self, others: "Texts") -> Bool[Array, "prompts n others"]:
        """For each pair, whether the other beam has the same text and at least this beam's score."""
        lanes = (self.key[:, :, None, lane] == others.key[:, None, :, lane] for lane in range(4))
        return functools.reduce(jnp.logical_and, lanes, self.score[:, :, None] <= others.score[:, None, :])

    def repeats(self) -> Bool[Array, "prompts n"]:
        """Whether an earlier beam has the same text. The beams must be sorted by falling score."""
        return jnp.tril(self.is_beaten_by(self), -1).any(axis=2)


def joined(groups: list[Beams]) -> Beams:
    def join(*leaves: Array) -> Array:
        both = jnp.concatenate([group.by_prompt(leaf) for group, leaf in zip(groups, leaves, strict=True)], 1)
        return both.reshape(sum(map(len, leaves)), *both.shape[2:])

    rows, digest = jax.tree.map(join, *((group.rows, group.digest) for group in groups))
    return Beams(rows, digest, jnp.hstack([group.score for group in groups]))


def best_distinct(beams: Beams, count: int, rules: Rules) -> Beams:
    """The best texts of each prompt, each with its best tokenisation."""
    texts = beams.texts(rules.status(beams.rows.cursor).item)
    score, order = lax.top_k(beams.score, beams.score.shape[1])
    repeats = Texts(jnp.take_along_axis(texts.key, order[..., None], axis=1), score).repeats()
    score, kept = lax.top_k(jnp.where(repeats, -jnp.inf, score), count)
    return beams.take(jnp.take_along_axis(order, kept, axis=1))._replace(score=score)
