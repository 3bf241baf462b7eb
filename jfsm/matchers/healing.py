"""Token healing: lets the first generated token span the end of the prompt.

The prompt "Answer: " ends in the token " ", but the model has seen " Paris" far more often than " " followed
by "Paris". So jfsm takes the last token off the prompt, and this matcher makes the row begin with that
token's bytes. The model can then write " Paris", and the constraint sees "Paris".
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jfsm._trees import for_rows
from jfsm.matchers.matcher import EVERY_TOKEN, NO_TOKEN, Matcher, Remainders, Status, Tokens
from jfsm.matchers.then import Then
from jfsm.tokens import UNREACHABLE, Spellings, Suffixes


class _HealingState(NamedTuple):
    """The suffix of the taken token that a row has still to write."""

    place: Int[Array, "batch"]  # Where the suffix starts in `Spellings`. It is valid only if `left` > 0.
    left: Int[Array, "batch"]  # Its size in bytes, or -1 after a token that does not match it.


class Healing(NamedTuple):
    """Matches the bytes of the token that was taken from each prompt, in any tokenisation.

    It is a `LeadingMatcher`, so the last token may go on past those bytes. Each prompt has its own slots, for
    the tokens that can run past its taken token.
    """

    taken: Int[Array | np.ndarray, "prompts"]  # `NO_TOKEN` for a prompt that is not healed
    must_cross: Bool[Array | np.ndarray, "prompts"]  # whether the first token must run past the taken one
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
        """Returns a crossing token's slot.

        `index` is the token's position among those that begin with the `left` bytes still to be written.
        """
        return self.suffixes.first_slot[left] + index

    def _after(self, state: _HealingState, tokens: Tokens) -> _HealingState:
        """Returns the state after each token. A token that runs past the taken one counts as a mismatch."""
        extensions, size = self.suffixes.extensions[tokens], self.spellings.size[tokens]
        prefix = self.suffixes.prefix[state.place][:, None]
        fits = (extensions[..., 0] <= prefix) & (prefix < extensions[..., 1]) & (state.left[:, None] > 0)
        return _HealingState(state.place[:, None] + size, jnp.where(fits, state.left[:, None] - size, -1))

    def _distance(self, state: _HealingState) -> Int[Array, "..."]:
        pieces = jnp.where(state.left > 0, self.suffixes.pieces[state.place], 0)
        return jnp.where(state.left < 0, UNREACHABLE, pieces)


class SharedHealing(Healing):
    """`Healing` with one set of slots for all the prompts, which takes less memory in a large batch.

    There is a slot for every way to cut any token in two, numbered by the cut's place in `Spellings`. That is
    about nine times as many slots as `Healing` has for one prompt.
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
    """Returns the matcher that comes after healing, and its state, or both as they are without healing.

    Nearly every row is past healing after its first token.
    """
    if isinstance(matcher, Then) and isinstance(matcher.first, Healing):
        return matcher.second, state[1]
    return matcher, state
