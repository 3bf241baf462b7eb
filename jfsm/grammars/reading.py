"""`from_gbnf`, and all of `from_lark` but the reading of schemas."""

import contextlib
import dataclasses
import functools
import os
import pathlib
import re
import sys
import warnings
from collections.abc import Iterable, Iterator

from jfsm import _limits
from jfsm._errors import Error, LimitError, UnsatisfiableError
from jfsm.automata import Automaton
from jfsm.automata.core.budget import Budget, collector_paused, showing_progress
from jfsm.grammars.frontends import gbnf, llguidance_rules, llguidance_syntax
from jfsm.grammars.frontends.llguidance_json import SchemaReader
from jfsm.grammars.grammar import Grammar, build, simplest
from jfsm.grammars.machine.greedy import lexed
from jfsm.grammars.rules.network import blaming, from_syntax
from jfsm.grammars.rules.syntax import Symbol, Syntax, unknown_start

Built = tuple[Automaton | Grammar, list[str]]  # with what the caller is to be warned of

_GBNF_RULE = re.compile(r"^[ \t]*[\w.-]+(?:\[.*\])?[ \t]*::=", re.MULTILINE)
_LARK_RULE = re.compile(r"^[ \t]*(?:[?!]*\w+(?:\.-?\d+)?[ \t]*:(?![:=])|%import)", re.MULTILINE)


def from_gbnf(text: str | bytes, start: str = "root", *, max_depth: int | None = None) -> Automaton | Grammar:
    """The texts of a grammar in GBNF, as llama.cpp and XGrammar take it. A regular one gives an `Automaton`.

    Recursion between brackets or keywords goes on the stack, and that at the left or right of a rule is a
    loop. Tables bound any other, with a warning that names the rule.

    Args:
        text: The grammar. Bytes are read as UTF-8.
        start: The rule that the whole text must match.
        max_depth: That bound. If None, it is from 1 to 16: as much as keeps the automaton small.

    Raises:
        Error: For bad syntax or an undefined rule, with the line and the column.
        UnsupportedError: For a construct of XGrammar's that cannot be enforced, such as `max_tokens=`.
        UnsatisfiableError: If the start can never end.
        LimitError: If the automaton is too large.

    Example:
        >>> sums = jfsm.from_gbnf('''
        ... root ::= root "+" term | term
        ... term ::= [0-9]+ | "(" root ")"
        ... ''')
        >>> sums.accepts("1+(2+3)"), sums.accepts("1+(2+3")
        (True, False)
    """
    text = _read_arguments(text, start, max_depth)
    with _reading(text, _GBNF_RULE, _LARK_RULE, "Lark's syntax: use `jfsm.from_lark`"):
        return warned(_gbnf(text, start, max_depth, _limits.current()))


def read_lark(
    text: object,
    start: str,
    dialect: str | None,
    import_paths: object,
    max_depth: int | None,
    read_schema: SchemaReader,
) -> Built:
    if dialect not in (None, "lark", "llguidance"):
        raise Error(f'`dialect` must be None, "lark" or "llguidance", not {dialect!r}.')
    text, folders = _read_arguments(text, start, max_depth), _read_folders(import_paths)
    with _reading(text, _LARK_RULE, _GBNF_RULE, "GBNF: use `jfsm.from_gbnf`"):
        if dialect == "llguidance" or (dialect is None and llguidance_syntax.has_own_syntax(text)):
            return _llguidance(text, start, max_depth, read_schema, _limits.current())
        from jfsm.grammars.frontends import lark_syntax  # Only its users wait for `lark` to load.

        budget = Budget()
        try:
            syntax, whole = lark_syntax.read(text, start, folders, budget)
        except lark_syntax.BadTerminal as error:
            # It may be meant for llguidance, whose patterns are Rust's and may match the empty text.
            if dialect is not None:
                raise Error(*error.args) from None
            try:
                return _llguidance(text, start, max_depth, read_schema, _limits.current())
            except Error as other:
                other.args = (f"{error} As llguidance's dialect, the grammar fails too: {other}",)
                raise other from None
        if dialect is None:
            lark_syntax.check_unambiguous(syntax)
        return _built(syntax, whole, max_depth, budget)


def looks_like_gbnf(text: bytes) -> bool:
    return bool(_GBNF_RULE.search(text.decode("utf-8-sig", "replace")))


@functools.lru_cache(maxsize=32)
def _gbnf(text: str, start: str, max_depth: int | None, limits: _limits.Limits) -> Built:
    """`limits` is in the key so that what is refused does not depend on what was built before."""
    budget = Budget()
    budget.spend(len(text))
    syntax, notices = gbnf.read(text, budget)
    if start not in syntax.names:
        raise unknown_start(start, (syntax.names[rule] for rule in syntax.rules))
    constraint, more = _built(syntax, syntax.symbol(start), max_depth, budget)
    return constraint, notices + more


@functools.lru_cache(maxsize=32)
def _llguidance(
    text: str, start: str, max_depth: int | None, read_schema: SchemaReader, limits: _limits.Limits
) -> Built:
    """`limits` is in the key as in `_gbnf`."""
    budget = Budget()
    with collector_paused():
        syntax, whole, lexing, notices = llguidance_rules.read(text, start, read_schema, budget)
        network, endless = from_syntax(syntax, whole, budget)
        marked, bounds = build(network, max_depth, budget)
        with blaming(start):
            pushdown = lexed(marked._pushdown, lexing, budget)
    if not pushdown.dfa.states:
        raise UnsatisfiableError(
            "The grammar matches no text at all. In llguidance a lexeme takes all the text that it can, so "
            '`/[a-z]+/ "s"` never reaches its "s". Put such parts in one terminal, or use `[lazy]`.'
        )
    grammar = dataclasses.replace(marked, _network=None, _pushdown=pushdown)
    return simplest(grammar), notices + endless + bounds


def _built(syntax: Syntax, start: Symbol, max_depth: int | None, budget: Budget) -> Built:
    network, notices = from_syntax(syntax, start, budget)
    grammar, bounds = build(network, max_depth, budget)
    return simplest(grammar), notices + bounds


def warned(built: Built) -> Automaton | Grammar:
    for notice in built[1]:
        warnings.warn(notice, stacklevel=3)
    return built[0]


@contextlib.contextmanager
def _reading(text: str, own: re.Pattern[str], other: re.Pattern[str], advice: str) -> Iterator[None]:
    try:
        with showing_progress("building a grammar"):
            yield
    except RecursionError:
        cycle = ", or its files import each other" if "%import" in text else ""
        raise LimitError(
            f"The grammar is nested too deeply for Python's recursion limit of {sys.getrecursionlimit():,}"
            f"{cycle}. Flatten it, or raise the limit with `sys.setrecursionlimit`."
        ) from None
    except Error as error:
        if other.search(text) and not own.search(text):
            error.args = (f"This looks like {advice}. {error}",)
        elif re.fullmatch(r"[^\n:]*\.(gbnf|ebnf|lark)", text):
            error.args = (f"This looks like a file's name: give the text that is in it. {error}",)
        raise


def _read_arguments(text: object, start: object, max_depth: object) -> str:
    """Returns the text, without a byte order mark."""
    if not isinstance(start, str):
        raise Error(f"`start` must be a rule's name, not {start!r}.")
    if max_depth is not None and (type(max_depth) is not int or max_depth < 1):
        raise Error(f"`max_depth` must be None or an integer from 1 up, not {max_depth!r}.")
    if isinstance(text, bytes | bytearray):
        try:
            text = text.decode()
        except UnicodeDecodeError as error:
            raise Error(f"The grammar is not UTF-8 text: {error}. Save it as UTF-8.") from None
    if not isinstance(text, str):
        raise Error(f"A grammar is str or bytes, such as `path.read_bytes()`, not {type(text).__name__}.")
    return text.removeprefix("\ufeff")


def _read_folders(import_paths: object) -> list[pathlib.Path]:
    given = [import_paths] if isinstance(import_paths, str | os.PathLike) else import_paths
    if not isinstance(given, Iterable):
        raise Error(f"`import_paths` must be a list of folders, not {import_paths!r}.")
    folders = list(given)
    for folder in folders:
        if not isinstance(folder, str | os.PathLike) or not os.path.isdir(folder):
            raise Error(f"`import_paths` holds {folder!r}, which is not a folder.")
    return list(map(pathlib.Path, folders))
