"""Parses arguments that are not one JSON object, such as `(a=1, b='x')`, by translating them into JSON."""

import ast
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from jfsm.automata.core.budget import Budget
from jfsm.grammars import of_value, pushdown_of
from jfsm.grammars.machine.running import Runner
from jfsm.grammars.values.notation import JSON_STRING, json_notation
from jfsm.schema import Documents, SchemaOptions, documents_of
from jfsm.tools.formats import Arguments
from jfsm.tools.notations import closer_of, quotes_of, words_of
from jfsm.tools.writing import spelled

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_JSON_STRING = re.compile(r'"(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-f]{4})*"')
_PYTHON_STRING = re.compile(r"'(?:[^'\\\x00-\x1f]|\\['\\nrt])*'")
_CLOSERS = {"[": "]", "{": "}"}

Parse = tuple[str, int]  # a value as compact JSON, and the index in the text at which the value ends


def runner_of(schema: Documents) -> Runner:
    """A `Runner` that checks a tool's arguments, given as compact JSON."""
    pushdown = pushdown_of(of_value(schema.value, json_notation(("",)), schema.is_recursive, Budget())[0])
    assert pushdown
    return Runner(pushdown)


@functools.cache
def any_arguments() -> Runner:
    return runner_of(
        documents_of({"type": "object"}, SchemaOptions(None, True, "any", "compact", *[None] * 4))
    )


def read_arguments(text: str, at: int, form: Arguments, schema: Runner) -> tuple[Any, int]:
    """Parses the arguments at the index `at`. Returns them, and the index at which they end.

    Without quotes, `5` may be a number or a string. So this searches depth first for a parse that `schema`
    accepts.
    """
    if text.startswith(form.none, at) and schema.after_text(schema.start(), "{}"):
        return {}, at + len(form.none)
    paths, seen = [(at + len(form.first_key), schema.after_text(schema.start(), "{"), "{")], set()
    while paths:
        at, state, written = paths.pop()
        if state is None or (at, state) in seen or (key_end := text.find(form.key_end, at)) < 0:
            continue
        seen.add((at, state))
        key, further = _quoted(text[at:key_end]) + ":", []
        for value, end in parses(text, key_end + len(form.key_end), form):
            if text.startswith(form.end, end) and schema.after_text(state, key + value + "}") is not None:
                return json.loads(written + key + value + "}"), end + len(form.end)
            if text.startswith(form.next_key, end):
                member = key + value + ","
                further.append((end + len(form.next_key), schema.after_text(state, member), written + member))
        paths += reversed(further)
    raise ValueError("no reading of the arguments fits their schema")


def _quoted(text: str) -> str:
    return f'"{JSON_STRING.spelled(text)}'


def parses(text: str, at: int, form: Arguments) -> Iterator[Parse]:
    """The possible parses of one argument's value, with the likeliest first.

    Without quotes, `5` is a number first and a string second. But `1.50` is a string first, since a template
    would write that number as `1.5`.
    """
    kinds = {kind for kind, label in form.labels if text.startswith(label, at)}
    first, at = at, at + max((len(label) for kind, label in form.labels if kind in kinds), default=0)
    typed = _container(text, at, form) or _scalar(text, at, form, is_nested=False)
    string = _string(text, at, form, is_nested=False)
    if kinds:
        return filter(None, [string if "string" in kinds else typed])
    is_usual = not (typed and string) or _is_spelling(text[first : typed[1]], typed[0], form)
    return filter(None, (typed, string) if is_usual else (string, typed))


def _is_spelling(text: str, value: str, form: Arguments) -> bool:
    try:
        return spelled(json.loads(value), form) == text
    except ValueError:  # Text in brackets need not be a list.
        return False


def _scalar(text: str, at: int, form: Arguments, is_nested: bool) -> Parse | None:
    if number := _NUMBER.match(text, at):
        return number[0], number.end()
    words = words_of(form, is_nested).items()
    return next(
        ((word, at + len(spelling)) for spelling, word in words if text.startswith(spelling, at)), None
    )


def _string(text: str, at: int, form: Arguments, is_nested: bool) -> Parse | None:
    for quote, escapes in quotes_of(form, is_nested):
        if not escapes and text.startswith(quote, at):
            space, closer = closer_of(form)
            if (end := text.find(space + closer, at + len(quote))) >= 0:
                return _quoted(text[at + len(quote) : end]), end + len(quote)
        elif escapes and (found := (_JSON_STRING if quote == '"' else _PYTHON_STRING).match(text, at)):
            return found[0] if quote == '"' else _quoted(ast.literal_eval(found[0])), found.end()
    return None


def _container(text: str, at: int, form: Arguments) -> Parse | None:
    """Translates a list or an object token by token.

    The schema later checks that the result is well formed.
    """
    if text[at : at + 1] not in _CLOSERS:
        return None
    parts: list[str] = []
    closers: list[str] = []
    while closers or not parts:
        character = text[at : at + 1]
        is_key = closers[-1:] == ["}"] and parts[-1] in ("{", ",")
        parse: Parse | None = character, at + 1
        if closers and character == closers[-1]:
            closers.pop()
        elif is_key and form.nested == "bare":
            parse = (_quoted(text[at:end]), end) if (end := text.find(":", at)) >= 0 else None
        elif character in _CLOSERS:
            closers.append(_CLOSERS[character])
        elif character in (",", ":"):
            parse = (character, at + 1 + form.spaced) if text.startswith(" " * form.spaced, at + 1) else None
        else:
            parse = _string(text, at, form, is_nested=True) or _scalar(text, at, form, is_nested=True)
        if parse is None:
            return None
        parts.append(parse[0])
        at = parse[1]
    return "".join(parts), at
