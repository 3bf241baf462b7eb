"""Token healing: a row begins by spelling the bytes of a token that was taken from its prompt."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jfsm._trees import for_rows
from jfsm.matchers.matcher import EVERY_TOKEN, NO_TOKEN, Matcher, Remainders, Status, Tokens
from jfsm.matchers.then import Then
from jfsm.tokens import UNREACHABLE, Spellings, Suffixes


class _HealingState(NamedTuple):
    """The suffix of the token that a row has yet to spell."""

    place: Int[Array, "batch"]  # It means nothing unless some bytes are left.
    left: Int[Array, "batch"]  # bytes, or -1 after a token that spelled something else


class Healing(NamedTuple):
    """Matches the bytes of one token, in any tokens. It is an `LeadingMatcher`, so the last may run on.

    Each prompt has slots for the tokens that can run past its own.
    """

    taken: Int[Array | np.ndarray, "prompts"]  # or `NO_TOKEN`
    must_cross: Bool[
        Array | np.ndarray, "prompts"
    ]  # The first token must run on past the one that was taken.
    spellings: Spellings
    suffixes: Suffixes

    def init(self, prompts: int) -> _HealingState:
        size = jnp.where(self.taken == NO_TOKEN, 0, self.spellings.size[self.taken])
        return _HealingState(self.spellings.start[self.taken], size)

    def allowed(
        self, state: _HealingState, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]:
        after = self._distance(self._after(state, EVERY_TOKEN))
        fits = after < (UNREACHABLE if tokens_left is None else tokens_left[:, None])
        return fits & ~jnp.repeat(self.must_cross, len(fits) // len(self.taken))[:, None]

    def advance(self, state: _HealingState, tokens: Int[Array, "batch"]) -> _HealingState:
        place, left = self._after(state, tokens[:, None])
        left = jnp.where(self.slot(state, tokens[:, None]) > 0, 0, left)
        return _HealingState(place[:, 0], left[:, 0])

    def status(self, state: _HealingState) -> Status:
        taken, size = for_rows((self.taken, self.init(len(self.taken)).left), len(state.left))
        return Status(self._distance(state), tag=state.left, taken=taken, text_start=size)

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> Self:
        return self._replace(taken=self.taken[prompts], must_cross=self.must_cross[prompts])

    @property
    def may_be_crossed(self) -> bool:
        return True

    def slot(self, state: _HealingState, tokens: Tokens) -> Int[Array, "batch n"]:
        low, high = self.suffixes.longer[state.place].T[:, :, None]
        rank, left = self.suffixes.rank[tokens], state.left[:, None]
        return jnp.where((left > 0) & (low <= rank) & (rank < high), self._slot(tokens, left, rank - low), 0)

    def remainders(self, prompts: int) -> Remainders:
        suffixes, whole, owed = self.suffixes, self.init(prompts), self.suffixes.slot_size[None]
        longer = suffixes.longer[(whole.place + whole.left)[:, None] - owed]
        rank = longer[..., 0] + jnp.arange(owed.size, dtype=jnp.int32)[None] - suffixes.first_slot[owed]
        token = suffixes.by_rank[rank]
        is_used = (owed > 0) & (owed <= whole.left[:, None]) & (rank < longer[..., 1])
        return Remainders(
            self.spellings.start[token] + owed, jnp.where(is_used, self.spellings.size[token] - owed, 0)
        )

    def _slot(
        self, tokens: Tokens, left: Int[Array, "batch 1"], index: Int[Array, "batch n"]
    ) -> Int[Array, "batch n"]:
        """`index` is a token's among those that begin with the `left` bytes that are owed."""
        return self.suffixes.first_slot[left] + index

    def _after(self, state: _HealingState, tokens: Tokens) -> _HealingState:
        """After tokens that do not run on."""
        extensions, size = self.suffixes.extensions[tokens], self.spellings.size[tokens]
        prefix = self.suffixes.prefix[state.place][:, None]
        fits = (extensions[..., 0] <= prefix) & (prefix < extensions[..., 1]) & (state.left[:, None] > 0)
        return _HealingState(state.place[:, None] + size, jnp.where(fits, state.left[:, None] - size, -1))

    def _distance(self, state: _HealingState) -> Int[Array, "..."]:
        pieces = jnp.where(state.left > 0, self.suffixes.pieces[state.place], 0)
        return jnp.where(state.left < 0, UNREACHABLE, pieces)


class SharedHealing(Healing):
    """All the prompts share a slot for each way to cut any token in two, which is its place in `Spellings`.

    There are about nine times as many as `Healing` has for one prompt.
    """

    def remainders(self, prompts: int) -> Remainders:
        place = jnp.arange(len(self.suffixes.size), dtype=jnp.int32)
        is_used = (place > 0) & (self.taken != NO_TOKEN).any()
        return Remainders(place[None], jnp.where(is_used, self.suffixes.size, 0)[None])

    def _slot(
        self, tokens: Tokens, left: Int[Array, "batch 1"], index: Int[Array, "batch n"]
    ) -> Int[Array, "batch n"]:
        return self.spellings.start[tokens] + left


def past_healing(matcher: Matcher, state: PyTree) -> tuple[Matcher, PyTree]:
    """The matcher that follows the prompt's end, and its state. Nearly every row gets there in one token."""
    if isinstance(matcher, Then) and isinstance(matcher.first, Healing):
        return matcher.second, state[1]
    return matcher, state
