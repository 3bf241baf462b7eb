"""The public functions. `json_schema` reads a schema, solves it, and writes its values."""

import contextlib
import dataclasses
import functools
import json
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from jfsm import _limits
from jfsm._errors import Error, LimitError, UnsupportedError
from jfsm.automata import Automaton, special_names, to_automaton
from jfsm.automata.core.budget import Budget, collector_paused, showing_progress
from jfsm.grammars import Grammar, of_value
from jfsm.grammars.values.forms import Value
from jfsm.grammars.values.notation import json_notation
from jfsm.schema.python.type_hints import SchemaLike, is_type, to_schema
from jfsm.schema.read import dialects
from jfsm.schema.read.document import Document, Place, SchemaNode
from jfsm.schema.read.keywords import AUTOMATON
from jfsm.schema.read.mistakes import invalid_values, misspellings, mistakes
from jfsm.schema.shapes.solver import Solver
from jfsm.schema.write.options import SchemaOptions
from jfsm.schema.write.writer import Writer

_MAX_WITNESSES = 4
_SPACES = {"default": ("", " "), "compact": ("",), "indented": (" ",)}


class Documents(NamedTuple):
    """The values that are valid under a schema."""

    value: Value
    is_recursive: bool
    notices: list[str]  # what the caller is to be warned of


def json_schema(
    schema: SchemaLike,
    *,
    dialect: Literal["json-schema", "openapi"] | None = None,
    additional_properties: bool = False,
    key_order: Literal["required", "any", "declared"] = "required",
    whitespace: Literal["default", "compact", "indented"] = "default",
    max_depth: float | None = None,
    max_free_depth: float | None = None,
    max_length: int | None = None,
    max_items: int | None = None,
) -> Automaton | Grammar:
    """JSON texts that are valid under a schema.

    An optional part that cannot be enforced is left out of the language, with a warning that names it.
    A warning also names each misspelt keyword, and what is ignored but may have been meant.

    The result is a `Grammar` if documents may nest without end, and else an `Automaton`.

    Args:
        schema: A JSON Schema as a dict, a boolean or JSON text; or a Pydantic model or Python type.
            A provider's response format or tool declaration stands for the schema in it. Inside a schema, an
            `Automaton` stands for the strings that it accepts, and so does `Annotated[str, automaton]`.
        dialect: None reads a schema as its author meant it. It enforces plainly misspelt keywords and formats
            such as `int32`, and also `nullable` and `discriminator` unless `$schema` names a draft.
            "openapi" follows OpenAPI 3.0.3 whatever `$schema` says. "json-schema" is the standard's letter.
        additional_properties: Allow undeclared keys wherever they are valid, even if nothing asks for them;
            and other types where a schema has no `type`, but keywords for one, such as `properties` or
            `items`. Unless `dialect` is "json-schema", `pattern`, `minimum` and the like count too.
        key_order: "required" keeps required keys in their declared order, and lets the others stand anywhere.
            "any" frees them all, and "declared" keeps them all in order. No declared key comes twice.
        whitespace: At most one space after `:` and `,`; none; or as `json.dumps(indent=2)`.
        max_depth: How deep recursive references nest. None leaves that to the limit `stack_depth`.
        max_free_depth: The same for a value on which the schema puts no constraint.
        max_length: A greater `maxLength` is lowered to this.
        max_items: A greater `maxItems` or `maxProperties` is lowered to this. An array with `uniqueItems` and
            no `maxItems` holds this many items: 64 if it is None, or all the values that its schema lists.

    Raises:
        UnsupportedError: If no document can do without a keyword that cannot be enforced.
        LimitError: If the automaton is too large, or the schema is nested too deeply.
        Error: If the schema is not valid, or is data and no schema.

    Example:
        >>> grade = jfsm.json_schema({"type": "integer", "minimum": 1, "maximum": 5})
        >>> grade.accepts("4"), grade.accepts("6")
        (True, False)
        >>> jfsm.json_schema(list[bool]).accepts("[true, false]")
        True
    """
    options = SchemaOptions(
        dialect,
        additional_properties,
        key_order,
        whitespace,
        max_depth,
        max_free_depth,
        max_length,
        max_items,
    )
    with _reading():
        constraint, notices = _constraint(*_source(schema, options), _limits.current())
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return constraint


def documents_of(schema: SchemaLike, options: SchemaOptions) -> Documents:
    with _reading():
        return _documents(*_source(schema, options), _limits.current())


def _source(schema: SchemaLike, options: SchemaOptions) -> tuple[str, SchemaOptions]:
    """All that the result depends on, in a form that can be a cache's key."""
    automata: list[Automaton] = []

    def numbered(automaton: Automaton) -> dict[str, Any]:
        if names := special_names(automaton):
            raise UnsupportedError(f"A JSON string cannot hold the special token {names[0]!r}.")
        automata.append(automaton)
        return {"type": "string", AUTOMATON: len(automata) - 1}

    text = _text(to_schema(schema, options.dialect), numbered)
    return text, dataclasses.replace(options, is_python_type=is_type(schema), automata=tuple(automata))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    with _deep_nests_refused(), showing_progress("reading the schema"), collector_paused():
        yield


def schema_text(
    schema: SchemaLike, *, indent: int | None = None, dialect: Literal["json-schema", "openapi"] | None = None
) -> str:
    """A schema as JSON text, to put in a prompt. A model that is not told the schema fills it badly.

    Args:
        schema: Whatever `json_schema` takes. Descriptions are kept, and a provider's envelope is not.
        indent: As in `json.dumps`. None gives one line, which takes the fewest tokens.
        dialect: As in `json_schema`. Only "json-schema" takes an object that has unknown keys alone.

    Example:
        >>> print(jfsm.schema_text(list[int]))
        {"type": "array", "items": {"type": "integer"}}
    """
    if indent is not None and (type(indent) is not int or indent < 0):
        raise Error(f"indent must be None or an integer from 0 up, not {indent!r}.")
    if dialect not in dialects.NAMES:
        raise Error(f"dialect must be one of {dialects.NAMES}, not {dialect!r}.")
    with _deep_nests_refused():
        text = _text(to_schema(schema, dialect, readable=True), _as_string, indent=indent, ensure_ascii=False)
    return text.encode("utf-8", "backslashreplace").decode()  # a tokenizer takes no lone surrogate


@contextlib.contextmanager
def _deep_nests_refused() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise LimitError(
            f"The schema is nested too deeply for Python's recursion limit of {sys.getrecursionlimit():,}. "
            "Flatten it, or raise the limit with `sys.setrecursionlimit`."
        ) from None


def _as_string(_: Automaton) -> dict[str, Any]:
    return {"type": "string"}


def _text(schema: dict[str, Any] | bool, restate: Callable[[Automaton], Any], **style: Any) -> str:
    """`restate` gives the JSON for an automaton that stands as a schema."""

    def other(value: object) -> Any:
        if not isinstance(value, Automaton | Grammar):
            raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")
        return restate(to_automaton(value))

    try:
        return json.dumps(schema, default=other, **style)
    except Error:
        raise
    except (TypeError, ValueError) as error:
        raise Error(f"The schema is not JSON: {error}.") from None


@functools.lru_cache(maxsize=32)
def _constraint(
    text: str, options: SchemaOptions, limits: _limits.Limits
) -> tuple[Automaton | Grammar, list[str]]:
    """`limits` is in the key so that what is refused does not depend on what was built before."""
    value, is_recursive, notices = _documents(text, options, limits)
    constraint, omissions = of_value(
        value, json_notation(_SPACES[options.whitespace]), is_recursive, Budget()
    )
    return constraint, notices + left_out(omissions)


@functools.lru_cache(maxsize=32)
def _documents(text: str, options: SchemaOptions, limits: _limits.Limits) -> Documents:
    """A correction that is refused or leaves no value was not meant, so the text is read again without it."""
    doubts: frozenset[Place] = frozenset()
    witnesses = 0
    while True:
        document = Document(text, dialects.Dialect(options.dialect, options.is_python_type), doubts)
        solver = Solver(Budget(), options.additional_properties, witnesses, options.automata)
        writer = Writer(solver, options)
        try:
            value = writer.document(document.root)
        except Error as error:
            if isinstance(error, LimitError) or not document.new_doubts:
                raise
        # Inner schemas come first, and one at a time, since one that is empty can empty those around it.
        emptied = (node for node in reversed(document.nodes()) if _is_emptied(node, writer))
        if not document.new_doubts and (node := next(emptied, None)):
            node.doubt(*node.keywords)
        if document.new_doubts:
            doubts |= document.new_doubts
        elif not value and writer.omissions and not witnesses:
            witnesses = _MAX_WITNESSES  # They multiply the cases of a negation, so they are the last resort.
        else:
            if not value:
                _refuse_if_cut(writer, options)
            return Documents(value, writer.is_recursive, _notices(document, solver, writer))


def _is_emptied(node: SchemaNode, writer: Writer) -> bool:
    return bool(node.corrected) and writer.is_empty(node) and not writer.is_empty(node.as_written)


def _refuse_if_cut(writer: Writer, options: SchemaOptions) -> None:
    """For a schema that is left with no document."""
    if writer.omissions:
        raise UnsupportedError(f"No document of this schema can be enforced. {_summary(writer.omissions)}")
    if writer.has_hit_max_depth:
        raise LimitError(
            f"No document of this schema fits in max_depth={options.max_depth}. "
            "Raise it, or give the recursion a way to end."
        )


def left_out(omissions: Iterable[str]) -> list[str]:
    """The warning about them, if there are any."""
    return [f"Some valid documents are left out. {summary}" for summary in [_summary(omissions)] if summary]


def _notices(document: Document, solver: Solver, writer: Writer) -> list[str]:
    findings = {
        "Some of the schema is misspelt.": misspellings(document),
        "Some of the schema is not enforced.": mistakes(document),
        "Some of the schema can never be written.": invalid_values(document)
        + writer.parts.impossible(solver),
    }
    notices = [f"{heading} {_summary(found)}" for heading, found in findings.items() if found]
    return notices + left_out(writer.omissions)


def _summary(reasons: Iterable[str]) -> str:
    listed = list(reasons)
    return " ".join(listed[:10]) + (f" And {len(listed) - 10:,} more." if len(listed) > 10 else "")
