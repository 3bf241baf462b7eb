"""`Grammar` and `FoldedAutomaton`: constraints that are kept as a `Pushdown`, and how they are joined."""

import contextlib
import dataclasses
import functools
import operator
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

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
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget, collector_paused, showing_progress
from jfsm.automata.core.dfa import DFA, EMPTY, packed_dfa
from jfsm.automata.core.tree import Concat, Either, Node
from jfsm.automata.display.explaining import explain, is_match
from jfsm.grammars.machine.depths import pushdown_for
from jfsm.grammars.machine.earley import Earley
from jfsm.grammars.machine.pushdown import Pushdown
from jfsm.grammars.machine.running import CarefulRunner, Runner, some_texts
from jfsm.grammars.machine.unrolling import as_network, unrolled
from jfsm.grammars.rules.network import Network, joined, of_dfa
from jfsm.grammars.values.forms import Value
from jfsm.grammars.values.notation import Notation
from jfsm.grammars.values.states import Overlap
from jfsm.grammars.values.writer import Hole, filled

_QUICK_WORK = 200_000  # that may go into unrolling an automaton just to show it or to hash it
_MOST_EAGER_OPERANDS = 8  # A join of more is a `_LongJoin`.

Operand: TypeAlias = "AutomatonLike | Grammar"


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

    _network: Network | None  # None if the pushdown alone defines the texts
    _pushdown: Pushdown
    _bounds: tuple[str, ...]  # how the pushdown allows less than the network
    _max_depth: int | None
    _holes: Mapping[int, Hole] = dataclasses.field(default_factory=dict)  # by their symbols in the network
    _omissions: tuple[str, ...] = ()  # what the pushdown leaves out of their values
    _operands: int = 1  # how many were joined to make it

    def accepts(self, text: Text) -> bool:
        """Whether the whole of `text` is in the grammar, however deep it nests.

        Example:
            >>> jfsm.from_gbnf('root ::= "a" root? "b"').accepts("a" * 500 + "b" * 500)
            True
        """
        return self._accepts(read_text("accepts", text))

    def explain(self, text: Text) -> str:
        """Says at which character `text` can no longer match, and what could have come there.

        Example:
            >>> print(jfsm.from_gbnf('root ::= "(" root* ")"').explain("(()]"))
            Rejected at index 3, after '(()': found ']', expected [()].
        """
        return self._explain(read_text("explain", text))

    def repeat(
        self, min: int = 0, max: int | None = None, sep: "str | AutomatonLike | Grammar | None" = None
    ) -> "Grammar":
        """From `min` to `max` of its texts in a row, with `sep` between them. A string there is a literal.

        Example:
            >>> jfsm.from_gbnf('root ::= "(" root* ")"').repeat(1, sep=", ").accepts("(), (())")
            True
        """
        return _repeat(self, min, max, sep)

    def optional(self) -> "Grammar":
        """Its texts, and the empty one.

        Example:
            >>> jfsm.from_gbnf('root ::= "(" root* ")"').optional().accepts("")
            True
        """
        return self.repeat(0, 1)

    def __or__(self, other: "AutomatonLike | Grammar") -> "Grammar":
        return _chain(self, other, _either)

    def __ror__(self, other: AutomatonLike) -> "Grammar":
        return _chain(other, self, _either)

    def __add__(self, other: "AutomatonLike | Grammar") -> "Grammar":
        return _chain(self, other, _concat)

    def __radd__(self, other: AutomatonLike) -> "Grammar":
        return _chain(other, self, _concat)

    def _refuse(self, *_: object) -> NoReturn:
        raise UnsupportedError(
            "`&`, `-`, `^`, `~` and `fingerprint` take an Automaton, and this is a Grammar." + self._advice
        )

    __and__ = __sub__ = __xor__ = __invert__ = _refuse
    fingerprint = property(_refuse)

    def __eq__(self, other: object) -> bool:
        """Whether two grammars have the same texts cannot be decided, so only like ones are equal."""
        if not isinstance(other, Grammar | Automaton):
            return NotImplemented
        if not self._holes:
            return self is other
        if (is_equal := _compared(self, other)) is not None:
            return is_equal
        raise UnsupportedError("`==` compares the texts of automata, and this is a Grammar." + self._advice)

    def __hash__(self) -> int:
        return hash(self._pushdown.fingerprint if self._holes else id(self))

    def __repr__(self) -> str:
        return f"Grammar({_size(self._pushdown)}, {'bounded' if self._bounds else 'exact'})"

    @property
    def _advice(self) -> str:
        is_schemas = any(hole.is_recursive for hole in self._holes.values())
        return " Its schema nests without end: give `max_depth=` and `max_free_depth=`." * is_schemas

    def _accepts(self, points: list[int]) -> bool:
        network = self._network if self._bounds and not self._holes else None
        return is_match(Runner(self._pushdown), points) or bool(network and is_match(Earley(network), points))

    def _explain(self, points: list[int]) -> str:
        if self._holes:
            return explain(CarefulRunner(self._pushdown), points)
        network = self._network if self._bounds else None
        return explain(Earley(network) if network else Runner(self._pushdown), points)


class _LongJoin(Grammar):
    """`a | b | c ...` or `a + b + c ...`, built when it is first used.

    Python joins two operands at a time, and to build each of those results would take quadratic time.
    """

    def __init__(self, parts: Sequence[Operand], join: Callable[..., Node]) -> None:
        self.__dict__.update(
            _parts=parts, _operator=join, _limits=_limits.current(), _operands=_MOST_EAGER_OPERANDS
        )

    _parts: Sequence[Operand]
    _operator: Callable[..., Node]
    _limits: _limits.Limits

    @functools.cached_property
    def _built(self) -> Grammar:
        # Limits may have been raised around the join, or around its first use.
        made, now = vars(self._limits), vars(_limits.current())
        with _limits.limits(**{name: max(made[name], now[name]) for name in made}):
            result = _join(self._parts, self._operator)
        return _grammar_of(result) or around_values(to_dfa(result), {}, Budget())[0]

    _network, _pushdown, _bounds, _max_depth, _holes, _omissions = (  # type: ignore[assignment]
        property(operator.attrgetter(f"_built.{name}"))
        for name in ("_network", "_pushdown", "_bounds", "_max_depth", "_holes", "_omissions")
    )


class FoldedAutomaton(Automaton):
    """An automaton whose bounds and orders of keys are unrolled into states only when that is needed."""

    def __init__(self, grammar: Grammar) -> None:
        self.__dict__["_grammar"] = grammar

    _grammar: Grammar

    @functools.cached_property
    def _built(self) -> DFA:  # type: ignore[override]
        if self._grammar._advice:
            raise UnsupportedError(f"This operation takes a regular language.{self._grammar._advice}")
        with _unrolling(), showing_progress("unrolling a schema"), collector_paused():
            return unrolled(self._grammar._pushdown, Budget())

    def accepts(self, text: Text) -> bool:
        return self._grammar._accepts(self._symbols("accepts", text))

    def explain(self, text: Text) -> str:
        return self._grammar._explain(self._symbols("explain", text))

    def repeat(self, min: int = 0, max: int | None = None, sep: "str | AutomatonLike | None" = None) -> Any:
        return _repeat(self, min, max, sep)

    def __or__(self, other: Any) -> Any:
        return _chain(self, other, _either)

    def __ror__(self, other: AutomatonLike) -> Any:
        return _chain(other, self, _either)

    def __add__(self, other: Any) -> Any:
        return _chain(self, other, _concat)

    def __radd__(self, other: AutomatonLike) -> Any:
        return _chain(other, self, _concat)

    def __eq__(self, other: object) -> bool:
        is_equal = _compared(self, other) if isinstance(other, Automaton) else None
        return super().__eq__(other) if is_equal is None else is_equal

    def __hash__(self) -> int:
        """A static argument of `jax.jit` is hashed, and that must not fail for a large schema."""
        return hash(self._grammar if self._if_small is None else self._if_small)

    def __repr__(self) -> str:
        return (
            f"Automaton({_size(self._grammar._pushdown)})" if self._if_small is None else repr(self._if_small)
        )

    def _repr_svg_(self) -> str | None:
        return None if self._if_small is None else self._if_small._repr_svg_()

    @functools.cached_property
    def _if_small(self) -> Automaton | None:
        with contextlib.suppress(LimitError):
            return (
                None
                if self._grammar._advice
                else Automaton(unrolled(self._grammar._pushdown, Budget(_QUICK_WORK)))
            )
        return None


@contextlib.contextmanager
def _unrolling() -> Iterator[None]:
    try:
        yield
    except LimitError as error:
        error.args = (
            "This operation unrolls a schema's bounds, orders of keys and distinct items into states. Give "
            '`key_order="declared"`, a lower `max_length=` or `max_depth=`, or for `uniqueItems`, '
            f"`max_items=1`. {error}",
        )
        raise


def _compared(left: "Automaton | Grammar", right: "Automaton | Grammar") -> bool | None:
    """Whether two constraints have the same texts, if they are built alike or some short text tells."""
    pushdowns = pushdown_of(left), pushdown_of(right)
    if len({each and each.fingerprint for each in pushdowns}) == 1:
        return True
    for pushdown, other in zip(pushdowns, (right, left), strict=True):
        if pushdown and not pushdown.specials and not all(map(other.accepts, some_texts(pushdown))):
            return False
    return None


def _size(pushdown: Pushdown) -> str:
    states = (
        pushdown.dfa.states - len(pushdown.actions) + sum(piece.dfa.states for piece, _ in pushdown.copies)
    )
    return f"{states:,} states, {pushdown.frames:,} frames"


def build(network: Network, max_depth: int | None, budget: Budget) -> tuple[Grammar, list[str]]:
    """With what the caller is to be warned of."""
    pushdown, bounds = pushdown_for(network, max_depth, budget)
    notices = [f"Tables will allow less than the grammar. {' '.join(bounds)}"] if bounds else []
    return Grammar(network, pushdown, tuple(bounds), max_depth), notices


def simplest(grammar: Grammar) -> Automaton | Grammar:
    """The automaton of a grammar that needs no stack."""
    return grammar if grammar._bounds or grammar._pushdown.frames else from_dfa(grammar._pushdown.dfa)


def pushdown_of(constraint: object) -> Pushdown | None:
    """None for a constraint that is not kept as one."""
    grammar = _grammar_of(constraint)
    return grammar._pushdown if grammar else None


def _grammar_of(constraint: object) -> Grammar | None:
    if isinstance(constraint, FoldedAutomaton):
        return constraint._grammar
    return constraint if isinstance(constraint, Grammar) else None


def new_hole() -> int:
    """A symbol that no special token has, and no other hole, even one that was pickled in another process."""
    return specials.symbol_of(f"\0hole {secrets.token_hex(8)}")


def around_values(outline: DFA, holes: Mapping[int, Hole], budget: Budget) -> tuple[Grammar, list[str]]:
    """The texts of `outline` with a value for each hole, and what the caller is to be warned of."""
    pushdown, notices = filled(Pushdown(outline), holes, budget) if holes else (Pushdown(outline), [])
    return Grammar(of_dfa(outline), pushdown, (), None, holes, tuple(notices)), notices


def of_value(
    value: Value, notation: Notation, is_recursive: bool, budget: Budget
) -> tuple[Automaton | Grammar, list[str]]:
    """The texts of a value alone, and what the caller is to be warned of."""
    closed = dataclasses.replace(value, words=(), numerals=(), numbers=())
    outline = packed_dfa([specials.of([hole := new_hole()])], [0, 1, 1], [0], [1], [False, True])
    bare: list[Node] = [*value.words, *value.numerals, *value.numbers]
    if bare:
        outline = determinize(Either((*bare, *[outline] * bool(closed))), budget)
    if not closed:
        return Automaton(outline if bare else EMPTY), []
    grammar, notices = around_values(outline, {hole: Hole(closed, notation, is_recursive)}, budget)
    return grammar if is_recursive else FoldedAutomaton(grammar), notices


def _either(*parts: Node) -> Node:
    return Either(parts)


def _concat(*parts: Node) -> Node:
    return Concat(parts)


def _repeat(constraint: Automaton | Grammar, least: int, most: int | None, sep: Any) -> Any:
    counts = read_counts(least, most)
    between = [] if sep is None else [from_dfa(text_dfa("`sep`", sep)) if isinstance(sep, str) else sep]
    return _join([constraint, *between], lambda item, between=None: repeated(item, *counts, between))


def _chain(left: Operand, right: Operand, join: Callable[..., Node]) -> Any:
    """`left | right` or `left + right`, which may be one step of a long join."""
    sides = [(each, _grammar_of(each)) for each in (left, right)]
    if sum(grammar._operands if grammar else 1 for _, grammar in sides) <= _MOST_EAGER_OPERANDS:
        return _join([left, right], join)
    parts: list[Operand] = []
    for each, grammar in sides:
        if not isinstance(grammar, _LongJoin):
            parts.append(each if grammar else to_automaton(each))
        elif grammar._operator is join:
            parts += grammar._parts
        else:  # It is built now, or joins that take turns would nest past Python's recursion limit.
            parts.append(grammar._built if each is grammar else FoldedAutomaton(grammar._built))
    return FoldedAutomaton(_LongJoin(parts, join)) if _is_regular([left, right]) else _LongJoin(parts, join)


def _is_regular(operands: Sequence[Operand]) -> bool:
    grammars = (each for each in map(_grammar_of, operands) if each and not isinstance(each, _LongJoin))
    return not any(isinstance(each, Grammar) for each in operands) and not any(g._advice for g in grammars)


def _join(operands: Sequence[Operand], join: Callable[..., Node]) -> Any:
    """An automaton if all the operands are regular, and else a grammar."""
    parts = [_grammar_of(each) or to_dfa(to_automaton(each)) for each in operands]
    grammars = [each for each in parts if isinstance(each, Grammar)]
    is_regular = _is_regular(operands)
    depth = max((each._max_depth for each in grammars if each._max_depth is not None), default=None)
    holes, budget = {symbol: hole for each in grammars for symbol, hole in each._holes.items()}, Budget()

    def built(network_of: Callable[[Grammar], Network | None]) -> tuple[Grammar, list[str]]:
        networks = [
            network_of(each) or as_network(each._pushdown, budget)
            if isinstance(each, Grammar)
            else of_dfa(each)
            for each in parts
        ]
        return build(joined(networks, join, budget), depth, budget)

    with showing_progress("building a grammar"), collector_paused():
        (grammar, notices), omissions = built(lambda each: each._network), list[str]()
        try:
            if holes:
                pushdown, omissions = filled(grammar._pushdown, holes, budget)
                grammar = dataclasses.replace(
                    grammar, _pushdown=pushdown, _holes=holes, _omissions=tuple(omissions)
                )
        except Overlap:  # A value cannot have a frame of its own if the text may also be no value.
            if len(operands) > 2:  # Two at a time, the values that come later may keep their frames.
                return functools.reduce(lambda left, right: _join([left, right], join), operands)
            if is_regular:
                return Automaton(
                    determinize(join(*(to_dfa(to_automaton(each)) for each in operands)), budget)
                )
            with _unrolling():
                grammar, notices = built(
                    lambda each: as_network(each._pushdown, budget) if each._holes else each._network
                )
    if new := [each for each in omissions if not any(each in operand._omissions for operand in grammars)]:
        warnings.warn(f"The join leaves out some texts of its operands. {' '.join(new)}", stacklevel=4)
    if not set(grammar._bounds) <= {bound for each in grammars for bound in each._bounds}:
        warnings.warn(*notices, stacklevel=4)  # type: ignore[call-overload]
    count = sum(each._operands if isinstance(each, Grammar) else 1 for each in parts)
    grammar = dataclasses.replace(grammar, _operands=count)
    return FoldedAutomaton(grammar) if is_regular else grammar
