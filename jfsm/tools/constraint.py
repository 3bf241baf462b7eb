"""`ToolCalls`, the constraint on an assistant's turn, and `MessageParser`, which parses what it allows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jfsm._errors import Error
from jfsm.automata.automaton import Text
from jfsm.automata.core import specials
from jfsm.automata.display.explaining import explain, is_match
from jfsm.grammars import FoldedAutomaton, Grammar, pushdown_of
from jfsm.grammars.machine.running import CarefulRunner, Runner
from jfsm.schema import Documents
from jfsm.tokens import Vocabulary, named_ids, text_with_names
from jfsm.tools.formats import CUSTOM_KEY, THINKING, Format
from jfsm.tools.messages import TurnReader
from jfsm.tools.parts import short_id
from jfsm.tools.tags import Marks, tags_of
from jfsm.tools.templates import Message, chunks
from jfsm.tools.turn import TurnRules, turn_grammar, with_optional_whitespace
from jfsm.tools.values import runner_of

_PROMPT_END = 32  # How many of a prompt's last tokens are searched for the opener of thinking.


class TurnSpec(NamedTuple):
    """All that a `ToolCalls` is made from."""

    declarations: list[dict[str, Any]]
    custom: dict[str, Grammar | None]  # the custom tools, each with the grammar of its input if that nests
    schemas: dict[str, Documents]  # of the tools that may be called
    rules: TurnRules
    format: Format
    tokens: tuple[str, ...] | None  # The tags that are special tokens. None until the vocabulary is known.
    chat_options: dict[str, Any]


class ToolCalls(FoldedAutomaton):
    """The turns that an assistant may write. In `accepts` and `explain`, a tag's name stands for its token.

    Attributes:
        tools: The tools' declarations, as a chat template takes them.
    """

    def __init__(self, spec: TurnSpec) -> None:
        grammar, self._omissions = turn_grammar(
            with_optional_whitespace(spec.format), spec.tokens or (), spec.schemas, spec.custom, spec.rules
        )
        super().__init__(grammar)
        pushdown = pushdown_of(grammar)
        assert pushdown
        self.tools, self._spec, self._turns = spec.declarations, spec, pushdown
        self._variants: dict[tuple[Format, tuple[str, ...] | None], ToolCalls] = {}
        self._runners: dict[str, Runner] = {}

    def _symbols(self, method: str, text: Text) -> list[int]:
        marks = Marks(self._spec.tokens or ())
        return marks.symbols(marks.text(text)) if isinstance(text, str) else super()._symbols(method, text)

    def _with(self, format: Format, tokens: tuple[str, ...] | None) -> "ToolCalls":
        if (format, tokens) == (self._spec.format, self._spec.tokens):
            return self
        if (format, tokens) not in self._variants:
            self._variants[format, tokens] = ToolCalls(self._spec._replace(format=format, tokens=tokens))
        return self._variants[format, tokens]

    def _for_tokens(self, is_token: Callable[[str], bool]) -> "ToolCalls":
        """The constraint for one vocabulary.

        A format that was given by name learns only here which of its tags are tokens, and whether the model
        has thinking tags.
        """
        if self._spec.tokens is not None:
            return self
        format = self._spec.format
        if format.thinking is None and all(map(is_token, THINKING[0][:2])):
            format = format._replace(thinking=THINKING[0], gap="\n\n")
        return self._with(format, tuple(filter(is_token, tags_of(format))) or None)

    def _runner(self, name: str) -> Runner | None:
        if self._spec.custom.get(name):
            return None
        if name not in self._runners:
            self._runners[name] = runner_of(self._spec.schemas[name])
        return self._runners[name]


def after_prompt(calls: ToolCalls, vocabulary: Vocabulary, prompt: Sequence[int]) -> ToolCalls:
    """The constraint for one row, adjusted to whether the row's prompt leaves the thinking open."""
    bound = calls._for_tokens(named_ids(vocabulary).__contains__)
    format, thinking = bound._spec.format, bound._spec.format.thinking
    if (
        not (thinking and bound._spec.rules.thinking and thinking.start.strip())
        or thinking.prompt == "varies"
    ):
        return bound
    start = thinking.start.strip()
    if text_with_names(vocabulary, prompt[-_PROMPT_END:]).rstrip().endswith(start):
        thinking = thinking._replace(prompt="opens")
    elif thinking.prompt == "opens":  # The caller may have begun the thought.
        text = text_with_names(vocabulary, prompt)
        thinking = thinking._replace(
            prompt="opens" if text.rfind(start) > text.rfind(thinking.end) else "leaves"
        )
    return bound._with(format._replace(thinking=thinking), bound._spec.tokens)


class MessageParser:
    """Turns the rows that were written under one constraint into messages.

    Attributes:
        marks: For each id of a tag, the mark (see `Marks`) that must stand for it in a row's text.
    """

    def __init__(self, calls: ToolCalls, vocabulary: Vocabulary) -> None:
        ids = named_ids(vocabulary)
        self._calls, self._vocabulary = calls._for_tokens(ids.__contains__), vocabulary
        # A tag that has bytes is text wherever the automaton does not name it.
        named, tags = set(map(specials.name_of, self._calls._turns.specials)), self._calls._spec.tokens or ()
        self._marks = Marks(
            tuple(tag for tag in tags if tag in ids and (tag in named or not vocabulary.tokens[ids[tag]]))
        )
        self.marks = {ids[tag]: mark for tag, mark in self._marks.of.items()}
        self._readers: dict[Format, TurnReader] = {}

    def __call__(self, text: str, thought: str, prompt: Sequence[int], has_ended: bool) -> Message:
        """Parses one row's text into a message.

        `thought` is the text before the marker of `think_until`. `has_ended` is true if the model ended the
        row itself, and no budget or stop string cut it.
        """
        spec, marks = self._calls._spec, self._marks
        if thinking := spec.format.thinking:
            # Special tokens have no bytes, so those that `think_until` has passed may seem to begin the text.
            start, end = map(marks.text, thinking[:2])
            is_open = spec.rules.thinking and thinking.prompt in ("opens", "varies")
            if end in marks.of.values() and not is_open:
                text = text.removeprefix(start + end).removeprefix(end)
            thought = thought.lstrip().removeprefix(thinking.start.lstrip())
        calls = self._accepting(text, prompt)
        format = calls._spec.format
        if format not in self._readers:
            self._readers[format] = TurnReader(
                with_optional_whitespace(format), marks, spec.schemas, self._calls._runner
            )
        may_think = bool(spec.rules.thinking and format.thinking and format.thinking.prompt != "closes")
        turn = self._readers[format].read(text, may_think)
        if has_ended:
            turn = turn.as_finished()

        message: Message = {"role": "assistant"}
        thought, content = (turn.thought or thought).strip("\n"), turn.content
        if thinking and thought:
            message[thinking.field] = chunks(thought, content) if thinking.field == "content" else thought
        message.setdefault("content", content)
        for index, call in enumerate(turn.calls):
            if format.id:  # The prompt is a part of it, so that the same call in a later turn gets another.
                call.setdefault("id", short_id((prompt, text, index)))
            if (name := call["function"]["name"]) in spec.custom:
                call.update(
                    type="custom",
                    custom={"name": name, "input": call.pop("function")["arguments"][CUSTOM_KEY]},
                )
        # Some templates fail on an empty list of calls.
        return message | ({"tool_calls": turn.calls} if turn.calls else {})

    def _accepting(self, text: str, prompt: Sequence[int]) -> ToolCalls:
        """The constraint that accepts the text: the one adjusted to the prompt, or else the original.

        Either may have produced the row, because nothing is adjusted for a compiled table or a traced prompt.
        """
        fitted = after_prompt(self._calls, self._vocabulary, prompt) if prompt else self._calls
        symbols = self._marks.symbols(text)
        for calls in fitted, self._calls:
            if is_match(Runner(calls._turns), symbols):
                return calls
        raise Error(explain(CarefulRunner(calls._turns), symbols).removesuffix("."))
