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
    """Changes the limits on building and compiling constraints, inside a `with` block.

    A limit that you leave out keeps its current value. The limits also apply when a constraint is compiled,
    so keep the call to `compile` or `generate` inside the block.

    Args:
        max_states: The most states that one automaton may have. The default is 2,000,000.
        max_work: The most steps that building one automaton may take. A step is about one Python operation,
            or 50 bytes of memory that stay in use. The default is 20,000,000.
        max_table_bytes: The largest size of one token table, and of the memory that building it takes. The
            default is 1 GiB.
        stack_depth: How many levels of nesting a grammar or a schema can have at least, if it is compiled in
            the block. The default is 64, and the maximum is 65,536. This limit raises no error: a token that
            would nest deeper is masked.

    Example:
        >>> with jfsm.limits(max_states=10):
        ...     jfsm.regex("[ab]{50}c")
        Traceback (most recent call last):
        jfsm._errors.LimitError: ... is past the limit max_states=10. ...

    Scope:
        The limits also bound these things, less obviously.

        - Each byte of a call's stop strings takes 256 steps of `max_work`, so the default allows 78,000 bytes
          in all.
        - Each different constraint in a `stack`, or in a list of constraints for one batch, takes at least 2
          bytes of `max_table_bytes` for each token of the vocabulary. About 3,000 fit for a vocabulary of
          131,072 tokens. A call with `batch_size` can take a list of any length.
        - Each call that `max_calls` allows in `tool_calls` has its own copy of the tools' names, which counts
          towards `max_states`. Without `max_calls` there is only one copy.

        No limit can be raised to give a table more than 2³¹ entries, because its indices have 32 bits.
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
