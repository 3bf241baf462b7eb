"""How a model writes its turn, as data."""

from typing import Literal, NamedTuple

ID = "\0"  # stands for a call's id
ID_PATTERN = "[0-9A-Za-z]{9}"  # Mistral's templates take no other
JSON_WORDS = ("true", "false", "null")
PYTHON_WORDS = ("True", "False", "None")


class Arguments(NamedTuple):
    """Those that are not one JSON object: `none`, or `first_key` KEY `key_end` VALUE `next_key` … `end`."""

    none: str
    first_key: str
    key_end: str
    next_key: str
    end: str
    quote: str = ""  # around an argument that is a string
    escapes: bool = False  # whether a backslash escapes in it
    words: tuple[str, ...] = JSON_WORDS
    # Inside lists and objects. "python" has both quotes and all the words, and "bare" has unquoted keys.
    nested: Literal["json", "python", "bare"] = "json"


class Thinking(NamedTuple):
    start: str
    end: str
    field: str = "reasoning_content"  # of the message
    prompt: Literal["leaves", "opens", "closes"] = "leaves"  # what the template has done before the turn


class Format(NamedTuple):
    """Calls are `start` NAME `name_end` ARGUMENTS `call_end` `between` NAME … `end`."""

    start: str
    name_end: str = ""
    call_end: str = ""
    between: str | None = None  # None if a turn has only one call
    end: str = ""
    arguments: Arguments | None = None
    spaced: bool = True  # after the commas and colons of JSON
    sorts_keys: bool = False
    other_heads: tuple[tuple[str, str], ...] = ()  # more pairs of `start` and `name_end`
    text: Literal["before", "around", "instead"] = "before"  # where it stands, beside the calls
    text_gap: str = ""  # the white space between text and calls
    answer_start: str = ""  # of a turn without calls
    thinking: Thinking | None = None
    gap: str = ""  # the white space after the thinking
    calls_ending: str = ""  # tags that may end the turn, as well as end-of-text
    ending: str = ""
    needs_ids: bool = False
    more_tags: tuple[str, ...] = ()  # special tokens that do not look like tags

    @property
    def heads(self) -> tuple[tuple[str, str], ...]:
        return (self.start, self.name_end), *self.other_heads


_THINK = Thinking("<think>", "</think>")
_HERMES = Format(
    start='<tool_call>\n{"name": "',
    name_end='", "arguments": ',
    call_end="}\n</tool_call>",
    between='\n<tool_call>\n{"name": "',
    text_gap="\n",
)
FORMATS = {
    "hermes": _HERMES,
    "qwen3": _HERMES._replace(thinking=_THINK, gap="\n\n"),
    "qwen3-coder": Format(
        start="<tool_call>\n<function=",
        between="\n<tool_call>\n<function=",
        arguments=Arguments(
            none=">\n</function>\n</tool_call>",
            first_key=">\n<parameter=",
            key_end=">\n",
            next_key="\n</parameter>\n<parameter=",
            end="\n</parameter>\n</function>\n</tool_call>",
            words=PYTHON_WORDS,
        ),
        text_gap="\n\n",
    ),
    "glm": Format(
        start="<tool_call>",
        between="\n<tool_call>",
        arguments=Arguments(
            none="\n</tool_call>",
            first_key="\n<arg_key>",
            key_end="</arg_key>\n<arg_value>",
            next_key="</arg_value>\n<arg_key>",
            end="</arg_value>\n</tool_call>",
        ),
        text_gap="\n",
        thinking=_THINK._replace(start="\n<think>"),
        gap="\n",
    ),
    "llama3": Format(start='{"name": "', name_end='", "parameters": ', call_end="}", text="instead"),
    "mistral": Format(
        start="[TOOL_CALLS]",
        name_end="[ARGS]",
        between="[TOOL_CALLS]",
        thinking=Thinking("[THINK]", "[/THINK]"),
    ),
    "gemma4": Format(
        start="<|tool_call>call:",
        between="<|tool_call>call:",
        arguments=Arguments(
            none="{}<tool_call|>",
            first_key="{",
            key_end=":",
            next_key=",",
            end="}<tool_call|>",
            quote='<|"|>',
            words=("true", "false", "None"),
            nested="bare",
        ),
        spaced=False,
        sorts_keys=True,
        text="around",
        thinking=Thinking("<|channel>thought", "<channel|>"),
        calls_ending="<|tool_response>",
        ending="<turn|>",
        needs_ids=True,
    ),
    "gpt-oss": Format(
        start=" to=functions.",
        name_end="<|channel|>commentary json<|message|>",
        # The Harmony format lets the recipient follow the channel, and the template never writes that.
        other_heads=(("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),),
        text="instead",
        answer_start="<|channel|>final<|message|>",
        thinking=Thinking("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "thinking"),
        calls_ending="<|call|>",
        ending="<|return|>",
    ),
    "pythonic": Format(
        start="[",
        between=", ",
        end="]",
        arguments=Arguments(
            "()", "(", "=", ", ", ")", "'", escapes=True, words=PYTHON_WORDS, nested="python"
        ),
        text="instead",
    ),
}
