"""`Grammar` and `FoldedAutomaton`, the constraints that are stored as a `Pushdown`, and their operators."""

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

_QUICK_WORK = 200_000  # The most work to spend on unrolling an automaton just to display or hash it.
_MOST_EAGER_OPERANDS = 8  # A join of more operands is deferred, as a `_LongJoin`.

Operand: TypeAlias = "AutomatonLike | Grammar"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Grammar(NotRegular):
    """A constraint whose texts can nest to any depth, as made by `from_gbnf`, `from_lark` or `json_schema`.

    `generate` and `compile` take a grammar just as they take an `Automaton`. `a | b` and `a + b` join it to
    other grammars and to automata. A grammar does not support `&`, `-`, `^`, `~` or `fingerprint`. One from
    `from_gbnf` or `from_lark` is equal only to itself.

    Example:
        >>> pairs = jfsm.from_gbnf('root ::= "(" root* ")"')
        >>> pairs.accepts("(()())"), pairs.accepts("(()")
        (True, False)
        >>> (jfsm.literal("x = ") + pairs).accepts("x = (())")
        True

    Stack:
        The table of a grammar keeps a stack for each row of the batch, on the device. So does the table of a
        JSON Schema that has an optional key, a bound to count or recursion. The stack has these consequences.

        - It has at least 64 levels, or the `stack_depth` that `limits` sets when the grammar is compiled. A
          token is masked if it would go deeper, or would leave too few levels to finish the text.
        - One token, such as `}]},`, may pop and push any number of levels. If some token of the vocabulary
          moves more than 8, each decoding step gains an inner loop of fixed length.
        - `close_in_budget` and `TokenFSM.distance` count one token for each open bracket, although one token
          may close several. A row therefore always closes in time, but it may start closing a few tokens
          early, and `max_tokens` must be enough for the shortest match by this count.
        - Under a schema, that count treats a string with a `maxLength` as a bracket, and assumes the shortest
          remaining key after a comma. An item under `uniqueItems` counts as one token for each byte, plus a
          token or a few for each earlier item.
        - With healing or `think_until`, one token can span the end of the prompt or the marker and the start
          of the answer. Such a token is masked if it opens more than 8 levels.
        - If the vocabulary has one of the grammar's characters only inside longer tokens, `compile` warns
          that the table may allow fewer texts than the grammar.
        - `TokenFSM.dense` needs a state for every possible content of the stack, so it refuses a table whose
          texts can nest to any depth.
    """

    _network: Network | None  # The rules, or None if only the pushdown defines the texts.
    _pushdown: Pushdown
    _bounds: tuple[str, ...]  # A sentence for each way in which the pushdown allows less than the rules.
    _max_depth: int | None
    _holes: Mapping[int, Hole] = dataclasses.field(default_factory=dict)  # Keyed by their symbols.
    _omissions: tuple[str, ...] = ()  # A sentence for each thing that is left out of the holes' values.
    _operands: int = 1  # How many constraints were joined to make this one.

    def accepts(self, text: Text) -> bool:
        """Returns whether the whole of `text` matches the grammar, however deeply it nests.

        The answer is for the whole grammar, even where a warning has said that its table allows fewer texts.
        The exception is a grammar in llguidance's dialect, for which `max_depth` bounds this method too.

        Example:
            >>> jfsm.from_gbnf('root ::= "a" root? "b"').accepts("a" * 500 + "b" * 500)
            True
        """
        return self._accepts(read_text("accepts", text))

    def explain(self, text: Text) -> str:
        """Returns a sentence that says where `text` stops matching, and what was expected there.

        Example:
            >>> print(jfsm.from_gbnf('root ::= "(" root* ")"').explain("(()]"))
            Rejected at index 3, after '(()': found ']', expected [()].
        """
        return self._explain(read_text("explain", text))

    def repeat(
        self, min: int = 0, max: int | None = None, sep: "str | AutomatonLike | Grammar | None" = None
    ) -> "Grammar":
        """Returns a grammar that repeats this one from `min` to `max` times, as `Automaton.repeat` does.

        Example:
            >>> jfsm.from_gbnf('root ::= "(" root* ")"').repeat(1, sep=", ").accepts("(), (())")
            True
        """
        return _repeat(self, min, max, sep)

    def optional(self) -> "Grammar":
        """Returns a grammar that accepts the same texts, and also the empty text.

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
    fingerprint = property(_refuse, doc="Raises `UnsupportedError`. Only an `Automaton` has a fingerprint.")

    def __eq__(self, other: object) -> bool:
        """Equality of context-free languages is undecidable, so a written grammar equals only itself.

        The grammars of schemas are compared if they were built alike, or if a short text tells them apart.
        """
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
    """A long chain `a | b | c ...` or `a + b + c ...`, which is built only when it is first used.

    Python joins two operands at a time, and building each intermediate result would take quadratic time.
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
        # The user may have raised the limits around the join or around its first use, so both count.
        made, now = vars(self._limits), vars(_limits.current())
        with _limits.limits(**{name: max(made[name], now[name]) for name in made}):
            result = _join(self._parts, self._operator)
        return _grammar_of(result) or around_values(to_dfa(result), {}, Budget())[0]

    _network, _pushdown, _bounds, _max_depth, _holes, _omissions = (  # type: ignore[assignment]
        property(operator.attrgetter(f"_built.{name}"))
        for name in ("_network", "_pushdown", "_bounds", "_max_depth", "_holes", "_omissions")
    )


class FoldedAutomaton(Automaton):
    """A regular language that is stored as a `Pushdown`, with counters and sets of keys on its stack.

    The equivalent DFA needs a state for each count and each set of keys. It is therefore built only for an
    operation that needs it, such as `&`.
    """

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
    """Returns whether two constraints accept the same texts, or None if no quick test can tell."""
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
    """Returns the grammar of a network, and the warnings to give to the caller."""
    pushdown, bounds = pushdown_for(network, max_depth, budget)
    notices = [f"Tables will allow less than the grammar. {' '.join(bounds)}"] if bounds else []
    return Grammar(network, pushdown, tuple(bounds), max_depth), notices


def simplest(grammar: Grammar) -> Automaton | Grammar:
    """Returns an `Automaton` if the grammar needs no stack, and otherwise the grammar itself."""
    return grammar if grammar._bounds or grammar._pushdown.frames else from_dfa(grammar._pushdown.dfa)


def pushdown_of(constraint: object) -> Pushdown | None:
    """Returns the constraint's `Pushdown`, or None if the constraint is stored as a plain DFA."""
    grammar = _grammar_of(constraint)
    return grammar._pushdown if grammar else None


def _grammar_of(constraint: object) -> Grammar | None:
    if isinstance(constraint, FoldedAutomaton):
        return constraint._grammar
    return constraint if isinstance(constraint, Grammar) else None


def new_hole() -> int:
    """Returns a new symbol for a hole: a placeholder in a DFA, which a JSON value will later fill.

    The symbol is random so that it differs from every other hole, even one pickled in another process.
    """
    return specials.symbol_of(f"\0hole {secrets.token_hex(8)}")


def around_values(outline: DFA, holes: Mapping[int, Hole], budget: Budget) -> tuple[Grammar, list[str]]:
    """Returns the grammar in which each hole of `outline` is filled by its value, and the warnings."""
    pushdown, notices = filled(Pushdown(outline), holes, budget) if holes else (Pushdown(outline), [])
    return Grammar(of_dfa(outline), pushdown, (), None, holes, tuple(notices)), notices


def of_value(
    value: Value, notation: Notation, is_recursive: bool, budget: Budget
) -> tuple[Automaton | Grammar, list[str]]:
    """Returns the constraint whose whole text is one value, and the warnings to give to the caller."""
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
    """Returns `left | right` or `left + right`. Past a few operands, it defers the work to a `_LongJoin`."""
    sides = [(each, _grammar_of(each)) for each in (left, right)]
    if sum(grammar._operands if grammar else 1 for _, grammar in sides) <= _MOST_EAGER_OPERANDS:
        return _join([left, right], join)
    parts: list[Operand] = []
    for each, grammar in sides:
        if not isinstance(grammar, _LongJoin):
            parts.append(each if grammar else to_automaton(each))
        elif grammar._operator is join:
            parts += grammar._parts
        else:  # Build it now, or alternating `|` and `+` would nest past Python's recursion limit.
            parts.append(grammar._built if each is grammar else FoldedAutomaton(grammar._built))
    return FoldedAutomaton(_LongJoin(parts, join)) if _is_regular([left, right]) else _LongJoin(parts, join)


def _is_regular(operands: Sequence[Operand]) -> bool:
    grammars = (each for each in map(_grammar_of, operands) if each and not isinstance(each, _LongJoin))
    return not any(isinstance(each, Grammar) for each in operands) and not any(g._advice for g in grammars)


def _join(operands: Sequence[Operand], join: Callable[..., Node]) -> Any:
    """Joins the operands now. The result is an automaton if they are all regular, and otherwise a grammar."""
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
        except Overlap:  # A value cannot get its own stack frame where other text may begin the same way.
            if len(operands) > 2:  # Joining in pairs may let the later values keep their frames.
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
