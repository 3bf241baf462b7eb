"""Turns a grammar in llguidance's dialect into rules, whose lexemes have the marks of `machine/greedy.py`."""

import functools
import re
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

import regex

from jfsm._errors import Error
from jfsm.automata.algorithms import algebra
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.specials import TokenSet
from jfsm.automata.core.tree import EMPTY_TEXT, Chars, Concat, Either, Node, Repeat, Without
from jfsm.automata.frontends import rust_pattern
from jfsm.grammars.frontends import llguidance_syntax
from jfsm.grammars.frontends.languages import runs_of, shortest_matches
from jfsm.grammars.frontends.llguidance_json import JsonRules, SchemaReader, split_options
from jfsm.grammars.frontends.llguidance_syntax import Definitions, Term
from jfsm.grammars.frontends.parsing import located, place
from jfsm.grammars.frontends.token_sets import TokenRules, id_members
from jfsm.grammars.machine.greedy import BEGIN, LAZY_END, Ignored, Lexing, mark
from jfsm.grammars.rules.network import blaming
from jfsm.grammars.rules.syntax import Symbol, Syntax, unknown_start

_WORDS = regex.compile(r"\p{White_Space}+|[\p{Alphabetic}\p{N}_]+|[^\p{White_Space}\p{Alphabetic}\p{N}_]+")


class MarkedRules(NamedTuple):
    syntax: Syntax
    start: Symbol
    lexing: Lexing
    notices: list[str]  # warnings for the user


class _Scope(NamedTuple):
    definitions: Definitions
    nesting: tuple[int, ...]  # the number of this grammar's `%ignore`, and then those of the enclosing ones
    parameter: int | None = None  # the value of the current rule's parameter


def read(text: str, start: str, read_schema: SchemaReader, budget: Budget) -> MarkedRules:
    budget.spend(len(text))
    return _LlguidanceTranslator(text.replace("\r\n", "\n"), read_schema, budget).run(start)


class _LlguidanceTranslator:
    def __init__(self, text: str, read_schema: SchemaReader, budget: Budget) -> None:
        self._text, self._read_schema, self._budget = text, read_schema, budget
        self._syntax, self._notices = Syntax(), list[str]()
        self._tokens = TokenRules(self._syntax)
        self._waiting: list[tuple[Symbol, str, _Scope]] = []
        self._terminals: dict[tuple[Definitions, str], DFA | None] = {}  # None while it is being built
        self._leaves: dict[tuple[int, tuple[int, ...]], Node] = {}  # by position in the text, and nesting
        self._ignored: dict[Hashable, tuple[int, Ignored]] = {}
        self._marks: dict[Hashable, Symbol] = {}
        self._ignores_at_start = False

    def run(self, start: str) -> MarkedRules:
        whole = self._grammar(llguidance_syntax.parse(self._text), start, ())
        for symbol, name, scope in self._waiting:
            with blaming(name):
                self._syntax.rules[symbol.number] = self._body(name, scope)
        self._tokens.finish(self._budget)
        ignored = [each for _, each in self._ignored.values()]
        for key, symbol in self._marks.items():
            self._syntax.rules[symbol.number] = Repeat(Chars(mark(key)), 0, int(len(ignored) > 1))
        nestings = [name for name in self._marks if isinstance(name, tuple)]
        return MarkedRules(
            self._syntax, whole, Lexing(ignored, nestings, self._ignores_at_start), self._notices
        )

    def _grammar(self, definitions: Definitions, start: str, around: tuple[int, ...]) -> Symbol:
        if start not in definitions.named or not start.islower():
            raise unknown_start(start, filter(str.islower, definitions.named))
        self._ignores_at_start |= definitions.options.get("allow_initial_skip", False)
        ignored = Either(tuple(self._pattern(each, definitions) for each in definitions.ignored))
        nesting = self._nesting(ignored, definitions.options.get("ignore_once", False), around)
        return self._rule(
            Term("name", definitions.named[start].body.at, (start, None)), _Scope(definitions, nesting)
        )

    def _nesting(self, ignored: Node, is_once: bool, around: tuple[int, ...]) -> tuple[int, ...]:
        """The `nesting` of a grammar inside `around`. Grammars that ignore the same text share a number."""
        text = determinize(Without(ignored, ""), self._budget)
        key = text.fingerprint, is_once
        return self._ignored.setdefault(key, (len(self._ignored), Ignored(text, is_once)))[0], *around

    def _rule(self, use: Term, scope: _Scope) -> Symbol:
        name, argument = use.value
        if name not in scope.definitions.named:
            self._fail(f"`{name}` is used but not defined", use)
        if scope.definitions.named[name].has_parameter != (argument is not None):
            self._fail(
                f"`{name}` " + ("has no parameter" if argument else f"needs an argument: `{name}::0`"), use
            )
        inner = scope._replace(parameter=argument and argument(scope.parameter or 0))
        known = len(self._syntax.names)
        symbol = self._syntax.symbol(name, key=(name, inner))
        if symbol.number == known:
            # Charge for the later stages now, since a parameter may produce rules without end.
            self._budget.spend(500)
            self._waiting.append((symbol, name, inner))
        return symbol

    def _body(self, name: str, scope: _Scope) -> Node:
        body, _, suffix, is_lazy = scope.definitions.named[name]
        if not is_lazy and not suffix:
            return self._node(body, scope)
        parts = (self._pattern(each, scope.definitions) for each in (body, suffix) if each)
        return self._lexeme(Concat(tuple(parts)), scope.nesting, is_lazy)

    def _node(self, term: Term, scope: _Scope) -> Node:
        self._budget.spend(10)
        match term.kind:
            case "either" | "sequence" | "repeat":
                return _combined(term, tuple(self._node(part, scope) for part in term.parts))
            case "if":
                if scope.parameter is None:
                    self._fail("`%if` needs a rule with a parameter, as in `list::_ :`", term)
                return self._node(term.parts[0], scope) if term.value(scope.parameter) else Either(())
            case "both":
                self._fail("`&` joins only terminals. Give the definition a name in capitals", term)
            case "name" if term.value[0].islower():
                return self._rule(term, scope)
        if (key := (term.at, scope.nesting)) not in self._leaves:
            self._leaves[key] = self._leaf(term, scope)
        return self._leaves[key]

    def _leaf(self, term: Term, scope: _Scope) -> Node:
        match term.kind:
            case "%lark":
                return self._grammar(term.value, "start", scope.nesting)
            case "%json":
                return self._json(term, scope.nesting)
            case "token":
                with located(self._text, term.at):
                    return self._marked(
                        self._tokens.symbol(_token_set(term.value)), term.value, scope.nesting
                    )
        return self._lexeme(self._pattern(term, scope.definitions), scope.nesting)

    def _json(self, term: Term, around: tuple[int, ...]) -> Node:
        with located(self._text, term.at):
            schema, spelling = split_options(term.value)
            value, notices = self._read_schema(schema)
            self._notices += [f"`%json` at {place(self._text, term.at)}: {notice}" for notice in notices]
            nesting = self._nesting(spelling.whitespace(self._budget), True, around)
            lexeme = functools.cache(functools.partial(self._lexeme, nesting=nesting))
            return JsonRules(self._syntax, lexeme, spelling, self._read_schema, self._budget).write(value)

    def _lexeme(self, pattern: Node, nesting: tuple[int, ...], is_lazy: bool = False) -> Node:
        """A lexeme with its marks. The lexer never matches empty text, so a nullable lexeme is optional."""
        text = pattern if isinstance(pattern, DFA) else determinize(pattern, self._budget)
        if is_optional := text.accepts(""):
            text = determinize(Without(text, ""), self._budget)
        if not text.states:
            return EMPTY_TEXT if is_optional else Either(())
        body = Concat((shortest_matches(text, self._budget), Chars(LAZY_END))) if is_lazy else text
        marked = self._marked(body, (text.fingerprint, is_lazy), nesting)
        return Repeat(marked, 0, 1) if is_optional else marked

    def _marked(self, body: Node, key: Hashable, nesting: tuple[int, ...]) -> Node:
        """Puts a lexeme and its `BEGIN` in one rule, so that a box that opens with it contains both."""
        symbol = self._syntax.symbol("lexeme", key=(key, nesting[0]))
        self._syntax.rules[symbol.number] = Concat((Chars(BEGIN), self._mark(nesting[0]), body))
        return Concat((symbol, self._mark(nesting)))

    def _mark(self, name: Hashable) -> Symbol:
        """A rule for an optional mark. Its body comes later, once it is known whether marks are needed."""
        return self._marks.setdefault(name, self._syntax.symbol("mark", key=mark(name)))

    def _pattern(self, term: Term, definitions: Definitions) -> Node:
        """A terminal, or a part of one."""
        self._budget.spend(10)
        parts = tuple(self._pattern(part, definitions) for part in term.parts)
        match term.kind:
            case "either" | "sequence" | "repeat":
                return _combined(term, parts)
            case "both":
                return functools.reduce(
                    lambda left, right: algebra.intersection(left, right, self._budget),
                    (determinize(part, self._budget) for part in parts),
                )
            case "not":
                return Without(algebra.ALL_TEXT, parts[0])
            case "name":
                return self._terminal(term, definitions)
            case "range":
                return Chars(charset.from_ranges([(ord(term.value[0]), ord(term.value[1]))]))
            case "string" if not term.value[1]:
                return str(term.value[0])
            case "string" | "pattern":
                text, flags = term.value
                with located(self._text, term.at):
                    return rust_pattern.parse(
                        re.escape(text) if term.kind == "string" else text, flags, self._budget
                    )
            case "%regex":
                with located(self._text, term.at):
                    return runs_of(_chunks(term.value), self._budget)
        shown = {"token": term.value, "if": "%if"}.get(term.kind, term.kind)
        self._fail(f"`{shown}` cannot stand in a terminal or a lazy rule", term)

    def _terminal(self, use: Term, definitions: Definitions) -> DFA:
        name, _ = use.value
        if name not in definitions.named:
            self._fail(f"`{name}` is used but not defined", use)
        if name.islower():
            self._fail(f"The rule `{name}` cannot stand in a terminal or a lazy rule", use)
        if (key := (definitions, name)) not in self._terminals:
            self._terminals[key] = None
            self._terminals[key] = determinize(
                self._pattern(definitions.named[name].body, definitions), self._budget
            )
        return self._terminals[key] or self._fail(f"The terminal `{name}` uses itself", use)

    def _fail(self, fault: str, term: Term) -> NoReturn:
        raise Error(f"{fault}, at {place(self._text, term.at)}.")


def _combined(term: Term, parts: tuple[Node, ...]) -> Node:
    if term.kind == "repeat":
        return Repeat(parts[0], *term.value)
    return Either(parts) if term.kind == "either" else Concat(parts)


def _token_set(written: str) -> TokenSet:
    if not (found := re.fullmatch(r"<\[(\^?)(.*)\]>", written)):
        return TokenSet((written,))
    return (
        TokenSet((), negated=True) if written == "<[*]>" else TokenSet(id_members(found[2]), bool(found[1]))
    )


def _chunks(options: Any) -> list[str]:
    match list(options.items()) if isinstance(options, dict) else None:
        case [("substring_chunks", list(chunks))] if all(isinstance(each, str) for each in chunks):
            return chunks
        case [("substring_words", str(text))]:
            return list(_WORDS.findall(text))
        case [("substring_chars", str(text))]:
            return list(text)
    raise Error(
        "`%regex` takes just one of `substring_chunks`, a list of strings, and `substring_words` or "
        "`substring_chars`, a string."
    )
