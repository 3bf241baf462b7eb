"""Escapes the names of control tokens in messages, so that a message cannot end its turn or forge another.

`transformers` has `sanitize_control_tokens`, but not in 5.0. It also gives no string, misses the keys of
dicts and names that are split across parts, and escapes a developer's and a model's own markers.
"""

import dataclasses
import functools
import operator
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

from jfsm.tokens.pieces import backend_of
from jfsm.tokens.text.encoding import check_encodable, encoder_digest, require_tokenizer
from jfsm.tokens.text.escaped_text import ESCAPE, added_tokens_in
from jfsm.tokens.vocabulary import Vocabulary

_DEVELOPER_ROLES = ("system", "developer")
_MODEL_ROLES = ("assistant", "model")
_DATA_FIELDS = ("tool_calls", "tool_responses")  # of an assistant's message
_TAG = re.compile(r"[^\w\s].*\w.*[^\w\s]")  # such as <think> or [INST], and no word or run of spaces
_BARRED_TAG = re.compile(r"<[|｜].+[|｜]>")  # Templates also build these from pieces: '<|' + role + '|>'.


def escape_chat(
    vocabulary: Vocabulary,
    messages: Sequence[Mapping[str, Any]],
    options: Mapping[str, Any],
    tags: tuple[str, ...] = (),
) -> tuple[list[Mapping[str, Any]], Mapping[str, Any]]:
    """Returns the messages and the template's options with control tokens escaped, for `encode_escaped`.

    A system message is left as it is. An assistant's message keeps its markers, such as `<think>`. But the
    tokens that separate turns are escaped in it, since a model may have copied them from a user as text. In
    any other message, the names of all control tokens are escaped. `tags` count as markers even if the
    template does not write them.
    """
    tokenizer = require_tokenizer(vocabulary)
    template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
    controls, separators = _escapers(vocabulary, encoder_digest(vocabulary), template, tags)

    def escaped(message: Mapping[str, Any]) -> Mapping[str, Any]:
        if message.get("role") in _MODEL_ROLES:
            return {
                name: (controls if name in _DATA_FIELDS else separators).escape(value)
                for name, value in message.items()
            }
        return message if message.get("role") in _DEVELOPER_ROLES else controls.escape(message)

    if "documents" in options:
        options = {**options, "documents": controls.escape(options["documents"])}
    return list(map(escaped, messages)), options


class _Escaper:
    """Escapes the names of `tokens`, which are added tokens by id."""

    def __init__(self, tokenizer: Any, tokens: Mapping[int, Any]) -> None:
        names = [token.content for token in tokens.values()]
        self._tokenizer = tokenizer
        self._pattern = re.compile("|".join(map(re.escape, [*names, ESCAPE])))
        self._prefixes = {name[:size] for name in names for size in range(1, len(name))}
        self._longest = max(map(len, self._prefixes), default=0)
        normalizes = backend_of(tokenizer).normalizer is not None
        self._normalized = {id_ for id_, token in tokens.items() if normalizes and token.normalized}

    def escape(self, value: Any) -> Any:
        """Gives `value` itself if it holds no name, since a template may print or inspect any type."""
        if isinstance(value, str):
            return self._escape_text(value)
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, Mapping):
            items = list(value.items())
            escaped = self.escape(items)
            return value if escaped is items else dict(escaped)
        if isinstance(value, list | tuple):
            escaped = list(map(self.escape, value))
            if all(map(operator.is_, escaped, value)):
                return value
            return escaped if isinstance(value, list) else tuple(escaped)
        shown = as_data(value)
        escaped = self.escape(shown)
        return value if escaped is shown else escaped

    def _escape_text(self, text: str) -> str:
        starts = {match.start() for match in self._pattern.finditer(text)}
        # The next part may finish a name that this one begins, also after the template has trimmed both.
        end = len(text.rstrip())
        starts.update(i for i in range(max(end - self._longest, 0), end) if text[i:end] in self._prefixes)
        if self._normalized:  # NFKC, for one, reads a full-width bracket as "<".
            check_encodable(text)
            for id_, start, end in added_tokens_in(self._tokenizer, text):
                if id_ in self._normalized:
                    starts.add(end - len(text[start:end].lstrip()))
        if not starts:
            return text
        cuts = sorted(start + 1 for start in starts)
        return ESCAPE.join(text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True))


def as_data(value: Any) -> Any:
    """What a template can see of an object."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(type(value), "tolist") or isinstance(value, Set):
        return list(value) if isinstance(value, Set) else value.tolist()
    return value.model_dump() if hasattr(type(value), "model_dump") else str(value)


@functools.lru_cache(maxsize=8)
def _escapers(
    vocabulary: Vocabulary, digest: str, template: str, tags: tuple[str, ...]
) -> tuple[_Escaper, _Escaper]:
    """Returns an escaper of all control tokens, and one of only the tokens that separate turns.

    `digest` serves only as part of the cache's key.
    """
    tokenizer = require_tokenizer(vocabulary)
    added = backend_of(tokenizer).get_added_tokens_decoder()
    special = {id_ for id_ in added if id_ >= len(vocabulary) or vocabulary.tokens[id_] is None}
    controls = {
        id_: token
        for id_, token in added.items()
        if id_ in special or _is_markup(token.content, template + " ".join(tags))
    }
    between = _between_turns(tokenizer, template)
    separators = {
        id_: token for id_, token in controls.items() if id_ in vocabulary.eos_ids or token.content in between
    }
    return _Escaper(tokenizer, controls), _Escaper(tokenizer, separators)


def _is_markup(name: str, template: str) -> bool:
    """Whether an added token is a control token. Others, such as Gemma's `<table>`, are ordinary text."""
    is_written = name in template or name.replace("/", "", 1) in template
    return bool(_BARRED_TAG.fullmatch(name) or (is_written and _TAG.fullmatch(name.strip())))


def _between_turns(tokenizer: Any, template: str) -> str:
    """What the template writes from an assistant's text to the next user's."""
    import jinja2

    turns = ("user", "Hello"), ("assistant", f"{ESCAPE}1"), ("user", f"{ESCAPE}2")
    for content in (str, lambda text: [{"type": "text", "text": text}]):  # Some templates read only parts.
        chat = [{"role": role, "content": content(text)} for role, text in turns]
        try:
            text = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
        except (jinja2.TemplateError, TypeError, ValueError):
            continue
        if match := re.search(f"{ESCAPE}1(.*){ESCAPE}2", text, re.DOTALL):
            return match[1]
    return ""
