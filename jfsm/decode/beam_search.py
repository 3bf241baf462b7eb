"""`beam_search`: turns a call into arguments for the compiled search."""

from collections.abc import Sequence
from typing import Any

from jax.typing import ArrayLike

from jfsm.decode.beams import Search, beam_loop
from jfsm.decode.call import result_shape, unpad
from jfsm.decode.generation import Generation
from jfsm.decode.options import bucket, fit_shapes, read_count, read_scalar
from jfsm.decode.prompts import read_prompts
from jfsm.decode.protocol import Model, require_model
from jfsm.decode.rules import read_rules
from jfsm.decode.stops import read_stops
from jfsm.decode.text_digest import spellings

_MIN_CAPACITY = 16  # small, because every step reorders the whole cache
_MIN_REACH = 16
_MAX_BEAMS = 4096  # Beams are compared in pairs, so memory grows with their square.


def beam_search(
    params: Model,
    fsm: Any,
    prompt: Any,
    *,
    num_beams: int,
    max_tokens: int = 256,
    length_penalty: ArrayLike = 0.0,
    stop_at: str | Sequence[str] | None = None,
    include_stop: bool = True,
    prompt_mask: Any = None,
    close_in_budget: bool = False,
) -> Generation:
    """The likeliest distinct texts under a constraint, best first, from one compiled loop.

    The result has an axis of `num_beams` after the batch axis, and `.scores`: the model's own log-probability
    of each text and its ending. An empty slot has a score of -inf.

    The other arguments are those of `generate`.

    Args:
        num_beams: How many texts are followed at once, and how many are returned.
        length_penalty: Scores are divided by `length ** length_penalty`, where the length is in tokens and
            counts the ending. Above 0, it favours longer texts.
    """
    require_model(params)
    width, max_tokens = read_count("num_beams", num_beams, _MAX_BEAMS), read_count("max_tokens", max_tokens)
    penalty = read_scalar("length_penalty", length_penalty)
    prompts, single = read_prompts(prompt, prompt_mask, params)
    prompts, capacity = fit_shapes(params, prompts, max_tokens, _MIN_CAPACITY)
    batch_size = len(prompts.tokens)
    rules = read_rules(
        fsm,
        batch_size,
        params.vocabulary,
        max_tokens=max_tokens,
        stop_at=stop_at,
        include_stop=include_stop,
        close_in_budget=close_in_budget,
    )
    stops = read_stops(stop_at)
    reach = bucket(max(map(len, stops)), _MIN_REACH) if stops else 0
    results = beam_loop(
        params, Search(prompts, rules, spellings(params.vocabulary), penalty), width, capacity, reach
    )
    return unpad(results, result_shape(batch_size, single, width), max_tokens)
