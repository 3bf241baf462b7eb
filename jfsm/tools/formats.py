"""Describes how each family of models writes its turn.

The strings may hold the placeholders of `parts.py`.
"""

from typing import Literal, NamedTuple

from jfsm.tools.parts import ID, NAME, NUMBER, SHORT_ID, either, optional

CUSTOM_KEY = "input"  # Templates know only functions, so a custom tool has this one argument.
JSON_WORDS = ("true", "false", "null")
PYTHON_WORDS = ("True", "False", "None")


class Arguments(NamedTuple):
    """The syntax of arguments that are not written as one JSON object.

    A call with no arguments has the text `none`. Any other has `first_key` KEY `key_end` VALUE `next_key` KEY
    … `end`. For Python's `f(a=1, b=2)`, the five strings are "()", "(", "=", ", " and ")".
    """

    none: str
    first_key: str
    key_end: str
    next_key: str
    end: str
    quote: str = ""  # the quote around an argument that is a string
    escapes: bool = False  # whether such a string has backslash escapes
    words: tuple[str, ...] = JSON_WORDS
    # The syntax inside lists and objects. "python" allows both kinds of quotes, and both `true` and `True`.
    # "bare" has unquoted keys.
    nested: Literal["json", "python", "bare"] = "json"
    spaced: bool = True  # whether a space follows their commas and colons
    # If a value's type stands before it, as in `type="number">5`: that text, for each of `Value.kinds`.
    labels: tuple[tuple[str, str], ...] = ()


class CallForm(NamedTuple):
    """One way to write calls: `start` NAME `name_end` ARGUMENTS `call_end` `between` NAME … `end`."""

    start: str
    name_end: str = ""
    call_end: str = ""
    between: str | None = None  # None if a turn has only one call
    end: str = ""
    arguments: Arguments | None = None  # None for one JSON object
    indent: int = 0  # If that object has a line for each entry: the spaces before its own entries.


class Thinking(NamedTuple):
    start: str
    end: str
    # The message's field that holds the thinking. If it is "content", the content is a list of chunks.
    field: str = "reasoning_content"
    # What the generation prompt does about thinking: it "leaves" that to the model, "opens" it, or "closes"
    # it so that the model does not think. It "varies" if only some prompts open the thinking.
    prompt: Literal["leaves", "opens", "closes", "varies"] = "leaves"


class Format(NamedTuple):
    """How a model writes a whole turn: its thinking, its text, its calls and its ending."""

    forms: tuple[CallForm, ...]  # The model may use any of them. jfsm itself writes the first.
    sorts_keys: bool = False
    text: Literal["before", "around", "instead"] = "before"  # where text may stand, relative to the calls
    text_gap: str = ""  # the white space between text and calls
    answer_start: str = ""  # what a turn without calls begins with
    # What encloses the text before calls, in a format where that text is a message of its own.
    preamble: tuple[str, str] | None = None
    thinking: Thinking | None = None
    gap: str = ""  # the white space after the thinking
    # The text between the last call and end-of-text. The model may stop after any prefix of it.
    calls_ending: str = ""
    ending: str = ""  # The same for a turn without calls, and for one with calls if `calls_ending` is empty.
    id: str = ""  # What a call's id looks like, if a result must name its call.
    more_tags: tuple[str, ...] = ()  # special tokens that do not look like tags


THINKING = (
    Thinking("<think>", "</think>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<|channel>thought", "<channel|>"),
)


def _each(head: str, joint: str = "", start: str = "", **others: str) -> CallForm:
    """A form in which every call begins with `head`."""
    return CallForm(start + head, between=joint + head, **others)  # type: ignore[arg-type]


def _json_list(start: str, call_end: str = "}") -> CallForm:
    return _each('{"name": "', ", ", start, name_end='", "arguments": ', call_end=call_end, end="]")


def _python(start: str, end: str, quote: str, between: str | None = ", ", name_end: str = "") -> CallForm:
    arguments = Arguments("()", "(", "=", ", ", ")", quote, escapes=True, words=PYTHON_WORDS, nested="python")
    return CallForm(start, name_end, between=between, end=end, arguments=arguments)


_HERMES = Format(
    (_each('<tool_call>\n{"name": "', "\n", name_end='", "arguments": ', call_end="}\n</tool_call>"),),
    text_gap="\n",
)
_PYTHON_TAG = either("", "<|python_tag|>")
_HARMONY_TYPE = either(" json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json", "")
_HARMONY_NEXT = "<|end|><|start|>assistant"
FORMATS = {
    "hermes": _HERMES,
    "qwen3": _HERMES._replace(thinking=THINKING[0], gap="\n\n"),
    "qwen3-coder": Format(
        (
            _each("<tool_call>\n<function=", "\n")._replace(
                arguments=Arguments(
                    none=">\n</function>\n</tool_call>",
                    first_key=">\n<parameter=",
                    key_end=">\n",
                    next_key="\n</parameter>\n<parameter=",
                    end="\n</parameter>\n</function>\n</tool_call>",
                    words=PYTHON_WORDS,
                )
            ),
        ),
        text_gap="\n\n",
    ),
    "glm": Format(
        (
            _each("<tool_call>", "\n")._replace(
                arguments=Arguments(
                    none="\n</tool_call>",
                    first_key="\n<arg_key>",
                    key_end="</arg_key>\n<arg_value>",
                    next_key="</arg_value>\n<arg_key>",
                    end="</arg_value>\n</tool_call>",
                )
            ),
        ),
        text_gap="\n",
        thinking=THINKING[0]._replace(start="\n<think>"),
        gap="\n",
    ),
    # Meta's prompt formats have four forms, and the system prompt says which one a model is to write.
    "llama3": Format(
        (
            CallForm(
                _PYTHON_TAG + "{" + either("", '"type": "function", ') + '"name": "', '", "parameters": ', "}"
            ),
            CallForm(
                _PYTHON_TAG + "{\n    " + optional('"type": "function",\n    ') + '"name": "',
                '",\n    "parameters": ',
                "\n}",
                indent=8,
            ),
        ),
        text="instead",
        calls_ending="<|eom_id|>",
    ),
    "llama3-function": Format((_each("<function=", name_end=">", call_end="</function>"),)),
    "llama3-builtin": Format(
        (_python("<|python_tag|>", "", '"', None, ".call"),), text="instead", calls_ending="<|eom_id|>"
    ),
    "pythonic": Format((_python(_PYTHON_TAG + "[", "]", "'"),), text="instead"),
    "mistral": Format(
        (_each("[TOOL_CALLS]", name_end="[ARGS]"),),
        thinking=THINKING[1],
    ),
    "mistral-v11": Format(
        (_each("[TOOL_CALLS]", name_end=optional(f"[CALL_ID]{SHORT_ID}") + "[ARGS]"),), id=SHORT_ID
    ),
    "mistral-v3": Format(
        (_json_list("[TOOL_CALLS]" + either("[", " ["), optional(f', "id": "{SHORT_ID}"') + "}"),),
        id=SHORT_ID,
    ),
    "gemma4": Format(
        (
            _each("<|tool_call>call:")._replace(
                arguments=Arguments(
                    none="{}<tool_call|>",
                    first_key="{",
                    key_end=":",
                    next_key=",",
                    end="}<tool_call|>",
                    quote='<|"|>',
                    words=("true", "false", "None"),
                    nested="bare",
                    spaced=False,
                )
            ),
        ),
        sorts_keys=True,
        text="around",
        thinking=THINKING[2],
        calls_ending="<|tool_response>",
        ending="<turn|>",
        id=ID,
    ),
    # Harmony lets the recipient follow the role or the channel.
    "gpt-oss": Format(
        (
            CallForm(" to=functions.", f"<|channel|>commentary{_HARMONY_TYPE}<|message|>"),
            CallForm("<|channel|>commentary to=functions.", f"{_HARMONY_TYPE}<|message|>"),
        ),
        text="instead",
        answer_start="<|channel|>final<|message|>",
        preamble=("<|channel|>commentary<|message|>", _HARMONY_NEXT),
        thinking=Thinking("<|channel|>analysis<|message|>", _HARMONY_NEXT, "thinking"),
        calls_ending="<|call|>",
        ending="<|return|>",
    ),
    "deepseek-v3": Format(
        (
            _each(
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
                "\n",
                "<｜tool▁calls▁begin｜>",
                name_end="\n```json\n",
                call_end="\n```<｜tool▁call▁end｜>",
                end="<｜tool▁calls▁end｜>",
            ),
        )
    ),
    "kimi-k2": Format(
        (
            _each(
                "<|tool_call_begin|>functions.",
                start="<|tool_calls_section_begin|>",
                name_end=f":{NUMBER}<|tool_call_argument_begin|>",
                call_end="<|tool_call_end|>",
                end="<|tool_calls_section_end|>",
            ),
        ),
        id=f"functions.{NAME}:{NUMBER}",
    ),
    "command-r": Format(
        (
            _each(
                '\n    {\n        "tool_name": "',
                ",",
                "Action:" + either("\n", " ") + "```json\n[",
                name_end='",\n        "parameters": ',
                call_end="\n    }",
                end="\n]" + either("", "\n") + "```",
            )._replace(indent=12),
        ),
        text_gap="\n",
        calls_ending="\n",
    ),
    "granite": Format((_json_list("<|tool_call|>["),)),
    "lfm2": Format((_python("<|tool_call_start|>[", "]<|tool_call_end|>", '"'),), text="around"),
}

# Some templates drop calls, or cannot write them as their models do, so probing cannot find their format.
# Such a template has the named format if its source contains all these strings. Most of them come from the
# system prompt's instructions on calls.
SIGNS = {
    "hermes": ("<tool_call>", "<function-name>", "<args-json-object>"),
    "deepseek-v3": ("<｜tool▁calls▁begin｜>", "```json"),
    "kimi-k2": ("<|tool_calls_section_begin|>", "<|tool_call_argument_begin|>"),
    "command-r": ("Write 'Action:' followed by",),
    "granite": ("<|tool_call|> followed by a JSON list",),
    "lfm2": ("List of tools: ", "<|im_start|>"),
}
