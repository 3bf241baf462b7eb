"""What the writers of arrays and of objects share.

In a union, several forms may fit the text so far. Each is followed by a *thread*, and a state of the
automaton is a set of threads. The frame's counter and keys hold what all the threads agree on. What they do
not agree on, such as two different bounds, is unrolled into states.
"""

from collections.abc import Callable, Hashable
from typing import Any, Protocol

from jfsm.automata.core.budget import Budget
from jfsm.grammars.machine.pushdown import Push
from jfsm.grammars.values.forms import Value
from jfsm.grammars.values.notation import Notation
from jfsm.grammars.values.states import States

Threads = frozenset[Any]
Options = dict[Value, Threads]  # the values that may come, each with the threads that go on after it
Then = Callable[[Threads], int]  # gives the state in which some threads go on


class Values(Protocol):
    """Writes the entries of a container."""

    states: States
    budget: Budget
    notices: dict[str, None]
    orders: dict[Any, str]  # the forms whose keys get a stricter order than they ask for

    def value(self, options: Options, notation: Notation, then: Then, followers: str) -> int:
        """The state before any of the values. One of `followers` comes after it."""


class Container(Protocol):
    """Writes a union of forms. The same text follows those that are in one group."""

    @property
    def frame(self) -> Push | None:
        """How its frame starts, if it needs a counter or keys. It is complete once `start` has run."""

    def start(self, then: Then) -> int:
        """The state before the opening bracket. `then` takes the numbers of the forms that have ended."""


def add_option(options: dict[Any, Threads], key: Hashable, threads: Threads) -> None:
    options[key] = options[key] | threads if key in options else threads
