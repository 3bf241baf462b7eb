"""The `Matcher` protocol, by which the engine follows every constraint on a row."""

from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from jfsm.tokens import NO_ITEM

NO_TOKEN = -1

# An index into arrays over the vocabulary. `EVERY_TOKEN` gives one row of them all, without a gather.
Tokens: TypeAlias = Int[Array, "batch n"] | tuple[None, slice]
EVERY_TOKEN: Tokens = None, slice(None)

# `Any` lets a field that a matcher leaves out be a NumPy scalar, which costs a program nothing.
Flags: TypeAlias = Bool[Array, "batch"] | Any
Counts: TypeAlias = Int[Array, "batch"] | Any


class Status(NamedTuple):
    """What a matcher's state says about its row.

    Each default is the field's least value, and describes free text that has not ended. A matcher sets only
    the fields that it knows. XLA drops the fields that a program does not read.
    """

    distance: Counts = np.int32(0)  # the fewest tokens to a match, or `UNREACHABLE`
    exhausted: Flags = np.False_  # only end-of-text could follow
    ended: Flags = np.False_  # the row has written an end-of-text id
    stopped: Flags = np.False_  # the row has written a stop string
    constrained: Flags = np.False_
    item: Counts = np.int32(NO_ITEM)
    tag: Counts = np.int32(0)  # differs between rows that have the same text but not the same future
    taken: Counts = np.int32(NO_TOKEN)  # the prompt's last token, if the row begins by spelling it again
    text_start: Counts = np.int32(0)  # the bytes that come before `.text`
    marker_bytes: Counts = np.int32(0)  # how many of those, at their end, are the marker of `think_until`
    cut_bytes: Counts = np.int32(0)  # the bytes to leave out at the end of `.text`

    @property
    def matched(self) -> Flags:
        return self.distance == 0

    def for_rows(self, batch_size: int) -> "Status":
        """Broadcasts every field to one value for each row."""
        return Status(*(jnp.broadcast_to(field, (batch_size,)) for field in self))


class Matcher(Protocol):
    """A pytree of arrays that follows rows token by token.

    Its state is a pytree whose leaves have a leading axis of rows, so that the engine can copy, reorder and
    freeze rows without knowing what they hold. The rows of one prompt lie together.
    """

    def init(self, prompts: int) -> PyTree:
        """The state before the first token, with one row for each prompt."""

    def allowed(
        self, state: PyTree, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"] | None:
        """The tokens that may come next, or None if this matcher never masks.

        With `tokens_left`, which counts the next token, only those after which a match still fits.
        """

    def advance(self, state: PyTree, tokens: Int[Array, "batch"]) -> PyTree:
        """The state after one more token in each row.

        Scoring and `Then` also give tokens that were not allowed. After one, `distance` is `UNREACHABLE`.
        """

    def status(self, state: PyTree) -> Status: ...

    def take(self, prompts: Int[Array | np.ndarray, "prompts"]) -> Self:
        """The matcher of these prompts alone. They may be traced, and may repeat."""


class Count(NamedTuple):
    """A count of tokens inside a matcher's state.

    `Then` gives a matcher the remainder of a crossing token as several tokens. It finds counts by this type,
    and raises each of them by only one.
    """

    tokens: Int[Array, "batch"]


class Remainders(NamedTuple):
    """The parts of some tokens that lie past a match: each one's place in `Spellings`, and its size."""

    place: Int[Array, "*slots"]
    size: Int[Array, "*slots"]


class LeadingMatcher(Matcher, Protocol):
    """A matcher that can be the first part of a `Then`.

    Some tokens complete its match and go on past it. It numbers those crossing tokens with *slots*. `allowed`
    leaves them out, since only the next matcher can judge their remainders, but `advance` accepts them.
    """

    def allowed(
        self, state: PyTree, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]: ...

    @property
    def may_be_crossed(self) -> bool: ...

    def slot(self, state: PyTree, tokens: Tokens) -> Int[Array, "batch n"]:
        """Returns each token's slot, or 0 for a token that does not run past the match."""

    def remainders(self, prompts: int) -> Remainders:
        """Returns each slot's remainder, in the shape [prompts or 1, slots].

        Slot 0 and the unused slots have a size of 0.
        """
