"""Patterns for the dates, times and integers in a range, where JSON Schema sees only strings."""


def at_least(bound: str) -> str:
    """A pattern for the texts that are laid out like `bound`, such as "2024-01-31", and are not below it."""
    return _compared(bound, "[{}-9]", 1)


def at_most(bound: str) -> str:
    """Like `at_least`, for an upper bound. A text that equals the bound may not continue with a fraction."""
    return _compared(bound, "[0-{}]", -1, r"(?!\.)")


def _compared(bound: str, beyond: str, step: int, ending: str = "") -> str:
    same = "".join(character if character.isdigit() else "." for character in bound)
    ways = [
        same[:place] + beyond.format(int(digit) + step)
        for place, digit in enumerate(same)
        if digit != "." and 0 <= int(digit) + step <= 9
    ]
    return f"(?:{'|'.join([*ways, same + ending])})"


def naturals(low: int, high: int | None) -> str:
    low = max(low, 0)
    if high is not None and high < low:
        return "[]"
    ahead = ""
    if low:
        size = len(str(low))
        ahead += f"(?=[0-9]{{{size + 1}}}|(?=[0-9]{{{size}}}){at_least(str(low))})"
    if high is not None:
        size = len(str(high))
        ahead += f"(?![0-9]{{{size + 1}}})(?=(?![0-9]{{{size}}})|{at_most(str(high))})"
    return f"{ahead}(?:0|[1-9][0-9]*)"


def integers(low: int | None, high: int | None) -> str:
    negative = naturals(1 if high is None else max(-high, 1), None if low is None else -low)
    return f"(?:-{negative}|{naturals(low or 0, high)})"
