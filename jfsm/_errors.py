"""The errors that jfsm raises on bad input."""

import contextlib
from collections.abc import Iterator


class Error(ValueError):
    """The base class of every error that jfsm raises on bad input. It is a `ValueError`."""


class UnsupportedError(Error):
    """jfsm cannot enforce a construct exactly. The message names the construct and says where it is."""


class LimitError(Error):
    """Something is larger than a limit allows. The message names the limit and says how to raise it."""

    limit: str | None = None  # The name of the limit, if it is one that `jfsm.limits` can raise.


class UnsatisfiableError(Error):
    """No text matches the constraint, or the vocabulary's tokens cannot spell any text that does."""


@contextlib.contextmanager
def raised_by(name: str) -> Iterator[None]:
    """Prefixes the message of any `Error` from this block with the name of a function or an argument."""
    try:
        yield
    except Error as error:
        error.args = (f"{name}: {error}",)
        raise
