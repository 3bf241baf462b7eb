"""*Parts*: the fixed strings of a format, in which control characters stand for ids, numbers and choices.

For example, `f"{optional('<tag>')}call:{NUMBER}"` is a part that matches "<tag>call:0" and "call:12". One
part gives the text that jfsm writes (`written`), the regex that parses a turn (`pattern_of`), and the syntax
tree that constrains one (`node_of`).
"""

import functools
import hashlib
import re

from jfsm.automata import regex, to_dfa
from jfsm.automata.core.tree import Concat, Either, Node
from jfsm.tools.tags import Marks, atoms

# Placeholders for a call's id, its short id and its index. `NAME` is for a format that repeats the tool's
# name.
ID, SHORT_ID, NUMBER, NAME = "\0\1\2\3"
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
    """A part that matches any prefix of `text` that does not end inside a tag, the empty one included."""
    return functools.reduce(lambda rest, atom: optional(atom + rest), reversed(atoms(text, more_tags)), "")


def written(part: str, name: str = "", id_: str = "", number: int = 0) -> str:
    """The text of a part, with its placeholders filled in and the first option of each choice."""
    while _OPEN in part:
        part = _INNERMOST_CHOICE.sub(r"\1", part)
    return part.translate(str.maketrans({ID: id_, SHORT_ID: id_, NUMBER: str(number), NAME: name}))


def short_id(data: object) -> str:
    """An id for a call that has none. It has nine hexadecimal digits, which every template accepts."""
    return hashlib.sha256(ascii(data).encode()).hexdigest()[:9]


def pattern_of(part: str, name: str = "") -> str:
    """The part as a pattern for `re`, with a group for each id. `name` is the pattern to use for `NAME`."""
    meanings = {_OPEN: "(?:", _OR: "|", _CLOSE: ")", NAME: name, NUMBER: _PATTERNS[NUMBER]}
    meanings |= {id_: f"({_PATTERNS[id_]})" for id_ in (ID, SHORT_ID)}
    return "".join(meanings.get(piece, re.escape(piece)) for piece in PLACEHOLDER.split(part))


def node_of(marked: str, marks: Marks, name: str = "") -> Node:
    """The syntax tree of a part whose special tokens `marks` has already replaced."""
    choices: list[list[list[Node]]] = [[[]]]  # a stack of open choices, each with its options' items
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
    """Makes the white space beside a tag or JSON's punctuation optional."""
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
