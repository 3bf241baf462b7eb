"""What the hand-written parsers share: a position in the text, and errors that give its line and column."""

import contextlib
import re
from collections.abc import Iterator
from typing import NoReturn

from jfsm._errors import Error, UnsupportedError, raised_by


class TextParser:
    _space: re.Pattern[str]  # what may stand before any word

    def __init__(self, text: str) -> None:
        self._text, self._at = text, 0

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        found = pattern.match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found

    def _skip(self, space: re.Pattern[str]) -> str:
        """Skips white space, and returns the next character, or "" at the end of the text."""
        self._take(space)
        return self._text[self._at : self._at + 1]

    def _eat(self, word: str) -> bool:
        self._skip(self._space)
        found = self._text.startswith(word, self._at)
        self._at += found * len(word)
        return found

    def _expect(self, word: str) -> None:
        if not self._eat(word):
            self._fail(f"Expected `{word}`, not {self._found()}")

    def _found(self) -> str:
        character = self._text[self._at : self._at + 1]
        return {"": "the end", "\n": "the line's end", "\r": "the line's end"}.get(character, repr(character))

    def _fail(self, fault: str, at: int | None = None) -> NoReturn:
        raise Error(f"{fault}, at {place(self._text, self._at if at is None else at)}.")

    def _refuse(self, construct: str, at: int, advice: str = "") -> NoReturn:
        raise UnsupportedError(f"{construct} at {place(self._text, at)} is not supported. {advice}".strip())


@contextlib.contextmanager
def located(text: str, at: int) -> Iterator[None]:
    """Puts a line and a column before the message of an `Error` from this block."""
    try:
        yield
    except Error:
        with raised_by(f"At {place(text, at)}"):  # Counting lines takes time, so it waits for an error.
            raise


def place(text: str, at: int) -> str:
    lines = re.split(r"\r\n?|\n", text[:at])
    return f"line {len(lines)}, column {len(lines[-1]) + 1}"
