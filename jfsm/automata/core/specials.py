"""Special tokens as symbols: numbers past the last code point, so that no set of characters holds one.

The number spells the token's name, so it is the same in every process. Numbers are even, so that the ranges
of two never merge.
"""

from collections.abc import Iterable

from jfsm.automata.core.charset import LAST, CharSet

FIRST = 1 << 31


def symbol_of(name: str) -> int:
    return FIRST + 2 * int.from_bytes(b"\1" + name.encode())


def name_of(symbol: int) -> str:
    number = (symbol - FIRST) // 2
    return number.to_bytes((number.bit_length() + 7) // 8)[1:].decode()


def of(symbols: Iterable[int]) -> CharSet:
    return frozenset((symbol, symbol) for symbol in symbols)


def among(chars: CharSet) -> list[int]:
    return sorted(low for low, _ in chars if low > LAST)
