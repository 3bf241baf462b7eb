"""Conditions on the rest of a text, which is how a DFA handles lookaheads.

A condition is the number `n` of a predicate, such as "the next character is a digit", or `~n` for its
negation. The caller numbers the predicates. A set of conditions is their conjunction.
"""

Conditions = frozenset[int]

NO_CONDITIONS: Conditions = frozenset()
NEVER, ALWAYS = 0, 1  # the numbers of the predicates that are always false and always true


def with_condition(conditions: Conditions, condition: int) -> Conditions | None:
    """Adds a condition to a set. Returns None if the result is a contradiction."""
    if condition in (ALWAYS, ~NEVER):
        return conditions
    if condition in (NEVER, ~ALWAYS) or ~condition in conditions:
        return None
    return conditions | {condition}
