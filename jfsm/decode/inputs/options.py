"""The arguments that the public functions share: their types, and their defaults."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

from interegular import FSM
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, UInt32

from jfsm._values import read_count, read_flag
from jfsm.automata import Automaton
from jfsm.decode.results.context import Context
from jfsm.grammars import Grammar
from jfsm.processors import Processor
from jfsm.tokens import TokenFSM

Constraint: TypeAlias = Automaton | Grammar | TokenFSM | FSM | None
Constraints: TypeAlias = Constraint | Sequence[Constraint]
Chat: TypeAlias = Sequence[Mapping[str, object]]
Ids: TypeAlias = Sequence[int] | Int[ArrayLike, "*batch width"]
Encoded: TypeAlias = Mapping[str, Any]  # a tokenizer's output: "input_ids", and maybe "attention_mask"
Prompt: TypeAlias = str | Chat | Ids | Encoded | Sequence[str | Chat] | Sequence[Ids] | Sequence[Encoded]
PromptMask: TypeAlias = (
    Bool[ArrayLike, "*batch width"] | Int[ArrayLike, "*batch width"] | Sequence[int] | Sequence[Sequence[int]]
)
Keys: TypeAlias = Key[Array, "*batch"] | UInt32[ArrayLike, "*batch words"]
Contexts: TypeAlias = Context | Sequence[Context]
Count: TypeAlias = Int[ArrayLike, ""]
# One value for all the prompts, or one for each.
Floats: TypeAlias = float | Sequence[float] | Float[ArrayLike, "*batch"]
Integers: TypeAlias = int | Sequence[int] | Int[ArrayLike, "*batch"]

_MOST_DRAFT_TOKENS = 255


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `generate`, as given. Signatures take their defaults from here."""

    max_tokens: int = 256
    stop_at: str | Sequence[str] | None = None
    include_stop: bool = True
    prompt_mask: PromptMask | None = None
    chat_options: Mapping[str, object] | None = None
    key: Keys | None = None
    temperature: Floats | None = None
    top_k: Integers | None = None
    top_p: Floats | None = None
    min_p: Floats | None = None
    processors: Sequence[Processor] | None = None
    top_logprobs: int | None = None
    num_samples: int | None = None
    close_in_budget: bool = False
    think_until: str | int | None = None
    think_tokens: Count | None = None
    heal: bool | None = None
    draft_tokens: int | None = None
    batch_size: int | None = None
    context: Contexts | None = None
    keep_context: bool = False


class Keywords(TypedDict, total=False):
    """`Options`, for type checkers to read in `**options`. Each function lists `batch_size` itself."""

    max_tokens: int
    stop_at: str | Sequence[str] | None
    include_stop: bool
    prompt_mask: PromptMask | None
    chat_options: Mapping[str, object] | None
    key: Keys | None
    temperature: Floats | None
    top_k: Integers | None
    top_p: Floats | None
    min_p: Floats | None
    processors: Sequence[Processor] | None
    top_logprobs: int | None
    num_samples: int | None
    close_in_budget: bool
    think_until: str | int | None
    think_tokens: Count | None
    heal: bool | None
    draft_tokens: int | None
    context: Contexts | None
    keep_context: bool


OPTIONS = frozenset(field.name for field in dataclasses.fields(Options))


def options_among(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the options out of a public function's `locals()`, so that none can be left behind."""
    return {name: value for name, value in arguments.items() if name in OPTIONS}


def read_options(**given: Any) -> Options:
    """Checks the options that set shapes. The others need the prompts, and `read_request` checks them."""
    given["max_tokens"] = read_count("max_tokens", given.get("max_tokens", Options.max_tokens))
    for name, least in (("num_samples", 1), ("top_logprobs", 0), ("batch_size", 1)):
        if given.get(name) is not None:
            given[name] = read_count(name, given[name], least=least)
    if given.get("draft_tokens") is not None:
        given["draft_tokens"] = read_count("draft_tokens", given["draft_tokens"], _MOST_DRAFT_TOKENS, least=0)
    given["keep_context"] = read_flag("keep_context", given.get("keep_context", False))
    return Options(**given)


def refuse_unknown(function: str, given: Mapping[str, object]) -> None:
    """Raises what Python would, if the function listed its options."""
    for name in given.keys() - OPTIONS:
        raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
