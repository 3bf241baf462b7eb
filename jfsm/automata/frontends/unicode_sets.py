"""The sets of characters that Unicode defines, for every dialect of patterns."""

import collections
import functools

import numpy as np
import regex

from jfsm.automata.core import charset
from jfsm.automata.core.charset import CharSet

PROPERTY = r"[pP]\{\w+(?:=\w+)?\}"  # what follows the backslash
PROPERTY_WORK = 20_000


def every_code_point() -> str:
    return np.arange(charset.LAST + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@functools.lru_cache(maxsize=256)
def with_property(escape: str) -> CharSet | None:
    """The characters of `\\p{...}` or `\\P{...}`, or None if there is no such property.

    `unicodedata` knows no scripts, so `regex` is asked.
    """
    try:
        runs = regex.compile(escape + "+")
    except regex.error:
        return None
    return charset.from_ranges((run.start(), run.end() - 1) for run in runs.finditer(every_code_point()))


@functools.cache
def cased_characters() -> tuple[str, CharSet]:
    """Every character that a change of case reads or writes, as text and as a set."""
    text = every_code_point()
    found: set[str] = set()
    for start in range(0, len(text), 256):
        block = text[start : start + 256]
        if not block == block.lower() == block.upper():
            for character in block:
                if not character == character.lower() == character.upper():
                    found.update(character, character.lower(), character.upper())
    return "".join(sorted(found)), charset.of(found)


@functools.lru_cache(maxsize=256)
def in_any_case(chars: CharSet) -> CharSet:
    """Adds the characters that simple case folding makes equal to one of these."""
    others = _other_cases()
    added = [
        (other, other)
        for low, high in chars
        for point in (range(low, high + 1) if high - low < len(others) else others)
        if low <= point <= high
        for other in others.get(point, ())
    ]
    return charset.from_ranges([*chars, *added])


@functools.cache
def _other_cases() -> dict[int, list[int]]:
    by_folding = collections.defaultdict(list)
    for character in cased_characters()[0]:
        by_folding[character.casefold()].append(ord(character))
    return {point: points for points in by_folding.values() for point in points}
