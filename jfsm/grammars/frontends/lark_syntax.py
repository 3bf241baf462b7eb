"""Parses Lark's grammar syntax with the `lark` package. Only this module uses that package's internals.

The class `Lark` expands each optional item into two alternatives, which doubles the rule every time. So jfsm
takes the rules as they are parsed, and lets `lark` compile only the terminals.
"""

import contextlib
import graphlib
import pathlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from lark import Tree, load_grammar
from lark.exceptions import LarkError, UnexpectedInput, VisitError
from lark.grammar import NonTerminal
from lark.lexer import Pattern

from jfsm._errors import Error, LimitError, UnsupportedError, raised_by
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.tree import Concat, Either, Node, Repeat
from jfsm.automata.frontends import python_pattern
from jfsm.grammars.frontends.lark_alternatives import lost_text
from jfsm.grammars.rules.syntax import REPEATS, Symbol, Syntax, sample, unknown_start

_WORK_PER_PART = 100
_WORK_TO_CHECK = 3_000_000
_MAX_NAME = 2000  # A template that uses itself with ever longer arguments gets there quickly.


class BadTerminal(Error):
    """Lark rejects a terminal's pattern. The grammar may still be valid in llguidance's dialect."""


def read(text: str, start: str, folders: Sequence[pathlib.Path], budget: Budget) -> tuple[Syntax, Symbol]:
    """Returns the grammar, and a start symbol that also allows ignored text at the beginning."""
    with _as_errors():
        _check_sizes(text, "the grammar", budget)
        grammar, _ = load_grammar.load_grammar(text, "the grammar", [_Importer(folders, budget)], False)
        return _LarkTranslator(grammar, budget).run(start)


def check_unambiguous(syntax: Syntax) -> None:
    """Raises an error that asks for a `dialect` if Lark can never reach an alternative of a terminal."""
    budget = Budget(_WORK_TO_CHECK)
    for number, terminal in syntax.terminals.items():
        if (text := lost_text(terminal, number in syntax.ignored, budget)) is not None:
            raise Error(
                f"Lark takes the first alternative of `{syntax.names[number]}` that matches, so it never "
                f"reaches the one for {text!r}. llguidance takes the longest. Put the longer one first, or "
                'give dialect="lark" or dialect="llguidance".'
            )


@contextlib.contextmanager
def _as_errors() -> Iterator[None]:
    try:
        yield
    except UnexpectedInput as error:
        found = str(getattr(error, "token", "")).strip()
        what = repr(found) if found else "the line's end"
        raise Error(f"Did not expect {what}, at line {error.line}, column {error.column}.") from None
    except (LarkError, AssertionError, re.error) as error:  # `lark` asserts some of its syntax.
        cause = error.orig_exc if isinstance(error, VisitError) else error
        if isinstance(cause, RecursionError):
            raise cause from None
        if len(cause.args) == 2 and isinstance(cause.args[1], SyntaxError):
            raise BadTerminal(f"The text `{cause.args[0]}` has an escape that is not valid.") from None
        if isinstance(cause, AssertionError) and not (cause.args and isinstance(cause.args[0], str)):
            raise Error(
                "Lark does not allow this. A range joins two characters, and only rules use templates."
            ) from None
        raise (BadTerminal if isinstance(cause, re.error) else Error)(
            textwrap.dedent(str(cause)).strip()
        ) from None


class _Importer:
    """Loads the files of `%import`. It never raises `OSError`, which makes `lark` try the working folder."""

    def __init__(self, folders: Sequence[pathlib.Path], budget: Budget) -> None:
        self._folders, self._budget = folders, budget

    def __call__(self, base: object, path: str) -> tuple[object, str]:
        beside = [pathlib.Path(base)] if base and isinstance(base, str) else []  # the file that imports it
        for file in filter(pathlib.Path.is_file, (folder / path for folder in [*beside, *self._folders])):
            try:
                text = file.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeDecodeError) as error:
                raise Error(f"{file} cannot be read as UTF-8 text: {error}") from None
            with raised_by(str(file)), _as_errors():
                _check_sizes(text, file.name, self._budget)
            return str(file.absolute()), text
        try:
            return load_grammar.stdlib_loader(None, path)
        except OSError:
            raise Error(
                f"`%import` finds no {path} among Lark's own grammars or in `import_paths`, which are "
                f"{[str(folder) for folder in self._folders]}."
            ) from None


class _LarkTranslator:
    def __init__(self, grammar: Any, budget: Budget) -> None:
        self._grammar, self._budget, self._syntax = grammar, budget, Syntax()
        self._rules = {str(name): (parameters, tree) for name, parameters, tree, _ in grammar.rule_defs}
        self._terminals = {str(name): tree for name, (tree, _) in grammar.term_defs}
        self._patterns: dict[str, Pattern] = {}
        self._waiting: list[tuple[Symbol, Any, dict[str, Any]]] = []
        ignored = tuple(self._terminal(str(name)) for name in grammar.ignore)
        self._ignored, self._syntax.ignored = Repeat(Either(ignored)), {each.number for each in ignored}

    def run(self, start: str) -> tuple[Syntax, Symbol]:
        if start not in self._rules:
            raise unknown_start(start, self._rules)
        whole = self._syntax.symbol(start, key=object())
        self._syntax.rules[whole.number] = Concat((self._ignored, self._rule(start, [])))
        for symbol, tree, arguments in self._waiting:
            self._syntax.rules[symbol.number] = self._node(tree, arguments)
        return self._syntax, whole

    def _node(self, tree: Any, arguments: dict[str, Any]) -> Node:
        self._budget.spend(10)
        parts = tree.children
        match tree.data:
            case "expansions" | "expansion":
                nodes = tuple(self._node(part, arguments) for part in parts)
                return (
                    nodes[0] if len(nodes) == 1 else (Either if tree.data == "expansions" else Concat)(nodes)
                )
            case "alias":
                return self._node(parts[0], arguments)
            case "maybe":
                return Repeat(self._node(parts[0], arguments), 0, 1)
            case "expr":
                least, most = REPEATS.get(parts[1]) or (int(parts[2]), int(parts[-1]))
                if least < 0 or (most is not None and most < least):
                    raise Error(f"The count ~{least}..{most} is not valid, at line {parts[1].line}.")
                return Repeat(self._node(parts[0], arguments), least, most)
        value = self._value(tree, arguments)
        symbol = self._rule(value, []) if isinstance(value, str) else value
        if symbol.number in self._syntax.terminals and self._grammar.ignore:
            return Concat((symbol, self._ignored))
        return symbol

    def _value(self, tree: Any, arguments: dict[str, Any]) -> Symbol | str:
        """Returns a terminal's symbol, but only a rule's name, since that may name a template."""
        (value,) = tree.children
        if not isinstance(value, Tree):
            name = str(value.name)
            return arguments.get(name) or (name if isinstance(value, NonTerminal) else self._terminal(name))
        if value.data == "template_usage":
            template, *given = value.children
            name = template.name  # type: ignore[union-attr]
            return self._rule(arguments.get(name, name), [self._value(v, arguments) for v in given])
        first: Any = value.children[0]
        name = "..".join(map(str, value.children))
        with raised_by(f"`{name}` at line {first.line}, column {first.column}"), _as_errors():
            prepared: Any = load_grammar.PrepareLiterals().transform(Tree("value", [value]))
        return self._pattern(name, prepared.children[0].children[0])

    def _rule(self, name: Any, given: list[Symbol | str]) -> Symbol:
        parameters, tree = self._rules.get(name, (None, None))
        if tree is None and parameters is not None:
            raise UnsupportedError(f"The rule `{name}` is only declared, and has no alternatives.")
        if tree is None or len(given) != len(parameters):
            shown = self._name(name)
            raise Error(f"`{shown}` is used with {len(given)} arguments, and no rule is defined so.")
        label = f"{name}{{{', '.join(map(self._name, given))}}}" if given else str(name)
        if len(label) > _MAX_NAME:
            raise LimitError(
                f"The template `{name}` uses itself with ever larger arguments, so it never ends."
            )
        known = len(self._syntax.names)
        symbol = self._syntax.symbol(label, key=(name, *given))
        if symbol.number == known:
            self._waiting.append((symbol, tree, dict(zip(parameters, given, strict=True))))
        return symbol

    def _name(self, value: Symbol | str) -> str:
        return value if isinstance(value, str) else self._syntax.names[value.number]

    def _terminal(self, name: str) -> Symbol:
        if name not in self._patterns:
            if (tree := self._terminals[name]) is None:
                raise UnsupportedError(
                    f"The terminal `{name}` is only declared. It has no pattern, since Lark leaves it to a "
                    "post-lexer such as `Indenter`, and those are not supported."
                )
            alone = load_grammar.Grammar([], [(name, (tree, 0))], [])
            with raised_by(f"`{name}`"), _as_errors():
                self._patterns[name] = alone.compile([], "*")[0][0].pattern
        pattern = self._patterns[name]
        return self._pattern(f"%ignore /{pattern.value}/" if name.startswith("__IGNORE") else name, pattern)

    def _pattern(self, name: str, pattern: Pattern) -> Symbol:
        symbol = self._syntax.symbol(name, key=("terminal", pattern.to_regexp()))
        if symbol.number not in self._syntax.terminals:
            try:
                with raised_by(f"`{name}`"):
                    tree = python_pattern.parse_for_match(pattern.to_regexp(), self._budget)
            except Error as error:
                raise (BadTerminal(*error.args) if type(error) is Error else error) from None
            if sample(tree, {}) == "":
                raise BadTerminal(
                    f"The terminal `{name}` can match the empty text, which Lark does not allow."
                )
            self._syntax.terminals[symbol.number] = tree
        return symbol


def _check_sizes(text: str, name: str, budget: Budget) -> None:
    """Charges the budget for the terminals' sizes, before `lark` inlines them, which may be exponential."""
    definitions = load_grammar._parse_grammar(text, name).find_data("term")
    parts = {
        str(each.children[0]): [value.children[0] for value in each.find_data("value")]
        for each in definitions
    }
    uses = {name: [getattr(part, "name", "") for part in own] for name, own in parts.items()}
    sizes: dict[str, int] = {}
    with contextlib.suppress(graphlib.CycleError):  # `lark` reports a cycle itself.
        for terminal in graphlib.TopologicalSorter(uses).static_order():
            sizes[terminal] = 1 + sum(sizes[used] for used in uses.get(terminal, ()))
            with raised_by(f"`{terminal}`"):
                budget.spend(_WORK_PER_PART * sizes[terminal])
