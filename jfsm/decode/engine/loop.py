"""The sampling loop over one batch."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jfsm.decode.engine.drafts import next_draft
from jfsm.decode.engine.driver import Progress, Until, repeat_while
from jfsm.decode.engine.passes import Carry, first_batch, first_drafter, next_pass
from jfsm.decode.engine.request import Request, Sizes
from jfsm.decode.engine.rows import Batch, as_generation
from jfsm.decode.engine.sampling import sample_keys
from jfsm.decode.model import AdaptedModel
from jfsm.decode.results.generation import Generation

_LEAD = 8  # A row that has run this many tokens past the finished ones is likely to go on for long.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Sampling:
    """The `Loop` of `generate`, which samples or picks greedily until every row has finished.

    The first token is picked from the prompt's logits, so the model never has to read a row's last token.
    """

    # The plan's `tail` takes over once at most this many rows are far ahead of the finished ones.
    few: int = 0

    def begin(self, model: AdaptedModel, request: Request, sizes: Sizes, start: Array | Carry) -> Carry:
        if isinstance(start, Carry):  # The prompts were read with guesses.
            return start
        prompt, sample = jnp.divmod(jnp.arange(len(start)), sizes.copies)
        keys = None if request.keys is None else request.keys[prompt]
        keys = keys if sizes.samples is None else sample_keys(keys, sample)
        batch, drafting, drafter = first_batch(request, sizes, keys, start), sizes.drafting, None
        if drafting.tokens:
            drafter = first_drafter(request, batch, drafting, request.learnt)
            drafter = next_draft(request, batch, drafter, drafting)
        return Carry(jnp.int32(1), None, batch, drafter)

    def run(self, model: AdaptedModel, request: Request, sizes: Sizes, carry: Carry, until: Until) -> Carry:
        body = functools.partial(next_pass, model, request, sizes)
        return repeat_while(lambda carry: until.allows(self.progress(sizes, carry)), body, carry)

    def progress(self, sizes: Sizes, carry: Carry) -> Progress:
        is_active = carry.batch.running.any()
        progress = Progress(is_active, carry.step, carry.batch.longest)
        if not self.few:
            return progress
        hands_over = is_active & (_are_ahead(carry.batch).sum() <= self.few)
        return progress._replace(is_active=is_active & ~hands_over, hands_over=hands_over)

    def results(self, request: Request, sizes: Sizes, carry: Carry) -> Generation:
        return as_generation(request.rules, carry.batch.rows)


def _are_ahead(batch: Batch) -> Bool[Array, "batch"]:
    """Whether each row is running, or finished fewer than `_LEAD` tokens short of the longest row."""
    lengths = batch.rows.cursor.length
    return batch.running | (lengths + _LEAD > lengths.max())
