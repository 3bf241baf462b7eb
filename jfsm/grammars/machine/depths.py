"""Builds the pushdown automaton of a grammar, and chooses how deep to unroll it.

Recursion between brackets goes on the stack. Any other nesting must be unrolled into states, and ambiguous
nesting needs private stacks (see `subsets.py`). Both have a depth limit, which is raised while it loses texts
and the build stays cheap.
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from jfsm import _limits
from jfsm._errors import LimitError
from jfsm.automata.core.budget import Budget, collector_paused
from jfsm.grammars.machine.pushdown import Pushdown
from jfsm.grammars.machine.reduction import reduced
from jfsm.grammars.machine.subsets import determinize_boxes
from jfsm.grammars.machine.words import Words, plain_words
from jfsm.grammars.rules.flatten import flatten
from jfsm.grammars.rules.network import Network, blaming

# Unless `max_depth` is given, these depths are tried in turn.
_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_WORK_FOR_DEPTH = 1_000_000
_EXTRA_PRIVATE_DEPTH = 2  # Private stacks may be this much deeper, for parses that disagree only briefly.


@collector_paused()
def pushdown_for(network: Network, max_depth: int | None, budget: Budget) -> tuple[Pushdown, list[str]]:
    """Returns the automaton, and a sentence for each way in which it allows less than the network.

    If a grammar with terminals needs more than half of `max_work`, it is built again with the rules of
    `words.py`.
    """
    first, *deeper = _DEPTHS if max_depth is None else [max_depth]
    attempt = None
    if any(network.terminals.values()):
        with contextlib.suppress(LimitError):
            attempt = _attempt(network, first, False, Budget(_limits.current().max_work // 2))
    with_word_rules = attempt is None and any(network.terminals.values())
    attempt = attempt or _attempt(network, first, with_word_rules, budget)
    # Even a large grammar gets a second try, as one more level is often all that it lacks.
    spare = Budget(_WORK_FOR_DEPTH if with_word_rules else max(_WORK_FOR_DEPTH, attempt.work * 5 // 4))
    with contextlib.suppress(LimitError):
        for depth in deeper:
            if attempt.bounds:
                spare.check_ahead(attempt.work)
                attempt = _attempt(network, depth, with_word_rules, spare)
    bounds = [*attempt.bounds, "`max_depth` sets the bound."] if attempt.bounds else []
    if with_word_rules:
        bounds.append(
            f"`{network.rules[network.root].name}` has too many readings within half of max_work, so a "
            "word is never split between terminals, and a keyword that fits is not also read as a name."
        )
    return attempt.pushdown, bounds


class _BuiltPushdown(NamedTuple):
    pushdown: Pushdown
    bounds: list[str]  # a sentence for each way in which the depth limit has lost texts
    work: int


def _attempt(network: Network, depth: int, with_word_rules: bool, budget: Budget) -> _BuiltPushdown:
    spent, private_depth = budget.spent, depth + _EXTRA_PRIVATE_DEPTH - with_word_rules
    flat, cut_short = flatten(network, depth, budget)
    root = flat.rules[flat.root]
    if root.uses:
        with blaming(root.name):
            words = plain_words(flat, budget) if with_word_rules else Words()
            graph, cut = determinize_boxes(flat, private_depth, words, budget)
            pushdown = reduced(graph, budget)
    else:
        pushdown, cut = Pushdown(root.dfa), []
    sentences = [
        (cut_short, f"may nest {depth} deep where no brackets enclose the recursion."),
        (cut, f"may nest {private_depth} deep while the text can also be read without doing so."),
    ]
    bounds = [f"{_listed(names)} {bound}" for names, bound in sentences if names]
    return _BuiltPushdown(pushdown, bounds, budget.spent - spent)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))
