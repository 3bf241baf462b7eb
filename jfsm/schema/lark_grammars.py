"""`from_lark`. It stands here because a grammar may hold a schema, as `%json {...}`."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from jfsm.automata import Automaton
from jfsm.grammars import Grammar, read_lark, warned
from jfsm.grammars.values.forms import Value
from jfsm.schema.build import documents_of
from jfsm.schema.write.options import SchemaOptions

# llguidance follows the standard's letter, allows undeclared keys, and keeps the declared ones in order.
_AS_LLGUIDANCE = SchemaOptions("json-schema", True, "declared", "compact", None, None, None, None)


def from_lark(
    text: str | bytes,
    start: str = "start",
    *,
    dialect: Literal["lark", "llguidance"] | None = None,
    import_paths: Iterable[str | os.PathLike[str]] = (),
    max_depth: int | None = None,
) -> Automaton | Grammar:
    """The texts of a grammar in Lark's syntax or in llguidance's dialect. A regular one gives an `Automaton`.

    Args:
        text: The grammar. Bytes are read as UTF-8.
        start: The rule that the whole text must match.
        dialect: "lark" gives the texts that Lark's Earley parser accepts. "llguidance" gives those that
            llguidance does, as for OpenAI's custom tools. None is "lark", unless the grammar has llguidance's
            syntax, or a terminal that only llguidance takes, such as `/.*/`.
        import_paths: The folders in which `%import` looks, before Lark's own grammars. It looks nowhere else.
        max_depth: As in `from_gbnf`.

    Raises:
        Error: For bad syntax, with the line and the column, or for an undefined name. Without a `dialect`,
            also for a terminal with an alternative that Lark never reaches, such as `/[1-9]|1[0-2]/`.
        UnsupportedError: For what cannot be enforced exactly, such as a back reference or `stop=`.
        UnsatisfiableError: If the start can never end.
        LimitError: If the automaton is too large.

    Example:
        >>> lists = jfsm.from_lark('''
        ... start: "[" (INT | start)* "]"
        ... %import common.INT
        ... %ignore " "
        ... ''')
        >>> lists.accepts("[1 [2 3]]"), lists.accepts("[1, 2]")
        (True, False)
        >>> jfsm.from_lark('start: "x = " %json {"type": "array"}').accepts("x = [1, {}]")
        True
    """
    return warned(read_lark(text, start, dialect, import_paths, max_depth, _values))


def _values(schema: Any) -> tuple[Value, list[str]]:
    value, _, notices = documents_of(schema, _AS_LLGUIDANCE)
    return value, notices
