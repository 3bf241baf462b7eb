"""The automaton of an assistant's turn."""

import functools
import operator
import re
from collections.abc import Mapping
from typing import NamedTuple

from jfsm._errors import UnsupportedError, raised_by
from jfsm.automata import Automaton, literal, regex, special, to_dfa, until
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.algorithms.splice import Ambiguous, spliced
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Chars, Concat, Either, Node
from jfsm.tools.formats import ID, ID_PATTERN, Format
from jfsm.tools.rewriting import rewritten
from jfsm.tools.tags import Marks, atoms, tags_in


class TurnRules(NamedTuple):
    """What the caller allows in a turn."""

    may_call: bool
    must_call: bool
    max_calls: int | None
    text_with_calls: bool
    thinking: bool


def turn_dfa(format: Format, tokens: tuple[str, ...], schemas: Mapping[str, DFA], rules: TurnRules) -> DFA:
    """The frame of a turn is small, and has holes into which the calls are copied."""
    frame, marks = _frame(format, tokens, rules), Marks(tokens)
    if not rules.may_call:
        return frame
    marked, holes = marks.format(format), dict[str, int]()
    arguments: dict[int, DFA] = {}
    for name, schema in schemas.items():
        holes[name] = hole = specials.symbol_of(ID + schema.fingerprint)
        if hole not in arguments:
            with raised_by(f"Tool {name!r}"):
                arguments[hole] = _arguments(schema, marked, marks)
    calls = {}
    try:
        for index, (_, name_end) in enumerate(marked.heads):
            after_name = _node(name_end, marks)
            heads = (Concat((name, after_name, Chars(specials.of([hole])))) for name, hole in holes.items())
            names = determinize(Either(tuple(heads)), Budget())
            calls[specials.symbol_of(f"{ID}{index}")] = spliced(names, arguments, Budget())
        return spliced(frame, calls, Budget())
    except Ambiguous:
        raise UnsupportedError("In this format it is not clear where a call begins or ends.") from None


def opening_of(format: Format) -> str:
    """What tells the calls from the text before them: their first tag, or else all that precedes a name."""
    first = atoms(format.start, format.more_tags)[0]
    return first if len(first) > 1 else format.start.partition(ID)[0]


def _arguments(schema: DFA, marked: Format, marks: Marks) -> DFA:
    if marked.arguments is None:
        return schema
    dfa = rewritten(schema, marked.arguments, marked.spaced, marks, Budget())
    if not dfa.states:
        raise UnsupportedError("All its valid arguments hold what closes a value in this format.")
    return dfa


def _node(marked: str, marks: Marks) -> Node:
    parts = re.split(f"({ID})", marked)
    return Concat(tuple(to_dfa(regex(ID_PATTERN)) if part == ID else marks.node(part) for part in parts))


@functools.lru_cache(maxsize=64)
def _frame(format: Format, tokens: tuple[str, ...], rules: TurnRules) -> DFA:
    marks, thinking, anything = Marks(tokens), format.thinking, regex("(?s:.*)")

    def say(text: str) -> Automaton:
        return Automaton(determinize(_node(marks.text(text), marks), Budget()))

    # Text holds no tag that would be read as the start or end of another part, whether or not it is a token.
    parts = [format.answer_start, format.calls_ending, format.ending, *(thinking[:2] if thinking else ())]
    reserved = tags_in(parts, format.more_tags) + [opening_of(format)] * (format.text != "instead")
    text = ~(until(*reserved) + anything) if reserved else anything
    endings = say(format.ending) | literal("")

    turns = []
    if not rules.must_call:
        answer = say(format.answer_start) + text
        if format.text == "instead" and not format.answer_start:
            # Where calls are allowed, a model that opens a bracket means one, and is held to the format.
            opening = "".join(format.start.partition(ID)[0].split())[: 1 if rules.may_call else None]
            answer -= regex("".join(rf"\s*{re.escape(character)}" for character in opening)) + anything
        turns.append(answer + endings)
    if rules.may_call:
        heads = []
        for index, (start, _) in enumerate(format.heads):
            call = special(f"{ID}{index}") + say(format.call_end)
            most = 1 if format.between is None else rules.max_calls
            heads.append(say(start) + call.repeat(1, most, sep=say(format.between or "")))
        calls = functools.reduce(operator.or_, heads) + say(format.end)
        if rules.text_with_calls and format.text != "instead":
            calls = text + calls + (text if format.text == "around" else literal(""))
        turns.append(calls + (say(format.calls_ending).optional() if format.calls_ending else endings))
    turn = say(format.gap).optional() + functools.reduce(operator.or_, turns)
    if thinking and rules.thinking and thinking.prompt != "closes":
        thought = text + say(thinking.end)
        turn = (thought if thinking.prompt == "opens" else (say(thinking.start) + thought).optional()) + turn
    return to_dfa(turn)
