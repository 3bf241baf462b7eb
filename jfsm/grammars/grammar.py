"""`Grammar`, and how one is built from a network."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterable
from typing import NamedTuple, NoReturn

from jfsm import _limits
from jfsm._errors import LimitError, UnsupportedError
from jfsm.automata import (
    Automaton,
    AutomatonLike,
    NotRegular,
    Text,
    from_dfa,
    read_counts,
    read_text,
    repeated,
    text_dfa,
    to_automaton,
    to_dfa,
)
from jfsm.automata.core.budget import Budget, collector_paused, showing_progress
from jfsm.automata.core.tree import Concat, Either, Node
from jfsm.automata.display.explaining import Recogniser, explain, longest_prefix
from jfsm.grammars.machine.earley import Earley
from jfsm.grammars.machine.pushdown import Pushdown, reduced
from jfsm.grammars.machine.subsets import determinize_boxes
from jfsm.grammars.machine.words import Words, plain_words
from jfsm.grammars.rules.flatten import flatten
from jfsm.grammars.rules.network import Network, blaming, joined, of_dfa

# Unless a depth is given, each of these is tried in turn, while rules are cut and the work stays small.
_DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16)
_WORK_FOR_DEPTH = 1_000_000
_OWN_LEVELS = 2  # on top of the depth, for the readings that disagree only for a while


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grammar(NotRegular):
    """A set of texts that nest, as made by `from_gbnf`, `from_lark` or `json_schema`.

    It goes wherever a constraint does. `a | b` and `a + b` join it to other grammars and to automata.

    Example:
        >>> pairs = jfsm.from_gbnf('root ::= "(" root* ")"')
        >>> pairs.accepts("(()())"), pairs.accepts("(()")
        (True, False)
        >>> (jfsm.literal("x = ") + pairs).accepts("x = (())")
        True
    """

    _network: Network
    _pushdown: Pushdown
    _bounds: tuple[str, ...]  # how the pushdown allows less than the network
    _max_depth: int | None

    def accepts(self, text: Text) -> bool:
        """Whether the whole of `text` is in the grammar, however deep it nests.

        Example:
            >>> jfsm.from_gbnf('root ::= "a" root? "b"').accepts("a" * 500 + "b" * 500)
            True
        """
        points = read_text("accepts", text)
        return _matches(self._pushdown, points) or (
            bool(self._bounds) and _matches(Earley(self._network), points)
        )

    def explain(self, text: Text) -> str:
        """Says at which character `text` can no longer match, and what could have come there.

        Example:
            >>> print(jfsm.from_gbnf('root ::= "(" root* ")"').explain("(()]"))
            Rejected at index 3, after '(()': found ']', expected [()].
        """
        return explain(Earley(self._network) if self._bounds else self._pushdown, read_text("explain", text))

    def repeat(
        self, min: int = 0, max: int | None = None, sep: "str | AutomatonLike | Grammar | None" = None
    ) -> "Grammar":
        """From `min` to `max` of its texts in a row, with `sep` between them. A string there is a literal.

        Example:
            >>> jfsm.from_gbnf('root ::= "(" root* ")"').repeat(1, sep=", ").accepts("(), (())")
            True
        """
        counts = read_counts(min, max)
        between = [] if sep is None else [from_dfa(text_dfa("`sep`", sep)) if isinstance(sep, str) else sep]
        return _join([self, *between], lambda item, between=None: repeated(item, *counts, between))

    def optional(self) -> "Grammar":
        """Its texts, and the empty one.

        Example:
            >>> jfsm.from_gbnf('root ::= "(" root* ")"').optional().accepts("")
            True
        """
        return self.repeat(0, 1)

    def __or__(self, other: "AutomatonLike | Grammar") -> "Grammar":
        return _join([self, other], lambda *parts: Either(parts))

    def __ror__(self, other: AutomatonLike) -> "Grammar":
        return _join([other, self], lambda *parts: Either(parts))

    def __add__(self, other: "AutomatonLike | Grammar") -> "Grammar":
        return _join([self, other], lambda *parts: Concat(parts))

    def __radd__(self, other: AutomatonLike) -> "Grammar":
        return _join([other, self], lambda *parts: Concat(parts))

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError("`&`, `-`, `^` and `~` take an Automaton, and this is a Grammar.")

    __and__ = __sub__ = __xor__ = __invert__ = _refuse

    def __repr__(self) -> str:
        states, frames = self._pushdown.first_call, len(self._pushdown.entries)
        return f"Grammar({states:,} states, {frames:,} frames, {'bounded' if self._bounds else 'exact'})"


def _matches(recogniser: Recogniser, text: list[int]) -> bool:
    state, length = longest_prefix(recogniser, text)
    return state is not None and length == len(text) and recogniser.accepts(state)


def build(network: Network, max_depth: int | None, budget: Budget) -> tuple[Grammar, list[str]]:
    """With what the caller is to be warned of."""
    first, *deeper = _DEPTHS if max_depth is None else [max_depth]
    plainly = False
    if any(network.terminals.values()):
        try:
            attempt = _attempt(network, first, plainly, Budget(_limits.current().max_work // 2))
        except LimitError:
            attempt = _attempt(network, first, plainly := True, budget)
    else:
        attempt = _attempt(network, first, plainly, budget)
    # Even a large grammar gets a second try, as one more level is often all that it lacks.
    spare = Budget(_WORK_FOR_DEPTH if plainly else max(_WORK_FOR_DEPTH, attempt.work * 5 // 4))
    with contextlib.suppress(LimitError):
        for depth in deeper:
            if attempt.bounds:
                spare.check_ahead(attempt.work)
                attempt = _attempt(network, depth, plainly, spare)
    bounds = [*attempt.bounds, "`max_depth` sets the bound."] if attempt.bounds else []
    if plainly:
        bounds.append(
            f"`{network.rules[network.root].name}` has too many readings within half of max_work, so a "
            "word is never split between terminals, and a keyword that fits is not also read as a name."
        )
    notices = [f"Tables will allow less than the grammar. {' '.join(bounds)}"] if bounds else []
    return Grammar(network, attempt.pushdown, tuple(bounds), max_depth), notices


def simplest(grammar: Grammar) -> Automaton | Grammar:
    """The automaton of a grammar that needs no stack."""
    return grammar if grammar._bounds or len(grammar._pushdown.entries) else from_dfa(grammar._pushdown.dfa)


def to_pushdown(grammar: Grammar) -> Pushdown:
    return grammar._pushdown


class _BuiltPushdown(NamedTuple):
    pushdown: Pushdown
    bounds: list[str]  # a sentence on each way in which the depth has cut it
    work: int


def _attempt(network: Network, depth: int, plainly: bool, budget: Budget) -> _BuiltPushdown:
    spent, own_depth = budget.spent, depth + _OWN_LEVELS - plainly
    with collector_paused():
        flat, unrolled = flatten(network, depth, budget)
        root = flat.rules[flat.root]
        if root.uses:
            with blaming(root.name):
                words = plain_words(flat, budget) if plainly else Words()
                graph, cut = determinize_boxes(flat, own_depth, words, budget)
                pushdown = reduced(graph, budget)
        else:
            pushdown, cut = Pushdown(root.dfa), []
    sentences = [
        (unrolled, f"may nest {depth} deep where no brackets enclose the recursion."),
        (cut, f"may nest {own_depth} deep while the text can also be read without doing so."),
    ]
    bounds = [f"{_listed(names)} {bound}" for names, bound in sentences if names]
    return _BuiltPushdown(pushdown, bounds, budget.spent - spent)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in dict.fromkeys(names))


def _join(operands: list[AutomatonLike | Grammar], join: Callable[..., Node]) -> Grammar:
    grammars = [each for each in operands if isinstance(each, Grammar)]
    networks = [x._network if isinstance(x, Grammar) else of_dfa(to_dfa(to_automaton(x))) for x in operands]
    depths = [each._max_depth for each in grammars if each._max_depth is not None]
    budget = Budget()
    with showing_progress("building a grammar"):
        grammar, notices = build(joined(networks, join, budget), max(depths, default=None), budget)
    if not set(grammar._bounds) <= {bound for each in grammars for bound in each._bounds}:
        warnings.warn(*notices, stacklevel=3)  # type: ignore[call-overload]
    return grammar
