"""Infers a model's `Format` from its chat template.

The template is rendered on *probes*: messages whose names and values are unique strings. If a call of
`jq7_one` comes out as `<tool_call>{"name": "jq7_one", ...`, then whatever precedes the name is how a call
starts. More probes find the text between arguments and between calls, the quotes, and the thinking tags.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jfsm._errors import UnsupportedError
from jfsm.tokens import Vocabulary, encoder_digest, named_ids, special_ids, tokenizer_of
from jfsm.tools import parts
from jfsm.tools.formats import FORMATS, JSON_WORDS, SIGNS, THINKING, Arguments, CallForm, Format, Thinking
from jfsm.tools.tags import atoms, common_end, common_start
from jfsm.tools.templates import (
    IDS,
    KEY,
    NAMES,
    QUESTION,
    TEXT,
    THOUGHT,
    VALUE,
    Call,
    Template,
    TemplateFailed,
)
from jfsm.tools.values import closer_of, parses

_STRING, _EARLIER_KEY, _OTHER_VALUE = "Jq7string", "jq7_a", 82461
_STRING_WITH_ESCAPES = "a\n\\<&>b"
_NESTED = ([_STRING, True, {KEY: [None, 1.5]}], {_EARLIER_KEY: _STRING, KEY: {}})
_KINDS: dict[str, Any] = {"true": True, "false": False, "null": None, "array": [], "object": {}}
_SMALL_NUMBER = re.compile(r"(?<![\w.])[0-3](?![\w.])")
_BARE_CALL: Call = (NAMES[0], {})


class Probed(NamedTuple):
    template: Template
    format: Format | None
    reason: str  # why `format` is None, if it is
    # Whether the template writes calls in that format. If not, jfsm writes them into the message's content.
    writes_calls: bool


class _UnknownFormat(Exception):
    """The template does something that no `Format` can describe. The message says what."""


def has_template(vocabulary: Vocabulary, options: Mapping[str, Any]) -> bool:
    tokenizer = tokenizer_of(vocabulary)
    return hasattr(tokenizer, "apply_chat_template") and bool(
        options.get("chat_template", tokenizer.chat_template)
    )


def format_of(vocabulary: Vocabulary, options: Mapping[str, Any]) -> Format:
    which = (
        f"The chat template of {getattr(tokenizer_of(vocabulary), 'name_or_path', '') or 'this tokenizer'}"
    )
    names = ", ".join(FORMATS)
    advice = f"Give a format by name, as in `jfsm.tool_calls(tools, 'hermes')`. The names are {names}."
    if not has_template(vocabulary, options):
        raise UnsupportedError(
            f"The format of calls is read from a chat template, and there is none. {advice}"
        )
    _, format, reason, _ = probed(vocabulary, options)
    if format is None:
        raise UnsupportedError(f"{which} has no format of tool calls that jfsm knows: {reason}. {advice}")
    return format


def probed(vocabulary: Vocabulary, options: Mapping[str, Any]) -> Probed:
    """Probes the vocabulary's chat template under these options. The latest results are cached."""
    settings = _Settings((name, value) for name, value in options.items() if name != "tools")
    return _probed(
        vocabulary, encoder_digest(vocabulary), str(tokenizer_of(vocabulary).chat_template), settings
    )


class _Settings(dict[str, Any]):
    """Options of a template, as the key of a cache."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


@functools.lru_cache(maxsize=16)
def _probed(vocabulary: Vocabulary, digest: str, source: str, settings: _Settings) -> Probed:
    """`digest` and `source` are not used. They are there to be a part of the cache's key."""
    template = Template(vocabulary, settings)
    try:
        probe = _Probe(template)
    except TemplateFailed as reason:
        return Probed(template, None, str(reason), False)
    try:
        return Probed(template, probe.format(), "", True)
    except (_UnknownFormat, TemplateFailed) as reason:
        source = template.source.replace("\\'", "'")
        for name, sign in SIGNS.items():
            if all(text in source for text in sign):
                return Probed(template, probe.with_thinking(FORMATS[name]), "", probe.writes(FORMATS[name]))
        return Probed(template, None, str(reason), template.shows_calls)


def _split(text: str, *sentinels: object) -> list[str]:
    """The texts before, between and after the sentinels, which must all occur in this order."""
    parts = []
    for sentinel in sentinels:
        before, found, text = text.partition(str(sentinel))
        if not found:
            raise _UnknownFormat("it does not write a call's name and arguments, in that order")
        parts.append(before)
    return [*parts, text]


class _Probe:
    def __init__(self, template: Template) -> None:
        self._template, self._is_numbered, self._id = template, False, parts.ID
        self._prompt = self._write([], opens_turn=True)
        seen = (
            self._prompt + self._try([(NAMES[0], {KEY: _STRING}), (NAMES[1], {})]) + self._try([_BARE_CALL])
        )
        seen += self._try([], content=TEXT)
        names = (name.decode() for name in special_ids(template.vocabulary))
        self._tags = tuple(name for name in names if name in seen and atoms(name) != [name])

    def format(self) -> Format:
        if not self._template.shows_calls:
            self._turn([(NAMES[0], {KEY: VALUE})])  # for its error, if it has one
            raise _UnknownFormat("it does not write a message's `tool_calls`, with names and arguments")
        with_long_id = self._template.exchange()
        with_long_id[1]["tool_calls"][0]["id"] = with_long_id[2]["tool_call_id"] = "call_" + IDS[0]
        self._id = parts.ID if self._template.try_render(with_long_id[:2]) else parts.SHORT_ID
        self._is_numbered = not self._writes_calls_alike()

        head, after_answer = _split(self._turn([], content=TEXT), TEXT)
        thinking, gap, start = self._opening()
        answer_start = self._past_thinking(head, thinking)
        gap = gap or " " * (answer_start == " ")  # as under SentencePiece, where a turn begins with a space
        answer_start = answer_start.lstrip() if start == start.lstrip() else answer_start.lstrip("\n")
        if not (start + answer_start).strip():
            raise _UnknownFormat("nothing marks the start of a call")
        ending = self._before_eos(after_answer)
        form, calls_ending, sorts_keys = self._calls(start, after_answer)
        format = Format(
            (form,),
            sorts_keys,
            answer_start=answer_start,
            thinking=thinking and self._checked_after_result(thinking),
            gap=gap,
            calls_ending=calls_ending,
            ending=ending,
            id=self._id * self._template.needs_ids,
            more_tags=tuple(tag for tag in self._tags if not self._is_end(tag)),
        )
        if not self._writes_later_turns(form):
            raise _UnknownFormat("it writes the calls of a later turn differently")
        return _with_known_forms(self._with_text(format))

    def with_thinking(self, format: Format) -> Format:
        thinking = self._thinking_in_source()
        return (
            format._replace(thinking=self._checked_after_result(thinking), gap="\n\n") if thinking else format
        )

    def writes(self, format: Format) -> bool:
        """Whether the template writes calls in that format."""
        form = format.forms[0]
        whole = re.compile(
            f"{parts.pattern_of(form.start)}.*{parts.pattern_of(form.call_end + form.end)}", re.S
        )
        return bool(whole.search(self._try([_BARE_CALL]))) and self._writes_later_turns(form)

    def _write(self, messages: list[dict[str, Any]], opens_turn: bool = False) -> str:
        """Renders a question and then `messages`, and returns the text after the question.

        Ids, repeated names and the numbers of calls are replaced by the placeholders of `parts.py`.
        """
        text = self._template.render([{"role": "user", "content": QUESTION}, *messages], opens_turn)
        text = re.sub("|".join(IDS), self._id, text.rpartition(QUESTION)[2])
        for name in NAMES:
            before, first, after = text.partition(name)
            text = before + first + after.replace(name, parts.NAME)
        return _SMALL_NUMBER.sub(parts.NUMBER, text) if self._is_numbered else text

    def _turn(self, calls: list[Call], **fields: Any) -> str:
        return self._write([self._template.message(calls, **fields)])

    def _try(self, calls: list[Call], **fields: Any) -> str:
        try:
            return self._turn(calls, **fields)
        except TemplateFailed:
            return ""

    def _writes_calls_alike(self) -> bool:
        """Whether the same text follows the first and the second of three calls."""
        three = self._try([(name, {KEY: VALUE}) for name in NAMES])
        return NAMES[2] not in three or len({*_split(three, *NAMES)[1:3]}) == 1

    def _writes_later_turns(self, form: CallForm) -> bool:
        chat = [*self._template.exchange(), self._template.message([(NAMES[1], {})])]
        later = self._template.try_render(chat).partition(QUESTION)[2].partition(NAMES[0])[2]
        return not later or bool(re.search(parts.pattern_of(form.start.lstrip()) + NAMES[1], later))

    def _tags_of(self, text: str) -> list[str]:
        return [atom for atom in atoms(text, self._tags) if len(atom) > 1]

    def _is_end(self, atom: str) -> bool:
        return named_ids(self._template.vocabulary).get(atom) in self._template.vocabulary.eos_ids

    def _before_eos(self, text: str) -> str:
        """The text up to its first end-of-text token, or all of it if it has none."""
        return "".join(itertools.takewhile(lambda atom: not self._is_end(atom), atoms(text, self._tags)))

    def _past_prompt(self, text: str) -> str:
        return text.removeprefix(common_start(self._prompt, text, self._tags))

    def _past_thinking(self, head: str, thinking: Thinking | None) -> str:
        """The text after the prompt and any thinking. Many templates write even an empty thought."""
        head = self._past_prompt(head)
        return head.rpartition(thinking.end)[2] if thinking else head

    def _past_gap(self, head: str) -> str:
        """Strips the white space before a call. A space before a tag goes too, since a model may omit it."""
        return head.lstrip() if self._begins_with_tag(head.lstrip()) else head.lstrip("\n")

    def _begins_with_tag(self, text: str) -> bool:
        return bool(text) and len(atoms(text, self._tags)[0]) > 1

    def _opening(self) -> tuple[Thinking | None, str, str]:
        """Returns the thinking, the white space after it, and the text before the first tool's name."""
        head = _split(self._turn([_BARE_CALL]), NAMES[0])[0]
        if (field := self._template.thinking_field) is None:
            head = self._past_thinking(head, thinking := self._thinking_in_source())
            gap = head.removesuffix(self._past_gap(head))
            return thinking, gap or "\n\n" * bool(thinking), self._past_gap(head)
        before, after, _ = _split(
            self._turn([_BARE_CALL], **self._template.thinking(field)), THOUGHT, NAMES[0]
        )
        answer = self._try([], **{"content": TEXT} | self._template.thinking(field, TEXT))
        # The thinking's closer is the text that follows a thought both before an answer and before a call.
        shared = common_start(after, answer.partition(THOUGHT)[2], self._tags).strip()
        closers = (shared * bool(self._tags_of(shared)), *self._tags_of(after)[:1])
        closer = next((each for each in closers if each and each in self._past_prompt(head)), "\7")
        start = self._past_gap(self._past_thinking(head, Thinking("", closer)))
        end = after.removesuffix(start)
        if (start and end == after) or not self._tags_of(end):
            raise _UnknownFormat("no tag ends its thinking")
        opener = self._past_prompt(before).rstrip("\n")
        thinking = Thinking(opener, end.strip(), field, "leaves" if opener.strip() else "opens")
        if self._prompt.rstrip().endswith(thinking.end) and not before.startswith(self._prompt):
            thinking = thinking._replace(prompt="closes")
        if thinking.prompt != "leaves":  # The opener is in the prompt, and text must not repeat it.
            tag = "".join(self._tags_of(before)[-1:])
            thinking = thinking._replace(start=before[before.rfind(tag) :].rstrip())
        return thinking, end[len(end.rstrip()) :], start

    def _thinking_in_source(self) -> Thinking | None:
        """Finds known thinking tags in the template's source.

        Older templates take the thinking as a part of the content, and mostly drop it, so no probe shows it.
        """
        for thinking in THINKING:
            if thinking.end in self._template.source:
                states: dict[str, Any] = {thinking.start: "opens", thinking.end: "closes"}
                state: Any = next(
                    (states[each] for each in states if self._prompt.rstrip().endswith(each)), "leaves"
                )
                return thinking._replace(prompt=state)
        return None

    def _checked_after_result(self, thinking: Thinking) -> Thinking:
        """Corrects `thinking.prompt` if the prompt after a tool's result ends differently from the first."""
        later = self._template.try_render(self._template.exchange(), opens_turn=True).rstrip()
        if later and later.endswith(thinking.start.strip()) != (thinking.prompt == "opens"):
            return thinking._replace(prompt="varies")
        is_left = thinking.prompt == "closes" and later and not later.endswith(thinking.end)
        return thinking._replace(prompt="leaves") if is_left else thinking

    def _calls(self, start: str, after_answer: str) -> tuple[CallForm, str, bool]:
        """Returns the form of calls, the text after the last call, and whether the template sorts keys."""
        one: Call = (NAMES[0], {KEY: VALUE})
        _, first_key, key_end, tail = _split(self._turn([one]), NAMES[0], KEY, VALUE)
        # Text that also follows a plain answer ends the turn, and is not a part of the call. The same goes
        # for a tag that takes its place after a call.
        shared, closed = common_end(tail, after_answer, self._tags), self._before_eos(tail)
        if self._tags_of(shared):
            closed = self._before_eos(tail.removesuffix(shared))
        elif closed == tail and self._tags_of(after_answer):
            closed = closed.rstrip().removesuffix("".join(self._tags_of(closed)[-1:]))
        end, between, last = closed.rstrip(), None, ""
        ending = tail.removeprefix(end)
        if NAMES[1] in (two := self._try([one, (NAMES[1], {})])):
            joint = _split(two, VALUE, NAMES[1])[1]
            shared = common_start(end, joint, self._tags).rstrip()
            end, between, last = shared, joint[len(shared) :], end[len(shared) :]
        name_end = re.match("(?s)(.*[\0-\6])?", first_key)[0]  # type: ignore[index]
        if not self._writes_calls_alike():
            raise _UnknownFormat("it does not write every call alike")

        def after_name(arguments: dict[str, Any]) -> str:
            text = _split(self._turn([(NAMES[0], arguments)]), NAMES[0])[1]
            return text.removeprefix(name_end).removesuffix(last + ending)

        form, sorts_keys = _arguments_of(
            after_name, first_key.removeprefix(name_end), key_end, end, self._tags
        )
        call = _with_arguments(CallForm(start, name_end, between=between, end=last), form)
        return call, self._before_eos(ending), sorts_keys

    def _with_text(self, format: Format) -> Format:
        """Fills in where text may stand in a turn with calls."""
        text, start = self._try([_BARE_CALL], content=TEXT), format.forms[0].start
        before, _, after = text.partition(NAMES[0])
        head, is_before, gap = before.removesuffix(start).partition(TEXT)
        if format.answer_start:
            head = self._past_thinking(head, format.thinking)
            is_thought = format.thinking and format.thinking.start.strip() == head.strip()
            has_preamble = is_before and gap.strip() and not is_thought
            return format._replace(text="instead", preamble=(head, gap) if has_preamble else None)
        if TEXT in self._before_eos(after):
            return format._replace(text="around")
        if is_before and after and not gap.strip():
            return format._replace(text_gap=gap)
        is_bare = start.lstrip()[0] in "{[" and not self._begins_with_tag(start)
        return format._replace(text="instead" if is_bare else "before")


def _arguments_of(
    after_name: Callable[[dict[str, Any]], str], first_key: str, key_end: str, end: str, tags: tuple[str, ...]
) -> tuple[Arguments, bool]:
    """Infers the syntax of arguments, and whether their keys are sorted.

    `after_name` renders some arguments. `first_key`, `key_end` and `end` are the texts that were seen around
    a single argument whose value is a number.
    """
    pairs = [(KEY, VALUE), (_EARLIER_KEY, _OTHER_VALUE)]
    both = after_name(dict(pairs))
    sorts_keys = both.find(_EARLIER_KEY) < both.find(KEY)
    found = _split(both, *itertools.chain(*(sorted(pairs) if sorts_keys else pairs)))
    form = Arguments(after_name({}), first_key, key_end, found[2], end)
    if found != [first_key, key_end, form.next_key, key_end, end] or not all(form[:5]):
        raise _UnknownFormat("it does not write every argument alike")
    if any(KEY in part or parts.NAME in part for part in form[:5]):
        raise _UnknownFormat("it writes a name again after the arguments have begun")

    if not (of_string := _split(after_name({KEY: _STRING}), KEY, _STRING)[1]).startswith(key_end):
        # The template writes each value's type before it. A label ends as that of a number does.
        shared, mark = common_start(key_end, of_string, tags), atoms(key_end, tags)[-1]
        texts = {kind: _split(after_name({KEY: value}), KEY + shared)[1] for kind, value in _KINDS.items()}
        texts |= {"number": key_end.removeprefix(shared), "string": of_string.removeprefix(shared)}
        labels = tuple((kind, text.partition(mark)[0] + mark) for kind, text in texts.items())
        form = form._replace(key_end=shared, labels=labels)

    def spelled(value: Any) -> str:
        text, before = after_name({KEY: value}), first_key + KEY + form.key_end
        if not text.startswith(before) or not text.endswith(end):
            raise _UnknownFormat("what it writes around a value depends on the value")
        text = text[len(before) : len(text) - len(end)]
        return next((text.removeprefix(label) for _, label in form.labels if text.startswith(label)), text)

    return _with_values(form, spelled), sorts_keys


def _with_values(form: Arguments, spelled: Callable[[Any], str]) -> Arguments:
    """Fills in how values are written: the quotes, the escapes, the keywords and the nested syntax."""
    quote, closing = _split(spelled(_STRING), _STRING)
    inside = spelled(_STRING_WITH_ESCAPES).removeprefix(quote).removesuffix(quote)
    escapes = quote in ("'", '"') and inside == json.dumps(_STRING_WITH_ESCAPES)[1:-1]
    form = form._replace(quote=quote, escapes=escapes, words=tuple(map(spelled, (True, False, None))))
    if quote != closing or not (escapes or (inside == _STRING_WITH_ESCAPES and closer_of(form)[1])):
        raise _UnknownFormat(
            f"it writes the string {_STRING_WITH_ESCAPES!r} as {spelled(_STRING_WITH_ESCAPES)!r}"
        )
    if not all(word.isalpha() for word in form.words) or len(set(form.words)) < len(JSON_WORDS):
        raise _UnknownFormat(f"it writes true, false and null as {form.words}")
    texts = [(spelled(value), json.dumps(value, separators=(",", ":"))) for value in _NESTED]
    notations: Any = ("json", "python", "bare") if quote else ("json", "python")
    for nested, spaced in itertools.product(notations, (True, False)):
        form = form._replace(nested=nested, spaced=spaced)
        if all((compact, len(text)) in parses(text, 0, form._replace(labels=())) for text, compact in texts):
            return form
    raise _UnknownFormat(f"it writes the list {_NESTED[0]} as {texts[0][0]!r}")


def _with_arguments(call: CallForm, form: Arguments) -> CallForm:
    """Puts the syntax of arguments into a call's form.

    If it is just one JSON object, `arguments` stays None.
    """
    space, name_end, call_end = " " * form.spaced, form.first_key[:-2], form.end[1:]
    as_json = (f"{name_end}{{}}{call_end}", name_end + '{"', f'":{space}', f',{space}"', "}" + call_end)
    if form == Arguments(*as_json, quote='"', escapes=True, spaced=form.spaced):
        return call._replace(name_end=call.name_end + name_end, call_end=call_end)
    if any(map(parts.PLACEHOLDER.search, form[:5])):
        raise _UnknownFormat("it writes a call's id among arguments that are not JSON")
    return call._replace(arguments=form)


def _with_known_forms(format: Format) -> Format:
    """If the format's form is that of a named format, adds the other forms of that one.

    A template writes only one form, but the model's maker may document several, and the model may write any.
    """

    def is_like(known: CallForm, own: CallForm) -> bool:
        return known[4:] == own[4:] and all(
            part == text
            or (part and text and re.fullmatch(parts.pattern_of(part), parts.written(text, id_=IDS[0])))
            for part, text in zip(known[:4], own[:4], strict=True)
        )

    for known in FORMATS.values():
        if is_like(known.forms[0], format.forms[0]):
            ending, id_ = format.calls_ending or known.calls_ending, known.id or format.id
            return format._replace(forms=known.forms, preamble=known.preamble, calls_ending=ending, id=id_)
    return format
