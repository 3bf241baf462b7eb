"""`from_lark`, which is in this package because a grammar may contain a schema, as `%json {...}`."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from jfsm.automata import Automaton
from jfsm.grammars import Grammar, read_lark, warned
from jfsm.grammars.values.forms import Value
from jfsm.schema.build import documents_of
from jfsm.schema.write.options import SchemaOptions

# llguidance follows the standard strictly, allows undeclared keys, and keeps the declared keys in order.
_AS_LLGUIDANCE = SchemaOptions("json-schema", True, "declared", "compact", None, None, None, None)


def from_lark(
    text: str | bytes,
    start: str = "start",
    *,
    dialect: Literal["lark", "llguidance"] | None = None,
    import_paths: Iterable[str | os.PathLike[str]] = (),
    max_depth: int | None = None,
) -> Automaton | Grammar:
    r"""Returns the constraint for a grammar in Lark's syntax, or in llguidance's dialect of it.

    The result is an `Automaton` if the grammar needs no stack, and otherwise a `Grammar`. Recursion is
    handled as `from_gbnf` describes.

    Args:
        text: The grammar. Bytes are read as UTF-8.
        start: The name of the rule that the whole text must match.
        dialect: "lark" allows the texts that Lark's Earley parser accepts. "llguidance" allows those that
            llguidance accepts, which is also how OpenAI reads the grammars of custom tools. None chooses
            "llguidance" if the grammar has syntax that only llguidance has, such as `%json`, `<call>`,
            `"a"{2,3}`, `/[[:alpha:]]/` or a line `%llguidance {}`, or if it has a terminal that Lark refuses,
            such as `/.*/`. Otherwise None chooses "lark".
        import_paths: The folders in which `%import` looks before it tries Lark's own grammars. It looks
            nowhere else.
        max_depth: The bound on recursion that a stack cannot follow, as in `from_gbnf`.

    Raises:
        Error: The syntax is wrong, or a name is not defined. Without a `dialect`, it is also raised for a
            terminal with an alternative that Lark never reaches: `/[1-9]|1[0-2]/` matches `12` only in
            llguidance.
        UnsupportedError: A construct, such as a back reference or `stop=`, cannot be enforced exactly.
        UnsatisfiableError: The start rule can never end.
        LimitError: The automaton is too large.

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

    Lark:
        The allowed texts are those that `lark.Lark(text, start=start).parse` accepts with its default Earley
        parser and dynamic lexer. Each terminal therefore consumes just what `re.match` would at that
        position, and `NAME NAME` does not match `ab`.

        - Templates, `%ignore`, `%import`, `%extend`, `%override`, `~2..5`, ranges and flags are supported.
        - Aliases, priorities, `?rule` and `!rule` are accepted, and do not change which texts match.
        - Patterns are read as in `regex`, except that a lookbehind cannot contain a lookahead or `\b`.
        - A terminal from `%declare` is refused if a rule uses it, because post-lexers such as `Indenter` are
          not supported.

        Lark can read `ORDERBY` as two keywords, and `FROM` as a name, so a text in a large grammar can have
        very many parses. If following them all takes more than half of the limit `max_work`, jfsm warns and
        keeps only the parses of an ordinary lexer. It then never splits a word or a piece of ignored text,
        and never reads a keyword as a name where the keyword fits. In that case the parses of a text may
        differ by at most `max_depth` + 1 levels.

    llguidance:
        In this dialect, each string, pattern or terminal in a rule is a lexeme, and the lexer is greedy. It
        keeps reading while any of the possible lexemes can take the next character, and it never backtracks.
        So `/[a-z]+/ "s"` matches nothing. A lexeme that is marked `[lazy]` ends at its first match.

        - `{2,3}`, `&`, `~`, `%regex`, `%lark`, `%import common`, `[lazy]` and `[suffix=]` are supported.
        - Parametric rules are supported. Each value of a parameter becomes a rule of its own, so permutations
          of many items raise `LimitError`.
        - `%ignore`, `ignore_once` and `allow_initial_skip` are supported. Ignored text may come only where a
          lexeme could, and by default not at the start.
        - `<think>` names a token, `<[5,10-20]>` lists ids, `<[^5]>` matches any one token except those, and
          `<[*]>` matches any one token. A token that is given by id can still spell text elsewhere. The other
          rules for tokens in `from_gbnf` apply here too.
        - `[capture]`, `[stop_capture=]` and `no_forcing` are accepted, and do not change which texts match.
        - Patterns have the syntax of Rust's `regex` crate. Lookarounds, `\b`, anchors in the middle of a
          pattern, and bytes outside ASCII are refused.
        - `[stop=]`, `[max_tokens=]`, `[temperature=]`, `@grammar`, `allow_invalid_utf8`, templates and
          priorities are refused.

    JSON:
        In llguidance's dialect, `%json {...}` allows the values that `json_schema` does. Declared keys keep
        their order, and undeclared keys and any white space are allowed.

        - `uniqueItems` and `contains` are refused. So are `minProperties` and `maxProperties` on an object
          that has an optional key.
        - Of the `x-guidance` options, jfsm supports `whitespace_flexible`, `whitespace_pattern`,
          `item_separator`, `key_separator` and `json_allowed_escapes`, and refuses the others.
        - `maxLength` and `maxItems` take states for each count here, within the limit `max_work`. For bounds
          in the thousands, join the grammar to a `json_schema` with `+`, since that counts on the stack.

    Differences:
        jfsm differs from llguidance 1.9 in these cases.

        - In `"a" (%json {...} | %json {...})`, llguidance allows white space before the value, although it
          does not before a single `%json`. jfsm never allows it.
        - In an undeclared key beside declared ones, llguidance allows any `\uXXXX` escape. jfsm allows only
          the escapes of control characters, as in other strings.
        - Bounded numbers, `format` and `pattern` in `%json` have the spellings of `json_schema`, and not
          those of llguidance.
        - Before a lexeme that may be empty, llguidance allows ignored text at the start, or twice under
          `ignore_once`. jfsm does not.
        - `/é+/ "è"` rejects `éè` in llguidance, whose lexer reads bytes, because both letters begin with the
          same byte. jfsm's lexer reads characters, so it accepts that text. For the same reason, `~` matches
          only valid text in jfsm.
    """
    return warned(read_lark(text, start, dialect, import_paths, max_depth, _values))


def _values(schema: Any) -> tuple[Value, list[str]]:
    value, _, notices = documents_of(schema, _AS_LLGUIDANCE)
    return value, notices
