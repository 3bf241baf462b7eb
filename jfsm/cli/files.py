"""Runs a file of prompts into a file of answers, and goes on where an interrupted run stopped."""

import itertools
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from tqdm import tqdm

from jfsm._errors import Error
from jfsm.cli import output
from jfsm.cli.answers import Job, answers
from jfsm.cli.lines import Line, is_blank, read_lines

# The lines are read and run a window at a time. A row's rounding depends on the rows beside it, so a run that
# goes on starts its window again, and then writes what an unbroken run would have.
_BATCHES_IN_A_WINDOW = 32
_ERRORS_SHOWN = 10


def open_input(name: str, output_name: str) -> TextIO:
    """Bytes that are not UTF-8 pass as surrogates, so that they fail only their own line."""
    if name == "-" and output_name != "-" and os.path.isfile(output_name) and os.path.getsize(output_name):
        raise Error(f"{output_name} is not empty, and a run from standard input cannot go on with it.")
    source = sys.stdin.fileno() if name == "-" else name
    return open(source, encoding="utf-8", errors="surrogateescape", closefd=name != "-")


def run_file(job: Job, source: TextIO, output_name: str, run: str) -> int:
    """Gives the exit status. `run` stands for the model and the options in each line's digest."""
    job.check(job.constraint, "a")  # A bad flag would otherwise fail every line.
    total, size = _count_lines(source), _BATCHES_IN_A_WINDOW * job.options["batch_size"]
    with output.opened(output_name) as out:
        lines = _from_unfinished_window(read_lines(source, run), out, size)
        with tqdm(total=total, initial=out.lines, unit="line", desc="jfsm") as bar:
            while window := list(itertools.islice(lines, size)):
                for line, answer in zip(window, answers(job, window), strict=True):
                    if line.place <= out.lines:
                        continue
                    out.write(line, answer)
                    if answer.error and out.failed <= _ERRORS_SHOWN:
                        tqdm.write(f"jfsm: line {line.number}: {answer.error}", file=sys.stderr)
                    bar.update()
    if out.failed:
        print(f"jfsm: {out.failed:,} of {out.lines:,} lines failed, and have an `error`.", file=sys.stderr)
    return 1 if out.failed else 0


def _from_unfinished_window(lines: Iterator[Line], out: output.Output, size: int) -> Iterator[Line]:
    """Skips the windows whose answers are all in the output."""
    while window := list(itertools.islice(lines, size)):
        if not all(map(out.holds, window)):
            return itertools.chain(window, lines)
    out.check_end()
    return lines


def _count_lines(source: TextIO) -> int | None:
    if not source.seekable():
        return None
    start, count = source.tell(), sum(not is_blank(text) for text in source)
    source.seek(start)
    return count
