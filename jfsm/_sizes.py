"""Rounds the sizes of arrays up, so that similar inputs run one compiled program."""

from typing import SupportsInt


def round_up(size: SupportsInt, floor: int = 1, per_doubling: int = 1) -> int:
    """One of `per_doubling` evenly spaced sizes from one power of two to the next, and at least `floor`."""
    step = max((1 << (int(size) - 1).bit_length()) // (2 * per_doubling), 1)
    return max(floor, -(-int(size) // step) * step)
