"""The subset construction for NFAs with lookarounds, which anchors and word boundaries also are.

A *thread* is an NFA state and the claims that it has made about the rest of the text. A *group* is a set
of threads, and accepts the rest if one of them does with all its claims true. A *claim* says that a group
accepts the rest, or that it does not; so groups nest as deep as the lookarounds do.

A lookahead claims a new group, which runs its item and then takes anything. A lookbehind has a group that
runs from the start of the text, taking anything and then its item. Those groups together are the *context*.
Threads, groups and contexts are numbered as they appear; the claim that group g does not accept is ~g.
"""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.algorithms.nfa import ACCEPT, NFA
from jfsm.automata.core.charset import ANY, Alphabet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Look, Node

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
Claims = frozenset[int]

_NO_CLAIMS: Claims = frozenset()
_NEVER, _ALWAYS = 0, 1  # the first two groups


class _Memo(dict[Key, Value]):
    def __init__(self, compute: Callable[[Key], Value]) -> None:
        self._compute = compute

    def __missing__(self, key: Key) -> Value:
        value = self[key] = self._compute(key)
        return value


class _Numbering(dict[Key, int], Generic[Key]):
    def __init__(self) -> None:
        self.key: list[Key] = []

    def __missing__(self, key: Key) -> int:
        number = self[key] = len(self.key)
        self.key.append(key)
        return number


def determinize_guarded(nfa: NFA, start: int) -> DFA:
    return _Construction(nfa).run(start)


def _with_claim(claims: Claims, claim: int) -> Claims | None:
    """Adds a claim. `None` means that they cannot all be true."""
    if claim in (_ALWAYS, ~_NEVER):
        return claims
    if claim in (_NEVER, ~_ALWAYS) or ~claim in claims:
        return None
    return claims | {claim}


class _Construction:
    def __init__(self, nfa: NFA) -> None:
        self.nfa = nfa
        self.spend = nfa.budget.spend
        self.anything = nfa.state(jumps=[ACCEPT])
        nfa.moves[self.anything].append((ANY, self.anything))
        self.ahead: dict[Node, int] = {}  # the start state of each item
        self.behind: dict[Node, int] = {}  # each item's place in a context
        self.behind_starts: list[int] = []
        self._add_items()
        self.alphabet = Alphabet(nfa.charsets(), nfa.budget)
        self.all_chars = self.alphabet.masks[ANY]

        self.threads = _Numbering[tuple[int, Claims]]()
        self.groups = _Numbering[frozenset[int]]()
        self.contexts = _Numbering[tuple[int, ...]]()
        self.free_thread = self.threads[self.anything, _NO_CLAIMS]
        for group in (frozenset[int](), frozenset({self.free_thread})):
            self.groups[group]

        # The first four take a context as the second half of their key.
        self.closure = _Memo(self._closure)
        self.thread_step = _Memo(self._thread_step)
        self.group_step = _Memo(self._group_step)
        self.claims_step = _Memo(self._claims_step)
        self.context_step = _Memo(self._context_step)
        self.group_of = _Memo(self._group_of)

    def _add_items(self) -> None:
        nfa = self.nfa
        looks = list(nfa.guards.values())
        for look in looks:
            if look.item in (self.behind if look.behind else self.ahead):
                continue
            first = len(nfa.moves)
            if look.behind:
                loop = nfa.state(jumps=[nfa.add(look.item, ACCEPT)])
                nfa.moves[loop].append((ANY, loop))
                self.behind[look.item] = len(self.behind_starts)
                self.behind_starts.append(loop)
            else:
                self.ahead[look.item] = nfa.add(look.item, self.anything)
            looks += [nfa.guards[state] for state in range(first, len(nfa.moves)) if state in nfa.guards]

    def run(self, start: int) -> DFA:
        def step(state: tuple[int, int]) -> tuple[bool, list[tuple[int, tuple[int, int]]]]:
            accepts, moves = self.group_step[state]
            contexts = self.context_step[state[1]]
            self.spend(len(moves) * len(contexts) * self.alphabet.weight)
            return accepts, [
                (mask & context_mask, (group, context))
                for mask, group in moves
                if group != _NEVER
                for context_mask, context in contexts
                if mask & context_mask
            ]

        context = self.contexts[tuple(map(self._fresh_group, self.behind_starts))]
        return explore((self._fresh_group(start), context), step, self.alphabet, self.nfa.budget)

    def _fresh_group(self, state: int) -> int:
        return self.group_of[(self.threads[state, _NO_CLAIMS],)]

    def _group_of(self, threads: tuple[int, ...]) -> int:
        """The group of these threads, less those that others make needless."""
        self.spend(15 + 3 * len(threads))
        if self.free_thread in threads:
            return _ALWAYS
        by_claims: dict[Claims, list[int]] = {}
        for thread in threads:
            state, claims = self.threads.key[thread]
            by_claims.setdefault(claims, []).append(state)
        unconditional = set(by_claims.get(_NO_CLAIMS, ()))
        kept = frozenset(
            self.threads[state, claims]
            for claims, states in by_claims.items()
            for state in self.nfa.essential(states)
            if not (claims and state in unconditional)
        )
        return self.groups[kept]

    def _claim(self, look: Look, context: int) -> int:
        if look.behind:
            running = self.groups.key[self.contexts.key[context][self.behind[look.item]]]
            self.spend(3 * len(running))
            group = self.group_of[
                tuple(
                    self.threads[self.anything, claims]
                    for thread in running
                    for claims in self.closure[thread, context][0]
                )
            ]
        else:
            group = self._fresh_group(self.ahead[look.item])
        return ~group if look.negated else group

    def _closure(self, key: tuple[int, int]) -> tuple[list[Claims], list[tuple[int, Claims]]]:
        """Follows a thread's jumps. Gives the claims with which it gets to `ACCEPT`, and all it reaches."""
        thread, context = key
        reached = [self.threads.key[thread]]
        seen = set(reached)
        for state, before in reached:
            look = self.nfa.guards.get(state)
            claims = before if look is None else _with_claim(before, self._claim(look, context))
            self.spend(6 + 2 * len(self.nfa.jumps[state]) + (0 if look is None else 8 + len(before)))
            if claims is not None:
                for target in self.nfa.jumps[state]:
                    if (target, claims) not in seen:
                        seen.add((target, claims))
                        reached.append((target, claims))
        return [claims for state, claims in reached if state == ACCEPT], reached

    def _thread_step(self, key: tuple[int, int]) -> tuple[bool, list[tuple[int, tuple[int, ...]]]]:
        context = key[1]
        endings, reached = self.closure[key]
        found = []
        for state, claims in reached:
            for chars, target in self.nfa.moves[state]:
                mask = self.alphabet.masks[chars]
                outcomes = self.claims_step[claims, context][1]
                self.spend(3 + len(outcomes) * (3 + self.alphabet.weight))
                for claims_mask, after in outcomes:
                    if mask & claims_mask:
                        found.append((mask & claims_mask, (self.threads[target, after],)))
        self.spend(20)
        accepts = any(self.claims_step[claims, context][0] for claims in endings)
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
        masks = {_NEVER: self.all_chars - sum(parts)}
        for mask, threads in parts.items():
            after = self.group_of[threads]
            masks[after] = masks.get(after, 0) | mask
        return accepts, [(mask, after) for after, mask in masks.items() if mask]

    def _claims_step(self, key: tuple[Claims, int]) -> tuple[bool, list[tuple[int, Claims]]]:
        """Whether claims are true if the text ends here, and what they become wherever they may yet be."""
        claims, context = key
        true_at_end = True
        outcomes = {_NO_CLAIMS: self.all_chars}
        for claim in claims:
            accepts, moves = self.group_step[max(claim, ~claim), context]
            true_at_end &= accepts == (claim >= 0)
            self.spend(5 + len(outcomes) * len(moves) * self.alphabet.weight)
            earlier, outcomes = outcomes, {}
            for before, before_mask in earlier.items():
                for mask, group in moves:
                    if mask & before_mask:
                        self.spend(4 + len(before) // 2)
                        after = _with_claim(before, group if claim >= 0 else ~group)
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
