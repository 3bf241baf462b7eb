"""Turns the text of a grammar into a constraint, for `from_gbnf` and `from_lark`.

`from_lark` itself is in `jfsm.schema`, because a Lark grammar can contain a JSON Schema.
"""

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

Built = tuple[Automaton | Grammar, list[str]]  # A constraint, and the warnings to give to the caller.

_GBNF_RULE = re.compile(r"^[ \t]*[\w.-]+(?:\[.*\])?[ \t]*::=", re.MULTILINE)
_LARK_RULE = re.compile(r"^[ \t]*(?:[?!]*\w+(?:\.-?\d+)?[ \t]*:(?![:=])|%import)", re.MULTILINE)


def from_gbnf(text: str | bytes, start: str = "root", *, max_depth: int | None = None) -> Automaton | Grammar:
    r"""Returns the constraint for a grammar in GBNF, the format of llama.cpp and XGrammar.

    The result is an `Automaton` if the grammar needs no stack, as when it has only left or right recursion.
    Otherwise it is a `Grammar`.

    Args:
        text: The grammar. Bytes are read as UTF-8.
        start: The name of the rule that the whole text must match.
        max_depth: How deep the kinds of recursion that a stack cannot follow may nest (see below). With None,
            jfsm picks the greatest depth from 1 to 16 that is quick to build.

    Raises:
        Error: The syntax is wrong, or a rule is not defined. The message gives the line and the column.
        UnsupportedError: A construct cannot be enforced exactly. The message names it.
        UnsatisfiableError: The start rule can never end. Any other rule that can never end gives a warning.
        LimitError: The automaton is too large, or one rule nests deeper than Python's recursion limit.

    Example:
        >>> sums = jfsm.from_gbnf('''
        ... root ::= root "+" term | term
        ... term ::= [0-9]+ | "(" root ")"
        ... ''')
        >>> sums.accepts("1+(2+3)"), sums.accepts("1+(2+3")
        (True, False)

    Recursion:
        A compiled table never allows a text that the grammar rejects, and never leads into a dead end. It
        follows these kinds of recursion exactly:

        - Left and right recursion, as in `list ::= list "," item | item`, becomes a loop.
        - Recursion around operators, as in `e ::= e "+" e | "-" e | n`, becomes a loop if jfsm can prove that
          no text is lost.
        - Recursion between brackets or other text of the same alternative, as in `"(" e ")"` or
          `"begin" s* "end"`, uses the stack.

        Any other recursion is bounded, and a `UserWarning` names the rule and the bound:

        - If no text is certain to close a level, as in `s ::= "if" s ("else" s)? | x`, at most `max_depth`
          levels may be open at once.
        - If the text so far does not show whether a level has opened or closed, as in `p ::= "a" p "a" | ""`,
          its possible parses may differ by at most `max_depth` + 2 levels.

    Syntax:
        jfsm reads the syntax of llama.cpp's parser. A rule continues up to the next `name ::=`.

        - Text, character classes and any character are written `"a\n"`, `[^a-z]` and `.`.
        - The escapes are `\t`, `\r`, `\n`, `\x41`, `\u00e9`, `\U0001F600`, and a backslash before any
          punctuation. `\x` always takes two digits.
        - Groups and alternatives may be empty, as in `("a" | )`.
        - The repeats are `*`, `+`, `?`, `{2}`, `{2,}` and `{2,5}`.
        - A comment runs from `#` to the end of the line.
        - Unlike llama.cpp, jfsm also accepts left recursion, and `_` in names.
        - If two rules have the same name, the last one counts, and jfsm warns.

    XGrammar:
        jfsm reads most of what XGrammar adds to GBNF.

        - It supports `[^]`, dots in names, `Substring("a", "b")`, and the escapes `\a`, `\b`, `\e`, `\f`,
          `\v` and `\0`.
        - It supports `TagDispatch(("<call>", call), ...)`, unless a tag contains another tag or an excluded
          text.
        - It supports `rule[lazy] ::=` for a rule that uses no other rule.
        - It accepts captures and lookahead assertions, `(= ...)`. As in XGrammar, they do not change which
          texts match.
        - It refuses `Regex`, `TokenTagDispatch`, `max_tokens=`, `max_chars=` and `temperature=`.

    Tokens:
        A grammar can require a particular token, in place of text.

        - In llama.cpp's syntax, `<think>` names a token, and `<[5,10-20]>` lists ids. `!<think>` and `!<[5]>`
          match any one token except those. A token that the grammar gives by id cannot also spell text
          elsewhere in it.
        - In XGrammar's syntax, `Token(5, 10)` lists ids, and `ExcludeToken(5)` matches any one token except
          those. These tokens can still spell text elsewhere.
        - "Any token" never includes end-of-text, or the unused ids that pad a vocabulary.
        - `!</think>*` is read as any valid text and any other special tokens, so text may follow it.
        - In all other cases, a token must not be able to match both as a token and as text. For example,
          `compile` raises `UnsupportedError` for `[a-z]+ !<think>`, where `b` could belong to either part.
        - `accepts` has no vocabulary, so give it a token just as the grammar writes it, as in
          `jfsm.special("<[5]>")`.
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
        from jfsm.grammars.frontends import lark_syntax  # Imported here because `lark` is slow to load.

        budget = Budget()
        try:
            syntax, whole = lark_syntax.read(text, start, folders, budget)
        except lark_syntax.BadTerminal as error:
            # The grammar may be for llguidance, whose patterns are Rust's and may match the empty text.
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
    """`limits` is part of the cache's key, so a grammar that is too large is refused even if cached."""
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
    """`limits` is part of the cache's key, as in `_gbnf`."""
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
    """Checks the arguments, and returns the grammar's text without any byte order mark."""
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
