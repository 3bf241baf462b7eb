"""A cache for the small automata that many schemas need, such as the DFA of a JSON number."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from jfsm import _limits
from jfsm.automata.core.budget import Budget

Built = TypeVar("Built")

_charged: weakref.WeakKeyDictionary[Budget, set[Hashable]] = weakref.WeakKeyDictionary()


def cached(build: Callable[..., Built], *arguments: Hashable, budget: Budget) -> Built:
    """Returns `build(*arguments, budget)`, from the cache if possible. DFA arguments compare by identity.

    Each budget is charged for the work once, even on a hit. So whether a schema exceeds a limit does not
    depend on what was built before it.
    """
    built, work = _built(build, arguments, _limits.current())
    charged = _charged.setdefault(budget, set())
    if (build, arguments) not in charged:
        budget.spend(work)
        charged.add((build, arguments))
    return built


@functools.lru_cache(maxsize=512)
def _built(build: Callable[..., Any], arguments: tuple[Any, ...], limits: _limits.Limits) -> tuple[Any, int]:
    budget = Budget()
    return build(*arguments, budget), budget.spent


def clear_cache() -> None:
    _built.cache_clear()
