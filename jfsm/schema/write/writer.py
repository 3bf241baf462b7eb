"""Turns a schema into a graph of values, solving the demands of each member and item as it reaches them."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jfsm import _limits
from jfsm._errors import UnsupportedError
from jfsm._sizes import round_up
from jfsm.automata.algorithms import algebra
from jfsm.automata.algorithms.sizes import count_texts, edges_of
from jfsm.automata.core.cache import cached
from jfsm.automata.core.dfa import DFA, EMPTY
from jfsm.automata.frontends.strings import from_strings
from jfsm.grammars.values.forms import ArrayForm, Member, ObjectForm, Position, Strings, Undeclared, Value
from jfsm.grammars.values.pieces import longest_text, unrolled_length
from jfsm.schema.read.document import Demands, SchemaNode, with_demands
from jfsm.schema.shapes.arrays import Array
from jfsm.schema.shapes.objects import Object
from jfsm.schema.shapes.solver import Case, Solver
from jfsm.schema.write.options import SchemaOptions
from jfsm.schema.write.parts import DeclaredParts
from jfsm.schema.write.pruning import prune, users_of
from jfsm.schema.write.scalars import bound_of, in_one_spelling, scalar_value

# How many items of a `uniqueItems` array a row remembers: by default, and at most if the schema needs more.
_USUAL_DISTINCT_ITEMS, _MOST_DISTINCT_ITEMS = 64, 1024
# The greatest `maxLength` of such an item. Its length is unrolled into states.
_LONGEST_DISTINCT_STRING = 512


class Nesting(NamedTuple):
    """The limits on how much deeper a value may nest, and its indentation."""

    depth: float  # recursive references that may still be followed
    free_depth: float  # levels of nesting left to a value on which there are no demands
    indent: int


class Writer:
    """Builds one `Value` for each pair of demands and nesting.

    A value's arrays and objects are filled in later, from a queue, so that a value can contain itself.
    """

    def __init__(self, solver: Solver, options: SchemaOptions) -> None:
        self.omissions: dict[str, None] = {}  # the reasons why valid documents are left out, in order
        self.is_recursive = self.has_hit_max_depth = False
        self.parts = DeclaredParts()
        self._solver, self._options, self._budget = solver, options, solver.budget
        # A key that is itself a `Value` stands for that value's arrays and objects, without its scalars.
        self._values: dict[tuple[Demands | Value, Nesting], Value] = {}
        # Equal values and forms are made one object, so that a union does not have to tell them apart.
        self._interned: dict[Any, Any] = {}
        self._waiting: list[tuple[Value, Case, Nesting, bool]] = []
        # the values that have lost texts to an omission or to a depth bound
        self._incomplete: list[Value] = []
        self._owner = Value()  # the value whose array or object is being built
        self._declared: list[tuple[ObjectForm | None, list[SchemaNode], Demands, Value]] = []

    def document(self, root: SchemaNode) -> Value:
        bounds = self._options.max_depth, self._options.max_free_depth
        depth, free_depth = (math.inf if bound is None else bound for bound in bounds)
        document = self._value(with_demands((), (root, True)), Nesting(depth, free_depth, 0))
        for value, case, nesting, is_recursive in self._waiting:
            self._budget.spend(50)
            self._owner = value
            if isinstance(case.shape, Array):
                value.arrays += tuple(self._arrays(case.shape, nesting, is_recursive))
            elif isinstance(case.shape, Object) and (form := self._object(case.shape, nesting, is_recursive)):
                value.objects += (form,)
        values = list(dict.fromkeys(self._values.values()))
        users, incomplete = users_of(values), dict.fromkeys(self._incomplete)
        for value in self._incomplete:  # The list grows, until it also has every value that uses them.
            self._incomplete += [user for user in users[value] if user not in incomplete]
            incomplete |= users[value]
        prune(values)
        possible = {None, *(form for value in values for form in value.objects)}
        for owner, declared, demands, value in self._declared:
            if owner in possible and value:  # Members of an impossible object are not reported.
                self.parts.written(declared)
            elif owner in possible:
                self.parts.missing(declared, demands, is_sure=value not in incomplete)
        return document

    def is_empty(self, node: SchemaNode) -> bool:
        """Whether no value is valid. A scalar must be written to see if it fits its bounds."""
        cases, omissions = self._solver.solve(((node, True),))
        shapes = [case.shape for case in cases if not case.shape.is_empty(self._solver)]
        has_container = any(isinstance(shape, Array | Object) for shape in shapes)
        return not (omissions or has_container or scalar_value(shapes, None, self._budget)[0])

    def _omit(self, omissions: Iterable[UnsupportedError], value: Value | None = None) -> None:
        for omission in omissions:
            self.omissions[str(omission)] = None
            self._incomplete.append(self._owner if value is None else value)

    def _value(self, demands: Demands, nesting: Nesting) -> Value:
        if not demands:
            nesting = Nesting(0, nesting.free_depth, nesting.indent)
        if (demands, nesting) in self._values:
            return self._values[demands, nesting]
        cases, omissions = self._solver.solve(demands)
        if not self._options.additional_properties:
            cases = [case for case in cases if case.intended is not False] or cases
        value, more = scalar_value([case.shape for case in cases], self._options.max_length, self._budget)
        containers = [case for case in cases if isinstance(case.shape, Array | Object)]
        if value and not containers:
            scalars = value.words, value.numerals, value.numbers, value.texts, value.strings
            value = self._interned.setdefault(scalars, value)
        self._values[demands, nesting] = value
        self._omit([*omissions, *more], value)
        value.is_free = not demands and nesting.free_depth == math.inf
        for case in containers:
            depth, free_depth = nesting.depth - case.recursive, nesting.free_depth - (not demands)
            indent = nesting.indent + 2 * (self._options.whitespace == "indented")
            is_recursive = value.is_free or (case.recursive and depth == math.inf)
            self.is_recursive |= is_recursive
            self.has_hit_max_depth |= depth < 0
            # With indentation, each level has its own text, so as many are built as the stack can hold.
            if min(depth, free_depth) < 0 or (is_recursive and indent > 2 * _limits.current().stack_depth):
                self._incomplete.append(value)
            else:
                self._waiting.append((value, case, Nesting(depth, free_depth, indent), is_recursive))
        return value

    def _arrays(self, shape: Array, nesting: Nesting, is_recursive: bool) -> Iterator[ArrayForm]:
        repeats = shape.repeats_an_item() if shape.unique else None
        if repeats:
            return
        most, rest = bound_of(shape, self._options.max_items), shape.item(shape.prefix_length)
        if most is None and shape.unique and self._options.max_items is not None:
            most = max(self._options.max_items, shape.least)
        if most is None or most > shape.prefix_length:
            declared = [rule.rest for rule in shape.rules if rule.rest]
            self._declared.append((None, declared, rest, self._value(rest, nesting)))
        if shape.unique and repeats is None and (most is None or most > 1):
            yield from self._unique_arrays(shape, shape.unique, most, nesting, is_recursive)
        else:
            yield self._array(self._positions(shape, most, nesting), most, nesting, is_recursive)

    def _array(
        self, positions: list[Position], most: int | None, nesting: Nesting, is_recursive: bool, **more: Any
    ) -> ArrayForm:
        loops = any(to <= number for number, (_, items) in enumerate(positions) for _, to in items)
        form = ArrayForm(
            positions=positions,
            most=most if loops else None,
            indent=nesting.indent,
            is_recursive=is_recursive,
            **more,
        )
        return self._interned.setdefault(
            (tuple(positions), form.most, form.indent, is_recursive, form.capacity), form
        )

    def _positions(self, shape: Array, most: int | None, nesting: Nesting) -> list[Position]:
        """One position for each number of items and each tally of `contains`.

        Once the items are all alike and there are enough of them, the last positions loop, and the frame's
        counter enforces `most`.
        """
        last = max(shape.prefix_length, shape.least)
        is_unrolled = most is not None and (most <= max(last, 1) or bool(shape.contains))
        last = most if most is not None and is_unrolled else last
        tops = [count.least if count.most is None else count.most for count in shape.contains]
        self._budget.spend(30 * (last + 1) * math.prod(top + 1 for top in tops))
        tallies = {tally: n for n, tally in enumerate(itertools.product(*(range(top + 1) for top in tops)))}
        choices = functools.cache(lambda index, tally: list(shape.item_choices(index, tally)))
        return [
            Position(
                shape.is_complete(length, tally),
                tuple(
                    (self._value(demands, nesting), min(length + 1, last) * len(tallies) + tallies[counted])
                    for demands, counted in choices(min(length, shape.prefix_length), tally)
                    if length < last or not is_unrolled
                ),
            )
            for length in range(last + 1)
            for tally in tallies
        ]

    def _unique_arrays(
        self, shape: Array, node: SchemaNode, most: int | None, nesting: Nesting, is_recursive: bool
    ) -> Iterator[ArrayForm]:
        """The forms for `uniqueItems`: arrays of distinct scalars, and arrays of a single array or object."""

        def omit(reason: str) -> None:
            self._omit([node.unsupported("uniqueItems", reason)])

        if shape.prefix_length or shape.contains:
            omit("beside `prefixItems` or `contains`, an array holds one item at most")
            if shape.least <= 1:
                yield self._array(self._positions(shape, 1, nesting), 1, nesting, is_recursive)
            return
        value = self._value(shape.item(0), nesting)
        if waiting := [each[1:] for each in self._waiting if each[0] is value]:
            omit("only scalars are kept distinct, so an array or an object stands alone")
            if (single := self._values.get(key := (value, nesting))) is None:
                single = self._values[key] = Value()
                self._waiting += [(single, *each) for each in waiting]
            if shape.least <= 1:
                positions = [Position(not shape.least, ((single, 1),)), Position(True, ())]
                yield self._array(positions, None, nesting, is_recursive)
        item = in_one_spelling(value, self._budget)
        if any((each.most or 0) > _LONGEST_DISTINCT_STRING for each in item.strings):
            omit(f"under a `maxLength`, distinct strings have at most {_LONGEST_DISTINCT_STRING} characters")
            item.strings = tuple(
                Strings(own, n and min(n, _LONGEST_DISTINCT_STRING)) for own, n in item.strings
            )
        item = self._interned.setdefault(
            (item.words, item.numerals, item.numbers, item.texts, item.strings), item
        )
        listed = len({*item.words, *item.numerals}) + len(set(item.texts))
        if most is None:
            most = max(_USUAL_DISTINCT_ITEMS, listed, shape.least)
        if not item.strings:
            counts = (count_texts(edges_of(each), each.accepting.tolist(), most)[0] for each in item.numbers)
            most = min(most, listed + sum(counts))
        if most > _MOST_DISTINCT_ITEMS:
            most = _MOST_DISTINCT_ITEMS
            omit(f"an array has at most {most:,} distinct items")
        if shape.least <= most:
            positions = [
                Position(length == shape.least, ((item, min(length + 1, shape.least)),) * bool(most))
                for length in range(shape.least + 1)
            ]
            capacity = round_up(most, _USUAL_DISTINCT_ITEMS)
            yield self._array(positions, most, nesting, is_recursive, capacity=capacity, pointer=node.pointer)

    def _object(self, shape: Object, nesting: Nesting, is_recursive: bool) -> ObjectForm | None:
        names, required, found = shape.names, set(shape.required), []
        for name in sorted(names, key=str.lower) if self._options.sorts_keys else names:
            if self._may_have(shape, name):
                found.append((name, demands := shape.member(name), self._value(demands, nesting)))
            elif name in required:
                return None
        reserved = names | dict.fromkeys(sorted(shape.absent))
        undeclared = list(self._undeclared(shape, reserved, nesting))
        most = bound_of(shape, self._options.max_items if undeclared else None, free=len(found))
        if undeclared and shape.least > len(required) + 1 and shape.least_from:
            node, keyword = shape.least_from
            self._omit(
                [node.unsupported(keyword, "undeclared keys may repeat, so together they count as one")]
            )
        form = ObjectForm(
            members=[Member(name, value, name in required) for name, _, value in found],
            undeclared=undeclared,
            names=reserved,
            order=self._options.key_order,
            least=shape.least if shape.least > len(required) else 0,
            most=most if undeclared or (most is not None and most < len(found)) else None,
            conditions=(1 << len(shape.violating_members)) - 1,
            indent=nesting.indent,
            is_recursive=is_recursive,
        )
        self._declared += [(form, shape.declarations(name), demands, value) for name, demands, value in found]
        return form

    def _may_have(self, shape: Object, name: str) -> bool:
        if name in shape.absent or not shape.keys:
            return name not in shape.absent
        node = shape.keys[0][0]
        is_name = node.document.synthetic({"const": name}, node)
        cases, omissions = self._solver.solve(with_demands(shape.keys, (is_name, True)))
        self._omit(omissions)
        return bool(cases)

    def _undeclared(self, shape: Object, names: Iterable[str], nesting: Nesting) -> Iterator[Undeclared]:
        """Yields the undeclared members, split by the set of patterns that their keys match.

        Each also says which of the shape's `violating_members` it can serve as.
        """
        violating_members = list(enumerate(shape.violating_members))
        pairs = [*(pair for rule in shape.rules for pair in rule.patterns), *shape.violating_members]
        patterns = tuple(dict.fromkeys(pattern for pattern, _ in pairs if pattern))
        for matched, language in self._solver.partition_keys(patterns).items():
            if not matched and not shape.takes_any_key(self._solver):
                continue
            value = self._value(shape.undeclared(matched.__contains__), nesting)
            kinds = [
                (shape.keys, sum((pattern in matched) << bit for bit, (pattern, _) in violating_members))
            ]
            for bit, (pattern, node) in violating_members:
                kinds += [(with_demands(d, (node, False)), met | 1 << bit) for d, met in kinds if not pattern]
            for demands, met in kinds:
                keys = (
                    cached(algebra.intersection, language, self._keys(demands), budget=self._budget)
                    if demands
                    else language
                )
                # The declared names may use up a finite set of keys.
                if longest_text(keys, self._budget) < math.inf:
                    declared = from_strings(filter(algebra.ALL_TEXT.accepts, names), self._budget)
                    keys = algebra.difference(keys, declared, self._budget)
                if keys.states:
                    yield Undeclared(keys, value, met)

    def _keys(self, demands: Demands) -> DFA:
        cases, omissions = self._solver.solve(demands)
        self._omit(omissions)
        value, _ = scalar_value([case.shape for case in cases], self._options.max_length, self._budget)
        languages = [unrolled_length(each, self._budget) for each in value.strings]
        languages += [from_strings(filter(algebra.ALL_TEXT.accepts, value.texts), self._budget)] * bool(
            value.texts
        )
        return functools.reduce(
            lambda left, right: algebra.union(left, right, self._budget), languages or [EMPTY]
        )
