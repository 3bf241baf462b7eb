"""Ends a row at an end-of-text token. Every call has this matcher, with or without a constraint."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm.matchers.matcher import Status
from jfsm.tokens import is_among


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EndOfText:
    """Allows everything, and ends a row at one of these ids."""

    eos_ids: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def init(self, prompts: int) -> Bool[Array, "prompts"]:
        return jnp.zeros(prompts, bool)

    def allowed(self, state: Bool[Array, "batch"], tokens_left: Int[Array, "batch"] | None) -> None:
        return None

    def advance(self, state: Bool[Array, "batch"], tokens: Int[Array, "batch"]) -> Bool[Array, "batch"]:
        return state | is_among(tokens, self.eos_ids)

    def status(self, state: Bool[Array, "batch"]) -> Status:
        return Status(ended=state)

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "EndOfText":
        return self
