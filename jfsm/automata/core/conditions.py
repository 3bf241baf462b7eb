"""Conditions on the rest of a text. Each is the number of a claim, or ~number for its opposite."""

Conditions = frozenset[int]

NO_CONDITIONS: Conditions = frozenset()
NEVER, ALWAYS = 0, 1  # the first two claims


def with_condition(conditions: Conditions, condition: int) -> Conditions | None:
    """Adds a condition. `None` means that they cannot all be true."""
    if condition in (ALWAYS, ~NEVER):
        return conditions
    if condition in (NEVER, ~ALWAYS) or ~condition in conditions:
        return None
    return conditions | {condition}
