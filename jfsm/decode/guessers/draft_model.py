"""Guesses with a smaller model, under the row's own processors, mask, sampler and random numbers.

The small model's cache holds only tokens that the row has really written. At each depth it reads the draft's
guesses again, and never commits them. That adds little to a pass, and the cache needs no way to roll back.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jfsm.decode.engine.guesser import NO_GUESS, Guesser, Proposals, Question
from jfsm.decode.engine.reading import read
from jfsm.decode.engine.request import Request
from jfsm.decode.engine.rows import Rows
from jfsm.decode.engine.sampling import sample
from jfsm.decode.model import AdaptedModel

_GRADES = 8  # a guess's kind is the draft model's probability for it, cut into this many grades


class _DraftCache(NamedTuple):
    cache: PyTree
    unread: Int[Array, "batch width"]  # what each row has just written, and during a draft, its guesses
    counts: Int[Array, "batch"]  # how many of those the row has really written


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DraftModel(Guesser):
    model: AdaptedModel
    max_len: int = dataclasses.field(metadata={"static": True})  # of its cache
    chunk: int = dataclasses.field(metadata={"static": True})  # prompt tokens that it reads in a pass
    width: int = dataclasses.field(metadata={"static": True})  # the most tokens that a row writes in a pass

    kinds = _GRADES

    def new_rows(self, request: Request, rows: Rows) -> _DraftCache:
        count = len(rows.finish)
        unread = jnp.zeros((count, self.width), jnp.int32)
        return _DraftCache(self.model.new_cache(count, self.max_len), unread, unread[:, 0])

    def enter(
        self, own: _DraftCache, request: Request, rows: Rows, enters: Bool[Array, "batch"] | None
    ) -> _DraftCache:
        """Reads the prompts of the rows that enter, each of which has picked one token.

        If all the rows enter at once, a prompt is read only once for all its samples.
        """
        tokens = jnp.asarray(request.prompts.tokens)
        lengths = jnp.sum(request.prompts.mask, axis=1, dtype=jnp.int32)
        if request.written is not None:
            tokens, lengths = jnp.hstack([tokens, request.written.tokens]), lengths + request.written.lengths

        def cache_of(prompts: Int[Array, "n"]) -> PyTree:
            empty = self.model.new_cache(len(prompts), self.max_len)
            return read(self.model, tokens[prompts], lengths[prompts], empty, (), self.chunk)[1]

        each_row, copies = jnp.arange(len(own.counts)), len(own.counts) // len(tokens)
        if enters is None:
            cache = self.model.take(cache_of(jnp.arange(len(tokens))), each_row // copies)
        else:
            cache = self.model.replace(own.cache, each_row, enters, cache_of)
        last = rows.history.token[each_row, rows.cursor.length - 1][:, None]
        counts = jnp.ones_like(own.counts) if enters is None else enters.astype(jnp.int32)
        return self.follow(own._replace(cache=cache), last, counts)

    def follow(
        self, own: _DraftCache, tokens: Int[Array, "batch n"], counts: Int[Array, "batch"]
    ) -> _DraftCache:
        unread = jnp.pad(jnp.maximum(tokens, 0), ((0, 0), (0, self.width - tokens.shape[1])))
        return _DraftCache(own.cache, unread, counts)

    def propose(
        self, memory: None, own: _DraftCache, request: Request, question: Question
    ) -> tuple[Proposals, _DraftCache]:
        is_latest = np.arange(self.width, dtype=np.int32)[None] == question.depth - 1
        tokens = jnp.where(is_latest, question.node.recent[:, -1:], own.unread)
        hidden, extended = self.model.extend(tokens, own.cache, ())
        last = hidden[jnp.arange(len(tokens)), own.counts + question.depth - 1]
        masked = request.rules.candidates(question.cursor, self.model.logits(last[:, None])[:, 0]).masked
        draw = sample(masked, request.sampler, question.uniforms)
        is_sound = jnp.isfinite(draw.logprob)
        chance = jnp.where(is_sound, jnp.exp(draw.logprob), 0.0)
        kind = jnp.minimum((chance * _GRADES).astype(jnp.int32), _GRADES - 1)
        proposal = Proposals(jnp.where(is_sound, draw.token, NO_GUESS), kind, (1 + chance) / 2)
        own = _DraftCache(self.model.commit(extended, own.counts), tokens, jnp.zeros_like(own.counts))
        return jax.tree.map(lambda leaf: leaf[:, None], proposal), own
