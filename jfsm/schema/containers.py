"""The shapes of arrays and objects. They hold demands on their children, which are worked out when needed."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from jfsm._errors import UnsupportedError
from jfsm.automata.dfa import DFA
from jfsm.schema.document import Demands, Literal, Node, joined
from jfsm.schema.shapes import Context, Sized, Violation, Whole, listed


class ItemRule(NamedTuple):
    """What one schema asks of items."""

    prefix: tuple[Node, ...]
    rest: Node | None
    start: int  # the index from which `rest` applies

    def at(self, index: int) -> Node | None:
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
    failing: tuple[tuple[int, Node], ...] = ()  # schemas that the item at an index must fail
    counts: tuple[Count, ...] = ()
    unique: Node | None = None  # the schema that asks for it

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

    def meet(self, node: Node, context: Context) -> Self | None:
        rules = self.rules + _item_rules(node, node.binding)
        counts = self.counts + _counts(node, node.keywords)
        # An older draft ignores these, and so asks no less of `items`, `unevaluatedItems` and `contains`.
        if "prefixItems" in node.keywords and "prefixItems" not in node.binding:
            rules += (ItemRule(tuple(node.children("prefixItems")), None, 0),)
        if "minContains" in node.keywords and "minContains" not in node.binding:
            counts += _counts(node, node.binding)
        unique = node if node.keywords.get("uniqueItems") else self.unique
        return self.but(rules=rules, counts=counts, unique=unique).meet_size(node)

    def unevaluated(self, node: Node, since: int) -> Self:
        """Applies `unevaluatedItems`. The node's own rules are those from index `since` on."""
        own = self.rules[since:]
        if "unevaluatedItems" not in node.keywords or any(rule.rest for rule in own):
            return self
        start = max((rule.start for rule in own), default=0)
        return self.but(rules=(*self.rules, ItemRule((), node["unevaluatedItems"], start)))

    def violations(self, node: Node, context: Context) -> Iterator[Violation]:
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


def _item_rules(node: Node, keywords: dict[str, Any]) -> tuple[ItemRule, ...]:
    prefix = tuple(node.children("prefixItems")) if "prefixItems" in keywords else ()
    rest = node["items"] if isinstance(keywords.get("items"), dict | bool) else None
    rules = (ItemRule(prefix, rest, len(prefix)),) if prefix or rest else ()
    if isinstance(keywords.get("items"), list):
        rest = node["additionalItems"] if "additionalItems" in keywords else None
        return (*rules, ItemRule(tuple(node.children("items")), rest, len(keywords["items"])))
    return rules


def _counts(node: Node, keywords: dict[str, Any]) -> tuple[Count, ...]:
    if "contains" not in keywords:
        return ()
    least, most = keywords.get("minContains", 1), keywords.get("maxContains")
    return (Count((node["contains"], True), int(least), None if most is None else int(most)),)


Matcher = Callable[[DFA], bool]  # whether a key is in the language of a pattern


class MemberRule(NamedTuple):
    """What one schema asks of members."""

    node: Node
    named: dict[str, Any]
    patterns: tuple[tuple[DFA, Node], ...]
    rest: Node | None
    evaluated: tuple["MemberRule", ...] = ()  # `rest` does not apply where one of these does

    def at(self, name: str | None, matches: Matcher) -> list[Node]:
        found = [node for pattern, node in self.patterns if matches(pattern)]
        if name in self.named:
            found.append(self.node.child(self.named[name]))
        if found or not self.rest or any(rule.at(name, matches) for rule in self.evaluated):
            return found
        return [self.rest]

    def of(self, name: str) -> list[Node]:
        return self.at(name, lambda pattern: pattern.accepts(name))


@dataclasses.dataclass(frozen=True, eq=False)
class Object(Sized):
    type = "object"
    counted = "Properties"
    rules: tuple[MemberRule, ...] = ()
    required: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()
    failing: tuple[tuple[str, Node], ...] = ()  # schemas that a member must fail
    keys: Demands = ()
    filled_by: tuple[Node, str] | None = None  # the schema and the keyword that `least` comes from

    @property
    def names(self) -> dict[str, None]:
        """The declared keys, in order."""
        return dict.fromkeys(itertools.chain(*(rule.named for rule in self.rules), self.required))

    def member(self, name: str) -> Demands:
        passing = [(node, True) for rule in self.rules for node in rule.of(name)]
        return joined((), *passing, *((node, False) for at, node in self.failing if at == name))

    def undeclared(self, matches: Matcher) -> Demands:
        return joined((), *((node, True) for rule in self.rules for node in rule.at(None, matches)))

    def takes_any_key(self, context: Context) -> bool:
        """Whether keys that nothing declares or matches are wanted, if they are valid."""
        return (
            context.additional_properties
            or bool(self.keys)
            or any(rule.rest for rule in self.rules)
            or not self.rules
            or self.least > len(self.names)
        )

    def sized(self, least: int, most: int | None, node: Node) -> Self | None:
        shape = super().sized(least, most, node)
        if shape and least > self.least:
            keyword = "minProperties" if node.keywords.get("minProperties") == least else "maxProperties"
            return shape.but(filled_by=(node, keyword))
        return shape

    def having(self, *names: str) -> Self | None:
        if not self.absent.isdisjoint(names):
            return None
        return self.but(required=tuple(dict.fromkeys(self.required + names)))

    def lacking(self, name: str) -> Self | None:
        return None if name in self.required else self.but(absent=self.absent | {name})

    def meet(self, node: Node, context: Context) -> Self | None:
        keys = (
            joined(self.keys, (node["propertyNames"], True))
            if "propertyNames" in node.keywords
            else self.keys
        )
        shape = self.but(rules=self.rules + _member_rules(node, context), keys=keys)
        filled = shape.having(*node.keywords.get("required", ()))
        return filled.meet_size(node) if filled else None

    def unevaluated(self, node: Node, since: int) -> Self:
        """Applies `unevaluatedProperties`. The node's own rules are those from index `since` on."""
        if "unevaluatedProperties" not in node.keywords:
            return self
        rule = MemberRule(node, {}, (), node["unevaluatedProperties"], self.rules[since:])
        return self.but(rules=(*self.rules, rule))

    def violations(self, node: Node, context: Context) -> Iterator[Violation]:
        names, required = self.names, node.keywords.get("required", ())
        for name in required:
            if shape := self.lacking(name):
                # To give up one undeclared key is a small loss, and keeps `oneOf` from being exponential.
                spare = name not in names and not _discriminates(node, name)
                whole = spare or name in self.absent or context.is_empty(self.member(name))
                yield Whole(shape) if whole else shape
        yield from self.size_violations(node)
        try:
            for rule in _member_rules(node, context):
                yield from self._member_violations(rule, context)
        except UnsupportedError as error:
            yield error
        for keyword in ("propertyNames", "unevaluatedProperties"):
            if node.binding.get(keyword, True) is not True:
                yield node.refusal(keyword, "objects that break it cannot be listed")

    def _member_violations(self, rule: MemberRule, context: Context) -> Iterator[Violation]:
        def failing(name: str, node: Node) -> "Object | None":
            return self.but(failing=(*self.failing, (name, node))).having(name)

        # A member that tells the schemas apart is most often one with listed values.
        for name in sorted(self.required, key=lambda name: not _discriminates(rule.node, name)):
            for node in rule.of(name):
                if context.is_empty(joined(self.member(name), (node, True))) and (
                    shape := failing(name, node)
                ):
                    yield Whole(shape)
        for name in self.names | rule.named:
            for node in rule.of(name):
                if not context.is_empty(joined(self.member(name), (node, False))):
                    yield failing(name, node)
        if self.takes_any_key(context) or any(own.patterns for own in self.rules):
            others = self.undeclared(lambda pattern: False)
            if rule.rest and not context.is_empty(joined(others, (rule.rest, False))):
                yield rule.node.refusal("additionalProperties", "only declared keys can be made to break it")
            if rule.patterns and rule.node not in [own.node for own in self.rules]:
                yield rule.node.refusal("patternProperties", "only declared keys can be made to break it")

    def is_empty(self, context: Context) -> bool:
        return any(context.is_empty(self.member(name)) for name in self.required)


def _member_rules(node: Node, context: Context) -> tuple[MemberRule, ...]:
    keywords = node.keywords
    if keywords.keys().isdisjoint(("properties", "patternProperties", "additionalProperties")):
        return ()
    patterns = tuple(
        (context.pattern(node, "patternProperties", pattern), node.child(raw))
        for pattern, raw in keywords.get("patternProperties", {}).items()
    )
    rest = node["additionalProperties"] if "additionalProperties" in keywords else None
    return (MemberRule(node, keywords.get("properties", {}), patterns, rest),)


def _discriminates(node: Node, name: str) -> bool:
    member = node.keywords.get("properties", {}).get(name)
    return isinstance(member, dict) and any(listed(member))


def schema_of(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    """The schema that only this value passes."""
    if isinstance(value, list):
        return {
            "prefixItems": [{"const": item} for item in value],
            "minItems": len(value),
            "maxItems": len(value),
        }
    members = {name: {"const": member} for name, member in value.items()}
    return {"properties": members, "required": list(value), "additionalProperties": False}
