"""A lexer that reads terminals as Lark's Earley parser does: each takes the text that `re.match` would.

`re` backtracks through its alternatives in order, so where a terminal ends depends on the text after it. The
terminal `/a+/` may end after "a" only if the next character is not another "a". A DFA cannot look ahead, so
this lexer lets the terminal end at once, and carries "the next character is not a" along as a condition.

The patterns are compiled to a program and simulated as in a Pike VM, with these parts:

- A *thread* is a program counter (`pc`), with conditions on the rest of the text.
- A *thread list* holds the threads of one pattern in `re`'s order of priority. Its result is that of the
  first thread that reaches an end and whose conditions hold. The list *succeeds* if that end is `_SUCCESS`.
- A *condition* is the number `n` of a thread list that must succeed, or `~n` for one that must not. A
  lookahead is a thread list whose every end is `_SUCCESS`. To end a terminal, the lexer turns its current
  match into `_SUCCESS`, and adds the resulting list as a condition.
- A *context* holds the state of one DFA for each lookbehind, run from the start of the text.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jfsm._errors import UnsupportedError
from jfsm.automata.algorithms.algebra import ALL_TEXT
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import ANY, Alphabet, CharSet
from jfsm.automata.core.conditions import ALWAYS, NEVER, NO_CONDITIONS, Conditions, with_condition
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.numbering import Numbering
from jfsm.automata.core.tree import Chars, Concat, Either, Look, Node, Repeat
from jfsm.grammars.machine.words import WORD, WORD_PATTERN
from jfsm.grammars.rules.syntax import children

Thread = tuple[int, Conditions]  # a program counter, and the conditions on the rest of the text
Context = tuple[int, ...]

START = 0  # the lexer's state at the start of a text
# The three instructions at which a thread ends: the end that makes a condition true, a match of the terminal
# at the current position, and a match at an earlier position.
_SUCCESS, _MATCH, _EARLIER_MATCH = range(3)
_FAILED, _SUCCEEDED = NEVER, ALWAYS  # the numbers of the two thread lists whose result is known


class _LexerState(NamedTuple):
    thread_list: int | None  # of the terminal that is being read, or None between terminals
    conditions: Conditions
    context: Context
    # Thread lists of the unsplittable terminals that began where this one did. None of them may match more
    # text than it does.
    longer_matches: frozenset[int] = frozenset()


class Lexer:
    """A DFA over lexer states, built on demand. States are numbers, and characters are masks of `alphabet`.

    `begun` starts a terminal, `moves` reads a character, and `ended` ends the terminal. The alphabet also
    distinguishes the sets in `others`. No terminal may end in the middle of a match of an `unsplittable`
    terminal that began at the same position: see `words.py`.
    """

    def __init__(
        self,
        terminals: Mapping[int, Node],
        unsplittable: frozenset[int],
        others: Iterable[CharSet],
        budget: Budget,
    ) -> None:
        self._budget, self._unsplittable = budget, unsplittable
        terminals = {**terminals, WORD: WORD_PATTERN} if unsplittable else terminals
        self._program: list[tuple[Any, ...]] = [("end",)] * 3
        self._behind: dict[Node, tuple[int, DFA]] = {}
        self._starts = {symbol: self._add(pattern, _MATCH) for symbol, pattern in terminals.items()}
        self._terminals, self._lookahead_for = terminals, functools.cache(self._start_lookahead)
        dfas = [dfa for _, dfa in self._behind.values()]
        sets = [instruction[1] for instruction in self._program if instruction[0] == "char"]
        self.alphabet = Alphabet([ANY, *sets, *others, *(c for dfa in dfas for c in dfa.charsets)], budget)
        masks = self.alphabet.masks
        self._context_rows = [[[(masks[c], to) for c, to in row] for row in dfa.rows()] for dfa in dfas]
        self._thread_lists = Numbering[tuple[Thread, ...]]((), ((_SUCCESS, NO_CONDITIONS),))
        self._states = Numbering(_LexerState(None, NO_CONDITIONS, (0,) * len(dfas)))
        self.is_reading = functools.cache(self._is_reading)
        self.begun, self.ended = functools.cache(self._begun), functools.cache(self._ended)
        self.moves = functools.cache(self._moves)
        self._step, self._masks = functools.cache(self._step_threads), functools.cache(self._thread_masks)

    def may_stop(self, state: int) -> bool:
        """Whether the state's conditions hold if the text ends here."""
        return self._hold_at_end(self._states.key[state].conditions)

    def _is_reading(self, state: int) -> bool:
        return self._states.key[state].thread_list is not None

    def _begun(self, state: int, terminal: int) -> int:
        _, conditions, context, _ = self._states.key[state]
        thread_list = self._thread_lists[self._closure([(self._starts[terminal], NO_CONDITIONS)], context)]
        others = frozenset(self._lookahead_for(other, context) for other in self._unsplittable - {terminal})
        return self._states[_LexerState(thread_list, conditions, context, others)]

    def _start_lookahead(self, terminal: int, context: Context) -> int:
        """The thread list of a second copy of the terminal's pattern, in which any match is a success."""
        start = self._add(self._terminals[terminal], _SUCCESS, _SUCCESS)
        return self._thread_lists[self._closure([(start, NO_CONDITIONS)], context)]

    def _ended(self, state: int) -> int | None:
        """The state after the current terminal ends here, or None if `re.match` could not end it here."""
        thread_list, conditions, context, longer_matches = self._states.key[state]
        assert thread_list is not None
        ends_here = self._as_condition(
            (_SUCCESS if pc == _MATCH else pc, own) for pc, own in self._thread_lists.key[thread_list]
        )
        held = with_condition(conditions, ends_here)
        if held is None:
            return None
        return self._states[_LexerState(None, held | {~longer for longer in longer_matches}, context)]

    def _moves(self, state: int) -> list[tuple[int, int]]:
        """The state's transitions, as disjoint masks of characters, each with the next state."""
        thread_list, conditions, context, longer_matches = self._states.key[state]
        rows = [
            own[dfa_state] if dfa_state >= 0 else []
            for own, dfa_state in zip(self._context_rows, context, strict=True)
        ]
        taken = (
            sum(self.alphabet.split((mask, ()) for mask in self._masks(thread_list)))
            if thread_list is not None
            else -1
        )
        thread_lists = [*longer_matches, *(max(each, ~each) for each in conditions), thread_list or _FAILED]
        masks = {self.alphabet.masks[ANY], *(mask for row in rows for mask, _ in row)}.union(
            *map(self._masks, thread_lists)
        )
        self._budget.spend(10 + 2 * len(thread_lists))
        found: dict[int, int] = {}
        for mask in self.alphabet.split((mask & taken, ()) for mask in sorted(masks) if mask & taken):
            self._budget.spend(10 + 3 * len(thread_lists))
            bit = mask & -mask
            after = tuple(next((to for own, to in row if own & bit), -1) for row in rows)
            threads = () if thread_list is None else self._step(thread_list, bit, after)
            while threads and threads[-1][0] == _EARLIER_MATCH:
                threads = threads[:-1]
            held = self._step_conditions(conditions, bit, after) if threads or thread_list is None else None
            if held is not None:
                steps = (self._step(longer, bit, after) for longer in longer_matches)
                running = frozenset(
                    self._as_condition(t for t in own if t[0] != _SUCCESS) for own in steps
                ) - {_FAILED}
                following = self._states[
                    _LexerState(thread_list and self._thread_lists[threads], held, after, running)
                ]
                found[following] = found.get(following, 0) | mask
        return [(mask, following) for following, mask in found.items()]

    def _thread_masks(self, thread_list: int) -> frozenset[int]:
        """The sets of characters that the threads and their conditions test next."""
        masks = set()
        for pc, conditions in self._thread_lists.key[thread_list]:
            if self._program[pc][0] == "char":
                masks.add(self.alphabet.masks[self._program[pc][1]])
            masks.update(*(self._masks(max(each, ~each)) for each in conditions))
        return frozenset(masks)

    def _step_threads(self, thread_list: int, bit: int, context: Context) -> tuple[Thread, ...]:
        """The threads after the character `bit`. `context` is the context after that character."""
        seeds = []
        self._budget.spend(10 + 2 * len(self._thread_lists.key[thread_list]))
        for pc, conditions in self._thread_lists.key[thread_list]:
            kind, *arguments = self._program[pc]
            if kind == "char" and not self.alphabet.masks[arguments[0]] & bit:
                continue
            if (held := self._step_conditions(conditions, bit, context)) is not None:
                seeds.append((arguments[1] if kind == "char" else pc and _EARLIER_MATCH, held))
        return self._closure(seeds, context)

    def _step_conditions(self, conditions: Conditions, bit: int, context: Context) -> Conditions | None:
        held: Conditions | None = NO_CONDITIONS
        for condition in conditions:
            if held is not None:
                thread_list = self._as_condition(self._step(max(condition, ~condition), bit, context))
                held = with_condition(held, thread_list if condition >= 0 else ~thread_list)
        return held

    def _as_condition(self, threads: Iterable[Thread]) -> int:
        """Numbers a thread list for use as a condition. Trailing threads that cannot succeed are dropped."""
        kept = [(_EARLIER_MATCH if pc == _MATCH else pc, own) for pc, own in threads]
        while kept and not self._may_succeed(kept[-1][0]):
            kept.pop()
        is_sure = (_SUCCESS, NO_CONDITIONS) in kept and all(self._may_succeed(pc) for pc, _ in kept)
        return _SUCCEEDED if is_sure else self._thread_lists[tuple(kept)]

    def _may_succeed(self, pc: int) -> bool:
        return pc == _SUCCESS or self._program[pc][-1] == _SUCCESS

    def _hold_at_end(self, conditions: Conditions) -> bool:
        def succeeds(thread_list: int) -> bool:
            ends = (
                pc
                for pc, own in self._thread_lists.key[thread_list]
                if pc <= _EARLIER_MATCH and self._hold_at_end(own)
            )
            return next(ends, None) == _SUCCESS

        return all(succeeds(max(each, ~each)) == (each >= 0) for each in conditions)

    def _closure(self, seeds: list[Thread], context: Context) -> tuple[Thread, ...]:
        """The epsilon closure of `seeds` in order of priority, cut after the first unconditional end."""
        threads: dict[Thread, None] = {}
        # Each entry also holds the loop iterations that began at this position, and so are still empty.
        waiting = [(pc, conditions, frozenset[int]()) for pc, conditions in reversed(seeds)]
        seen = set()
        while waiting:
            if (thread := waiting.pop()) in seen:
                continue
            seen.add(thread)
            self._budget.spend(6)
            pc, conditions, iterations = thread
            match self._program[pc]:
                case ("split", options):
                    waiting += [(option, conditions, iterations) for option in reversed(options)]
                case ("begin iteration", body):
                    waiting.append((body, conditions, iterations | {pc}))
                case ("end iteration", begin, again, leave):  # `re` leaves a loop after an empty iteration.
                    waiting.append(
                        (leave if begin in iterations else again, conditions, iterations - {begin})
                    )
                case ("look", look, item, then):
                    if look.behind:
                        index, dfa = self._behind[look.item]
                        thread_list = (
                            _SUCCEEDED if context[index] >= 0 and dfa.accepting[context[index]] else _FAILED
                        )
                    else:
                        thread_list = self._as_condition(self._closure([(item, NO_CONDITIONS)], context))
                    if (
                        held := with_condition(conditions, ~thread_list if look.negated else thread_list)
                    ) is not None:
                        waiting.append((then, held, iterations))
                case _ if (pc, NO_CONDITIONS) not in threads:
                    threads[pc, conditions] = None
                    if pc <= _EARLIER_MATCH and not conditions:
                        break
        return tuple(threads)

    def _emit(self, *instruction: Any) -> int:
        self._budget.spend(10)
        self._program.append(instruction)
        return len(self._program) - 1

    def _add(self, node: Node, then: int, end: int = _MATCH) -> int:
        """Compiles `node` so that it continues at `then`, and returns the `pc` of its first instruction.

        `end` is the instruction that ends the whole pattern: `_MATCH`, or `_SUCCESS` in a lookahead.
        """
        match node:
            case str():
                for character in reversed(node):
                    then = self._emit("char", charset.single(character), then, end)
                return then
            case Chars():
                return self._emit("char", node.chars, then, end)
            case Concat():
                for item in reversed(node.items):
                    then = self._add(item, then, end)
                return then
            case Either():
                return self._emit("split", [self._add(option, then, end) for option in node.options])
            case Repeat():
                return self._add_repeat(node, then, end)
        assert isinstance(node, Look), "A pattern has no other nodes."
        if node.behind and node.item not in self._behind:
            if any(isinstance(each, Look) and not each.behind for each in _inside(node.item)):
                raise UnsupportedError(
                    "A terminal with a lookahead or `\\b` inside a lookbehind is not supported."
                )
            self._behind[node.item] = (
                len(self._behind),
                determinize(Concat((ALL_TEXT, node.item)), self._budget),
            )
        return self._emit(
            "look", node, None if node.behind else self._add(node.item, _SUCCESS, _SUCCESS), then
        )

    def _add_repeat(self, node: Repeat, then: int, end: int) -> int:
        self._budget.check_ahead(10 * max(node.least, node.most or 0))
        start = then
        for _ in range(1 if node.most is None else node.most - node.least):
            begin = self._emit()
            split = self._emit("split", [then, begin] if node.lazy else [begin, then])
            last = self._emit("end iteration", begin, split if node.most is None else start, then)
            self._program[begin], start = ("begin iteration", self._add(node.item, last, end)), split
        for _ in range(node.least):
            start = self._add(node.item, start, end)
        return start


def _inside(node: Node) -> Iterator[Node]:
    yield node
    for child in [node.item] if isinstance(node, Look) else children(node):
        yield from _inside(child)
