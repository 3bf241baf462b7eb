"""Keeps the small automata that schemas ask for again and again."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from jfsm import _limits
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA

_charged: weakref.WeakKeyDictionary[Budget, set[Hashable]] = weakref.WeakKeyDictionary()


def cached_dfa(build: Callable[..., DFA], *arguments: Hashable, budget: Budget) -> DFA:
    """`build(*arguments, budget)`, cached.

    Each budget pays for the work once, cached or not, so what is refused does not depend on earlier builds.
    """
    dfa, work = _built(build, arguments, _limits.current())
    charged = _charged.setdefault(budget, set())
    if (build, arguments) not in charged:
        budget.spend(work)
        charged.add((build, arguments))
    return dfa


@functools.lru_cache(maxsize=256)
def _built(build: Callable[..., DFA], arguments: tuple[Any, ...], limits: _limits.Limits) -> tuple[DFA, int]:
    budget = Budget()
    return build(*arguments, budget), budget.spent


def clear_cache() -> None:
    _built.cache_clear()
