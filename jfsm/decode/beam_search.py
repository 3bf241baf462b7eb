"""`beam_search`: turns a call into arguments for the compiled search."""

from collections.abc import Mapping, Sequence
from typing import Never

from jaxtyping import ArrayLike, Float

from jfsm._errors import raised_by
from jfsm._values import Range, read_count
from jfsm.decode.inputs.constraints import read_stops
from jfsm.decode.inputs.options import (
    Constraints,
    Contexts,
    Options,
    Prompt,
    PromptMask,
    options_among,
    read_options,
    refuse_unknown,
)
from jfsm.decode.inputs.searches import read_search, refuse_options
from jfsm.decode.inputs.shapes import bucket
from jfsm.decode.model import Model
from jfsm.decode.results.generation import Generation
from jfsm.decode.search.beams import Search, beam_loop
from jfsm.tokens import spellings

_LENGTH_PENALTY = Range("a number from -8 to 8", lambda value: (value >= -8) & (value <= 8))
_MIN_REACH = 16
_MAX_BEAMS = 4096  # Beams are compared in pairs, so memory grows with their square.


def beam_search(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    *,
    num_beams: int,
    max_tokens: int = Options.max_tokens,
    length_penalty: Float[ArrayLike, ""] = 0.0,
    stop_at: str | Sequence[str] | None = None,
    include_stop: bool = Options.include_stop,
    prompt_mask: PromptMask | None = None,
    chat_options: Mapping[str, object] | None = None,
    close_in_budget: bool = Options.close_in_budget,
    heal: bool | None = None,
    context: Contexts | None = None,
    **refused: Never,
) -> Generation:
    """The likeliest distinct texts under a constraint, best first, from one compiled loop.

    The result has an axis of `num_beams` after the batch axis, and `.scores`: the model's own log-probability
    of each text and its ending. An empty slot has a score of -inf.

    The other arguments are those of `generate`. Its options that are not listed here are refused.

    Args:
        num_beams: How many texts are followed at once, and how many are returned.
        length_penalty: Scores are divided by `length ** length_penalty`, where the length is in tokens and
            counts the ending. Above 0, it favours longer texts.

    Example:
        >>> answer = jfsm.choice([" yes", " no"])
        >>> beams = jfsm.beam_search(params, answer, "Is it?", num_beams=4, max_tokens=8)
        >>> sorted(beams.text[:2])
        [' no', ' yes']
    """
    refuse_unknown("beam_search", refused)
    with raised_by("beam_search"):
        refuse_options(refused, "beams are whole answers ranked by the raw model. Use `generate`.")
        options = read_options(**options_among(locals()))
        width = read_count("num_beams", num_beams, _MAX_BEAMS)
        penalty = _LENGTH_PENALTY.read("length_penalty", length_penalty)
        call = read_search(params, fsm, prompt, options, width, "num_beams", _LENGTH_PENALTY.holds(penalty))
        stops = read_stops(stop_at)
        reach = bucket(max(map(len, stops)), _MIN_REACH) if stops else 0
        search = Search(call.request, spellings(params.vocabulary), penalty)
        return call.finished(params, beam_loop(params, search, call.sizes, reach), None)
