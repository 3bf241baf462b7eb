"""The errors that jfsm raises on bad input."""

import contextlib
from collections.abc import Iterator


class Error(ValueError):
    """The base of every error that jfsm raises on bad input."""


class UnsupportedError(Error):
    """A construct cannot be enforced exactly. The message names it and says where it is."""


class LimitError(Error):
    """Something is larger than a limit. The message names the limit and how to raise it."""

    limit: str | None = None  # its name, if `jfsm.limits` can raise it


class UnsatisfiableError(Error):
    """Nothing matches the constraint, or the vocabulary cannot spell any match."""


@contextlib.contextmanager
def raised_by(name: str) -> Iterator[None]:
    """Puts the name of a public function or argument before the message of an `Error` from this block."""
    try:
        yield
    except Error as error:
        error.args = (f"{name}: {error}",)
        raise
