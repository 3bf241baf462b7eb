"""The `Guesser` protocol, for a source of draft tokens in speculative decoding.

The model checks every guess. So a guesser changes how many passes a row takes, but never what it writes.
"""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm.decode.engine.step import Cursor

if TYPE_CHECKING:
    from jfsm.decode.engine.request import Request
    from jfsm.decode.engine.rows import Rows

NO_GUESS = -1
# Guessers pack a token into this many bits of an integer. A larger id is only guessed wrongly.
TOKEN_BITS = 21
RECENT = 4  # how many of the tokens before a position a guesser is shown


class Node(NamedTuple):
    """A position at which a token is picked: the end of a row, or the end of some guesses after it."""

    length: Int[Array, "batch *nodes"]  # of the row, had it written those guesses
    recent: Int[Array, "batch *nodes recent"]  # the tokens before it, in order
    state: Int[Array, "batch *nodes"]  # the state of the row's constraint there
    choices: Int[Array, "batch *nodes"]  # how many tokens its mask allows, or 0 if that was not counted
    longest: Int[Array, "batch *nodes"]  # the allowed token with the most bytes, or the first such


class Question(NamedTuple):
    """Asks a guesser for each row's next token: first at depth 0, and again after each guess of a draft."""

    node: Node
    depth: Int[Array, ""]
    cursor: Cursor
    allowed: Bool[Array, "batch vocab"] | None
    uniforms: Float[Array, "batch 2"]  # the random numbers with which the model will pick


class Proposals(NamedTuple):
    """A guesser's candidates for the next token.

    The engine drops those that the mask forbids. It measures an acceptance rate for each *kind*, a number
    below the guesser's `kinds`, so proposals that are about equally reliable should share one.
    """

    tokens: Int[Array, "batch proposals"]  # or `NO_GUESS`
    kinds: Int[Array, "batch proposals"]
    # The chance that each is right, which is used until its kind has been tried often enough.
    priors: Float[Array, "batch proposals"]


class Outcome(NamedTuple):
    """What the model picked at every node of one pass, including the nodes after a wrong guess."""

    nodes: Node
    picks: Int[Array, "batch nodes"]  # or `NO_GUESS`
    is_written: Bool[Array, "batch nodes"]
    changes_state: Bool[Array, "batch nodes"]  # known only for the picks that were written


class Guesser(Protocol):
    """A pytree that proposes tokens. It may have two kinds of state.

    `memory` is shared by all the rows of a call, and lasts through it. `own` has a leading axis of rows, and
    follows the rows that are in the batch. The default methods are those of a guesser that needs neither.
    """

    @property
    def kinds(self) -> int: ...

    def propose(
        self, memory: PyTree, own: PyTree, request: "Request", question: Question
    ) -> tuple[Proposals, PyTree]:
        """Returns the proposals, and a new `own`, which is passed back at the draft's next depth."""

    def new_memory(self) -> PyTree:
        """Returns an empty memory, whose size must not depend on the number of rows."""
        return None

    def learn(self, memory: PyTree, outcome: Outcome) -> PyTree:
        return memory

    def new_rows(self, request: "Request", rows: "Rows") -> PyTree:
        """Returns the `own` of rows that have read nothing yet."""
        return None

    def enter(
        self, own: PyTree, request: "Request", rows: "Rows", enters: Bool[Array, "batch"] | None
    ) -> PyTree:
        """Reads the prompt and the output so far of each row in `enters`, or of all if that is None."""
        return own

    def follow(self, own: PyTree, tokens: Int[Array, "batch n"], counts: Int[Array, "batch"]) -> PyTree:
        """Updates `own` after a pass in which each row wrote the first `counts` of its `tokens`."""
        return own
