"""Writes shapes as the terms of one automaton."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jfsm._errors import UnsupportedError
from jfsm.automata import algebra, regex, strings
from jfsm.automata.budget import Budget
from jfsm.automata.dfa import DFA
from jfsm.automata.terms import NOTHING, RETURN, Term, Terms
from jfsm.schema import numbers
from jfsm.schema.containers import Array, Object
from jfsm.schema.document import Demands, Node, joined
from jfsm.schema.logic import Logic
from jfsm.schema.options import REACHES, Options, Reach
from jfsm.schema.scalars import Null, Number, String, exact
from jfsm.schema.shapes import Shape, Sized
from jfsm.schema.text import quoted

MAX_SHUFFLED = 7  # listed values that `uniqueItems` takes in any order; each more doubles the automaton

_CHARACTER = r'[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f])'
_FRACTION = r"-?(0|[1-9][0-9]{0,7})\.[0-9]{0,6}[1-9]"  # short enough not to be rounded to an integer
_OPENERS = {"object": "{", "array": "[", "string": '"'}


class Place(NamedTuple):
    """Where a value stands."""

    depth: int  # recursive references that may still be followed
    free_depth: int  # levels of nesting left to a value on which there are no demands
    indent: int


class Value(NamedTuple):
    """The texts of a value, ready to be put before anything."""

    bodies: dict[str, Term]  # by the opening character, which they follow
    words: list[str | DFA]

    def __bool__(self) -> bool:
        return bool(self.bodies or self.words)


class Writer:
    """One attempt to write a document, at one reach."""

    def __init__(self, logic: Logic, options: Options, reach: Reach, leaves: dict[Any, DFA]) -> None:
        self.logic, self.options, self.reach = logic, options, reach
        self.budget = logic.budget
        self.terms = Terms(self.budget)
        self.losses: dict[str, None] = {}  # why valid documents are left out, besides the stated departures
        self.cuts: dict[str, str] = {}  # the parts of the reach that had an effect, each with a place
        self.counted: set[str] = set()  # those that would have one if they were lower
        self._leaves = leaves  # DFAs of strings and numbers, kept from one attempt to the next
        self._values: dict[tuple[Demands, Place], Value] = {}
        self._lengths: dict[tuple[int, int | None], Term] = {}

    def document(self, root: Node) -> Term:
        place = Place(self.reach.max_depth, self.reach.max_free_depth, 0)
        return self._put(self._value(joined((), (root, True)), place), self.terms.end)

    def _put(self, value: Value, then: Term) -> Term:
        terms, start = self.terms, NOTHING
        for opener, body in value.bodies.items():
            start = terms.union(start, terms.text(opener, terms.call(body, then)))
        for word in value.words:
            start = terms.union(
                start, terms.text(word, then) if isinstance(word, str) else terms.embed(word, then)
            )
        return start

    def _value(self, demands: Demands, place: Place) -> Value:
        if not demands:
            place = Place(0, place.free_depth, place.indent)
        if (demands, place) in self._values:
            return self._values[demands, place]
        value = Value({}, [])
        cases, losses = self.logic.form(demands)
        self.losses.update(dict.fromkeys(map(str, losses)))
        for shape, recursive, _ in cases:
            body = NOTHING
            if isinstance(shape, Array | Object):
                indent = place.indent + 2 * (self.options.whitespace == "indented")
                inside = Place(place.depth - recursive, place.free_depth - (not demands), indent)
                if min(inside) < 0:
                    self.cuts["max_depth" if demands else "max_free_depth"] = ""
                else:
                    body = (
                        self._array(shape, inside)
                        if isinstance(shape, Array)
                        else self._object(shape, inside)
                    )
            elif isinstance(shape, String):
                body = self._string(shape)
            else:
                value.words.extend(self._words(shape))
            if body:
                opener = _OPENERS[shape.type]
                value.bodies[opener] = self.terms.union(value.bodies.get(opener, NOTHING), body)
        self._values[demands, place] = value
        return value

    def _most(self, shape: Sized, option: str, cap: int) -> int | None:
        """The greatest length to allow. A bound costs states for each step up to it, so it is capped."""
        if shape.most is not None and shape.most > max(shape.least, getattr(REACHES[-1], option)):
            self.counted.add(option)
        if shape.most is None or shape.most <= max(cap, shape.least):
            return shape.most
        assert shape.bounded_by
        most = max(cap, shape.least)
        self.cuts[option] = f"`max{shape.counted}` at {shape.bounded_by.pointer} is lowered to {most:,}."
        return most

    # Scalars

    def _words(self, shape: Shape) -> list[str | DFA]:
        if isinstance(shape, Null):
            return [json.dumps(value) for value in shape.values]
        assert isinstance(shape, Number)
        if shape.values:
            spellings = [text for value in shape.values for text in _spellings(value, shape.integer)]
            return [strings.from_strings(spellings, self.budget)] if spellings else []
        key = (shape.integer, shape.lower, shape.upper, shape.multiple_of, shape.excluded)
        if key not in self._leaves:
            try:
                self._leaves[key] = _number_language(shape, self.budget)
            except UnsupportedError as error:
                keyword = "multipleOf" if shape.multiple_of else "minimum" if shape.lower else "maximum"
                self.losses[str(shape.limited_by.refusal(keyword, error) if shape.limited_by else error)] = (
                    None
                )
                return []
        return [self._leaves[key]] if self._leaves[key].states else []

    def _string(self, shape: String) -> Term:
        """What follows the opening quote."""
        terms = self.terms
        if shape.values:
            return terms.embed(
                strings.from_strings([_dumps(v)[1:] for v in shape.values], self.budget), RETURN
            )
        cap = self.reach.max_length
        if not shape.language:
            return self._length(shape.least, self._most(shape, "max_length", cap))
        body = self._quoted(shape.language)
        if not shape.least and shape.most is None:
            return body
        if "max_length" not in self.options.fixed:  # each state of the language is counted separately
            cap = max(cap // 8, min(cap, cap * 8 // shape.language.states))
        return terms.both(body, self._length(shape.least, self._most(shape, "max_length", cap)))

    def _quoted(self, language: DFA) -> Term:
        if language.fingerprint not in self._leaves:
            plain = language is algebra.ALL_TEXT
            self._leaves[language.fingerprint] = _any_string() if plain else quoted(language, self.budget)
        return self.terms.embed(self._leaves[language.fingerprint], RETURN, state=1)

    def _length(self, least: int, most: int | None) -> Term:
        if (least, most) not in self._lengths:
            terms, character = self.terms, regex(_CHARACTER)._dfa
            self.budget.spend(20 * (most or least))
            close = terms.text('"', RETURN)
            body = self._quoted(algebra.ALL_TEXT) if most is None else close
            for length in reversed(range(least if most is None else most)):
                body = terms.union(terms.embed(character, body), close if length >= least else NOTHING)
            self._lengths[least, most] = body
        return self._lengths[least, most]

    # Punctuation

    def _gap(self, mark: str, place: Place, then: Term) -> Term:
        """A colon or a comma, and the space after it."""
        terms = self.terms
        if self.options.whitespace == "default":
            return terms.text(mark, terms.union(then, terms.text(" ", then)))
        return terms.text(
            mark, terms.text(" ", then) if place.indent and mark == ":" else self._line(place.indent, then)
        )

    def _line(self, indent: int, then: Term) -> Term:
        return self.terms.text("\n" + " " * indent, then) if self.options.whitespace == "indented" else then

    def _first(self, closer: str, may_close: bool, entry: Term, place: Place) -> Term:
        """What follows an opening bracket."""
        close = self.terms.text(closer, RETURN) if may_close else NOTHING
        return self.terms.union(close, self._line(place.indent, entry))

    def _next(self, closer: str, may_close: bool, entry: Term, place: Place) -> Term:
        """What follows an item or a member."""
        close = self._line(place.indent - 2, self.terms.text(closer, RETURN)) if may_close else NOTHING
        return self.terms.union(close, self._gap(",", place, entry))

    # Arrays

    def _array(self, shape: Array, place: Place) -> Term:
        terms = self.terms
        most = self._most(shape, "max_items", self.reach.max_items)
        if shape.unique and (most is None or most > 1):
            if (body := self._unique_array(shape, place)) is not None:
                return body
            reason = "two or more items are kept distinct only if they all come from one list of values"
            self.losses[str(shape.unique.refusal("uniqueItems", reason))] = None
            most = 1

        head = shape.head
        last = max(head, shape.least) if most is None else most  # from here on, the index is not counted
        tops = [count.least if count.most is None else count.most for count in shape.counts]
        self.budget.spend(30 * (last + 1) * math.prod(top + 1 for top in tops))
        tallies = list(itertools.product(*(range(top + 1) for top in tops)))

        def may_close(index: int, tally: tuple[int, ...]) -> bool:
            return index >= shape.least and all(
                n >= count.least for n, count in zip(tally, shape.counts, strict=True)
            )

        def entries(index: int, after: dict[tuple[int, ...], Term]) -> dict[tuple[int, ...], Term]:
            found = dict.fromkeys(tallies, NOTHING)
            for tally in tallies:
                for demands, counted in _ways_to_count(shape, min(index, head), tally):
                    item = self._put(self._value(demands, place), after[counted])
                    found[tally] = terms.union(found[tally], item)
            return found

        entry = dict.fromkeys(tallies, NOTHING)
        if most is None and self._value(shape.item(head), place):
            loops = {tally: terms.hole() for tally in tallies}
            entry = entries(last, loops)
            for tally, loop in loops.items():
                terms.fill(loop, self._next("]", may_close(last, tally), entry[tally], place))
        for index in reversed(range(last)):
            after = {
                tally: self._next("]", may_close(index + 1, tally), entry[tally], place) for tally in tallies
            }
            entry = entries(index, after)
        return self._first("]", may_close(0, tallies[0]), entry[tallies[0]], place)

    def _unique_array(self, shape: Array, place: Place) -> Term | None:
        """None if the items are not from one list of scalars."""
        cases, losses = self.logic.form(shape.item(0))
        lists = [getattr(case.shape, "values", None) for case in cases]
        if shape.head or shape.counts or losses or not all(lists):
            return None
        # Python takes True for 1, which JSON does not.
        values = {
            (isinstance(value, bool), value): value for found in lists for value in found or ()
        }.values()
        texts = [
            _dumps(value) if not isinstance(value, float) else _spellings(value, None)[0] for value in values
        ]
        most = len(texts) if shape.most is None else min(shape.most, len(texts))
        terms, shuffled = self.terms, len(texts) <= MAX_SHUFFLED

        def entry(left: tuple[str, ...], size: int) -> Term:
            start = NOTHING
            for text in left if size < most else ():
                rest = tuple(other for other in left if other != text)
                start = terms.union(start, terms.text(text, after(rest, size + 1)))
            return start

        @functools.cache
        def after(left: tuple[str, ...], size: int) -> Term:
            return self._next("]", size >= shape.least, entry(left, size), place)

        if shuffled:
            return self._first("]", not shape.least, entry(tuple(texts), 0), place)
        assert shape.unique
        reason = f"with more than {MAX_SHUFFLED} listed values, items come in the order of the list"
        self.losses[str(shape.unique.refusal("uniqueItems", reason))] = None
        slots = [(functools.partial(terms.text, text), False) for text in texts]
        return self._in_order("]", slots, shape.least, most, lambda size: NOTHING, place)

    # Objects

    def _object(self, shape: Object, place: Place) -> Term:
        names, required = shape.names, set(shape.required)
        slots = []
        for name in names:
            value = None
            if name not in shape.absent and self._may_be_key(name, shape):
                value = self._value(shape.member(name), place)
            if value:
                slots.append((functools.partial(self._member, _dumps(name), value, place), name in required))
            elif name in required:
                return NOTHING
        others = list(self._undeclared(shape, [*names, *shape.absent], place))
        most = self._most(shape, "max_items", len(slots) + self.reach.max_items) if others else shape.most

        def other(then: Term) -> Term:
            members = [self._member('"', value, place, then, key) for key, value in others]
            return functools.reduce(self.terms.union, members, NOTHING)

        @functools.cache
        def tail(size: int) -> Term:
            """Undeclared members. They may all have the same key, so together they count as one at least."""
            if not others or size + 1 < shape.least or (most is not None and size >= most):
                return NOTHING
            if most is None:
                loop = self.terms.hole()
                self.terms.fill(loop, self._next("}", True, entry := other(loop), place))
                return entry
            entry = NOTHING
            for _ in range(most - size):
                entry = other(self._next("}", True, entry, place))
            return entry

        if others and shape.least > len(required) + 1 and shape.filled_by:
            reason = "undeclared keys may repeat, so together they count as one"
            self.losses[str(shape.filled_by.refusal("minProperties", reason))] = None
        if self.options.key_order == "any":
            return self._in_any_order(slots, shape.least, most, tail, place)
        if not others and most is not None and most >= len(slots):
            most = None
        least = shape.least if shape.least > len(required) else 0
        return self._in_order(
            "}", slots, least, most, tail if least or most is not None else lambda _: tail(shape.least), place
        )

    def _member(self, key: str, value: Value, place: Place, then: Term, key_piece: Term = RETURN) -> Term:
        after_key = self._gap(":", place, self._put(value, then))
        return self.terms.text(key, self.terms.call(key_piece, after_key))

    def _in_order(
        self, closer: str, slots: list[Any], least: int, most: int | None, tail: Any, place: Place
    ) -> Term:
        """Entries in a fixed order. A slot is a function that puts one before a term, and whether it must."""
        top = min(least if most is None else most, len(slots))  # sizes are counted up to here
        self.budget.spend(20 * len(slots) * (top + 1))
        # Each list of entries adds one to the next, and shares the rest with it. That keeps time linear.
        entry, complete = [tail(size) for size in range(top + 1)], True
        for put, is_required in reversed(slots):
            after = [
                self._next(closer, complete and size >= least, entry[size], place) for size in range(top + 1)
            ]
            after.append(after[-1] if most is None else NOTHING)
            entry = [
                self.terms.union(put(after[size + 1]), NOTHING if is_required else entry[size])
                for size in range(top + 1)
            ]
            complete &= not is_required
        return self._first(closer, complete and not least, entry[0], place)

    def _in_any_order(self, slots: list[Any], least: int, most: int | None, tail: Any, place: Place) -> Term:
        """A set of the slots that are used is a mask of bits."""
        self.budget.foresee(50 * len(slots) << len(slots))
        needed = sum(is_required << index for index, (_, is_required) in enumerate(slots))
        after: dict[int, Term] = {}
        for used in reversed(range(1 << len(slots))):
            size, complete = used.bit_count(), used & needed == needed
            entry = tail(size if most is not None else min(size, least)) if complete else NOTHING
            for index, (put, _) in enumerate(slots if most is None or size < most else ()):
                if not used >> index & 1:
                    entry = self.terms.union(entry, put(after[used | 1 << index]))
            after[used] = (self._next if used else self._first)("}", complete and size >= least, entry, place)
        return after[0]

    def _may_be_key(self, name: str, shape: Object) -> bool:
        if not shape.keys:
            return True
        node = shape.keys[0][0]
        cases, losses = self.logic.form(joined(shape.keys, (node.document.made({"const": name}, node), True)))
        self.losses.update(dict.fromkeys(map(str, losses)))
        return bool(cases)

    def _undeclared(self, shape: Object, names: list[str], place: Place) -> Iterator[tuple[Term, Value]]:
        """The keys and the value for each combination of `patternProperties` that a key can match."""
        terms = self.terms
        patterns = tuple(dict.fromkeys(pattern for rule in shape.rules for pattern, _ in rule.patterns))
        taken = None
        for matched, language in self.logic.regions(patterns).items():
            if not matched and not shape.takes_any_key(self.logic):
                continue
            if value := self._value(shape.undeclared(matched.__contains__), place):
                if taken is None:
                    taken = terms.embed(
                        strings.from_strings([_dumps(n)[1:] for n in names], self.budget), RETURN
                    )
                key = terms.without(self._quoted(language), taken)
                if shape.keys:
                    key = terms.both(key, self._value(shape.keys, Place(0, 0, 0)).bodies.get('"', NOTHING))
                if key:
                    yield key, value


def _ways_to_count(
    shape: Array, index: int, tally: tuple[int, ...]
) -> Iterator[tuple[Demands, tuple[int, ...]]]:
    """The demands on an item for each way in which it can add to the counts of `contains`."""
    choices: list[list[tuple[Demands, int]]] = []
    for so_far, count in zip(tally, shape.counts, strict=True):
        node, passes = count.literal
        if index < count.start:
            choices.append([((), so_far)])
        elif count.most is None:  # to miss a match does no harm
            choices.append([((), so_far)] + [((count.literal,), so_far + 1)] * (so_far < count.least))
        else:
            choices.append(
                [(((node, not passes),), so_far)] + [((count.literal,), so_far + 1)] * (so_far < count.most)
            )
    item = shape.item(index)
    for choice in itertools.product(*choices):
        yield joined(item, *(literal for more, _ in choice for literal in more)), tuple(n for _, n in choice)


def _dumps(value: object) -> str:
    """Escapes lone surrogates, which UTF-8 cannot spell."""
    return _encode(value).encode("utf-8", "backslashreplace").decode()


_encode = json.JSONEncoder(ensure_ascii=False).encode


def _spellings(value: float, integer: bool | None) -> list[str]:
    if isinstance(value, int) or not value.is_integer():
        return [repr(value)]
    return [repr(int(value))] if integer else [repr(int(value)), repr(value)]


def _number_language(shape: Number, budget: Budget) -> DFA:
    if shape.lower or shape.upper or shape.multiple_of:
        language = numbers.number_language(
            integer=bool(shape.integer),
            lower=shape.lower,
            upper=shape.upper,
            multiple_of=[exact(step) for step in shape.multiple_of],
            budget=budget,
        )
    else:
        language = _any_number(bool(shape.integer))
    if shape.integer is False:
        language = algebra.intersection(language, regex(_FRACTION)._dfa, budget)
    if shape.excluded:
        language = numbers.excluding(language, sorted(map(exact, shape.excluded)), budget)
    return language


@functools.cache
def _any_number(integer: bool) -> DFA:
    return numbers.number_language(integer=integer, lower=None, upper=None, multiple_of=(), budget=Budget())


@functools.cache
def _any_string() -> DFA:
    return quoted(algebra.ALL_TEXT, Budget())
