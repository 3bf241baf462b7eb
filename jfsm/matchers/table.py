"""Adapts a `TokenFSM` to the `Matcher` protocol."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Int

from jfsm._trees import where_rows
from jfsm.automata import ENDED
from jfsm.matchers.matcher import Status
from jfsm.tokens import State, TokenFSM, is_constrained, stacked_rows


class Table(NamedTuple):
    fsm: TokenFSM

    def init(self, prompts: int) -> State:
        return self.fsm.init(prompts)

    def allowed(self, state: State, tokens_left: Int[Array, "batch"] | None) -> Bool[Array, "batch vocab"]:
        return self.fsm.allowed(state, tokens_left=tokens_left)

    def advance(self, state: State, tokens: Int[Array, "batch"]) -> State:
        following = self.fsm.advance(state, tokens)
        # After end-of-text a row stays in its accepting state, since that state says which item it spelled.
        return where_rows(following.position == ENDED, state, following)

    def status(self, state: State) -> Status:
        return Status(
            distance=self.fsm.distance(state),
            exhausted=self.fsm.exhausted(state),
            constrained=is_constrained(self.fsm, state),
            item=self.fsm.item(state),
            tag=state.position,
        )

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Table":
        return self if stacked_rows(self.fsm) is None else Table(self.fsm[prompts])
