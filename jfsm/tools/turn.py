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
from jfsm.grammars import Grammar, around_quoted, around_values, new_hole
from jfsm.grammars.values.notation import Notation
from jfsm.grammars.values.states import Overlap
from jfsm.grammars.values.writer import Hole
from jfsm.schema import Documents
from jfsm.tools import parts
from jfsm.tools.formats import THINKING, CallForm, Format
from jfsm.tools.notations import notation_of, quoting_of
from jfsm.tools.tags import Marks, atoms, tags_in
from jfsm.tools.writing import around_input

_CALL = "\0call "  # begins the name of the symbol that stands for a call


class TurnRules(NamedTuple):
    """What the caller allows in a turn."""

    may_call: bool
    must_call: bool
    max_calls: int | None
    text_with_calls: bool
    thinking: bool


def turn_grammar(
    format: Format,
    tokens: tuple[str, ...],
    schemas: Mapping[str, Documents],
    inputs: Mapping[str, Grammar | None],
    rules: TurnRules,
) -> tuple[Grammar, list[str]]:
    """Builds the grammar of a turn, and returns it with a sentence for each kind of text that it leaves out.

    The turn's skeleton has a symbol for each call. That symbol is replaced by the tools' names, each followed
    by a hole for the tool's arguments. A custom tool whose input is a context-free grammar has that grammar
    in `inputs`, and it takes the place of the hole.
    """
    skeleton, marks, budget = _skeleton(format, tokens, rules), Marks(tokens), Budget()
    if not rules.may_call:
        return around_values(skeleton, {}, budget)
    forms, holes = marks.format(format.forms), dict[int, Hole]()
    nested = {name: grammar for name in schemas if (grammar := inputs.get(name))}
    symbols: dict[tuple[Notation, str], int] = {}  # Forms with one notation share their holes.

    def arguments(name: str, form: CallForm, nodes: dict[str, Node]) -> Node:
        if name in nested:
            before, after = (parts.node_of(each, marks) for each in around_input(form))
            return Concat((before, nodes[name], after))
        notation, (value, is_recursive, _) = notation_of(form, marks), schemas[name]
        hole = symbols.setdefault((notation, name), new_hole())
        holes[hole] = Hole(value, notation, is_recursive, f"Tool {name!r}")
        return Chars(specials.of([hole]))

    def outline(*quoted: Node) -> DFA:
        nodes, calls = dict(zip(nested, quoted, strict=True)), {}
        for index, form in enumerate(forms):
            heads = (
                Concat((name, parts.node_of(form.name_end, marks, name), arguments(name, form, nodes)))
                for name in schemas
            )
            calls[specials.symbol_of(f"{_CALL}{index}")] = determinize(Either(tuple(heads)), budget)
        return spliced(skeleton, calls, budget)

    try:
        if nested:
            return around_quoted(
                outline, [(each, quoting_of(forms[0])) for each in nested.values()], holes, budget
            )
        return around_values(outline(), holes, budget)
    except (Ambiguous, Overlap):
        raise UnsupportedError("In this format it is not clear where a call begins or ends.") from None


@functools.lru_cache(maxsize=64)
def with_optional_whitespace(format: Format) -> Format:
    """The format, also allowing the changes in white space that do not affect what a turn means."""

    def loose(form: CallForm) -> CallForm:
        if form.arguments or form.indent:
            return form
        return CallForm(*(text and parts.with_optional_spaces(text, format.more_tags) for text in form[:5]))  # type: ignore[arg-type]

    gap = parts.either(format.gap, "\n\n", "\n", "") if format.gap else ""
    return format._replace(forms=tuple(map(loose, format.forms)), gap=gap)


def opening_of(format: Format) -> str:
    """The text that marks where the calls begin: their first tag, or else their fixed prefix."""
    start = parts.PLACEHOLDER.split(format.forms[0].start)[0]
    return next((tag for tag in atoms(start, format.more_tags)[:1] if len(tag) > 1), start)


def repeated_thinking_end(format: Format) -> str:
    """A part for an optional second end of thinking.

    SmolLM3 may close its thinking twice before it answers. If the second tag is masked, it gives no answer.
    """
    return parts.optional("\n" + format.thinking.end) if format.thinking and format.gap else ""


def after_calls(format: Format, form: CallForm, may_repeat: bool = True) -> str:
    """A part for what may follow the last call.

    It allows the white space that separates calls, since a model that ends each call with a line break also
    writes one after its last.
    """
    between = parts.written(form.between or "") * (may_repeat and not form.end)
    space, ending = between.removesuffix(between.lstrip()), format.calls_ending or format.ending
    return parts.optional(space) * (not ending.startswith(space)) + parts.any_start_of(
        ending, format.more_tags
    )


@functools.lru_cache(maxsize=64)
def _skeleton(format: Format, tokens: tuple[str, ...], rules: TurnRules) -> DFA:
    """The DFA of a turn, in which one symbol stands for each call's name and arguments."""
    marks, thinking, anything = Marks(tokens), format.thinking, regex("(?s:.*)")

    def automaton_of(part: str) -> Automaton:
        return Automaton(determinize(parts.node_of(marks.text(part), marks), Budget()))

    # Free text must not contain a tag that starts or ends another part of the turn, even as plain characters.
    starts, preamble = [form.start for form in format.forms], format.preamble or ()
    others = [format.answer_start, format.calls_ending, format.ending, *(thinking[:2] if thinking else ())]
    reserved = tags_in([*starts, *preamble, *others], format.more_tags) + list(preamble[1:])
    reserved += [opening_of(format)] * (format.text != "instead")
    text = ~(until(*reserved) + anything) if reserved else anything

    turns = []
    if not rules.must_call:
        answer = automaton_of(format.answer_start) + text
        if format.text == "instead" and not format.answer_start:
            # Where calls are allowed, a model that opens a bracket means one, and is held to the format.
            opening = "".join(parts.written(starts[0]).split())[: 1 if rules.may_call else None]
            opening = opening[: None if len(atoms(starts[0], format.more_tags)[0]) == 1 else 0]
            if opening:
                answer -= regex("".join(rf"\s*{re.escape(character)}" for character in opening)) + anything
        turns.append(answer + automaton_of(parts.any_start_of(format.ending, format.more_tags)))
    for index, form in enumerate(format.forms if rules.may_call else ()):
        call = special(f"{_CALL}{index}") + automaton_of(form.call_end)
        most = 1 if form.between is None else rules.max_calls
        calls = (
            automaton_of(form.start)
            + call.repeat(1, most, sep=automaton_of(form.between or ""))
            + automaton_of(form.end)
        )
        if rules.text_with_calls and format.text != "instead":
            calls = text + calls + (text if format.text == "around" else literal(""))
        elif rules.text_with_calls and preamble:
            calls = (automaton_of(preamble[0]) + text + automaton_of(preamble[1])).optional() + calls
        turns.append(calls + automaton_of(after_calls(format, form, most != 1)))
    turn = automaton_of(format.gap) + functools.reduce(operator.or_, turns)
    if thinking and rules.thinking and thinking.prompt != "closes":
        thought = text + automaton_of(thinking.end + repeated_thinking_end(format))
        start = automaton_of(
            parts.optional(thinking.start) if thinking.prompt == "varies" else thinking.start
        )
        turn = (thought if thinking.prompt == "opens" else (start + thought).optional()) + turn
        # SmolLM3 may open a thought, answer in it and end. If that end is masked, it rambles on.
        if thinking.prompt != "opens" and thinking.end == THINKING[0].end and not rules.must_call:
            turn |= automaton_of(thinking.start) + text
    return to_dfa(turn)
