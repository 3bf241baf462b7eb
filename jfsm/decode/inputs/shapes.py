"""Settles the shapes of a compiled program, so that similar calls share one."""

from jfsm._errors import LimitError
from jfsm.decode.model import Model, Prompts, optional_members

MIN_PROMPT_WIDTH = 16
_MIN_CAPACITY = 64


def fit_shapes(
    params: Model, prompts: Prompts, max_tokens: int, floor: int = _MIN_CAPACITY
) -> tuple[Prompts, int]:
    """Rounds the prompts' width and the room for new tokens up."""
    width, members = prompts.tokens.shape[1], optional_members(params)
    context = members.context_length
    if context is not None and width + max_tokens > context:
        raise LimitError(
            f"The prompt's {width} tokens plus max_tokens={max_tokens} are past the model's context_length "
            f"of {context}. Shorten the prompt, or lower max_tokens."
        )
    if not prompts.on_host or members.needs_exact_shapes:
        return prompts, max_tokens
    padded, capacity = bucket(width, MIN_PROMPT_WIDTH), bucket(max_tokens, floor)
    if context is not None and padded + capacity > context:
        # The context is shared out at a round place, so that near its end calls still share programs.
        places = (context - capacity, padded, *(-(-width // step) * step for step in (64, 16, 4, 1)))
        padded = next(place for place in places if width <= place <= context - max_tokens)
        capacity = context - padded
    return prompts.widened(padded), capacity


def bucket(size: int, floor: int) -> int:
    """The next power of two, or from 256 on the next power of two or half way to it."""
    power = max(floor, 1 << (size - 1).bit_length())
    return power * 3 // 4 if power > 256 and size <= power * 3 // 4 else power
