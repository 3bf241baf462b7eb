"""Reads a JSON Lines file of prompts."""

import difflib
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jfsm._errors import Error

_PROMPTS = {"prompt": (str, "a string"), "messages": (list, "a list of messages")}
_CONSTRAINTS = {
    "schema": (dict | bool | str, "a JSON Schema"),
    "pattern": (str, "a string"),
    "choices": (list, "a list of strings"),
}
_TYPES = _PROMPTS | _CONSTRAINTS
# A data set has columns of its own, such as the right answer, and those are ignored. These keys ask for
# something, so ignoring them would give an answer that the line's author did not want.
_ADVICE = {
    **dict.fromkeys(["json_schema", "response_format"], "Call it `schema`."),
    "regex": "Call it `pattern`.",
    "system": "Put it in `messages`.",
    **dict.fromkeys(
        ["grammar", "max_tokens", "max_new_tokens", "stop", "stop_at", "temperature"],
        "Give it as a flag, for the whole file.",
    ),
    **dict.fromkeys(["tools", "top_k", "top_p", "min_p"], "Only the Python API has it."),
}
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # the zeros of UTF-16, and bytes that did not decode
_MISSPELT = 0.83  # difflib rates "shema" and "schmea" above this, and "schema_id" below


class Line(NamedTuple):
    """A line of the input that is not blank."""

    place: int  # from 1. Blank lines do not count, so they change neither ids nor random numbers.
    number: int  # as an editor shows it
    id: Any
    digest: str  # of all that its answer depends on
    prompt: Any = None  # a string, or messages
    constraint: tuple[str, str] | None = None  # its key, and its value as JSON text
    error: str | None = None


def is_blank(text: str) -> bool:
    return not text.removeprefix("\ufeff").strip()


def read_lines(file: Iterable[str], run: str) -> Iterator[Line]:
    """Gives a bad line its `error`. The digests also cover `run`, which stands for the model and options."""
    filled = ((number, text) for number, text in enumerate(file, 1) if not is_blank(text))
    for place, (number, text) in enumerate(filled, 1):
        text, line = text.removeprefix("\ufeff").strip(), Line(place, number, place, "")
        try:
            fields = _fields(text)
            line = line._replace(id=_read_id(fields.get("id", place)))
            prompt, constraint = _read_request(fields)
            line = line._replace(prompt=prompt, constraint=constraint)
            source = json.dumps([run, place, line.id, prompt, constraint])
        except Error as error:
            line, source = line._replace(error=str(error)), json.dumps([run, place, text])
        yield line._replace(digest=hashlib.sha256(source.encode()).hexdigest()[:16])


def _fields(text: str) -> dict[str, Any]:
    """Tables write null for an empty cell, so a null field counts as left out."""
    if _NOT_UTF8.search(text):
        raise Error("It is not UTF-8. Save the file as UTF-8.")
    try:
        fields = json.loads(text)
    except json.JSONDecodeError as error:
        raise Error(
            f"It is not valid JSON: {error.msg} (column {error.colno}). Each line must hold one whole object."
        ) from None
    except (RecursionError, ValueError) as error:
        raise Error(f"Its JSON cannot be read: {error}") from None
    if not isinstance(fields, dict):
        raise Error('It is not a JSON object. Each line must hold one, such as {"prompt": "Hello"}.')
    return {key: value for key, value in fields.items() if value is not None}


def _read_id(id_: Any) -> Any:
    try:
        json.dumps(id_, allow_nan=False)
    except ValueError:
        raise Error("`id` holds NaN or an infinite number, which JSON cannot write.") from None
    return id_


def _read_request(fields: dict[str, Any]) -> tuple[Any, tuple[str, str] | None]:
    for key, value in fields.items():
        if key in _TYPES:
            if not isinstance(value, _TYPES[key][0]):
                raise Error(f"`{key}` must be {_TYPES[key][1]}, not {json.dumps(value)[:40]}.")
        elif key in _ADVICE:
            raise Error(f"A line cannot have `{key}`. {_ADVICE[key]}")
        elif meant := difflib.get_close_matches(key.lower(), _CONSTRAINTS, 1, _MISSPELT):
            raise Error(f"`{key}` looks like a misspelling of `{meant[0]}`. Correct it, or rename it.")
    prompts, constraints = ([key for key in keys if key in fields] for keys in (_PROMPTS, _CONSTRAINTS))
    if not prompts:
        raise Error(f"It needs `prompt` or `messages`, and has the keys {list(fields)[:10]}.")
    for keys in prompts, constraints:
        if len(keys) > 1:
            raise Error(f"It has both `{keys[0]}` and `{keys[1]}`. Give one of them.")
    if fields.get("pattern") == "":
        raise Error("`pattern` is empty, so it allows no answer. Write null for a line that has no pattern.")
    prompt = fields[prompts[0]]
    if isinstance(prompt, list) and not (prompt and all(isinstance(each, dict) for each in prompt)):
        raise Error('`messages` must hold one or more objects, such as {"role": "user", "content": "Hi"}.')
    return prompt, (constraints[0], json.dumps(fields[constraints[0]])) if constraints else None
