"""Finds the alternatives of a terminal that `lark` never reaches.

`re` takes the first alternative that matches, so `/[1-9]|1[0-2]/` never takes `12`. llguidance takes the
longest, and the grammar does not say which of the two it was written for.
"""

import contextlib
from collections.abc import Iterator

from jfsm._errors import LimitError
from jfsm.automata.algorithms import algebra
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Concat, Either, Node, Repeat, Without
from jfsm.automata.display.describe import shortest_text
from jfsm.grammars.machine.lexer import START, Lexer
from jfsm.grammars.rules.syntax import children


def lost_text(terminal: Node, is_ignored: bool, budget: Budget) -> str | None:
    """A text that only an unreachable alternative of the terminal matches, or None if none is found."""
    if not _has_alternatives(terminal):
        return None
    with contextlib.suppress(LimitError):  # `lark` may read a terminal whose whole language is too large.
        taken, written = _taken(terminal, budget), determinize(terminal, budget)
        lost = determinize(Without(written, Repeat(taken, 1) if is_ignored else taken), budget)
        for through, without in _by_alternative(terminal) if lost.states else ():
            if algebra.intersection(determinize(through, budget), lost, budget).states:
                own = determinize(Without(written, without), budget)
                text = shortest_text(algebra.intersection(own, lost, budget))
                if text is not None and not algebra.intersection(own, taken, budget).states:
                    return text
    return None


def _has_alternatives(node: Node) -> bool:
    return isinstance(node, Either) or any(map(_has_alternatives, children(node)))


def _taken(terminal: Node, budget: Budget) -> DFA:
    """The DFA of the texts that `re.match` consumes in full."""
    lexer = Lexer({0: terminal}, frozenset(), (), budget)

    def step(state: int) -> tuple[bool, list[tuple[int, int]]]:
        ended = lexer.ended(state)
        return ended is not None and lexer.may_stop(ended), lexer.moves(state)

    return explore(lexer.begun(START, 0), step, lexer.alphabet, budget)


def _by_alternative(node: Node) -> Iterator[tuple[Node, Node]]:
    """For each alternative at any depth, yields a tree of the texts that use it, and one without it."""
    parts = children(node)
    for index, part in enumerate(parts):
        before, after = parts[:index], parts[index + 1 :]
        if isinstance(node, Either):
            yield part, Either((*before, *after))
        for through, without in _by_alternative(part):
            if isinstance(node, Either):
                yield through, Either((*before, without, *after))
            elif isinstance(node, Repeat):
                others = Repeat(part, 0, node.most and node.most - 1)
                yield Concat((others, through, others)), Repeat(without, node.least, node.most)
            else:
                yield Concat((*before, through, *after)), Concat((*before, without, *after))
