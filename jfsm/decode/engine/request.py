"""What the compiled programs are given."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, Key

from jfsm.decode.engine.randomness import row_keys
from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.engine.step import Rules
from jfsm.decode.model import Past, Prompts
from jfsm.matchers import bridged


class Request(NamedTuple):
    """What a call asks for. All of it is traced, so that other values run the same program."""

    prompts: Prompts
    rules: Rules
    sampler: Sampler
    key: Key[Array, "*#prompts"] | None
    past: Past | None = None
    real: Int[Array, ""] | np.int32 | None = None  # how many prompts count, if the last only fill a shape up

    def with_row_keys(self) -> "Request":
        """With a key for each prompt, as `take` needs."""
        return self if self.key is None else self._replace(key=row_keys(self.key, len(self.prompts.tokens)))

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Request":
        """The request of these prompts alone."""
        matcher, processors = self.rules.matcher.take(prompts), self.rules.processors.take(prompts)
        rules = dataclasses.replace(self.rules, matcher=matcher, processors=processors)
        sampler, key = jax.tree.map(lambda x: x[prompts] if x.ndim else x, (self.sampler, self.key))
        return Request(self.prompts.take(prompts), rules, sampler, key, self.past and self.past.take(prompts))

    def for_batch(self) -> "Request":
        """Does the work before the loop that takes too much memory for more than a batch."""
        matcher = bridged(self.rules.matcher, len(self.prompts.tokens), self.rules.vocabulary)
        return self._replace(rules=dataclasses.replace(self.rules, matcher=matcher))


class Drafting(NamedTuple):
    tokens: int = 0  # the guesses that a pass checks
    cost: float | None = None  # of such a pass, in plain ones. If set, passes that would not pay are plain.
    unroll: bool = False  # so that an accelerator runs no loop inside the step


class Sizes(NamedTuple):
    """The static part of a call."""

    capacity: int  # the room for new tokens
    samples: int | None = None
    top: int = 0  # how many of the likeliest tokens to report at each place
    chunks: tuple[int, ...] = ()  # the tokens of a prompt that a pass may read, most first. None: `prefill`.
    max_len: int | None = None  # of the cache, if that is not the prompts' width plus the capacity
    drafting: Drafting = Drafting()
    slots: int | None = None  # how many rows run at once, if not all of them
    staged: int = 0  # with `slots`: how many prompts are read at once
    keep_cache: bool = False
    stages: tuple[int, ...] = ()  # the shorter lengths that the cache has first, from the present one on

    def cache_length(self, prompts: Prompts) -> int:
        return self.max_len or prompts.tokens.shape[1] + self.capacity

    def stage_length(self, prompts: Prompts) -> int:
        return self.stages[0] if self.stages else self.cache_length(prompts)

    def next_stage(self) -> "Sizes":
        return self._replace(stages=self.stages[1:])
