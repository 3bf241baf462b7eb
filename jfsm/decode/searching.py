"""`beam_search` and `smc`: searches in which better rows replace worse ones as they go."""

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
    """Searches for the likeliest distinct texts that satisfy a constraint, in one compiled loop.

    The arguments that are not listed below mean what they mean in `generate`. The options of `generate` that
    are missing from this signature raise `UnsupportedError`. With one beam, the result is the greedy text.

    Args:
        num_beams: How many texts are followed at once, and how many are returned. It is at most 4,096.
        length_penalty: A number from -8 to 8. Each score is divided by `length ** length_penalty`, where the
            length is in tokens and counts the ending. The default of 0 favours short texts.

    Returns:
        A `Generation` with an axis of `num_beams` after the batch axis, best first.

    Example:
        >>> answer = jfsm.choice([" yes", " no"])
        >>> beams = jfsm.beam_search(params, answer, "Is it?", num_beams=4, max_tokens=8)
        >>> sorted(beams.text[:2])
        [' no', ' yes']

    Scores:
        `.scores` holds the unmasked model's log-probability of each text, plus that of end-of-text after it,
        summed over its ids. A text that ends in a stop string pays nothing for ending. A slot with no result
        has a score of -inf, an empty text, an `item` of -1 and `Finish.ERROR`. A logit of NaN or +inf empties
        all the slots of its prompt.

    Endings:
        Under a constraint, every match that a beam passes through is a candidate result. In free text, an
        ending must be as likely as one of the `2 * num_beams` best extensions. A text that `max_tokens` cut
        short of a match is returned only if its prompt has no other result. A beam is dropped once it cannot
        beat the worst result at any length, and the search ends with its last beam.

    Duplicates:
        Each text is returned once, with the best tokenisation that the search found. A beam whose text a
        better beam has reached, in this step or the last four, keeps its slot only if one is spare. Texts are
        compared by a 96-bit digest of their bytes and of the special tokens that the constraint asks for. Two
        results can therefore have the same `.text` if they differ only in such a token, or in an unfinished
        last character.

    Speed:
        On an accelerator, reordering the beams moves their cache for all of `max_tokens`, so set it near the
        longest text that you expect. Without `max_tokens`, an eager search that reaches 256 tokens starts
        again with more room.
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
    """Draws weighted samples from the model's distribution given the constraint, by sequential Monte Carlo.

    It works eagerly and under `jit`, and reads each prompt once. The arguments that are not listed below mean
    what they mean in `generate`. The options of `generate` that are missing from this signature, such as
    `temperature` and `processors`, raise `UnsupportedError`.

    Args:
        num_particles: How many rows follow each prompt.
        key: One random key, or one for each prompt.
        potential: A jittable function that takes the particles so far, as a `Generation`, and returns the log
            of a factor for each particle's weight.
        resample_below: A prompt's particles are resampled, by systematic resampling, when their effective
            sample size falls below this share of their number. 0 turns resampling off.

    Returns:
        A `Generation` with an axis of `num_particles` after the batch axis.

    Example:
        >>> answer, key = jfsm.choice([" yes", " no"]), jax.random.key(0)
        >>> out = jfsm.smc(params, answer, "Is it?", num_particles=8, key=key, max_tokens=8)
        >>> set(out.text) <= {" yes", " no"}, bool(1 <= out.effective_sample_size <= 8.01)
        (True, True)

    Weights:
        `.scores` holds log-weights. Their softmax estimates the conditional distribution. Their logsumexp is
        the log of an unbiased estimate of the probability that the unconstrained model writes a match and
        ends.

        - A weight includes the probability of end-of-text, summed over its ids, unless a stop string ended
          the particle. For a healed prompt, it also includes the probability of writing the prompt's last
          token again.
        - `max_tokens` is part of the condition, so a particle that it cuts short of a match dies.
          `close_in_budget=True` estimates the same distribution without wasting particles in that way.
          Without `max_tokens`, an eager call that reaches 256 tokens starts again with more room.
        - A dead particle has a score of -inf, an empty text and `Finish.ERROR`. A logit of NaN or +inf kills
          all the particles of its prompt, and no others.
        - Resampling evens the weights by copying particles, so a high `.effective_sample_size` can hide few
          distinct texts. Count those too.

    Potentials:
        The potential is called after every token, and a particle that is still running has a `finish_reason`
        of 0. Only its value for a finished particle changes the distribution, while earlier values guide
        resampling. A value of -inf kills a particle for good, so return it only if no continuation could be
        wanted. Compiled programs are cached by the function's identity, so define the function once. To pass
        it arrays that change, wrap it in `jax.tree_util.Partial` or use any callable pytree.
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
    """Runs a search. Its rows depend on one another, so if they run out of room it restarts with more."""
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
