"""Rounds the sizes of arrays up, so that similar inputs run one compiled program."""

from typing import SupportsInt


def round_up(size: SupportsInt, floor: int = 1, per_doubling: int = 1) -> int:
    """Rounds a size up to at least `floor`, and to one of `per_doubling` steps between powers of two.

    For example, 70 becomes 128 by default, 96 with `per_doubling=2`, and 80 with `per_doubling=4`.
    """
    step = max((1 << (int(size) - 1).bit_length()) // (2 * per_doubling), 1)
    return max(floor, -(-int(size) // step) * step)
