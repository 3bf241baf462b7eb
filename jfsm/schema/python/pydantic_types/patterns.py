"""Restates a pattern of Rust's engine or of Python's in ECMA-262, the dialect of JSON Schema.

The three give `\\W`, `\\b`, brackets and case different meanings, so each set of characters is spelled out.
"""

import functools
import re
from collections.abc import Callable, Iterator

import pydantic_core

from jfsm._errors import UnsupportedError
from jfsm.automata.core import charset
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.charset import CharSet
from jfsm.automata.core.tree import TEXT_END, TEXT_START, Chars, Concat, Either, Look, Node, Repeat
from jfsm.automata.frontends import python_pattern
from jfsm.automata.frontends.unicode_sets import every_code_point

_RUST_TOKEN = re.compile(
    r"""(?P<flags>\(\?(?P<on>[A-Za-z]*)(?:-(?P<off>[A-Za-z]+))?[:)])
      | (?P<open>\((?:\?P?<[^>]*>)?)
      | (?P<count>\{[^}]*\}|[*+?|)])
      | (?P<anchor>[$^]|\\b\{[a-z-]+\}|\\[AzbB<>])
      | \\[pPxuU]\{[^}]*\} | \\[pP]. | \\x.. | \\u.{4} | \\U.{8} | \\. | .""",
    re.VERBOSE | re.DOTALL,
)
_BRACKET = re.compile(r"\\.|\[\^?\]?|\]", re.DOTALL)
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


def from_python(pattern: str, flags: int) -> str:
    try:
        return _source(python_pattern.parse_for_search(pattern, flags, Budget()))
    except UnsupportedError:
        return pattern  # The ECMA-262 parser refuses it too, and its error gives the place in the schema.


def _source(node: Node) -> str:
    match node:
        case _ if node is TEXT_START:
            return "^"
        case _ if node is TEXT_END:
            return "$"
        case str():
            return "".join(_brackets(charset.single(character)) for character in node)
        case Chars():
            return _brackets(node.chars)
        case Concat():
            return "".join(map(_source, node.items))
        case Either():
            return f"(?:{'|'.join(map(_source, node.options))})" if node.options else "[]"
        case Repeat():
            return f"(?:{_source(node.item)}){{{node.least},{'' if node.most is None else node.most}}}"
        case Look():
            return f"(?{'<' * node.behind}{'!' if node.negated else '='}{_source(node.item)})"
    raise AssertionError(node)


def _brackets(chars: CharSet) -> str:
    def spelled(point: int) -> str:
        return "\\" * (chr(point) in "\\]^-[") + chr(point)

    return f"[{''.join(spelled(low) + f'-{spelled(high)}' * (low < high) for low, high in sorted(chars))}]"


@functools.lru_cache(maxsize=256)
def from_rust(pattern: str) -> str:
    """Translates a pattern of Rust's engine. It is known to be valid, since Pydantic has compiled it."""
    parts: list[str] = []
    flags, at = [set[str]()], 0  # of each open group
    while at < len(pattern):
        token = _RUST_TOKEN.match(pattern, at)
        assert token
        text = pattern[at : _end_of_brackets(pattern, at)] if token[0] == "[" else token[0]
        at += len(text)
        if "x" in flags[-1] and (text.isspace() or text == "#"):
            at = (pattern + "\n").index("\n", at) if text == "#" else at
        elif token["flags"] or token["open"]:
            off = set(token["off"] or "")
            changed = (flags[-1] | set(token["on"] or "")) - off
            if "R" in changed or "u" in off:
                raise UnsupportedError(f"The flags `{text}` in the pattern {pattern!r} are not supported.")
            if text.endswith(")"):
                flags[-1] = changed
            else:
                flags.append(changed)
                parts.append("(?:")
        elif token["count"]:
            parts.append("".join(text.split()))
            if text == ")":
                flags.pop()
        elif token["anchor"]:
            parts.append(
                f"(?:{_anchor(text, 'm' in flags[-1])})" if text not in "^$" or "m" in flags[-1] else text
            )
        elif text.isalnum() and "i" not in flags[-1]:
            parts.append(text)
        else:
            parts.append(_brackets(_characters(text, "".join(sorted(flags[-1] & set("isx"))))))
    return "".join(parts)


def _end_of_brackets(pattern: str, start: int) -> int:
    depth = 0
    for found in _BRACKET.finditer(pattern, start):
        depth += {"[": 1, "]": -1}.get(found[0][0], 0)
        if not depth:
            return found.end()
    raise UnsupportedError(f"The brackets at position {start} of the pattern {pattern!r} are not supported.")


def _anchor(text: str, is_multiline: bool) -> str:
    if text in ("^", "$", r"\A", r"\z"):
        return {"^": r"(?<![^\n])", "$": r"(?![^\n])", r"\A": "^", r"\z": "$"}[text]
    word = _brackets(_matched_by_engine(r"\w"))
    start, end = f"(?<!{word})(?={word})", f"(?<={word})(?!{word})"
    return {
        r"\b": f"{start}|{end}",
        r"\B": f"(?!{start}|{end})",
        **dict.fromkeys((r"\<", r"\b{start}"), start),
        **dict.fromkeys((r"\>", r"\b{end}"), end),
        r"\b{start-half}": f"(?<!{word})",
        r"\b{end-half}": f"(?!{word})",
    }[text]


def _characters(item: str, flags: str) -> CharSet:
    r"""The characters of an item. As in JSON Schema, `\d` and `\w` allow only ASCII.

    `\D` and `\W` keep Rust's meaning, so they gain no characters.
    """
    narrow = re.sub(r"\\.", lambda found: _ASCII_CLASSES.get(found[0], found[0]), item)
    exact, in_ascii = (_matched_by_engine(f"(?{flags}:{each})") for each in (item, narrow))
    return charset.difference(exact, charset.complement(in_ascii))


@functools.lru_cache(maxsize=1024)
def _matched_by_engine(item: str) -> CharSet:
    """The characters that a one-character item matches, found by bisection with Pydantic's engine.

    Only the engine knows its own syntax and its version of Unicode.
    """
    matches_all, matches_any = _finder(rf"\A(?:{item})+\z"), _finder(item)

    def runs(text: str) -> Iterator[tuple[int, int]]:
        if matches_all(text):
            yield ord(text[0]), ord(text[-1])
        elif matches_any(text):
            yield from runs(text[: len(text) // 2])
            yield from runs(text[len(text) // 2 :])

    return charset.from_ranges(run for block in _blocks() for run in runs(block))


def _finder(pattern: str) -> Callable[[str], bool]:
    schema = pydantic_core.core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")
    return pydantic_core.SchemaValidator(schema).isinstance_python


@functools.cache
def _blocks() -> list[str]:
    """All characters, in blocks to bisect. Most items match all of a non-ASCII block or none of it."""
    text = every_code_point()
    return [text[:0x80], text[0x80:0xD800], text[0xE000:0x20000], text[0x20000:]]
