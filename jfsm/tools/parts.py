"""The strings of a format, in which some control characters stand for an id, a number or a choice.

`f"{optional('<tag>')}call:{NUMBER}"` is a part that matches "<tag>call:0" and "call:12". The same part gives
the text that jfsm writes, the pattern that reads a turn, and the automaton that constrains one.
"""

import functools
import hashlib
import re

from jfsm.automata import regex, to_dfa
from jfsm.automata.core.tree import Concat, Either, Node
from jfsm.tools.tags import Marks, atoms

ID, SHORT_ID, NUMBER, NAME = "\0\1\2\3"  # of a call. `NAME` is for a format that writes the name again.
_OPEN, _OR, _CLOSE = "\4\5\6"
_PATTERNS = {
    ID: "[0-9A-Za-z_-]{1,40}",
    SHORT_ID: "[0-9A-Za-z]{9}",  # Mistral's templates take no other.
    NUMBER: "[0-9]{1,4}",
}
PLACEHOLDER = re.compile("([\0-\6])")
_INNERMOST_CHOICE = re.compile("\4([^\4-\6]*)[^\4\6]*\6")


def either(usual: str, *others: str) -> str:
    return _OPEN + _OR.join((usual, *others)) + _CLOSE


def optional(part: str) -> str:
    return either(part, "")


def any_start_of(text: str, more_tags: tuple[str, ...] = ()) -> str:
    """The text, or any shorter start of it that does not end inside a tag."""
    return functools.reduce(lambda rest, atom: optional(atom + rest), reversed(atoms(text, more_tags)), "")


def written(part: str, name: str = "", id_: str = "", number: int = 0) -> str:
    """With the first option of each choice."""
    while _OPEN in part:
        part = _INNERMOST_CHOICE.sub(r"\1", part)
    return part.translate(str.maketrans({ID: id_, SHORT_ID: id_, NUMBER: str(number), NAME: name}))


def short_id(data: object) -> str:
    """An id for a call that has none, which every template takes."""
    return hashlib.sha256(ascii(data).encode()).hexdigest()[:9]


def pattern_of(part: str, name: str = "") -> str:
    """For `re`, with a group for each id. `name` is a pattern too."""
    meanings = {_OPEN: "(?:", _OR: "|", _CLOSE: ")", NAME: name, NUMBER: _PATTERNS[NUMBER]}
    meanings |= {id_: f"({_PATTERNS[id_]})" for id_ in (ID, SHORT_ID)}
    return "".join(meanings.get(piece, re.escape(piece)) for piece in PLACEHOLDER.split(part))


def node_of(marked: str, marks: Marks, name: str = "") -> Node:
    choices: list[list[list[Node]]] = [[[]]]  # those that are open, each with the items of its options
    for piece in filter(None, PLACEHOLDER.split(marked.replace(NAME, name))):
        if piece == _OPEN:
            choices.append([[]])
        elif piece == _OR:
            choices[-1].append([])
        elif piece == _CLOSE:
            options = choices.pop()
            choices[-1][-1].append(Either(tuple(Concat(tuple(items)) for items in options)))
        else:
            choices[-1][-1].append(
                to_dfa(regex(_PATTERNS[piece])) if piece in _PATTERNS else marks.node(piece)
            )
    return Concat(tuple(choices[0][0]))


def with_optional_spaces(part: str, more_tags: tuple[str, ...]) -> str:
    """The white space beside a tag or JSON's punctuation may be left out."""
    units = [*atoms(part, more_tags), ""]
    result, space = "", ""
    for unit in units:
        if unit.isspace():
            space += unit
            continue
        after_mark = result.endswith(('":', '",', "},", "{", "[", "}", "]", ">"))
        result += optional(space) if space and (after_mark or unit[:1] in ("{", "}", "]", "<")) else space
        result, space = result + unit, ""
    return result
