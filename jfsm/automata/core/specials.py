"""Encodes special tokens as symbols past the last code point, so that no set of characters holds one.

A symbol is the token's name read as an integer, so it is the same in every process. Symbols are even, so that
two of them never merge into one range.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from jfsm.automata.core.charset import LAST, CharSet

FIRST = 1 << 31
_SET = re.compile(r"(any (special )?token(?: but )?)?(reserved )?((?:<[^>]*>)*)")


def symbol_of(name: str) -> int:
    return FIRST + 2 * int.from_bytes(b"\1" + name.encode())


def name_of(symbol: int) -> str:
    number = (symbol - FIRST) // 2
    return number.to_bytes((number.bit_length() + 7) // 8)[1:].decode()


def of(symbols: Iterable[int]) -> CharSet:
    return frozenset((symbol, symbol) for symbol in symbols)


def among(chars: CharSet) -> list[int]:
    return sorted(low for low, _ in chars if low > LAST)


class TokenSet(NamedTuple):
    """A set of tokens, encoded as one symbol whose name is a phrase such as "any token but <[0-9]>"."""

    members: tuple[str, ...]  # names such as `<think>`, and ids such as `<[5]>` or `<[0-9]>`
    negated: bool = False
    # Whether the members are never text, anywhere in the constraint. Those that are given by name never are.
    reserved: bool = False
    special_only: bool = False  # whether a negated set leaves out the tokens that are text

    def spelled(self) -> str:
        others = f"any {'special ' * self.special_only}token{' but ' * bool(self.members)}"
        return others * self.negated + "reserved " * self.reserved + "".join(self.members)


def token_set(name: str) -> TokenSet | None:
    """Parses a name that `TokenSet.spelled` wrote. Returns None if it is the name of a single token."""
    if not (found := _SET.fullmatch(name)) or not (found[1] or found[3] or id_range(name)):
        return None
    return TokenSet(tuple(re.findall("<[^>]*>", found[4])), bool(found[1]), bool(found[3]), bool(found[2]))


def id_range(member: str) -> range | None:
    """The ids of a member such as `<[5]>` or `<[0-9]>`. Returns None for a name such as `<think>`."""
    found = re.fullmatch(r"<\[([0-9]+)(?:-([0-9]+))?\]>", member)
    return range(int(found[1]), int(found[2] or found[1]) + 1) if found else None
