"""Splits a text into lexemes as llguidance does: by longest match, with no backtracking.

Only the lexemes that the grammar allows next are tried. The lexer continues while any of them can take the
next character. A lazy lexeme ends at its first match, and stops all the others. Ignored text is one more
lexeme, which wins a tie. So `/[a-z]+/ "s"` matches nothing, because the first lexeme always takes the "s".

This rule depends on all the parses at once, so it is applied after determinisation. The grammar is first
built with *marks*, which are extra symbols such as `BEGIN` before each lexeme. In that automaton, a state has
an edge for a character if some lexeme continues with it, and an edge for `BEGIN` if some lexeme may end. The
lexer takes the character's edge if there is one. Otherwise it takes `BEGIN`, and then the character.
"""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from jfsm._errors import UnsupportedError
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet, CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.numbering import Numbering
from jfsm.grammars.machine.pushdown import NO_STATE, Exit, Push, Pushdown
from jfsm.grammars.machine.reduction import Graph, reduced


def mark(name: Hashable) -> CharSet:
    return specials.of([specials.symbol_of(f"\0mark {name}")])


BEGIN, LAZY_END = mark("begin"), mark("lazy end")


class Ignored(NamedTuple):
    """The `%ignore` of one grammar. A nested grammar, such as a `%json` schema, has its own."""

    text: DFA
    is_once: bool  # whether it may not come twice in a row


class Lexing(NamedTuple):
    """What a grammar and its nested grammars ignore.

    If there are several `ignored`, optional marks tell which one applies. The lexer tests for their edges,
    but never follows them:

    - `mark(n)` comes after the `BEGIN` of a lexeme whose grammar has `ignored[n]`.
    - `mark(nesting)` comes after a lexeme. `nesting` holds the `n` of the lexeme's own grammar, and then
      those of the grammars around it.
    """

    ignored: Sequence[Ignored]
    nestings: Sequence[tuple[int, ...]]
    ignores_at_start: bool


class _MarkedState(NamedTuple):
    """A state of the automaton with marks."""

    state: int
    pushes: tuple[int, ...] = ()  # the push states that led here, and whose pushes the lexer has put off


class _GreedyState(NamedTuple):
    """A state of the lexer."""

    lexeme: _MarkedState | None
    # While the text may also be ignored text: the index into `ignored`, the state of that DFA, and the state
    # to resume in if the text is ignored.
    ignoring: tuple[int, int, _MarkedState] | None = None
    may_ignore: bool = True


class _Call(NamedTuple):
    push: int
    then: _GreedyState


def lexed(marked: Pushdown, lexing: Lexing, budget: Budget) -> Pushdown:
    """Turns the automaton with marks into the automaton of the texts that llguidance accepts."""
    return reduced(_without_dead_ends(_GreedyLexer(marked, lexing, budget).graph(), budget), budget)


class _GreedyLexer:
    def __init__(self, marked: Pushdown, lexing: Lexing, budget: Budget) -> None:
        self._marked, self._lexing, self._budget = marked, lexing, budget
        self._nestings = sorted(lexing.nestings, key=len, reverse=True)
        marks = [BEGIN, LAZY_END, *map(mark, [*range(len(lexing.ignored)), *lexing.nestings])]
        dfas = [marked.dfa, *(each.text for each in lexing.ignored)]
        self._alphabet = Alphabet([*marks, *(chars for dfa in dfas for chars in dfa.charsets)], budget)
        masks = self._alphabet.masks
        self._text = ~sum(masks[each] for each in marks)
        self._rows, *self._ignored_rows = (
            [[(masks[chars], target) for chars, target in row] for row in dfa.rows()] for dfa in dfas
        )
        self._rows.append([])  # `NO_STATE` is the last
        self._accepting = [*marked.dfa.accepting.tolist(), False]
        self._numbers = Numbering[tuple[type, _GreedyState | _Call | Exit]]()
        self._beginnings = functools.cache(self._moves_from_boundary)

    def graph(self) -> Graph:
        graph = Graph(self._alphabet, [], [], {}, {}, [])
        self._number(_GreedyState(_MarkedState(0), None, self._lexing.ignores_at_start))
        while (number := len(graph.rows)) < len(self._numbers.key):
            _, state = self._numbers.key[number]
            graph.rows.append(row := dict[int, int]())
            graph.accepting.append(False)
            if isinstance(state, _GreedyState):
                boundary, may_ignore = self._boundary(state)
                graph.accepting[number] = bool(boundary and self._accepting[boundary.state])
                going_on = list(self._moves(state.lexeme, state.ignoring))
                left = ~sum(mask for mask, _ in going_on)
                beginning = self._beginnings(boundary, may_ignore) if boundary else []
                for mask, target in going_on + [(mask & left, to) for mask, to in beginning if mask & left]:
                    row[target] = row.get(target, 0) | mask
                self._budget.spend(25 + 10 * len(going_on) + 3 * len(beginning))
            elif isinstance(state, _Call):
                graph.entries[number] = self._number(state.then)
                graph.returns[number] = dict(self._returns(state.push))
            else:
                graph.exits.append(number)
            self._budget.check_states(len(self._numbers.key))
        return graph

    def _number(self, state: _GreedyState | _Call | Exit) -> int:
        return self._numbers[type(state), state]

    def _boundary(self, scan: _GreedyState) -> tuple[_MarkedState | None, bool]:
        """The grammar's state if the lexeme ends here, and whether ignored text may follow."""
        if scan.ignoring:
            number, state, before = scan.ignoring
            if (ignored := self._lexing.ignored[number]).text.accepting[state]:
                return before, not ignored.is_once
        return scan.lexeme, scan.may_ignore

    def _moves_from_boundary(self, boundary: _MarkedState, may_ignore: bool) -> list[tuple[int, int]]:
        if (target := self._edge(boundary.state, BEGIN)) is None:
            return []
        begun = self._arrived(boundary, target)
        assert isinstance(begun, _MarkedState), "No box ends in `BEGIN`."
        number = self._ignored_between(boundary.state, begun.state) if may_ignore else None
        has_text = number is not None and self._ignored_rows[number]
        return list(self._moves(begun, (number or 0, 0, boundary) if has_text else None))

    def _ignored_between(self, boundary: int, begun: int) -> int | None:
        """The index of the `%ignore` that applies between two lexemes, or None.

        It belongs to the innermost grammar that contains the last lexeme and may contain the next one.
        """
        if len(self._lexing.ignored) == 1:
            return 0
        nesting = next(
            (each for each in self._nestings if self._edge(boundary, mark(each)) is not None), (0,)
        )
        return next((number for number in nesting if self._edge(begun, mark(number)) is not None), None)

    def _moves(
        self, lexeme: _MarkedState | None, ignoring: tuple[int, int, _MarkedState] | None
    ) -> Iterator[tuple[int, int]]:
        """The masks with which the lexeme or the ignored text continues, each with the next state."""
        row = self._rows[lexeme.state] if lexeme else []
        moves = [(mask & self._text, (target,)) for mask, target in row if mask & self._text]
        if ignoring:
            moves += [(mask, (~target,)) for mask, target in self._ignored_rows[ignoring[0]][ignoring[1]]]
        for mask, targets in self._alphabet.split(moves).items():
            after = self._arrived(lexeme, max(targets)) if lexeme and max(targets) >= 0 else None
            ignored = (ignoring[0], ~min(targets), ignoring[2]) if ignoring and min(targets) < 0 else None
            if isinstance(after, _MarkedState) and (ended := self._lazily_ended(after)) is not None:
                after, ignored = ended, None
            if isinstance(after, Exit) and ignored:
                raise UnsupportedError(
                    "An `%ignore` that may begin with the whole lexeme that closes a recursion "
                    "is not supported."
                )
            yield mask, self._number(after if isinstance(after, Exit) else _pushing(after, ignored))

    def _returns(self, push: int) -> Iterator[tuple[int, int]]:
        action = self._marked.actions[push]
        assert isinstance(action, Push)
        self._budget.spend(10 * len(action.returns))
        for number, state in enumerate(action.returns):
            if state != NO_STATE:
                if isinstance(ended := self._lazily_ended(_MarkedState(state)), Exit):
                    raise UnsupportedError(
                        "A `lazy` lexeme that closes one recursion where another lexeme closes a deeper one "
                        "is not supported."
                    )
                yield self._number(Exit(number)), self._number(_GreedyState(ended or _MarkedState(state)))

    def _lazily_ended(self, at: _MarkedState) -> _MarkedState | Exit | None:
        target = self._edge(at.state, LAZY_END)
        return None if target is None else self._arrived(at, target)

    def _edge(self, state: int, label: CharSet) -> int | None:
        wanted = self._alphabet.masks[label]
        return next((target for mask, target in self._rows[state] if mask & wanted), None)

    def _arrived(self, source: _MarkedState, target: int) -> _MarkedState | Exit:
        """Follows an edge to `target`. A push there is put off, and a pop cancels the latest such push."""
        action, pushes = self._marked.actions.get(target), source.pushes
        if isinstance(action, Push):
            return _MarkedState(action.then, (*pushes, target))
        if isinstance(action, Exit) and pushes:
            call = self._marked.actions[pushes[-1]]
            assert isinstance(call, Push)
            return _MarkedState(call.returns[action.number], pushes[:-1])
        return action if isinstance(action, Exit) else _MarkedState(target, pushes)


def _pushing(
    lexeme: _MarkedState | None, ignoring: tuple[int, int, _MarkedState] | None
) -> _GreedyState | _Call:
    """Makes the oldest pending push, if the lexeme and the ignored text agree on it.

    Until then the push must wait: `(` opens no bracket if it turns out to begin the comment `(*`.
    """
    places = [each for each in (lexeme, ignoring and ignoring[2]) if each]
    firsts = {each.pushes[:1] for each in places}
    if len(firsts) > 1 or firsts == {()}:
        return _GreedyState(lexeme, ignoring)
    inside = [each._replace(pushes=each.pushes[1:]) for each in places]
    return _Call(
        places[0].pushes[0], _GreedyState(lexeme and inside[0], ignoring and (*ignoring[:2], inside[-1]))
    )


def _without_dead_ends(graph: Graph, budget: Budget) -> Graph:
    """Removes the edges to states that cannot reach a match.

    Longest match creates such states: in `NAME NAME`, the first name never lets the second begin.
    """
    bit = {exit_: 2 << number for number, exit_ in enumerate(graph.exits)}  # 1 stands for a match
    reach = [bit.get(state, int(accepts)) for state, accepts in enumerate(graph.accepting)]
    sources: list[list[int]] = [[] for _ in reach]
    for state, row in enumerate(graph.rows):
        for target in (
            (graph.entries[state], *graph.returns[state].values()) if state in graph.entries else row
        ):
            sources[target].append(state)

    def returns(call: int) -> dict[int, int]:
        budget.spend(len(graph.returns[call]))
        return {
            exit_: to for exit_, to in graph.returns[call].items() if reach[graph.entries[call]] & bit[exit_]
        }

    changed = [state for state, own in enumerate(reach) if own]
    for target in changed:
        budget.spend(2 + 2 * len(sources[target]))
        for source in sources[target]:
            before = reach[source]
            for each in returns(source).values() if source in graph.entries else [target]:
                reach[source] |= reach[each]
            changed += [source] * (reach[source] != before)
    return graph._replace(
        rows=[{target: mask for target, mask in row.items() if reach[target]} for row in graph.rows],
        returns={
            call: {exit_: to if reach[to] else NO_STATE for exit_, to in returns(call).items()}
            for call in graph.entries
        },
    )
