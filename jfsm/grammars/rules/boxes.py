"""Finds the brackets around a grammar's recursion, and makes each bracketed part a rule of its own: a box.

For example, `term ::= [0-9]+ | "(" sum ")"` becomes `term ::= [0-9]+ | box` and `box ::= "(" sum ")"`. The
automaton pushes a frame when it enters a box, and pops it when it leaves. Keywords such as `begin` and `end`
serve as brackets where there are no real ones.

Any choice of boxes gives the same language, as long as each box begins and ends with text of its own. A good
choice leaves no self-embedding recursion outside boxes, and makes all the parses of an ambiguous text push
and pop at the same characters.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence

from jfsm.automata.core.budget import Budget
from jfsm.automata.core.tree import Chars, Concat, Either, Node, Repeat
from jfsm.grammars.rules import symbols
from jfsm.grammars.rules.syntax import Symbol, Syntax, children, sample, symbols_in, with_children

_OPENERS, _CLOSERS = "([{", ")]}"

Span = tuple[int, int]  # the indices of the first and the last item of a part of a sequence


def extract_boxes(syntax: Syntax, samples: dict[int, str], budget: Budget) -> set[int]:
    """Rewrites `syntax` in place, adds the new rules to `samples`, and returns the numbers of the boxes."""
    finder = _Finder(syntax, samples)
    if not finder.nesting:
        return set()
    for rule in sorted(finder.nesting):
        syntax.rules[rule] = finder.extracted(syntax.rules[rule], syntax.names[rule])
    uses = syntax.uses()
    boxes = finder.bracketed | finder.keyword_delimited
    recursive = {
        rule for group in symbols.components(uses) if symbols.is_recursive(group, uses) for rule in group
    }
    used_by = symbols.reversed_uses(uses)
    below, above = ({rule: own for rule, own in way.items() if rule not in boxes} for way in (uses, used_by))
    # Keywords make poorer brackets, since they may also be names. So a box between keywords is kept only if
    # it lies on a cycle that no other box breaks.
    for box in sorted(finder.keyword_delimited):
        # A search in either direction finds a cycle through the box, so the shorter one decides.
        searches = symbols.breadth_first(uses[box], below), symbols.breadth_first(used_by[box], above)
        for used, user in zip(*searches, strict=False) if box in recursive else ():
            budget.spend(6)
            if box in below.get(used, ()) or (user in above and user in uses[box]):
                break
        else:
            boxes.remove(box)
            below[box], above[box] = uses[box], used_by[box]
    boxes &= symbols.users(boxes & recursive, uses)
    _merge_alternatives(syntax, samples, boxes)
    return boxes


def _merge_alternatives(syntax: Syntax, samples: dict[int, str], boxes: set[int]) -> None:
    """Merges boxes that are alternatives of each other, and are used nowhere else, into one box.

    With `e ::= "(add " e ")" | "(sub " e ")" | ...`, each of n boxes would otherwise call all n.
    """
    counts = collections.Counter(symbol for body in syntax.rules.values() for symbol in symbols_in(body))

    def box_of(node: Node) -> Symbol | None:
        """The box that `node` refers to, directly or through one alias, if nothing else uses it."""
        for _ in range(2):
            while isinstance(node, Concat) and len(node.items) == 1:
                node = node.items[0]
            if not isinstance(node, Symbol) or counts[node.number] > 1 or node.number not in syntax.rules:
                break
            if node.number in boxes:
                return node if node.number in samples else None
            node = syntax.rules[node.number]
        return None

    def merged(node: Node, name: str) -> Node:
        node = with_children(node, lambda child: merged(child, name))
        if not isinstance(node, Either):
            return node
        found = {option: box.number for option in node.options if (box := box_of(option))}
        if len(found) < 2:
            return node
        box = syntax.symbol(name, key=object())
        syntax.rules[box.number] = Either(tuple(syntax.rules[each] for each in found.values()))
        samples[box.number] = min((samples[each] for each in found.values()), key=len)
        boxes.add(box.number)
        return Either((box, *(option for option in node.options if option not in found)))

    # A box was made after those inside it, and must be final before it is put in another.
    for rule in sorted(syntax.rules, key=lambda rule: (rule not in boxes, rule)):
        syntax.rules[rule] = merged(syntax.rules[rule], syntax.names[rule])


class _Finder:
    """Cuts boxes out of rule bodies. `nesting` holds the rules that are, or use, self-embedding rules."""

    def __init__(self, syntax: Syntax, samples: dict[int, str]) -> None:
        self._syntax, self._samples = syntax, samples
        uses = syntax.uses()
        nested = [group[0] for group in symbols.components(uses) if _is_self_embedding(group, syntax)]
        self.nesting = symbols.users(nested, uses)
        self.bracketed: set[int] = set()
        self.keyword_delimited: set[int] = set()

    def extracted(self, node: Node, name: str) -> Node:
        if not self._is_nesting(node):
            return node
        if not isinstance(node, Concat):
            return with_children(node, lambda child: self.extracted(child, name))
        items = list(_items(node))
        for find, kind in (
            (_between_brackets, self.bracketed),
            (self._between_keywords, self.keyword_delimited),
        ):
            texts = [None if self._is_nesting(item) else sample(item, self._samples) or "" for item in items]
            for first, last in reversed(find(items, texts)):
                inside = self.extracted(Concat(tuple(items[first + 1 : last])), name)
                body = Concat((items[first], inside, items[last]))
                # `"f(" e ")"` and `"g(" e ")"` share a box, or each would get a copy of all that is in `e`.
                box = self._syntax.symbol(
                    name, key=_structure_key(body) if kind is self.bracketed else object()
                )
                self._syntax.rules[box.number] = body
                if (text := sample(body, self._samples)) is not None:
                    self._samples[box.number] = text
                self.nesting.add(box.number)
                kind.add(box.number)
                items[first : last + 1] = [box]
        return Concat(tuple(self.extracted(item, name) for item in items))

    def _is_nesting(self, node: Node) -> bool:
        return not self.nesting.isdisjoint(symbols_in(node))

    def _between_keywords(self, items: Sequence[Node], texts: Sequence[str | None]) -> list[Span]:
        """The span from the text before the first nesting item to the text after the last one."""
        with_text = [index for index, text in enumerate(texts) if text]
        inner = (
            [index for index in range(with_text[0], with_text[-1]) if texts[index] is None]
            if with_text
            else []
        )
        if not inner:
            return []
        # A literal is the better closer, because its end is known at once. That of a rule for spaces is not.
        after = [index for index in with_text if index > inner[-1]]
        last = next((index for index in after if isinstance(items[index], str)), after[0])
        return [(max(index for index in with_text if index < inner[0]), last)]


def _structure_key(node: Node) -> Hashable:
    """A key that is equal for trees with the same structure. Nodes themselves compare by identity."""
    match node:
        case Chars():
            return node.chars
        case Repeat():
            return Repeat, _structure_key(node.item), node.least, node.most
        case Concat() | Either():
            return isinstance(node, Either), tuple(map(_structure_key, children(node)))
    return node


def _between_brackets(items: Sequence[Node], texts: Sequence[str | None]) -> list[Span]:
    """The outermost pairs of brackets that enclose a nesting item.

    Such an item's entry in `texts` is None.
    """
    spans: list[Span] = []
    opened = []
    for index, text in enumerate(texts):
        for character in text or "":
            if character in _OPENERS:
                opened.append(index)
            elif character in _CLOSERS and opened and None in texts[(first := opened.pop()) : index]:
                spans = [span for span in spans if span[0] < first]
                if not spans or spans[-1][1] < first:
                    spans.append((first, index))
    return spans


def _items(node: Node) -> Iterator[Node]:
    """Flattens nested sequences, and splits literals so that each bracket is an item of its own."""
    if isinstance(node, Concat):
        for item in node.items:
            yield from _items(item)
    elif isinstance(node, str):
        start = 0
        for index, character in enumerate(node):
            if character in _OPENERS + _CLOSERS:
                yield from filter(None, (node[start:index], character))
                start = index + 1
        yield from filter(None, [node[start:]])
    else:
        yield node


def _is_self_embedding(group: list[int], syntax: Syntax) -> bool:
    """Whether a component's recursion is neither all left recursion nor all right recursion."""
    members = set(group)
    places = [place for rule in group for place in _use_positions(syntax.rules[rule], members, True, True)]
    return not all(first for first, _ in places) and not all(last for _, last in places)


def _use_positions(node: Node, members: set[int], first: bool, last: bool) -> Iterator[tuple[bool, bool]]:
    """For each use of one of `members`, yields whether it is first in its rule, and whether it is last."""
    match node:
        case Symbol() if node.number in members:
            yield first, last
        case Either():
            for option in node.options:
                yield from _use_positions(option, members, first, last)
        case Concat():
            for index, item in enumerate(node.items):
                yield from _use_positions(
                    item, members, first and not index, last and index == len(node.items) - 1
                )
        case Repeat():
            yield from _use_positions(node.item, members, first and node.most == 1, last and node.most == 1)
