"""From any syntax tree to its minimal DFA, by the subset construction."""

from jfsm.automata.algorithms.lookaround import determinize_with_lookarounds
from jfsm.automata.algorithms.minimize import explore
from jfsm.automata.algorithms.nfa import ACCEPT, NFA
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import Alphabet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Node

Subset = tuple[int, ...]  # NFA states, before their epsilon edges are followed
Step = tuple[bool, list[tuple[int, Subset]]]


def determinize(tree: Node, budget: Budget) -> DFA:
    """The texts that `tree` matches from start to end."""
    nfa = NFA(budget, determinize)
    start = nfa.add(tree)
    return determinize_with_lookarounds(nfa, start) if nfa.lookarounds else determinize_nfa(nfa, start)


def determinize_nfa(nfa: NFA, start: int) -> DFA:
    """The minimal DFA of an NFA that has no lookarounds."""
    budget, moves, epsilons = nfa.budget, nfa.moves, nfa.epsilons
    alphabet = Alphabet(nfa.charsets(), budget)
    masks = alphabet.masks
    known: list[Step | None] = [None] * len(moves)

    def disjoint(overlapping: list[tuple[int, Subset]]) -> list[tuple[int, Subset]]:
        covered = 0
        for mask, _ in overlapping:
            if covered & mask or not mask:
                break
            covered |= mask
        else:
            return overlapping
        parts = alphabet.split(overlapping)
        budget.spend(sum(5 + len(targets) // 2 for targets in parts.values()))
        return [(mask, nfa.without_subsumed(targets)) for mask, targets in parts.items()]

    def step_afresh(subset: Subset) -> Step:
        reached, seen = list(subset), set(subset)
        found: list[tuple[int, Subset]] = []
        work = 0
        for source in reached:
            for chars, target in moves[source]:
                found.append((masks[chars], (target,)))
            for target in epsilons[source]:
                work += 2
                if target not in seen:
                    seen.add(target)
                    reached.append(target)
        budget.spend(work + 3 * len(found))
        return ACCEPT in seen, disjoint(found)

    def step_alone(state: int) -> Step:
        result = known[state] = step_afresh((state,))
        return result

    def step(subset: Subset) -> Step:
        if len(subset) == 1:
            return known[subset[0]] or step_alone(subset[0])
        accepts, found = False, []
        for state in subset:
            state_accepts, state_moves = known[state] or step_alone(state)
            accepts |= state_accepts
            found += state_moves
        size = sum([len(targets) for _, targets in found])
        if size > 8 * len(moves):  # The states lead to each other by epsilon edges, as in `a?a?a?`.
            budget.spend(len(subset) + len(found))
            return step_afresh(subset)
        budget.spend(len(subset) + len(found) + size // 8)
        return accepts, disjoint(found)

    first: Subset = (start,)
    return explore(first, step, alphabet, budget)
