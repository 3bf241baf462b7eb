"""Runs prompts as the command's flags say: a single one, or many lines of a file of which some may be bad."""

import contextlib
import dataclasses
import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import jfsm
from jfsm._progress import quietly
from jfsm.cli.lines import Line
from jfsm.cli.output import Answer
from jfsm.decode.inputs.call import read_call
from jfsm.decode.inputs.options import Constraints, Prompt
from jfsm.matchers import NO_TOKEN
from jfsm.models.decoder import Decoder

Language = jfsm.Automaton | jfsm.Grammar


@dataclasses.dataclass(frozen=True)
class Job:
    """What all the prompts of a run share."""

    params: Decoder
    constraint: Language | None  # for the lines that have none of their own
    is_schema: bool  # whether that constraint is a JSON Schema
    dialect: Any  # of the lines' own schemas
    chat: bool
    seed: int
    options: dict[str, Any]  # of `generate`, without those that are None

    def as_prompt(self, prompt: Any) -> Any:
        return [{"role": "user", "content": prompt}] if self.chat and isinstance(prompt, str) else prompt

    def key(self) -> jax.Array | None:
        return jax.random.key(self.seed % 2**32) if self.options["temperature"] else None

    def options_for(self, constraint: Constraints, prompt: Prompt, key: jax.Array | None) -> dict[str, Any]:
        """A healed row spends a token on spelling its prompt's end again, so it gets one token more."""
        options = self.options | ({} if key is None else {"key": key})
        if (max_tokens := options.get("max_tokens")) is None:
            return options
        without: dict[str, Any] = {name: options[name] for name in ("heal", "batch_size") if name in options}
        given = read_call(self.params, constraint, prompt, without).given
        is_healed = given.taken is not None and given.taken != NO_TOKEN
        has_room = given.prompts.mask.sum(axis=1) + 1 + max_tokens < self.params.context_length
        return options | {"max_tokens": (max_tokens + (is_healed & has_room)).tolist()}

    def check(self, constraint: Constraints, prompt: Any) -> None:
        """Raises what generating from this one prompt would, without running the model."""
        prompt = self.as_prompt(prompt)
        read_call(self.params, constraint, prompt, self.options_for(constraint, prompt, self.key()))


@contextlib.contextmanager
def warnings_about(subject: object) -> Iterator[None]:
    """Prints the warnings of the block after the name of a file or a line."""
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        yield
    for warning in caught:
        tqdm.write(f"jfsm: {subject}: {warning.message}", file=sys.stderr)


def failure(finish_reason: jfsm.Finish, constraint: Language | None) -> str | None:
    """Why a text that ended so is no answer, if it is none."""
    if finish_reason == jfsm.Finish.ERROR:
        return "The model gave no usable logit for the allowed tokens."
    if finish_reason == jfsm.Finish.LENGTH and constraint is not None:
        return "The text was cut off before its end. Raise --max-tokens."
    return None


def answers(job: Job, lines: Sequence[Line]) -> Iterator[Answer]:
    """One for each line, in order. They depend on these lines alone, and not on any that ran before."""
    built: dict[tuple[str, str] | None, Language | None] = {None: job.constraint}

    def build(line: Line) -> None:
        if line.constraint and line.constraint not in built:
            with warnings_about(f"line {line.number}"):
                built[line.constraint] = _constraint(*line.constraint, job.dialect)

    with quietly():
        lines = [_checked(line, build) for line in lines]
    return _Batches(job, built).answers(lines)


def _constraint(key: str, text: str, dialect: Any) -> Language:
    build: dict[str, Callable[[Any], Language]] = {
        "schema": functools.partial(jfsm.json_schema, dialect=dialect),
        "pattern": jfsm.regex,
        "choices": jfsm.choice,
    }
    return build[key](json.loads(text))


def _checked(line: Line, check: Callable[[Line], None]) -> Line:
    try:
        if line.error is None:
            check(line)
    except jfsm.Error as error:
        return line._replace(error=str(error).removeprefix("`fsm`: "))
    except Exception as error:  # Otherwise this line would stop every attempt to finish the file.
        return line._replace(error=f"It could not be read: {error!r}")
    return line


@dataclasses.dataclass(frozen=True)
class _Batches:
    job: Job
    constraints: dict[tuple[str, str] | None, Language | None]

    def answers(self, lines: Sequence[Line], are_checked: bool = False) -> Iterator[Answer]:
        """Checking each line by itself takes time, so it is done only once the lines have failed together."""
        done, generated = 0, self._generated([line for line in lines if line.error is None])
        try:
            for line in lines:
                yield next(generated) if line.error is None else Answer("error", error=line.error)
                done += 1
        except Exception as error:
            rest = lines[done:]
            if not are_checked:
                with quietly():
                    rest = [_checked(line, self._check) for line in rest]
                yield from self.answers(rest, True)
            elif not isinstance(error, jfsm.Error):  # The device failed, and no line is to blame.
                raise
            elif len(rest) > 1:  # Each is fine, but their tables or caches are too large together.
                yield from self.answers(rest[: len(rest) // 2], True)
                yield from self.answers(rest[len(rest) // 2 :], True)
            else:
                yield Answer("error", error=str(error))

    def _check(self, line: Line) -> None:
        self.job.check(self.constraints[line.constraint], line.prompt)

    def _generated(self, lines: Sequence[Line]) -> Iterator[Answer]:
        job, each = self.job, [self.constraints[line.constraint] for line in lines]
        constraint = each[0] if len({line.constraint for line in lines}) == 1 else each
        prompts = [job.as_prompt(line.prompt) for line in lines]
        if (key := job.key()) is not None:
            key = jax.vmap(jax.random.fold_in, (None, 0))(key, np.array([line.place for line in lines]))
        with quietly():
            options = job.options_for(constraint, prompts, key)
        batches = jfsm.generate_batches(job.params, constraint, prompts, progress=False, **options)
        rows = (row for out in batches for row in zip(out.text, out.finish_reason.tolist(), strict=True))
        for line, own, (text, code) in zip(lines, each, rows, strict=True):
            reason, is_schema = jfsm.Finish(code), job.is_schema
            if line.constraint is not None:
                is_schema = line.constraint[0] == "schema"
            error = failure(reason, own)
            if reason == jfsm.Finish.STOP and own is not None and not own.accepts(text):
                error = "A stop string ended the text before it matched its constraint."
            yield Answer(reason.name.lower(), text, is_schema and not error, error)
