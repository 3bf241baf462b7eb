"""Constraints that are made from a text, and those from which tagged structures are built."""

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
    """Exactly this text.

    Example:
        >>> jfsm.literal("1.0") == jfsm.regex(r"1[.]0")
        True
    """
    return Automaton(text_dfa("`literal`", text))


def substring(text: str, *, by: Literal["words", "characters"] = "words") -> Automaton:
    """Any quotation from `text`: a run of its whole words, exactly as they stand there, that is not empty.

    A word is a run of letters, digits and underscores, or any other character but white space. In scripts
    without spaces, such as Chinese or Thai, each character is a word.

    Args:
        text: The document.
        by: With "characters", a quotation may begin and end anywhere.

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
    """The special token of this name, as a symbol beside the characters.

    Nothing else matches it: not its spelling as text, `.` or `~a`. `compile` looks the name up.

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
    """Any text up to and including the first of `ends` to be completed. Each is a string or a `special`.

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
