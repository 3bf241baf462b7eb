"""`generate`: the whole loop as one program."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Key

from jfsm.decode.call import read_call, unpad
from jfsm.decode.generation import Generation
from jfsm.decode.loop import decode_loop
from jfsm.decode.protocol import Model


def generate(
    params: Model,
    fsm: Any,
    prompt: Any,
    *,
    max_tokens: int = 256,
    stop_at: str | Sequence[str] | None = None,
    include_stop: bool = True,
    prompt_mask: Any = None,
    key: Key[Array, "#batch"] | None = None,
    temperature: ArrayLike | None = None,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    num_samples: int | None = None,
    close_in_budget: bool = False,
    think_until: str | int | None = None,
    think_tokens: ArrayLike | None = None,
) -> Generation:
    """Continues the prompts under a constraint, in one compiled loop.

    Args:
        params: A model from `load` or `bind`, or any `Model`.
        fsm: A constraint, a `TokenFSM`, `None` for free text, or a list with one of those for each prompt.
        prompt: A string, chat messages, token ids, or a batch of one of those.
        max_tokens: The most tokens that a row may sample.
        stop_at: Strings that end a row when the generated text first holds one.
        include_stop: Whether `.text` keeps the stop string.
        prompt_mask: With ids, which of them are real. Padding may be on either side.
        key: One random key, or one for each row. Without it, decoding is greedy.
        temperature: 1 by default when there is a key. 0 is greedy.
        top_k: Keeps the k likeliest allowed tokens, and any that tie with the last.
        top_p: Then keeps the fewest likeliest tokens that hold this share of the probability, and any ties.
        min_p: Then keeps the tokens that are at least this fraction as likely as the likeliest.
        num_samples: Adds an axis of this many samples after the batch axis. Each prompt is read once.
        close_in_budget: Masks every token after which no match fits in `max_tokens`.
        think_until: A string, or a special token's name or id. Rows write freely up to this marker, and
            `fsm` and `stop_at` apply after it.
        think_tokens: Forces the marker after this many tokens. They count towards `max_tokens`.
    """
    call = read_call(
        params,
        fsm,
        prompt,
        max_tokens=max_tokens,
        stop_at=stop_at,
        include_stop=include_stop,
        prompt_mask=prompt_mask,
        key=key,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        num_samples=num_samples,
        close_in_budget=close_in_budget,
        think_until=think_until,
        think_tokens=think_tokens,
    )
    return unpad(decode_loop(params, call.request, call.sizes), call.shape, call.max_tokens)
