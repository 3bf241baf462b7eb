"""How values are written: as JSON, or as a chat template writes the arguments of a tool."""

import dataclasses
import functools
import json
from typing import NamedTuple

CONTROLS = "".join(map(chr, range(32)))


class Quoting(NamedTuple):
    """One way to write a string."""

    opener: str  # It may be empty.
    closer: str
    escapes: tuple[tuple[str, str], ...] = ()  # a character, and what is written in its place
    reserved: str = ""  # the characters that cannot be written
    # For a closer of several characters and no escapes: the end of the closer, which no string may contain.
    banned: str = ""
    # For JSON: whether escapes such as `\u00e9` are allowed too, where the string may have any character.
    any_escape: bool = False

    def spelled(self, text: str) -> str | None:
        """The text with its escapes and the closer, but no opener. None if it cannot be written."""
        if (
            self.escapes == JSON_STRING.escapes
        ):  # which also escapes lone surrogates, since UTF-8 cannot spell them
            return _json_string(text)[1:].encode("utf-8", "backslashreplace").decode()
        if any(c in self.reserved or "\ud800" <= c <= "\udfff" for c in text):
            return None
        spelled = text.translate(str.maketrans(dict(self.escapes))) + self.closer
        return None if self.banned and self.banned in spelled[:-1] else spelled


_json_string = json.encoder.encode_basestring
JSON_STRING = Quoting('"', '"', tuple((c, _json_string(c)[1:-1]) for c in '"\\' + CONTROLS))


class Brackets(NamedTuple):
    """The punctuation of an array or an object: `empty`, or `first` ENTRY `next` ENTRY … `last`."""

    empty: str
    first: str
    next: tuple[str, ...]  # any one of them
    last: str
    keys: tuple[Quoting, ...] = ()
    colon: tuple[str, ...] = ()  # any one of them follows a key's closer

    def indented(self, spaces: int, step: int = 2) -> "Brackets":
        """With each entry on a line of its own, unless `spaces` is 0."""
        if not spaces:
            return self
        line = "\n" + " " * spaces
        return self._replace(first=self.first + line, next=("," + line,), last=line[:-step] + self.last)

    @property
    def followers(self) -> str:
        """The characters that may follow an entry."""
        return self.next[0][:1] + self.last[:1].replace(self.next[0][:1], "")


@dataclasses.dataclass(frozen=True, eq=False)
class Notation:
    """The syntax of values.

    In its strings, a lone surrogate stands for a special token, given by `symbols`.
    """

    array: Brackets
    object: Brackets
    # The ways to quote a string. If there is no opener, the closer ends every value, and not only strings.
    strings: tuple[Quoting, ...] = (JSON_STRING,)
    # How each keyword is spelled, and its JSON equivalent, such as ("True", "true").
    words: tuple[tuple[str, str], ...] = tuple((word, word) for word in ("true", "false", "null"))
    inside: "Notation | None" = None  # the notation inside arrays and objects, if it differs
    symbols: tuple[tuple[str, int], ...] = ()
    labels: tuple[tuple[str, str], ...] = ()  # if any: the text before a value, for each of `Value.kinds`

    @functools.cached_property
    def unlabelled(self) -> "Notation":
        return dataclasses.replace(self, labels=())


@functools.cache
def json_notation(spaces: tuple[str, ...]) -> Notation:
    """JSON, with any one of `spaces` after each colon and comma."""
    comma, colon = (tuple(mark + space for space in spaces) for mark in ",:")
    return Notation(Brackets("[]", "[", comma, "]"), Brackets("{}", "{", comma, "}", (JSON_STRING,), colon))
