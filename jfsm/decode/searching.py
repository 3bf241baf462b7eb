"""`beam_search` and `smc`, whose rows take one another's places."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jfsm._errors import Error
from jfsm._sizes import round_up
from jfsm._tracing import is_traced
from jfsm._values import Range, read_count
from jfsm.decode.engine.driver import Loop
from jfsm.decode.inputs.call import Call, read_call
from jfsm.decode.inputs.options import BeamOptions, Constraints, Keys, ParticleOptions, Prompt, public
from jfsm.decode.model import Model
from jfsm.decode.results.generation import Generation
from jfsm.decode.results.unpad import result_shape
from jfsm.decode.running import checked_plan, longer_room, results, run
from jfsm.decode.search.beams import BeamSearch
from jfsm.decode.search.particles import ParticleFilter
from jfsm.tokens import spellings

_LENGTH_PENALTY = Range("a number from -8 to 8", lambda value: (value >= -8) & (value <= 8))
_SHARE = Range("a number from 0 to 1", lambda value: (value >= 0) & (value <= 1))
_MIN_REACH = 16
_MAX_BEAMS = 4096  # Beams are compared in pairs, so memory grows with their square.


@public(refuses="beams are whole answers ranked by the raw model. Use `generate`.")
def beam_search(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    *,
    num_beams: int,
    length_penalty: Float[ArrayLike, ""] = 0.0,
    **options: Unpack[BeamOptions],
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
    width = read_count("num_beams", num_beams, _MAX_BEAMS)
    penalty = _LENGTH_PENALTY.read("length_penalty", length_penalty)
    call = read_call(params, fsm, prompt, {**options, "num_samples": width}, resumes=False)
    longest = max((len(stop) for own in call.given.stops.lists for stop in own), default=0)
    search = BeamSearch(spellings(params.vocabulary), penalty, longest and round_up(longest, _MIN_REACH))
    return _search(call, lambda _: search, _LENGTH_PENALTY.holds(penalty), "num_beams")


@public(refuses="particles follow the raw model. To change it, give a `potential`.")
def smc(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    *,
    num_particles: int,
    key: Keys,
    potential: Callable[[Generation], Float[Array, "*batch particles"]] | None = None,
    resample_below: Float[ArrayLike, ""] = 0.5,
    **options: Unpack[ParticleOptions],
) -> Generation:
    """Weighted samples of the model's own distribution given the constraint, by sequential Monte Carlo.

    The result has an axis of `num_particles` after the batch axis. `.scores` are log-weights: their softmax
    estimates that distribution, and their logsumexp the log-probability that the model would meet the
    constraint and end, unaided. A particle that died has a score of -inf.

    The other arguments are those of `generate`. Its options that are not listed here are refused.

    Args:
        num_particles: How many rows follow each prompt.
        key: One random key, or one for each prompt.
        potential: A jittable function from the particles so far to the log of a factor on each one's weight.
            Its value for a finished particle counts, and earlier ones only guide resampling.
        resample_below: A prompt's particles are resampled when their effective number falls below this share
            of them. 0 is never.

    Example:
        >>> answer, key = jfsm.choice([" yes", " no"]), jax.random.key(0)
        >>> out = jfsm.smc(params, answer, "Is it?", num_particles=8, key=key, max_tokens=8)
        >>> set(out.text) <= {" yes", " no"}, bool(1 <= out.effective_sample_size <= 8.01)
        (True, True)
    """
    width, share = read_count("num_particles", num_particles), _SHARE.read("resample_below", resample_below)
    if key is None:
        raise Error("Particles are random, so they need a key, such as `key=jax.random.key(0)`.")
    if potential is not None and not callable(potential):
        raise Error(f"`potential` must be a function of the particles, not a {type(potential).__name__}.")
    if potential is not None and jax.tree_util.all_leaves([potential]):
        potential = jax.tree_util.Partial(potential)
    call = read_call(params, fsm, prompt, {**options, "num_samples": width, "key": key}, resumes=False)

    def search(room: int) -> Loop:
        return ParticleFilter(
            share, potential, (*result_shape(call.size, call.given.single, width), room) if potential else ()
        )

    return _search(call, search, _SHARE.holds(share), "num_particles")


def _search(call: Call, search: Callable[[int], Loop], is_valid: Any, width_name: str) -> Generation:
    """Its rows depend on one another, so a search that fills its room starts again with more."""
    given = call.given._replace(is_traced=call.given.is_traced or is_traced(search(1)))
    request = call.request._replace(prompts=call.request.prompts.requiring(is_valid))
    call, prompts, room = call._replace(given=given, request=request), np.arange(call.size), call.room
    advice = f"Lower `{width_name}` or `max_tokens`."
    while True:
        plan = checked_plan(call, prompts, room, call.size, search(room), advice)
        [last] = run(call, plan, call.size * call.copies)
        if last.step <= room or (longer := longer_room(call, prompts, room)) <= room:
            return results(call, given.single)([last.rows], prompts)
        room = longer
