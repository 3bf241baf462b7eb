"""Sequential Monte Carlo as one compiled loop.

Particles sample masked tokens, as `generate` does. At each step a particle's weight is multiplied by the
probability that the mask kept, which undoes the mask's renormalising. When a few particles hold most of a
prompt's weight, resampling replaces the others with copies of them.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jfsm._errors import Error
from jfsm.decode.engine.driver import Progress, Until, repeat_while
from jfsm.decode.engine.picks import write_one
from jfsm.decode.engine.reading import prefixes_of
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import Rows, as_generation, first_rows, with_scores
from jfsm.decode.engine.sampling import draw_uniforms, sample_keys
from jfsm.decode.engine.step import Rules
from jfsm.decode.model import AdaptedModel
from jfsm.decode.results.generation import RUNNING, Finish, Generation, effective_size
from jfsm.decode.results.unpad import unpad


class _Particles(NamedTuple):
    rows: Rows
    token: Int[Array, "rows"]  # the next that the model reads
    is_open: Bool[Array, "rows"]  # It is running, or its weight still lacks the probability of its ending.
    potential: Float[Array, "rows"]  # the value of the potential that its weight includes


class _ParticleState(NamedTuple):
    step: Int[Array, ""]
    cache: PyTree
    particles: _Particles
    log_weights: Float[Array, "prompts n"]  # They sum to the estimate for the tokens so far.
    # The random numbers are not resampled, so the copies of one particle go on differently.
    uniforms: Float[Array, "rows capacity 2"]
    offsets: Float[Array, "prompts capacity"]  # for resampling


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ParticleFilter:
    """A `Loop`, in which a prompt's samples are its particles."""

    resample_below: Float[Array, ""] | np.float32
    potential: Callable[[Generation], Float[Array, "..."]] | None  # a pytree
    shown: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # the shape of a potential's tokens

    def begin(self, model: AdaptedModel, request: Request, sizes: Sizes, logits: Array) -> _ParticleState:
        count, prompts, width = len(logits), len(request.unread), sizes.copies
        rows, keys = first_rows(request, sizes, count), jnp.asarray(request.keys)
        uniforms = draw_uniforms(
            sample_keys(keys.repeat(width, 0), jnp.arange(count) % width), count, sizes.capacity
        )
        offsets = draw_uniforms(sample_keys(keys, jnp.full(prompts, width)), prompts, sizes.capacity)[:, :, 0]
        is_valid = rows.finish != Finish.ERROR
        particles = _Particles(rows, jnp.zeros(count, jnp.int32), is_valid, jnp.zeros(count, jnp.float32))
        log_weights = jnp.where(is_valid.reshape(prompts, width), -np.log(width, dtype=np.float32), -jnp.inf)
        carry = _ParticleState(jnp.int32(0), None, particles, log_weights, uniforms, offsets)
        return self._advance(request, carry, logits, None)

    def run(
        self, model: AdaptedModel, request: Request, sizes: Sizes, carry: _ParticleState, until: Until
    ) -> _ParticleState:
        prompts, width = carry.log_weights.shape

        def goes_on(carry: _ParticleState) -> Bool[Array, ""]:
            return until.allows(self.progress(sizes, carry))

        def is_uneven(carry: _ParticleState) -> Bool[Array, "prompts"]:
            running = carry.particles.is_open & (carry.particles.rows.finish == RUNNING)
            is_few = effective_size(carry.log_weights) < self.resample_below * width
            return is_few & running.reshape(prompts, width).any(axis=1)

        def step(carry: _ParticleState) -> _ParticleState:
            return self._advance(
                request, carry, *model.step(carry.particles.token, carry.cache, prefixes_of(request.pasts))
            )

        def until_uneven(carry: _ParticleState) -> _ParticleState:
            """Resamples, and then steps until the weights are uneven again.

            A branch in every step would make an accelerator wait for the host.
            """
            uneven, own = is_uneven(carry)[:, None], jnp.arange(prompts * width).reshape(prompts, width)
            drawn = own[:, :1] + jax.vmap(_systematic)(carry.log_weights, carry.offsets[:, carry.step - 1])
            parents = jnp.where(uneven, drawn, own).ravel()
            even = jax.nn.logsumexp(carry.log_weights, axis=1, keepdims=True) - np.log(
                width, dtype=np.float32
            )
            resampled = carry._replace(
                cache=model.reorder(carry.cache, parents, carry.step - 1, sizes.capacity),
                particles=jax.tree.map(lambda leaf: leaf[parents], carry.particles),
                log_weights=jnp.where(uneven, even, carry.log_weights),
            )
            return repeat_while(
                lambda later: goes_on(later) & ((later.step == carry.step) | ~is_uneven(later).any()),
                step,
                resampled,
            )

        return lax.while_loop(goes_on, until_uneven, carry)

    def progress(self, sizes: Sizes, carry: _ParticleState) -> Progress:
        return Progress(carry.particles.is_open.any(), carry.step, carry.step)

    def results(self, request: Request, sizes: Sizes, carry: _ParticleState) -> Generation:
        return with_scores(request, sizes, carry.particles.rows, carry.log_weights.ravel())

    def _advance(
        self, request: Request, carry: _ParticleState, logits: Array, cache: PyTree
    ) -> _ParticleState:
        particles, gain = _grown(request, carry.particles, carry.uniforms, logits)
        if self.potential is not None:
            value = _potential(self.potential, request.rules, particles.rows, self.shown)
            value = jnp.where(carry.particles.is_open & (gain > -jnp.inf), value, particles.potential)
            gain += jnp.where(carry.particles.is_open, value - particles.potential, 0)
            particles = particles._replace(potential=value)
        log_weights = carry.log_weights + gain.reshape(carry.log_weights.shape)
        is_sound = (log_weights < jnp.inf).all(axis=1, keepdims=True)  # One NaN would bias all the others.
        log_weights = jnp.where(is_sound, log_weights, -jnp.inf)
        particles = particles._replace(is_open=particles.is_open & (log_weights.ravel() > -jnp.inf))
        return carry._replace(step=carry.step + 1, cache=cache, particles=particles, log_weights=log_weights)


def _grown(
    request: Request,
    particles: _Particles,
    uniforms: Float[Array, "rows capacity 2"],
    logits: Float[Array, "rows logits"],
) -> tuple[_Particles, Float[Array, "rows"]]:
    """Advances each open particle by a token or by its ending. Also returns the change in its log-weight."""
    rules, before = request.rules, particles.rows
    candidates = rules.candidates(before.cursor, logits)
    total = jax.nn.logsumexp(candidates.raw, axis=1)
    token, rows = write_one(request, before, uniforms, logits)
    written = jnp.arange(len(token)), before.cursor.length
    kept = rows.history.model_logprob[written] - rows.history.logprob[written]
    ids = np.array(rules.vocabulary.eos_ids, np.int32)
    ending = jax.nn.logsumexp(candidates.masked[:, ids], axis=1) - total if ids.size else 0.0
    was_running, status = before.finish == RUNNING, rules.status(rows.cursor)
    is_possible = jnp.where(was_running, rows.finish != Finish.ERROR, status.matched) & (total > -jnp.inf)
    gain = jnp.where(is_possible, jnp.where(was_running, kept, ending), -jnp.inf)
    gain = jnp.where(particles.is_open, jnp.where(total < jnp.inf, gain, jnp.nan), 0)
    # A row that can only end, or has no room, is finished at once. The next logits say what its ending costs.
    is_open = particles.is_open & was_running & ~status.ended & ~status.stopped
    return particles._replace(rows=rows, token=token, is_open=is_open), gain


def _potential(
    function: Callable[[Generation], Float[Array, "..."]], rules: Rules, rows: Rows, shown: tuple[int, ...]
) -> Float[Array, "rows"]:
    value = function(unpad(as_generation(rules, rows), shown[:-1], shown[-1]))
    if getattr(value, "shape", None) != shown[:-1] or not jnp.issubdtype(value.dtype, jnp.floating):
        raise Error(
            f"`potential` must give a float for each particle, in the shape {list(shown[:-1])}, "
            f"not {value!r}. It is a logarithm: to forbid a particle, give -inf."
        )
    return jnp.pad(value.ravel().astype(jnp.float32), (0, len(rows.finish) - value.size))


def _systematic(log_weights: Float[Array, "n"], offset: Float[Array, ""]) -> Int[Array, "n"]:
    """Systematic resampling: picks the particles at evenly spaced points of the cumulative weights.

    A particle of weight 0 is never picked.
    """
    weights, each = jnp.exp(log_weights - log_weights.max()), jnp.arange(len(log_weights))
    ends = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights), 0))  # A parallel cumsum is not monotonic.
    places = (each + offset) * (ends[-1] / len(each))
    drawn = jnp.searchsorted(ends, places, side="right", method="scan_unrolled")
    return jnp.minimum(drawn, jnp.where(weights > 0, each, 0).max())
