"""Bounds on the time and memory that building a constraint may take."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from jfsm._errors import Error, LimitError


@dataclasses.dataclass(frozen=True)
class Limits:
    max_states: int = 2_000_000
    max_work: int = 20_000_000
    max_table_bytes: int = 1 << 30
    stack_depth: int = 64


MAX_STACK_DEPTH = 1 << 16
_DEFAULTS = Limits()
_current = contextvars.ContextVar("jfsm_limits", default=_DEFAULTS)


def current() -> Limits:
    return _current.get()


def check(name: str, amount: int, what: str) -> None:
    """Raises `LimitError` if `amount` is past the limit called `name`."""
    limit = getattr(current(), name)
    if amount > limit:
        error = LimitError(
            f"{what} is past the limit {name}={limit:,}. Simplify the constraint, or raise the limit: "
            f"`with jfsm.limits({name}={max(amount, 4 * limit):_}): ...`"
        )
        error.limit = name
        raise error


@contextlib.contextmanager
def limits(
    *,
    max_states: int | None = None,
    max_work: int | None = None,
    max_table_bytes: int | None = None,
    stack_depth: int | None = None,
) -> Iterator[None]:
    """Changes the limits inside a `with` block. Those left out keep their value.

    Args:
        max_states: The states of any one automaton.
        max_work: The elementary steps that building one automaton may take.
        max_table_bytes: The size of one token table.
        stack_depth: How deep the text of a grammar that is compiled in the block may nest, at least.

    Example:
        >>> with jfsm.limits(max_states=10):
        ...     jfsm.regex("[ab]{50}c")
        Traceback (most recent call last):
        jfsm._errors.LimitError: ... is past the limit max_states=10. ...
    """
    given = {
        "max_states": max_states,
        "max_work": max_work,
        "max_table_bytes": max_table_bytes,
        "stack_depth": stack_depth,
    }
    changes = {name: value for name, value in given.items() if value is not None}
    for name, value in changes.items():
        if not isinstance(value, int) or value < 1:
            raise Error(f"{name} must be a positive integer, not {value!r}.")
    if (stack_depth or 0) > MAX_STACK_DEPTH:
        raise Error(f"stack_depth may be at most {MAX_STACK_DEPTH:,}, not {stack_depth:,}.")
    token = _current.set(dataclasses.replace(current(), **changes))
    try:
        yield
    finally:
        _current.reset(token)
