"""Runs one matcher after another, such as the free text of `think_until` and then the answer.

One token can hold both the end of the first matcher's text and the start of the second's, as " Paris" does
after the marker "Answer: ". Such a token *crosses*, and the part past the first match, "Paris", is its
*remainder*. Before the loop, `with_crossings` gives every remainder to the second matcher and stores the
state that it leads to. A step then only looks that state up, so any matcher can come second.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, PyTree

from jfsm._trees import repeat_rows, where_rows
from jfsm.matchers.matcher import EVERY_TOKEN, Count, LeadingMatcher, Matcher, Remainders, Status
from jfsm.tokens import UNREACHABLE, Spellings, Stack, Suffixes, Vocabulary, spellings, suffixes

# A state is stored for each of some 100,000 tokens, so their stacks are cut to this many levels.
_ENTRY_LEVELS = 8


class _EntryStates(NamedTuple):
    """The second matcher's state after the remainder of each crossing token, and its distance to a match."""

    state: PyTree  # The leaves begin with [prompts or 1, slots].
    distance: Int[Array, "prompts slots"]


class Then(NamedTuple):
    """Follows `first` up to its first match, and `second` from the next byte on.

    Crossing tokens are allowed only after `with_crossings` has filled in `entries`. The distance to a match
    assumes that no token crosses, so it may be one token too long, but it is never too short.
    """

    first: LeadingMatcher
    second: Matcher
    entries: _EntryStates | None = None

    def init(self, prompts: int) -> PyTree:
        return self.first.init(prompts), self.second.init(prompts)

    def allowed(self, state: PyTree, tokens_left: Int[Array, "batch"] | None) -> Bool[Array, "batch vocab"]:
        in_first, after = self._is_in_first(state), self.second.allowed(state[1], tokens_left)
        before = functools.partial(self._allowed_in_first, state, tokens_left)

        def if_needed() -> Bool[Array, "batch vocab"]:
            return lax.cond(in_first.any(), before, lambda: jnp.zeros(jax.eval_shape(before).shape, bool))

        # A GPU would wait for the host at a branch, which takes longer than the work that it saves.
        mask = lax.platform_dependent(cuda=before, default=if_needed)
        return jnp.where(in_first[:, None], mask, True if after is None else after)

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        (first, second), in_first = state, self._is_in_first(state)
        entered = second
        if self.entries is not None:
            at = self._prompt(len(tokens)), self.first.slot(first, tokens[:, None])[:, 0]
            entered = jax.tree.map(
                lambda leaf, like: _padded(leaf[at], like.shape), self.entries.state, second
            )
        return (
            where_rows(in_first, self.first.advance(first, tokens), first),
            where_rows(in_first, entered, self.second.advance(second, tokens)),
        )

    def status(self, state: PyTree) -> Status:
        first, second = self.first.status(state[0]), self.second.status(state[1])
        return second._replace(
            distance=first.distance + jnp.minimum(second.distance, UNREACHABLE - first.distance),
            exhausted=first.matched & second.exhausted,
            item=jnp.where(first.matched, second.item, Status().item),
            tag=jnp.where(first.matched, second.tag, ~first.tag),
            text_start=first.text_start + second.text_start,
            taken=first.taken,
            marker_bytes=first.marker_bytes + second.marker_bytes,
        )

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> "Then":
        entries = jax.tree.map(lambda leaf: leaf if len(leaf) == 1 else leaf[prompts], self.entries)
        return Then(self.first.take(prompts), self.second.take(prompts), entries)

    def _allowed_in_first(
        self, state: PyTree, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]:
        first, second = state
        spare = None if tokens_left is None else tokens_left - self.second.status(second).distance
        mask = self.first.allowed(first, spare)
        if self.entries is None:
            return mask
        slot = self.first.slot(first, EVERY_TOKEN)
        distance = self.entries.distance[self._prompt(len(mask))[:, None], slot]
        return mask | (distance < (UNREACHABLE if tokens_left is None else tokens_left[:, None]))

    def _is_in_first(self, state: PyTree) -> Bool[Array, "batch"]:
        return jnp.asarray(~self.first.status(state[0]).matched)

    def _prompt(self, rows: int) -> Int[Array, "rows"]:
        """Returns, for each row, the index of its prompt in `entries`."""
        assert self.entries is not None
        prompts = len(self.entries.distance)
        return jnp.arange(prompts, dtype=jnp.int32).repeat(rows // prompts)


def _shortened(node: PyTree) -> PyTree:
    return node.shortened(_ENTRY_LEVELS) if isinstance(node, Stack) else node


def _padded(leaf: Array, shape: tuple[int, ...]) -> Array:
    return (
        leaf
        if leaf.shape == shape
        else jnp.pad(leaf, [(0, n - own) for n, own in zip(shape, leaf.shape, strict=True)])
    )


def with_crossings(matcher: Matcher, prompts: int, vocabulary: Vocabulary) -> Matcher:
    """Fills in the `entries` of every `Then` in the matcher, for a batch of this many prompts."""
    if not isinstance(matcher, Then):
        return matcher
    second = with_crossings(matcher.second, prompts, vocabulary)
    return _with_entries(matcher._replace(second=second), prompts, vocabulary)


def with_shared_crossings(then: Then, vocabulary: Vocabulary) -> Then:
    """Fills in one set of `entries` for any number of prompts.

    The prompts must have the same slots in the first matcher, and the same second matcher.
    """
    return _with_entries(then, 1, vocabulary)


def _with_entries(then: Then, prompts: int, vocabulary: Vocabulary) -> Then:
    if then.entries is not None or not then.first.may_be_crossed:
        return then
    return then._replace(entries=_enter(then, spellings(vocabulary), suffixes(vocabulary), prompts))


@functools.partial(jax.jit, static_argnames="prompts")
def _enter(then: Then, spellings: Spellings, suffixes: Suffixes, prompts: int) -> _EntryStates:
    """Spells each remainder in whole tokens, and advances the second matcher by those tokens."""
    remainders, second = then.first.remainders(prompts), then.second
    slots = remainders.size.shape[1]
    place, size = (jnp.broadcast_to(array, (prompts, slots)).ravel() for array in remainders)
    start = jax.tree.map(_shortened, second.init(prompts), is_leaf=lambda node: isinstance(node, Stack))
    start = repeat_rows(start, slots)

    def read_piece(carry: tuple[PyTree, Remainders]) -> tuple[PyTree, Remainders]:
        state, (place, size) = carry
        piece = suffixes.piece[place]
        taken = jnp.where(size > 0, spellings.size[piece], 0)
        return where_rows(size > 0, second.advance(state, piece), state), Remainders(
            place + taken, size - taken
        )

    def counted_once(before: PyTree, after: PyTree) -> PyTree:
        return Count(before.tokens + (size > 0)) if isinstance(before, Count) else after

    state, crosses = start, size > 0
    if jax.tree.leaves(second):  # A matcher without arrays reads no text.
        crosses &= suffixes.pieces[place] != UNREACHABLE
        carry = start, Remainders(place, jnp.where(crosses, size, 0))
        state, _ = lax.while_loop(lambda carry: carry[1].size.any(), read_piece, carry)
        state = jax.tree.map(counted_once, start, state, is_leaf=lambda node: isinstance(node, Count))
    entries = _EntryStates(state, jnp.where(crosses, second.status(state).distance, UNREACHABLE))
    return jax.tree.map(lambda leaf: leaf.reshape(prompts, slots, *leaf.shape[1:]), entries)
