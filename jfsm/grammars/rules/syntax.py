"""A grammar as its frontend reads it: a syntax tree for each rule."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator

from jfsm._errors import Error
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Chars, Concat, Either, Look, Node, Repeat
from jfsm.grammars.rules import symbols

REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}  # the least and the most, by suffix
_SAMPLE_SIZE = 64


@dataclasses.dataclass(eq=False, slots=True)
class Symbol(Chars):
    """A use of a rule or a terminal."""

    number: int


class Syntax:
    def __init__(self) -> None:
        self.names: list[str] = []
        self.rules: dict[int, Node] = {}
        self.terminals: dict[int, Node] = {}  # patterns that take just what `re.match` would
        self.ignored: set[int] = set()  # the terminals that may stand between any others
        self._symbols: dict[Hashable, Symbol] = {}

    def symbol(self, name: str, key: Hashable = None) -> Symbol:
        """The symbol for `key`, which defaults to `name`. A new key gets the next number."""
        key = name if key is None else key
        if key not in self._symbols:
            self._symbols[key] = Symbol(symbols.label(len(self.names)), len(self.names))
            self.names.append(name)
        return self._symbols[key]

    def uses(self) -> dict[int, set[int]]:
        return {rule: set(symbols_in(body)) for rule, body in self.rules.items()}

    def samples(self, budget: Budget) -> dict[int, str]:
        """A prefix of a shortest text of each symbol. A rule that derives no text is left out."""
        found = {number: sample(pattern, {}) or "x" for number, pattern in self.terminals.items()}
        uses = self.uses()
        for group in symbols.components(uses):
            used_by: dict[int, list[int]] = {rule: [] for rule in group}
            for rule in group:
                for used in uses[rule] & used_by.keys():
                    used_by[used].append(rule)
            # A first-in, first-out queue, so that a rule is not tried again after each of its many
            # alternatives.
            waiting = collections.OrderedDict.fromkeys(reversed(group))
            while waiting:
                rule, _ = waiting.popitem(last=False)
                budget.spend(10 + 5 * len(uses[rule]))
                text = sample(self.rules[rule], found)
                if text is not None and (rule not in found or len(text) < len(found[rule])):
                    found[rule] = text
                    waiting |= dict.fromkeys(used_by[rule])
        return found


def unknown_start(start: str, rules: Iterable[str]) -> Error:
    names = ", ".join(list(rules)[:10]) or "none"
    return Error(f"The grammar has no rule `{start}` to start at. Give `start=`. Its rules: {names}.")


def sample(node: Node, samples: dict[int, str]) -> str | None:
    """A prefix of a shortest text of `node`, with "x" for a character class. None if it has no text."""
    match node:
        case str():
            return node[:_SAMPLE_SIZE]
        case Symbol():
            return samples.get(node.number)
        case Chars():
            return _sample_character(node.chars)
        case DFA():
            return _sample_path(node)
        case Either():
            texts = (sample(option, samples) for option in node.options)
            return min((text for text in texts if text is not None), key=len, default=None)
        case Concat():
            parts = [text for item in node.items if (text := sample(item, samples)) is not None]
            return "".join(parts)[:_SAMPLE_SIZE] if len(parts) == len(node.items) else None
        case Repeat() if node.least:
            text = sample(node.item, samples)
            return text and (text * min(node.least, _SAMPLE_SIZE))[:_SAMPLE_SIZE]
    assert isinstance(node, Repeat | Look), "A frontend makes no other nodes."
    return ""


def _sample_character(chars: CharSet) -> str:
    low, high = min(chars, default=(0, 0))
    return chr(low) if len(chars) == 1 and low == high < 128 else "x"


def _sample_path(dfa: DFA) -> str | None:
    order, texts = [0] * bool(dfa.states), {0: ""}
    for state in order:
        if dfa.accepting[state]:
            return texts[state]
        for label, target in dfa.edges(state):
            if target not in texts:
                texts[target] = (texts[state] + _sample_character(dfa.charsets[label]))[:_SAMPLE_SIZE]
                order.append(target)
    return None


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Concat():
            return node.items
        case Either():
            return node.options
        case Repeat():
            return (node.item,)
    return ()


def with_children(node: Node, change: Callable[[Node], Node]) -> Node:
    match node:
        case Concat() | Either():
            return type(node)(tuple(map(change, children(node))))
        case Repeat():
            return Repeat(change(node.item), node.least, node.most)
    return node


def symbols_in(node: Node) -> Iterator[int]:
    waiting = [node]
    for each in waiting:
        if isinstance(each, Symbol):
            yield each.number
        waiting += children(each)
