"""The protocol that every constraint on a row follows."""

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
    """What a state means for its row. Each default is the least value, that of free text under way.

    XLA drops the fields that a program does not read.
    """

    distance: Counts = np.int32(0)  # the fewest tokens to a match, or `UNREACHABLE`
    exhausted: Flags = np.False_  # only end-of-text could follow
    ended: Flags = np.False_  # by an end-of-text id
    stopped: Flags = np.False_  # by a stop string
    constrained: Flags = np.False_
    item: Counts = np.int32(NO_ITEM)
    tag: Counts = np.int32(0)  # differs between rows that have the same text but not the same future
    taken: Counts = np.int32(NO_TOKEN)  # the prompt's last token, if the row begins by spelling it again
    text_start: Counts = np.int32(0)  # the bytes that come before `.text`
    marker_bytes: Counts = np.int32(0)  # those of the marker at their end
    cut_bytes: Counts = np.int32(0)  # those to leave out at the end of `.text`

    @property
    def matched(self) -> Flags:
        return self.distance == 0

    def for_rows(self, batch_size: int) -> "Status":
        """With a value for each row in every field."""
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
    """A part of a state that counts tokens. A token that a matcher is given in pieces counts once."""

    tokens: Int[Array, "batch"]


class Remainders(NamedTuple):
    """What is left of some tokens past a match: where it lies in `Spellings`, and its bytes."""

    place: Int[Array, "*slots"]
    size: Int[Array, "*slots"]


class LeadingMatcher(Matcher, Protocol):
    """A matcher that can come before another. Each token that runs past its match has a slot.

    `allowed` leaves those tokens out, since only the next matcher can judge them, and `advance` takes them.
    """

    def allowed(
        self, state: PyTree, tokens_left: Int[Array, "batch"] | None
    ) -> Bool[Array, "batch vocab"]: ...

    @property
    def may_be_crossed(self) -> bool: ...

    def slot(self, state: PyTree, tokens: Tokens) -> Int[Array, "batch n"]:
        """0 for a token that does not run past the match."""

    def remainders(self, prompts: int) -> Remainders:
        """Of shape [prompts or 1, slots]. Slot 0, and any other that is not used, has no bytes."""
