"""The arguments of the compiled programs: a traced `Request`, and the static `Sizes`."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree, UInt32

from jfsm.decode.engine.guesser import Guesser
from jfsm.decode.engine.reading import Past
from jfsm.decode.engine.sampling import Sampler
from jfsm.decode.engine.step import Rules
from jfsm.decode.prompts import Prompts
from jfsm.decode.results.generation import Generation
from jfsm.matchers import with_crossings


class Request(NamedTuple):
    """What a call asks for. All of it is traced, so that other values run the same program."""

    prompts: Prompts  # whole, so that processors, healing and drafts know nothing of what is shared
    rules: Rules
    sampler: Sampler
    keys: UInt32[Array | np.ndarray, "prompts 2"] | None
    unread: Int[Array | np.ndarray, "prompts"]  # the tokens at each prompt's end that `pasts` do not hold
    pasts: tuple[Past, ...] = ()
    written: Generation | None = None  # the output so far of resumed rows, each of which is a prompt here
    guessers: tuple[Guesser, ...] = ()
    learnt: PyTree = None  # what the guessers learnt in the call's earlier windows of prompts

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Request":
        """The request of these prompts alone."""
        each = jax.tree.map(lambda x: x[prompts] if x.ndim else x, (self.sampler, self.keys, self.unread))
        pasts = tuple(past.take(prompts) for past in self.pasts)
        own = self.prompts.take(prompts), self.rules.take(prompts), *each, pasts
        return Request._make((*own, None, self.guessers, None))

    def for_batch(self) -> "Request":
        """Works out the matcher's crossing tokens, as `matchers/then.py` describes.

        That takes memory for each prompt, so it is done only for the prompts that run at once.
        """
        matcher = with_crossings(self.rules.matcher, len(self.unread), self.rules.vocabulary)
        return self._replace(rules=dataclasses.replace(self.rules, matcher=matcher))


class Drafting(NamedTuple):
    """The settings of speculative decoding. With no `tokens`, it is off."""

    tokens: int = 0  # the guesses that a pass checks
    # The cost of a pass with guesses, counted in plain passes. If it is set, a draft is checked only when
    # that is expected to pay.
    cost: float | None = None
    is_tree: bool = False  # whether a pass checks a tree of guesses, and not only a chain
    # If set, a draft ends once no row's chain has a greater chance than this of being right.
    least_reach: float | None = None
    unroll: bool = False  # so that an accelerator runs no loop inside the step
    in_prefill: bool = False  # whether the pass that ends the prompts checks guesses too


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sizes:
    """The static part of a loop."""

    capacity: int  # the room for new tokens
    samples: int | None = None
    top: int = 0  # how many of the likeliest tokens to report at each place
    drafting: Drafting = dataclasses.field(default_factory=Drafting)
    keep_cache: bool = False

    @property
    def copies(self) -> int:
        return self.samples or 1
