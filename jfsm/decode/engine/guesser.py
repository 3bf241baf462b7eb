"""The protocol of a source of guesses. A guess changes how many passes a row takes, never what it writes."""

from typing import TYPE_CHECKING, NamedTuple, Protocol

from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm.decode.engine.step import Cursor

if TYPE_CHECKING:
    from jfsm.decode.engine.request import Request
    from jfsm.decode.engine.rows import Rows

NO_GUESS = -1
TOKEN_BITS = 21  # Guessers keep a token in this many, beside other things. A larger id is guessed wrongly.
RECENT = 4  # tokens


class Node(NamedTuple):
    """A place at which a token is picked: a row's end, or the end of some guesses after it."""

    length: Int[Array, "batch *nodes"]  # of the row, had it written those guesses
    recent: Int[Array, "batch *nodes recent"]  # the tokens before it, in order
    state: Int[Array, "batch *nodes"]  # of its constraint
    choices: Int[Array, "batch *nodes"]  # how many tokens its mask allows, or 0 if that was not counted
    longest: Int[Array, "batch *nodes"]  # the first of those that have the most bytes


class Question(NamedTuple):
    """Asks each row's next token. A draft asks at depth 0, and then after each guess that it takes."""

    node: Node
    depth: Int[Array, ""]
    cursor: Cursor
    allowed: Bool[Array, "batch vocab"] | None
    uniforms: Float[Array, "batch 2"]  # with which the model will pick


class Proposals(NamedTuple):
    """The engine drops those that the mask forbids, and keeps a record of how each kind fares."""

    tokens: Int[Array, "batch proposals"]  # or `NO_GUESS`
    kinds: Int[Array, "batch proposals"]
    priors: Float[Array, "batch proposals"]  # the chance of each, until its kind has a record


class Outcome(NamedTuple):
    """What the model picked in one pass, also after guesses that were wrong."""

    nodes: Node
    picks: Int[Array, "batch nodes"]  # or `NO_GUESS`
    is_written: Bool[Array, "batch nodes"]
    changes_state: Bool[Array, "batch nodes"]  # known only for the picks that were written


class Guesser(Protocol):
    """A pytree with two states. Its `memory` serves all the rows of a call. Its `own` follows a batch's rows.

    The defaults are those of a guesser that has neither.
    """

    @property
    def kinds(self) -> int: ...

    def propose(
        self, memory: PyTree, own: PyTree, request: "Request", question: Question
    ) -> tuple[Proposals, PyTree]:
        """Also gives `own`, in which it may keep its place from one depth to the next."""

    def new_memory(self) -> PyTree:
        """Its size must not depend on the rows."""
        return None

    def learn(self, memory: PyTree, outcome: Outcome) -> PyTree:
        return memory

    def new_rows(self, request: "Request", rows: "Rows") -> PyTree:
        """`own`, before it has read anything."""
        return None

    def enter(
        self, own: PyTree, request: "Request", rows: "Rows", enters: Bool[Array, "batch"] | None
    ) -> PyTree:
        """Reads the prompts of the rows that enter, or with None of all, and what they have written."""
        return own

    def follow(self, own: PyTree, tokens: Int[Array, "batch n"], counts: Int[Array, "batch"]) -> PyTree:
        """After a pass in which each row wrote the first `counts` of its tokens."""
        return own
