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
from jfsm.schema.read.document import Demands, SchemaNode, with_demands
from jfsm.schema.shapes.arrays import Array, Tally
from jfsm.schema.shapes.objects import Object
from jfsm.schema.shapes.scalars import Null, Number, String
from jfsm.schema.shapes.shape import Shape
from jfsm.schema.shapes.solver import Case, Solver
from jfsm.schema.write.attempt import Attempt
from jfsm.schema.write.punctuation import EntrySlot, Punctuation
from jfsm.schema.write.scalar_writer import ScalarWriter, dumps, spellings

_MAX_UNORDERED_ITEMS = 7  # listed values that `uniqueItems` takes in any order; each doubles the states

OPENERS = {"object": "{", "array": "[", "string": '"'}


class Unbounded(Exception):
    """A value turns up inside itself with no bound on the depth, which takes a stack."""


class Nesting(NamedTuple):
    """How deep a value stands, and how much deeper it may go."""

    depth: float  # recursive references that may still be followed
    free_depth: float  # levels of nesting left to a value on which there are no demands
    indent: int


@dataclasses.dataclass
class Value:
    """The texts of a value, before it is known what follows them."""

    bodies: dict[str, Node]  # strings, arrays and objects, by the opening character that they follow
    bare_values: list[str | DFA]  # numbers, booleans and null, which nothing closes
    states: int = 0  # a low estimate, by which a hopeless attempt is given up early
    is_complete: bool = True  # whether no omission and no bound on nesting has taken texts from it
    is_open: bool = False  # whether its arrays and objects are still to come

    def __bool__(self) -> bool:
        return bool(self.bodies or self.bare_values)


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
        Case(shapes[0].replace(values=tuple(value for shape in shapes for value in shape.values)))
        for shapes in lists.values()
    ]


class Writer:
    """Makes one attempt. A value's tree is made once for each nesting, wherever the value stands."""

    def __init__(self, solver: Solver, attempt: Attempt, scalar_dfas: dict[Any, DFA]) -> None:
        self.solver, self.attempt, self.options = solver, attempt, attempt.options
        self.builder = TreeBuilder(solver.budget)
        self.scalars = ScalarWriter(self.builder, attempt, scalar_dfas)
        self._values: dict[tuple[Demands, Nesting], Value] = {}
        self._counted: set[Node] = set()
        self._states = 0  # of the values in the container that is being written

    def document(self, root: SchemaNode) -> DFA:
        """Raises `TooLarge` if the automaton is large, and a smaller attempt can be made."""
        start = self._start(root)
        return determinize_by_derivatives(start, self.builder, self.attempt.max_states, self.attempt.max_work)

    def is_empty(self, node: SchemaNode) -> bool:
        """Whether no value is valid. A scalar must be written to see if it fits its bounds."""

        def is_written(shape: Shape) -> bool:
            if isinstance(shape, String) and shape.language:
                return bool(self.scalars.string(shape)[0])
            if isinstance(shape, Number):
                return bool(self.scalars.bare_values(shape))
            return not shape.is_empty(self.solver)

        cases, omissions = self.solver.solve(((node, True),))
        return not omissions and not any(is_written(case.shape) for case in cases)

    def _start(self, root: SchemaNode) -> Node:
        nesting = Nesting(self.attempt.bounds.max_depth, self.attempt.bounds.max_free_depth, 0)
        return self._value_then(self._value(with_demands((), (root, True)), nesting), TEXT_END)

    def _value_then(self, value: Value, then: Node) -> Node:
        builder, start = self.builder, NOTHING
        for opener, body in value.bodies.items():
            start = builder.either(start, builder.text(opener, builder.piece(body, then)))
        for bare in value.bare_values:
            text = builder.text(bare, then) if isinstance(bare, str) else builder.dfa(bare, then)
            start = builder.either(start, text)
        if start and start not in self._counted:
            self._counted.add(start)
            self._states += value.states + 3
            if self._states > self.attempt.max_states:
                raise TooLarge
        return start

    def _value(self, demands: Demands, nesting: Nesting) -> Value:
        if not demands:
            nesting = Nesting(0, nesting.free_depth, nesting.indent)
        if (demands, nesting) in self._values:
            if self._values[demands, nesting].is_open:
                raise Unbounded
            self.attempt.losses += not self._values[demands, nesting].is_complete
            return self._values[demands, nesting]
        losses = self.attempt.losses
        cases, omissions = self.solver.solve(demands)
        self.attempt.omit(omissions)
        if not self.options.additional_properties:
            cases = [case for case in cases if case.intended is not False] or cases
        value, containers = Value({}, []), []
        for shape, recursive, *_ in _with_lists_merged(cases):
            if isinstance(shape, Null | Number):
                value.bare_values += self.scalars.bare_values(shape)
            elif isinstance(shape, String):
                body, states = self.scalars.string(shape)
                if body:
                    value.bodies['"'] = self.builder.either(value.bodies.get('"', NOTHING), body)
                    value.states = max(value.states, states)
            else:
                depth, free_depth = nesting.depth - recursive, nesting.free_depth - (not demands)
                containers.append((shape, Nesting(depth, free_depth, nesting.indent)))
        self._values[demands, nesting] = value
        self._add_containers(value, containers)
        value.states += 4 * len(value.bare_values)
        value.is_complete = self.attempt.losses == losses
        return value

    def _add_containers(self, value: Value, containers: list[tuple[Shape, Nesting]]) -> None:
        value.is_open = True
        self._write_containers(value, containers)
        value.is_open = False

    def _write_containers(self, value: Value, containers: list[tuple[Shape, Nesting]]) -> None:
        sizes: dict[str, int] = {}
        for shape, nesting in containers:
            body, states = self._container(shape, nesting)
            if body:
                opener = OPENERS[shape.type]
                value.bodies[opener] = self.builder.either(value.bodies.get(opener, NOTHING), body)
                sizes[opener] = max(states, sizes.get(opener, 0))
        value.states += sum(sizes.values())

    def _part(self, declared: list[SchemaNode], demands: Demands, nesting: Nesting) -> Value:
        """The value of a member or an item, with a record of whether it has any text."""
        value = self._value(demands, nesting)
        if value:
            self.attempt.parts.written(declared)
        else:
            self.attempt.parts.missing(declared, demands, is_sure=value.is_complete)
        return value

    def _container(self, shape: Shape, nesting: Nesting) -> tuple[Node, int]:
        if nesting.depth < 0 or nesting.free_depth < 0:
            self.attempt.hit_nesting_bound("max_depth" if nesting.depth < 0 else "max_free_depth")
            return NOTHING, 0
        whitespace = "spaced" if self.options.always_spaces else self.options.whitespace
        if whitespace == "indented":
            nesting = nesting._replace(indent=nesting.indent + 2)
        outer, self._states = self._states, 0
        if isinstance(shape, Array):
            body = self._array(shape, nesting, Punctuation(self.builder, whitespace, "]", nesting.indent))
        else:
            assert isinstance(shape, Object)
            body = self._object(shape, nesting, Punctuation(self.builder, whitespace, "}", nesting.indent))
        states, self._states = self._states, outer
        return body, states

    def _array(self, shape: Array, nesting: Nesting, punctuation: Punctuation) -> Node:
        builder, prefix_length = self.builder, shape.prefix_length
        repeats = shape.repeats_an_item() if shape.unique else None
        if repeats:
            return NOTHING
        if shape.unique and repeats is None and (shape.most is None or shape.most > 1):
            if (body := self._unique_array(shape, shape.unique, punctuation)) is not None:
                return body
            reason = "two or more items are kept distinct only if all come from one list of scalars"
            self.attempt.omit([shape.unique.unsupported("uniqueItems", reason)])
            shape = shape.replace(most=1)
        most = self.attempt.capped_size(shape, "max_items")
        # The loop starts at the last needed item, or `minItems: 1` would double the states at each level.
        last = max(prefix_length, shape.least - 1) if most is None else most
        tops = [count.least if count.most is None else count.most for count in shape.contains]
        builder.budget.spend(30 * (last + 1) * math.prod(top + 1 for top in tops))
        tallies = list(itertools.product(*(range(top + 1) for top in tops)))

        @functools.cache
        def items(index: int, tally: Tally) -> list[tuple[Value, Tally]]:
            choices = shape.item_choices(index, tally)
            return [(self._value(demands, nesting), counted) for demands, counted in choices]

        def entry(index: int, tally: Tally, after: Mapping[Tally, Node]) -> Node:
            choices = items(min(index, prefix_length), tally)
            ways = [self._value_then(value, after[counted]) for value, counted in choices]
            return functools.reduce(builder.either, ways)

        if most is None or most > prefix_length:
            self._part([rule.rest for rule in shape.rules if rule.rest], shape.item(prefix_length), nesting)
        entries = dict.fromkeys(tallies, NOTHING)
        if most is None and self._value(shape.item(prefix_length), nesting):
            loops = {tally: Ref(NOTHING) for tally in tallies}
            entries = {tally: entry(last, tally, loops) for tally in tallies}
            for tally, loop in loops.items():
                loop.target = punctuation.next(shape.is_complete(last + 1, tally), entries[tally])
        for index in reversed(range(last)):
            after = {t: punctuation.next(shape.is_complete(index + 1, t), entries[t]) for t in tallies}
            entries = {tally: entry(index, tally, after) for tally in tallies}
        return punctuation.first(shape.is_complete(0, tallies[0]), entries[tallies[0]])

    def _unique_array(self, shape: Array, unique_from: SchemaNode, punctuation: Punctuation) -> Node | None:
        """None unless all items are from one list of scalars."""
        cases, omissions = self.solver.solve(shape.item(0))
        lists: list[Any] = [getattr(case.shape, "values", None) for case in cases]
        if shape.prefix_length or shape.contains or omissions or not all(lists):
            return None
        texts = dict.fromkeys(spellings(value)[0] for values in lists for value in values)
        slots = [EntrySlot(functools.partial(self.builder.text, text), False) for text in texts]
        most = shape.most if shape.most is not None and shape.most < len(slots) else None
        if len(slots) <= _MAX_UNORDERED_ITEMS:
            return punctuation.in_any_order(slots, shape.least, most, lambda size: NOTHING)
        reason = f"with more than {_MAX_UNORDERED_ITEMS} listed values, items come in the order of the list"
        self.attempt.omit([unique_from.unsupported("uniqueItems", reason)])
        return punctuation.in_order(slots, shape.least, most, lambda size: NOTHING)

    def _object(self, shape: Object, nesting: Nesting, punctuation: Punctuation) -> Node:
        builder, names, required = self.builder, shape.names, set(shape.required)
        ordered = sorted(names, key=str.lower) if self.options.sorts_keys else names

        def member(key: str, value: Value, then: Node, rest_of_key: Node = EMPTY_TEXT) -> Node:
            after_key = punctuation.colon(self._value_then(value, then))
            return builder.text(key, builder.piece(rest_of_key, after_key))

        self.attempt.keys.update(names)
        slots, members = [], []
        for name in ordered:
            if self._may_have(shape, name):
                members.append((name, demands := shape.member(name)))
                if value := self._value(demands, nesting):
                    slots.append(EntrySlot(functools.partial(member, dumps(name), value), name in required))
                    continue
            if name in required:
                return NOTHING
        for name, demands in members:  # only now, since what an impossible object lacks is no news
            self._part(shape.declarations(name), demands, nesting)
        others = list(self._undeclared(shape, [*names, *shape.absent], nesting))
        if others:
            most = self.attempt.capped_size(shape, "max_items", free=len(slots))
        else:
            most = shape.most if shape.most is not None and shape.most < len(slots) else None
        least = shape.least if shape.least > len(required) else 0
        if others and least > len(required) + 1 and shape.least_from:
            node, keyword = shape.least_from
            reason = "undeclared keys may repeat, so together they count as one"
            self.attempt.omit([node.unsupported(keyword, reason)])

        def other(after: list[Node], lacking: int) -> Node:
            ways = [member('"', value, after[lacking & ~met], key) for key, value, met in others]
            return functools.reduce(builder.either, ways)

        # At each index, from one undeclared member up to that many, or else any number. Within that, for
        # each set of witnesses that are still lacking, as a mask of bits.
        masks = range(1 << len(shape.witnesses))
        runs = [[NOTHING for _ in masks]]
        if others and most is None:
            loops = [Ref(NOTHING) for _ in masks]
            runs.append([other(list(loops), lacking) for lacking in masks])
            for lacking, loop in enumerate(loops):
                loop.target = punctuation.next(not lacking, runs[1][lacking])
        for _ in range(most if others and most else 0):
            after = [punctuation.next(not lacking, run) for lacking, run in enumerate(runs[-1])]
            runs.append([other(after, lacking) for lacking in masks])

        def tail(size: int) -> Node:
            # Undeclared members may all have the same key, so they count as one towards the least.
            room = 1 if most is None else max(most - size, 0)
            return runs[room][-1] if others and size + 1 >= least else NOTHING

        declared = punctuation._replace(needs_tail=bool(shape.witnesses))
        arrange = declared.in_any_order if self.options.key_order == "any" else declared.in_order
        return arrange(slots, least, most, tail)

    def _may_have(self, shape: Object, name: str) -> bool:
        if name in shape.absent or not shape.keys:
            return name not in shape.absent
        node = shape.keys[0][0]
        is_name = node.document.synthetic({"const": name}, node)
        cases, omissions = self.solver.solve(with_demands(shape.keys, (is_name, True)))
        self.attempt.omit(omissions)
        return bool(cases)

    def _undeclared(
        self, shape: Object, names: list[str], nesting: Nesting
    ) -> Iterator[tuple[Node, Value, int]]:
        """The keys, the value and the witnesses met, for each set of patterns that a key can match."""
        builder, witnesses = self.builder, list(enumerate(shape.witnesses))
        pairs = [*(pair for rule in shape.rules for pair in rule.patterns), *shape.witnesses]
        patterns = tuple(dict.fromkeys(pattern for pattern, _ in pairs if pattern))
        for matched, language in self.solver.partition_keys(patterns).items():
            if not matched and not shape.takes_any_key(self.solver):
                continue
            if value := self._value(shape.undeclared(matched.__contains__), nesting):
                keys = builder.without(self.scalars.within(language), self.scalars.one_of(names))
                kinds = [(shape.keys, sum((pattern in matched) << bit for bit, (pattern, _) in witnesses))]
                for bit, (pattern, node) in witnesses:
                    kinds += [
                        (with_demands(d, (node, False)), met | 1 << bit) for d, met in kinds if not pattern
                    ]
                for demands, met in kinds:
                    if key := builder.both(keys, self._strings(demands)) if demands else keys:
                        yield key, value, met

    def _strings(self, demands: Demands) -> Node:
        cases, omissions = self.solver.solve(demands)
        self.attempt.omit(omissions)
        allowed = [self.scalars.string(case.shape)[0] for case in cases if isinstance(case.shape, String)]
        return functools.reduce(self.builder.either, allowed, NOTHING)
