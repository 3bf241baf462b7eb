"""Turns the schema of a `%json` into rules and lexemes, so that it shares a lexer with the text around it.

`grammars/values` cannot be used here. It supports only a few kinds of white space, and it requires that a
value begin with a character that no other text in its place begins with.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from jfsm._errors import Error, UnsupportedError
from jfsm.automata.algorithms.determinize import determinize, determinize_nfa
from jfsm.automata.algorithms.nfa import ACCEPT, NFA
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import EMPTY_TEXT, Chars, Concat, Either, Node, Repeat, Without
from jfsm.automata.frontends import rust_pattern
from jfsm.grammars.rules.syntax import Symbol, Syntax
from jfsm.grammars.values.forms import ArrayForm, ObjectForm, Value
from jfsm.grammars.values.notation import CONTROLS, JSON_STRING
from jfsm.grammars.values.pieces import unrolled_length

SchemaReader = Callable[[Any], tuple[Value, list[str]]]  # from a schema to its values, and any warnings

_LETTERS = dict(zip('\b\f\n\r\t"\\', 'bfnrt"\\', strict=True))
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBERS = {"integer": _INTEGER, "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"}
_HEX_ESCAPED = CONTROLS + "\x7f"
_ESCAPED = charset.of([*_HEX_ESCAPED, *_LETTERS])


class Spelling(NamedTuple):
    """The options in a schema's `x-guidance` key, under llguidance's names."""

    item_separator: str = ","
    key_separator: str = ":"
    whitespace_flexible: bool = True
    whitespace_pattern: str = ""
    json_allowed_escapes: str = 'bfnrt"\\u'

    def whitespace(self, budget: Budget) -> Node:
        pattern = self.whitespace_pattern or r"[ \t\r\n]+" * self.whitespace_flexible
        return rust_pattern.parse(pattern, "", budget)


def split_options(schema: Any) -> tuple[Any, Spelling]:
    """Splits a schema into the schema proper and its `x-guidance` options."""
    if not isinstance(schema, dict | bool):
        raise Error("`%json` takes a schema, which is an object or a boolean.")
    if isinstance(schema, bool) or "x-guidance" not in schema:
        return schema, Spelling()
    schema, known = dict(schema), Spelling._field_defaults
    if not isinstance(given := schema.pop("x-guidance"), dict):
        raise Error("`x-guidance` must be an object.")
    for name, value in given.items():
        if name not in known and value:
            raise UnsupportedError(f"The option `{name}` of `x-guidance` is not supported.")
        if name in known and value is not None and type(value) is not type(known[name]):
            raise Error(f"The option `{name}` of `x-guidance` must be like {known[name]!r}, not {value!r}.")
    return schema, Spelling(**{name: given[name] for name in known if given.get(name) is not None})


class JsonRules:
    def __init__(
        self,
        syntax: Syntax,
        lexeme: Callable[[Node], Node],
        spelling: Spelling,
        read_schema: SchemaReader,
        budget: Budget,
    ) -> None:
        self._syntax, self._lexeme, self._spelling, self._budget = syntax, lexeme, spelling, budget
        self._comma, self._colon = (
            lexeme(rust_pattern.parse(each, "", budget))
            for each in (spelling.item_separator, spelling.key_separator)
        )
        # `json_schema` leaves out `-0` and long exponents. llguidance takes them if there is no bound.
        self._free_numbers = {
            numbers.fingerprint: rust_pattern.parse(pattern, "", budget)
            for kind, pattern in _NUMBERS.items()
            for numbers in read_schema({"type": kind})[0].numbers
        }
        self._waiting: list[tuple[Symbol, Value]] = []
        self._symbol, self._string = functools.cache(self._new_symbol), functools.cache(self._quoted)
        self._characters = functools.cache(self._spelled)

    def write(self, value: Value) -> Symbol:
        whole = self._symbol(value)
        for symbol, each in self._waiting:
            scalars: list[Node] = [*each.words, *each.numerals]
            scalars += [self._free_numbers.get(numbers.fingerprint, numbers) for numbers in each.numbers]
            scalars += [self._string(unrolled_length(strings, self._budget)) for strings in each.strings]
            if each.texts:
                scalars.append(self._string(determinize(Either(each.texts), self._budget)))
            options = [self._lexeme(Either(tuple(scalars)))] if scalars else []
            options += [*map(self._array, each.arrays), *map(self._object, each.objects)]
            self._syntax.rules[symbol.number] = Either(tuple(options))
        return whole

    def _new_symbol(self, value: Value) -> Symbol:
        self._waiting.append((symbol := self._syntax.symbol("%json", key=object()), value))
        return symbol

    def _array(self, form: ArrayForm) -> Node:
        """The rule for an array. Its positions must form a chain, of which the last may repeat."""
        if form.capacity:
            _refuse("`uniqueItems`")
        chain, at = list[tuple[Symbol, bool]](), 0
        while (position := form.positions[at]).items and len(chain) != form.most:
            (value, after), *others = position.items
            if others or after < at:
                _refuse("`contains`")
            if after == at:
                break
            chain.append((self._symbol(value), position.may_end))
            at = after
        rest: Node = EMPTY_TEXT
        if position.items and len(chain) != form.most:
            item, most = self._symbol(position.items[0][0]), form.most and form.most - len(chain) - 1
            chain.append((item, position.may_end))
            rest = Repeat(Concat((self._comma, item)), 0, most)
        backwards = [rest]
        for index, (item, may_end) in reversed(list(enumerate(chain))):
            backwards.append(Concat((self._comma, item)) if index else item)
            if may_end:
                backwards = [Repeat(Concat(tuple(reversed(backwards))), 0, 1)]
        return Concat((self._lexeme("["), *reversed(backwards), self._lexeme("]")))

    def _object(self, form: ObjectForm) -> Node:
        """The rule for an object, with the declared keys in order, and then any others."""
        entries = [
            (self._member('"' + str(JSON_STRING.spelled(key)), value), is_required)
            for key, value, is_required in form.members
        ]
        if form.conditions:
            _refuse("A condition on undeclared keys")
        if (form.least or form.most is not None) and not all(each.is_required for each in form.members):
            _refuse("`minProperties` or `maxProperties` beside an optional key")
        least, most = max(form.least - len(entries), 0), form.most and form.most - len(entries)
        if form.undeclared and most != 0:
            names = Either(tuple(form.names))
            other = Either(
                tuple(
                    self._member(self._string(determinize(Without(keys, names), self._budget)), value)
                    for keys, value, _ in form.undeclared
                )
            )
            more = Repeat(Concat((self._comma, other)), 0, most and most - 1)
            entries.append((Concat((other, more)), least > 0))
        inside = self._some_of(entries) if entries else EMPTY_TEXT
        least = int(any(is_required for _, is_required in entries))
        return Concat((self._lexeme("{"), Repeat(inside, least, 1), self._lexeme("}")))

    def _member(self, key: Node, value: Value) -> Node:
        return Concat((self._lexeme(key), self._colon, self._symbol(value)))

    def _some_of(self, entries: Sequence[tuple[Node, bool]]) -> Node:
        """One or more of the entries in order, with commas, including all the required ones.

        It splits the list in halves, so that n optional entries do not take n² copies.
        """
        if len(entries) == 1:
            return entries[0][0]
        left, right = entries[: len(entries) // 2], entries[len(entries) // 2 :]
        later = (Repeat(Concat((self._comma, entry)), int(is_required), 1) for entry, is_required in right)
        from_left = Concat((self._some_of(left), *later))
        return (
            from_left
            if any(is_required for _, is_required in left)
            else Either((from_left, self._some_of(right)))
        )

    def _quoted(self, language: DFA) -> DFA:
        nfa = NFA(self._budget, determinize)
        end, states = nfa.add('"', ACCEPT), [nfa.state() for _ in range(max(language.states, 1))]
        for state, row, accepts in zip(states, language.rows(), language.accepting, strict=False):
            nfa.epsilons[state] += [nfa.add(self._characters(chars), states[to]) for chars, to in row]
            nfa.epsilons[state] += [end] * bool(accepts)
        return determinize_nfa(nfa, nfa.add('"', states[0]))

    def _spelled(self, chars: CharSet) -> DFA:
        """One of these characters inside a string. Only quotes, backslashes and controls have escapes."""
        plain, allowed = charset.difference(chars, _ESCAPED), self._spelling.json_allowed_escapes
        options: list[Node] = [Chars(plain)]
        for low, high in charset.difference(chars, plain):
            for character in map(chr, range(low, high + 1)):
                if character in _LETTERS and _LETTERS[character] in allowed:
                    options.append("\\" + _LETTERS[character])
                if character in _HEX_ESCAPED and "u" in allowed:
                    options += [f"\\u{ord(character):04x}", f"\\u{ord(character):04X}"]
        return determinize(Either(tuple(options)), self._budget)


def _refuse(construct: str) -> NoReturn:
    raise UnsupportedError(
        f"{construct} is not supported in `%json`, nor by llguidance. Join the grammar to `jfsm.json_schema`."
    )
