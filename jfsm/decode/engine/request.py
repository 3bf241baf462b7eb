"""What the compiled programs are given."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, Key

from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.engine.step import Rules
from jfsm.decode.model import Prompts


class Request(NamedTuple):
    """What a call asks for. All of it is traced, so that other values run the same program."""

    prompts: Prompts
    rules: Rules
    sampler: Sampler
    key: Key[Array, "*#prompts"] | None

    def take(self, prompts: Int[np.ndarray, "prompts"]) -> "Request":
        """Of a request on the host, with a key for each prompt: the request of these prompts alone."""
        matcher, processors = self.rules.matcher.take(prompts), self.rules.processors.take(prompts)
        rules = dataclasses.replace(self.rules, matcher=matcher, processors=processors)
        sampler, key = jax.tree.map(lambda x: x[prompts] if x.ndim else x, (self.sampler, self.key))
        return Request(self.prompts.take(prompts), rules, sampler, key)


class Sizes(NamedTuple):
    """The static part of a call."""

    capacity: int  # the room for new tokens
    samples: int | None = None
    top: int = 0  # how many of the likeliest tokens to report at each place
