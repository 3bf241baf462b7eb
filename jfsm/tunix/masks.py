"""Wraps a model so that its logits are those of the masked distribution that its rows were sampled from.

tunix's losses call the model and take the softmax themselves, so with this wrapper they all work unchanged.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jfsm._programs import program
from jfsm._sizes import round_up
from jfsm.decode import Model
from jfsm.decode.engine.measuring import (
    Completions,
    GivenAs,
    cursors_along,
    measure_hidden,
    sampled_log_weights,
)
from jfsm.decode.engine.request import Request
from jfsm.decode.inputs.call import read_call
from jfsm.decode.inputs.options import Constraints, Options
from jfsm.tunix.ledger import PAD_ID
from jfsm.tunix.model import as_policy

_FORBIDDEN = -1e9  # A loss may multiply it by a probability of 0, where -inf would give NaN.


class Masks(NamedTuple):
    """Some sampled rows, and everything that shaped their distribution. The request has a prompt for each."""

    request: Request
    completions: Completions


def read_masks(
    model: Model,
    fsm: Constraints,
    prompts: list[list[int]],
    options: Options,
    width: int,
    completions: Int[np.ndarray, "batch tokens"],
) -> Masks:
    """Rebuilds the request that `generate` made for these rows, so that the same prompts are healed.

    The prompts' shape depends only on `width`, so that training steps share one compiled program.
    """
    request = read_call(model, fsm, prompts, {**options, "key": jax.random.key(0)}, resumes=False).request
    request = request._replace(prompts=request.prompts.trimmed().widened(round_up(width)), keys=None)
    lengths = (completions != PAD_ID).sum(axis=1, dtype=np.int32)
    return Masks(request, Completions(completions.clip(0).astype(np.int32), lengths, GivenAs.GENERATION))


@program(large=True)
def masked_logprobs(
    model: Any, masks: Masks, prompts: Int[Array, "batch width"]
) -> Float[Array, "batch tokens"]:
    """Returns each completion token's log-probability under the masks, with 0 past a row's end."""
    tokens, lengths, _ = masks.completions
    written = jnp.where(jnp.arange(tokens.shape[1])[None] < lengths[:, None], tokens, PAD_ID)
    hidden = _hidden(model, jnp.hstack([prompts, written]))[:, :-1]
    return lax.stop_gradient(measure_hidden(*masks, hidden, model.hidden_to_logits).logprobs)


class MaskedModel(nnx.Module):
    """A model under the masks of one batch.

    It returns only the positions that a loss reads: the last one of the prompts, and those after it.

    Args:
        temperature: The number that the loss will divide the logits by. The masked logits already include the
            temperature, so they are multiplied by it to cancel that division.
    """

    def __init__(self, module: nnx.Module, masks: Masks, temperature: float) -> None:
        masks = lax.stop_gradient(masks._replace(request=masks.request.for_batch()))
        self.module, self.temperature = module, temperature or 1.0
        self.rows = nnx.Variable((masks, cursors_along(*masks)))

    def __call__(
        self,
        input_tokens: Int[Array, "batch time"],
        positions: Any = None,
        cache: None = None,
        attention_mask: Any = None,
        skip_lm_head: bool = False,
    ) -> tuple[Float[Array, "batch places _features"], None]:
        """Ignores `positions` and `attention_mask`, because the padding gives the same information."""
        rows, width = self.rows.get_value()[0].completions.tokens.shape
        hidden = _hidden(self._policy(), input_tokens)[:, -width - 1 :]
        self.dtype = hidden.dtype  # for the head
        # A loss may take the logits a chunk at a time, so each position carries its index as a feature.
        places = jnp.broadcast_to(
            jnp.arange(width + 1.0, dtype=jnp.float32)[None, :, None], (rows, width + 1, 1)
        )
        hidden = jnp.concatenate([hidden.astype(jnp.float32), places], axis=2)
        return hidden if skip_lm_head else self.compute_final_logits(hidden), None

    def compute_final_logits(
        self, hidden: Float[Array, "batch places features"]
    ) -> Float[Array, "batch places vocab"]:
        (request, (tokens, lengths, _)), cursors = self.rows.get_value()
        places = lax.stop_gradient(hidden[0, :, -1]).astype(jnp.int32)
        logits = self._policy().hidden_to_logits(hidden[..., :-1].astype(self.dtype))
        # Past its end a row's logits may be anything, and a NaN there would reach the gradient.
        is_real = (places[None] < lengths[:, None])[..., None]
        logits = jnp.where(is_real, logits, 0).reshape(-1, logits.shape[2])

        def at_places(leaf: Any) -> Array:
            return leaf[:, places.clip(max=tokens.shape[1] - 1)].reshape(len(logits), *leaf.shape[2:])

        weights = sampled_log_weights(request, jax.tree.map(at_places, cursors), logits, at_places(tokens))
        weights = jnp.where(weights == -jnp.inf, _FORBIDDEN, weights * self.temperature)
        return jnp.where(is_real, weights.reshape(*hidden.shape[:2], -1), 0)

    def _policy(self) -> Any:
        return as_policy(self.module, self.rows.get_value()[0].request.rules.vocabulary)


def _hidden(model: Any, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time features"]:
    return model.forward_hidden(jnp.maximum(tokens, 0), tokens != PAD_ID)
