"""Writes chat messages as text with the tokenizer's template, and finds the part that a context lacks."""

import bisect
import contextlib
import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jfsm._errors import Error
from jfsm.tokens.text.continuations import encode_continuations
from jfsm.tokens.text.control_tokens import escape_chat
from jfsm.tokens.text.encoding import tokenizer_of
from jfsm.tokens.text.escaped_text import encode_escaped
from jfsm.tokens.text.special_tokens import named_ids, special_ids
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
_MOST_HEADER_TOKENS = 256  # from the text of one message to that of the next


Chat: TypeAlias = Sequence[Mapping[str, Any]]
Rewrite: TypeAlias = Callable[[Any, Mapping[str, Any]], tuple[Chat, Mapping[str, Any]]]


def check_chat(vocabulary: Vocabulary, messages: Chat, options: Mapping[str, Any]) -> str:
    """Checks the messages and the options, and returns the source of the template that will write them."""
    tokenizer = tokenizer_of(vocabulary)
    if not options.get("chat_template", getattr(tokenizer, "chat_template", None)):
        raise Error("Chat messages need a tokenizer with a chat template, and this vocabulary has none.")
    if not hasattr(tokenizer, "apply_chat_template"):
        raise Error("Chat messages need a vocabulary that was read from a `transformers` tokenizer.")
    if reserved := sorted(_RESERVED & options.keys()):
        raise Error(f"`chat_options` cannot set {reserved[0]!r}: jfsm encodes and pads the chat itself.")
    if not all(isinstance(message, Mapping) for message in messages):
        raise Error("Each message of a chat must be a dict, such as {'role': 'user', 'content': 'Hi'}.")
    with _template_errors():
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        names = _names_in(template)
    if "chat_template" in options and "messages" not in names:
        raise Error(f"The chat template {template[:80]!r} is no template's name, and never reads `messages`.")
    for name in sorted(options.keys() - names - _ENDINGS - {"chat_template", "tools"}):
        if options[name] is not None:
            warnings.warn(f"`chat_options` has {name!r}, which this chat template never reads.", stacklevel=2)
    return template


def write_chat(
    vocabulary: Vocabulary,
    messages: Chat,
    options: Mapping[str, Any],
    rewrite: Rewrite | None = None,
    tags: tuple[str, ...] = (),
) -> str:
    """Returns the chat as text for `encode_escaped`, with a new assistant's turn unless `is_continued`.

    `rewrite` gets the messages after they have been escaped. So the `tags` that it writes into them are
    encoded as tokens, while the same names in a user's text are not.
    """
    with _template_errors():
        escaped = escape_chat(vocabulary, messages, options, tags)
        return _write(tokenizer_of(vocabulary), *(rewrite(*escaped) if rewrite else escaped))


def is_continued(messages: Chat, options: Mapping[str, Any]) -> Any:
    """Whether the model goes on with the last message. A string names a field to continue."""
    return options.get(
        "continue_final_message", _is_open(messages[-1]) and not options.get("add_generation_prompt")
    )


def rest_of_chat(vocabulary: Vocabulary, chat: list[int], held: list[int]) -> list[int]:
    """Returns the ids of `chat` that follow the text of `held`, which may tokenise that text otherwise."""
    # A model may have spelled a special token's name as text, which its message now gives as that token.
    names = {id_: name for name, id_ in special_ids(vocabulary).items() if id_ not in vocabulary.eos_ids}
    whole: list[int] = []
    start, ends = _symbols(vocabulary, held), [0]
    for id_ in chat:
        name = list(names.get(id_, b""))
        whole += (
            name
            if name and start[len(whole) : len(whole) + len(name)] == name
            else _symbols(vocabulary, [id_])
        )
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


def rest_after_turn(
    vocabulary: Vocabulary, held: list[int], closing: str, rest: str, was_sampled: bool
) -> list[int] | None:
    """Returns the ids that continue a context, given the text `rest` that follows its last message.

    The context's tokens, `held`, may already have the start of `rest`, and that part is left out. `closing`
    is what the template writes after a chat's last message, such as `<|im_end|>`.

    A model may have stopped before `closing`, or ended with another token, as gpt-oss does with `<|return|>`
    for `<|end|>`. A message that was not sampled must have all of `closing`, or the result is None.
    """
    # After a letter, a tokenizer adds no space of its own.
    letter, closer, ids = (
        encode_escaped(vocabulary, "x" + text, add_special_tokens=False) for text in ("", closing, rest)
    )
    closer, ids = (rest_of_chat(vocabulary, each, letter) for each in (closer, ids))
    most = len(closer) + 1 if was_sampled else _MOST_HEADER_TOKENS
    end = _symbols(vocabulary, held[-_MOST_HEADER_TOKENS:])
    starts = [_symbols(vocabulary, ids[:count]) for count in range(min(most, len(ids)) + 1)]
    count = max(count for count, start in enumerate(starts) if end[len(end) - len(start) :] == start)
    if not was_sampled:
        return ids[count:] if ids[: len(closer)] == closer and count >= len(closer) else None
    if not count and held[-1] in vocabulary.eos_ids:
        tags = [n for n, id_ in enumerate(ids[: len(closer)], 1) if id_ in named_ids(vocabulary).values()]
        count = next((n for n in tags if ids[n - 1] in vocabulary.eos_ids), min(tags, default=0))
    return ids[count:]


def _symbols(vocabulary: Vocabulary, ids: list[int]) -> list[int]:
    """Returns the tokens' bytes, with the negative number `~id` for each special token."""
    return [symbol for id_ in ids for symbol in vocabulary.tokens[id_] or [~id_]]


@contextlib.contextmanager
def _template_errors() -> Iterator[None]:
    import jinja2  # Only chats need it.

    try:
        yield
    except Error:
        raise
    except (jinja2.TemplateError, RecursionError, TypeError, ValueError) as error:
        raise Error(f"The chat template refused these messages: {error}") from error


def _is_open(message: Mapping[str, Any]) -> bool:
    """Whether the model may continue this message. Tool calls follow the content, so they close it."""
    return message.get("role") == "assistant" and not message.get("tool_calls")


def _write(tokenizer: Any, messages: Chat, options: Mapping[str, Any]) -> str:
    last, goes_on = messages[-1], is_continued(messages, options)
    settings = {"add_generation_prompt": not goes_on, **options, "continue_final_message": goes_on}
    apply = functools.partial(tokenizer.apply_chat_template, tokenize=False, **settings)
    if not goes_on or isinstance(goes_on, str):
        return apply(messages)
    # Templates trim the content, and transformers then trims the text, even into the turn's header.
    begun = _last_text(last.get("content"))
    if _is_open(last) and not begun.strip() and _is_only(last, begun):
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
