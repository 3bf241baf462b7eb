"""Reads a `Format` off a chat template, by what it writes around the names and values of some probe calls."""

import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from jfsm._errors import UnsupportedError
from jfsm.tokens import Vocabulary, named_ids, special_ids, tokenizer_of
from jfsm.tools.formats import FORMATS, ID, JSON_WORDS, Arguments, Format, Thinking
from jfsm.tools.tags import atoms, common_start
from jfsm.tools.values import closer_of, readings

_QUESTION, _TEXT, _THOUGHT, _STRING = "Jq7question", "Jq7text", "Jq7thought", "Jq7string"
_NAME, _OTHER_NAME = "jq7_one", "jq7_second"
_KEY, _EARLIER_KEY, _NUMBER, _OTHER_NUMBER = "jq7_z", "jq7_a", 73191, 82461
_IDS = ("jq7id0000", "jq7id1111", "jq7id2222")
_AWKWARD = "a\n\\<&>b"
_NESTED = ([_STRING, True, {_KEY: [None, 1.5]}], {_EARLIER_KEY: _STRING, _KEY: {}})
_THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Probes.",
            "parameters": {
                "type": "object",
                "properties": {"value": {"type": "string", "description": "Any."}},
                "required": [],
            },
        },
    }
    for name in (_NAME, _OTHER_NAME)
]

Call = tuple[str, dict[str, Any]]


class _Unknown(Exception):
    """Says what the template does that no `Format` describes."""


def format_of(vocabulary: Vocabulary, options: Mapping[str, Any]) -> Format:
    tokenizer = tokenizer_of(vocabulary)
    which = f"The chat template of {getattr(tokenizer, 'name_or_path', '') or 'this tokenizer'}"
    names = ", ".join(FORMATS)
    advice = f"Give a format by name, as in `jfsm.tool_calls(tools, 'hermes')`. The names are {names}."
    if not hasattr(tokenizer, "apply_chat_template") or not options.get(
        "chat_template", tokenizer.chat_template
    ):
        raise UnsupportedError(
            f"The format of calls is read from a chat template, and there is none. {advice}"
        )
    try:
        return _Probe(vocabulary, options).format()
    except _Unknown as reason:
        raise UnsupportedError(
            f"{which} has no format of tool calls that jfsm knows: {reason}. {advice}"
        ) from None


def _split(text: str, *sentinels: object) -> list[str]:
    """What stands before, between and after them."""
    parts = []
    for sentinel in sentinels:
        before, found, text = text.partition(str(sentinel))
        if not found:
            raise _Unknown("it does not write a call's name and arguments, in that order")
        parts.append(before)
    return [*parts, text]


class _Probe:
    def __init__(self, vocabulary: Vocabulary, options: Mapping[str, Any]) -> None:
        self._vocabulary, self._options = vocabulary, {**options, "tools": _TOOLS, "tokenize": False}
        self._content: str | None = ""
        self._tags: tuple[str, ...] = ()
        self._prompt = self._write([], add_generation_prompt=True)
        if _NAME not in self._try([(_NAME, {})]):
            self._content = None  # Some templates write calls only for a message without any content.
            if _NAME not in self._try([(_NAME, {})]):
                self._content = ""
                self._turn([(_NAME, {})])  # for its error, if it has one
                raise _Unknown("it leaves out a message's `tool_calls`")
        seen = (
            self._prompt + self._try([(_NAME, {_KEY: _STRING}), (_OTHER_NAME, {})]) + self._try([(_NAME, {})])
        )
        names = (name.decode() for name in special_ids(vocabulary))
        self._tags = tuple(name for name in names if name in seen and atoms(name) != [name])

    def format(self) -> Format:
        head, after_answer = _split(self._turn([], content=_TEXT), _TEXT)
        thinking, gap, start = self._opening()
        if not start.strip():
            raise _Unknown("nothing marks the start of a call")
        format = self._calls(Format(start, thinking=thinking, gap=gap, more_tags=self._tags), after_answer)
        answer_start = self._past_thinking(head, thinking).lstrip()
        format = self._with_text(format._replace(answer_start=answer_start, needs_ids=self._needs_ids()))
        ending = "".join(self._tags_of(after_answer)[:1])
        if named_ids(self._vocabulary).get(ending) not in self._vocabulary.eos_ids:
            format = format._replace(ending=ending)
        known = (each.other_heads for each in FORMATS.values() if each.heads[0] == format.heads[0])
        return format._replace(other_heads=next(known, ()))

    def _write(self, messages: list[dict[str, Any]], add_generation_prompt: bool = False) -> str:
        """What follows the question."""
        chat = [{"role": "user", "content": _QUESTION}, *messages]
        options = self._options | {"add_generation_prompt": add_generation_prompt}
        try:
            text = tokenizer_of(self._vocabulary).apply_chat_template(chat, **options)
        except Exception as error:  # A template can raise whatever Python's operators do.
            raise _Unknown(f"it fails on a probe with {type(error).__name__}: {error}") from None
        return re.sub("|".join(_IDS), ID, text.rpartition(_QUESTION)[2])

    def _message(self, calls: list[Call], **fields: str) -> dict[str, Any]:
        listed = [
            {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
            for id_, (name, arguments) in zip(_IDS, calls, strict=False)
        ]
        return {"role": "assistant", "content": self._content, **fields} | (
            {"tool_calls": listed} if calls else {}
        )

    def _turn(self, calls: list[Call], **fields: str) -> str:
        return self._write([self._message(calls, **fields)])

    def _try(self, calls: list[Call], **fields: str) -> str:
        try:
            return self._turn(calls, **fields)
        except _Unknown:
            return ""

    def _tags_of(self, text: str) -> list[str]:
        return [atom for atom in atoms(text, self._tags) if len(atom) > 1]

    def _past_prompt(self, text: str) -> str:
        return text.removeprefix(common_start(self._prompt, text, self._tags))

    def _past_thinking(self, head: str, thinking: Thinking | None) -> str:
        """Many templates write an empty thought where a message has none."""
        head = self._past_prompt(head)
        return head.rpartition(thinking.end)[2] if thinking else head

    def _past_gap(self, head: str) -> str:
        """A space before a tag is no part of a call, which would otherwise go unseen without it."""
        return head.lstrip() if self._begins_with_tag(head.lstrip()) else head.lstrip("\n")

    def _begins_with_tag(self, text: str) -> bool:
        return bool(text) and len(atoms(text, self._tags)[0]) > 1

    def _opening(self) -> tuple[Thinking | None, str, str]:
        """The thinking, the white space after it, and all that stands before the first name."""
        head = _split(self._turn([(_NAME, {})]), _NAME)[0]
        source = str(self._options.get("chat_template", tokenizer_of(self._vocabulary).chat_template))
        # `transformers` may copy one field to another, so those that the template names come first.
        for field in sorted(_THINKING_FIELDS, key=lambda field: field not in source):
            if _THOUGHT in (text := self._try([(_NAME, {})], **{field: _THOUGHT})).partition(_NAME)[0]:
                before, after, _ = _split(text, _THOUGHT, _NAME)
                first_tag = Thinking("", "".join(self._tags_of(after)[:1]) or "\1")
                start = self._past_gap(self._past_thinking(head, first_tag))
                end = after.removesuffix(start)
                if end == after or not self._tags_of(end):
                    raise _Unknown("no tag ends its thinking")
                opener = self._past_prompt(before).rstrip("\n")
                thinking = Thinking(opener, end.strip(), field, "leaves" if opener.strip() else "opens")
                if self._prompt.rstrip().endswith(thinking.end) and not before.startswith(self._prompt):
                    thinking = thinking._replace(prompt="closes")
                if thinking.prompt != "leaves":  # The opener is in the prompt, and text must not repeat it.
                    thinking = thinking._replace(
                        start=self._tags_of(before)[-1] if self._tags_of(before) else ""
                    )
                return thinking, end[len(end.rstrip()) :], start
        # Older templates take thinking as part of the content, and drop it.
        if "</think>" in source:
            last = self._tags_of(self._prompt)[-1:]
            prompt: Any = "opens" if last == ["<think>"] else "closes" if last == ["</think>"] else "leaves"
            thinking = Thinking("<think>", "</think>", prompt=prompt)
            return thinking, "\n\n", self._past_gap(self._past_thinking(head, thinking))
        head = self._past_prompt(head)
        return None, head.removesuffix(self._past_gap(head)), self._past_gap(head)

    def _calls(self, format: Format, after_answer: str) -> Format:
        one: Call = (_NAME, {_KEY: _NUMBER})
        _, first_key, key_end, tail = _split(self._turn([one]), _NAME, _KEY, _NUMBER)
        ending = after_answer
        if not tail.endswith(ending):  # Calls end the turn by a tag of their own.
            last = "".join(self._tags_of(tail)[-1:])
            ending, format = tail[tail.rfind(last) :], format._replace(calls_ending=last)
        end = tail.removesuffix(ending)
        if _OTHER_NAME in (two := self._try([one, (_OTHER_NAME, {})])):
            joint = _split(two, _NUMBER, _OTHER_NAME)[1]
            shared = common_start(end, joint, self._tags)
            end, format = shared, format._replace(between=joint[len(shared) :], end=end[len(shared) :])
        if first_key.endswith("{'"):
            raise _Unknown("it takes a call's arguments only as a string")
        ending = format.end + ending

        def after_name(arguments: dict[str, Any]) -> str:
            return _split(self._turn([(_NAME, arguments)]), _NAME)[1].removesuffix(ending)

        def spelled(value: Any) -> str:
            text, before = after_name({_KEY: value}), first_key + _KEY + key_end
            if not text.startswith(before) or not text.endswith(end):
                raise _Unknown("what it writes around a value depends on the value")
            return text[len(before) : len(text) - len(end)]

        pairs = [(_KEY, _NUMBER), (_EARLIER_KEY, _OTHER_NUMBER)]
        both = after_name(dict(pairs))
        sorts_keys = both.find(_EARLIER_KEY) < both.find(_KEY)
        parts = _split(both, *itertools.chain(*(sorted(pairs) if sorts_keys else pairs)))
        form = Arguments(after_name({}), first_key, key_end, parts[2], end)
        if parts != [first_key, key_end, form.next_key, key_end, end] or not all(form[:5]):
            raise _Unknown("it does not write every argument alike")
        if any(sentinel in part for part in (*form[:5], *format[:5]) for sentinel in (_NAME, _KEY) if part):
            raise _Unknown("it writes a name twice")
        if format.between is not None and len({*self._turn([one] * 3).split(_NAME)[1:3]}) > 1:
            raise _Unknown("it numbers its calls")
        form, spaced = _with_values(form, spelled)
        return _with_arguments(format._replace(spaced=spaced, sorts_keys=sorts_keys), form)

    def _with_text(self, format: Format) -> Format:
        text = self._try([(_NAME, {})], content=_TEXT)
        if format.answer_start:
            return format._replace(text="instead")
        if _TEXT in text.partition(_NAME)[2]:
            return format._replace(text="around")
        gap = text.partition(_TEXT)[2].partition(format.start)[0]
        if _TEXT in text and _NAME in text and not gap.strip():
            return format._replace(text_gap=gap)
        is_bare = format.start.lstrip()[0] in "{[" and not self._begins_with_tag(format.start)
        return format._replace(text="instead" if is_bare else "before")

    def _needs_ids(self) -> bool:
        """Whether a chat with the tools' results is any different without them."""
        for count in 2, 1:
            message = self._message([(name, {}) for name in (_NAME, _OTHER_NAME)[:count]])
            results = [{"role": "tool", "tool_call_id": id_, "content": _TEXT} for id_ in _IDS[:count]]
            try:
                whole = self._write([message, *results])
            except _Unknown:
                continue
            for call in message["tool_calls"]:
                del call["id"]
            try:
                return ID in whole or self._write([message, *results]) != whole
            except _Unknown:
                return True
        return False


def _with_values(form: Arguments, spelled: Callable[[Any], str]) -> tuple[Arguments, bool]:
    """With how values are spelled, and whether lists and objects have spaces."""
    quote, closing = _split(spelled(_STRING), _STRING)
    inside = spelled(_AWKWARD).removeprefix(quote).removesuffix(quote)
    escapes = quote in ("'", '"') and inside == json.dumps(_AWKWARD)[1:-1]
    form = form._replace(quote=quote, escapes=escapes, words=tuple(map(spelled, (True, False, None))))
    if quote != closing or not (escapes or (inside == _AWKWARD and closer_of(form)[1])):
        raise _Unknown(f"it writes the string {_AWKWARD!r} as {spelled(_AWKWARD)!r}")
    if not all(word.isalpha() for word in form.words) or len(set(form.words)) < len(JSON_WORDS):
        raise _Unknown(f"it writes true, false and null as {form.words}")
    texts = [(spelled(value), json.dumps(value, separators=(",", ":"))) for value in _NESTED]
    notations: Any = ("json", "python", "bare") if quote else ("json", "python")
    for nested, spaced in itertools.product(notations, (True, False)):
        form = form._replace(nested=nested)
        if all((compact, len(text)) in readings(text, 0, form, spaced) for text, compact in texts):
            return form, spaced
    raise _Unknown(f"it writes the list {_NESTED[0]} as {texts[0][0]!r}")


def _with_arguments(format: Format, form: Arguments) -> Format:
    """One JSON object needs no rewriting."""
    space, name_end, call_end = " " * format.spaced, form.first_key[:-2], form.end[1:]
    as_json = (f"{name_end}{{}}{call_end}", name_end + '{"', f'":{space}', f',{space}"', "}" + call_end)
    if form == Arguments(*as_json, quote='"', escapes=True):
        return format._replace(name_end=name_end, call_end=call_end)
    if any(ID in part for part in form[:5]):
        raise _Unknown("it writes a call's id among arguments that are not JSON")
    return format._replace(arguments=form)
