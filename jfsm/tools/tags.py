"""Finds *tags*, such as `<tool_call>` or `[ARGS]`, in a format, and handles those that are tokens."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import jax

from jfsm.automata.core import specials
from jfsm.automata.core.tree import Chars, Concat, Node

_TAG = r"<[^<>\s\0-\6]+>|</[^<>\n\0-\6]+>|\[/?[A-Z][A-Z_ ]+\]"
_FIRST_MARK = 0xD800
_MARK = re.compile("([\ud800-\udfff])")

Tree = TypeVar("Tree")


def atoms(text: str, more_tags: tuple[str, ...] = ()) -> list[str]:
    """Splits a text into whole tags and single characters: "<a>bc" gives ["<a>", "b", "c"]."""
    return re.findall("|".join([*map(re.escape, more_tags), _TAG, "."]), text, re.DOTALL)


def tags_in(texts: Iterable[str], more_tags: tuple[str, ...]) -> list[str]:
    return sorted({atom for text in texts for atom in atoms(text, more_tags) if len(atom) > 1})


def common_start(first: str, second: str, more_tags: tuple[str, ...] = ()) -> str:
    """The longest common prefix of two texts that does not end inside a tag."""
    pairs = zip(atoms(first, more_tags), atoms(second, more_tags), strict=False)
    return "".join(atom for atom, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def common_end(first: str, second: str, more_tags: tuple[str, ...] = ()) -> str:
    """The longest common suffix of two texts that does not start inside a tag."""
    pairs = zip(atoms(first, more_tags)[::-1], atoms(second, more_tags)[::-1], strict=False)
    return "".join([atom for atom, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1])


@functools.lru_cache(maxsize=64)
def tags_of(format: Any) -> list[str]:
    return tags_in((leaf for leaf in jax.tree.leaves(format) if isinstance(leaf, str)), format.more_tags)


class Marks:
    """Replaces each tag that is a special token with a *mark*: a lone surrogate, which no real text contains.

    A row of text and special tokens can then be handled as one string, in which the token `<tool_call>`
    differs from the same characters written as text.
    """

    def __init__(self, tokens: tuple[str, ...]) -> None:
        self.of = {name: chr(_FIRST_MARK + index) for index, name in enumerate(tokens)}
        self.symbol_of = {mark: specials.symbol_of(name) for name, mark in self.of.items()}
        self._names = re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")

    def text(self, text: str) -> str:
        return self._names.sub(lambda found: self.of[found[0]], text)

    def format(self, format: Tree) -> Tree:
        return jax.tree.map(lambda leaf: self.text(leaf) if isinstance(leaf, str) else leaf, format)

    def symbols(self, marked: str) -> list[int]:
        return [self.symbol_of.get(character) or ord(character) for character in marked]

    def node(self, marked: str) -> Node:
        parts = _MARK.split(marked)
        if len(parts) == 1:
            return marked
        symbols = self.symbol_of
        return Concat(
            tuple(Chars(specials.of([symbols[part]])) if part in symbols else part for part in parts)
        )
