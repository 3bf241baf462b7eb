"""Constraints for literal text, quotations and special tokens, and `until`, which reads up to a tag."""

from typing import Literal

from jfsm._errors import Error, UnsatisfiableError
from jfsm.automata.algorithms.algebra import ALL_TEXT
from jfsm.automata.algorithms.determinize import determinize
from jfsm.automata.automaton import Automaton, checked_text, text_dfa, to_dfa
from jfsm.automata.core import specials
from jfsm.automata.core.budget import Budget, collector_paused
from jfsm.automata.core.charset import ANY
from jfsm.automata.core.tree import Chars, Concat, Either, Repeat, Without
from jfsm.automata.frontends.substrings import from_runs


def literal(text: str) -> Automaton:
    """Returns a constraint that accepts only this text. Use it to join fixed text to other constraints.

    Example:
        >>> jfsm.literal("1.0") == jfsm.regex(r"1[.]0")
        True
    """
    return Automaton(text_dfa("`literal`", text))


def substring(text: str, *, by: Literal["words", "characters"] = "words") -> Automaton:
    """Returns a constraint that accepts any quotation from `text`, exactly as it is written there.

    By default a quotation is a run of one or more whole words, and it neither begins nor ends with white
    space. A word is a run of letters, digits and underscores, or any other single character except white
    space. So `don` is a word of `don't`, and `3` is a word of `3.14`. In scripts that are written without
    spaces, such as Chinese and Thai, each character is a word.

    Time and memory grow linearly with the text. The default `limits` allow about a million characters, or
    100,000 when the constraint is a field of a JSON object.

    Args:
        text: The document to quote from.
        by: With "characters", a quotation may begin and end anywhere, even inside a word.

    Example:
        >>> quotation = jfsm.substring("The Eagle has landed.")
        >>> quotation.accepts("Eagle has"), quotation.accepts("Eagle has land")
        (True, False)
    """
    if by not in ("words", "characters"):
        raise Error(f'`by` must be "words" or "characters", not {by!r}.')
    text = checked_text("`substring`", text)
    if not (text := text.strip() if by == "words" else text):
        raise UnsatisfiableError("`substring` needs a text with something in it to quote.")
    with collector_paused():
        return Automaton(from_runs(text, by == "words", Budget()))


def special(name: str) -> Automaton:
    """Returns a constraint that accepts only the special token with this name.

    A special token is a symbol of its own, distinct from all characters. The characters of its name do not
    match it, and neither does `.` in a pattern or a complement `~a`. `explain` and diagrams write it as
    `‹name›`, and `Generation.text` leaves special tokens out.

    `compile` looks the name up in the tokenizer, and raises `Error` if it is not there. A `Vocabulary` that
    was made from a list of bytes has no names.

    The name may also be that of an added token that is not marked special, such as Qwen's `<tool_call>`. The
    constraint then allows that token only where it names it, and never as ordinary text.

    An end-of-text token ends the generation, so it can only come last in a constraint. If a constraint
    requires one, no other end-of-text token can take its place.

    Example:
        >>> call = jfsm.special("[TOOL_CALLS]") + jfsm.literal("now")
        >>> call.accepts([jfsm.special("[TOOL_CALLS]"), "now"]), call.accepts("[TOOL_CALLS]now")
        (True, False)
    """
    text_dfa("`special`", name)
    if not name:
        raise Error("`special` takes a token's name, such as '<|im_end|>', and this one is empty.")
    return Automaton(determinize(Chars(specials.of([specials.symbol_of(name)])), Budget()))


def until(*ends: str | Automaton) -> Automaton:
    """Returns a constraint that accepts any text up to and including the first occurrence of an end.

    Each of `ends` is a string or a result of `special`. If there are several, the text stops at whichever is
    completed first.

    Example:
        >>> thought = jfsm.until("</think>")
        >>> thought.accepts("Hm.</think>"), thought.accepts("Hm.</think> No.</think>")
        (True, False)
    """
    dfas = [to_dfa(end) if isinstance(end, Automaton) else text_dfa("An end of `until`", end) for end in ends]
    if not dfas or any(dfa.accepts("") for dfa in dfas):
        raise Error("`until` needs at least one end, and none may be empty.")
    ended = determinize(Concat((ALL_TEXT, Either(tuple(dfas)))), Budget())
    more = Repeat(Chars(ANY | specials.of(ended.specials)), 1)
    return Automaton(determinize(Without(ended, Concat((ended, more))), Budget()))
