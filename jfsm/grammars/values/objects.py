"""Builds the states for a union of objects."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jfsm._errors import UnsupportedError
from jfsm.automata.algorithms.algebra import ALL_TEXT
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.numbering import Numbering
from jfsm.grammars.machine.pushdown import NO_STATE, Push, Update
from jfsm.grammars.values.containers import Options, Then, Threads, Values, add_option
from jfsm.grammars.values.forms import ObjectForm, Undeclared
from jfsm.grammars.values.notation import Notation, Quoting
from jfsm.grammars.values.pieces import End, string_piece
from jfsm.grammars.values.states import Literal

# A limit on the keys that are spelled out over all the states of one union: a fixed number, plus some for
# each declared key. It does not apply if all the keys are in declared order.
_MOST_KEYS, _MOST_KEYS_PER_NAME = 2000, 16


class TooManyOrders(Exception):
    """These forms' key orders would take too many states. `filled` tries again with a stricter order."""

    def __init__(self, forms: Sequence[ObjectForm]) -> None:
        self.forms = forms


class _Thread(NamedTuple):
    """How far the text has got through one form of the union."""

    form: int
    # The members written so far that the state tracks, as bits. One more bit stands for any undeclared
    # member.
    written: int
    distinct: int  # how many different members have been written, counted up to `least`
    size: int  # how many members have been written, if `most` is enforced by states and not by the counter
    unmet: int  # the form's `conditions` that no member has met yet


class _MemberOrder:
    """Decides which members of one form may come next, and whether the object may end."""

    def __init__(self, form: ObjectForm, order: str, is_alone: bool) -> None:
        self.form, self.order, members = form, order, form.members
        self.required = [index for index, member in enumerate(members) if member.is_required]
        self.optional = [index for index, member in enumerate(members) if not member.is_required]
        self.has_counter = is_alone and form.most is not None and not form.conditions
        # If the frame tracks the missing required keys, a single state can come before every key.
        has_choice = self.optional or form.undeclared or (order == "any" and len(self.required) > 1)
        is_plain = is_alone and form.most is None and not form.least and not form.conditions
        self.leaves_required_to_frame = bool(
            order != "declared" and is_plain and self.required and has_choice
        )
        self._tracked = 0 if self.leaves_required_to_frame else sum(1 << index for index in self.required)
        self._undeclared = 1 << len(members)

    def may_end(self, thread: _Thread) -> bool:
        return not self._tracked & ~thread.written and thread.distinct == self.form.least and not thread.unmet

    def declared(self, thread: _Thread) -> Iterator[tuple[int, _Thread, bool]]:
        """Yields the index of each declared member that may come next, and the thread after it.

        The third value is true if the state alone shows that the member has not been written before.
        """
        missing = self._tracked & ~thread.written
        first_missing = (missing & -missing).bit_length() - 1
        if self.order == "declared":
            end = first_missing + 1 if missing else len(self.form.members)
            indices: Sequence[int] = range(thread.written.bit_length(), end)
        elif self.order == "any" or self.leaves_required_to_frame:
            indices = range(len(self.form.members))
        else:
            indices = [first_missing] * bool(missing) + self.optional
        for index in indices:
            if not thread.written >> index & 1 and (after := self._after(thread, 1 << index)):
                is_sure = (
                    self.order == "declared" or missing >> index & 1 or thread.distinct < self.form.least
                )
                yield index, after, bool(is_sure)

    def undeclared(self, thread: _Thread) -> Iterator[tuple[Undeclared, _Thread]]:
        may_come = self.order != "declared" or not self._tracked & ~thread.written
        if may_come and (after := self._after(thread, self._undeclared)):
            for each in self.form.undeclared:
                yield each, after._replace(unmet=after.unmet & ~each.meets)

    def _after(self, thread: _Thread, bit: int) -> _Thread | None:
        number, before, distinct, size, unmet = thread
        least, most = self.form.least, self.form.most
        distinct = min(distinct + (not before & bit), least)
        if self.order == "declared":
            written = 2 * bit - 1
        else:  # Until it has `least` members, the state must know which ones it can still add.
            written = before | bit if distinct < least else (before | bit) & self._tracked
        if most is not None and not self.has_counter:
            size += 1
            if size + max((self._tracked & ~written).bit_count(), least - distinct) > most:
                return None
        return _Thread(number, written, distinct, size, unmet)


class ObjectWriter:
    """The `Container` for objects.

    Each key that the states alone cannot keep from repeating has a bit in the frame. The bit is set while the
    key may still come.
    """

    def __init__(
        self, values: Values, forms: Sequence[ObjectForm], groups: list[int], notation: Notation
    ) -> None:
        self._values, self._states, self._notation = values, values.states, notation
        self._brackets = notation.object.indented(forms[0].indent)
        self._plans = [
            _MemberOrder(form, values.orders.get(form, form.order), len(forms) == 1) for form in forms
        ]
        first, names = self._plans[0], {name: None for form in forms for name in form.names}
        self._required = [
            forms[0].members[index].key for index in first.required
        ] * first.leaves_required_to_frame
        repeatable: dict[str, None] = {}
        for plan in self._plans:
            if plan.order != "declared":
                repeatable |= dict.fromkeys(plan.form.members[index].key for index in plan.optional)
                if plan.form.undeclared and len(forms) > 1:
                    repeatable |= dict.fromkeys(name for name in names if name not in plan.form.names)
        # A row that must end soon takes the first key that it can, so required and short ones come first.
        self._bits = {key: 1 << bit for bit, key in enumerate(self._required + sorted(repeatable, key=len))}
        self._key_start = self._states.new() if self._required else NO_STATE
        is_ordered = all(plan.order == "declared" for plan in self._plans)
        self._spare_keys = (
            None if is_ordered else _MOST_KEYS + _MOST_KEYS_PER_NAME * sum(len(f.names) for f in forms)
        )
        self._groups, self._suffixes, self._representatives = (
            groups,
            Numbering[object](),
            dict[object, _Thread](),
        )
        self._suffixes_for = functools.cache(self._suffix_numbers)
        self._keys: dict[Threads, list[Literal]] = {}
        self._known: dict[object, int] = {}

    @property
    def frame(self) -> Push | None:
        first, required = self._plans[0], (1 << len(self._required)) - 1
        if not self._bits and not first.has_counter:
            return None
        budget = (first.form.most or 0) - len(first.required) if first.has_counter else 0
        waiting = required & ~1 if first.order == "required" else 0
        return Push(NO_STATE, (), budget, (1 << len(self._bits)) - 1 & ~waiting, required, self._key_start)

    def start(self, then: Then) -> int:
        self._then = then
        threads = frozenset(_Thread(n, 0, 0, 0, plan.form.conditions) for n, plan in enumerate(self._plans))
        empty = "" if self._required else self._brackets.empty
        return self._states.trie(
            self._punctuation(threads, empty, (self._brackets.first,)), None, self._key_start
        )

    def _punctuation(self, threads: Threads, closer: str, openers: tuple[str, ...]) -> tuple[Literal, ...]:
        if threads not in self._keys:
            self._keys[threads] = self._before_key(threads)
        literals = [
            (opener + quote, to, keys) for opener in openers for quote, to, keys in self._keys[threads]
        ]
        if closer and (
            ending := frozenset(each.form for each in threads if self._plans[each.form].may_end(each))
        ):
            literals.append((closer, self._then(ending), 0))
        return tuple(literals)

    def _after_member(self, threads: Threads) -> int:
        if threads not in self._known:
            self._known[threads] = self._states.new()
            self._states.later(self._punctuate, self._known[threads], threads)
        return self._known[threads]

    def _punctuate(self, state: int, threads: Threads) -> None:
        self._states.add_trie(
            state, self._punctuation(threads, self._brackets.last, self._brackets.next), None, self._key_start
        )

    def _before_key(self, threads: Threads) -> list[Literal]:
        """Builds the states that read the next key.

        Returns a literal for each way to quote a key: the opening quote, the state after it, and the bits of
        the keys that may follow.
        """
        declared: dict[str, Options] = {}
        undeclared: dict[DFA, Options] = {}
        sure: set[str] = set()
        open_threads = []
        for thread in threads:
            plan = self._plans[thread.form]
            for index, after, is_sure in plan.declared(thread):
                key, value, _ = plan.form.members[index]
                add_option(declared.setdefault(key, {}), value, self._merged(after))
                if is_sure:
                    sure.add(key)
            for (keys, value, _), after in plan.undeclared(thread):
                add_option(undeclared.setdefault(keys, {}), value, self._merged(after))
                open_threads.append((plan.form, keys, value, self._merged(after)))
        # A declared key is spelled out even where it must not come, or it would pass for an undeclared one.
        for key in {name: None for form, *_ in open_threads for name in form.names} | declared:
            options = declared.setdefault(key, {})
            for form, keys, value, afters in open_threads:
                if key not in form.names and (keys is ALL_TEXT or keys.accepts(key)):
                    add_option(options, value, afters)
        self._charge(len(declared), len(declared) * len(open_threads) + len(threads))
        after_keys = {key: self._after_key(key, options, key in sure) for key, options in declared.items()}
        found: list[Literal] = []
        for quoting in self._brackets.keys if any(declared.values()) or undeclared else ():
            literals = tuple(self._literals(quoting, after_keys))
            inside = (self._undeclared_key(undeclared, quoting), 0) if undeclared else None
            keys = functools.reduce(int.__or__, [bit for _, _, bit in literals], 0)
            if self._required and not found:
                self._states.add_trie(state := self._key_start, literals, inside, state)
                self._states.candidates[state] = keys, state
            elif inside and not literals:
                state = self._states.inside(*inside) if quoting.opener else self._states.trie((), inside)
            else:
                state = self._states.trie(literals, inside, self._key_start)
            found.append((quoting.opener, state, keys))
        return found

    def _merged(self, thread: _Thread) -> Threads:
        """In declared order, maps the threads whose forms have the same remaining members to one thread."""
        if len(self._plans) > 1 and self._plans[thread.form].order == "declared":
            ending = self._suffixes_for(thread.form)[thread.written.bit_length()]
            thread = self._representatives.setdefault((ending, *thread[2:]), thread)
        return frozenset({thread})

    def _suffix_numbers(self, number: int) -> list[int]:
        """Numbers each suffix of a form's members, so that equal suffixes of different forms are equal.

        The last entry is for the position after an undeclared member.
        """
        form = self._plans[number].form
        names = frozenset(form.names if form.undeclared else ())
        suffixes = [
            self._suffixes[self._groups[number], tuple(form.undeclared), names, form.least, form.most]
        ]
        for member in (None, *reversed(form.members)):
            suffixes.append(self._suffixes[member, suffixes[-1]])
        return suffixes[::-1]

    def _charge(self, keys: int, work: int) -> None:
        self._values.budget.spend(20 * keys + 5 * work)
        if self._spare_keys is not None:
            self._spare_keys -= keys
            if self._spare_keys < 0:
                raise TooManyOrders([plan.form for plan in self._plans])

    def _literals(self, quoting: Quoting, after_keys: dict[str, tuple[int, int]]) -> Iterator[Literal]:
        for key, (state, bit) in after_keys.items():
            if (text := quoting.spelled(key)) is not None:
                yield text, state, bit
            elif state != self._states.dead and not quoting.opener:
                character = next(each for each in key if quoting.spelled(each) is None)
                raise UnsupportedError(f"A key holds {character!r}, which this format cannot write there.")

    def _after_key(self, key: str | None, options: Options, is_sure: bool) -> tuple[int, int]:
        """Returns the state after a key's closing quote, and the bit to test in the frame, or else 0."""
        states, first = self._states, self._plans[0]
        if not options:
            return states.dead, 0
        if (known := frozenset(options.items())) not in self._known:
            inside, followers = self._notation.inside or self._notation, self._brackets.followers
            value = self._values.value(options, inside, self._after_member, followers)
            self._known[known] = states.trie(tuple((colon, value, 0) for colon in self._brackets.colon))
        state, bit = self._known[known], 0 if key is None else self._bits.get(key, 0)
        spends = first.has_counter and all(first.form.members[index].key != key for index in first.required)
        if not bit and not spends:
            return state, 0
        is_required = 0 < bit < 1 << len(self._required)
        opens = (2 * bit) % (1 << len(self._required)) if is_required and first.order == "required" else 0
        update = Update(state, int(spends), bit, opens, is_sure, self._key_start if is_required else NO_STATE)
        return states.of_action(update), 0 if is_sure else bit

    def _undeclared_key(self, undeclared: dict[DFA, Options], quoting: Quoting) -> int:
        choices = list(undeclared.values())

        def after(end: End) -> int:
            options: Options = {}
            for number in sorted(end.languages):
                for value, threads in choices[number].items():
                    add_option(options, value, threads)
            return self._after_key(None, options, False)[0]

        tagged = string_piece(tuple(undeclared), quoting, self._notation.symbols, False, self._values.budget)
        return self._states.copy(tagged, after)
