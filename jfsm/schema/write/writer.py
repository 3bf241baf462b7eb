"""Writes the values that meet some demands as one syntax tree, and builds its DFA."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from jfsm.automata.algorithms.derivatives import TooLarge, determinize_by_derivatives
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import EMPTY_TEXT, NOTHING, TEXT_END, Node, Ref
from jfsm.automata.core.tree_builder import TreeBuilder
from jfsm.schema.read.document import Demands, SchemaNode, joined
from jfsm.schema.shapes.arrays import Array, Tally
from jfsm.schema.shapes.objects import Object
from jfsm.schema.shapes.scalars import Null, Number, String
from jfsm.schema.shapes.shape import Shape
from jfsm.schema.shapes.solver import Case, Logic
from jfsm.schema.write.options import Attempt
from jfsm.schema.write.punctuation import Slot, Syntax
from jfsm.schema.write.scalar_writer import ScalarWriter, dumps, spellings

MAX_SHUFFLED = 7  # listed values that `uniqueItems` takes in any order; each more doubles the automaton

_OPENERS = {"object": "{", "array": "[", "string": '"'}


class Place(NamedTuple):
    """Where a value stands."""

    depth: int  # recursive references that may still be followed
    free_depth: int  # levels of nesting left to a value on which there are no demands
    indent: int


@dataclasses.dataclass
class Value:
    """The texts of a value, ready to be put before anything."""

    bodies: dict[str, Node]  # by the opening character that they follow
    words: list[str | DFA]
    states: int = 0  # a low estimate, by which a hopeless attempt is given up early

    def __bool__(self) -> bool:
        return bool(self.bodies or self.words)


def _with_lists_merged(cases: list[Case]) -> list[Case]:
    """One trie of listed values is far cheaper than a union of many."""
    others, lists = [], dict[tuple[str, bool | None], list[Any]]()
    for case in cases:
        if isinstance(shape := case.shape, String | Number) and shape.values:
            # Whether numbers must be integers decides how they are spelled.
            lists.setdefault((shape.type, getattr(shape, "integer", None)), []).append(shape)
        else:
            others.append(case)
    return others + [
        Case(shapes[0].but(values=tuple(value for shape in shapes for value in shape.values)))
        for shapes in lists.values()
    ]


class Writer:
    def __init__(self, logic: Logic, attempt: Attempt, leaves: dict[Any, DFA]) -> None:
        self.logic, self.attempt, self.options = logic, attempt, attempt.options
        self.builder = TreeBuilder(logic.budget)
        self.scalars = ScalarWriter(self.builder, attempt, leaves)
        self._values: dict[tuple[Demands, Place], Value] = {}
        self._placed: set[Node] = set()
        self._states = 0  # of the values in the container that is being written

    def document(self, root: SchemaNode) -> DFA:
        """Raises `TooLarge` if the automaton is large, and a smaller attempt can be made."""
        place = Place(self.attempt.reach.max_depth, self.attempt.reach.max_free_depth, 0)
        start = self._put(self._value(joined((), (root, True)), place), TEXT_END)
        return determinize_by_derivatives(start, self.builder, self.attempt.max_states, self.attempt.max_work)

    def _put(self, value: Value, then: Node) -> Node:
        builder, start = self.builder, NOTHING
        for opener, body in value.bodies.items():
            start = builder.either(start, builder.text(opener, builder.piece(body, then)))
        for word in value.words:
            text = builder.text(word, then) if isinstance(word, str) else builder.dfa(word, then)
            start = builder.either(start, text)
        if start and start not in self._placed:
            self._placed.add(start)
            self._states += value.states + 3
            if self._states > self.attempt.max_states:
                raise TooLarge
        return start

    def _value(self, demands: Demands, place: Place) -> Value:
        if not demands:
            place = Place(0, place.free_depth, place.indent)
        if (demands, place) in self._values:
            return self._values[demands, place]
        cases, losses = self.logic.form(demands)
        self.attempt.lose(losses)
        if not self.options.additional_properties:
            cases = [case for case in cases if case.meant is not False] or cases
        value, sizes = Value({}, []), dict[str, int]()
        for shape, recursive, *_ in _with_lists_merged(cases):
            if isinstance(shape, Null | Number):
                value.words += self.scalars.words(shape)
                continue
            if isinstance(shape, String):
                body, states = self.scalars.string(shape)
            else:
                inside = Place(place.depth - recursive, place.free_depth - (not demands), place.indent)
                body, states = self._container(shape, inside)
            if body:
                opener = _OPENERS[shape.type]
                value.bodies[opener] = self.builder.either(value.bodies.get(opener, NOTHING), body)
                sizes[opener] = max(states, sizes.get(opener, 0))
        value.states = sum(sizes.values()) + 4 * len(value.words)
        self._values[demands, place] = value
        return value

    def _container(self, shape: Shape, place: Place) -> tuple[Node, int]:
        if place.depth < 0 or place.free_depth < 0:
            self.attempt.cut_nesting("max_depth" if place.depth < 0 else "max_free_depth")
            return NOTHING, 0
        whitespace = self.options.whitespace
        if whitespace == "indented":
            place = place._replace(indent=place.indent + 2)
        outer, self._states = self._states, 0
        if isinstance(shape, Array):
            body = self._array(shape, place, Syntax(self.builder, whitespace, "]", place.indent))
        else:
            assert isinstance(shape, Object)
            body = self._object(shape, place, Syntax(self.builder, whitespace, "}", place.indent))
        states, self._states = self._states, outer
        return body, states

    def _array(self, shape: Array, place: Place, syntax: Syntax) -> Node:
        builder, head = self.builder, shape.head
        if shape.unique and (shape.most is None or shape.most > 1):
            if (body := self._unique_array(shape, shape.unique, syntax)) is not None:
                return body
            reason = "two or more items are kept distinct only if all come from one list of scalars"
            self.attempt.lose([shape.unique.refusal("uniqueItems", reason)])
            shape = shape.but(most=1)
        most = self.attempt.most(shape, "max_items")
        # The loop starts at the last needed item, or `minItems: 1` would double the states at each level.
        last = max(head, shape.least - 1) if most is None else most
        tops = [count.least if count.most is None else count.most for count in shape.counts]
        builder.budget.spend(30 * (last + 1) * math.prod(top + 1 for top in tops))
        tallies = list(itertools.product(*(range(top + 1) for top in tops)))

        @functools.cache
        def items(index: int, tally: Tally) -> list[tuple[Value, Tally]]:
            return [(self._value(demands, place), counted) for demands, counted in shape.ways(index, tally)]

        def entry(index: int, tally: Tally, after: Mapping[Tally, Node]) -> Node:
            ways = [self._put(value, after[counted]) for value, counted in items(min(index, head), tally)]
            return functools.reduce(builder.either, ways)

        entries = dict.fromkeys(tallies, NOTHING)
        if most is None and self._value(shape.item(head), place):
            loops = {tally: Ref(NOTHING) for tally in tallies}
            entries = {tally: entry(last, tally, loops) for tally in tallies}
            for tally, loop in loops.items():
                loop.target = syntax.next(shape.is_complete(last + 1, tally), entries[tally])
        for index in reversed(range(last)):
            after = {t: syntax.next(shape.is_complete(index + 1, t), entries[t]) for t in tallies}
            entries = {tally: entry(index, tally, after) for tally in tallies}
        return syntax.first(shape.is_complete(0, tallies[0]), entries[tallies[0]])

    def _unique_array(self, shape: Array, asker: SchemaNode, syntax: Syntax) -> Node | None:
        """None unless all items are from one list of scalars."""
        cases, losses = self.logic.form(shape.item(0))
        lists: list[Any] = [getattr(case.shape, "values", None) for case in cases]
        if shape.head or shape.counts or losses or not all(lists):
            return None
        texts = dict.fromkeys(spellings(value)[0] for values in lists for value in values)
        slots = [Slot(functools.partial(self.builder.text, text), False) for text in texts]
        most = shape.most if shape.most is not None and shape.most < len(slots) else None
        if len(slots) <= MAX_SHUFFLED:
            return syntax.in_any_order(slots, shape.least, most, lambda size: NOTHING)
        reason = f"with more than {MAX_SHUFFLED} listed values, items come in the order of the list"
        self.attempt.lose([asker.refusal("uniqueItems", reason)])
        return syntax.in_order(slots, shape.least, most, lambda size: NOTHING)

    def _object(self, shape: Object, place: Place, syntax: Syntax) -> Node:
        builder, names, required = self.builder, shape.names, set(shape.required)

        def member(key: str, value: Value, then: Node, rest_of_key: Node = EMPTY_TEXT) -> Node:
            return builder.text(key, builder.piece(rest_of_key, syntax.colon(self._put(value, then))))

        self.attempt.keys.update(names)
        slots = []
        for name in names:
            if self._may_have(shape, name) and (value := self._value(shape.member(name), place)):
                slots.append(Slot(functools.partial(member, dumps(name), value), name in required))
            elif name in required:
                return NOTHING
        others = list(self._undeclared(shape, [*names, *shape.absent], place))
        if others:
            most = self.attempt.most(shape, "max_items", free=len(slots))
        else:
            most = shape.most if shape.most is not None and shape.most < len(slots) else None
        least = shape.least if shape.least > len(required) else 0
        if others and least > len(required) + 1 and shape.filled_by:
            node, keyword = shape.filled_by
            self.attempt.lose(
                [node.refusal(keyword, "undeclared keys may repeat, so together they count as one")]
            )

        def other(then: Node) -> Node:
            return functools.reduce(builder.either, [member('"', value, then, key) for key, value in others])

        runs = [NOTHING]  # at each index, from one undeclared member up to that many, or else any number
        if others and most is None:
            loop = Ref(NOTHING)
            runs.append(other(loop))
            loop.target = syntax.next(True, runs[1])
        for _ in range(most if others and most else 0):
            runs.append(other(syntax.next(True, runs[-1])))

        def tail(size: int) -> Node:
            # Undeclared members may all have the same key, so they count as one towards the least.
            room = 1 if most is None else max(most - size, 0)
            return runs[room] if others and size + 1 >= least else NOTHING

        arrange = syntax.in_any_order if self.options.key_order == "any" else syntax.in_order
        return arrange(slots, least, most, tail)

    def _may_have(self, shape: Object, name: str) -> bool:
        if name in shape.absent or not shape.keys:
            return name not in shape.absent
        node = shape.keys[0][0]
        cases, losses = self.logic.form(joined(shape.keys, (node.document.made({"const": name}, node), True)))
        self.attempt.lose(losses)
        return bool(cases)

    def _undeclared(self, shape: Object, names: list[str], place: Place) -> Iterator[tuple[Node, Value]]:
        """The keys and the value for each combination of `patternProperties` that a key can match."""
        builder = self.builder
        patterns = tuple(dict.fromkeys(pattern for rule in shape.rules for pattern, _ in rule.patterns))
        for matched, language in self.logic.regions(patterns).items():
            if not matched and not shape.takes_any_key(self.logic):
                continue
            if value := self._value(shape.undeclared(matched.__contains__), place):
                key = builder.without(self.scalars.within(language), self.scalars.one_of(names))
                if shape.keys:
                    cases, losses = self.logic.form(shape.keys)
                    self.attempt.lose(losses)
                    allowed = [self.scalars.string(c.shape)[0] for c in cases if isinstance(c.shape, String)]
                    key = builder.both(key, functools.reduce(builder.either, allowed, NOTHING))
                if key:
                    yield key, value
