"""The shape of objects. It stores the schemas of the members, which are solved only when they are needed."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from jfsm._errors import UnsupportedError
from jfsm.automata.core.dfa import DFA
from jfsm.schema.read.document import Demands, SchemaNode, with_demands
from jfsm.schema.shapes.shape import Covering, ShapeContext, Sized, Violation, listed_values

KeyTest = Callable[[DFA], bool]  # whether a key is in the language of a pattern


class MemberRule(NamedTuple):
    """One schema's `properties` (`named`), `patternProperties` and `additionalProperties` (`rest`)."""

    node: SchemaNode
    named: dict[str, Any]
    patterns: tuple[tuple[DFA, SchemaNode], ...]
    rest: SchemaNode | None
    # For `unevaluatedProperties`: `rest` applies only to the keys that none of these rules covers.
    evaluated: tuple["MemberRule", ...] = ()

    def at(self, name: str | None, matches: KeyTest) -> list[SchemaNode]:
        """The schemas that apply to a key. `name` is None for an undeclared key, known only by `matches`."""
        found = [node for pattern, node in self.patterns if matches(pattern)]
        if name in self.named:
            found.append(self.node.child(self.named[name]))
        if found or not self.rest or any(rule.at(name, matches) for rule in self.evaluated):
            return found
        return [self.rest]

    def of(self, name: str) -> list[SchemaNode]:
        return self.at(name, lambda pattern: pattern.accepts(name))


class ViolatingMember(NamedTuple):
    """An undeclared member that an object must have in order to fail a schema.

    To fail `{"patternProperties": {"^x": {"type": "string"}}}`, an object needs some key that begins with "x"
    and whose value is not a string.
    """

    # The member's key matches this pattern, and its value fails `fails`. So must every value under such a
    # key, because a parser keeps only one value of a repeated key. If this is None, the key itself fails
    # `fails`, as for `propertyNames`.
    pattern: DFA | None
    fails: SchemaNode


@dataclasses.dataclass(frozen=True, eq=False)
class Object(Sized):
    type = "object"
    keyword_suffix = "Properties"
    rules: tuple[MemberRule, ...] = ()
    required: tuple[str, ...] = ()
    absent: frozenset[str] = frozenset()
    failing: tuple[tuple[str, SchemaNode], ...] = ()  # schemas that a member must fail
    keys: Demands = ()  # on every key, from `propertyNames`
    violating_members: tuple[ViolatingMember, ...] = ()
    least_from: tuple[SchemaNode, str] | None = None  # the schema and the keyword that `least` comes from

    @property
    def names(self) -> dict[str, None]:
        """The declared keys, in order."""
        return dict.fromkeys(itertools.chain(*(rule.named for rule in self.rules), self.required))

    def declarations(self, name: str) -> list[SchemaNode]:
        """The schemas that `properties` gives a member."""
        return [rule.node.child(rule.named[name]) for rule in self.rules if name in rule.named]

    def member(self, name: str) -> Demands:
        passing = [(node, True) for rule in self.rules for node in rule.of(name)]
        return with_demands((), *passing, *((node, False) for at, node in self.failing if at == name))

    def undeclared(self, matches: KeyTest) -> Demands:
        passing = [(node, True) for rule in self.rules for node in rule.at(None, matches)]
        failing = [(node, False) for pattern, node in self.violating_members if pattern and matches(pattern)]
        return with_demands((), *passing, *failing)

    def takes_any_key(self, context: ShapeContext) -> bool:
        """Whether to allow valid keys that no `properties` declares and no pattern matches."""
        return (
            context.additional_properties
            or bool(self.keys or self.violating_members)
            or any(rule.rest for rule in self.rules)
            or not self.rules
            or self.least > len(self.names)
        )

    def with_size(self, least: int, most: int | None, node: SchemaNode) -> Self | None:
        shape = super().with_size(least, most, node)
        if shape and least > self.least:
            keyword = "minProperties" if node.keywords.get("minProperties") == least else "maxProperties"
            return shape.replace(least_from=(node, keyword))
        return shape

    def with_keys(self, *names: str) -> Self | None:
        if not self.absent.isdisjoint(names):
            return None
        return self.replace(required=tuple(dict.fromkeys(self.required + names)))

    def without_key(self, name: str) -> Self | None:
        return None if name in self.required else self.replace(absent=self.absent | {name})

    def narrow(self, node: SchemaNode, context: ShapeContext) -> Self | None:
        keys = (
            with_demands(self.keys, (node["propertyNames"], True))
            if "propertyNames" in node.keywords
            else self.keys
        )
        shape = self.replace(rules=self.rules + _member_rules(node, context), keys=keys)
        filled = shape.with_keys(*node.keywords.get("required", ()))
        return filled.narrow_size(node) if filled else None

    def unevaluated(self, node: SchemaNode, since: int) -> Self:
        """Applies `unevaluatedProperties`. The node's own rules are those from index `since` on."""
        if "unevaluatedProperties" not in node.keywords:
            return self
        rule = MemberRule(node, {}, (), node["unevaluatedProperties"], self.rules[since:])
        return self.replace(rules=(*self.rules, rule))

    def violations(self, node: SchemaNode, context: ShapeContext) -> Iterator[Violation]:
        names, required = self.names, node.keywords.get("required", ())
        for name in required:
            if shape := self.without_key(name):
                # Forbidding one undeclared key loses little, and keeps `oneOf` from growing exponentially.
                spare = name not in names and not _has_listed_values(node, name)
                covers = spare or name in self.absent or context.is_empty(self.member(name))
                yield Covering(shape) if covers else shape
        yield from self.size_violations(node)
        try:
            for rule in _member_rules(node, context):
                yield from self._member_violations(rule, context)
        except UnsupportedError as error:
            yield error
        for keyword in ("propertyNames", "unevaluatedProperties"):
            if node.draft_keywords.get(keyword, True) is not True:
                yield node.unsupported(keyword, "objects that break it cannot be listed")
        if "propertyNames" in node.draft_keywords:
            yield self._with_violating_member(ViolatingMember(None, node["propertyNames"]), context)

    def _with_violating_member(self, violating: ViolatingMember, context: ShapeContext) -> Self | None:
        violating_members = tuple(dict.fromkeys((*self.violating_members, violating)))
        if len(violating_members) > context.max_violating_members or context.is_empty(
            with_demands((), (violating.fails, False))
        ):
            return None
        return self.replace(violating_members=violating_members)

    def _member_violations(self, rule: MemberRule, context: ShapeContext) -> Iterator[Violation]:
        def failing(name: str, node: SchemaNode) -> "Object | None":
            return self.replace(failing=(*self.failing, (name, node))).with_keys(name)

        # Members with listed values come first, since they most often tell the schemas apart.
        for name in sorted(self.required, key=lambda name: not _has_listed_values(rule.node, name)):
            for node in rule.of(name):
                always_fails = context.is_empty(with_demands(self.member(name), (node, True)))
                if always_fails and (shape := failing(name, node)):
                    yield Covering(shape)
        for name in self.names | rule.named:
            for node in rule.of(name):
                if not context.is_empty(with_demands(self.member(name), (node, False))):
                    yield failing(name, node)
        if self.takes_any_key(context) or any(own.patterns for own in self.rules):
            reason = "only declared keys can be made to break it"
            others = self.undeclared(lambda pattern: False)
            if rule.rest and not context.is_empty(with_demands(others, (rule.rest, False))):
                yield rule.node.unsupported("additionalProperties", reason)
            if rule.patterns and rule.node not in [own.node for own in self.rules]:
                yield rule.node.unsupported("patternProperties", reason)
        for pattern, node in rule.patterns:
            yield self._with_violating_member(ViolatingMember(pattern, node), context)

    def is_empty(self, context: ShapeContext) -> bool:
        return any(context.is_empty(self.member(name)) for name in self.required)


def _member_rules(node: SchemaNode, context: ShapeContext) -> tuple[MemberRule, ...]:
    keywords = node.keywords
    if keywords.keys().isdisjoint(("properties", "patternProperties", "additionalProperties")):
        return ()
    patterns = tuple(
        (context.pattern(node, "patternProperties", pattern), node.child(raw))
        for pattern, raw in keywords.get("patternProperties", {}).items()
    )
    rest = node["additionalProperties"] if "additionalProperties" in keywords else None
    return (MemberRule(node, keywords.get("properties", {}), patterns, rest),)


def _has_listed_values(node: SchemaNode, name: str) -> bool:
    member = node.keywords.get("properties", {}).get(name)
    return isinstance(member, dict) and any(listed_values(member))
