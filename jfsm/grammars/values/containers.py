"""What the writers of arrays and of objects share.

Several alternatives of a union may fit the text so far, as two object schemas do after `{`. As in the subset
construction, each is followed by a *thread*, and a state of the automaton is a set of threads. The frame's
counter and keys hold what all the threads agree on. What they disagree on, such as two different `maxItems`,
is unrolled into states.

The writers use continuations: a `Then` is given the threads that survive a value, and returns the state in
which they continue.
"""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from jfsm.automata.core.budget import Budget
from jfsm.grammars.machine.pushdown import Push
from jfsm.grammars.values.forms import Value
from jfsm.grammars.values.notation import Notation
from jfsm.grammars.values.states import States

Threads = frozenset[Any]
Options = dict[Value, Threads]  # the values that may come next, each with the threads that survive it
Then = Callable[[Threads], int]


class Values(Protocol):
    """The writer of values, as a container sees it. The container calls it back for its entries."""

    states: States
    budget: Budget
    notices: dict[str, None]
    orders: dict[Any, str]  # the object forms that had to be given a stricter `key_order`, with that order

    def value(self, options: Options, notation: Notation, then: Then, followers: str) -> int:
        """Returns the start state for any of `options`. The value is followed by one of the `followers`."""


class Container(Protocol):
    """Writes a union of forms. Forms with the same group number are followed by the same text."""

    @property
    def frame(self) -> Push | None:
        """The push that it needs for a counter or a set of keys, or None.

        It is final once `start` has run.
        """

    def start(self, then: Then) -> int:
        """Returns the state before the opening bracket. `then` gets the indices of the forms that matched."""


def add_option(options: dict[Any, Threads], key: Hashable, threads: Threads) -> None:
    options[key] = options[key] | threads if key in options else threads
