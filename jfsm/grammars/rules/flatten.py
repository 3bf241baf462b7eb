"""Inlines every rule that is not a box into the rules that use it.

Left and right recursion become loops. Any other recursion is unrolled to a given depth, which may lose texts.
Often it loses none, as for `sum ::= sum "+" sum | digit`. That is proved by comparing the result with a
regular superset of the rule's language.
"""

from collections.abc import Callable, Hashable

from jfsm.automata.algorithms.determinize import determinize, determinize_nfa
from jfsm.automata.algorithms.nfa import ACCEPT, NFA
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.grammars.rules import symbols
from jfsm.grammars.rules.network import Network, Rule, blaming

Rules = dict[int, Rule]
Return = tuple[int, int, int]  # a pending call: the callee, and the rule and the state to return to


def flatten(network: Network, depth: int, budget: Budget) -> tuple[Network, list[str]]:
    """Returns a network of only the root and the boxes, and the rules that lost texts to `depth`, by name."""
    rules = network.rules
    inner = {number for number, rule in rules.items() if not rule.is_box and number != network.root}
    uses = {number: rule.uses & inner for number, rule in rules.items()}
    groups = symbols.components(uses)
    needed = {used for group in groups for used in set().union(*map(uses.__getitem__, group)) - set(group)}
    flat: Rules = {}
    bounded: list[str] = []
    for group in groups:
        recursion = (
            _Recursion({n: rules[n] for n in group}, budget) if symbols.is_recursive(group, uses) else None
        )
        for number in group:
            if number in needed or number not in inner:
                rule = flat[number] = rules[number]
                if recursion:
                    with blaming(rule.name):
                        dfa, cut = recursion.unrolled(number, depth)
                    flat[number] = Rule(rule.name, dfa, rule.is_box)
                    bounded += cut
    flat = _inline_all(inner, flat, budget)
    used = symbols.reached([network.root], {number: rule.uses for number, rule in flat.items()})
    return Network(
        network.root,
        {number: rule for number, rule in flat.items() if number in used},
        {number: pattern for number, pattern in network.terminals.items() if number in used},
        network.ignored,
    ), bounded


def _inline_all(inner: set[int], rules: Rules, budget: Budget) -> Rules:
    """Inlines the `inner` rules. In `rules`, every rule must come after the inner rules that it uses.

    An inner rule is determinised on its own only if it has several continuations, and so will be copied. One
    with a single continuation goes straight into its user's NFA, so each rule of a long chain is built only
    once.
    """
    continuations: dict[int, set[Hashable]] = {number: set() for number in inner}
    built = rules.keys() - inner
    for number, rule in reversed(rules.items()):
        if number in built or len(continuations[number]) > 1:
            built.add(number)
            continuations[number] = {number}
        for row in rule.rows if rule.uses & inner else ():
            for symbol, target in row.symbols:
                if symbol in inner:
                    continuations[symbol] |= (
                        continuations[number] if rule.rows[target].is_end else {(number, target)}
                    )
    rules = dict(rules)
    for number, rule in rules.items():
        if number in built and rule.uses & inner:
            with blaming(rule.name):
                rules[number] = Rule(rule.name, _inlined(rule, rules, inner, budget), rule.is_box)
    return {number: rule for number, rule in rules.items() if number not in inner}


def _inlined(rule: Rule, rules: Rules, replaced: set[int], budget: Budget) -> DFA:
    nfa = NFA(budget, determinize)
    copies: dict[tuple[int, int], int] = {}
    waiting: list[tuple[int, int]] = []

    def enter(symbol: int, then: int) -> int:
        if (symbol, then) not in copies:
            copies[symbol, then] = nfa.state()
            waiting.append((symbol, then))
        return copies[symbol, then]

    start = _copy(nfa, rule, ACCEPT, replaced, enter)
    for symbol, then in waiting:
        nfa.epsilons[copies[symbol, then]].append(_copy(nfa, rules[symbol], then, replaced, enter))
    return determinize_nfa(nfa, start)


def _copy(nfa: NFA, rule: Rule, then: int, replaced: set[int], enter: Callable[[int, int], int]) -> int:
    """Copies a rule's DFA into the NFA so that it continues in `then`, and returns the copy's start.

    An edge for a `replaced` symbol becomes an epsilon edge to `enter(symbol, the edge's target)`.
    """
    if not (own := rule.uses & replaced):
        return nfa.add(rule.dfa, then)
    first, rows = len(nfa.moves), rule.rows
    states = [then if row.is_end else first + place for place, row in enumerate(rows)]
    for row in rows:
        moves = row.characters + [(symbols.label(s), target) for s, target in row.symbols if s not in own]
        nfa.state([(chars, states[target]) for chars, target in moves], [then] * row.accepts)
        nfa.budget.spend(5 * len(moves))
    for state, row in enumerate(rows, first):
        nfa.epsilons[state] += [
            enter(symbol, states[target]) for symbol, target in row.symbols if symbol in own
        ]
    return first


class _Recursion:
    """A set of mutually recursive rules. Symbols outside the set are treated as characters."""

    def __init__(self, rules: Rules, budget: Budget) -> None:
        self._rules = {number: rule for number, rule in rules.items() if rule.dfa.states}
        self._members, self._budget = set(rules), budget
        firsts = {n: [symbol for symbol, _ in rule.rows[0].symbols] for n, rule in self._rules.items()}
        left = [group for group in symbols.components(firsts) if symbols.is_recursive(group, firsts)]
        self._left_group = {number: group for group in left for number in group}
        self._looped: Rules = {}

    def unrolled(self, goal: int, depth: int) -> tuple[DFA, list[str]]:
        """The DFA of `goal` with at most `depth` pending calls of each rule. Tail calls do not count.

        Also returns the names of the rules that lose texts to that limit.
        """
        nfa, cut = NFA(self._budget, determinize), dict[str, None]()
        states: dict[tuple[tuple[Return, ...], int, int], int] = {}
        order: list[tuple[tuple[Return, ...], int, int]] = []

        def state(stack: tuple[Return, ...], number: int, place: int) -> int:
            if (key := (stack, number, place)) not in states:
                states[key] = nfa.state() if number in self._rules else dead
                order.extend([key] * (number in self._rules))
            return states[key]

        dead = nfa.state()
        start = state((), goal, 0)
        for stack, number, place in order:
            rule, source = self._without_left_recursion(number), states[stack, number, place]
            row = rule.rows[place] if rule.dfa.states else None
            if row is None:
                continue
            self._budget.spend(10 + (5 + len(stack)) * (len(row.characters) + len(row.symbols)))
            nfa.moves[source] += [(chars, state(stack, number, target)) for chars, target in row.characters]
            if row.accepts:
                nfa.epsilons[source].append(state(stack[:-1], *stack[-1][1:]) if stack else ACCEPT)
            for symbol, target in row.symbols:
                if symbol not in self._members:
                    nfa.moves[source].append((symbols.label(symbol), state(stack, number, target)))
                    continue
                after = rule.rows[target]
                if not after.is_end:
                    if sum(called == symbol for called, _, _ in stack) < depth:
                        nfa.epsilons[source].append(state((*stack, (symbol, number, target)), symbol, 0))
                        continue
                    cut[self._rules.get(symbol, rule).name] = None
                if after.accepts:  # Make a tail call. Whatever else could follow the call is given up.
                    nfa.epsilons[source].append(state(stack, symbol, 0))
        dfa = determinize_nfa(nfa, start)
        return dfa, list(cut) if cut and dfa.fingerprint != self._superset(goal).fingerprint else []

    def _superset(self, goal: int) -> DFA:
        """A regular superset of `goal`, in which a rule may return to any of its call sites."""
        nfa = NFA(self._budget, determinize)
        starts, ends = ({number: nfa.state() for number in sorted(self._members)} for _ in range(2))

        def enter(symbol: int, then: int) -> int:
            nfa.epsilons[ends[symbol]].append(then)
            return starts[symbol]

        for number, rule in self._rules.items():
            nfa.epsilons[starts[number]].append(_copy(nfa, rule, ends[number], self._members, enter))
        return determinize_nfa(nfa, enter(goal, ACCEPT))

    def _without_left_recursion(self, goal: int) -> Rule:
        """The rule `goal` after the left-corner transform.

        The new rule begins as any rule of the left-recursive component may. When that rule ends, it continues
        inside a rule that begins with it. So `a ::= a "x" | "y"` becomes `a ::= "y" "x"*`.
        """
        if goal not in self._left_group:
            return self._rules[goal]
        if goal not in self._looped:
            nfa = NFA(self._budget, determinize)
            start, ends = nfa.state(), {number: nfa.state() for number in self._left_group[goal]}
            nfa.epsilons[ends[goal]].append(ACCEPT)
            for number, end in ends.items():
                first, row = nfa.add(self._rules[number].dfa, end), self._rules[number].rows[0]
                nfa.moves[start] += [(chars, first + target) for chars, target in row.characters]
                for symbol, target in row.symbols:
                    if symbol in ends:
                        nfa.epsilons[ends[symbol]].append(first + target)
                    else:
                        nfa.moves[start].append((symbols.label(symbol), first + target))
            self._looped[goal] = Rule(self._rules[goal].name, determinize_nfa(nfa, start))
        return self._looped[goal]
