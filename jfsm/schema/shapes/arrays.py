"""The shape of arrays. It stores the schemas of the items, which are solved only when they are needed."""

import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Self

from jfsm.schema.read.document import Demand, Demands, SchemaNode, with_demands
from jfsm.schema.shapes.shape import Covering, ShapeContext, Sized, Violation, type_of


class ItemRule(NamedTuple):
    """One schema's `prefixItems` (`prefix`) and `items` (`rest`), or their equivalents in older drafts."""

    prefix: tuple[SchemaNode, ...]
    rest: SchemaNode | None
    start: int  # the index from which `rest` applies

    def at(self, index: int) -> SchemaNode | None:
        return self.prefix[index] if index < len(self.prefix) else self.rest if index >= self.start else None


class Contains(NamedTuple):
    """How many items, from index `start` on, must meet a demand."""

    demand: Demand
    least: int = 1
    most: int | None = None
    start: int = 0


Tally = tuple[int, ...]  # for each `Contains` of an array, how many items have met it so far


@dataclasses.dataclass(frozen=True, eq=False)
class Array(Sized):
    type = "array"
    keyword_suffix = "Items"
    rules: tuple[ItemRule, ...] = ()
    failing: tuple[tuple[int, SchemaNode], ...] = ()  # schemas that the item at an index must fail
    contains: tuple[Contains, ...] = ()
    unique: SchemaNode | None = None  # the schema that asks for `uniqueItems`

    @property
    def prefix_length(self) -> int:
        """The index from which all items have the same demands."""
        starts = [max(rule.start, len(rule.prefix)) for rule in self.rules]
        starts += [count.start for count in self.contains]
        return max([0, *starts, *(index + 1 for index, _ in self.failing)])

    def item(self, index: int) -> Demands:
        passing = [(node, True) for rule in self.rules if (node := rule.at(index))]
        return with_demands((), *passing, *((node, False) for at, node in self.failing if at == index))

    def repeats_an_item(self) -> bool | None:
        """Whether two items are equal, if every item has a `const`, as in an array from `enum`. Else None."""
        if self.most is None or not self.least == self.most <= self.prefix_length:
            return None
        values = set()
        for index in range(self.most):
            found = [node for node, passes in self.item(index) if passes and "const" in node.keywords]
            if not found or found[0].is_nullable:
                return None
            values.add(_comparable(found[0].keywords["const"]))
        return len(values) < self.most

    def item_choices(self, index: int, tally: Tally) -> Iterator[tuple[Demands, Tally]]:
        """For each set of `contains` rules that the item may count for: its demands, and the new tally."""
        choices = []
        for so_far, ((node, passes), least, most, start) in zip(tally, self.contains, strict=True):
            # Without `maxContains`, an item that is not counted may still match.
            miss: Demands = () if most is None or index < start else ((node, not passes),)
            choices.append([(miss, so_far)])
            if index >= start and so_far < (least if most is None else most):
                choices[-1].append((((node, passes),), so_far + 1))
        for choice in itertools.product(*choices):
            added_demands = [demand for demands, _ in choice for demand in demands]
            yield with_demands(self.item(index), *added_demands), tuple(counted for _, counted in choice)

    def is_complete(self, length: int, tally: Tally) -> bool:
        return length >= self.least and all(n >= c.least for n, c in zip(tally, self.contains, strict=True))

    def narrow(self, node: SchemaNode, context: ShapeContext) -> Self | None:
        rules = self.rules + _item_rules(node, node.draft_keywords)
        contains = self.contains + _contains_rules(node, node.keywords)
        # A validator for an older draft ignores `prefixItems` and `minContains`. So they are enforced in
        # addition to that draft's reading of `items`, `unevaluatedItems` and `contains`, and relax none of
        # them.
        if "prefixItems" in node.keywords and "prefixItems" not in node.draft_keywords:
            rules += (ItemRule(tuple(node.children("prefixItems")), None, 0),)
        if "minContains" in node.keywords and "minContains" not in node.draft_keywords:
            contains += _contains_rules(node, node.draft_keywords)
        unique = node if node.keywords.get("uniqueItems") else self.unique
        return self.replace(rules=rules, contains=contains, unique=unique).narrow_size(node)

    def unevaluated(self, node: SchemaNode, since: int) -> Self:
        """Applies `unevaluatedItems`. The node's own rules are those from index `since` on."""
        own = self.rules[since:]
        if "unevaluatedItems" not in node.keywords or any(rule.rest for rule in own):
            return self
        start = max((rule.start for rule in own), default=0)
        return self.replace(rules=(*self.rules, ItemRule((), node["unevaluatedItems"], start)))

    def violations(self, node: SchemaNode, context: ShapeContext) -> Iterator[Violation]:
        yield from self.size_violations(node)
        for rule in _item_rules(node, node.draft_keywords):
            yield from self._item_violations(rule, node, context)
        for count in _contains_rules(node, node.draft_keywords):
            if count.least:
                yield self.replace(contains=(*self.contains, Contains(count.demand, 0, count.least - 1)))
            if count.most is not None:
                yield self.replace(contains=(*self.contains, Contains(count.demand, count.most + 1)))
        if node.draft_keywords.get("uniqueItems") and not self.unique:
            yield node.unsupported("uniqueItems", "arrays that break it cannot be listed")
        if node.draft_keywords.get("unevaluatedItems", True) is not True:
            yield node.unsupported("unevaluatedItems", "arrays that break it cannot be listed")

    def _item_violations(
        self, rule: ItemRule, node: SchemaNode, context: ShapeContext
    ) -> Iterator[Violation]:
        def may_meet(index: int, demand: Demand) -> bool:
            return not context.is_empty(with_demands(self.item(index), demand))

        for index in range(max(len(rule.prefix), min(self.least, 1))):
            if (item := rule.at(index)) and may_meet(index, (item, False)):
                shape = self.replace(failing=(*self.failing, (index, item))).with_size(index + 1, None, node)
                covers = index < self.least and not may_meet(index, (item, True))
                yield Covering(shape) if shape and covers else shape
        later = range(rule.start, max(self.prefix_length, rule.start) + 1)
        if rule.rest and any(may_meet(index, (rule.rest, False)) for index in later):
            one_fails = Contains((rule.rest, False), start=rule.start)
            yield self.replace(contains=(*self.contains, one_fails)).with_size(rule.start + 1, None, node)

    def is_empty(self, context: ShapeContext) -> bool:
        needed = range(min(self.least, self.prefix_length + 1))
        return any(context.is_empty(self.item(index)) for index in needed)


def _comparable(value: Any) -> Hashable:
    """Equal for the values that JSON Schema finds equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(member)) for key, member in value.items())
    return type_of(value), tuple(map(_comparable, value)) if isinstance(value, list) else value


def _item_rules(node: SchemaNode, keywords: dict[str, Any]) -> tuple[ItemRule, ...]:
    prefix = tuple(node.children("prefixItems")) if "prefixItems" in keywords else ()
    rest = node["items"] if isinstance(keywords.get("items"), dict | bool) else None
    rules = (ItemRule(prefix, rest, len(prefix)),) if prefix or rest else ()
    if isinstance(keywords.get("items"), list):
        rest = node["additionalItems"] if "additionalItems" in keywords else None
        return (*rules, ItemRule(tuple(node.children("items")), rest, len(keywords["items"])))
    return rules


def _contains_rules(node: SchemaNode, keywords: dict[str, Any]) -> tuple[Contains, ...]:
    if "contains" not in keywords:
        return ()
    least, most = keywords.get("minContains", 1), keywords.get("maxContains")
    return (Contains((node["contains"], True), int(least), None if most is None else int(most)),)
