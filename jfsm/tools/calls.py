"""`tool_calls`, and the constraint that it returns."""

import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

from jfsm._errors import Error, UnsatisfiableError, UnsupportedError, raised_by
from jfsm.automata import for_tokens
from jfsm.automata.automaton import Text
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget, collector_paused, showing_progress
from jfsm.automata.display.explaining import explain, is_match
from jfsm.grammars import FoldedAutomaton, of_value, pushdown_of
from jfsm.grammars.machine.running import CarefulRunner, Runner
from jfsm.grammars.values.forms import Value
from jfsm.grammars.values.notation import json_notation
from jfsm.schema import Documents, SchemaOptions, documents_of, left_out
from jfsm.tokens import Vocabulary, VocabularyLike, named_ids, to_vocabulary
from jfsm.tools.declarations import Tool, ToolLike, read_tools
from jfsm.tools.formats import FORMATS, Format
from jfsm.tools.messages import follower_of, read_message
from jfsm.tools.notations import check_writable
from jfsm.tools.probing import format_of
from jfsm.tools.tags import Marks, tags_of
from jfsm.tools.turn import TurnRules, opening_of, turn_grammar

_CHOICES = ("auto", "required", "none")


class ToolCalls(FoldedAutomaton):
    """The turns that an assistant may write. In `accepts` and `explain`, a tag's name stands for its token.

    Attributes:
        tools: The tools' declarations, as a chat template takes them.
    """

    def __init__(
        self,
        tools: list[dict[str, Any]],
        format: Format,
        tokens: tuple[str, ...] | None,
        schemas: dict[str, Documents],
        rules: TurnRules,
    ) -> None:
        """`tokens` are the tags that are tokens, or None if each vocabulary is to say."""
        grammar, self._omissions = turn_grammar(format, tokens or (), schemas, rules)
        super().__init__(grammar)
        self.tools, self._format, self._tokens, self._schemas, self._rules = (
            tools,
            format,
            tokens,
            schemas,
            rules,
        )
        self._by_tokens: dict[tuple[str, ...], ToolCalls] = {}
        self._runners: dict[str, Runner] = {}

    def _symbols(self, method: str, text: Text) -> list[int]:
        marks = Marks(self._tokens or ())
        return marks.symbols(marks.text(text)) if isinstance(text, str) else super()._symbols(method, text)

    def _for_tokens(self, is_token: Callable[[str], bool]) -> "ToolCalls":
        if self._tokens is not None or not (tokens := tuple(filter(is_token, tags_of(self._format)))):
            return self
        if tokens not in self._by_tokens:
            self._by_tokens[tokens] = ToolCalls(self.tools, self._format, tokens, self._schemas, self._rules)
        return self._by_tokens[tokens]

    def _runner(self, name: str) -> Runner:
        """Of a tool's arguments as compact JSON."""
        if name not in self._runners:
            value, is_recursive, _ = self._schemas[name]
            pushdown = pushdown_of(of_value(value, json_notation(("",)), is_recursive, Budget())[0])
            assert pushdown
            self._runners[name] = Runner(pushdown)
        return self._runners[name]


def tool_calls(
    tools: Iterable[ToolLike],
    format: VocabularyLike | str,
    *,
    choice: str | Mapping[str, Any] = "auto",
    max_calls: int | None = None,
    text_with_calls: bool | None = None,
    thinking: bool = True,
    chat_options: Mapping[str, Any] | None = None,
    dialect: Literal["json-schema", "openapi"] | None = None,
    additional_properties: bool = False,
    key_order: Literal["required", "any", "declared"] = "any",
    max_depth: int | None = None,
    max_free_depth: int | None = None,
    max_length: int | None = None,
    max_items: int | None = None,
) -> ToolCalls:
    """One turn of an assistant, whose calls are valid and in the model's own format.

    `generation.parse` turns it into a message. The options from `dialect` on are those of `json_schema`,
    but arguments may come in any order unless `key_order` says otherwise.

    Args:
        tools: Declarations, Pydantic models or other record types, and functions with type annotations.
        format: `params` or a tokenizer, whose chat template shows the format; or a format's name.
        choice: "auto" allows calls, "required" needs one, "none" allows none, and a tool's name needs a call
            of that tool. OpenAI's form of the last is taken too.
        max_calls: The most in a turn. None is any number, or one if `choice` names a tool.
        text_with_calls: Whether a turn with calls may have text too. None is yes for "auto" alone.
        thinking: Whether the turn may begin with the format's thinking. Pass False with `think_until`.
        chat_options: What `generate` will give the template, such as `{"enable_thinking": False}`.

    Raises:
        UnsupportedError: If the template's format is unknown, or cannot write a tool.
        Error: If a tool or `choice` is not valid, or two tools have the same name.

    Example:
        >>> def add(a: int, b: int): ...
        >>> calls = jfsm.tool_calls([add], "pythonic", choice="required")
        >>> calls.accepts("[add(a=1, b=2)]"), calls.accepts("[add(a=1)]")
        (True, False)
    """
    known = read_tools(tools)
    chosen, rules = _read_rules(known, choice, max_calls, text_with_calls, thinking)
    found, tokens = _read_format(format, chat_options)
    bounds = max_depth, max_free_depth, max_length, max_items
    options = SchemaOptions(
        dialect, additional_properties, key_order, "compact", *bounds, sorts_keys=found.sorts_keys
    )
    schemas = {}
    with showing_progress("reading the tools"), collector_paused():
        for tool in chosen:
            with raised_by(f"Tool {tool.name!r}"):
                _check_name(tool.name, found)
                schemas[tool.name] = _objects_of(documents_of(tool.schema, options))
                check_writable(schemas[tool.name].value, found)
            for notice in schemas[tool.name].notices:
                warnings.warn(f"Tool {tool.name!r}: {notice}", stacklevel=2)
        calls = ToolCalls([tool.declaration for tool in known.values()], found, tokens, schemas, rules)
    for notice in left_out(calls._omissions):
        warnings.warn(notice, stacklevel=2)
    return calls


def _read_rules(
    tools: dict[str, Tool], choice: Any, max_calls: Any, text_with_calls: Any, thinking: Any
) -> tuple[list[Tool], TurnRules]:
    if max_calls is not None and (
        isinstance(max_calls, bool) or not isinstance(max_calls, numbers.Integral) or int(max_calls) < 1
    ):
        raise Error(f"`max_calls` must be None or an integer from 1 up, not {max_calls!r}.")
    if not isinstance(thinking, bool) or not isinstance(text_with_calls, bool | None):
        raise Error("`thinking` must be True or False, and `text_with_calls` one of those or None.")
    if choice in _CHOICES:
        if choice in tools:
            warnings.warn(f"choice={choice!r} does not mean the tool of that name.", stacklevel=3)
        chosen = [] if choice == "none" else list(tools.values())
        if choice == "required" and not chosen:
            raise UnsatisfiableError('choice="required" needs a call, and the list of tools is empty.')
    else:
        inner = choice.get("function", choice) if isinstance(choice, Mapping) else None
        name = inner.get("name") if isinstance(inner, Mapping) else choice
        if not isinstance(name, str) or name not in tools:
            raise Error(
                f"`choice` must be one of {_CHOICES} or a tool's name, not {choice!r}. "
                f"The tools are {[*tools]}."
            )
        chosen, max_calls = [tools[name]], max_calls or 1
    must_call = choice not in ("auto", "none")
    with_text = not must_call if text_with_calls is None else text_with_calls
    return chosen, TurnRules(bool(chosen), must_call, max_calls and int(max_calls), with_text, thinking)


def _read_format(format: Any, chat_options: Any) -> tuple[Format, tuple[str, ...] | None]:
    if not isinstance(chat_options, Mapping | None):
        raise Error(f"`chat_options` must be a dict, not {type(chat_options).__name__}.")
    if not isinstance(format, str):
        with raised_by("`format`"):
            vocabulary = to_vocabulary(format)
        found = format_of(vocabulary, chat_options or {})
        return found, tuple(tag for tag in tags_of(found) if tag in named_ids(vocabulary))
    if format not in FORMATS:
        raise Error(
            f"No format is named {format!r}. Give `params`, a tokenizer or one of {', '.join(FORMATS)}."
        )
    if chat_options:
        raise Error("`chat_options` are for a chat template, and a format that is given by name reads none.")
    return FORMATS[format], None


def _check_name(name: str, format: Format) -> None:
    reserved = '"\\' + "".join(follower_of(format, name_end) for _, name_end in format.heads)
    if bad := [character for character in name if character in reserved or not character.isprintable()]:
        raise UnsupportedError(f"Its name holds {bad[0]!r}, which this format cannot write there.")


def _objects_of(documents: Documents) -> Documents:
    if not documents.value.objects:
        raise UnsatisfiableError("Arguments are an object, and no object is valid under its schema.")
    return documents._replace(value=Value(objects=documents.value.objects))


def message_parser(
    calls: ToolCalls, vocabulary: Vocabulary
) -> tuple[Callable[[str, str], dict[str, Any]], dict[int, str]]:
    """A function from a row's text and thinking to its message, and how that text must write each tag."""
    ids = named_ids(vocabulary)
    bound = for_tokens(calls, ids.__contains__)
    pushdown = pushdown_of(bound)
    assert isinstance(bound, ToolCalls) and pushdown  # noqa: PT018
    # A tag that has bytes is text wherever the automaton does not name it.
    named = set(map(specials.name_of, pushdown.specials))
    tokens = [
        tag for tag in bound._tokens or () if tag in ids and (tag in named or not vocabulary.tokens[ids[tag]])
    ]
    marks, thinking = Marks(tuple(tokens)), bound._format.thinking
    format, opening = marks.format(bound._format), marks.text(opening_of(bound._format))
    thinks = bound._rules.thinking and thinking is not None and thinking.prompt != "closes"

    def parse(text: str, thought: str) -> dict[str, Any]:
        if thinking and format.thinking:
            # Special tokens have no bytes, so those that `think_until` has passed may seem to begin the text.
            start, end = format.thinking.start, format.thinking.end
            if end in marks.of.values() and not (thinks and thinking.prompt == "opens"):
                text = text.removeprefix(start + end).removeprefix(end)
            thought = thought.lstrip().removeprefix(thinking.start.lstrip())
        if not is_match(Runner(pushdown), symbols := marks.symbols(text)):
            raise Error(explain(CarefulRunner(pushdown), symbols).removesuffix("."))
        return read_message(text, thought, format, opening, bound._runner, thinks)

    return parse, {ids[tag]: mark for tag, mark in marks.of.items()}
