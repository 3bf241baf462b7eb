"""The shape of arrays. It holds demands on the items, which are worked out when needed."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from jfsm.schema.read.document import Demands, Literal, SchemaNode, joined
from jfsm.schema.shapes.shape import Context, Sized, Violation, Whole


class ItemRule(NamedTuple):
    """What one schema asks of items."""

    prefix: tuple[SchemaNode, ...]
    rest: SchemaNode | None
    start: int  # the index from which `rest` applies

    def at(self, index: int) -> SchemaNode | None:
        return self.prefix[index] if index < len(self.prefix) else self.rest if index >= self.start else None


class Count(NamedTuple):
    """How many items, from index `start` on, must meet a literal."""

    literal: Literal
    least: int = 1
    most: int | None = None
    start: int = 0


Tally = tuple[int, ...]  # for each count of an array, how many items have met it so far


@dataclasses.dataclass(frozen=True, eq=False)
class Array(Sized):
    type = "array"
    counted = "Items"
    rules: tuple[ItemRule, ...] = ()
    failing: tuple[tuple[int, SchemaNode], ...] = ()  # schemas that the item at an index must fail
    counts: tuple[Count, ...] = ()
    unique: SchemaNode | None = None  # the schema that asks for it

    @property
    def head(self) -> int:
        """The index from which all items are alike."""
        starts = [max(rule.start, len(rule.prefix)) for rule in self.rules]
        starts += [count.start for count in self.counts]
        return max([0, *starts, *(index + 1 for index, _ in self.failing)])

    def item(self, index: int) -> Demands:
        passing = [(node, True) for rule in self.rules if (node := rule.at(index))]
        return joined((), *passing, *((node, False) for at, node in self.failing if at == index))

    def ways(self, index: int, tally: Tally) -> Iterator[tuple[Demands, Tally]]:
        """The demands on an item for each way in which it can add to the tally."""
        choices = []
        for so_far, ((node, passes), least, most, start) in zip(tally, self.counts, strict=True):
            # With no upper bound, it does no harm to miss a match.
            miss: Demands = () if most is None or index < start else ((node, not passes),)
            choices.append([(miss, so_far)])
            if index >= start and so_far < (least if most is None else most):
                choices[-1].append((((node, passes),), so_far + 1))
        for choice in itertools.product(*choices):
            literals = [literal for demands, _ in choice for literal in demands]
            yield joined(self.item(index), *literals), tuple(counted for _, counted in choice)

    def is_complete(self, length: int, tally: Tally) -> bool:
        return length >= self.least and all(n >= c.least for n, c in zip(tally, self.counts, strict=True))

    def meet(self, node: SchemaNode, context: Context) -> Self | None:
        rules = self.rules + _item_rules(node, node.binding)
        counts = self.counts + _counts(node, node.keywords)
        # An older draft ignores these, and so asks no less of `items`, `unevaluatedItems` and `contains`.
        if "prefixItems" in node.keywords and "prefixItems" not in node.binding:
            rules += (ItemRule(tuple(node.children("prefixItems")), None, 0),)
        if "minContains" in node.keywords and "minContains" not in node.binding:
            counts += _counts(node, node.binding)
        unique = node if node.keywords.get("uniqueItems") else self.unique
        return self.but(rules=rules, counts=counts, unique=unique).meet_size(node)

    def unevaluated(self, node: SchemaNode, since: int) -> Self:
        """Applies `unevaluatedItems`. The node's own rules are those from index `since` on."""
        own = self.rules[since:]
        if "unevaluatedItems" not in node.keywords or any(rule.rest for rule in own):
            return self
        start = max((rule.start for rule in own), default=0)
        return self.but(rules=(*self.rules, ItemRule((), node["unevaluatedItems"], start)))

    def violations(self, node: SchemaNode, context: Context) -> Iterator[Violation]:
        yield from self.size_violations(node)
        for rule in _item_rules(node, node.binding):
            for index in range(max(len(rule.prefix), min(self.least, 1))):
                if (item := rule.at(index)) and not context.is_empty(joined(self.item(index), (item, False))):
                    shape = self.but(failing=(*self.failing, (index, item))).sized(index + 1, None, node)
                    whole = index < self.least and context.is_empty(joined(self.item(index), (item, True)))
                    yield Whole(shape) if shape and whole else shape
            later = range(rule.start, max(self.head, rule.start) + 1)
            if rule.rest and not all(
                context.is_empty(joined(self.item(i), (rule.rest, False))) for i in later
            ):
                shape = self.but(counts=(*self.counts, Count((rule.rest, False), start=rule.start)))
                yield shape.sized(rule.start + 1, None, node)
        for count in _counts(node, node.binding):
            if count.least:
                yield self.but(counts=(*self.counts, Count(count.literal, 0, count.least - 1)))
            if count.most is not None:
                yield self.but(counts=(*self.counts, Count(count.literal, count.most + 1)))
        if node.binding.get("uniqueItems") and not self.unique:
            yield node.refusal("uniqueItems", "arrays that break it cannot be listed")
        if node.binding.get("unevaluatedItems", True) is not True:
            yield node.refusal("unevaluatedItems", "arrays that break it cannot be listed")

    def is_empty(self, context: Context) -> bool:
        return any(context.is_empty(self.item(index)) for index in range(min(self.least, self.head + 1)))


def _item_rules(node: SchemaNode, keywords: dict[str, Any]) -> tuple[ItemRule, ...]:
    prefix = tuple(node.children("prefixItems")) if "prefixItems" in keywords else ()
    rest = node["items"] if isinstance(keywords.get("items"), dict | bool) else None
    rules = (ItemRule(prefix, rest, len(prefix)),) if prefix or rest else ()
    if isinstance(keywords.get("items"), list):
        rest = node["additionalItems"] if "additionalItems" in keywords else None
        return (*rules, ItemRule(tuple(node.children("items")), rest, len(keywords["items"])))
    return rules


def _counts(node: SchemaNode, keywords: dict[str, Any]) -> tuple[Count, ...]:
    if "contains" not in keywords:
        return ()
    least, most = keywords.get("minContains", 1), keywords.get("maxContains")
    return (Count((node["contains"], True), int(least), None if most is None else int(most)),)
