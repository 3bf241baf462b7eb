"""Builds the `Pushdown` of an *outline*: a text with *holes*, each of which stands for a structured value.

For a tool call, the outline is something like `{"name": "add", "arguments": HOLE}`. For a schema alone, it is
just the hole. In the outline's automaton, a hole is an edge with a symbol of its own.
"""

import collections
import contextlib
import dataclasses
import functools
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jfsm._errors import LimitError, raised_by
from jfsm.automata.algorithms.algebra import ALL_TEXT, union
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget, collector_paused
from jfsm.automata.core.cache import cached
from jfsm.automata.core.dfa import DFA
from jfsm.automata.frontends.strings import from_strings
from jfsm.grammars.machine.pushdown import NO_STATE, Exit, Push, Pushdown
from jfsm.grammars.values import pieces
from jfsm.grammars.values.arrays import ArrayWriter
from jfsm.grammars.values.containers import Container, Options, Then, Threads, add_option
from jfsm.grammars.values.forms import ObjectForm, Strings, Value
from jfsm.grammars.values.notation import Brackets, Notation, Quoting
from jfsm.grammars.values.objects import ObjectWriter, TooManyOrders
from jfsm.grammars.values.states import Overlap, States

# A table without a stack has a faster step. So a container that needs no frame is written out again at each
# use, until the automaton has this many states.
_MOST_STATES_TO_REPEAT = 2000
# The greatest `maxLength` that is unrolled into states, for an unquoted string in a union with numbers or
# containers. Above it, the numbers share the string's counter, and containers are refused.
_MOST_UNROLLED_LENGTH = 512
_FIELDS = ("words", "numerals", "numbers", "texts", "strings", "arrays", "objects")
_STRICTER = {"any": "required", "required": "declared"}
_ANY_STRING, _NO_REGISTERS = Strings(ALL_TEXT), Push(NO_STATE, ())


class Hole(NamedTuple):
    """The value that fills a hole: strings, arrays or objects.

    A number cannot fill a hole, since it has no closing character to mark its end.
    """

    value: Value
    notation: Notation
    is_recursive: bool
    name: str = ""  # a prefix for error messages, such as a tool's name


def filled(outline: Pushdown, holes: Mapping[int, Hole], budget: Budget) -> tuple[Pushdown, list[str]]:
    """Replaces each edge whose symbol is in `holes` with the automaton of that hole's value.

    Also returns a sentence for each kind of valid text that was left out. Raises `Overlap` if a value's first
    character could also begin another edge of the outline.
    """
    orders: dict[Any, str] = {}
    with collector_paused():
        while True:
            writer = _Writer(outline, holes, orders, budget)
            try:
                return writer.pushdown(), [*writer.notices, *map(_reordered, orders.items())]
            except TooManyOrders as failure:
                now = {form: orders.get(form, form.order) for form in failure.forms}
                loosest = "any" if "any" in now.values() else "required"
                orders |= {form: _STRICTER[order] for form, order in now.items() if order == loosest}


def _reordered(pair: tuple[ObjectForm, str]) -> str:
    form, order = pair
    return (
        f'The object with the keys {reprlib.repr(list(form.names))} has key_order="{order}", since a '
        "union or a count of properties would have to remember too many orders."
    )


@dataclasses.dataclass
class _Box:
    """A value whose states are built once, and entered by a push from each place that uses it.

    It has one exit for each set of groups (see `_group_numbers`) that a text can match.
    """

    start: int = NO_STATE
    frame: Push = _NO_REGISTERS
    exits: dict[Threads, int] = dataclasses.field(default_factory=dict)
    # For each use: its push states, and its continuation.
    callers: list[tuple[dict[int, Push], Then]] = dataclasses.field(default_factory=list)


class _Writer:
    def __init__(
        self, outline: Pushdown, holes: Mapping[int, Hole], orders: dict[Any, str], budget: Budget
    ) -> None:
        marks = next(iter(holes.values())).notation.symbols
        self.states, self.budget, self.orders = States(outline.dfa.states, marks, budget), budget, orders
        self.notices: dict[str, None] = {}
        self._outline, self._holes = outline, holes
        self._boxes: dict[Any, _Box] = {}
        self._uses: collections.Counter[Any] = collections.Counter()

    def pushdown(self) -> Pushdown:
        dfa, states, known = self._outline.dfa, self.states, dict[Any, int]()
        states.actions.update(self._outline.actions)
        hole_symbols = [
            [symbol for symbol in specials.among(chars) if symbol in self._holes] for chars in dfa.charsets
        ]
        other_chars = [
            chars - specials.of(own) for chars, own in zip(dfa.charsets, hole_symbols, strict=True)
        ]
        for state in range(dfa.states):
            edges = list(dfa.edges(state))
            if sets := [(other_chars[label], target) for label, target in edges if other_chars[label]]:
                states.sets[state] = sets
            if holes := tuple(
                (self._holes[symbol], target) for label, target in edges for symbol in hole_symbols[label]
            ):
                if holes not in known:
                    known[holes] = self._fill(holes)
                states.include(state, known[holes])
        for box in self._boxes.values():
            for calls, then in box.callers:
                returns = tuple(map(then, box.exits))
                states.actions.update(
                    {state: call._replace(returns=returns) for state, call in calls.items()}
                )
        return states.finished(dfa.accepting.nonzero()[0].tolist())

    def _fill(self, holes: Sequence[tuple[Hole, int]]) -> int:
        def then(targets: Threads) -> int:
            if len(targets) > 1:
                raise Overlap
            return next(iter(targets))

        first, options = holes[0][0], dict[Value, Threads]()
        for hole, target in holes:
            if vars(hole.notation) != vars(first.notation):
                raise Overlap
            add_option(options, hole.value, frozenset({target}))
        with raised_by(first.name) if first.name else contextlib.nullcontext():
            state = self.value(options, first.notation, then, "")
            self.states.run_tasks()
        return state

    def value(self, options: Options, notation: Notation, then: Then, followers: str) -> int:
        write = self._write_labelled if notation.labels else self._write
        self.states.later(write, state := self.states.new(), options, notation, then, followers)
        return state

    def _write_labelled(
        self, state: int, options: Options, notation: Notation, then: Then, followers: str
    ) -> None:
        literals = []
        for label in dict.fromkeys(label for _, label in notation.labels):
            kinds = {kind for kind, own in notation.labels if own == label}
            if parts := {
                value.only(kinds): threads for value, threads in options.items() if kinds & value.kinds
            }:
                literals.append((label, self.value(parts, notation.unlabelled, then, followers), 0))
        self.states.add_trie(state, literals)

    def _write(self, state: int, options: Options, notation: Notation, then: Then, followers: str) -> None:
        """Gives `state` the edges that begin any of `options`."""
        states, parts = self.states, [dict[Any, Threads]() for _ in _FIELDS]
        covered = frozenset().union(*(threads for value, threads in options.items() if value.is_free))
        for value, threads in options.items():
            if value.is_free or not threads <= covered:
                for found, field in zip(parts, _FIELDS, strict=True):
                    for part in getattr(value, field):
                        add_option(found, part, threads)
        words, numerals, numbers, texts, strings, arrays, objects = parts
        bare = {spelled: words[word] for spelled, word in notation.words if word in words}
        if not (quoting := notation.strings[0]).opener:
            # Without quotes every scalar looks like a string, and if any string will do, so does every
            # container.
            for text, threads in (bare | numerals).items():
                add_option(texts, text, threads)
            if _ANY_STRING in strings:
                strings[_ANY_STRING] = strings[_ANY_STRING].union(*arrays.values(), *objects.values())
                arrays, objects = {}, {}
            brackets = notation.array.first[0] * bool(arrays) + notation.object.first[0] * bool(objects)
            most = self._beside_brackets(texts, strings, brackets)
            strings |= {
                Strings(language, most if most > _MOST_UNROLLED_LENGTH else None): threads
                for language, threads in numbers.items()
            }
            self._string(state, texts, strings, quoting, notation, then, may_push=not brackets)
            then = functools.partial(self._closed, quoting.closer, then)
        else:
            if numbers:
                languages = _merged_by_threads(_with_listed(numbers, numerals, self.budget), self.budget)
                tagged = pieces.number_piece(tuple(languages), followers, notation.symbols, self.budget)
                after = _by_number(languages, then)
                copy = states.copy(tagged, lambda end: states.target_of(after(end.languages), end.closer))
                states.add_fallback(state, (copy, 0))
            literals = [
                (text, then(threads), 0) for text, threads in (bare if numbers else bare | numerals).items()
            ]
            for quoting in notation.strings if texts or strings else ():
                literals.append((quoting.opener, inside := states.new(), 0))
                self._string(inside, texts, strings, quoting, notation, then, may_push=True)
            states.add_trie(state, literals)
        if arrays:
            self._container(state, ArrayWriter, arrays, notation, notation.array, then)
        if objects:
            self._container(state, ObjectWriter, objects, notation, notation.object, then)

    def _beside_brackets(
        self, texts: dict[str, Threads], strings: dict[Strings, Threads], brackets: str
    ) -> int:
        """For unquoted strings: drops the listed ones that begin as a container does, with a warning.

        Returns the greatest `maxLength` of the other strings.
        """
        hidden = [text for text in texts if text.startswith(tuple(brackets))]
        if hidden or any(
            each.language.after(0, bracket) is not None for each in strings for bracket in brackets
        ):
            self.notices[
                f"Without quotes, a string beside a list or an object cannot begin with one of {brackets!r}."
            ] = None
        for text in hidden:
            del texts[text]
        most = max((each.most or 0 for each in strings), default=0)
        if brackets and most > _MOST_UNROLLED_LENGTH:
            raise LimitError(
                f"Without quotes, a string beside a list or an object has a `maxLength` of at most "
                f"{_MOST_UNROLLED_LENGTH}, not {most:,}. Give `max_length={_MOST_UNROLLED_LENGTH}`."
            )
        return most

    def _closed(self, closer: str, then: Then, threads: Threads) -> int:
        return self.states.trie(((closer, then(threads), 0),))

    def _string(
        self,
        state: int,
        texts: dict[str, Threads],
        strings: dict[Strings, Threads],
        quoting: Quoting,
        notation: Notation,
        then: Then,
        may_push: bool,
    ) -> None:
        """Writes a union of strings, starting at `state`, which follows the opening quote.

        If `may_push` is false, `state` must not become an action, because the caller will give it more edges.
        """
        states, budget = self.states, self.budget
        if not strings:
            spellings = ((quoting.spelled(text), threads) for text, threads in texts.items())
            states.add_trie(
                state, [(text, then(threads), 0) for text, threads in spellings if text is not None]
            )
            return
        if covered := strings.get(_ANY_STRING):
            strings = {
                each: own for each, own in strings.items() if each == _ANY_STRING or not own <= covered
            }
            texts = {text: own for text, own in texts.items() if not own <= covered}
        listed = _with_listed(
            {}, {text: own for text, own in texts.items() if ALL_TEXT.accepts(text)}, budget
        )
        strings = strings | {Strings(language): threads for language, threads in listed.items()}
        # The frame's counter enforces the greatest `maxLength`, if no alternative allows a longer string. Any
        # other bound is unrolled into states.
        most = max(each.most or 0 for each in strings) if may_push else 0
        if most and any(
            pieces.longest_text(each.language, budget) > most for each in strings if each.most is None
        ):
            most = 0
        languages: dict[DFA, Threads] = {}
        for each, threads in strings.items():
            add_option(
                languages,
                each.language if most and each.most == most else pieces.unrolled_length(each, budget),
                threads,
            )
        languages = _merged_by_threads(languages, budget)
        tagged = pieces.string_piece(tuple(languages), quoting, notation.symbols, bool(most), budget)
        if most:
            box = self._box(
                (tagged, *_group_numbers(languages)[0]),
                lambda ends: (self._enter(tagged, ends), None),
                languages,
            )
            self._call(box, [state], [box.start], languages, then, budget=most)
        elif may_push:
            states.actions[state] = states.actions[self._enter(tagged, _by_number(languages, then))]
        else:
            after = _by_number(languages, then)
            states.add_fallback(state, (states.copy(tagged, lambda end: after(end.languages)), 0))

    def _enter(self, tagged: pieces.TaggedPiece, then: Then) -> int:
        return self.states.inside(self.states.copy(tagged, lambda end: then(end.languages)), 0)

    def _container(
        self,
        state: int,
        kind: Callable[[Any, Any, list[int], Notation], Container],
        forms: dict[Any, Threads],
        notation: Notation,
        brackets: Brackets,
        then: Then,
    ) -> None:
        """Writes a union of arrays or of objects.

        It becomes a box if it needs a frame, if it recurses, or if it is used again in a large automaton.
        Otherwise it is written in place.
        """
        key = notation, *forms, *(groups := _group_numbers(forms)[0])
        self._uses[key] += 1
        if key not in self._boxes:
            writer = kind(self, list(forms), groups, notation)
            is_small = self._uses[key] == 1 or len(self.states) < _MOST_STATES_TO_REPEAT
            if is_small and not writer.frame and not any(form.is_recursive for form in forms):
                self.states.include(state, writer.start(_by_number(forms, then)))
                return
        box = self._box(key, lambda ends: (writer.start(ends), writer.frame), forms)
        openers = list(dict.fromkeys(brackets.empty[0] + brackets.first[0]))
        calls = [self.states.new() for _ in openers]
        self._call(box, calls, [self.states.target_of(box.start, opener) for opener in openers], forms, then)
        self.states.add_trie(state, [(opener, call, 0) for opener, call in zip(openers, calls, strict=True)])

    def _box(
        self, key: Any, write: Callable[[Then], tuple[int, Push | None]], parts: dict[Any, Threads]
    ) -> _Box:
        """The box for `key`, which `write` builds on first use.

        Parts with the same threads leave by the same exit, so most unions have only one.
        """
        if key not in self._boxes:
            box, groups = _Box(), _group_numbers(parts)[0]

            def exit_for(numbers: Threads) -> int:
                if (ending := frozenset(groups[number] for number in numbers)) not in box.exits:
                    box.exits[ending] = self.states.of_action(Exit(len(box.exits)))
                    for _, then in box.callers:
                        self.states.later(then, ending)  # type: ignore[arg-type]
                return box.exits[ending]

            box.start, frame = write(exit_for)
            box.frame, self._boxes[key] = frame or box.frame, box
        return self._boxes[key]

    def _call(
        self,
        box: _Box,
        calls: list[int],
        entries: list[int],
        parts: dict[Any, Threads],
        then: Then,
        budget: int = 0,
    ) -> None:
        after = _by_number(dict(enumerate(_group_numbers(parts)[1])), then)
        frame = box.frame._replace(budget=budget or box.frame.budget)
        actions = {call: frame._replace(then=entry) for call, entry in zip(calls, entries, strict=True)}
        box.callers.append((actions, after))
        for ending in box.exits:
            after(ending)


def _group_numbers(parts: dict[Any, Threads]) -> tuple[list[int], list[Threads]]:
    """Groups the parts by their threads. Returns each part's group, and each group's threads."""
    numbers: dict[Threads, int] = {}
    return [numbers.setdefault(threads, len(numbers)) for threads in parts.values()], list(numbers)


def _by_number(parts: dict[Any, Threads], then: Then) -> Then:
    """Adapts `then` to take the indices of the parts that matched, in place of their threads."""
    threads = list(parts.values())
    return lambda numbers: then(frozenset().union(*(threads[number] for number in numbers)))


def _merged_by_threads(languages: dict[DFA, Threads], budget: Budget) -> dict[DFA, Threads]:
    """Replaces languages that have the same threads by their union, as nothing has to tell them apart."""
    unions: dict[Threads, DFA] = {}
    for language, threads in languages.items():
        unions[threads] = (
            cached(union, unions[threads], language, budget=budget) if threads in unions else language
        )
    united: dict[DFA, Threads] = {}
    for threads, language in unions.items():
        add_option(united, language, threads)
    return united


def _with_listed(
    languages: dict[DFA, Threads], texts: dict[str, Threads], budget: Budget
) -> dict[DFA, Threads]:
    lists: dict[Threads, list[str]] = {}
    for text, threads in texts.items():
        lists.setdefault(threads, []).append(text)
    return languages | {from_strings(listed, budget): threads for threads, listed in lists.items()}
