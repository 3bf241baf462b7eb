"""Turns a format's syntax of arguments into a `Notation`, so that schemas hold alike in all formats."""

import functools

from jfsm._errors import UnsupportedError
from jfsm.grammars.values.forms import Value
from jfsm.grammars.values.notation import CONTROLS, JSON_STRING, Brackets, Notation, Quoting, json_notation
from jfsm.tools.formats import JSON_WORDS, PYTHON_WORDS, Arguments, CallForm
from jfsm.tools.tags import Marks, atoms, common_start

_MOST_INDENTED = 4  # levels of arguments that have a line for each entry. Deeper ones stand on one line.
_PYTHON_ESCAPES = {"'": r"\'", "\\": r"\\", "\n": r"\n", "\r": r"\r", "\t": r"\t"}
_PYTHON_STRING = Quoting(
    "'",
    "'",
    tuple(_PYTHON_ESCAPES.items()),
    "".join(each for each in CONTROLS if each not in _PYTHON_ESCAPES),
)


def closer_of(form: Arguments) -> tuple[str, str]:
    """What ends a string without escapes: white space, and then a tag or character that it cannot hold."""
    closer = form.quote or common_start(form.next_key, form.end)
    rest = closer.lstrip() or closer
    return closer.removesuffix(rest), "".join(atoms(rest)[:1])


def quotes_of(form: Arguments, is_nested: bool) -> list[tuple[str, bool]]:
    """The ways to write a string, each as a quote and whether it has backslash escapes."""
    if is_nested and form.nested != "bare":
        return [("'", True)] * (form.nested == "python") + [('"', True)]
    return [(form.quote, form.escapes), *[(quote, True) for quote in _other_quotes(form)]]


def _other_quotes(form: Arguments) -> str:
    """The second kind of quote, if there is one: a Python call may use both ' and "."""
    if form.quote == '"':
        return "'" * (form.escapes and form.nested == "python")
    return '"' * (form.quote == "'")


def words_of(form: Arguments, is_nested: bool) -> dict[str, str]:
    """Maps each spelling of true, false and null to JSON's. Outside nested JSON, Python's are allowed too."""
    if is_nested and form.nested == "json":
        return dict(zip(JSON_WORDS, JSON_WORDS, strict=True))
    # The order matters: items under `uniqueItems` may use only the first spelling.
    return dict(zip(form.words + JSON_WORDS + PYTHON_WORDS, JSON_WORDS * 3, strict=True))


def notation_of(marked: CallForm, marks: Marks) -> Notation:
    return _notation(marked.arguments, marked.indent, tuple(marks.symbol_of.items()))


def quoting_of(call: CallForm) -> Quoting:
    """How jfsm writes an argument that is a string."""
    return JSON_STRING if call.arguments is None else _quotings(call.arguments, is_nested=False)[0]


def check_writable(arguments: Value, call: CallForm) -> None:
    """Refuses a tool if every listed value of a required argument contains the text that closes a value."""
    if call.arguments and not call.arguments.escapes:
        quoting = quoting_of(call)

        def is_writable(value: Value) -> bool:
            return value.kinds != {"string"} or bool(value.strings or any(map(quoting.spelled, value.texts)))

        if not any(
            all(is_writable(v) for _, v, needed in each.members if needed) for each in arguments.objects
        ):
            raise UnsupportedError("All its valid arguments hold what closes a value in this format.")


@functools.lru_cache(maxsize=64)
def _notation(form: Arguments | None, indent: int, symbols: tuple[tuple[str, int], ...]) -> Notation:
    if form is None:
        json, strings = json_notation((" ", "")), (JSON_STRING._replace(any_escape=True),)
        notation = Notation(json.array, json.object, strings, symbols=symbols)
        for spaces in range(indent + 4 * (_MOST_INDENTED - 1), indent - 1, -4) if indent else ():
            array, braces = (brackets.indented(spaces, step=4) for brackets in (json.array, json.object))
            notation = Notation(array, braces, strings, inside=notation, symbols=symbols)
        return notation
    spaced = form.spaced
    json = json_notation((" " * spaced,))
    if form.nested == "bare":
        braces = json.object._replace(
            keys=(Quoting("", ":", reserved=":}" + CONTROLS),), colon=(" " * spaced,)
        )
    else:
        braces = json.object._replace(keys=_quotings(form, is_nested=True))

    def of_values(is_nested: bool, inside: Notation | None) -> Notation:
        words = tuple(words_of(form, is_nested).items())
        labels = () if is_nested else form.labels
        return Notation(json.array, braces, _quotings(form, is_nested), words, inside, symbols, labels)

    # As with `f()`, what ends a call without arguments must not begin a key.
    empty = form.none[len(form.first_key) :][:1] * form.none.startswith(form.first_key)
    keys = Quoting("", form.key_end[0], reserved=form.key_end[0] + empty + CONTROLS)
    closer = "" if form.quote else "".join(closer_of(form))  # It is then a part of each value.
    between, end = (text.removeprefix(closer) for text in (form.next_key, form.end))
    if not (between and end and (closer or form.quote)):
        raise UnsupportedError("In this format it is not clear where an argument ends.")
    call = Brackets(form.none, form.first_key, (between,), end, (keys,), (form.key_end[1:],))
    return Notation(json.array, call, inside=of_values(False, of_values(True, None)), symbols=symbols)


def _quotings(form: Arguments, is_nested: bool) -> tuple[Quoting, ...]:
    def unescaped(quote: str) -> Quoting:
        return Quoting(quote, quote or "".join(closer_of(form)), banned=closer_of(form)[1])

    return tuple(
        (JSON_STRING if quote == '"' else _PYTHON_STRING) if escapes else unescaped(quote)
        for quote, escapes in quotes_of(form, is_nested)
    )
