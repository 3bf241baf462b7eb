"""Builds the states for a union of arrays."""

import dataclasses
from collections.abc import Iterator, Sequence

from jfsm.grammars.machine.pushdown import NO_STATE, EndItem, Push, Update
from jfsm.grammars.values.containers import Options, Then, Threads, Values, add_option
from jfsm.grammars.values.forms import ArrayForm, Position, Value
from jfsm.grammars.values.notation import Notation
from jfsm.grammars.values.pieces import End, TaggedPiece, item_piece

# The most listed values for which `uniqueItems` is unrolled into states. Each value doubles the states.
_MOST_UNROLLED_ITEMS = 7


class ArrayWriter:
    """The `Container` for arrays. A thread is the index of a form and one of that form's positions.

    At first, the states count the items. Once all the threads agree on `most` and have all the items that
    they need, the frame's counter takes over, and each comma subtracts 1 from it.
    """

    def __init__(self, values: Values, forms: Sequence[ArrayForm], _: list[int], notation: Notation) -> None:
        self._values, self._states, self._inside = values, values.states, notation.inside or notation
        self._brackets = notation.array.indented(forms[0].indent)
        found = [
            (number, *each)
            for number, form in enumerate(forms)
            for each in self._enforceable_forms(form, forms)
        ]
        self._given, self._forms, self._pieces = zip(*found, strict=True)
        self._budget = max(form.most or 0 for form in self._forms)
        self._known: dict[tuple[bool, Threads, int | None], int] = {}

    @property
    def frame(self) -> Push | None:
        return Push(NO_STATE, (), self._budget) if self._budget else None

    def start(self, then: Then) -> int:
        self._then = then
        threads = frozenset((number, 0) for number in range(len(self._forms)))
        literals = [(self._brackets.empty, then(ending), 0) for ending in [self._ending(threads)] if ending]
        if continuing := self._continuing(threads, 0):
            literals.append((self._brackets.first, self._before_item(continuing, 1), 0))
        return self._states.trie(tuple(literals))

    def _enforceable_forms(
        self, form: ArrayForm, union: Sequence[ArrayForm]
    ) -> Iterator[tuple[ArrayForm, TaggedPiece | None]]:
        """Yields the forms that stand in for `form`, so that its `uniqueItems` can be enforced.

        A row can record the items at run time only if the first item tells this form from the others in the
        union. The form then comes with the piece that reads one item. Otherwise the set of used items is
        unrolled into positions, or if there are too many values, the array is limited to one item.
        """
        if not form.capacity or not form.positions[0].items:
            yield form, None
            return
        value, budget = form.positions[0].items[0][0], self._values.budget
        others = [item for other in union if other is not form for item, _ in other.positions[0].items]
        if all(value.kinds.isdisjoint(other.kinds) for other in others):
            # Equal strings must have equal texts, so one array keeps to one kind of quotes.
            for quoting in self._inside.strings[: None if value.kinds == {"string"} else 1]:
                tagged, count = item_piece(
                    value, quoting, self._inside, self._brackets.followers, form.capacity, budget
                )
                yield dataclasses.replace(form, most=min(form.most or count, count)), tagged
            return
        least, most = len(form.positions) - 1, form.most or 0
        singles = [Value(words=(each,)) for each in dict.fromkeys(value.words)]
        singles += [Value(numerals=(each,)) for each in dict.fromkeys(value.numerals)]
        singles += [Value(texts=(each,)) for each in dict.fromkeys(value.texts)]
        if value.numbers or value.strings or len(singles) > _MOST_UNROLLED_ITEMS:
            self._values.notices[
                f"`uniqueItems` at {form.pointer}/uniqueItems: another array of the same union may begin "
                "with such an item, so this one holds one item at most."
            ] = None
            singles, most = [value], 1
        positions = [
            Position(
                used.bit_count() >= least,
                tuple(
                    (each, used | 1 << n)
                    for n, each in enumerate(singles)
                    if not used >> n & 1 and used.bit_count() < most
                ),
            )
            for used in range(1 << len(singles))
        ]
        yield ArrayForm(positions=positions, indent=form.indent), None

    def _ending(self, threads: Threads) -> Threads:
        return frozenset(
            self._given[number] for number, at in threads if self._forms[number].positions[at].may_end
        )

    def _continuing(self, threads: Threads, items: int | None) -> Threads:
        return frozenset(
            (number, at)
            for number, at in threads
            if (form := self._forms[number]).positions[at].items and (items is None or items != form.most)
        )

    def _before_item(self, threads: Threads, items: int | None) -> int:
        """The state before an item. `items` includes that item, and is None if the states do not count."""
        if all(self._forms[number].most is None for number, _ in threads):
            items = None
        if (key := (True, threads, items)) in self._known:
            return self._known[key]
        options: Options = {}
        distinct = []
        for number, at in threads:
            for value, position in self._forms[number].positions[at].items:
                if tagged := self._pieces[number]:
                    distinct.append(self._distinct(tagged, frozenset({(number, position)}), items))
                else:
                    add_option(options, value, frozenset({(number, position)}))
        if options:
            followers = self._brackets.followers
            distinct.append(
                self._values.value(options, self._inside, lambda on: self._after_item(on, items), followers)
            )
        self._known[key] = self._states.trie(tuple(("", state, 0) for state in distinct))
        return self._known[key]

    def _distinct(self, tagged: TaggedPiece, threads: Threads, items: int | None) -> int:
        states, brackets = self._states, self._brackets
        after = self._after_item(threads, items)

        def record(end: End) -> int:
            is_last = end.closer != brackets.next[0][0]
            return states.of_action(EndItem(states.target_of(after, end.closer), is_last, (items or 1) - 1))

        states.add_fallback(state := states.new(), (states.copy(tagged, record), 0))
        return state

    def _after_item(self, threads: Threads, items: int | None) -> int:
        if (key := (False, threads, items)) not in self._known:
            self._known[key] = self._states.new()
            self._states.later(self._punctuate, self._known[key], threads, items)
        return self._known[key]

    def _punctuate(self, state: int, threads: Threads, items: int | None) -> None:
        states, brackets = self._states, self._brackets
        literals = [(brackets.last, self._then(ending), 0) for ending in [self._ending(threads)] if ending]
        if continuing := self._continuing(threads, items):
            most, *other_bounds = {self._forms[number].most for number, _ in continuing}
            may_all_end = all(self._forms[number].positions[at].may_end for number, at in continuing)
            is_counted = most is not None and not other_bounds and (items is None or may_all_end)
            item = self._before_item(continuing, None if is_counted or items is None else items + 1)
            after_comma = states.trie(tuple((text[1:], item, 0) for text in brackets.next))
            if most is not None and is_counted:  # The counter becomes the number of items that may follow.
                spends = 1 if items is None else self._budget - most + items + 1
                after_comma = states.of_action(Update(after_comma, spends))
            literals.append((brackets.next[0][0], after_comma, 0))
        states.add_trie(state, literals)
