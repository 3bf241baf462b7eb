"""Reads terminals as Lark's Earley parser does: each takes just the text that `re.match` would take there.

`re` tries its alternatives in order, so that text depends on what follows it.

- A *race* is the threads of one pattern in that order, each with conditions on the rest of the text. It is
  decided by the first thread that reaches an end and whose conditions hold.
- A *condition* says that a race is won, or, written ~race, that it is not. A lookahead is a race in which
  every end wins. A terminal may end at a match on the condition that this match wins its race.
- A *context* is the state of a DFA for each lookbehind, run from the start of the text.
- A *situation* is the race of the terminal that is being read, if any, with conditions and a context.
  It may have *rivals*: races of other terminals, none of which may take more text than that one.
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

Thread = tuple[int, Conditions]  # a step of the program
Context = tuple[int, ...]

START = 0  # the situation at the start of a text
_WIN, _MATCH, _EARLIER_MATCH = range(3)  # the steps at which threads end
_LOST, _WON = NEVER, ALWAYS  # the first two races


class _Situation(NamedTuple):
    race: int | None
    conditions: Conditions
    context: Context
    rivals: frozenset[int] = frozenset()


class Lexer:
    """Situations are numbers, and characters are masks of `alphabet`, which also has the sets in `others`."""

    def __init__(
        self, terminals: Mapping[int, Node], rivals: frozenset[int], others: Iterable[CharSet], budget: Budget
    ) -> None:
        self._budget, self._rivals = budget, rivals
        terminals = {**terminals, WORD: WORD_PATTERN} if rivals else terminals
        self._program: list[tuple[Any, ...]] = [("end",)] * 3
        self._behind: dict[Node, tuple[int, DFA]] = {}
        self._starts = {symbol: self._add(pattern, _MATCH) for symbol, pattern in terminals.items()}
        self._terminals, self._rival = terminals, functools.cache(self._rival_race)
        dfas = [dfa for _, dfa in self._behind.values()]
        sets = [step[1] for step in self._program if step[0] == "take"]
        self.alphabet = Alphabet([ANY, *sets, *others, *(c for dfa in dfas for c in dfa.charsets)], budget)
        masks = self.alphabet.masks
        self._context_rows = [[[(masks[c], to) for c, to in row] for row in dfa.rows()] for dfa in dfas]
        self._races = Numbering[tuple[Thread, ...]]((), ((_WIN, NO_CONDITIONS),))
        self._situations = Numbering(_Situation(None, NO_CONDITIONS, (0,) * len(dfas)))
        self.is_reading = functools.cache(self._is_reading)
        self.begun, self.ended = functools.cache(self._begun), functools.cache(self._ended)
        self.moves = functools.cache(self._moves)
        self._step, self._masks = functools.cache(self._step_race), functools.cache(self._race_masks)

    def may_stop(self, situation: int) -> bool:
        """Whether its conditions hold if the text ends here."""
        return self._hold_at_end(self._situations.key[situation].conditions)

    def _is_reading(self, situation: int) -> bool:
        return self._situations.key[situation].race is not None

    def _begun(self, situation: int, terminal: int) -> int:
        _, conditions, context, _ = self._situations.key[situation]
        race = self._races[self._closure([(self._starts[terminal], NO_CONDITIONS)], context)]
        others = frozenset(self._rival(other, context) for other in self._rivals - {terminal})
        return self._situations[_Situation(race, conditions, context, others)]

    def _rival_race(self, terminal: int, context: Context) -> int:
        """A second copy of its pattern, in which every end wins."""
        start = self._add(self._terminals[terminal], _WIN, _WIN)
        return self._races[self._closure([(start, NO_CONDITIONS)], context)]

    def _ended(self, situation: int) -> int | None:
        """The situation if the terminal ends here, or None if it cannot."""
        race, conditions, context, rivals = self._situations.key[situation]
        assert race is not None
        claim = self._decided((_WIN if step == _MATCH else step, own) for step, own in self._races.key[race])
        held = with_condition(conditions, claim)
        if held is None:
            return None
        return self._situations[_Situation(None, held | {~rival for rival in rivals}, context)]

    def _moves(self, situation: int) -> list[tuple[int, int]]:
        """Disjoint masks, each with the next situation."""
        race, conditions, context, rivals = self._situations.key[situation]
        rows = [
            own[state] if state >= 0 else [] for own, state in zip(self._context_rows, context, strict=True)
        ]
        taken = sum(self.alphabet.split((mask, ()) for mask in self._masks(race))) if race is not None else -1
        races = [*rivals, *(max(each, ~each) for each in conditions), race or _LOST]
        masks = {self.alphabet.masks[ANY], *(mask for row in rows for mask, _ in row)}.union(
            *map(self._masks, races)
        )
        self._budget.spend(10 + 2 * len(races))
        found: dict[int, int] = {}
        for mask in self.alphabet.split((mask & taken, ()) for mask in sorted(masks) if mask & taken):
            self._budget.spend(10 + 3 * len(races))
            bit = mask & -mask
            after = tuple(next((to for own, to in row if own & bit), -1) for row in rows)
            threads = () if race is None else self._step(race, bit, after)
            while threads and threads[-1][0] == _EARLIER_MATCH:
                threads = threads[:-1]
            held = self._step_conditions(conditions, bit, after) if threads or race is None else None
            if held is not None:
                steps = (self._step(rival, bit, after) for rival in rivals)
                running = frozenset(self._decided(t for t in own if t[0] != _WIN) for own in steps) - {_LOST}
                following = self._situations[_Situation(race and self._races[threads], held, after, running)]
                found[following] = found.get(following, 0) | mask
        return [(mask, following) for following, mask in found.items()]

    def _race_masks(self, race: int) -> frozenset[int]:
        """Those that the race tells apart in its next step."""
        masks = set()
        for step, conditions in self._races.key[race]:
            if self._program[step][0] == "take":
                masks.add(self.alphabet.masks[self._program[step][1]])
            masks.update(*(self._masks(max(each, ~each)) for each in conditions))
        return frozenset(masks)

    def _step_race(self, race: int, bit: int, context: Context) -> tuple[Thread, ...]:
        """After the character `bit`, and in the context that it leads to."""
        seeds = []
        self._budget.spend(10 + 2 * len(self._races.key[race]))
        for step, conditions in self._races.key[race]:
            kind, *arguments = self._program[step]
            if kind == "take" and not self.alphabet.masks[arguments[0]] & bit:
                continue
            if (held := self._step_conditions(conditions, bit, context)) is not None:
                seeds.append((arguments[1] if kind == "take" else step and _EARLIER_MATCH, held))
        return self._closure(seeds, context)

    def _step_conditions(self, conditions: Conditions, bit: int, context: Context) -> Conditions | None:
        held: Conditions | None = NO_CONDITIONS
        for condition in conditions:
            if held is not None:
                race = self._decided(self._step(max(condition, ~condition), bit, context))
                held = with_condition(held, race if condition >= 0 else ~race)
        return held

    def _decided(self, threads: Iterable[Thread]) -> int:
        """The race as a condition, without the threads that no longer matter to it."""
        kept = [(_EARLIER_MATCH if step == _MATCH else step, own) for step, own in threads]
        while kept and not self._may_win(kept[-1][0]):
            kept.pop()
        is_sure = (_WIN, NO_CONDITIONS) in kept and all(self._may_win(step) for step, _ in kept)
        return _WON if is_sure else self._races[tuple(kept)]

    def _may_win(self, step: int) -> bool:
        return step == _WIN or self._program[step][-1] == _WIN

    def _hold_at_end(self, conditions: Conditions) -> bool:
        def is_won(race: int) -> bool:
            ends = (
                step
                for step, own in self._races.key[race]
                if step <= _EARLIER_MATCH and self._hold_at_end(own)
            )
            return next(ends, None) == _WIN

        return all(is_won(max(each, ~each)) == (each >= 0) for each in conditions)

    def _closure(self, seeds: list[Thread], context: Context) -> tuple[Thread, ...]:
        """Follows the steps that take no character, in `re`'s order, up to the first sure end."""
        threads: dict[Thread, None] = {}
        # A thread also knows the rounds of repeats that it has begun at this very place.
        waiting = [(step, conditions, frozenset[int]()) for step, conditions in reversed(seeds)]
        seen = set()
        while waiting:
            if (thread := waiting.pop()) in seen:
                continue
            seen.add(thread)
            self._budget.spend(6)
            step, conditions, rounds = thread
            match self._program[step]:
                case ("fork", options):
                    waiting += [(option, conditions, rounds) for option in reversed(options)]
                case ("begin round", body):
                    waiting.append((body, conditions, rounds | {step}))
                case ("end round", begin, again, leave):  # `re` leaves a repeat after an empty round.
                    waiting.append((leave if begin in rounds else again, conditions, rounds - {begin}))
                case ("look", look, item, then):
                    if look.behind:
                        index, dfa = self._behind[look.item]
                        race = _WON if context[index] >= 0 and dfa.accepting[context[index]] else _LOST
                    else:
                        race = self._decided(self._closure([(item, NO_CONDITIONS)], context))
                    if (held := with_condition(conditions, ~race if look.negated else race)) is not None:
                        waiting.append((then, held, rounds))
                case _ if (step, NO_CONDITIONS) not in threads:
                    threads[step, conditions] = None
                    if step <= _EARLIER_MATCH and not conditions:
                        break
        return tuple(threads)

    def _emit(self, *step: Any) -> int:
        self._budget.spend(10)
        self._program.append(step)
        return len(self._program) - 1

    def _add(self, node: Node, then: int, end: int = _MATCH) -> int:
        """The step that matches `node` and goes on to `then`, in a pattern whose last step is `end`."""
        match node:
            case str():
                for character in reversed(node):
                    then = self._emit("take", charset.single(character), then, end)
                return then
            case Chars():
                return self._emit("take", node.chars, then, end)
            case Concat():
                for item in reversed(node.items):
                    then = self._add(item, then, end)
                return then
            case Either():
                return self._emit("fork", [self._add(option, then, end) for option in node.options])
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
        return self._emit("look", node, None if node.behind else self._add(node.item, _WIN, _WIN), then)

    def _add_repeat(self, node: Repeat, then: int, end: int) -> int:
        self._budget.check_ahead(10 * max(node.least, node.most or 0))
        start = then
        for _ in range(1 if node.most is None else node.most - node.least):
            begin = self._emit()
            fork = self._emit("fork", [then, begin] if node.lazy else [begin, then])
            last = self._emit("end round", begin, fork if node.most is None else start, then)
            self._program[begin], start = ("begin round", self._add(node.item, last, end)), fork
        for _ in range(node.least):
            start = self._add(node.item, start, end)
        return start


def _inside(node: Node) -> Iterator[Node]:
    yield node
    for child in [node.item] if isinstance(node, Look) else children(node):
        yield from _inside(child)
