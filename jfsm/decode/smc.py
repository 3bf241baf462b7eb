"""`smc`: turns a call into arguments for the compiled particles."""

from collections.abc import Callable, Mapping, Sequence
from typing import Never

import jax
from jaxtyping import Array, ArrayLike, Float

from jfsm._errors import Error, raised_by
from jfsm._values import Range, read_count
from jfsm.decode.inputs.options import (
    Constraints,
    Contexts,
    Count,
    Keys,
    Options,
    Prompt,
    PromptMask,
    options_among,
    read_options,
    refuse_unknown,
)
from jfsm.decode.inputs.searches import read_search, refuse_options
from jfsm.decode.model import Model
from jfsm.decode.results.generation import Generation
from jfsm.decode.search.particles import Steering, particle_loop

_SHARE = Range("a number from 0 to 1", lambda value: (value >= 0) & (value <= 1))


def smc(
    params: Model,
    fsm: Constraints,
    prompt: Prompt,
    *,
    num_particles: int,
    key: Keys,
    max_tokens: int = Options.max_tokens,
    potential: Callable[[Generation], Float[Array, "*batch particles"]] | None = None,
    resample_below: Float[ArrayLike, ""] = 0.5,
    stop_at: str | Sequence[str] | None = None,
    include_stop: bool = Options.include_stop,
    prompt_mask: PromptMask | None = None,
    chat_options: Mapping[str, object] | None = None,
    close_in_budget: bool = Options.close_in_budget,
    think_until: str | int | None = None,
    think_tokens: Count | None = None,
    heal: bool | None = None,
    context: Contexts | None = None,
    **refused: Never,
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
    refuse_unknown("smc", refused)
    with raised_by("smc"):
        refuse_options(refused, "particles follow the raw model. To change it, give a `potential`.")
        options = read_options(**options_among(locals()))
        width, share = (
            read_count("num_particles", num_particles),
            _SHARE.read("resample_below", resample_below),
        )
        if key is None:
            raise Error("Particles are random, so they need a key, such as `key=jax.random.key(0)`.")
        if potential is not None and not callable(potential):
            raise Error(f"`potential` must be a function of the particles, not a {type(potential).__name__}.")
        if potential is not None and jax.tree_util.all_leaves([potential]):
            potential = jax.tree_util.Partial(potential)
        call = read_search(params, fsm, prompt, options, width, "num_particles", _SHARE.holds(share))
        shown = None if potential is None else (*call.shape, options.max_tokens)
        results = particle_loop(params, call.request, Steering(share, potential), call.sizes, shown)
        return call.finished(params, results, None)
