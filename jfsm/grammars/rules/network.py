"""A grammar as a recursive transition network: one DFA for each rule, whose edges may name other rules."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jfsm._errors import LimitError, UnsatisfiableError
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core.budget import Budget, collector_paused
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import NOTHING, Chars, Concat, Node, Repeat, Without
from jfsm.grammars.rules import symbols
from jfsm.grammars.rules.boxes import extract_boxes
from jfsm.grammars.rules.syntax import Symbol, Syntax, with_children

# `from_syntax` copies a non-recursive rule into every rule above it, which is quadratic in a long chain.
# Rules above this many levels are left for `flatten` to inline.
_MOST_INLINED_LEVELS = 16


class StateEdges(NamedTuple):
    """The edges of one state, each with its target."""

    characters: list[tuple[CharSet, int]]
    symbols: list[tuple[int, int]]
    accepts: bool

    @property
    def is_end(self) -> bool:
        """Whether nothing can follow in the rule."""
        return not self.characters and not self.symbols


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    name: str
    dfa: DFA
    is_box: bool = False  # if so, it begins and ends with text of its own

    @functools.cached_property
    def labels(self) -> list[tuple[CharSet, list[int]]]:
        return list(map(symbols.split, self.dfa.charsets))

    @functools.cached_property
    def uses(self) -> set[int]:
        return {symbol for _, own in self.labels for symbol in own}

    @functools.cached_property
    def rows(self) -> list[StateEdges]:
        rows = [StateEdges([], [], accepts) for accepts in self.dfa.accepting.tolist()]
        labels = dict(zip(self.dfa.charsets, self.labels, strict=True))
        for row, edges in zip(rows, self.dfa.rows(), strict=True):
            for label, target in edges:
                chars, own = labels[label]
                if chars:
                    row.characters.append((chars, target))
                for symbol in own:
                    row.symbols.append((symbol, target))
        return rows


class Network(NamedTuple):
    """The rules of a grammar. No rule uses the root, and only the root may match the empty text."""

    root: int
    rules: dict[int, Rule]
    # The pattern of each terminal. None marks the boundary between two joined grammars: it reads no text, and
    # no terminal can look across it.
    terminals: dict[int, Node | None]
    ignored: frozenset[int] = frozenset()  # the terminals that may stand between any others


@collector_paused()
def from_syntax(syntax: Syntax, start: Symbol, budget: Budget) -> tuple[Network, list[str]]:
    """Builds the network of the rules that `start` uses, and returns it with any warnings for the user."""
    used = symbols.reached([start.number], syntax.uses())
    syntax.rules = {rule: body for rule, body in syntax.rules.items() if rule in used}
    samples = syntax.samples(budget)
    notices = _report_unproductive(syntax, samples, start)
    boxes = extract_boxes(syntax, samples, budget)
    uses = syntax.uses()
    uses = {rule: uses[rule] for rule in symbols.breadth_first([start.number], uses) if rule in uses}
    inlined: dict[int, DFA] = {}  # non-recursive rules, whose DFAs are put straight into their users
    levels: dict[int, int] = {}
    rules: dict[int, Rule] = {}

    def resolved(node: Node) -> Node:
        if not isinstance(node, Symbol):
            return with_children(node, resolved)
        if node.number not in samples:
            return NOTHING
        return inlined.get(node.number) or (node if samples[node.number] else Repeat(node, 0, 1))

    for group in symbols.components(uses):
        for rule in filter(samples.__contains__, group):
            tree, name = resolved(syntax.rules[rule]), syntax.names[rule]
            levels[rule] = 1 + max((levels.get(used, 0) for used in uses[rule]), default=0)
            with blaming(name):
                if (
                    len(group) == 1
                    and rule not in boxes
                    and rules.keys().isdisjoint(uses[rule])
                    and rule not in uses[rule]
                    and levels[rule] <= _MOST_INLINED_LEVELS
                ):
                    body = syntax.rules[rule]
                    alias = inlined.get(body.number) if isinstance(body, Symbol) else None
                    inlined[rule] = alias or determinize(tree, budget)
                else:
                    dfa = determinize(tree if samples[rule] else Without(tree, ""), budget)
                    rules[rule] = Rule(name, dfa, rule in boxes)
    root, tree = len(syntax.names), resolved(start)
    rules[root] = Rule(syntax.names[start.number], inlined.get(start.number) or determinize(tree, budget))
    terminals = {number: pattern for number, pattern in syntax.terminals.items() if number in used}
    return Network(root, rules, dict(terminals), frozenset(syntax.ignored)), notices


def of_dfa(dfa: DFA) -> Network:
    return Network(0, {0: Rule("", dfa)}, {})


def joined(networks: Sequence[Network], join: Callable[..., Node], budget: Budget) -> Network:
    """Combines networks under a new root.

    `join` gets a node for each network, and returns the root's tree.
    """
    boundary, root, size = 0, 1, 2
    rules: dict[int, Rule] = {}
    terminals: dict[int, Node | None] = {boundary: None}
    parts: list[Node] = []
    ignored: set[int] = set()
    for network in networks:
        for number, rule in network.rules.items():
            rules[size + number] = dataclasses.replace(rule, dfa=symbols.shifted(rule.dfa, size))
        terminals |= {size + number: pattern for number, pattern in network.terminals.items()}
        ignored |= {size + number for number in network.ignored}
        part, edge = rules.pop(size + network.root).dfa, Chars(symbols.label(boundary))
        parts.append(Concat((edge, part, edge)) if any(network.terminals.values()) else part)
        size += 1 + max(network.rules.keys() | network.terminals.keys())
    name = next(filter(None, (network.rules[network.root].name for network in networks)), "root")
    rules[root] = Rule(name, determinize(join(*parts), budget))
    return Network(root, rules, terminals, frozenset(ignored))


@contextlib.contextmanager
def blaming(name: str) -> Iterator[None]:
    """Names the rule in a `LimitError` from this block."""
    try:
        yield
    except LimitError as error:
        error.args = (f"The grammar grows too large at the rule `{name}`. {error}",)
        raise


def _report_unproductive(syntax: Syntax, samples: dict[int, str], start: Symbol) -> list[str]:
    """Returns a warning about rules that derive no text, or raises if the start is one of them."""
    uses = {rule: used for rule, used in syntax.uses().items() if rule not in samples}
    groups = [group for group in symbols.components(uses) if symbols.is_recursive(group, uses)]
    names = ", ".join(f"`{syntax.names[rule]}`" for group in groups[:5] for rule in group[:5])
    cause = f"{names} can never end: every alternative recurses"
    if start.number not in samples:
        raise UnsatisfiableError(f"The grammar matches no text at all. {cause}.")
    return [f"{cause}. What needs it is left out."] if groups else []
