"""The subset construction for NFAs with lookarounds. Anchors and word boundaries are lookarounds too.

A DFA cannot look ahead. So in `(?=ab)a.`, it passes the lookahead at once, and carries along the condition
"the rest of the text begins with ab". After it has read "a", the condition is "the rest begins with b".

- A *thread* is an NFA state, with the conditions that it has collected on its way.
- A *group* is a set of threads. It accepts the rest of the text if one of its threads does, and all of that
  thread's conditions hold.
- A *condition* is the number `g` of a group that must accept the rest of the text, or `~g` for one that must
  not.

A lookahead adds a condition on a new group, which matches the lookahead's item followed by any text. A
lookbehind has a group that runs from the start of the text, and matches any text followed by the item. The
groups of all the lookbehinds together are the *context*. Threads, groups and contexts are numbered as they
appear.
"""

from collections.abc import Callable, Hashable
from typing import TypeVar

from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.algorithms.nfa import ACCEPT, NFA
from jfsm.automata.core.charset import ANY, Alphabet
from jfsm.automata.core.conditions import ALWAYS, NEVER, NO_CONDITIONS, Conditions, with_condition
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.numbering import Numbering
from jfsm.automata.core.tree import Look, Node

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class _Memo(dict[Key, Value]):
    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: Key) -> Value:
        value = self[key] = self._compute(key)
        return value


def determinize_with_lookarounds(nfa: NFA, start: int) -> DFA:
    return _SubsetConstruction(nfa).run(start)


class _SubsetConstruction:
    def __init__(self, nfa: NFA) -> None:
        self.nfa = nfa
        self.spend = nfa.budget.spend
        self.accept_all = nfa.state(epsilons=[ACCEPT])
        nfa.moves[self.accept_all].append((ANY, self.accept_all))
        self.ahead: dict[Node, int] = {}  # the start state of each item
        self.behind: dict[Node, int] = {}  # each item's place in a context
        self.behind_starts: list[int] = []
        self._add_items()
        self.alphabet = Alphabet(nfa.charsets(), nfa.budget)
        self.all_chars = self.alphabet.masks[ANY]

        self.threads = Numbering[tuple[int, Conditions]]()
        self.contexts = Numbering[tuple[int, ...]]()
        self.accept_all_thread = self.threads[self.accept_all, NO_CONDITIONS]
        self.groups = Numbering(frozenset[int](), frozenset({self.accept_all_thread}))  # NEVER and ALWAYS

        # The first four take a context as the second half of their key.
        self.closure = _Memo(self._closure)
        self.thread_step = _Memo(self._thread_step)
        self.group_step = _Memo(self._group_step)
        self.conditions_step = _Memo(self._conditions_step)
        self.context_step = _Memo(self._context_step)
        self.group_of = _Memo(self._group_of)

    def _add_items(self) -> None:
        nfa = self.nfa
        looks = list(nfa.lookarounds.values())
        for look in looks:
            if look.item in (self.behind if look.behind else self.ahead):
                continue
            first = len(nfa.moves)
            if look.behind:
                loop = nfa.state(epsilons=[nfa.add(look.item, ACCEPT)])
                nfa.moves[loop].append((ANY, loop))
                self.behind[look.item] = len(self.behind_starts)
                self.behind_starts.append(loop)
            else:
                self.ahead[look.item] = nfa.add(look.item, self.accept_all)
            looks += [
                nfa.lookarounds[state] for state in range(first, len(nfa.moves)) if state in nfa.lookarounds
            ]

    def run(self, start: int) -> DFA:
        def step(state: tuple[int, int]) -> tuple[bool, list[tuple[int, tuple[int, int]]]]:
            accepts, moves = self.group_step[state]
            contexts = self.context_step[state[1]]
            self.spend(len(moves) * len(contexts) * self.alphabet.weight)
            return accepts, [
                (mask & context_mask, (group, context))
                for mask, group in moves
                if group != NEVER
                for context_mask, context in contexts
                if mask & context_mask
            ]

        context = self.contexts[tuple(map(self._fresh_group, self.behind_starts))]
        return explore((self._fresh_group(start), context), step, self.alphabet, self.nfa.budget)

    def _fresh_group(self, state: int) -> int:
        return self.group_of[(self.threads[state, NO_CONDITIONS],)]

    def _group_of(self, threads: tuple[int, ...]) -> int:
        """The group of these threads, without those that others subsume."""
        self.spend(15 + 3 * len(threads))
        if self.accept_all_thread in threads:
            return ALWAYS
        by_conditions: dict[Conditions, list[int]] = {}
        for thread in threads:
            state, conditions = self.threads.key[thread]
            by_conditions.setdefault(conditions, []).append(state)
        unconditional = set(by_conditions.get(NO_CONDITIONS, ()))
        kept = frozenset(
            self.threads[state, conditions]
            for conditions, states in by_conditions.items()
            for state in self.nfa.without_subsumed(states)
            if not (conditions and state in unconditional)
        )
        return self.groups[kept]

    def _condition(self, look: Look, context: int) -> int:
        if look.behind:
            running = self.groups.key[self.contexts.key[context][self.behind[look.item]]]
            self.spend(3 * len(running))
            group = self.group_of[
                tuple(
                    self.threads[self.accept_all, conditions]
                    for thread in running
                    for conditions in self.closure[thread, context][0]
                )
            ]
        else:
            group = self._fresh_group(self.ahead[look.item])
        return ~group if look.negated else group

    def _closure(self, key: tuple[int, int]) -> tuple[list[Conditions], list[tuple[int, Conditions]]]:
        """A thread's epsilon closure: the conditions under which it accepts, and all the threads in it."""
        thread, context = key
        reached = [self.threads.key[thread]]
        seen = set(reached)
        for state, before in reached:
            look = self.nfa.lookarounds.get(state)
            conditions = before if look is None else with_condition(before, self._condition(look, context))
            self.spend(6 + 2 * len(self.nfa.epsilons[state]) + (0 if look is None else 8 + len(before)))
            if conditions is not None:
                for target in self.nfa.epsilons[state]:
                    if (target, conditions) not in seen:
                        seen.add((target, conditions))
                        reached.append((target, conditions))
        return [conditions for state, conditions in reached if state == ACCEPT], reached

    def _thread_step(self, key: tuple[int, int]) -> tuple[bool, list[tuple[int, tuple[int, ...]]]]:
        context = key[1]
        endings, reached = self.closure[key]
        found = []
        for state, conditions in reached:
            for chars, target in self.nfa.moves[state]:
                mask = self.alphabet.masks[chars]
                outcomes = self.conditions_step[conditions, context][1]
                self.spend(3 + len(outcomes) * (3 + self.alphabet.weight))
                for conditions_mask, after in outcomes:
                    if mask & conditions_mask:
                        found.append((mask & conditions_mask, (self.threads[target, after],)))
        self.spend(20)
        accepts = any(self.conditions_step[conditions, context][0] for conditions in endings)
        return accepts, list(self.alphabet.split(found).items())

    def _group_step(self, key: tuple[int, int]) -> tuple[bool, list[tuple[int, int]]]:
        """Whether a group accepts if the text ends here, and what it becomes on every character."""
        group, context = key
        accepts, found = False, []
        for thread in self.groups.key[group]:
            thread_accepts, moves = self.thread_step[thread, context]
            accepts |= thread_accepts
            found += moves
        parts = self.alphabet.split(found)
        self.spend(20 + 2 * len(self.groups.key[group]) + sum(5 + len(part) // 4 for part in parts.values()))
        masks = {NEVER: self.all_chars - sum(parts)}
        for mask, threads in parts.items():
            after = self.group_of[threads]
            masks[after] = masks.get(after, 0) | mask
        return accepts, [(mask, after) for after, mask in masks.items() if mask]

    def _conditions_step(self, key: tuple[Conditions, int]) -> tuple[bool, list[tuple[int, Conditions]]]:
        """Whether the conditions hold if the text ends here, and what they become after each character."""
        conditions, context = key
        true_at_end = True
        outcomes = {NO_CONDITIONS: self.all_chars}
        for condition in conditions:
            accepts, moves = self.group_step[max(condition, ~condition), context]
            true_at_end &= accepts == (condition >= 0)
            self.spend(5 + len(outcomes) * len(moves) * self.alphabet.weight)
            earlier, outcomes = outcomes, {}
            for before, before_mask in earlier.items():
                for mask, group in moves:
                    if mask & before_mask:
                        self.spend(4 + len(before) // 2)
                        after = with_condition(before, group if condition >= 0 else ~group)
                        if after is not None:
                            outcomes[after] = outcomes.get(after, 0) | mask & before_mask
        return true_at_end, [(mask, after) for after, mask in outcomes.items()]

    def _context_step(self, context: int) -> list[tuple[int, int]]:
        parts = self.alphabet.split(
            [(self.all_chars, ())]
            + [
                (mask, (place, after))
                for place, group in enumerate(self.contexts.key[context])
                for mask, after in self.group_step[group, context][1]
            ]
        )
        outcomes = []
        for mask, pairs in parts.items():
            self.spend(10 + 2 * len(pairs))
            in_order = sorted(zip(pairs[::2], pairs[1::2], strict=True))
            outcomes.append((mask, self.contexts[tuple(after for _, after in in_order)]))
        return outcomes
