"""`tool_calls`, which checks its arguments and builds the constraint for an assistant's turn."""

import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from jfsm._errors import Error, UnsatisfiableError, UnsupportedError, raised_by
from jfsm.automata.core.budget import collector_paused, showing_progress
from jfsm.grammars.values.forms import Value
from jfsm.schema import Documents, SchemaOptions, documents_of, left_out
from jfsm.tokens import VocabularyLike, named_ids, to_vocabulary
from jfsm.tools import parts
from jfsm.tools.constraint import ToolCalls, TurnSpec
from jfsm.tools.declarations import Tool, ToolLike, read_tools
from jfsm.tools.formats import FORMATS, Format
from jfsm.tools.notations import check_writable
from jfsm.tools.probing import format_of
from jfsm.tools.tags import tags_of
from jfsm.tools.turn import TurnRules

_CHOICES = ("auto", "required", "none")


def tool_calls(
    tools: Iterable[ToolLike],
    format: VocabularyLike | str,
    *,
    choice: str | Mapping[str, Any] = "auto",
    max_calls: int | None = None,
    text_with_calls: bool | None = None,
    thinking: bool = True,
    chat_options: Mapping[str, Any] | None = None,
    dialect: Literal["json-schema", "openapi"] | None = None,
    additional_properties: bool = False,
    key_order: Literal["required", "any", "declared"] = "any",
    max_depth: int | None = None,
    max_free_depth: int | None = None,
    max_length: int | None = None,
    max_items: int | None = None,
) -> ToolCalls:
    r"""Returns a constraint for one assistant turn, in which every tool call is valid.

    Each call names one of the tools, has arguments that are valid under that tool's schema, and is written in
    the model's own format. If the prompt is a chat, `generate` declares the tools to the model.
    `Generation.parse` turns the generated turn into a message. The constraint's `.tools` attribute holds the
    declarations, in the form that a chat template takes.

    Args:
        tools: Functions with type annotations, Pydantic models, dataclasses, `TypedDict`s, declarations in a
            provider's format, or custom tools.
        format: `params` or a tokenizer, to detect the format from its chat template, or the name of a format.
        choice: "auto" allows text, calls, or both. "required" needs at least one call. "none" allows only
            text that never opens a call, in any spelling. A tool's name, or OpenAI's
            `{"type": "function", "function": {"name": name}}`, needs a call of that tool.
            `{"type": "allowed_tools", "mode": "auto", "tools": [...]}` allows calls of the listed tools only,
            and its mode may also be "required". The model is always told of all the tools, so the prompt does
            not depend on `choice`.
        max_calls: The most calls in one turn. None allows any number, or one if `choice` names a tool.
        text_with_calls: Whether a turn that has calls may also have text. None allows that unless a call is
            required, so that a required call comes at once.
        thinking: Whether the turn may begin with a thinking block, if the format has one. If the template's
            prompt has already opened the block, the turn must close it. Pass False when you use
            `think_until`.
        chat_options: Options for the chat template, such as `{"enable_thinking": False}`. `generate` uses
            them too, and its own `chat_options` take precedence.
        dialect: As in `json_schema`.
        additional_properties: As in `json_schema`.
        key_order: As in `json_schema`, but by default the arguments may come in any order, each at most once.
            "declared" keeps the schema's order, or sorts the arguments if the template does.
        max_depth: As in `json_schema`.
        max_free_depth: As in `json_schema`.
        max_length: As in `json_schema`.
        max_items: As in `json_schema`.

    Raises:
        UnsupportedError: The template's format is not recognised, or the format cannot write the name of a
            tool or an argument, such as `a=b` in a Python call.
        Error: A tool or `choice` is not valid, or two tools have the same name.

    Example:
        >>> def add(a: int, b: int): ...
        >>> calls = jfsm.tool_calls([add], "pythonic", choice="required")
        >>> calls.accepts("[add(a=1, b=2)]"), calls.accepts("[add(a=1)]")
        (True, False)

    Tools:
        A function's parameters are the tool's arguments, and each needs a type annotation. Parameters with
        defaults are optional, and `*args` and `**kwargs` are left out. A class's fields are its arguments. A
        Google-style docstring describes the tool and its parameters, as it does for `get_json_schema` in
        `transformers`. If a parameter's description ends in `(choices: ["a", "b"])`, only those values are
        allowed. Each tool's schema stands alone, with its own `$defs`, and errors and warnings name the tool.

        A custom tool is declared as in OpenAI's API, `{"type": "custom", "name": ..., "format": ...}`, and
        takes one text as its input. Its `format` is free text, a regex or a Lark grammar, which are read as
        llguidance reads them. It may also be an `Automaton` or a `Grammar` without special tokens. Chat
        templates know only functions, so the model sees a function with one string argument, `input`, whose
        description contains the grammar.

    Formats:
        To detect a format, jfsm has the chat template write some sample calls, and looks at the text around
        their names and values. This also works for a fine-tuned model with its own tags. If a template drops
        calls, as SmolLM3's and Granite's do, jfsm recognises it by what its system prompt says about them.
        Where a model's maker documents more forms than the template writes, all of them are allowed.

        These formats can be given by name. Each is shown with the call `f(a="x")`, and `⏎` is a line break.

        - "hermes", for Qwen 2.5 and SmolLM3, writes
          `<tool_call>⏎{"name": "f", "arguments": {"a": "x"}}⏎</tool_call>`.
        - "qwen3" writes the same, after an optional `<think>…</think>`.
        - "qwen3-coder" writes
          `<tool_call>⏎<function=f>⏎<parameter=a>⏎x⏎</parameter>⏎</function>⏎</tool_call>`.
        - "glm", for GLM-4.5, writes
          `<tool_call>f⏎<arg_key>a</arg_key>⏎<arg_value>x</arg_value>⏎</tool_call>`.
        - "llama3", for Llama 3.1, writes `{"name": "f", "parameters": {"a": "x"}}`, once in a turn. The call
          may follow `<|python_tag|>`, begin with `"type": "function"`, and be indented.
        - "llama3-function" writes `<function=f>{"a": "x"}</function>`, as Llama 3.1 does if its system prompt
          asks for that.
        - "llama3-builtin", for Llama 3.1's built-in tools, writes `<|python_tag|>f.call(a="x")`.
        - "pythonic", for Llama 3.2 and 4, writes `[f(a='x')]`.
        - "mistral", for Mistral's tokenizers from v13, writes `[TOOL_CALLS]f[ARGS]{"a": "x"}`, after an
          optional `[THINK]…[/THINK]`.
        - "mistral-v11" writes `[TOOL_CALLS]f[CALL_ID]abcdef123[ARGS]{"a": "x"}`.
        - "mistral-v3", for v3 and v7, writes
          `[TOOL_CALLS][{"name": "f", "arguments": {"a": "x"}, "id": "abcdef123"}]`.
        - "gemma4" writes `<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>`.
        - "gpt-oss" writes ` to=functions.f<|channel|>commentary json<|message|>{"a": "x"}`, once in a turn.
          The channel may also come before the name, and a commentary message may come before the call.
        - "deepseek-v3", "kimi-k2", "command-r", "granite" and "lfm2" write the calls of those models, as
          `jfsm/tools/formats.py` defines them.

    Spelling:
        These rules decide exactly which texts a format allows.

        - If the tokenizer has a tag as one token, whether or not it is marked special, the model must write
          that token. Other tags are ordinary text. In `accepts` and `explain`, a tag's name stands for its
          token.
        - A format that is given by name learns which tags are tokens when it is compiled, and then allows
          thinking if `<think>` is a token. If you first combine it with another constraint, its tags stay
          text.
        - JSON may have a space after its commas and colons, or none. The white space between a call's tags
          and its JSON may be left out.
        - If a call begins with a bare `{` or `[`, as in "llama3", a turn has either text or calls, and text
          cannot begin with that bracket. With `choice="none"`, only the whole opening of a call, such as
          `{"name": "`, is ruled out.
        - Characters outside ASCII are written as themselves. Only a JSON string that its schema does not
          constrain may also use escapes such as `\u00e9`.
        - In a format whose strings have no escapes, a string cannot contain the text that would close it,
          such as `</parameter>`.
        - In a Python call, all the strings of a list under `uniqueItems` use the same kind of quotes.
        - In a format whose strings have no quotes, `5` or `None` could be a string or another value. If the
          schema allows both, it is read as the value that the template would write that way. For
          `str | float`, `5` is a number but `1.50` is a string.
        - In such a format, an argument might be either a list or an object, or else a string with a pattern
          or a length bound. That string then cannot begin with the bracket, which a warning says, and a
          `maxLength` above 512 is refused.

    Messages:
        `Generation.parse(calls)` returns an assistant message for each row.

        - A function's call is `{"type": "function", "function": {"name": ..., "arguments": {...}}}`. The
          arguments are plain JSON data, with the types that the schema gives them.
        - A custom tool's call is `{"type": "custom", "custom": {"name": ..., "input": ...}}`.
        - A turn without calls has no `tool_calls` key, because some templates fail on an empty list.
        - If the template needs ids, each call has an `id`. It is the one that the model wrote, or else a
          digest of the prompt, the turn and the call's position.
        - Thinking is in the field that the template reads, such as `reasoning_content`.
        - Unless a call is required, a model may open `<think>`, answer there and end its turn, as SmolLM3
          does after a tool's result. That text is the `content`. Thinking that `max_tokens` or a stop string
          cuts short is still thinking.
        - A row that the constraint does not accept fails to parse, even if it was generated without the
          constraint.

    History:
        In every chat, jfsm passes earlier calls, results and thinking to the template in the form that the
        template reads. It does not change your messages.

        - A call's `arguments` may be a dict or JSON text. Calls get ids of the form that the template takes.
        - Results are put in the order of their calls, by `tool_call_id` if they have one.
        - If a result is a list of text parts, they are joined. Other data is written as JSON, unless the
          template writes it itself.
        - If the template takes only one call in a turn, a turn with several becomes one turn for each call
          and its result.
        - Text beside calls is written as the template writes it. Some templates, such as Llama's, leave it
          out.
        - Thinking may be in `reasoning_content`, `thinking`, `reasoning` or parts of the content. It goes
          into the field that the template reads, or else between the format's tags. A template may drop the
          thinking of earlier turns.
        - If the template drops tools, jfsm declares them in the system message, with an example of a call.
        - If it drops calls, jfsm writes them into the message's text. It uses the constraint's format, or
          else the template's, or else "hermes".
        - If it drops results, or writes them just like a user's message, jfsm puts them in a user's message
          between `<tool_response>` tags.
    """
    known = read_tools(tools)
    chosen, rules = _read_rules(known, choice, max_calls, text_with_calls, thinking)
    found, tokens = _read_format(format, chat_options)
    bounds = max_depth, max_free_depth, max_length, max_items
    options = SchemaOptions(
        dialect, additional_properties, key_order, "compact", *bounds, sorts_keys=found.sorts_keys
    )
    schemas = {}
    with showing_progress("reading the tools"), collector_paused():
        for tool in chosen:
            with raised_by(f"Tool {tool.name!r}"):
                _check_name(tool.name, found)
                schemas[tool.name] = _objects_of(documents_of(tool.schema, options))
                check_writable(schemas[tool.name].value, found.forms[0])
            for notice in schemas[tool.name].notices:
                warnings.warn(f"Tool {tool.name!r}: {notice}", stacklevel=2)
        declarations = [tool.declaration for tool in known.values()]
        custom = {name: tool.grammar for name, tool in known.items() if tool.is_custom}
        calls = ToolCalls(
            TurnSpec(declarations, custom, schemas, rules, found, tokens, dict(chat_options or {}))
        )
    for notice in left_out(calls._omissions):
        warnings.warn(notice, stacklevel=2)
    return calls


def _read_rules(
    tools: dict[str, Tool], choice: Any, max_calls: Any, text_with_calls: Any, thinking: Any
) -> tuple[list[Tool], TurnRules]:
    if max_calls is not None and (
        isinstance(max_calls, bool) or not isinstance(max_calls, numbers.Integral) or int(max_calls) < 1
    ):
        raise Error(f"`max_calls` must be None or an integer from 1 up, not {max_calls!r}.")
    if not isinstance(thinking, bool) or not isinstance(text_with_calls, bool | None):
        raise Error("`thinking` must be True or False, and `text_with_calls` one of those or None.")
    mode, names = _read_choice(choice, tools)
    if unknown := [name for name in names if not isinstance(name, str) or name not in tools]:
        raise Error(
            f"`choice` must be one of {_CHOICES} or a tool's name, not {unknown[0]!r}. "
            f"The tools are {[*tools]}."
        )
    if mode == "required" and not names:
        raise UnsatisfiableError('choice="required" needs a call, and the list of tools is empty.')
    most, must_call = max_calls or (1 if mode == "one" else None), mode in ("required", "one")
    with_text = not must_call if text_with_calls is None else text_with_calls
    rules = TurnRules(bool(names), must_call, most and int(most), with_text, thinking)
    return [tools[name] for name in dict.fromkeys(names)], rules


def _read_choice(choice: Any, tools: dict[str, Tool]) -> tuple[str, list[Any]]:
    """Returns the mode, which is one of `_CHOICES` or "one", and the names of the tools it allows."""
    if isinstance(choice, str) and choice in _CHOICES:
        if choice in tools:
            warnings.warn(f"choice={choice!r} does not mean the tool of that name.", stacklevel=4)
        return choice, [] if choice == "none" else list(tools)
    if not (isinstance(choice, Mapping) and choice.get("type") == "allowed_tools"):
        return "one", [_name_in(choice)]
    # OpenAI's Chat Completions API nests these fields, and its Responses API has them at the top level.
    inner = choice.get("allowed_tools", choice)
    mode, listed = (
        (inner.get("mode", "auto"), inner.get("tools")) if isinstance(inner, Mapping) else (None, None)
    )
    if mode not in ("auto", "required") or not isinstance(listed, list | tuple):
        raise Error(
            f'`allowed_tools` needs a list of `tools`, and a `mode` of "auto" or "required": {choice!r}.'
        )
    return mode, list(map(_name_in, listed))


def _name_in(choice: Any) -> Any:
    inner = choice.get("function", choice.get("custom", choice)) if isinstance(choice, Mapping) else None
    return inner.get("name", choice) if isinstance(inner, Mapping) else choice


def _read_format(format: Any, chat_options: Any) -> tuple[Format, tuple[str, ...] | None]:
    if not isinstance(chat_options, Mapping | None):
        raise Error(f"`chat_options` must be a dict, not {type(chat_options).__name__}.")
    if not isinstance(format, str):
        with raised_by("`format`"):
            vocabulary = to_vocabulary(format)
        found = format_of(vocabulary, chat_options or {})
        return found, tuple(tag for tag in tags_of(found) if tag in named_ids(vocabulary))
    if format not in FORMATS:
        raise Error(
            f"No format is named {format!r}. Give `params`, a tokenizer or one of {', '.join(FORMATS)}."
        )
    return FORMATS[format], None


def _check_name(name: str, format: Format) -> None:
    """Refuses a tool's name that contains its own delimiter, or would be read as thinking or an answer."""
    reserved = '"\\'
    for form in format.forms:
        after = form.arguments.none[:1] + form.arguments.first_key[:1] if form.arguments else "{"
        reserved += parts.written(form.name_end, name)[:1] or after
        head = parts.written(form.start) + name + parts.written(form.name_end, name)
        others = format.answer_start, *(format.thinking or ())[:1], *(format.preamble or ())[:1]
        if any(other and name in other and head.startswith(other) for other in others):
            raise UnsupportedError("In this format its name begins a message that is not a call.")
    if bad := [character for character in name if character in reserved or not character.isprintable()]:
        raise UnsupportedError(f"Its name holds {bad[0]!r}, which this format cannot write there.")


def _objects_of(documents: Documents) -> Documents:
    if not documents.value.objects:
        raise UnsatisfiableError("Arguments are an object, and no object is valid under its schema.")
    return documents._replace(value=Value(objects=documents.value.objects))
