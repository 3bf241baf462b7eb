"""The options of the public functions. Each is declared once, and None always means that it is not given."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict, TypeVar

import numpy as np
from interegular import FSM
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, UInt32

from jfsm._errors import Error, UnsupportedError, raised_by
from jfsm._progress import showing
from jfsm._values import as_list, read_count, read_flag
from jfsm.automata import Automaton
from jfsm.decode.model import Model
from jfsm.decode.results.context import Context
from jfsm.grammars import Grammar
from jfsm.matchers import StopLists
from jfsm.processors import Processor
from jfsm.tokens import TokenFSM

Constraint: TypeAlias = Automaton | Grammar | TokenFSM | FSM | None
Constraints: TypeAlias = Constraint | Sequence[Constraint]
Chat: TypeAlias = Sequence[Mapping[str, object]]
Ids: TypeAlias = Sequence[int] | Int[ArrayLike, "*batch width"]
Encoded: TypeAlias = Mapping[str, Any]  # a tokenizer's output: "input_ids", and maybe "attention_mask"
Prompt: TypeAlias = str | Chat | Ids | Encoded | Sequence[str | Chat] | Sequence[Ids] | Sequence[Encoded]
# One completion for each prompt, or a list for each.
Written: TypeAlias = str | Ids | Sequence[str | Ids] | Sequence[Sequence[str | Ids]]
Mask: TypeAlias = Bool[ArrayLike, "*batch width"] | Ids | Sequence[Ids] | Sequence[Sequence[Ids]]
Keys: TypeAlias = Key[Array, "*batch"] | UInt32[ArrayLike, "*batch words"]
# One value for all the prompts, or one for each.
Floats: TypeAlias = float | Sequence[float] | Float[ArrayLike, "*batch"]
Integers: TypeAlias = int | Sequence[int] | Int[ArrayLike, "*batch"]
Function = TypeVar("Function", bound=Callable[..., Any])


class PrefillOptions(TypedDict, total=False):
    prompt_mask: Bool[ArrayLike, "*batch width"] | Ids | Sequence[Sequence[int]] | None
    chat_options: Mapping[str, object] | Sequence[Mapping[str, object] | None] | None


class RankingOptions(PrefillOptions, total=False):
    heal: bool | None
    context: Context | Sequence[Context] | None


class BeamOptions(RankingOptions, total=False):
    max_tokens: Integers | None
    stop_at: str | Sequence[str] | Sequence[Sequence[str]] | None
    include_stop: bool | None
    close_in_budget: bool | None


class ParticleOptions(BeamOptions, total=False):
    think_until: str | int | None
    think_tokens: Int[ArrayLike, ""] | None


class ScoreOptions(ParticleOptions, total=False):
    temperature: Floats | None
    top_k: Integers | None
    top_p: Floats | None
    min_p: Floats | None
    processors: Sequence[Processor] | None
    top_logprobs: int | None


class TurnOptions(TypedDict, total=False):
    temperature: Float[ArrayLike, ""] | None
    top_k: Int[ArrayLike, ""] | None
    top_p: Float[ArrayLike, ""] | None
    min_p: Float[ArrayLike, ""] | None
    processors: Sequence[Processor] | None


class GenerateOptions(ScoreOptions, total=False):
    key: Keys | None
    num_samples: int | None
    draft_tokens: int | None
    draft_model: Model | None
    batch_size: int | None
    keep_context: bool | None


Options: TypeAlias = Mapping[str, Any]  # those that were given

# Those that need no prompt to be read. The others are read with the request.
_READERS: dict[str, Callable[[str, Any], Any]] = {
    **dict.fromkeys(["heal", "include_stop", "close_in_budget", "keep_context"], read_flag),
    **dict.fromkeys(["max_tokens", "stop_at", "chat_options"], lambda _, value: as_list(value)),
    **dict.fromkeys(["num_samples", "batch_size"], read_count),
    "top_logprobs": functools.partial(read_count, least=0),
    "draft_tokens": functools.partial(read_count, most=255, least=0),
}


def public(refuses: str = "") -> Callable[[Function], Function]:
    """For a function that ends in `**options: Unpack[...]`: lists them in its signature, and checks them.

    It also names the function in its errors, and shows the progress of a slow call.

    Args:
        refuses: Why it does not take the other options of `generate`.
    """

    def decorate(function: Function) -> Function:
        *own, rest = inspect.signature(function).parameters.values()
        taken = typing.get_args(rest.annotation)[0].__annotations__
        own += [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=None, annotation=taken[name]) for name in taken
        ]
        hints = {each.name: each.annotation for each in own}

        @functools.wraps(function)
        def call(*args: Any, **given: Any) -> Any:
            with raised_by(function.__name__), showing():
                for name in [name for name in given if name not in hints]:
                    if not refuses or name not in GenerateOptions.__annotations__:
                        raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
                    if (value := given.pop(name)) is not None and value is not False:
                        raise UnsupportedError(f"`{name}` is not supported, since {refuses}")
                given = {
                    name: value for name, value in given.items() if value is not None or name not in taken
                }
                read = {name: _READERS[name](name, given[name]) for name in given if name in _READERS}
                return function(*args, **given | read)

        call.__annotations__ = hints | {"return": function.__annotations__["return"]}
        call.__signature__ = inspect.Signature(own, return_annotation=call.__annotations__["return"])  # type: ignore[attr-defined]
        return typing.cast(Function, call)

    return decorate


def read_stops(stop_at: Any, prompts: int) -> StopLists:
    each = list(map(as_list, stop_at)) if isinstance(stop_at, list | tuple) else []
    if not any(isinstance(own, list | tuple | set | frozenset) for own in each):
        return StopLists((_read_stop_list(stop_at),), np.zeros(prompts, np.int32))
    if len(each) != prompts:
        raise Error(f"`stop_at` has {len(each)} lists for {prompts} prompts. Give one, or one for each.")
    distinct: dict[tuple[bytes, ...], int] = {}
    chosen = [distinct.setdefault(_read_stop_list(own), len(distinct)) for own in each]
    return StopLists(tuple(distinct), np.array(chosen, np.int32))


def _read_stop_list(stop_at: Any) -> tuple[bytes, ...]:
    stops = () if stop_at is None else (stop_at,) if isinstance(stop_at, str) else stop_at
    if not isinstance(stops, list | tuple | set | frozenset) or not all(isinstance(s, str) for s in stops):
        raise Error(
            f"`stop_at` must be a string, a list of strings, or such a list for each prompt, not {stop_at!r}."
        )
    if "" in stops:
        raise Error("A string in `stop_at` is empty, so it would stop every row before its first token.")
    try:
        return tuple(sorted({stop.encode() for stop in stops}))
    except UnicodeEncodeError as error:
        raise Error(f"`stop_at` holds {error.object!r}, which is not valid Unicode.") from None
