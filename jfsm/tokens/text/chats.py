"""Chat messages to ids, by the tokenizer's chat template."""

import bisect
import functools
import itertools
import operator
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jfsm._errors import Error
from jfsm.tokens.text.continuations import encode_continuations
from jfsm.tokens.text.control_tokens import escape_chat
from jfsm.tokens.text.encoding import tokenizer_of
from jfsm.tokens.text.escaped_text import encode_escaped
from jfsm.tokens.text.special_tokens import special_ids
from jfsm.tokens.vocabulary import Vocabulary

# Arguments of `apply_chat_template` that the template never sees. jfsm does their work itself.
_RESERVED = {
    "conversation",
    "max_length",
    "messages",
    "padding",
    "return_assistant_tokens_mask",
    "return_dict",
    "return_tensors",
    "sanitize_control_tokens",
    "tokenize",
    "tokenizer_kwargs",
    "truncation",
}
_ENDINGS = {"add_generation_prompt", "continue_final_message"}


def encode_chat(
    vocabulary: Vocabulary, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]
) -> list[int]:
    """Opens an assistant's turn, or leaves the last turn open if it is one. `options` may say otherwise."""
    tokenizer = tokenizer_of(vocabulary)
    if not options.get("chat_template", getattr(tokenizer, "chat_template", None)):
        raise Error("Chat messages need a tokenizer with a chat template, and this vocabulary has none.")
    if not hasattr(tokenizer, "apply_chat_template"):
        raise Error("Chat messages need a vocabulary that was read from a `transformers` tokenizer.")
    if reserved := sorted(_RESERVED & options.keys()):
        raise Error(f"`chat_options` cannot set {reserved[0]!r}: jfsm encodes and pads the chat itself.")
    if not all(isinstance(message, Mapping) for message in messages):
        raise Error("Each message of a chat must be a dict, such as {'role': 'user', 'content': 'Hi'}.")
    import jinja2  # Only chats need it.

    try:
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        names = _names_in(template)
        text = _write(tokenizer, *escape_chat(vocabulary, messages, options))
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise Error(f"The chat template refused these messages: {error}") from error
    if "chat_template" in options and "messages" not in names:
        raise Error(f"The chat template {template[:80]!r} is no template's name, and never reads `messages`.")
    for name in sorted(options.keys() - names - _ENDINGS - {"chat_template"}):
        if options[name] is not None:
            warnings.warn(f"`chat_options` has {name!r}, which this chat template never reads.", stacklevel=2)
    return encode_escaped(vocabulary, text, add_special_tokens=False)  # The template writes the start token.


def rest_of_chat(vocabulary: Vocabulary, chat: list[int], held: list[int]) -> list[int]:
    """The ids of a whole chat that come after `held`, which may spell its start in other tokens."""

    def symbols(ids: list[int]) -> list[int]:
        """Bytes, and negative numbers for special tokens."""
        return [symbol for id_ in ids for symbol in vocabulary.tokens[id_] or [~id_]]

    # A model may have spelled a special token's name as text, which its message now gives as that token.
    names = {id_: name for name, id_ in special_ids(vocabulary).items() if id_ not in vocabulary.eos_ids}
    whole: list[int] = []
    start, ends = symbols(held), [0]
    for id_ in chat:
        name = list(names.get(id_, b""))
        whole += name if name and start[len(whole) : len(whole) + len(name)] == name else symbols([id_])
        ends.append(len(whole))
    if whole[: len(start)] != start:
        same = sum(itertools.takewhile(bool, map(operator.eq, whole, start)))
        ours, theirs = (
            bytes(x for x in each[same:] if x >= 0)[:40].decode(errors="replace") for each in (whole, start)
        )
        raise Error(
            f"With a context, a chat must be the whole one, and begin with the context's text. The template "
            f"writes {ours!r} where the context has {theirs!r}. To `prefill` a chat without opening the "
            "assistant's turn, pass `chat_options={'add_generation_prompt': False}`."
        )
    first = bisect.bisect_left(ends, len(start))
    split = bytes(whole[len(start) : ends[first]])  # of a token that the context ends inside
    try:
        return (encode_continuations(vocabulary, [split.decode()])[0] if split else []) + chat[first:]
    except UnicodeDecodeError:
        raise Error("The context ends inside a character, so no chat can follow it.") from None


def _write(tokenizer: Any, messages: list[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
    last = messages[-1]
    # A call of a tool comes after the content, so that turn's text is over.
    is_open = last.get("role") == "assistant" and not last.get("tool_calls")
    goes_on = options.get("continue_final_message", is_open and not options.get("add_generation_prompt"))
    settings = {"add_generation_prompt": not goes_on, **options, "continue_final_message": goes_on}
    apply = functools.partial(tokenizer.apply_chat_template, tokenize=False, **settings)
    if not goes_on or isinstance(goes_on, str):  # A string names a field to continue, such as the reasoning.
        return apply(messages)
    # Templates trim the content, and transformers then trims the text, even into the turn's header.
    begun = _last_text(last.get("content"))
    if is_open and not begun.strip() and _is_only(last, begun):
        if not begun:
            return apply(messages[:-1], add_generation_prompt=True, continue_final_message=False)
        letter = "x" if isinstance(last["content"], str) else [{"type": "text", "text": "x"}]
        return apply([*messages[:-1], {**last, "content": letter}]).removesuffix("x") + begun
    text = apply(messages)
    return text.rstrip() + begun[len(begun.rstrip()) :] if begun.strip() else text


def _last_text(content: Any) -> str:
    """Content is a string, or a list of parts."""
    if isinstance(content, list | tuple):
        content = next((part["text"] for part in reversed(content) if "text" in part), "")
    return content if isinstance(content, str) else ""


def _is_only(message: Mapping[str, Any], text: str) -> bool:
    """Whether the message holds nothing else, such as reasoning."""
    alone = (text, [{"type": "text", "text": text}])
    return all(not value or value in alone for name, value in message.items() if name != "role")


@functools.lru_cache(maxsize=8)
def _names_in(template: str) -> frozenset[str]:
    import jinja2

    return frozenset(value for _, kind, value in jinja2.Environment().lex(template) if kind == "name")
