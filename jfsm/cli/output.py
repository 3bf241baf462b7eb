"""The output of a run over a file: a line of JSON for each line of the input, which is only ever added to."""

import contextlib
import json
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from jfsm._errors import Error
from jfsm.cli.lines import Line


class Answer(NamedTuple):
    finish_reason: str  # the name of a `Finish`, in lower case
    text: str | None = None
    is_json: bool = False  # whether the text is a whole document of the line's schema
    error: str | None = None


class Output:
    """Passes over the lines that an earlier run of the same job wrote, and then writes the rest.

    Attributes:
        lines: How many lines it has passed over or written.
        failed: How many of those have an `error` field.
    """

    def __init__(self, file: BinaryIO, path: str | None = None) -> None:
        """Without a `path` the file is a stream, which cannot be read back."""
        self.lines = self.failed = self._size = 0
        self._file, self._path = file, path

    def holds(self, line: Line) -> bool:
        """Whether the file's next line is the answer to this one. It raises if that is another run's."""
        if self._path is None:
            return False
        written, start = self._file.readline(), _start(line)
        if written.endswith(b"\n"):
            with contextlib.suppress(ValueError):
                if written.startswith(start):
                    self._count(json.loads(written), written)
                    return True
        elif start.startswith(written[: len(start)]):  # The file ends here, or a run died inside this line.
            self._file.truncate(self._size)
            return False
        raise Error(
            f"{self._path} is from another run: its line {line.place} does not answer line {line.number} of "
            "the input with this model and these options. Give another --output, or delete that file."
        )

    def check_end(self) -> None:
        if self._path and self._file.read(1):
            raise Error(f"{self._path} is from another run: it has more lines than the input.")

    def write(self, line: Line, answer: Answer) -> None:
        if self._path and os.fstat(self._file.fileno()).st_size != self._size:
            raise Error(f"Another process is writing to {self._path}, so this one has stopped.")
        fields = {"id": line.id, "text": answer.text, "finish_reason": answer.finish_reason}
        if answer.error:
            fields |= {"line": line.number, "error": answer.error}
        middle = json.dumps(fields, ensure_ascii=False)[1:-1]
        # The model's text is already JSON, and Python's floats would change a number such as 1e400.
        value = f', "value": {answer.text}' if answer.is_json else ""
        # Half of a surrogate pair, as an id may hold, becomes JSON's own escape for it.
        written = _start(line) + f"{middle}{value}}}\n".encode(errors="backslashreplace")
        self._file.write(written)
        self._file.flush()
        self._count(fields, written)

    def _count(self, fields: dict[str, Any], written: bytes) -> None:
        self.lines += 1
        self.failed += "error" in fields
        self._size += len(written)


def _start(line: Line) -> bytes:
    """The digest comes first, so that even a torn line shows which run wrote it."""
    return f'{{"digest": "{line.digest}", '.encode()


@contextlib.contextmanager
def opened(name: str) -> Iterator[Output]:
    if name == "-":
        yield Output(sys.stdout.buffer)
    elif (path := pathlib.Path(name)).exists() and not path.is_file():  # a pipe or a device
        with path.open("ab") as stream:
            yield Output(stream)
    else:
        with path.open("a+b") as file:
            file.seek(0)
            yield Output(file, name)
