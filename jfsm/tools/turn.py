"""The grammar of an assistant's turn."""

import functools
import operator
import re
from collections.abc import Mapping
from typing import NamedTuple

from jfsm._errors import UnsupportedError
from jfsm.automata import Automaton, literal, regex, special, to_dfa, until
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.algorithms.splice import Ambiguous, spliced
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget
from jfsm.automata.core.dfa import DFA
from jfsm.automata.core.tree import Chars, Concat, Either, Node
from jfsm.grammars import Grammar, around_values, new_hole
from jfsm.grammars.values.states import Overlap
from jfsm.grammars.values.writer import Hole
from jfsm.schema import Documents
from jfsm.tools.formats import ID, ID_PATTERN, Format
from jfsm.tools.notations import notation_of
from jfsm.tools.tags import Marks, atoms, tags_in


class TurnRules(NamedTuple):
    """What the caller allows in a turn."""

    may_call: bool
    must_call: bool
    max_calls: int | None
    text_with_calls: bool
    thinking: bool


def turn_grammar(
    format: Format, tokens: tuple[str, ...], schemas: Mapping[str, Documents], rules: TurnRules
) -> tuple[Grammar, list[str]]:
    """With what it leaves out. A turn's frame has a hole for the calls, and each call for its arguments."""
    frame, marks, budget = _frame(format, tokens, rules), Marks(tokens), Budget()
    if not rules.may_call:
        return around_values(frame, {}, budget)
    marked = marks.format(format)
    try:
        notation, symbols = notation_of(marked, marks), {name: new_hole() for name in schemas}
        holes = {
            symbols[name]: Hole(value, notation, is_recursive, f"Tool {name!r}")
            for name, (value, is_recursive, _) in schemas.items()
        }
        calls = {}
        for index, (_, name_end) in enumerate(marked.heads):
            after_name = _node(name_end, marks)
            heads = (Concat((name, after_name, Chars(specials.of([hole])))) for name, hole in symbols.items())
            calls[specials.symbol_of(f"{ID}{index}")] = determinize(Either(tuple(heads)), budget)
        return around_values(spliced(frame, calls, budget), holes, budget)
    except (Ambiguous, Overlap):
        raise UnsupportedError("In this format it is not clear where a call begins or ends.") from None


def opening_of(format: Format) -> str:
    """What tells the calls from the text before them: their first tag, or else all that precedes a name."""
    first = atoms(format.start, format.more_tags)[0]
    return first if len(first) > 1 else format.start.partition(ID)[0]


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
