"""One step of decoding: process the logits, mask them, pick a token, and advance each row.

Sampling, scoring and beam search differ only in how they pick. `Rules` does the other three parts for all of
them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._trees import for_rows, repeat_rows, where_rows
from jfsm.decode.engine.logit_stats import likeliest
from jfsm.decode.model import read_logits
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.generation import RUNNING, Finish
from jfsm.matchers import Matcher, Status
from jfsm.processors import Chain, Step
from jfsm.processors.past_prompt import PastPrompt
from jfsm.tokens import UNREACHABLE, Vocabulary, is_among


class Cursor(NamedTuple):
    """Each row's position: the number of tokens written, and the states of its matcher and processors.

    Every leaf has a leading axis of rows. Nothing is shared between rows, so they can be reordered freely.
    """

    length: Int[Array, "batch"]
    matcher: PyTree
    processors: PyTree


class Candidates(NamedTuple):
    """The logits of the next token, at each stage. XLA keeps only those that are read."""

    raw: Float[Array, "batch logits"]
    processed: Float[Array, "batch vocab"]
    masked: Float[Array, "batch vocab"]
    allowed: Bool[Array, "batch vocab"] | None  # None if everything is


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rules:
    """Everything that decides which tokens a row may write and when it ends, apart from the sampler.

    The values are traced, so that other values run the same program.
    """

    matcher: Matcher
    processors: Chain | PastPrompt
    max_tokens: Int[Array | np.ndarray, "prompts"]
    # The most tokens that this loop writes in a row. If that is below `max_tokens`, an eager call resumes the
    # row in a larger loop.
    room: Int[Array, ""] | np.int32
    close_in_budget: bool = dataclasses.field(metadata={"static": True})
    vocabulary: Vocabulary = dataclasses.field(metadata={"static": True})
    writable: Bool[Array | np.ndarray, "vocab"] | None = None  # None unless the model suppresses some tokens

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Rules":
        matcher, processors = self.matcher.take(prompts), self.processors.take(prompts)
        return dataclasses.replace(
            self, matcher=matcher, processors=processors, max_tokens=self.max_tokens[prompts]
        )

    def limit(self, rows: int) -> Int[Array | np.ndarray, "rows"]:
        """The length at which each row is cut."""
        return for_rows(self.max_tokens.clip(max=self.room), rows)

    def start(self, prompts: Prompts, copies: int) -> tuple[Cursor, Bool[Array, "batch"]]:
        """The cursor of `copies` rows for each prompt, and which of them fail before their first token."""
        tokens, mask = jnp.asarray(prompts.tokens), jnp.asarray(prompts.mask)
        processors = self.processors.init(tokens, mask, len(self.vocabulary))
        cursor = Cursor(jnp.zeros(len(tokens), jnp.int32), self.matcher.init(len(tokens)), processors)
        failed = jnp.logical_or(prompts.invalid, self.status(cursor).distance == UNREACHABLE)
        return repeat_rows((cursor, failed), copies)

    def allowed(self, cursor: Cursor) -> Bool[Array, "batch vocab"] | None:
        left = jnp.subtract(for_rows(self.max_tokens, len(cursor.length)), cursor.length)
        allowed = self._allowed(cursor, left if self.close_in_budget else None)
        # On a GPU, XLA would otherwise gather the mask again for each kernel that reads it.
        return lax.platform_dependent(allowed, cuda=lax.optimization_barrier, default=lambda same: same)

    def candidates(self, cursor: Cursor, logits: Float[Array, "batch given"]) -> Candidates:
        """Applies the processors to the logits, and then the mask."""
        raw = read_logits(logits, len(cursor.length), self.vocabulary)
        allowed, known = self.allowed(cursor), raw[:, : len(self.vocabulary)]
        step = Step(cursor.length, jnp.ones(known.shape, bool) if allowed is None else allowed, self.is_eos())
        processed = self.processors.process(cursor.processors, known, step)
        return Candidates(raw, processed, mask_logits(processed, allowed), allowed)

    def advance(self, cursor: Cursor, token: Int[Array, "batch"], writes: Bool[Array, "batch"]) -> Cursor:
        """The cursor once the rows in `writes` have taken their token."""
        matcher = self.matcher.advance(cursor.matcher, token)
        processors = self.processors.advance(cursor.processors, token)
        return where_rows(writes, Cursor(cursor.length + 1, matcher, processors), cursor)

    def status(self, cursor: Cursor) -> Status:
        return self.matcher.status(cursor.matcher).for_rows(len(cursor.length))

    def finish(self, cursor: Cursor, failed: Bool[Array, "batch"]) -> Int[Array, "batch"]:
        """The first reason to finish that holds, or `RUNNING`."""
        status = self.status(cursor)
        reasons = {
            Finish.ERROR: failed,
            Finish.STOP: status.stopped,
            Finish.END: status.ended | status.exhausted,
            Finish.LENGTH: cursor.length >= self.limit(len(failed)),
        }
        finish = jnp.int32(RUNNING)
        for reason, holds in reversed(reasons.items()):
            finish = jnp.where(holds, np.int32(reason), finish)
        return finish

    def is_forced(self, cursor: Cursor, candidates: Candidates) -> Bool[Array, "batch"]:
        """Whether `close_in_budget` has masked the token that would otherwise be the likeliest."""
        if not self.close_in_budget:
            return jnp.zeros_like(cursor.length, bool)
        preferred, _ = likeliest(mask_logits(candidates.processed, self._allowed(cursor, None)))
        return candidates.masked[jnp.arange(len(preferred)), preferred] == -jnp.inf

    def is_eos(self) -> Bool[Array, "vocab"]:
        return is_among(jnp.arange(len(self.vocabulary), dtype=jnp.int32), self.vocabulary.eos_ids)

    @property
    def filler(self) -> int:
        """The id that fills a row up past its end."""
        return self.vocabulary.eos_ids[0] if self.vocabulary.eos_ids else 0

    def _allowed(
        self, cursor: Cursor, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"] | None:
        allowed = self.matcher.allowed(cursor.matcher, tokens_left)
        if self.writable is None:
            return allowed
        writable = jnp.broadcast_to(self.writable, (len(cursor.length), len(self.writable)))
        return writable if allowed is None else writable & allowed


def mask_logits(
    logits: Float[Array, "batch vocab"], allowed: Bool[Array, "batch vocab"] | None
) -> Float[Array, "batch vocab"]:
    return logits if allowed is None else jnp.where(allowed, logits, -jnp.inf)
