"""Builds the pieces (shared DFAs) that read strings and numbers. They are cached, since schemas reuse them.

In a union, one piece reads several languages at once. Each of its accepting states is then tagged with an
`End`, which says which of the languages the text is in, as a lexer's DFA says which token it has found.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from jfsm.automata.algorithms import algebra, sizes
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import charset, specials
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.cache import cached
from jfsm.automata.core.charset import ANY, Alphabet, CharSet
from jfsm.automata.core.dfa import DFA, packed_dfa
from jfsm.automata.core.tree import Chars, Concat, Either, Node, Repeat
from jfsm.automata.frontends.strings import from_strings
from jfsm.grammars.machine.pushdown import Piece
from jfsm.grammars.rules import symbols
from jfsm.grammars.values.forms import Strings, Value
from jfsm.grammars.values.notation import Notation, Quoting

Symbols = tuple[tuple[str, int], ...]  # as in `Notation`
Moves = Iterable[tuple[int, Hashable]]  # masks of characters, and where they lead

_HEX = "0123456789abcdefABCDEF"
# Every escape of JSON, from after its backslash: the letters that may come in each state, and the state after
# them. The empty one is the end. A high surrogate, from \ud800 to \udbff, must be followed by a low one.
_ANY_ESCAPE = {
    "start": (('"\\/bfnrt', ""), ("u", "4 digits")),
    "4 digits": (("dD", "after d"), ("0123456789abcefABCEF", "3 digits")),
    "3 digits": ((_HEX, "2 digits"),),
    "2 digits": ((_HEX, "1 digit"),),
    "1 digit": ((_HEX, ""),),
    "after d": (("01234567", "2 digits"), ("89abAB", "2 high digits")),
    "2 high digits": ((_HEX, "1 high digit"),),
    "1 high digit": ((_HEX, "backslash"),),
    "backslash": (("\\", "u"),),
    "u": (("u", "d"),),
    "d": (("dD", "low"),),
    "low": (("cdefCDEF", "2 digits"),),
}


class End(NamedTuple):
    """The tag of an accepting state of a piece."""

    languages: frozenset[int]  # the indices of the languages that contain the text
    closer: str  # the closing quote, or the character after a number


@dataclasses.dataclass(frozen=True, eq=False)
class TaggedPiece:
    piece: Piece
    ends: dict[int, End]  # by accepting state

    @functools.cached_property
    def rows(self) -> list[list[tuple[CharSet, int]]]:
        return self.piece.dfa.rows()


def string_piece(
    languages: tuple[DFA, ...], quoting: Quoting, marks: Symbols, is_counted: bool, budget: Budget
) -> TaggedPiece:
    """The piece for a quoted string, from after its opening quote to after its closing one.

    If `is_counted`, each decoded character subtracts 1 from the frame's counter.
    """
    return cached(_string_piece, languages, quoting, marks, is_counted, budget=budget)


def number_piece(languages: tuple[DFA, ...], followers: str, marks: Symbols, budget: Budget) -> TaggedPiece:
    """The piece for a number. A number has no closer, so the piece also reads one of the `followers`."""
    return cached(_with_follower, languages, followers, marks, budget=budget)


def item_piece(
    value: Value, quoting: Quoting, notation: Notation, followers: str, capacity: int, budget: Budget
) -> tuple[TaggedPiece, int]:
    """The piece for an item of a `uniqueItems` array, in which each value has just one spelling.

    Also returns how many different items there are, or `capacity` if there are more.
    """
    words = {word: spelled for spelled, word in reversed(notation.words)}
    bare = (*(words[word] for word in value.words), *value.numerals)
    languages = tuple(unrolled_length(each, budget) for each in value.strings)
    quoting = quoting._replace(any_escape=False)
    arguments = bare, value.numbers, value.texts, languages, quoting, notation.symbols, followers, capacity
    return cached(_item_piece, *arguments, budget=budget)


def unrolled_length(strings: Strings, budget: Budget) -> DFA:
    """The DFA of the strings, with their `maxLength` enforced by states and not by a counter."""
    language, most = strings
    return language if most is None else within_length(language, 0, most, budget)


def within_length(language: DFA, least: int, most: int | None, budget: Budget) -> DFA:
    return cached(_within_length, language, least, most, budget=budget)


def longest_text(language: DFA, budget: Budget) -> float:
    return cached(_longest_text, language, budget=budget)


def label_of(character: str, marks: Symbols) -> CharSet:
    return charset.single(character) or specials.of([dict(marks)[character]])


def _longest_text(language: DFA, budget: Budget) -> float:
    return sizes.longest_texts(sizes.edges_of(language))[0] if language.states else 0


def _within_length(language: DFA, least: int, most: int | None, budget: Budget) -> DFA:
    lengths = determinize(Repeat(Chars(ANY), least, most), budget)
    return lengths if language is algebra.ALL_TEXT else algebra.intersection(language, lengths, budget)


def _item_piece(
    bare: tuple[str, ...],
    numbers: tuple[DFA, ...],
    texts: tuple[str, ...],
    languages: tuple[DFA, ...],
    quoting: Quoting,
    marks: Symbols,
    followers: str,
    capacity: int,
    budget: Budget,
) -> tuple[TaggedPiece, int]:
    options: list[Node] = [from_strings(bare, budget), *numbers]
    for language in (from_strings(filter(algebra.ALL_TEXT.accepts, texts), budget), *languages):
        string = _string_piece((language,), quoting, marks, False, budget).piece.dfa
        options.append(Concat((*(Chars(label_of(each, marks)) for each in quoting.opener), string)))
    items = determinize(Either(tuple(options)), budget)
    tagged = _with_follower((items,), followers, marks, budget)
    counts = sizes.count_texts(sizes.edges_of(items), items.accepting.tolist(), capacity)
    return TaggedPiece(Piece(tagged.piece.dfa, capacity=capacity), tagged.ends), counts[0] if counts else 0


class _Product:
    """Several languages as one DFA, with masks on its edges.

    `matches` gives each state's accepted languages.
    """

    def __init__(self, languages: tuple[DFA, ...], characters: str, marks: Symbols, budget: Budget) -> None:
        if len(languages) == 1:
            rows = languages[0].rows()
            self.matches = [frozenset([0] * accepts) for accepts in languages[0].accepting.tolist()]
        else:  # A symbol after each language says which one it was.
            marked = (Concat((each, Chars(symbols.label(number)))) for number, each in enumerate(languages))
            both = [
                [(*symbols.split(chars), target) for chars, target in row]
                for row in determinize(Either(tuple(marked)), budget).rows()
            ]
            rows = [[(chars, target) for chars, _, target in row if chars] for row in both]
            self.matches = [frozenset(number for _, numbers, _ in row for number in numbers) for row in both]
        if not rows:
            rows, self.matches = [[]], [frozenset()]
        singles = {character: label_of(character, marks) for character in characters}
        self.alphabet = Alphabet([*(chars for row in rows for chars, _ in row), *singles.values()], budget)
        self.bit = {character: self.alphabet.masks[chars] for character, chars in singles.items()}
        self.rows = [[(self.alphabet.masks[chars], target) for chars, target in row] for row in rows]
        self._budget = budget

    def after(self, state: int | None, text: str) -> int | None:
        for character in text:
            row = () if state is None else self.rows[state]
            state = next((target for mask, target in row if mask & self.bit[character]), None)
        return state

    def piece(
        self, start: Hashable, moves: Callable[[Any], Moves], count: Callable[[Any], int] | None
    ) -> TaggedPiece:
        """Builds a piece by exploring `moves` from `start` to each `End`.

        The result is not minimised, because equivalent states may have different counts.
        """
        order, numbers, labels = [start], {start: 0}, dict[int, int]()
        offsets, label, target = [0], [], []
        for state in order:
            for mask, successor in () if type(state) is End else moves(state):
                if mask:
                    label.append(labels.setdefault(mask, len(labels)))
                    target.append(numbers.setdefault(successor, len(order)))
                    order += [successor] * (target[-1] == len(order))
            self._budget.spend(15 + 6 * (len(target) - offsets[-1]))
            self._budget.check_states(len(order))
            offsets.append(len(target))
        ends = {number: state for number, state in enumerate(order) if type(state) is End}
        accepting = [number in ends for number in range(len(order))]
        dfa = packed_dfa(map(self.alphabet.charset, labels), offsets, label, target, accepting)
        counts = () if count is None else tuple(0 if type(state) is End else count(state) for state in order)
        return TaggedPiece(Piece(dfa, counts), ends)


def _with_follower(languages: tuple[DFA, ...], followers: str, marks: Symbols, budget: Budget) -> TaggedPiece:
    read = _Product(languages, followers, marks, budget)

    def moves(state: int) -> Moves:
        ends = [(read.bit[each], End(read.matches[state], each)) for each in followers if read.matches[state]]
        return [*read.rows[state], *ends]

    return read.piece(0, moves, None)


def _string_piece(
    languages: tuple[DFA, ...], quoting: Quoting, marks: Symbols, is_counted: bool, budget: Budget
) -> TaggedPiece:
    escapes = dict(quoting.escapes)
    letters = "".join([*escapes, *escapes.values(), f"{_HEX}/" * quoting.any_escape])
    read = _Product(languages, letters + quoting.closer + quoting.reserved, marks, budget)
    if quoting.banned:
        moves = functools.partial(_unescaped_moves, read, quoting, is_counted)
        return read.piece((0, "", 0), moves, (lambda state: state[2]) if is_counted else None)
    moves = _escaped_moves(read, quoting)  # type: ignore[assignment]
    return read.piece(0, moves, (lambda state: int(type(state) is int)) if is_counted else None)


def _escaped_moves(read: _Product, quoting: Quoting) -> Callable[[Any], Moves]:
    """The transition function for a string with escapes. A state has one of three forms:

    - Between characters, it is a state of `read`.
    - Inside a listed escape, it is (the number of letters read, the edges of `read` that are still possible).
    - Inside a JSON escape that may stand for any character, it is (a state of `_ANY_ESCAPE`, the state of
      `read` after the character).
    """
    bit, escapes = read.bit, dict(quoting.escapes)
    escaped = sum(bit[character] for character in escapes)
    plain = ~(escaped | sum(bit[character] for character in {*quoting.reserved, quoting.closer}))

    @functools.cache
    def next_letters(done: int, candidates: int) -> tuple[int, dict[int, int]]:
        """After `done` letters: the letters that finish an escape, and the candidates left by each other."""
        ending, continuing = 0, dict[int, int]()
        for character, letters in escapes.items():
            if candidates & bit[character]:
                letter = bit[letters[done]]
                if len(letters) == done + 1:
                    ending |= letter
                else:
                    continuing[letter] = continuing.get(letter, 0) | bit[character]
        return ending, continuing

    def moves(state: Any) -> Iterator[tuple[int, Hashable]]:
        if type(state) is int:
            yield from ((mask & plain, target) for mask, target in read.rows[state])
            if read.matches[state]:
                yield bit[quoting.closer], End(read.matches[state], quoting.closer)
            if quoting.any_escape and [read.alphabet.charset(mask) for mask, _ in read.rows[state]] == [ANY]:
                yield bit["\\"], ("start", read.rows[state][0][1])
                return
            state = 0, [(mask & escaped, target) for mask, target in read.rows[state] if mask & escaped]
        elif type(state[0]) is str:
            for letters, following in _ANY_ESCAPE[state[0]]:
                yield sum(bit[letter] for letter in letters), (following, state[1]) if following else state[1]
            return
        (done, edges), longer = state, dict[int, list[tuple[int, int]]]()
        for candidates, target in edges:
            ending, continuing = next_letters(done, candidates)
            yield ending, target
            for letter, left in continuing.items():
                longer.setdefault(letter, []).append((left, target))
        yield from ((letter, (done + 1, tuple(left))) for letter, left in longer.items())

    return moves


def _unescaped_moves(
    read: _Product, quoting: Quoting, is_counted: bool, at: tuple[int, str, int]
) -> Iterator[tuple[int, Hashable]]:
    """The transition function for a string that has no escapes, and a closer of several characters.

    Characters that may be the start of the closer are held back. With the closer `</value>`, the text `</v`
    joins the string only when a character other than `a` follows it. A state is (a state of `read`, the text
    held back, how many characters have just joined the string).
    """
    (state, held, _), (closer, banned) = at, (quoting.closer, quoting.banned)
    if (flushed := read.after(state, held)) is not None:
        others = ~sum(read.bit[character] for character in set(closer))
        for mask, target in read.rows[flushed]:
            yield mask & others, (target, "", is_counted * (len(held) + 1))
    for character in dict.fromkeys(closer):
        text = held + character
        if text == closer and read.matches[state]:
            yield read.bit[character], End(read.matches[state], closer)
        elif not text.endswith(banned):
            joined = next(
                n for n in range(len(text) + 1) if closer.startswith(text[n:]) or banned.startswith(text[n:])
            )
            continuing, held_next = read.after(state, text[:joined]), text[joined:]
            if continuing is not None and (
                (read.matches[continuing] and closer.startswith(held_next))
                or read.after(continuing, held_next) is not None
            ):
                yield read.bit[character], (continuing, held_next, is_counted * joined)
