"""Works out which keyword or format an unknown word stands for, and whether that is beyond doubt."""

import difflib
import functools
import re
from typing import Any, NamedTuple

from jfsm.schema.languages.formats import FORMATS
from jfsm.schema.read import keywords


class Guess(NamedTuple):
    meant: str
    is_certain: bool  # whether the author can have meant nothing else


def _by_word(words_of: dict[str, str]) -> dict[str, str]:
    return {word: meant for meant, words in words_of.items() for word in words.split()}


def _normalised(word: str) -> str:
    return re.sub(r"[\W_]", "", word.lower())


# Other validators' words and those of draft 3, in lower case and without punctuation. None is enforced, since
# each has other meanings too: `max` on an array may bound its items, and `"constant": true` means read-only.
_SYNONYMS = _by_word(
    {
        "minimum": "min ge gte minvalue",
        "maximum": "max le lte maxvalue",
        "exclusiveMinimum": "gt exclusivemin",
        "exclusiveMaximum": "lt exclusivemax",
        "minLength": "minlen minsize",
        "maxLength": "maxlen maxsize length",
        "multipleOf": "divisibleby",
        "pattern": "regex regexp patterns",
        "enum": "enums choices options values allowed allowedvalues",
        "const": "constant",
        "items": "item",
        "uniqueItems": "unique",
        "properties": "fields props",
        "required": "requires",
        "allOf": "extends",
    }
)
_KEYWORDS = {_normalised(keyword): keyword for keyword in keywords.NAMES if not keyword.startswith("x-")}
_FORMATS = {_normalised(name): name for name in FORMATS}
_FORMAT_SYNONYMS = {"url": "uri", "guid": "uuid", "ipaddress": "ipv4", "ip": "ipv4", "timestamp": "date-time"}
# Up to this length, one changed letter often makes another real word: `const` and `cost`, `not` and `note`.
_SHORT_KEYWORD = 5

BOUNDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
}


def keyword_for(key: str, schema: dict[str, Any]) -> Guess | None:
    """The keyword that an unknown key probably stands for, such as `maxLength` for `max_length`.

    None if the schema already has that keyword, or the key's value is not valid for it.
    """
    if not (guess := _nearest_keyword(_normalised(key))):
        return None
    (meant, is_certain), value = guess, schema[key]
    if kind := keywords.only_type(schema):
        if (bound := bound_for(meant, kind)) and bound != meant:
            meant, is_certain = bound, False  # `maxlength` on an integer may count digits
        if meant == "uniqueItems" and kind != "array":  # of a database column, say
            return None
    if meant in schema or not keywords.asserts(meant, value):
        return None
    return Guess(meant, is_certain and (not meant.startswith("$") or value.startswith("#")))


def format_for(name: str) -> Guess | None:
    """The format that an unknown name stands for."""
    if not name or name in FORMATS:
        return None
    meant = _FORMATS.get(word := _normalised(name)) or _FORMAT_SYNONYMS.get(word)
    return Guess(meant, word in _FORMATS) if meant else None


def bound_for(keyword: str, kind: str) -> str | None:
    """The bound on the same side as `keyword` that applies to this type."""
    if kind in BOUNDS and any(keyword in pair for pair in BOUNDS.values()):
        return BOUNDS[kind][keyword.startswith("max")]
    return None


@functools.lru_cache(maxsize=1024)
def _nearest_keyword(word: str) -> Guess | None:
    known = _KEYWORDS | _SYNONYMS
    if word in known:
        return Guess(known[word], word in _KEYWORDS)
    if len(typos := [keyword for bare, keyword in _KEYWORDS.items() if _is_typo(word, bare)]) == 1:
        return Guess(typos[0], True)
    nearest = next(iter(difflib.get_close_matches(word, known, n=1, cutoff=0.85)), "")
    if nearest and nearest[0] == word[0] and abs(len(nearest) - len(word)) <= 2:
        return Guess(known[nearest], False)
    anagrams = (Guess(known[other], False) for other in known if sorted(other) == sorted(word))
    return next(anagrams, None) if len(word) > 3 else None


def _is_typo(word: str, keyword: str) -> bool:
    """Whether two letters side by side are swapped, or in a longer keyword, one is added, lost or changed."""
    if len(word) <= 3 or abs(len(word) - len(keyword)) > 1:
        return False
    at = next((at for at, pair in enumerate(zip(word, keyword, strict=False)) if pair[0] != pair[1]), None)
    if at is not None and word[at : at + 2][::-1] + word[at + 2 :] == keyword[at:]:
        return True
    if len(keyword) <= _SHORT_KEYWORD or at == 0:
        return False
    return (
        at is None or word[at + (len(word) >= len(keyword)) :] == keyword[at + (len(keyword) >= len(word)) :]
    )
