"""The public functions. `json_schema` runs the stages, and tightens bounds until the automaton is small."""

import contextlib
import dataclasses
import functools
import json
import math
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from jfsm import _limits
from jfsm._errors import Error, LimitError, UnsupportedError
from jfsm.automata import Automaton, from_dfa, special_names, to_automaton
from jfsm.automata.algorithms.derivatives import TooLarge, TooSlow
from jfsm.automata.core.budget import Budget, collector_paused, showing_progress
from jfsm.automata.core.dfa import DFA
from jfsm.grammars import Grammar, build, simplest, to_pushdown
from jfsm.schema.python.type_hints import SchemaLike, is_type, to_schema
from jfsm.schema.read import dialects
from jfsm.schema.read.document import Document, Place, SchemaNode
from jfsm.schema.read.keywords import AUTOMATON
from jfsm.schema.read.mistakes import invalid_values, misspellings, mistakes
from jfsm.schema.shapes.solver import Solver
from jfsm.schema.write.attempt import Attempt
from jfsm.schema.write.options import DEPTHS, SchemaOptions
from jfsm.schema.write.stack_writer import StackWriter
from jfsm.schema.write.writer import Unbounded, Writer

Built = TypeVar("Built")

_MAX_WITNESSES = 4


def json_schema(
    schema: SchemaLike,
    *,
    dialect: Literal["json-schema", "openapi"] | None = None,
    additional_properties: bool = False,
    key_order: Literal["declared", "any"] = "declared",
    whitespace: Literal["default", "compact", "indented"] = "default",
    max_depth: float | None = None,
    max_free_depth: float | None = None,
    max_length: int | None = None,
    max_items: int | None = None,
) -> Automaton | Grammar:
    """JSON texts that are valid under a schema.

    An optional part that cannot be enforced is left out of the language, with a warning that names it.
    A `max_` option that is None is lowered, with a warning, if its usual value makes the automaton large.
    A warning also names each misspelt keyword, and what is ignored but may have been meant.

    The result is a `Grammar`, which nests by a stack, if a depth of `math.inf` needs that, or if an
    `Automaton` would be past the limits.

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
        key_order: "any" doubles the automaton with each key of an object, so it suits small objects.
        whitespace: At most one space after `:` and `,`; none; or as `json.dumps(indent=2)`.
        max_depth: How deep recursive references nest. Usually 5. May be `math.inf`.
        max_free_depth: The same for a value on which the schema puts no constraint. Usually 4.
        max_length: A greater `maxLength` is lowered to this. Usually 2,048.
        max_items: A greater `maxItems` or `maxProperties` is lowered to this. Usually 256.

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
    with _reading(options):
        constraint, notices = _constraint(*_source(schema, options), _limits.current())
    for notice in notices:
        warnings.warn(notice, stacklevel=2)
    return constraint


def schema_automaton(schema: SchemaLike, options: SchemaOptions) -> tuple[Automaton, list[str]]:
    """With what the caller is to be warned of. It never uses the stack."""
    if options.endless:
        raise UnsupportedError(
            f"{options.endless[0]}=math.inf is only for `json_schema`. Give a number here."
        )
    with _reading(options):
        return _automaton(*_source(schema, options), _limits.current())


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
def _reading(options: SchemaOptions) -> Iterator[None]:
    with _deep_nests_refused(), showing_progress("reading the schema"):
        try:
            yield
        except LimitError as error:
            if options.costly and error.limit:
                error.args = (f"{error}. {' '.join(options.costly)}",)
            raise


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


def _constraint(
    text: str, options: SchemaOptions, limits: _limits.Limits
) -> tuple[Automaton | Grammar, list[str]]:
    try:
        return _flat_or_stacked(text, options, limits)
    except UnsupportedError:  # Witnesses multiply the cases of a negation, so they are the last resort.
        return _flat_or_stacked(text, dataclasses.replace(options, max_witnesses=_MAX_WITNESSES), limits)


def _flat_or_stacked(
    text: str, options: SchemaOptions, limits: _limits.Limits
) -> tuple[Automaton | Grammar, list[str]]:
    try:
        return _automaton(text, options, limits)
    except (Unbounded, TooLarge):
        pass
    except LimitError as error:
        if not error.limit:
            raise
        free = [name for name in DEPTHS if name not in options.fixed and options.whitespace != "indented"]
        options = dataclasses.replace(options, **dict.fromkeys(free, math.inf))  # type: ignore[arg-type]
    return _grammar(text, options, limits)


@functools.lru_cache(maxsize=32)
def _automaton(text: str, options: SchemaOptions, limits: _limits.Limits) -> tuple[Automaton, list[str]]:
    """`limits` is in the key so that what is refused does not depend on what was built before."""
    return _with_sound_corrections(_write_automaton, text, options)


@functools.lru_cache(maxsize=32)
def _grammar(
    text: str, options: SchemaOptions, limits: _limits.Limits
) -> tuple[Automaton | Grammar, list[str]]:
    return _with_sound_corrections(_write_grammar, text, options)


def _with_sound_corrections(
    write: Callable[[Document, Solver, SchemaOptions], Built], text: str, options: SchemaOptions
) -> Built:
    """A correction that is refused or leaves no value was not meant, so the text is read without it."""
    doubts: frozenset[Place] = frozenset()
    while True:
        document = Document(text, dialects.Dialect(options.dialect, options.is_python_type), doubts)
        solver = Solver(Budget(), options.additional_properties, options.max_witnesses, options.automata)
        try:
            built = write(document, solver, options)
        except Error as error:
            if isinstance(error, LimitError) or not document.new_doubts:
                raise
        # Inner schemas come first, and one at a time, since one that is empty can empty those around it.
        emptied = (node for node in reversed(document.nodes()) if _is_emptied(node, solver, options))
        if not document.new_doubts and (node := next(emptied, None)):
            node.doubt(*node.keywords)
        if not document.new_doubts:
            return built
        doubts |= document.new_doubts


def _is_emptied(node: SchemaNode, solver: Solver, options: SchemaOptions) -> bool:
    if not node.corrected:
        return False
    writer = Writer(solver, Attempt(options), {})
    return writer.is_empty(node) and not writer.is_empty(node.as_written)


def _write_automaton(
    document: Document, solver: Solver, options: SchemaOptions
) -> tuple[Automaton, list[str]]:
    scalar_dfas: dict[Any, DFA] = {}

    def write(attempt: Attempt) -> DFA:
        return Writer(solver, attempt, scalar_dfas).document(document.root)

    # A caller who allows the stack gets that, and not lower bounds.
    attempt = Attempt(options)
    dfa, attempt = (write(attempt), attempt) if options.endless else _shrunk(write, attempt, solver)
    return from_dfa(dfa), _notices(document, solver, attempt, is_empty=not dfa.accepting.any())


def _write_grammar(
    document: Document, solver: Solver, options: SchemaOptions
) -> tuple[Automaton | Grammar, list[str]]:
    scalar_dfas: dict[Any, DFA] = {}
    network, attempt = _shrunk(
        lambda attempt: StackWriter(solver, attempt, scalar_dfas).network(document.root),
        Attempt(options),
        solver,
    )
    grammar, bounds = build(network, None, Budget())
    is_empty = not to_pushdown(grammar).dfa.states
    return simplest(grammar), _notices(document, solver, attempt, is_empty=is_empty) + bounds


def _shrunk(write: Callable[[Attempt], Built], attempt: Attempt, solver: Solver) -> tuple[Built, Attempt]:
    """The first attempt that is small enough."""
    with collector_paused():  # until a failure is dropped, since its traceback holds all that was built
        while True:
            try:
                return write(attempt), attempt
            except TooLarge as failure:
                attempt = attempt.smaller(solver.budget.spent, was_slow=isinstance(failure, TooSlow))


def _notices(document: Document, solver: Solver, attempt: Attempt, *, is_empty: bool) -> list[str]:
    """Raises instead if what was left out is all that there was."""
    if is_empty:
        if attempt.omissions:
            raise UnsupportedError(
                f"No document of this schema can be enforced. {_summary(attempt.omissions)}"
            )
        if "max_depth" in attempt.bounds_hit:
            raise LimitError(
                f"No document of this schema fits in max_depth={attempt.bounds.max_depth}. "
                "Raise it, or give the recursion a way to end."
            )
    findings = {
        "Some of the schema is misspelt.": misspellings(document),
        "Some of the schema is not enforced.": mistakes(document),
        "Some of the schema can never be written.": invalid_values(document)
        + attempt.parts.impossible(solver),
        "Some valid documents are left out.": list(attempt.omissions),
    }
    notices = [f"{heading} {_summary(found)}" for heading, found in findings.items() if found]
    if lowered := attempt.lowered_bounds():
        notices.append(
            f"To keep the automaton small, {' '.join(lowered)} Give the option to choose for yourself."
        )
    return notices


def _summary(reasons: Iterable[str]) -> str:
    listed = list(reasons)
    return " ".join(listed[:10]) + (f" And {len(listed) - 10:,} more." if len(listed) > 10 else "")
